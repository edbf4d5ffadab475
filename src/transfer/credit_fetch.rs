//! When a sender without a credit looks for one that waits at the receiver, which may have stopped calling.

use std::time::{Duration, Instant};

/// Most waits are for a receiver that is merely late, and end sooner than this.
const SHORTEST_WAIT: Duration = Duration::from_micros(100);
const LONGEST_WAIT: Duration = Duration::from_millis(20);
/// By then the receiver's own tick has sent what waited.
const LOOK_FOR: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct CreditFetchTimer {
    /// The message that has no credit.
    sequence: u64,
    next_look: Option<Look>,
}

#[derive(Clone, Copy)]
struct Look {
    due: Instant,
    /// Since the look before it.
    wait: Duration,
    /// Since the hunger began.
    waited: Duration,
}

impl CreditFetchTimer {
    /// A receiver that still calls sends its credits within a send's `latency`, so the first look waits for longer.
    /// The others come more rarely. `may_wait` says whether any credit can be waiting at all.
    pub fn is_time_to_look(
        &mut self,
        sequence: u64,
        latency: Duration,
        may_wait: impl FnOnce() -> bool,
        clock: impl Fn() -> Instant,
    ) -> bool {
        let after = |wait: Duration, waited| {
            let wait = wait.clamp(SHORTEST_WAIT, LONGEST_WAIT);
            Look { due: clock() + wait, wait, waited: waited + wait }
        };
        if std::mem::replace(&mut self.sequence, sequence) != sequence {
            self.next_look = may_wait().then(|| after(2 * latency, Duration::ZERO));
            return false;
        }
        let Some(look) = self.next_look.filter(|look| clock() >= look.due) else { return false };
        self.next_look = (look.waited < LOOK_FOR).then(|| after(4 * look.wait, look.waited));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds at which it looks, in ten seconds without message `sequence`.
    fn looks(hunger: &mut CreditFetchTimer, sequence: u64, may_wait: bool) -> Vec<u64> {
        let (start, latency) = (Instant::now(), Duration::from_millis(1));
        let mut is_time = |&at: &u64| {
            hunger.is_time_to_look(sequence, latency, || may_wait, || start + Duration::from_millis(at))
        };
        (0..10_000).filter(&mut is_time).collect()
    }

    #[test]
    fn looks_thin_out_and_end_and_begin_anew_with_the_next_message() {
        let mut hunger = CreditFetchTimer::default();
        assert_eq!(looks(&mut hunger, 100, true), [2, 10, 30, 50, 70, 90, 110]);
        assert_eq!(looks(&mut hunger, 101, false), [0; 0]);
        assert_eq!(looks(&mut hunger, 102, true), [2, 10, 30, 50, 70, 90, 110]);
    }
}
