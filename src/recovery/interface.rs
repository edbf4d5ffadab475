//! What the state machine is told, and what it asks for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;

use super::outage::OutageKind;
use crate::comm::BulkPeriod;
use crate::control::message::{EpochParams, ProbeParams, QpInfo, QpSetInfo, RemoteBlock, SessionMsg};
use crate::control::peer::Liveness;
use crate::control::refusal::{AddressOwner, Refusal};
use crate::error::{Error, Result};
use crate::path::comparison::Step;
use crate::path::inventory::Inventory;
use crate::path::nic_health::NicHealth;
use crate::path::routes::RouteTable;
use crate::path::spread::{Load, StripeBudget};
use crate::path::table::{Lateness, PathTable};
use crate::path::{NicSet, Pair, Rail};
use crate::rdma::fault::PathFault;
use crate::transfer::watchdog::Stall;
use crate::transfer::{Delivered, QpMask};
use crate::verbs::Address;

/// What the process knows at this moment of both ends' NICs, the paths between them, and the peer.
pub struct Health<'a> {
    pub local: Arc<Inventory>,
    /// `None` until the peer has sent it.
    pub remote: Option<Arc<Inventory>>,
    /// The local NICs that the session's GPU memory lets it use.
    pub allowed_nics: NicSet,
    /// Shared by all sessions with the peer, so that no two probe one pair.
    pub paths: &'a mut PathTable,
    /// Shared by all sessions of the process.
    pub routes: &'a Mutex<RouteTable>,
    pub nics: &'a Mutex<NicHealth>,
    pub stripes: &'a Mutex<StripeBudget>,
    /// Of the NIC that NCCL chose at this end.
    pub load: Load,
    pub peer: PeerStatus,
}

/// The peer as its control link shows it.
pub struct PeerStatus {
    pub liveness: Liveness,
    pub refusal: Option<(Refusal, AddressOwner)>,
    /// Why it cannot be dialled, if it is unreachable.
    pub dial_failure: String,
}

/// What the data path has noticed about its requests, and about the QPs that are up.
#[derive(Default)]
pub struct QpStatus {
    pub fault: Option<PathFault>,
    pub stall: Option<Stall>,
    /// The QPs that take part in that fault or stall.
    pub silent: QpMask,
    /// For an acknowledgement, as ticks see it.
    pub usual_wait: Duration,
    /// At a sender, each once.
    pub period: Option<BulkPeriod>,
    /// A request is open.
    pub is_busy: bool,
}

pub enum Event {
    /// A new connection has its permit to begin the handshake.
    Start,
    /// A timer has fired, or the QPs or the [`Health`] may have changed. One follows each batch of other events.
    Poll(QpStatus),
    Message(SessionMsg),
    Drill,
    /// The receiver is to give its epoch up, with no fault, for this reason.
    Rebuild(Error),
    /// A close, a dead peer, an error that no path cures, or an action that failed. Actions not yet polled are dropped.
    End(Outcome, Error),

    /// The result of [`Action::Fence`]. It `made_progress` if the epoch moved anything.
    Fenced {
        delivered: Delivered,
        made_progress: bool,
        /// The QPs of a move were to be kept, and are ready to run.
        has_next: bool,
    },
    QpsCreated(Result<QpSetInfo, PathFault>),
    QpsConnected(Result<QpSetInfo, PathFault>),
    /// Comes some time after [`Action::CreateProbeQp`].
    ProbeQpCreated {
        number: u32,
        qp: Result<QpInfo>,
    },
    /// Comes some time after [`Action::ConnectProbeQp`], with what the peer needs to write to this end.
    ProbeQpConnected {
        number: u32,
        answer: Result<(QpInfo, RemoteBlock), String>,
    },
    /// Comes some time after [`Action::WriteProbe`], with the largest packet that was acknowledged.
    ProbeWritten {
        number: u32,
        mtu: Result<u32, String>,
        /// For how long some were seen to be unacknowledged.
        took: Duration,
    },
    /// Comes some time after [`Action::LoadProbe`].
    ProbeLoaded {
        number: u32,
        bytes_per_s: u64,
    },
    /// A call of the probe has blocked, or its writes are overdue. At most once for each call or write.
    ProbeLate {
        number: u32,
        lateness: Lateness,
    },
}

pub enum Action {
    Send(SessionMsg),
    /// Stop the QPs for good, so that the NIC touches no buffer of the session. There may be none.
    ///
    /// The next epoch's are destroyed, unless it `keeps_next`.
    Fence {
        keeps_next: bool,
    },
    /// Complete the requests that the peer saw delivered. The others are replayed.
    Settle(Delivered),
    /// Create the next epoch's QPs, and register the session's memory. `nics` has this end's for each rail.
    CreateQps {
        params: EpochParams,
        nics: Vec<(u8, Address)>,
    },
    ConnectQps(QpSetInfo),
    /// Destroy the next epoch's QPs, which have never run.
    DiscardQps,
    /// Hand the new QPs to the data path, which replays what is open.
    Resume,

    /// All of a probe's calls are made apart from the session's task.
    CreateProbeQp {
        number: u32,
        nic: u8,
        address: Address,
        params: ProbeParams,
    },
    /// Connect it, and then send the peer `ProbeReady`.
    ConnectProbeQp {
        number: u32,
        remote: QpInfo,
    },
    /// Write one packet of each MTU up to `mtu`.
    WriteProbe {
        number: u32,
        target: RemoteBlock,
        mtu: u32,
    },
    /// Write as much as the path takes, for at most this long.
    LoadProbe {
        number: u32,
        target: RemoteBlock,
        time: Duration,
    },
    DestroyProbeQp {
        number: u32,
    },

    /// Send [`Event::Poll`] at this time at the latest.
    PollAt(Instant),
    /// Bring the [`Health`] up to date: ping the peer, and query the local ports.
    RefreshHealth,
    /// Send [`Event::Poll`] as soon as a request is open.
    PollWhenBusy,
    /// Poll the peer's other sessions that are looking for a path.
    PollSiblings,
    /// Poll those that run too.
    PollAllSiblings,
    Report(Report),
    /// Destroy all QPs, settle what the peer saw delivered if it has said, and fail what is open. The last action.
    End {
        outcome: Outcome,
        error: Error,
        peer_delivered: Option<Delivered>,
    },
}

/// For the log, the events and the status.
pub enum Report {
    /// An outage has begun, or has a new reason.
    Outage { reason: Error, since: Instant },
    /// An outage has proved to be a fault. Once for each outage.
    Fault(Error),
    /// A stall has ended by itself. It `was_fault` if it had been reported as one.
    StallCleared { lasted: Duration, was_fault: bool },
    /// An epoch has begun, and ended an outage of this kind.
    Resumed { epoch: u32, rails: Vec<Rail>, kind: OutageKind, lasted: Duration },
    /// A connect ends for want of a path, and this is why the pair that NCCL chose does not work.
    PairFailed { name: String, reason: String },
    /// It has found no way off a marked NIC, and will look again.
    Stays(Error),
    /// Only NICs that cannot reach the GPU still work.
    OnlyBarredNicsWork,
    /// Something is amiss with the path in use. It is said once for each peer and topic.
    PathWarning { topic: String, text: String },
    /// A step of a comparison has its result.
    Loaded { pair: Pair, step: Step, bytes_per_s: u64 },
    /// The result is `None` if the probe proved nothing.
    Probed { pair: Pair, result: Option<Result<u32, String>> },
}

/// How a session ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Closed,
    PeerClosed,
    Failed,
    /// NCCL stopped polling its `connect`.
    Expired,
    Cancelled,
    Finalized,
}

impl Outcome {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed | Self::Cancelled)
    }
}
