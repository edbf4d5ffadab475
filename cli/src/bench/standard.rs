//! The standard that a link must meet. It comes from the best quarter of the links, so the rest may all be slow.

use serde::{Deserialize, Serialize};

use super::link::Link;
use crate::units::figure;

/// How many times the typical latency passes. A path over the spine takes a few times as long as one within a rack.
const LATENCY_FACTOR: f64 = 4.0;

#[derive(Clone, Copy)]
pub struct Tolerances {
    tolerance: f64,
    latency_slack_us: f64,
    min_gbps: f64,
}

impl Tolerances {
    /// The user's tolerances or the defaults, which are wider for an emulated NIC, since it competes for cores.
    pub fn new(is_emulated: bool, tolerance: Option<u8>, min_gbps: Option<f64>) -> Self {
        let (percent, latency_slack_us) = if is_emulated { (75, 20_000.0) } else { (30, 10.0) };
        let tolerance = f64::from(tolerance.unwrap_or(percent)) / 100.0;
        Self { tolerance, latency_slack_us, min_gbps: min_gbps.unwrap_or(0.0) }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Standard {
    pub typical_gbps: f64,
    pub typical_latency_us: f64,
    pub min_gbps: f64,
    pub max_latency_us: f64,
}

impl Standard {
    /// The standard of these links, or `None` if none was measured.
    pub fn of<'a>(links: impl Iterator<Item = &'a Link> + Clone, tolerances: Tolerances) -> Option<Self> {
        let mut rates: Vec<_> = links.clone().filter_map(|link| link.gbps).flatten().collect();
        let mut latencies: Vec<_> = links.filter_map(|link| link.latency_us).collect();
        rates.sort_by(|one, other| other.total_cmp(one));
        latencies.sort_by(f64::total_cmp);
        let better_quartile =
            |best_first: &[f64]| best_first.get(best_first.len().saturating_sub(1) / 4).copied();
        let (typical_gbps, typical_latency_us) = (better_quartile(&rates)?, better_quartile(&latencies)?);
        Some(Self {
            typical_gbps,
            typical_latency_us,
            min_gbps: tolerances.min_gbps.max(typical_gbps * (1.0 - tolerances.tolerance)),
            max_latency_us: typical_latency_us * LATENCY_FACTOR + tolerances.latency_slack_us,
        })
    }

    /// Why a link is slow, if it is.
    pub fn slow_reason(&self, link: &Link) -> Option<String> {
        let ([forth, back], latency) = (link.gbps?, link.latency_us?);
        let (rate, sender) = (forth.min(back), &link.ends[usize::from(back < forth)]);
        if rate < self.min_gbps {
            let way = if forth.max(back) < self.min_gbps {
                "at worst, and too little both ways".into()
            } else {
                format!("from rank {}", sender.rank)
            };
            let (rate, min, typical) = (figure(rate), figure(self.min_gbps), figure(self.typical_gbps));
            return Some(format!("{rate} Gbit/s {way}; {typical} is typical, and {min} would pass"));
        }
        (latency > self.max_latency_us).then(|| {
            format!("a latency of {} us; {} is typical", figure(latency), figure(self.typical_latency_us))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slow(figures: &[(f64, f64)], min_gbps: Option<f64>) -> Vec<usize> {
        let link =
            |&(gbps, latency)| Link { gbps: Some([gbps; 2]), latency_us: Some(latency), ..Link::default() };
        let links: Vec<_> = figures.iter().map(link).collect();
        let standard = Standard::of(links.iter(), Tolerances::new(false, None, min_gbps)).unwrap();
        (0..links.len()).filter(|&index| standard.slow_reason(&links[index]).is_some()).collect()
    }

    #[test]
    fn slow_links_are_found_when_they_are_most_and_one_outlier_does_not_condemn_the_rest() {
        assert_eq!(slow(&[(390.0, 2.0), (195.0, 2.0), (190.0, 2.0)], None), [1, 2]);
        assert_eq!(slow(&[(900.0, 0.1), (390.0, 2.0), (330.0, 7.0), (380.0, 2.0), (385.0, 40.0)], None), [4]);
        assert_eq!(slow(&[(50.0, 2.0), (51.0, 2.0)], Some(300.0)), [0, 1]);
    }
}
