//! The way back to the primary pairs, which are those of the NICs that NCCL chose, and from a slow standby to a faster.
//!
//! The delay before it is `Config::failback`, which `PathTable::failback` doubles for a pair that flaps.

use std::time::{Duration, Instant};

use super::timers::{FAILBACK_POLL_INTERVAL, PATHS, PROBE_WRITES_TIMEOUT};
use crate::path::Pair;
use crate::path::planner::Planner;
use crate::path::table::{Failback, PathTable};

/// Of faster standbys, at once. There may be dozens, and each may block.
const MAX_STANDBY_PROBES: usize = 4;

/// What a running session should do about the better pairs that it is not on.
#[derive(Default)]
pub struct Plan {
    pub probe: Vec<Pair>,
    /// The best that has passed its probes for long enough.
    pub repaired: Option<Pair>,
    pub next_poll: Option<Instant>,
}

pub fn plan(planner: &Planner, paths: &PathTable, delay: Duration, now: Instant) -> Plan {
    let mut plan = Plan::default();
    let is_candidate = |&pair: &Pair| planner.addresses(pair).is_ok() && !planner.is_current(pair);
    let is_probed = |pair| paths.probe(pair, planner.priority).is_some();
    let mut candidates: Vec<_> = planner.primary_pairs().into_iter().filter(is_candidate).collect();
    let (primaries, faster) = (candidates.len(), planner.faster_standbys(paths));
    let mut room = MAX_STANDBY_PROBES.saturating_sub(faster.iter().filter(|&&pair| is_probed(pair)).count());
    candidates.extend(faster);
    for (place, pair) in candidates.into_iter().enumerate() {
        let mut next_poll = now + FAILBACK_POLL_INTERVAL;
        match paths.failback(pair, planner.revisions(pair), delay, &PATHS, now) {
            Failback::WaitUntil(time) => next_poll = time,
            Failback::Probe if !is_probed(pair) && (place < primaries || room > 0) => {
                room -= usize::from(place >= primaries);
                plan.probe.push(pair);
            }
            // It will probably fail again, and thousands of sessions may be waiting.
            Failback::Probe if planner.failure_reason(paths, pair).is_some() => {
                next_poll = now + PROBE_WRITES_TIMEOUT
            }
            Failback::Probe => {}
            Failback::Ready => plan.repaired = plan.repaired.or(Some(pair)),
        }
        plan.next_poll = Some(plan.next_poll.map_or(next_poll, |earlier| earlier.min(next_poll)));
    }
    plan
}
