//! Wall-clock time that never goes back.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use crate::sys::fork::PerProcess;

/// The least change that counts as a jump of the wall clock. Less is the jitter of reading two clocks.
const MIN_JUMP_NS: u64 = 1_000_000;

/// A monotonic origin, and its offset from 1970. A forked child keeps it, and so shares its parent's timeline.
static CLOCK: PerProcess<(Instant, AtomicU64)> = PerProcess::empty();

/// Nanoseconds since 1970. It follows a jump of the wall clock forwards, and runs on through one backwards.
pub fn now_ns() -> u64 {
    let (origin, offset_ns) = CLOCK.get_or_init(|| (Instant::now(), AtomicU64::new(0)));
    // First, so that a pause between the two readings cannot pass for a jump.
    let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    reconcile(offset_ns, wall.as_nanos() as u64, origin.elapsed().as_nanos() as u64)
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
