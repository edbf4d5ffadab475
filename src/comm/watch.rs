//! What a comm learns of its QPs from tick to tick: how long they may stay silent, and at a sender how fast each is.

use std::time::{Duration, Instant};

use super::stats::CommStats;
use crate::control::message::EpochParams;
use crate::rdma::qp_set::QpSet;
use crate::transfer::QpMask;
use crate::transfer::sender::Sender;
use crate::transfer::throughput::{InFlight, Throughput, ThroughputMeter};
use crate::transfer::watchdog::{self, StallTimer, Tick};

/// A period of bulk traffic, for the session to judge.
#[derive(Clone, Copy, Debug)]
pub struct BulkPeriod {
    pub throughput: Throughput,
    pub lagging: QpMask,
    pub slowest_rail: usize,
}

#[derive(Default)]
pub struct QpWatch {
    pub stall_timer: StallTimer,
    /// As of the last tick.
    was_stalled: bool,
    meter: ThroughputMeter,
    /// The latest, until the session takes it.
    pub period: Option<BulkPeriod>,
}

impl QpWatch {
    pub fn resume(&mut self, sender: &mut Sender, params: &EpochParams) {
        sender.set_routes(params.layout, &params.flow_labels);
        // What the old path carried says nothing of the new one.
        (self.meter, self.period) = Default::default();
    }

    /// Returns whether a stall has begun or ended since the last call.
    pub fn check(&mut self, qps: &mut QpSet, tick: Tick) -> bool {
        let is_still_stalled = watchdog::stall(qps).is_some();
        watchdog::check(qps, &mut self.stall_timer, tick);
        let is_stalled = watchdog::stall(qps).is_some();
        std::mem::replace(&mut self.was_stalled, is_stalled) != is_stalled || is_still_stalled != is_stalled
    }

    /// Returns what is in flight, and whether a period has ended.
    pub fn measure(
        &mut self,
        (sender, qps): (&mut Sender, &mut QpSet),
        stats: &CommStats,
        now: Instant,
        elapsed: Duration,
    ) -> (InFlight, bool) {
        let in_flight = sender.in_flight();
        if in_flight.sends == 0 {
            return (in_flight, false);
        }
        sender.balance(elapsed);
        if sender.wants_order() {
            qps.report_order();
        }
        let Some(throughput) = self.meter.tick(in_flight, stats.bytes_done(), now, elapsed) else {
            return (in_flight, false);
        };
        let rate = |&rail: &usize| stats.rails[rail].busy_bytes_per_s().unwrap_or(u64::MAX);
        let slowest_rail = (0..stats.rails.len()).min_by_key(rate).unwrap_or(0);
        self.period = Some(BulkPeriod { throughput, lagging: sender.lagging_qps(), slowest_rail });
        (in_flight, true)
    }
}
