//! Bounds how many of a process's connections are striped over standbys in one burst of moves.
//!
//! A stripe shares a connection's load evenly, but takes a QP and a probe on each rail. Many connections on one standby
//! each are spread as evenly. Busy connections move first, so they are the ones that get stripes.

use std::time::{Duration, Instant};

use super::Priority;

const MAX_STRIPED: usize = 64;
/// Idle connections leave the rest to those that wake.
const MAX_STRIPED_IN_BACKGROUND: usize = MAX_STRIPED / 2;
/// The budget is whole again once nobody has asked for this long.
const BURST_GAP: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct StripeBudget {
    used: usize,
    last_request: Option<Instant>,
}

impl StripeBudget {
    /// Whether one more connection may be striped.
    pub fn take(&mut self, priority: Priority, now: Instant) -> bool {
        if self.last_request.replace(now).is_some_and(|last| now >= last + BURST_GAP) {
            self.used = 0;
        }
        let limit = if priority == Priority::Background { MAX_STRIPED_IN_BACKGROUND } else { MAX_STRIPED };
        let has_room = self.used < limit;
        self.used += usize::from(has_room);
        has_room
    }
}
