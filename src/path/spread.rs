//! How finely a process spreads a dead NIC's connections over equal standbys.
//!
//! Finer is more even, but each further pair costs a probe, and each rail of a stripe a QP. Many connections, or many
//! peers, even out by chance.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Priority;

/// With this many draws among 7 standbys, one gets over 0.3 of them about once in 70 times, and with 64 once in 300.
pub const MANY: usize = 48;
/// In one burst of moves, in which connections may wake faster than the load shows it.
const MAX_STRIPED: usize = 3 * MANY;
/// Idle connections leave the rest to those that wake.
const MAX_STRIPED_IN_BACKGROUND: usize = 2 * MANY;
/// The budget is whole again once none has been taken for this long.
const BURST_GAP: Duration = Duration::from_secs(10);

/// What takes a standby of its own, coarsest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Spread {
    /// The connections to one peer take the same, and so share one probe.
    Peer,
    Connection,
    /// A connection takes several.
    Stripe,
}

/// The traffic for which NCCL chose one NIC, as one of its connections sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// The busy ones, in the direction that has more, and the peers of all of those.
    pub connections: usize,
    pub peers: usize,
    /// Those that have large sends in flight.
    pub bulk_senders: usize,
    /// This connection has carried under a [`MANY`]th of what all in its direction have.
    pub is_minor: bool,
}

#[derive(Default)]
pub struct StripeBudget {
    used: usize,
    last_grant: Option<Instant>,
}

impl StripeBudget {
    /// The finest spread for one more connection.
    pub fn take(&mut self, priority: Priority, load: Load, now: Instant) -> Spread {
        if self.last_grant.is_some_and(|last| now >= last + BURST_GAP) {
            self.used = 0;
        }
        let is_idle = priority == Priority::Background;
        // The idle connections to one peer may be a ring's channels, which will all wake together.
        if load.peers >= MANY && !is_idle {
            return Spread::Peer;
        }
        if load.connections >= MANY
            || is_idle && load.is_minor
            || self.used >= if is_idle { MAX_STRIPED_IN_BACKGROUND } else { MAX_STRIPED }
        {
            return Spread::Connection;
        }
        (self.used, self.last_grant) = (self.used + 1, Some(now));
        Spread::Stripe
    }
}
