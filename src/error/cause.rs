//! Why something failed and at which end, for programs. An error's text says the same for people.

use serde::{Deserialize, Serialize};

use super::Kind;

/// The reason for an error, a fault or a planned move.
///
/// JSON has the name in snake case, and control messages the position. So new ones go just before `Unknown`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// A system call or a verbs call failed.
    System,
    /// A call that NCCL never makes, or a bug in Keel.
    Internal,
    InvalidArgument,
    /// A setting or a request cannot be honoured.
    InvalidUsage,
    /// One of the `NCCL_KEEL_MAX_*` limits.
    LimitReached,

    /// A port is down or has no usable GID, or its device has had a fatal event.
    PortDown,
    /// The GID under a connection has changed.
    AddressChanged,
    /// `ibv_modify_qp` found no route or no neighbour for the peer's GID.
    AddressUnresolved,
    /// `IBV_WC_RETRY_EXC_ERR` or `IBV_WC_RESP_TIMEOUT_ERR`.
    RetryExceeded,
    /// `IBV_WC_RNR_RETRY_EXC_ERR`.
    RnrRetryExceeded,
    /// A QP has left the RTS state (`IBV_WC_WR_FLUSH_ERR`), or refused a post or a poll.
    QpFailed,
    /// Nothing was acknowledged for `NCCL_KEEL_STALL_MSEC`.
    Stall,
    ProbeFailed,
    /// A protection or access error in a completion. It is not retried.
    MemoryAccess,
    /// Any other failed completion, or an asynchronous error of a QP or CQ. It is not retried.
    DeviceError,

    /// No pair of NICs works for a new connection.
    NoPath,
    /// No path came back within `NCCL_KEEL_HOLD_MSEC`.
    HoldExpired,
    /// A fault occurred with `NCCL_KEEL_RECOVERY=0`.
    RecoveryDisabled,
    /// A NIC beyond the GPU's PCIe switch cannot reach its memory.
    GpuTooFar,
    /// The peer's control address cannot be reached.
    TcpUnreachable,

    /// The peer exited or was killed.
    PeerDied,
    /// The peer closed the connection.
    PeerClosed,
    /// The peer gave the connection up because it had lost sight of this process.
    PeerFailed,
    ProtocolViolation,
    /// The ends have different protocol versions.
    VersionMismatch,

    /// `deregMr` came with a request still open, which is how NCCL aborts.
    BufferDeregistered,
    /// `keel_cancel_all`, or a listener that was closed before `accept`.
    Cancelled,
    /// A close, a `finalize`, or a `connect` that was no longer polled.
    Closed,

    Drill,
    /// A planned move back to a repaired primary path.
    Failback,
    /// A planned rebuild, by which a connection gives up staging memory that others wait for.
    StagingLimit,

    /// A NIC finds no memory to pin at a buffer's address.
    BadAddress,

    /// A planned move off a NIC that `keel drain` has named.
    Drain,

    /// One flow label's route loses all packets, while others between the same NICs work.
    DeadRoute,
    /// A planned rebuild, by which a QP leaves a crowded or lossy route.
    SlowRoute,
    /// A planned rebuild with more QPs.
    BulkTraffic,
    /// A planned move off a NIC, or a pair of NICs, that is slow, lossy or flapping.
    Penalised,
    /// One flow label's route has lost a packet that no later one revealed, while others between the same NICs work.
    LossyRoute,

    /// A cause that a later release has added.
    #[serde(other)]
    Unknown,
}

/// Where a fault lies, as seen from the process that reports it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum End {
    Local,
    Peer,
    /// Between the two, or at an end that cannot be told.
    Path,
}

impl Cause {
    /// The kind and the end of an error with this cause, unless it says otherwise.
    pub(super) fn defaults(self) -> (Kind, End) {
        use Cause::*;
        match self {
            System | LimitReached | BadAddress => (Kind::System, End::Local),
            Internal | Unknown => (Kind::Internal, End::Local),
            InvalidArgument => (Kind::InvalidArgument, End::Local),
            InvalidUsage | BufferDeregistered | Cancelled | Closed | Drain | Drill | Failback
            | StagingLimit => (Kind::InvalidUsage, End::Local),
            BulkTraffic => (Kind::InvalidUsage, End::Local),
            Penalised => (Kind::Remote, End::Local),
            DeadRoute | LossyRoute | SlowRoute => (Kind::Remote, End::Path),
            VersionMismatch => (Kind::InvalidUsage, End::Peer),
            PortDown | AddressChanged | QpFailed | MemoryAccess | DeviceError | GpuTooFar => {
                (Kind::Remote, End::Local)
            }
            AddressUnresolved | RetryExceeded | Stall | ProbeFailed | NoPath | HoldExpired
            | RecoveryDisabled | TcpUnreachable => (Kind::Remote, End::Path),
            RnrRetryExceeded | PeerDied | PeerClosed | PeerFailed | ProtocolViolation => {
                (Kind::Remote, End::Peer)
            }
        }
    }

    /// Whether it is that of a planned rebuild on the same NICs, which only tunes a connection that works.
    pub(crate) fn is_tuning(self) -> bool {
        matches!(self, Self::SlowRoute | Self::BulkTraffic)
    }

    /// The cause of an error of which only the kind is known.
    pub(super) fn of_kind(kind: Kind) -> Self {
        match kind {
            Kind::System => Self::System,
            Kind::Internal => Self::Internal,
            Kind::InvalidArgument => Self::InvalidArgument,
            Kind::InvalidUsage => Self::InvalidUsage,
            Kind::Remote => Self::PeerFailed,
        }
    }
}

impl End {
    /// The same place, as the peer sees it.
    pub fn opposite(self) -> Self {
        match self {
            Self::Local => Self::Peer,
            Self::Peer => Self::Local,
            Self::Path => Self::Path,
        }
    }
}
