//! The way back to the primary pairs, which are those of the NICs that NCCL chose.
//!
//! The delay before it is `Config::failback`, which `PathTable::failback` doubles for a pair that flaps.

use std::time::{Duration, Instant};

use super::timers::{FAILBACK_POLL_INTERVAL, PATHS};
use crate::error::{End, Error, error};
use crate::path::Pair;
use crate::path::planner::{Planner, Side};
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
            Failback::Probe if paths.probe_due(pair).is_none() => plan.probe.push(pair),
            Failback::Probe => {}
            Failback::Ready => plan.repaired = Some(pair),
        }
        plan.next_poll = Some(plan.next_poll.map_or(next_poll, |earlier| earlier.min(next_poll)));
    }
    plan
}

/// Why a pair that a session is going back to has failed again, if it has.
pub fn failure(pair: Pair, planner: &Planner, paths: &PathTable) -> Option<Error> {
    let reason = planner.failure_reason(paths, pair)?;
    let at = |end, side: &Side, nic| match side.inventory.address(nic) {
        Err(error) => Some(error.at(end)),
        Ok(_) => (!side.allowed.contains(nic)).then(|| error!(GpuTooFar, "{reason}").at(end)),
    };
    let of_ends = at(End::Local, &planner.sender, pair.sender)
        .or_else(|| at(End::Peer, &planner.receiver, pair.receiver));
    Some(of_ends.unwrap_or_else(|| error!(ProbeFailed, "{reason}")))
}
