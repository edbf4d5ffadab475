//! The results file, and the statistics drawn from it.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::contender::{BASELINE, KEEL};

const FORMAT: u64 = 1;

#[derive(Serialize, Deserialize)]
pub struct Results {
    format: u64,
    pub measurements: Vec<Measurement>,
}

/// One run of one measure.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Measurement {
    pub measure: String,
    pub machine: Machine,
    pub figures: Vec<Figure>,
    /// Messages whose size a contender misreported.
    pub wrong_sizes: BTreeMap<String, u64>,
    /// Turns that a contender failed, and took again in new processes.
    pub restarts: BTreeMap<String, u64>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub processor: String,
    pub cores: usize,
    pub memory_gib: u64,
    pub kernel: String,
    pub verbs: String,
    pub is_emulated: bool,
    pub date: String,
    /// The `NCCL_*` variables that the user had set.
    pub settings: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Figure {
    pub name: String,
    pub unit: String,
    pub targets: Vec<Target>,
    /// For each contender, a value from each round.
    pub samples: BTreeMap<String, Vec<f64>>,
}

/// A bound on Keel's value, or on its ratio to another contender's.
#[derive(Clone, Serialize, Deserialize)]
pub struct Target {
    pub against: Option<String>,
    pub bound: Bound,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Bound {
    Under(f64),
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub low: f64,
    pub median: f64,
    pub high: f64,
}

impl Results {
    /// A file that does not exist holds no results.
    pub fn read(path: &Path) -> Result<Self> {
        match fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Ok(Self { format: FORMAT, measurements: Vec::new() })
            }
            text => Self::parse(&text?).with_context(|| format!("cannot read {}", path.display())),
        }
    }

    fn parse(text: &str) -> Result<Self> {
        let json: serde_json::Value = serde_json::from_str(text)?;
        ensure!(json["format"] == FORMAT, "its format is {}, and this program's is {FORMAT}", json["format"]);
        Ok(serde_json::from_value(json)?)
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let draft = path.with_extension("draft");
        fs::write(&draft, serde_json::to_string(self)? + "\n")
            .and_then(|()| fs::rename(&draft, path))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Replaces a measure whole, since only values that were taken in turns make a fair ratio.
    pub fn merge(&mut self, new: Measurement, position: fn(&str) -> Option<usize>) {
        self.measurements.retain(|old| old.measure != new.measure);
        self.measurements.push(new);
        self.measurements.sort_by_key(|one| position(&one.measure));
    }
}

impl Measurement {
    pub fn record(&mut self, figure: Figure, contender: &str, value: f64) {
        let known = self.figures.iter().position(|known| known.name == figure.name);
        let at = known.unwrap_or_else(|| {
            self.figures.push(figure);
            self.figures.len() - 1
        });
        // Six digits are more than any of the measures resolves.
        let rounded = format!("{value:.5e}").parse().expect("it was a number");
        self.figures[at].samples.entry(contender.into()).or_default().push(rounded);
    }
}

impl Figure {
    pub fn new(name: impl Into<String>, unit: &str) -> Self {
        Self { name: name.into(), unit: unit.into(), targets: Vec::new(), samples: BTreeMap::new() }
    }

    pub fn target(mut self, against: Option<&str>, bound: Bound) -> Self {
        self.targets.push(Target { against: against.map(String::from), bound });
        self
    }

    pub fn versus_baseline(self, bound: Bound) -> Self {
        self.target(Some(BASELINE), bound)
    }

    pub fn value(&self, contender: &str) -> Option<Spread> {
        Spread::of(self.samples.get(contender)?.clone())
    }

    /// Keel's value over another's, round by round, so that the machine's drift cancels.
    pub fn ratio(&self, against: &str) -> Option<Spread> {
        let pairs = self.samples.get(KEEL)?.iter().zip(self.samples.get(against)?);
        Spread::of(pairs.map(|(ours, theirs)| ours / theirs).collect())
    }

    /// What the target's bound applies to.
    pub fn outcome(&self, target: &Target) -> Option<Spread> {
        target.against.as_ref().map_or_else(|| self.value(KEEL), |against| self.ratio(against))
    }
}

impl Bound {
    pub fn admits(self, value: f64) -> bool {
        match self {
            Self::Under(limit) => value < limit,
            Self::AtMost(limit) => value <= limit,
            Self::AtLeast(limit) => value >= limit,
        }
    }
}

impl Spread {
    pub fn of(mut values: Vec<f64>) -> Option<Self> {
        values.retain(|value| value.is_finite());
        values.sort_by(f64::total_cmp);
        let (&low, &high) = values.first().zip(values.last())?;
        Some(Self { low, median: values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]), high })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_pairs_the_values_of_each_round() {
        let mut measurement = Measurement::default();
        for (ours, theirs) in [(1.0, 4.0), (30.0, 10.0), (100.0, 200.0), (2.0, 2.0)] {
            measurement.record(Figure::new("time", "ns"), KEEL, ours);
            measurement.record(Figure::new("time", "ns"), BASELINE, theirs);
        }
        assert_eq!(
            measurement.figures[0].ratio(BASELINE),
            Some(Spread { low: 0.25, median: 0.75, high: 3.0 })
        );
        assert_eq!(measurement.figures[0].ratio("absent"), None);
    }

    #[test]
    fn a_piece_replaces_only_its_own_measure() {
        let piece = |measure: usize, cores| Measurement {
            measure: measure.to_string(),
            machine: Machine { cores, ..Machine::default() },
            ..Measurement::default()
        };
        let mut results = Results::parse(r#"{"format": 1, "measurements": []}"#).unwrap();
        [piece(0, 1), piece(1, 2), piece(0, 3)]
            .into_iter()
            .for_each(|piece| results.merge(piece, |name| name.parse().ok()));
        assert_eq!(results.measurements.iter().map(|one| one.machine.cores).collect::<Vec<_>>(), [3, 2]);
    }

    #[test]
    fn another_format_is_refused() {
        let error = Results::parse(r#"{"format": 2, "measurements": []}"#).err().unwrap();
        assert!(error.to_string().contains("format is 2"));
    }
}
