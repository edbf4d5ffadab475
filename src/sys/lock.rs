//! A comm's lock. Its owner takes it millions of times a second and anyone else holds it only for moments, so
//! it costs one atomic exchange where a sleeping lock costs two.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU32};
use std::time::Duration;

use parking_lot::lock_api::{self, GuardSend, RawMutex};

use super::fork::InChild;

pub type SpinLock<T> = lock_api::Mutex<RawSpinLock, T>;
pub type SpinGuard<'a, T> = lock_api::MutexGuard<'a, RawSpinLock, T>;

const SPINS: u32 = 200;
const YIELDS: u32 = 20;
/// The pause once spinning and yielding have failed: the holder has lost its core, perhaps to this very thread.
const SLEEP: Duration = Duration::from_micros(50);

const UNUSED: u8 = 0;
const HELD: u8 = 1;
/// Free, and taken at some time since [`release_as_unused`].
const USED: u8 = 2;

pub struct RawSpinLock {
    state: AtomicU8,
    /// The threads that wait. New callers let them go first, or a busy owner would starve them.
    waiters: AtomicU32,
}

// SAFETY: only the thread whose exchange finds it not held proceeds, and acquire and release order its accesses.
unsafe impl RawMutex for RawSpinLock {
    const INIT: Self = Self { state: AtomicU8::new(UNUSED), waiters: AtomicU32::new(0) };
    type GuardMarker = GuardSend;

    #[inline(always)]
    fn lock(&self) {
        if !self.try_lock() {
            self.wait();
        }
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        self.waiters.load(Relaxed) == 0 && self.state.swap(HELD, Acquire) != HELD
    }

    #[inline(always)]
    unsafe fn unlock(&self) {
        self.state.store(USED, Release);
    }
}

impl RawSpinLock {
    #[cold]
    fn wait(&self) {
        (0..SPINS + YIELDS).take_while(|_| self.waiters.load(Relaxed) > 0).for_each(pause);
        self.waiters.fetch_add(1, Relaxed);
        let mut round = 0;
        while self.state.load(Relaxed) == HELD || self.state.swap(HELD, Acquire) == HELD {
            pause(round);
            round = round.saturating_add(1);
        }
        self.waiters.fetch_sub(1, Relaxed);
    }
}

/// A held lock whose slot is known to be filled. It is one word wide.
#[repr(transparent)]
pub struct FilledGuard<'a, T>(SpinGuard<'a, Option<Box<T>>>);

impl<'a, T> FilledGuard<'a, T> {
    #[inline(always)]
    pub fn new(guard: SpinGuard<'a, Option<Box<T>>>) -> Option<Self> {
        guard.is_some().then(|| Self(guard))
    }

    #[inline(always)]
    pub fn get(&mut self) -> &mut T {
        // SAFETY: it was filled when it was locked, and this guard gives no way to empty it.
        unsafe { self.0.as_deref_mut().unwrap_unchecked() }
    }

    /// Returns the lock, to be taken again.
    #[inline(always)]
    pub fn unlock(self) -> &'a SpinLock<Option<Box<T>>> {
        SpinGuard::mutex(&self.0)
    }
}

/// Whether anybody has taken the lock since [`release_as_unused`]. A watcher can thus pass over what is at rest,
/// at no cost to the owner.
pub fn was_used<T>(lock: &SpinLock<T>) -> bool {
    // SAFETY: it is only looked at.
    unsafe { lock.raw() }.state.load(Relaxed) != UNUSED
}

/// Unlocks, and clears the mark that [`was_used`] reads.
pub fn release_as_unused<T>(guard: SpinGuard<'_, T>) {
    let lock = SpinGuard::mutex(&guard);
    std::mem::forget(guard);
    // SAFETY: the guard is gone, and this does what its drop would have done.
    unsafe { lock.raw() }.state.store(UNUSED, Release);
}

/// Takes a lock from whichever threads held it or waited for it in the parent.
pub fn seize<'a, T>(lock: &'a SpinLock<T>, _: &InChild) -> SpinGuard<'a, T> {
    // SAFETY: those threads do not exist here, and the one that forked was not inside Keel.
    let raw = unsafe { lock.raw() };
    raw.waiters.store(0, Relaxed);
    raw.state.store(UNUSED, Relaxed);
    lock.lock()
}

fn pause(round: u32) {
    match round {
        ..SPINS => std::hint::spin_loop(),
        _ if round < SPINS + YIELDS => std::thread::yield_now(),
        _ => std::thread::sleep(SLEEP),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_use_shows_until_the_lock_is_released_as_unused() {
        let lock = SpinLock::new(());
        drop(lock.try_lock());
        assert!(was_used(&lock));
        release_as_unused(lock.lock());
        assert!(!was_used(&lock) && lock.try_lock().is_some() && was_used(&lock));
    }

    #[test]
    fn no_update_is_lost_among_threads() {
        let count = SpinLock::new(0u32);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for _ in 0..50_000 {
                        let mut count = count.lock();
                        *count = std::hint::black_box(*count) + 1;
                    }
                });
            }
        });
        assert_eq!(count.into_inner(), 200_000);
    }
}
