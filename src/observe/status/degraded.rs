//! Why a NIC or a connection is degraded: the job runs, but not where NCCL chose.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::End;

/// JSON has the name in snake case, and control messages the position. So new ones go just before `Unknown`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Degradation {
    /// The port is down, has no usable GID, or its device is being reset.
    PortDown,
    /// The port is back, and connections have yet to return to it.
    AwaitingFailback,
    /// Both ports are up, and nothing passes between them. Neither end can be blamed.
    PathFailed,
    /// By `keel drain`.
    Drained,
    /// `keel drill` has it out of use for a moment.
    Drill,
    /// Under load it carried far less than a standby did. This and the next two are penalties.
    Slow,
    /// The same, and it was seen to lose packets.
    Lossy,
    /// Its port keeps going down.
    Flapping,

    /// A reason that a later release has added.
    #[serde(other)]
    Unknown,
}

impl Degradation {
    /// As JSON and metrics have it.
    pub fn name(self) -> String {
        crate::observe::name_of(self)
    }
}

impl fmt::Display for Degradation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.name().replace('_', " "))
    }
}

/// A pair of NICs that NCCL chose for a connection, and that the connection is not on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Degraded {
    pub reason: Degradation,
    /// Which of the two is at fault: `nic` (local), `peer_nic` (peer), or none that can be told (path).
    pub end: End,
    pub nic: String,
    pub peer_nic: String,
    pub peer_host: String,
}

impl Degraded {
    /// What is at fault: `mlx5_0`, `mlx5_0@peer`, or `mlx5_0 to mlx5_0@peer`.
    pub fn place(&self) -> String {
        place(self.end, &self.nic, &self.peer_nic, &self.peer_host)
    }
}

/// Names the NIC at `end`, or both NICs of a path.
pub fn place(end: End, nic: &str, peer_nic: &str, peer_host: &str) -> String {
    match end {
        End::Local => nic.into(),
        End::Peer => format!("{peer_nic}@{peer_host}"),
        End::Path => format!("{nic} to {peer_nic}@{peer_host}"),
    }
}
