//! What every kind of job under test can do, and the record of what happened to it.

use std::env;
use std::time::{Duration, Instant};

use keel_rig::fabric::{Fault, Nic};
use keel_rig::{Cluster, LogLine};

use crate::figures::Figure;

const MAX_LINES_SHOWN: usize = 80;

/// Processes that move checked data. A step that fails panics.
pub trait Job {
    /// Makes the faults present or absent.
    fn set_faults(&mut self, faults: &[(Nic, Fault)], present: bool);

    /// Lets an outage or a load last. Nothing may fail meanwhile.
    fn sleep(&mut self, time: Duration);

    /// Waits until every busy connection has moved more than it can have had in flight.
    fn await_traffic(&mut self);

    /// Ends the traffic, checks for leaks, and gives what was measured.
    fn finish(&mut self) -> Vec<Figure>;

    /// The last of what was injected and logged.
    fn transcript(self) -> String;

    fn inject(&mut self, faults: &[(Nic, Fault)]) {
        self.set_faults(faults, true);
    }

    fn repair(&mut self, faults: &[(Nic, Fault)]) {
        self.set_faults(faults, false);
    }
}

/// What was injected and logged, in order.
pub struct Transcript {
    began: Instant,
    lines: Vec<String>,
}

impl Transcript {
    pub fn new() -> Self {
        Self { began: Instant::now(), lines: Vec::new() }
    }

    pub fn note(&mut self, text: &str) {
        self.lines.push(format!("  {:7.3} {text}\n", self.began.elapsed().as_secs_f32()));
    }

    pub fn note_log(&mut self, rank: &str, log: &[LogLine]) {
        for LogLine { is_warning, text } in log {
            self.note(&format!("{rank} {} {text}", if *is_warning { "WARN" } else { "info" }));
        }
    }

    pub fn note_faults(&mut self, cluster: &Cluster, faults: &[(Nic, Fault)], present: bool) {
        let what: Vec<_> =
            faults.iter().map(|&(nic, fault)| format!("{fault:?} at {}", cluster.name(nic))).collect();
        self.note(&format!("* {} {}", if present { "inject" } else { "repair" }, what.join(", ")));
    }

    /// Its last lines, or all of them if `NCCL_DEBUG` is set. Then what the ranks wrote to standard error.
    pub fn show(&self, cluster: &Cluster) -> String {
        let shown = if log_level().is_empty() { MAX_LINES_SHOWN } else { usize::MAX };
        self.lines[self.lines.len().saturating_sub(shown)..].concat() + &cluster.log()
    }
}

/// The ranks' `NCCL_DEBUG`.
pub fn log_level() -> String {
    env::var("NCCL_DEBUG").unwrap_or_default()
}
