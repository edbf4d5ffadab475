//! The document in which a process describes itself. `docs/observability.md` lists the fields.
//!
//! Fields are only ever added, and a reader takes a missing one for zero. So states are text, not enums.

use std::ops::{AddAssign, Deref, DerefMut};

use serde::{Deserialize, Serialize};

use super::counters::Counters;
use crate::error::{Cause, End};

pub const FORMAT_VERSION: u32 = 1;

/// The whole document.
pub type Status = ProcessOf<WithCause<Session>, WithCause<Fault>>;
/// The document without its causes. A new field would break the callers of [`Session`] and [`Fault`], so it goes
/// in a wrapper.
pub type Process = ProcessOf<Session, Fault>;

/// Adds `cause` and `end` to a session or a fault. A session's explain its `error`, or else its `trouble`.
///
/// Both are `None` if nothing is wrong, and in files from a release without them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WithCause<T> {
    #[serde(flatten)]
    pub inner: T,
    pub cause: Option<Cause>,
    pub end: Option<End>,
}

impl<T> Deref for WithCause<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T> DerefMut for WithCause<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.inner
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessOf<S, F> {
    pub version: u32,
    pub host: String,
    pub pid: u32,
    /// Host and pid, as peers and log lines give them. Empty before the first `listen` or `connect`, like `id`.
    pub name: String,
    /// A random id, which tells apart containers that have one host name and one pid.
    pub id: String,
    /// The rank that the launcher set, if any.
    pub rank: Option<u32>,
    pub command: String,
    /// When this was taken, in nanoseconds since 1970.
    pub time_ns: u64,
    pub step: Option<u64>,
    /// The totals, with connections that have ended, as for peers and NICs.
    pub counters: Counters,
    /// Verbs objects held now.
    pub objects: Objects,
    pub leaked: LeakCounts,
    pub sessions: Vec<S>,
    /// The connections that failed and have been closed since the newest was opened: the first for each peer, and 32 at
    /// most.
    pub failed_sessions: Vec<S>,
    pub peers: Vec<Peer>,
    /// The peers that are taken for gone, each for as long as a connection with it is held.
    pub dead_peers: Vec<Peer>,
    pub nics: Vec<Nic>,
    /// `None` before the first `listen` or `connect`.
    pub limits: Option<Limits>,
    pub listeners: usize,
    pub handshakes_waiting: usize,
    pub links_dropped: u64,
    pub journal_records_dropped: u64,
    pub events_dropped: u64,
    pub tracing: bool,
    /// The latest faults, the newest last.
    pub recent_faults: Vec<F>,
}

impl<S, F> ProcessOf<S, F> {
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

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Fault {
    pub time_ns: u64,
    /// The event's type.
    pub kind: String,
    pub session: Option<u64>,
    pub text: String,
}
