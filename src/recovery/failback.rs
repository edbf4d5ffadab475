//! The way back to the primary pairs, which are those of the NICs that NCCL chose.
//!
//! The delay before it is `Config::failback`, which `PathTable::failback` doubles for a pair that flaps.

use std::time::{Duration, Instant};

use super::timers::{FAILBACK_POLL_INTERVAL, PATHS, PROBE_WRITES_TIMEOUT};
use crate::path::Pair;
use crate::path::planner::Planner;
use crate::path::table::{Failback, PathTable};

/// What a running session should do about the primary pairs that it is not on.
#[derive(Default)]
pub struct Plan {
    pub probe: Vec<Pair>,
    /// One that has passed its probes for long enough.
    pub repaired: Option<Pair>,
    pub next_poll: Option<Instant>,
}

pub fn plan(planner: &Planner, paths: &PathTable, delay: Duration, now: Instant) -> Plan {
    let mut plan = Plan::default();
    let is_candidate = |&pair: &Pair| planner.addresses(pair).is_ok() && !planner.is_current(pair);
    for pair in planner.primary_pairs().into_iter().filter(is_candidate) {
        let mut next_poll = now + FAILBACK_POLL_INTERVAL;
        match paths.failback(pair, planner.revisions(pair), delay, &PATHS, now) {
            Failback::WaitUntil(time) => next_poll = time,
            Failback::Probe if paths.probe(pair, planner.priority).is_none() => plan.probe.push(pair),
            // It will probably fail again, and thousands of sessions may be waiting.
            Failback::Probe if planner.failure_reason(paths, pair).is_some() => {
                next_poll = now + PROBE_WRITES_TIMEOUT
            }
            Failback::Probe => {}
            Failback::Ready => plan.repaired = Some(pair),
        }
        plan.next_poll = Some(plan.next_poll.map_or(next_poll, |earlier| earlier.min(next_poll)));
    }
    plan
}
