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
const MAX_STRIPED: usize = 64;
/// Idle connections leave the rest to those that wake.
const MAX_STRIPED_IN_BACKGROUND: usize = MAX_STRIPED / 2;
/// The budget is whole again once nobody has asked for this long.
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

/// The busy connections for which NCCL chose one NIC, and their peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub connections: usize,
    pub peers: usize,
}

#[derive(Default)]
pub struct StripeBudget {
    used: usize,
    last_request: Option<Instant>,
}

impl StripeBudget {
    /// The finest spread for one more connection.
    pub fn take(&mut self, priority: Priority, load: Load, now: Instant) -> Spread {
        if self.last_request.replace(now).is_some_and(|last| now >= last + BURST_GAP) {
            self.used = 0;
        }
        let is_idle = priority == Priority::Background;
        // The idle connections to one peer may be a ring's channels, which will all wake together.
        if load.peers >= MANY && !is_idle {
            return Spread::Peer;
        }
        if load.connections >= MANY
            || self.used >= if is_idle { MAX_STRIPED_IN_BACKGROUND } else { MAX_STRIPED }
        {
            return Spread::Connection;
        }
        self.used += 1;
        Spread::Stripe
    }
}
