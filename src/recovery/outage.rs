//! A stretch of time in which a session has no working path, or doubts the one it has.

use std::time::{Duration, Instant};

use super::budget::Budget;

const MOST_HISTORY: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutageKind {
    Connecting,
    /// Acknowledgements are missing, but the lanes are still up.
    Stall,
    Fault,
    /// Going back to a repaired port, or a drill.
    Planned,
}

pub struct Outage {
    pub nature: OutageKind,
    pub began: Instant,
    /// Older probe results prove nothing.
    pub trust_from: Option<Instant>,
    pub budget: Budget,
    /// Counts the time for which the peer's host has not answered.
    pub silence: Budget,
    /// The log has been told.
    pub announced: bool,
    pub told_of_gpu: bool,
    history: Vec<String>,
    omitted: usize,
}

impl Outage {
    pub fn new(nature: OutageKind, now: Instant) -> Self {
        Self {
            nature,
            began: now,
            trust_from: None,
            budget: Budget::start(now),
            silence: Budget::start(now),
            announced: false,
            told_of_gpu: false,
            history: Vec::new(),
            omitted: 0,
        }
    }

    /// Keeps the first causes and the last.
    pub fn note(&mut self, cause: &str, now: Instant) {
        if self.history.len() == MOST_HISTORY {
            self.history.remove(MOST_HISTORY / 2);
            self.omitted += 1;
        }
        self.history.push(format!("at {:.1} s, {cause}", self.age(now).as_secs_f32()));
    }

    pub fn history(&self) -> String {
        let omitted = (self.omitted > 0).then(|| format!("{} more left out", self.omitted));
        self.history.iter().cloned().chain(omitted).collect::<Vec<_>>().join("; ")
    }

    pub fn age(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.began)
    }

    /// Quick at first, and then slow enough for thousands of sessions to wait together.
    pub fn next_look(&self, now: Instant) -> Instant {
        now + (self.age(now) / 8).clamp(Duration::from_millis(10), Duration::from_millis(200))
    }
}
