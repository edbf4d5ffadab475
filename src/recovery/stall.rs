//! Whether a stall calls for new QPs. They stay up until a path is proven, so congestion alone breaks nothing.

use std::time::Instant;

use super::outage::Outage;
use super::timers::{MAX_STALL_DOUBLINGS, PROGRESS_GRACE, STALL_BACKOFF_RESET};
use crate::config::Config;
use crate::path::Rail;
use crate::path::planner::Planner;
use crate::path::table::PathTable;

/// What the sender remembers from one stall to the next.
#[derive(Default)]
pub struct StallPolicy {
    /// Recent rebuilds on the same path, and when the last was.
    rebuilds: Option<(u32, Instant)>,
    /// Since when every epoch has stalled without moving anything.
    pub no_progress_since: Option<Instant>,
}

impl StallPolicy {
    /// `best` is the path that has passed its probes since the stall began, if one has.
    pub fn calls_for_rebuild(
        &mut self,
        best: &[Rail],
        (planner, paths): (&Planner, &PathTable),
        outage: &mut Outage,
        config: &Config,
        now: Instant,
    ) -> bool {
        if best.is_empty() || !config.recovery {
            return false;
        }
        if best != planner.current {
            return true;
        }
        // A probe that had to queue shows congestion, which new QPs would only add to. It is tried again.
        let Some(passed_at) = planner.current_passed_promptly_at(paths) else {
            (outage.ignore_probes_before, outage.doubts_current_since) = (Some(now), Some(now));
            return false;
        };
        if now < passed_at + PROGRESS_GRACE {
            return false;
        }
        // The path is clear, so the QPs sit in a long retransmission timeout, or on a dead ECMP route.
        let recent =
            self.rebuilds.filter(|&(_, at)| now < at + STALL_BACKOFF_RESET).map_or(0, |(count, _)| count);
        let stalls = (1 << recent.min(MAX_STALL_DOUBLINGS)) - u32::from(outage.path_has_failed);
        if outage.age(now) < config.stall * stalls {
            // The path may yet fail during this wait, so it is probed again.
            if outage.doubts_current_since.is_none_or(|since| now >= since + config.stall) {
                (outage.ignore_probes_before, outage.doubts_current_since) = (Some(now), Some(now));
            }
            return false;
        }
        self.rebuilds = Some((recent + 1, now));
        true
    }
}
