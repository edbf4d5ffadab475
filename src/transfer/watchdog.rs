//! Notices a lane whose work is not acknowledged. Waiting for the peer to post is never suspect.

use std::time::{Duration, Instant};

/// One look at a lane's send queue.
#[derive(Clone, Copy)]
pub struct Reading {
    /// Changes whenever work is acknowledged.
    pub acknowledged: u16,
    pub awaits_completion: bool,
    /// Credits were posted that will bring no completion.
    pub has_unsignalled: bool,
    /// The comm waits for something from the peer.
    pub waits_for_peer: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    Fine,
    /// Post a signalled empty write. The NIC of a slow or stopped peer still acknowledges it.
    KeepaliveDue,
    Stalled,
}

#[derive(Clone, Copy, Default)]
pub struct Watchdog {
    /// What the lane looked like, and since when.
    unchanged: Option<((u16, bool), Instant)>,
}

impl Watchdog {
    pub fn check(&mut self, lane: Reading, now: Instant, stall: Duration) -> Finding {
        if !lane.awaits_completion && !lane.waits_for_peer {
            self.unchanged = None;
            return Finding::Fine;
        }
        let look = (lane.acknowledged, lane.awaits_completion);
        let since = self.unchanged.filter(|&(before, _)| before == look).map_or(now, |(_, since)| since);
        self.unchanged = Some((look, since));
        let quiet = now.saturating_duration_since(since);
        if lane.awaits_completion {
            return if quiet >= stall { Finding::Stalled } else { Finding::Fine };
        }
        if quiet < if lane.has_unsignalled { stall / 8 } else { stall * 3 } {
            return Finding::Fine;
        }
        self.unchanged = Some(((lane.acknowledged, true), now));
        Finding::KeepaliveDue
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STALL: Duration = Duration::from_secs(1);
    const IDLE: Reading =
        Reading { acknowledged: 0, awaits_completion: false, has_unsignalled: false, waits_for_peer: false };

    fn findings(readings: &[(u64, Reading)]) -> Vec<Finding> {
        let (start, mut watchdog) = (Instant::now(), Watchdog::default());
        readings
            .iter()
            .map(|&(at, lane)| watchdog.check(lane, start + Duration::from_millis(at), STALL))
            .collect()
    }

    #[test]
    fn only_work_without_progress_is_a_stall() {
        let busy = |acknowledged| Reading { acknowledged, awaits_completion: true, ..IDLE };
        let seen =
            findings(&[(0, IDLE), (9000, busy(0)), (9900, busy(1)), (10_800, busy(1)), (10_900, busy(1))]);
        assert_eq!(seen, [Finding::Fine, Finding::Fine, Finding::Fine, Finding::Fine, Finding::Stalled]);
    }

    #[test]
    fn a_waiting_end_pings_soon_after_a_credit_and_then_rarely() {
        let credited = Reading { waits_for_peer: true, has_unsignalled: true, ..IDLE };
        let confirmed = Reading { waits_for_peer: true, acknowledged: 2, ..IDLE };
        let seen = findings(&[
            (0, credited),
            (200, credited),
            (300, confirmed),
            (3000, confirmed),
            (3300, confirmed),
        ]);
        assert_eq!(
            seen,
            [Finding::Fine, Finding::KeepaliveDue, Finding::Fine, Finding::Fine, Finding::KeepaliveDue]
        );
    }
}
