//! What the service's tick asks of a wire: whether its lanes have work, and whether that work moves.

use std::time::{Duration, Instant};

use super::{DataQp, QpSet};
use crate::transfer::watchdog::{Finding, Reading};

impl QpSet {
    pub(crate) fn awaits_completion(&self) -> bool {
        self.lanes.iter().any(DataQp::awaits_completion)
    }

    pub(crate) fn is_busy(&self, rail: usize) -> bool {
        self.lanes.iter().skip(rail).step_by(self.cqs.count()).any(DataQp::awaits_completion)
    }

    /// Changes whenever work is acknowledged.
    pub(crate) fn progress(&self) -> u64 {
        self.lanes.iter().map(|lane| u64::from(lane.acknowledged)).sum()
    }

    /// Pings each lane that has room, also behind unacknowledged work: a later packet shows the peer's NIC that one
    /// was lost, long before the retransmit timer would.
    pub(crate) fn send_keepalive(&mut self) {
        for index in 0..self.lanes.count() {
            if self.lanes[index].has_room() {
                self.write_ring(index, 0..0, true);
            }
        }
    }

    /// Pings the lanes that are due. Returns a rail that has stalled.
    pub(crate) fn watch(&mut self, waits_for_peer: bool, now: Instant, stall: Duration) -> Option<u8> {
        let mut stalled = None;
        for index in 0..self.lanes.count() {
            let lane = &mut self.lanes[index];
            let reading = Reading {
                acknowledged: lane.acknowledged,
                awaits_completion: lane.awaits_completion(),
                has_unsignalled: lane.posted != lane.signalled,
                waits_for_peer,
            };
            match lane.watchdog.check(reading, now, stall) {
                Finding::Fine => {}
                // An empty write names no memory, so it needs no key.
                Finding::KeepaliveDue => self.write_ring(index, 0..0, true),
                Finding::Stalled => stalled = Some((index % self.cqs.count()) as u8),
            }
        }
        stalled
    }
}
