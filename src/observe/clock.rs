//! Wall-clock time that never goes back.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use crate::sys::clock::monotonic_ns;

/// The least change that counts as a jump of the wall clock. Less is the jitter of reading two clocks.
const MIN_JUMP_NS: u64 = 1_000_000;

/// The monotonic clock's offset from 1970. A forked child keeps it, and so shares its parent's timeline.
static OFFSET_NS: AtomicU64 = AtomicU64::new(0);

/// Nanoseconds since 1970. It follows a jump of the wall clock forwards, and runs on through one backwards.
pub fn now_ns() -> u64 {
    // First, so that a pause between the two readings cannot pass for a jump.
    let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    reconcile(&OFFSET_NS, wall.as_nanos() as u64, monotonic_ns())
}

/// [`now_ns`] for the data path, which reads one clock only. It follows a jump once [`now_ns`] has seen that.
#[inline(always)]
pub(super) fn quick_now_ns() -> u64 {
    monotonic_ns().wrapping_add(OFFSET_NS.load(Relaxed))
}

fn reconcile(offset_ns: &AtomicU64, wall_ns: u64, steady_ns: u64) -> u64 {
    let (known, seen) = (offset_ns.load(Relaxed), wall_ns.saturating_sub(steady_ns));
    steady_ns + if seen > known + MIN_JUMP_NS { offset_ns.fetch_max(seen, Relaxed).max(seen) } else { known }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_wall_clock_forwards_only() {
        let offset = AtomicU64::new(0);
        let seconds = |(wall, steady): (u64, u64)| reconcile(&offset, wall << 30, steady << 30) >> 30;
        assert_eq!([(100, 0), (101, 1), (50, 2), (51, 3), (200, 4)].map(seconds), [100, 101, 102, 103, 200]);
    }
}
