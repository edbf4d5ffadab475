//! The health of the paths to one peer. All sessions with it share this, and it holds no verbs object.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::{Pair, Timing};

/// Of the failback delay, for a pair that flaps.
const MAX_DOUBLINGS: u32 = 6;

/// The revisions of a pair's two NICs.
pub type Revisions = (u32, u32);

#[derive(Clone, Debug)]
pub struct ProbeResult {
    /// The largest MTU that passed, or why none did.
    pub outcome: Result<u32, String>,
    pub at: Instant,
    /// Its writes had to queue, or were retransmitted.
    pub was_slow: bool,
    revisions: Revisions,
}

#[derive(Default)]
pub struct PathTable(HashMap<Pair, Record>);

#[derive(Default)]
struct Record {
    result: Option<ProbeResult>,
    /// Some session is probing. After this time, others stop waiting for it.
    probe_due: Option<Instant>,
    good_since: Option<Instant>,
    ever_good: bool,
    failures_in_a_row: u32,
    faults: u32,
    last_fault: Option<Instant>,
}

/// What to do about a primary pair that a session is not using.
#[derive(Debug, PartialEq, Eq)]
pub enum Failback {
    Probe,
    WaitUntil(Instant),
    Ready,
}

impl PathTable {
    pub fn result(&self, pair: Pair, revisions: Revisions) -> Option<&ProbeResult> {
        self.0.get(&pair)?.result.as_ref().filter(|result| result.revisions == revisions)
    }

    pub fn probe_due(&self, pair: Pair) -> Option<Instant> {
        self.0.get(&pair)?.probe_due
    }

    pub fn set_probe_due(&mut self, pair: Pair, due: Option<Instant>) {
        self.0.entry(pair).or_default().probe_due = due;
    }

    pub fn record(
        &mut self,
        pair: Pair,
        revisions: Revisions,
        outcome: Result<u32, String>,
        now: Instant,
    ) -> &mut ProbeResult {
        let record = self.0.entry(pair).or_default();
        if record.result.as_ref().is_some_and(|result| result.revisions != revisions) {
            (record.good_since, record.failures_in_a_row) = (None, 0);
        }
        if outcome.is_ok() {
            record.good_since.get_or_insert(now);
            (record.ever_good, record.failures_in_a_row) = (true, 0);
        } else {
            record.good_since = None;
            record.failures_in_a_row += 1;
        }
        record.result.insert(ProbeResult { outcome, at: now, was_slow: false, revisions })
    }

    /// A session left this pair because it failed. Those that leave for the same fault count once.
    pub fn note_fault(&mut self, pair: Pair, began: Instant, timing: &Timing, now: Instant) {
        let record = self.0.entry(pair).or_default();
        record.good_since = None;
        match record.last_fault {
            Some(last) if last >= began => return,
            Some(last) if now.saturating_duration_since(last) < timing.flap_window => record.faults += 1,
            _ => record.faults = 0,
        }
        record.last_fault = Some(now);
    }

    /// A pair must pass probes for `delay`, doubled for each recent fault, before sessions go back to it.
    pub fn failback(
        &self,
        pair: Pair,
        revisions: Revisions,
        delay: Duration,
        timing: &Timing,
        now: Instant,
    ) -> Failback {
        let (Some(record), Some(result)) = (self.0.get(&pair), self.result(pair, revisions)) else {
            return Failback::Probe;
        };
        let backoff = |max: Duration| max.min(timing.first_recheck * (1 << record.failures_in_a_row.min(16)));
        let next_probe = match (&result.outcome, record.good_since) {
            (Ok(_), Some(since)) => {
                let proven_at = since + delay * (1 << record.faults.min(MAX_DOUBLINGS));
                if result.at >= proven_at && now.saturating_duration_since(result.at) < timing.max_recheck {
                    return Failback::Ready;
                }
                proven_at.min(result.at + timing.max_recheck)
            }
            (Ok(_), None) => now,
            (Err(_), _) if record.ever_good => result.at + backoff(timing.max_recheck),
            (Err(_), _) => result.at + timing.max_recheck + backoff(timing.max_recheck_never_worked),
        };
        if next_probe <= now { Failback::Probe } else { Failback::WaitUntil(next_probe) }
    }
}
