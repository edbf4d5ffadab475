//! The document in which a process describes itself. `docs/observability.md` lists the fields.
//!
//! Fields are only ever added, and a reader takes a missing one for zero. So a state is text, or an enum with
//! room for unknown values.

mod degraded;
mod released;

use std::collections::BTreeSet;
use std::ops::{AddAssign, Deref, DerefMut};

use serde::{Deserialize, Serialize};

pub use self::degraded::{Degradation, Degraded, place};
pub use self::released::Process;
use super::counters::Counters;
use super::faults::FaultCounts;
use crate::error::{Cause, End};

pub const FORMAT_VERSION: u32 = 1;

/// Adds `cause` and `end` to a fault. Both are `None` in files from a release without them.
///
/// Callers may build a released struct whole, so a new field goes in a wrapper such as this.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WithCause<T> {
    #[serde(flatten)]
    pub inner: T,
    pub cause: Option<Cause>,
    pub end: Option<End>,
}

/// A [`Session`], with the fields that came after the first release.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Connection {
    #[serde(flatten)]
    pub inner: Session,
    /// These two explain its `error`, or else its `trouble`.
    pub cause: Option<Cause>,
    pub end: Option<End>,
    /// Empty while it is on the NICs that NCCL chose.
    pub degraded: Vec<Degraded>,
    pub routes: RouteChanges,
    /// The thread that first registered memory on it, or 0. NCCL has one for each communicator.
    pub proxy_thread: u32,
    /// `None` at a sender.
    pub receives: Option<Receives>,
}

/// What a receiver's requests show of the GPUs at both ends.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Receives {
    /// Its registrations are those of NCCL's rings and trees, and not of its sends and receives.
    pub is_collective: bool,
    /// The receives reported done since the last was posted. NCCL posts more only as its GPU takes their data.
    pub done_since_post: usize,
    /// Those of the open and the latest receives. NCCL's tag is the rank whose GPU sends, perhaps through another's NIC.
    pub tags: BTreeSet<i32>,
    /// Those for which the oldest receive still waits.
    pub awaited_tags: BTreeSet<i32>,
}

/// How often a connection has left one route through the fabric, and stayed on its NICs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RouteChanges {
    pub dead: u32,
    /// Crowded or lossy.
    pub slow: u32,
    /// When it last did, in nanoseconds since 1970.
    pub last_ns: Option<u64>,
}

/// A [`Nic`], with the fields that came after the first release.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NicStatus {
    #[serde(flatten)]
    pub inner: Nic,
    /// Only for trouble of this NIC's own. A port that has been down all along, and that no connection wants, has none.
    pub degraded: Option<Degradation>,
    /// The connections that are away from it for that reason.
    pub displaced: usize,
}

macro_rules! deref_to_inner {
    ($($wrapper:ty => $inner:ty),*) => {$(
        impl Deref for $wrapper {
            type Target = $inner;

            fn deref(&self) -> &$inner {
                &self.inner
            }
        }

        impl DerefMut for $wrapper {
            fn deref_mut(&mut self) -> &mut $inner {
                &mut self.inner
            }
        }
    )*};
}

deref_to_inner!(WithCause<Fault> => Fault, Connection => Session, NicStatus => Nic);

impl From<Nic> for NicStatus {
    fn from(inner: Nic) -> Self {
        Self { inner, ..Self::default() }
    }
}

/// The whole document.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub version: u32,
    /// The release of the plugin.
    pub keel_version: String,
    pub host: String,
    /// What NCCL tells hosts apart by: `NCCL_HOSTID`, or else the host's name and boot id.
    pub host_id: String,
    pub pid: u32,
    /// Host and pid, as peers and log lines give them. Empty before the first `listen` or `connect`, like `id`.
    pub name: String,
    /// A random id, which tells apart containers that have one host name and one pid.
    pub id: String,
    /// The rank that the launcher set, if any.
    pub rank: Option<u32>,
    /// The job's id, if the launcher set one.
    pub job: Option<String>,
    pub command: String,
    /// When this was taken, in nanoseconds since 1970.
    pub time_ns: u64,
    pub step: Option<u64>,
    /// The totals, with connections that have ended, as for peers and NICs.
    pub counters: Counters,
    /// Verbs objects held now.
    pub objects: Objects,
    pub leaked: LeakCounts,
    pub sessions: Vec<Connection>,
    /// The connections that failed and have been closed since the newest was opened: the first for each peer, and 32 at
    /// most.
    pub failed_sessions: Vec<Connection>,
    pub peers: Vec<Peer>,
    /// The peers that are taken for gone, each for as long as a connection with it is held.
    pub dead_peers: Vec<Peer>,
    pub nics: Vec<NicStatus>,
    /// `None` before the first `listen` or `connect`.
    pub limits: Option<Limits>,
    pub staging: Staging,
    pub listeners: usize,
    pub handshakes_waiting: usize,
    pub links_dropped: u64,
    pub journal_records_dropped: u64,
    pub faults: FaultCounts,
    /// The host's history gets its faults. Not if that is turned off, or cannot be written.
    pub writes_history: bool,
    pub history_records_dropped: u64,
    pub events_dropped: u64,
    pub tracing: bool,
    /// The latest faults, the newest last.
    pub recent_faults: Vec<WithCause<Fault>>,
}

impl Status {
    pub fn all_peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().chain(&self.dead_peers)
    }
}

/// A connection.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Session {
    pub id: u64,
    /// The sender's `id`, so the same at both ends.
    pub number: u64,
    /// `sender` or `receiver`.
    pub role: String,
    pub peer: String,
    pub peer_id: String,
    pub peer_rank: Option<u32>,
    pub device: String,
    /// `connecting`, `running`, `recovering`, `peer_closed`, `failed` or `ended`.
    pub state: String,
    pub age_ms: u64,
    pub epoch: u32,
    pub path: String,
    pub rails: Vec<Rail>,
    pub open_requests: usize,
    pub registrations: usize,
    /// `credit` (a send is declined because the peer has posted no receive), `wire` (a send is not yet
    /// acknowledged), `data` (a receive is not yet filled), `path` (it recovers) or `connect`.
    pub waiting_for: Option<String>,
    /// How long it has waited with nothing arriving or being acknowledged.
    pub waiting_ms: u64,
    #[serde(flatten)]
    pub counters: Counters,
    pub objects: Objects,
    pub trouble: Option<String>,
    pub error: Option<String>,
    /// When it failed, or the peer closed it.
    pub ended_ns: Option<u64>,
    /// The caller has been given its error. After a close by the peer, that shows that this end wanted more.
    pub has_failed_a_call: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Rail {
    pub nic: String,
    pub peer_nic: String,
    /// At a sender: what this rail carried per second of having work, over about the last such second.
    pub busy_bytes_per_s: Option<u64>,
    /// At a sender: for how much of about the last second it had work, from 0 to 1.
    pub busy_share: f32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Peer {
    pub name: String,
    pub id: String,
    /// Its liveness: `responsive`, `stopped`, `unreachable`, or `dead`.
    pub standing: String,
    pub counters: Counters,
    pub objects: Objects,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Nic {
    pub name: String,
    pub is_up: bool,
    pub speed_mbps: u64,
    pub counters: Counters,
    pub objects: Objects,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Objects {
    pub qps: u64,
    pub cqs: u64,
    pub mrs: u64,
}

impl AddAssign for Objects {
    fn add_assign(&mut self, other: Self) {
        *self = Self { qps: self.qps + other.qps, cqs: self.cqs + other.cqs, mrs: self.mrs + other.mrs };
    }
}

/// The objects that were leaked on purpose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeakCounts {
    pub qps: u64,
    pub cqs: u64,
    pub mrs: u64,
    pub pds: u64,
    pub contexts: u64,
    pub memory_blocks: u64,
}

impl LeakCounts {
    pub fn total(&self) -> u64 {
        self.qps + self.cqs + self.mrs + self.pds + self.contexts + self.memory_blocks
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Limits {
    pub sessions: Usage,
    pub queue_pairs: Usage,
    pub registered_bytes: Usage,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub used: u64,
    pub limit: u64,
    pub limit_per_peer: u64,
    pub refusals: u64,
}

/// The host memory through which receives on far NICs pass.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Staging {
    pub bytes: u64,
    pub limit_bytes: u64,
    /// The connections that wait for some.
    pub waiting: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Fault {
    pub time_ns: u64,
    /// The event's type.
    pub kind: String,
    pub session: Option<u64>,
    pub text: String,
}
