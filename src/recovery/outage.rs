//! A stretch of time in which a session has no working path, or doubts the one that it has.

use std::time::{Duration, Instant};

use super::timers::{GAP_WHILE_STOPPED, MAX_POLL_GAP};
use crate::error::{Cause, End, Error, error};

const MAX_HISTORY: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutageKind {
    /// The session has never run.
    Connect,
    /// Acknowledgements are missing, but the QPs are still up.
    Stall,
    Fault,
    /// A failback or a drill.
    Planned,
}

pub struct Outage {
    pub kind: OutageKind,
    pub began: Instant,
    /// It began with a change of one of this end's own ports.
    pub began_at_own_port: bool,
    /// Older probe results prove nothing.
    pub ignore_probes_before: Option<Instant>,
    /// An older pass of the path in use proves nothing either.
    pub doubts_current_since: Option<Instant>,
    /// Requests wait at one end or the other, or may soon.
    pub is_urgent: bool,
    /// QPs have failed on a path that passed its probes. From then on, all time counts against the hold.
    pub distrusts_probes: bool,
    /// The time that counts against the hold.
    pub held: Stopwatch,
    /// The time for which the peer has not answered: its host at the sender, and its process at the receiver.
    pub unanswered: Stopwatch,
    /// A probe of the path in use has failed during this stall.
    pub path_has_failed: bool,
    /// It has been reported as a fault.
    pub is_reported: bool,
    pub has_reported_gpu_limit: bool,
    /// The receiver has told the sender that its hold has run out.
    pub has_sent_hold: bool,
    history: Vec<String>,
    omitted: usize,
}

impl Outage {
    pub fn new(kind: OutageKind, now: Instant) -> Self {
        Self {
            kind,
            began: now,
            began_at_own_port: false,
            ignore_probes_before: None,
            doubts_current_since: None,
            is_urgent: kind != OutageKind::Fault,
            distrusts_probes: false,
            held: Stopwatch::start(now),
            unanswered: Stopwatch::start(now),
            path_has_failed: false,
            is_reported: false,
            has_reported_gpu_limit: false,
            has_sent_hold: false,
            history: Vec::new(),
            omitted: 0,
        }
    }

    /// Adds a reason. A connect and a fault keep their kind. The history keeps the first reasons and the last.
    pub fn add(&mut self, kind: OutageKind, reason: &Error, now: Instant) {
        if matches!(self.kind, OutageKind::Stall | OutageKind::Planned) {
            self.kind = kind;
        }
        if self.history.is_empty() {
            self.began_at_own_port = reason.end() == End::Local
                && matches!(reason.cause(), Cause::PortDown | Cause::AddressChanged);
        } else if self.history.len() == MAX_HISTORY {
            self.history.remove(MAX_HISTORY / 2);
            self.omitted += 1;
        }
        self.history.push(format!("at {:.1} s, {reason}", self.age(now).as_secs_f32()));
    }

    pub fn history(&self) -> String {
        let omitted = (self.omitted > 0).then(|| format!("{} more left out", self.omitted));
        self.history.iter().cloned().chain(omitted).collect::<Vec<_>>().join("; ")
    }

    pub fn age(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.began)
    }
}

/// The reason for the outage of a drill.
pub fn drill() -> Error {
    error!(Drill, "a drill (NCCL_KEEL_DRILL)")
}

/// Adds up chosen stretches of time, and next to none in which this process was stopped.
#[derive(Clone, Copy)]
pub struct Stopwatch {
    total: Duration,
    last_read: Instant,
    is_running: bool,
}

impl Stopwatch {
    fn start(now: Instant) -> Self {
        Self { total: Duration::ZERO, last_read: now, is_running: false }
    }

    /// Returns the total. The time since the last call is added if it `counts` now, and did then.
    pub fn advance(&mut self, now: Instant, counts: bool) -> Duration {
        let gap = now.saturating_duration_since(std::mem::replace(&mut self.last_read, now));
        if std::mem::replace(&mut self.is_running, counts) && counts {
            self.total += if gap > MAX_POLL_GAP { GAP_WHILE_STOPPED } else { gap };
        }
        self.total
    }
}
