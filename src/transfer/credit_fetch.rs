//! When a sender without a credit reads the receiver's ring, in case the receiver coalesced one and stopped calling.

use std::time::{Duration, Instant};

/// Most waits are for a receiver that is merely late, and end sooner than this.
const MIN_WAIT: Duration = Duration::from_micros(100);
const MAX_WAIT: Duration = Duration::from_millis(20);
/// By then the receiver's own tick has sent its credits.
const TIMEOUT: Duration = Duration::from_millis(100);
const MAX_SKIPS: u8 = u8::MAX;

#[derive(Default)]
pub struct CreditFetchTimer(Option<NextFetch>);

struct NextFetch {
    due: Instant,
    /// Since the fetch before it.
    wait: Duration,
    /// Since the first declined send.
    waited: Duration,
    last_checked: Instant,
    skips: u8,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Advice {
    Fetch,
    /// This many declined sends need not ask again, which spares a spinning caller the clock.
    Skip(u8),
}

impl CreditFetchTimer {
    /// A timer for a credit that is missing since `now`. A receiver that still calls sends it within `latency`.
    pub fn started(now: Instant, latency: Duration) -> Self {
        Self(Some(NextFetch::after(now, 2 * latency, Duration::ZERO)))
    }

    pub fn check(&mut self, clock: impl FnOnce() -> Instant) -> Advice {
        let Some(next) = &mut self.0 else { return Advice::Skip(MAX_SKIPS) };
        let now = clock();
        if now < next.due {
            let is_spinning = now < std::mem::replace(&mut next.last_checked, now) + MIN_WAIT;
            next.skips = if is_spinning { next.skips.saturating_mul(2) | 1 } else { next.skips / 2 };
            return Advice::Skip(next.skips);
        }
        self.0 = (next.waited < TIMEOUT).then(|| NextFetch::after(now, 4 * next.wait, next.waited));
        Advice::Fetch
    }
}

impl NextFetch {
    fn after(now: Instant, wait: Duration, waited: Duration) -> Self {
        let wait = wait.clamp(MIN_WAIT, MAX_WAIT);
        Self { due: now + wait, wait, waited: waited + wait, last_checked: now, skips: 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The microseconds at which a caller fetches that is declined every `period` for a second, and its clock readings.
    fn fetches(period: usize) -> (Vec<u64>, usize) {
        let start = Instant::now();
        let mut timer = CreditFetchTimer::started(start, Duration::from_millis(1));
        let (mut times, mut fetches, mut readings) = ((0..1_000_000).step_by(period), Vec::new(), 0);
        while let Some(at) = times.next() {
            let clock = || {
                readings += 1;
                start + Duration::from_micros(at)
            };
            match timer.check(clock) {
                Advice::Fetch => fetches.push(at),
                Advice::Skip(skips) => times.by_ref().take(skips.into()).for_each(drop),
            }
        }
        (fetches, readings)
    }

    #[test]
    fn fetches_thin_out_and_end_and_a_slow_caller_skips_none() {
        assert_eq!(fetches(1000).0, [2000, 10_000, 30_000, 50_000, 70_000, 90_000, 110_000]);
    }

    #[test]
    fn a_spinning_caller_seldom_reads_the_clock_and_still_fetches_in_time() {
        let (fetches, readings) = fetches(1);
        assert!(fetches.len() == 7 && (2000..2200).contains(&fetches[0]), "{fetches:?}");
        assert!(readings < 2000, "{readings}");
    }
}
