//! What the conductor asks of a worker. Orders and answers are JSON, one a line.

use serde::{Deserialize, Serialize};

/// NCCL's proxy keeps this many steps of a connection in flight.
pub const STEPS: usize = 8;
pub const SMALL: usize = 8;

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Runs a load on a connection within the process, in the function that callgrind watches.
    Count { load: Load, repeats: usize },
}

/// Work for one thread that drives both ends of a connection.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Load {
    /// `irecv`, `isend` and a `test` of each, for one small message.
    Lone,
    /// The same for a small message that is one of [`STEPS`] in flight.
    Window,
    /// One `test` of a receive that nothing was sent to.
    EmptyTest,
}
