//! What a test tells a rank, and what it hears back: one line of JSON each.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Names the socket on which a rank gets its orders.
pub const SOCKET_VARIABLE: &str = "KEEL_TEST_ORDERS";
pub const ENDLESS: u64 = u64::MAX;
/// Messages in flight on a flow.
pub const DEPTH: u64 = 8;
pub const TAG: i32 = 7;

/// A flow is one end of a connection, with a verified stream on it. Flows are numbered from 0 in each rank.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Init {
        table: u32,
    },
    /// Later flows use a device made of these.
    Fuse(Vec<i32>),
    /// Answers with the handle of a listener that it has closed again.
    Address,
    /// Answers with the flow and its handle.
    Listen {
        messages: u64,
    },
    Connect {
        handle: Vec<u8>,
        messages: u64,
    },
    Progress(usize),
    /// Moves the end of the stream.
    Allow(usize, u64),
    /// A held flow gets no calls.
    Hold(usize, bool),
    CloseAll,
    Reduce(Reduction),
    BeginStep,
    Snapshot,
    /// Records an application's event of this type.
    RecordEvent(String),
    /// Answers with the text of one drain.
    DrainEvents,
    CancelAll,
    Log,
    Holdings,
    /// On softverbs: ends the next work request with this status.
    FailWork(u32),
    /// On softverbs: makes each `ibv_modify_qp` take this long.
    SlowHandshakes(Duration),
    /// The child closes the comms that it inherited, and then takes orders as a new rank.
    Fork,
    /// Takes this host name, and makes the next forked child pid 1 of a new namespace. False if that is not allowed.
    Contain(String),
    /// Before `Init`: moves to a host of its own with this name, whose only interface has this address. False if that
    /// is not allowed.
    Isolate {
        host: String,
        address: String,
    },
    /// Adds an exit handler that never returns, as one does that waits for a hung kernel.
    HangAtExit,
    /// Needs root.
    BecomeUser(u32),
    /// Closes and finalizes everything, and panics on a leak.
    CheckLeaks,
    Exit,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub connected: bool,
    pub posted: u64,
    pub messages: u64,
    pub bytes: u64,
    /// The result code that ended the flow.
    pub error: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holdings {
    pub fds: usize,
    pub sockets: usize,
    pub threads: usize,
    pub resident_kib: usize,
}

/// One rank's part in one all-reduce. The answer is the sum, or a result code.
#[derive(Serialize, Deserialize)]
pub struct Reduction {
    pub values: Vec<u32>,
    pub position: usize,
    pub ranks: usize,
    pub from_left: usize,
    pub to_right: usize,
    /// The rank kills itself before this exchange.
    pub dies_at: Option<usize>,
}

pub struct Line(BufReader<UnixStream>);

impl Line {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    pub fn say(&mut self, what: &impl Serialize) {
        let line = serde_json::to_string(what).unwrap() + "\n";
        self.0.get_mut().write_all(line.as_bytes()).expect("the other process has gone");
    }

    /// `None` if the other process has gone or hangs.
    pub fn hear<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut line = String::new();
        self.0.read_line(&mut line).ok().filter(|&len| len > 0)?;
        Some(serde_json::from_str(&line).unwrap())
    }
}
