//! What a test tells a rank, and what the rank answers.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use keel_driver::Plan;
use serde::{Deserialize, Serialize};

use crate::memory::Memory;

/// Set in a process that was started as a rank.
pub const RANK_VARIABLE: &str = "KEEL_TEST_RANK";
pub const ENDLESS: u64 = u64::MAX;
/// Messages in flight on a flow of the default [`Traffic`].
pub const DEPTH: u64 = 8;
pub const TAG: i32 = 7;

/// A rank answers each with a value, or with the `ncclResult_t` of the call that failed.
///
/// A flow is one end of a connection, with a verified stream on it. Flows are numbered from 0 in each rank.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Init {
        table: u32,
    },
    /// As `Init`, with NVIDIA's own verbs transport from this `libnccl.so.2` in place of the plugin.
    InitNvidia(PathBuf),
    /// Later flows use the device of this name, or the fusion of several.
    UseDevices(Vec<String>),
    /// Later flows carry this.
    SetTraffic(Traffic),
    /// How long the proxy thread sleeps between polls, which leaves the cores to emulated NICs and to other ranks.
    SetPollInterval(Duration),
    /// Answers with the handle of a listener that it has closed again.
    Address,
    /// Answers with the flow and its handle.
    Listen {
        messages: u64,
    },
    /// Answers with the flow, and does not wait for the connection.
    Connect {
        handle: Vec<u8>,
        messages: u64,
    },
    Progress(usize),
    Status,
    /// Moves the end of a flow's stream.
    SetLimit(usize, u64),
    /// A paused flow gets no calls.
    SetPaused(usize, bool),
    ResetLongestPauses,
    /// Registers this many bytes on a flow's comm, and deregisters them.
    Register(usize, usize),
    /// Registers this many bytes on a flow's comm, and unmaps them. They stay registered until [`Order::CloseAll`].
    RegisterAndUnmap(usize, usize),
    CloseAll,
    Reduce(Reduction),
    /// Calls `minibatch_begin_hook`.
    BeginStep,
    Snapshot,
    /// Records an application's event of this type.
    RecordEvent(String),
    /// Answers with the text of one `keel_drain_events`.
    DrainEvents,
    CancelAll,
    Usage,
    /// Answers with the calls of `ibv_create_qp` so far, which only softverbs counts.
    QpsCreated,
    /// The same for all calls that make, change or destroy a QP, a CQ or an MR.
    ControlCalls,
    /// On softverbs: answers with the live QPs.
    Qps,
    /// On softverbs: ends the next work request with this status.
    FailWork(u32),
    /// The child closes the comms that it inherited, and then takes orders on this socket as a new rank.
    Fork(PathBuf),
    /// Takes this host name, and makes the next forked child pid 1 of a new namespace. It needs root.
    Contain(String),
    /// Before `Init`: moves to a host of its own with this name, whose only interface has this address. It needs root.
    Isolate {
        host: String,
        address: String,
    },
    /// Adds an exit handler that never returns, as one does that waits for a hung kernel.
    HangAtExit,
    /// It needs root.
    BecomeUser(u32),
    /// From now on, closing everything must give back the descriptors and threads that came after the next connection.
    ForbidGrowth,
    /// Closes and finalizes everything, and panics on a leak.
    CheckLeaks,
    Exit,
}

/// What a flow carries. Both ends need the same, but for the memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Traffic {
    pub seed: u64,
    pub depth: u64,
    pub min_size: usize,
    pub max_size: usize,
    pub is_grouped: bool,
    pub memory: Memory,
    /// The rank's flows share one registered buffer, as NCCL's sends and receives do. It needs no flush.
    pub is_pooled: bool,
    /// The sender has one message open at a time, and waits this long after each.
    pub gap: Option<Duration>,
}

impl Default for Traffic {
    fn default() -> Self {
        Self {
            seed: 0,
            depth: DEPTH,
            min_size: 0,
            max_size: 12_000,
            is_grouped: false,
            memory: Memory::Host,
            is_pooled: false,
            gap: None,
        }
    }
}

impl Traffic {
    pub(crate) fn plan(self, messages: u64) -> Plan {
        let (Self { seed, min_size, is_grouped, .. }, depth) = (self, self.depth as usize);
        Plan {
            seed,
            min_size,
            depth,
            tag: TAG,
            is_grouped,
            is_guarded: true,
            ..Plan::mixed(messages, self.max_size)
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Progress {
    pub connected: bool,
    pub connected_at: Option<SystemTime>,
    pub posted: u64,
    pub messages: u64,
    pub bytes: u64,
    /// The longest time in which no message finished, and when it ended.
    pub longest_pause: Option<(Duration, SystemTime)>,
    /// The result code that ended the flow.
    pub error: Option<i32>,
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub flows: Vec<Progress>,
    /// What the plugin has logged since the last status.
    pub log: Vec<LogLine>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LogLine {
    pub is_warning: bool,
    pub text: String,
}

/// One rank's part in one all-reduce. The answer is the sum.
#[derive(Debug, Serialize, Deserialize)]
pub struct Reduction {
    pub values: Vec<u32>,
    pub position: usize,
    pub ranks: usize,
    pub from_left: usize,
    pub to_right: usize,
    /// The rank kills itself before this exchange.
    pub dies_at: Option<usize>,
}
