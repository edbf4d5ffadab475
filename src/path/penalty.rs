//! Penalties. A NIC, or a pair where no end can be told, that has one is avoided until it proves healthy under load.

use std::fmt;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::observe::status::Degradation;

/// A penalty that no probe has upheld for this long lapses, since no connection may be left to lift it. One that
/// comes within this time of the last is a relapse.
pub const LIFETIME: Duration = Duration::from_secs(600);
const MAX_RELAPSES: u8 = 6;

/// What is wrong. Rates are in bytes a second, and 0 where nothing was measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Flaw {
    pub reason: Degradation,
    pub rate: u64,
    pub standby_rate: u64,
    /// Its port's error counters rose meanwhile.
    pub has_link_errors: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Penalty {
    pub flaw: Flaw,
    relapses: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PenaltyChange {
    Impose(Flaw),
    Uphold,
    Lift,
}

#[derive(Default)]
pub struct PenaltyRecord {
    /// The latest, and when it was last imposed, upheld or lifted.
    latest: Option<(Penalty, Instant)>,
    is_lifted: bool,
}

impl Flaw {
    pub const FLAPPING: Self =
        Self { reason: Degradation::Flapping, rate: 0, standby_rate: 0, has_link_errors: false };
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.reason == Degradation::Flapping {
            return f.write_str("its port keeps going down");
        }
        let [rate, standby_rate] = [self.rate, self.standby_rate].map(|rate| rate as f64 * 8e-6);
        write!(
            f,
            "under load it carried {rate:.1} Mb/s on every route tried, and a standby {standby_rate:.1} Mb/s"
        )?;
        f.write_str(match self.reason {
            _ if self.has_link_errors => "; its port's error counters are rising",
            Degradation::Lossy => "; it loses packets",
            _ => "; its link is slow, or loses packets",
        })
    }
}

impl Penalty {
    /// How long it stands before its first load probe, where a failback waits for `delay`.
    pub fn first_delay(&self, delay: Duration) -> Duration {
        delay * (1 << self.relapses.min(MAX_RELAPSES))
    }
}

impl PenaltyRecord {
    pub fn get(&self, now: Instant) -> Option<Penalty> {
        self.recent(now).filter(|_| !self.is_lifted)
    }

    fn recent(&self, now: Instant) -> Option<Penalty> {
        self.latest.filter(|&(_, at)| now < at + LIFETIME).map(|(penalty, _)| penalty)
    }

    pub fn change(&mut self, change: PenaltyChange, now: Instant) {
        let penalty = match (change, self.get(now)) {
            // Each flap is a relapse, but several connections may find one slow link.
            (PenaltyChange::Impose(flaw), standing) if standing.is_none() || flaw == Flaw::FLAPPING => {
                let relapses = self.recent(now).map_or(0, |last| last.relapses.saturating_add(1));
                Penalty { flaw, relapses }
            }
            (_, Some(standing)) => standing,
            (_, None) => return,
        };
        *self = Self { latest: Some((penalty, now)), is_lifted: change == PenaltyChange::Lift };
    }
}
