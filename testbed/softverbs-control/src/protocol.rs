//! What a test and the library in its process tell each other, as JSON through `softverbs_control`.

use std::net::Ipv6Addr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::topology::Topology;

#[derive(Serialize, Deserialize)]
pub enum Command {
    Enter(Topology),
    InjectCall(CallFault),
    InjectWork(WorkFault),
    ClearFaults,
    Calls(Verb),
    SlowCalls,
    Live,
    Mrs,
    Qps,
    LogWork(bool),
    TakeWorkLog,
    BytesWritten(String),
    UseGpu(usize),
    AllocateGpu {
        len: usize,
        needs_flush: bool,
    },
    FreeGpu(usize),
    /// Answers a new descriptor, which the caller owns, whose offset 0 is the GPU's byte at `address`.
    ExportDmaBuf {
        address: usize,
        len: usize,
    },
}

#[derive(Serialize, Deserialize)]
pub struct GpuAllocation {
    pub address: usize,
    pub backdoor: usize,
    pub fd: i32,
}

/// The calls that are counted, and can be given a cost or made to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Verb {
    GetDeviceList,
    OpenDevice,
    CloseDevice,
    QueryDevice,
    /// Both the exported call and the extended one.
    QueryPort,
    QueryPortSpeed,
    QueryGid,
    QueryGidEx,
    QueryPkey,
    AllocPd,
    DeallocPd,
    /// Both `ibv_reg_mr` and `ibv_reg_mr_iova2`.
    RegMr,
    RegDmabufMr,
    DeregMr,
    CreateCq,
    DestroyCq,
    CreateQp,
    ModifyQp,
    QueryQp,
    DestroyQp,
    QueryEce,
    SetEce,
    GetAsyncEvent,
    ForkInit,
    PostSend,
    PostRecv,
    PollCq,
    QueryGidTable,
}

impl Verb {
    pub const COUNT: usize = Self::QueryGidTable as usize + 1;
}

/// Makes calls of a verb wait, fail, or both. A failed call has no other effect.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallFault {
    pub verb: Verb,
    /// Counts and affects only calls on this device.
    pub device: Option<String>,
    /// The first call affected; 1 is the next.
    pub nth: u64,
    /// How many calls in a row are affected.
    pub times: u64,
    pub delay: Duration,
    pub errno: Option<i32>,
}

impl CallFault {
    /// Affects the next call, and does nothing to it until `delay` or `errno` is set.
    pub fn next(verb: Verb) -> Self {
        Self { verb, device: None, nth: 1, times: 1, delay: Duration::ZERO, errno: None }
    }
}

/// The calls of one verb, by the threads of one name, that had a cost or a delay, or that blocked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowCalls {
    /// As the kernel has it, so of 15 bytes at most.
    pub thread: String,
    pub verb: Verb,
    /// Calls that had a cost or a delay, counted as they begin.
    pub delayed: u64,
    /// Moves to RTR whose RoCE address did not resolve at once, counted as they begin to wait.
    pub blocked: u64,
    /// Spent in both kinds of wait, added as each ends.
    pub time: Duration,
}

/// Ends a send work request with an `ibv_wc_status`. It moves no data, and its QP goes to error.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkFault {
    /// Which of the matching requests; 1 is the next.
    pub nth: u64,
    pub status: u32,
    pub device: Option<String>,
    pub opcode: Option<Opcode>,
}

impl WorkFault {
    /// As `status`: the request gets no answer until its retries run out, even on a QP that is connected to itself.
    pub const NO_ANSWER: u32 = u32::MAX;
    /// As `status`: `ibv_post_send` refuses the request with `ENOMEM`. Those before it in its list stay posted.
    pub const REFUSED: u32 = u32::MAX - 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Opcode {
    Write,
    WriteWithImmediate,
    Read,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LiveObjects {
    pub contexts: u32,
    pub pds: u32,
    pub mrs: u32,
    pub cqs: u32,
    pub qps: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MrInfo {
    pub device: String,
    /// The address that work requests use.
    pub address: u64,
    pub len: u64,
    pub access: u32,
    pub lkey: u32,
    pub rkey: u32,
    pub gpu: bool,
    pub dma_buf_offset: Option<u64>,
    pub data_direct: bool,
}

/// A QP's attributes, as the caller set them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QpInfo {
    pub device: String,
    pub port: u8,
    pub qp_num: u32,
    pub dest_qp_num: u32,
    /// An `ibv_qp_state`: 3 is ready to send, 6 is error.
    pub state: u32,
    pub access: u32,
    /// In bytes; 0 until set.
    pub mtu: u32,
    pub service_level: u8,
    pub dlid: u16,
    /// Whether the three fields of the GRH that follow apply.
    pub is_global: bool,
    pub dgid: Ipv6Addr,
    pub gid_index: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
    /// The source port of its packets; 0 until it is connected.
    pub udp_port: u16,
    /// The spine that its requests cross, if any.
    pub spine: Option<usize>,
    /// The spine that their acknowledgements cross, once the peer's QP is connected.
    pub ack_spine: Option<usize>,
    /// The member of its port's bond that it sends on, or 0.
    pub bond_member: usize,
    pub pkey_index: u16,
    pub timeout: u8,
    pub retry_count: u8,
    pub rnr_retry: u8,
    pub sq_psn: u32,
    pub rq_psn: u32,
    /// The options given to `ibv_set_ece`.
    pub ece: Option<u32>,
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_inline: u32,
}

/// A send work request that `ibv_post_send` accepted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WorkRecord {
    pub device: String,
    pub qp_num: u32,
    pub opcode: Opcode,
    pub len: u64,
    pub remote_address: u64,
    pub rkey: u32,
    pub immediate: u32,
    pub inline: bool,
    pub signalled: bool,
}
