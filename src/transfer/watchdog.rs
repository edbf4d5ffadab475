//! Notices a QP whose work is not acknowledged. Waiting for the peer to post is never suspect.

use std::time::{Duration, Instant};

/// A stall is this many usual waits, if that is longer than the setting.
const WAITS_PER_STALL: u32 = 3;
/// Times the setting.
const MAX_STALL_STRETCH: u32 = 8;

/// How long a connection's work may stay unacknowledged. It follows the waits on a long or crowded path.
#[derive(Default)]
pub struct StallTimer {
    usual_wait: Duration,
}

impl StallTimer {
    pub fn limit(&self, setting: Duration) -> Duration {
        (WAITS_PER_STALL * self.usual_wait).clamp(setting, setting.saturating_mul(MAX_STALL_STRETCH))
    }

    /// A wait has ended in an acknowledgement. One outage that heals by itself changes little.
    pub fn note(&mut self, wait: Duration, setting: Duration) {
        self.usual_wait = (3 * self.usual_wait + wait.min(self.limit(setting).saturating_mul(2))) / 4;
    }
}

/// One look at a QP's send queue.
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
    /// A signalled empty write is to be posted. The NIC of a slow or stopped peer still acknowledges it.
    KeepaliveDue,
    Stalled,
}

#[derive(Clone, Copy, Default)]
pub struct Watchdog {
    /// How the QP looked, and since when.
    unchanged: Option<(Look, Instant)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Look {
    acknowledged: u16,
    awaits_completion: bool,
}

impl Watchdog {
    /// For how long work has waited with no acknowledgement, as of the last check.
    pub fn silence(&self, now: Instant) -> Duration {
        let waiting = self.unchanged.filter(|(look, _)| look.awaits_completion);
        waiting.map_or(Duration::ZERO, |(_, since)| now.saturating_duration_since(since))
    }

    /// How long the wait lasted that an acknowledgement has ended since the last check, if one has.
    pub fn ended_wait(&self, acknowledged: u16, now: Instant) -> Option<Duration> {
        self.unchanged.filter(|(look, _)| look.acknowledged != acknowledged).map(|_| self.silence(now))
    }

    pub fn check(&mut self, qp: Reading, now: Instant, stall: Duration) -> Finding {
        if !qp.awaits_completion && !qp.waits_for_peer {
            self.unchanged = None;
            return Finding::Fine;
        }
        let look = Look { acknowledged: qp.acknowledged, awaits_completion: qp.awaits_completion };
        let since = self.unchanged.filter(|&(before, _)| before == look).map_or(now, |(_, since)| since);
        self.unchanged = Some((look, since));
        let quiet = now.saturating_duration_since(since);
        if qp.awaits_completion {
            return if quiet >= stall { Finding::Stalled } else { Finding::Fine };
        }
        if quiet < if qp.has_unsignalled { stall / 8 } else { stall } {
            return Finding::Fine;
        }
        self.unchanged = Some((Look { awaits_completion: true, ..look }, now));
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
            .map(|&(at, qp)| watchdog.check(qp, start + Duration::from_millis(at), STALL))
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
    fn the_limit_follows_long_waits_and_forgets_one_outage() {
        let (mut timer, tick) = (StallTimer::default(), Duration::from_millis(100));
        let mut limit_after = |wait, times| {
            (0..times).for_each(|_| timer.note(wait, STALL));
            timer.limit(STALL)
        };
        assert_eq!(limit_after(tick, 20), STALL);
        assert!(limit_after(60 * STALL, 1) < 2 * STALL);
        assert_eq!(limit_after(tick, 3), STALL);
        assert!(limit_after(2 * STALL, 3) > 3 * STALL);
        assert_eq!(limit_after(60 * STALL, 20), MAX_STALL_STRETCH * STALL);
    }

    #[test]
    fn a_waiting_end_sends_a_keepalive_soon_after_a_credit_and_then_rarely() {
        let credited = Reading { waits_for_peer: true, has_unsignalled: true, ..IDLE };
        let confirmed = Reading { waits_for_peer: true, acknowledged: 2, ..IDLE };
        let seen = findings(&[
            (0, credited),
            (200, credited),
            (300, confirmed),
            (1000, confirmed),
            (1300, confirmed),
        ]);
        assert_eq!(
            seen,
            [Finding::Fine, Finding::KeepaliveDue, Finding::Fine, Finding::Fine, Finding::KeepaliveDue]
        );
    }
}
