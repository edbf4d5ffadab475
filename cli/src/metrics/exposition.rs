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

/// By name, since the samples of one must stand together.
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

/// `count` parts, of which `per_second` make a second.
pub fn seconds(count: u64, per_second: f64) -> Number {
    Number::from_f64(count as f64 / per_second).expect("it is finite")
}

impl Families {
    pub fn gauge(&mut self, name: &str, help: &'static str, labels: &Labels, value: impl Into<Number>) {
        self.add((name, "gauge", help), "", labels, value.into());
    }

    pub fn counter(&mut self, name: &str, help: &'static str, labels: &Labels, value: impl Into<Number>) {
        self.add((&format!("{name}_total"), "counter", help), "", labels, value.into());
    }

    pub fn histogram(&mut self, name: &str, help: &'static str, labels: &Labels, histogram: &Histogram) {
        let (family, mut count) = ((name, "histogram", help), 0u64);
        for (bucket, &more) in histogram.buckets.iter().enumerate() {
            count = count.saturating_add(more);
            let bound = Histogram::bound_of(bucket).map(|bound| (bound.as_micros() as f64 / 1e6).to_string());
            self.add(family, "_bucket", &labels.with("le", bound.as_deref().unwrap_or("+Inf")), count.into());
        }
        self.add(family, "_sum", labels, seconds(histogram.sum_ns, 1e9));
        self.add(family, "_count", labels, count.into());
    }

    fn add(
        &mut self,
        family: (&str, &'static str, &'static str),
        suffix: &str,
        labels: &Labels,
        value: Number,
    ) {
        let (name, kind, help) = family;
        let family =
            self.0.entry(format!("keel_{name}")).or_insert(Family { kind, help, samples: Vec::new() });
        family.samples.push(Sample { name: format!("keel_{name}{suffix}"), labels: labels.clone(), value });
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
