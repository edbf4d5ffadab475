//! Has a job run after every wake-up, but never twice at once, and once for many wake-ups that come together.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// Set while the job waits for a thread, or runs.
const SCHEDULED: u8 = 1;
/// Set if there was a wake-up since the job last began.
const WOKEN: u8 = 2;

#[derive(Default)]
pub struct Schedule(AtomicU8);

impl Schedule {
    /// Notes a wake-up. True if the caller must arrange a call of [`Self::run`].
    #[must_use]
    pub fn wake(&self) -> bool {
        self.0.fetch_or(SCHEDULED | WOKEN, AcqRel) & SCHEDULED == 0
    }

    /// Runs `job`, which sees all that was done before the wake-ups so far. True if the caller must arrange another
    /// call.
    #[must_use]
    pub fn run(&self, job: impl FnOnce()) -> bool {
        self.0.swap(SCHEDULED, AcqRel);
        job();
        self.0.compare_exchange(SCHEDULED, 0, AcqRel, Acquire).is_err()
    }
}
