//! What the controller and an end say to each other, as lines of JSON.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Several devices are fused.
    Open {
        table: u32,
        devices: Vec<String>,
    },
    /// Answers with the handle.
    Listen,
    /// These two return at once. The stream starts when the connection is made.
    Accept(Traffic),
    Connect(Traffic, Vec<u8>),
    /// Registers this many bytes on the first connection, and lets them go.
    Register(usize),
    /// Only asks for the status, which every answer carries.
    Look,
    ForgetPauses,
    /// Posts no further group.
    Halt,
    /// Posts up to this many groups on each stream.
    EndAt(Vec<u64>),
    /// Closes everything, and fails if anything has leaked.
    Close,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Traffic {
    pub seed: u64,
    pub memory: Memory,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Memory {
    Host,
    Gpu,
    DmaBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// The `ncclResult_t`, if the plugin returned one.
    pub code: Option<i32>,
    pub text: String,
}

#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub result: Result<Vec<u8>, Failure>,
    pub status: Status,
    /// Logged since the last answer, each with whether it is a warning.
    pub log: Vec<(bool, String)>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Status {
    pub streams: Vec<Progress>,
    /// The first of any stream or connection.
    pub failure: Option<Failure>,
    /// Only softverbs counts them.
    pub queue_pairs_made: Option<u64>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Progress {
    /// Counts of groups.
    pub posted: u64,
    pub done: u64,
    pub bytes: u64,
    /// The longest time in which no group finished, and when it ended.
    pub longest_pause: Option<(Duration, SystemTime)>,
}
