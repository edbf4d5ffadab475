//! Wall-clock time that never goes back.

use std::time::{Instant, SystemTime, UNIX_EPOCH};

use crate::sys::fork::PerProcess;

/// A forked child keeps it, and so shares its parent's timeline.
static ANCHOR: PerProcess<(u64, Instant)> = PerProcess::empty();

/// Nanoseconds since 1970: the wall clock as it stood at the first call, plus the monotonic clock since.
pub fn now_ns() -> u64 {
    let (wall_ns, since) = ANCHOR.get_or_init(|| {
        let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        (wall.as_nanos() as u64, Instant::now())
    });
    wall_ns + since.elapsed().as_nanos() as u64
}
