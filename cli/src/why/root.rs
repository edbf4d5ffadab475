//! A root cause, as `keel why` reports it: a rank, host or link at which chains of waits end.

use keel::observe::status::Degradation;
use serde::Serialize;

use super::process_index::Who;
use super::wait_edges::Reason;

/// The kinds of root, the most serious first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Dead,
    Unreachable,
    Stopped,
    PathDown,
    Failed,
    ClosedEarly,
    NeverPosted,
    NotSeen,
    Outdated,
    /// Listed late: with some statuses missing, ranks that wait over NVLink only seem to be a cycle.
    Deadlock,
    SlowRail,
    Degraded,
}

#[derive(Debug, Serialize)]
pub struct Root {
    pub kind: Kind,
    pub summary: String,
    /// The culprits, or the users of the ports. Of several that have never posted, at least one is at fault.
    pub processes: Vec<Who>,
    pub ports: Vec<PortName>,
    /// What the rank has not posted: `receive`, `send` or both.
    pub unposted: Vec<&'static str>,
    /// Why a NIC or a route is degraded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Degradation>,
    pub evidence: Vec<String>,
    pub remedy: String,
    /// The processes that wait for it, the nearest first.
    pub held_up: Vec<HeldUp>,
}

impl Root {
    pub fn new(kind: Kind, processes: Vec<Who>) -> Self {
        let (summary, ports, unposted, reason, evidence, remedy, held_up) = Default::default();
        Self { kind, summary, processes, ports, unposted, reason, evidence, remedy, held_up }
    }
}

#[derive(Debug, Serialize)]
pub struct PortName {
    pub host: String,
    pub nic: String,
}

#[derive(Debug, Serialize)]
pub struct HeldUp {
    #[serde(flatten)]
    pub who: Who,
    /// The peer on the way to the root. Like the time, `None` unless it waits on the network.
    pub behind: Option<Who>,
    pub reason: Reason,
    pub for_ms: Option<u64>,
}
