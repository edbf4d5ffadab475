//! What cases measure, and the table that sets it against the targets.

use std::fmt;
use std::time::Duration;

use keel_rig::fabric::Backend;

/// What a case has measured. No test looks at a time.
#[derive(Clone, Copy)]
pub enum Figure {
    Sample(Row, f32),
    Soaked(Totals),
}

/// What the jobs of a soak have been through.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub faults: u64,
    pub recoveries: u64,
    /// Verified by streams.
    pub bytes: u64,
    /// Checked under real NCCL.
    pub collectives: u64,
}

/// One measure of one kind of fault, in a job of one size.
#[derive(Clone, Copy, PartialEq)]
pub struct Row {
    pub title: &'static str,
    pub peers: usize,
    pub connections: usize,
    pub unit: Unit,
    pub target: f32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Seconds,
    /// The outage itself does not count. The clock starts just before the command that ends it.
    SecondsFromRepair,
    Count,
    /// Its target is the least that will do.
    Fraction,
    /// The same, for the mean of the samples.
    MeanFraction,
    /// A fraction that has no target.
    Reference,
}

const fn one_connection(title: &'static str, target: f32, unit: Unit) -> Row {
    Row { title, peers: 1, connections: 1, unit, target }
}

pub const CABLE: Row = one_connection("Cable pulled", 0.5, Unit::Seconds);
pub const SILENT_LOSS: Row = one_connection("Silent loss", 3.0, Unit::Seconds);
pub const ONLY_NIC: Row =
    one_connection("The only NIC is down, after the outage", 1.0, Unit::SecondsFromRepair);
pub const ADDRESS: Row =
    one_connection("The GID moves or returns, after the outage", 1.0, Unit::SecondsFromRepair);
pub const TWO_FAULTS: Row = one_connection("Two faults, once a path exists", 4.0, Unit::SecondsFromRepair);
pub const FAILBACK: Row = one_connection("Going back to a repaired port", 0.5, Unit::Seconds);
pub const NO_PATH: Row = one_connection("No path at connect, until both ends fail", 10.0, Unit::Seconds);

impl Figure {
    pub fn time(row: Row, time: Duration) -> Self {
        Self::Sample(row, time.as_secs_f32())
    }
}

impl Unit {
    fn show(self, value: f32) -> String {
        match self {
            Self::Count => ((value * 100.0).round() / 100.0).to_string(),
            Self::Fraction | Self::MeanFraction | Self::Reference => format!("{value:.2}"),
            Self::Seconds | Self::SecondsFromRepair => format!("{value:.2} s"),
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Sample(Row { title, unit: unit @ Unit::Reference, .. }, value) => {
                write!(out, "{title}: {}", unit.show(value))
            }
            Self::Sample(Row { title, unit, target, .. }, value) => {
                write!(out, "{title}: {} (target {})", unit.show(value), unit.show(target))
            }
            Self::Soaked(Totals { faults, recoveries, bytes, collectives }) => write!(
                out,
                "{faults} faults, {recoveries} recoveries and moves, {} MiB verified, {collectives} collectives checked",
                bytes >> 20
            ),
        }
    }
}

pub fn print(backend: Backend, figures: &[Figure]) {
    let mut rows: Vec<(Row, Vec<f32>)> = Vec::new();
    for figure in figures {
        let Figure::Sample(row, value) = *figure else { continue };
        match rows.iter_mut().find(|(known, _)| *known == row) {
            Some((_, values)) => values.push(value),
            None => rows.push((row, vec![value])),
        }
    }
    println!("\nOn {backend:?}, which is emulation and says nothing about a real NIC:\n");
    println!("| Fault | Peers | Connections | Samples | Least | Median | Mean | Most | Target | Met |");
    println!("|---|---|---|---|---|---|---|---|---|---|");
    for (Row { title, peers, connections, unit, target }, mut values) in rows {
        values.sort_by(f32::total_cmp);
        let (samples, most) = (values.len(), values[values.len() - 1]);
        let mean = values.iter().sum::<f32>() / samples as f32;
        let shown = [values[0], values[samples / 2], mean, most].map(|value| unit.show(value)).join(" | ");
        let verdict =
            |prefix, is_met| format!("{prefix}{} | {}", unit.show(target), if is_met { "yes" } else { "NO" });
        let met = match unit {
            Unit::Reference => " | ".into(),
            Unit::MeanFraction => verdict("mean ", mean >= target),
            Unit::Fraction => verdict("", values[0] >= target),
            Unit::Seconds | Unit::SecondsFromRepair | Unit::Count => verdict("", most <= target),
        };
        println!("| {title} | {peers} | {connections} | {samples} | {shown} | {met} |");
    }
}
