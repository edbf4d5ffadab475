//! Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use keel::observe::counters::Histogram;
use serde::Serialize;
use serde_json::Number;

use crate::output::printable;

#[derive(Clone, Default, Serialize)]
pub struct Labels(BTreeMap<&'static str, String>);

impl Labels {
    pub fn with(&self, name: &'static str, value: impl ToString) -> Self {
        let mut labels = self.clone();
        labels.0.insert(name, value.to_string());
        labels
    }
}

/// The metric families by name, since the samples of each must be printed together.
#[derive(Default, Serialize)]
pub struct Families(BTreeMap<String, Family>);

#[derive(Serialize)]
struct Family {
    #[serde(rename = "type")]
    kind: &'static str,
    help: &'static str,
    samples: Vec<Sample>,
}

#[derive(Serialize)]
struct Sample {
    name: String,
    labels: Labels,
    value: Number,
}

/// Converts a count of ticks to seconds.
pub fn seconds(count: u64, per_second: f64) -> Number {
    Number::from_f64(count as f64 / per_second).expect("it is finite")
}

impl Families {
    pub fn gauge(&mut self, name: &str, help: &'static str, labels: &Labels, value: impl Into<Number>) {
        self.family(name, "gauge", help)("", labels, value.into());
    }

    pub fn counter(&mut self, name: &str, help: &'static str, labels: &Labels, value: impl Into<Number>) {
        self.family(&format!("{name}_total"), "counter", help)("", labels, value.into());
    }

    pub fn histogram(&mut self, name: &str, help: &'static str, labels: &Labels, histogram: &Histogram) {
        let (mut add, mut count) = (self.family(name, "histogram", help), 0u64);
        for (bucket, &more) in histogram.buckets.iter().enumerate() {
            count = count.saturating_add(more);
            let bound = Histogram::bound_of(bucket).map(|bound| (bound.as_micros() as f64 / 1e6).to_string());
            add("_bucket", &labels.with("le", bound.as_deref().unwrap_or("+Inf")), count.into());
        }
        add("_sum", labels, seconds(histogram.sum_ns, 1e9));
        add("_count", labels, count.into());
    }

    /// Returns a function that adds a sample to a family. Its first argument is the suffix of the sample's name.
    fn family(
        &mut self,
        name: &str,
        kind: &'static str,
        help: &'static str,
    ) -> impl FnMut(&str, &Labels, Number) {
        let name = format!("keel_{name}");
        let Family { samples, .. } =
            self.0.entry(name.clone()).or_insert(Family { kind, help, samples: Vec::new() });
        move |suffix, labels, value| {
            samples.push(Sample { name: name.clone() + suffix, labels: labels.clone(), value })
        }
    }
}

impl Display for Families {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for (name, Family { kind, help, samples }) in &self.0 {
            writeln!(out, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
            for Sample { name, labels, value } in samples {
                writeln!(out, "{name}{labels} {value}")?;
            }
        }
        Ok(())
    }
}

impl Display for Labels {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        // The format would let control characters stand, but this text also goes to terminals.
        let quoted = |value: &str| printable(value).replace('\\', r"\\").replace('"', "\\\"");
        let pairs: Vec<_> =
            self.0.iter().map(|(name, value)| format!("{name}=\"{}\"", quoted(value))).collect();
        if pairs.is_empty() { Ok(()) } else { write!(out, "{{{}}}", pairs.join(",")) }
    }
}
