//! A root cause, as `keel why` reports it: a rank, host or link at which chains of waits end.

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
    /// Listed late: the rings of other rails only seem to be cycles while they wait for a late rank over NVLink.
    Deadlock,
    SlowRail,
}

#[derive(Debug, Serialize)]
pub struct Root {
    pub kind: Kind,
    pub summary: String,
    /// The culprits, or the users of the ports.
    pub processes: Vec<Who>,
    pub ports: Vec<PortName>,
    /// What the rank has not posted: `receive`, `send` or both.
    pub unposted: Vec<&'static str>,
    pub evidence: Vec<String>,
    pub remedy: String,
    /// The processes that wait for it, the nearest first.
    pub held_up: Vec<HeldUp>,
}

impl Root {
    pub fn new(kind: Kind, processes: Vec<Who>) -> Self {
        let (summary, ports, unposted, evidence, remedy, held_up) = Default::default();
        Self { kind, summary, processes, ports, unposted, evidence, remedy, held_up }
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
    /// The peer on the way to the root. Like the time, `None` for a knock-on ending and on a slow rail.
    pub behind: Option<Who>,
    pub reason: Reason,
    pub for_ms: Option<u64>,
}
