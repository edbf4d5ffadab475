//! What the coordinator asks of a worker. Times are in seconds.

use std::time::Duration;

use keel_rig::Memory;
use serde::{Deserialize, Serialize};

/// NCCL's proxy keeps this many steps of a connection in flight.
pub const STEPS: usize = 8;
pub const SMALL: usize = 8;

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Makes connections within the process until it has `total`. Answers the time for each new one.
    Grow { total: usize, threads: usize },
    /// Gives the messages of the first of those another shape.
    Reshape(Shape),
    /// Runs a load on the first of those, in the function that callgrind watches.
    Count { load: Load, repeats: usize },
    /// Sends one message on each of those in turn, in the function that callgrind watches.
    CountVisits { rounds: usize },
    /// Answers the send work requests of a message on the first of those, credits included. It needs softverbs.
    CountWork,
    /// Turns the stand-in for NCCL's profiler on or off. Answers the events that it has recorded.
    Profile(bool),
    /// Calls Keel's hook for the start of a training step.
    BeginStep,
    /// Visits those in turn, shared among the threads. Answers the transport's own time for one repeat.
    Time { load: Load, repeats: usize, threads: usize, span: Duration },
    /// Answers the time of a registration that one of `regions` others covers.
    HitCache { regions: usize, span: Duration },

    /// Sets the size of the one buffer that connections to the peer share.
    Reserve { bytes: usize },
    /// Answers the handles, and the time taken.
    Listen { count: usize },
    /// Connects `width` at a time, and sends a first message on each. Answers an [`Outcome`].
    Connect { handles: Vec<Vec<u8>>, width: usize },
    /// The peer's part of `Connect`. Answers an [`Outcome`].
    Accept { width: usize },
    /// Runs one end of some traffic on the first connection. Answers an [`Outcome`].
    RunTraffic { traffic: Traffic, messages: usize, is_sender: bool },

    /// Answers the process's processor time.
    ProcessorTime,
    /// Answers its resident memory in KiB.
    Resident,
    /// Answers its QPs, CQs, MRs and sockets.
    Objects,
    /// Answers the packets that its device has sent.
    Packets,
}

/// What one receive takes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Shape {
    pub size: usize,
    /// Its buffers, each with a send of its own.
    pub group: usize,
    /// GPU memory is flushed.
    pub memory: Memory,
}

impl Shape {
    pub const SMALL: Self = Self { size: SMALL, group: 1, memory: Memory::Host };
}

/// Work for one thread that drives both ends of a connection.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Load {
    /// `irecv`, `isend` and a `test` of each, for one receive.
    Single,
    /// The same while [`STEPS`] receives are posted.
    Window,
    /// One `test` of a receive that nothing was sent to.
    EmptyTest,
    /// One `isend` that has no credit.
    DeclinedSend,
}

/// Work for two processes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Traffic {
    /// [`STEPS`] messages in flight.
    Stream { size: usize },
    /// A small message, then the peer's, which needs a connection each way.
    PingPong,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub seconds: f64,
    pub wrong_sizes: u64,
}
