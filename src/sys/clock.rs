//! The monotonic clock as a plain number, which takes a quarter of the instructions of an `Instant`.

use std::mem::MaybeUninit;

/// Nanoseconds since some time before this process began. Forked children share it.
#[inline(always)]
pub fn monotonic_ns() -> u64 {
    let mut time = MaybeUninit::uninit();
    // SAFETY: every Linux has this clock, so the call fills in the time.
    let time: libc::timespec = unsafe {
        libc::clock_gettime(libc::CLOCK_MONOTONIC, time.as_mut_ptr());
        time.assume_init()
    };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
