//! The messages between rank 0 and the other ranks.

use serde::{Deserialize, Serialize};

use super::link::State;
use super::rank_info::RankInfo;
use super::results::{Load, Results};

/// The protocol's version. Raise the last number with any change to what is sent.
const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (protocol 1)");

/// The first message each way. Its form never changes, so that any two releases can tell that they differ.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    #[serde(rename = "keel_bench")]
    pub version: String,
    pub job: String,
}

impl Hello {
    pub fn of(job: &str) -> Self {
        Self { version: VERSION.into(), job: job.into() }
    }

    pub fn mismatch(&self) -> Option<String> {
        let theirs = Some(&self.version).filter(|theirs| *theirs != VERSION).map(crate::output::printable)?;
        Some(format!("runs keel {theirs}, and this is {VERSION}: install one release everywhere"))
    }
}

/// A rank's second message.
#[derive(Serialize, Deserialize)]
pub struct Join {
    pub rank: usize,
    pub size: usize,
    #[serde(rename = "member")]
    pub info: RankInfo,
}

#[derive(Serialize, Deserialize)]
pub enum Instruction {
    Work(Task),
    Finish(Finish),
    Abort(String),
}

#[derive(Serialize, Deserialize)]
pub struct Finish {
    pub healthy: bool,
    /// The results, for a rank that was started by hand and so prints them too.
    pub results: Option<Box<Results>>,
}

/// One stage of a measurement. Both ends of a link get these in this order, and reply to each.
#[derive(Serialize, Deserialize)]
pub enum Task {
    Listen {
        device: i32,
    },
    /// `nics` are this end's and the other's.
    Connect {
        handle: Vec<u8>,
        nics: [String; 2],
    },
    Measure {
        goes_first: bool,
        load: Load,
        seed: u64,
    },
    Close,
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub outcome: Result<TaskResult, LinkFailure>,
    /// The plugin's warnings about a link that works.
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub enum TaskResult {
    Listening {
        handle: Vec<u8>,
    },
    Connected,
    /// The bandwidth is that of what this end sent. Only the end that goes first sees whole round trips.
    Measured {
        gbps: f64,
        latency_us: Option<f64>,
    },
    Closed,
}

#[derive(Serialize, Deserialize)]
pub struct LinkFailure {
    pub state: State,
    pub detail: String,
}
