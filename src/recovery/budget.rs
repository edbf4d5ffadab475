//! A deadline that only counts the time for which the network is to blame.

use std::time::{Duration, Instant};

/// A longer gap between two looks means that this process was stopped itself.
const LONGEST_STEP: Duration = Duration::from_secs(3);
const STEP_WHILE_STOPPED: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub struct Budget {
    spent: Duration,
    last_look: Instant,
}

impl Budget {
    pub fn start(now: Instant) -> Self {
        Self { spent: Duration::ZERO, last_look: now }
    }

    /// Returns all that has been spent. The time since the last look is added if it `counts`.
    pub fn advance(&mut self, now: Instant, counts: bool) -> Duration {
        let step = now.saturating_duration_since(std::mem::replace(&mut self.last_look, now));
        if counts {
            self.spent += if step > LONGEST_STEP { STEP_WHILE_STOPPED } else { step };
        }
        self.spent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_for_a_stopped_peer_is_free_and_being_stopped_nearly_so() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut budget = Budget::start(start);
        assert_eq!(budget.advance(at(1), true), Duration::from_secs(1));
        assert_eq!(budget.advance(at(100), false), Duration::from_secs(1));
        assert_eq!(budget.advance(at(1000), true), Duration::from_secs(1) + STEP_WHILE_STOPPED);
    }
}
