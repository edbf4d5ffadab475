//! Which NIC pairs, addresses and MTUs a session may run on, and how healthy each is. Does no I/O.
#![forbid(unsafe_code)]

pub mod comparison;
pub mod flow_labels;
pub mod gid_search;
pub mod gids;
pub mod inventory;
pub mod nic_health;
pub mod pair_health;
pub mod penalty;
pub mod planner;
mod ranking;
pub mod routes;
pub mod search;
pub mod spread;
pub mod standbys;
pub mod table;
#[cfg(test)]
mod tests;
pub mod warnings;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::gids::GidPair;
use self::inventory::Inventory;

/// The smallest that verbs knows.
pub const MIN_MTU: u32 = 256;

/// When pairs that have failed are probed again. `recovery/timers.rs` has the values.
pub struct Timing {
    /// During a search: a primary pair or one in use, and any other.
    pub retry_preferred: Duration,
    pub retry_other: Duration,
    /// A lesser pair that has passed is taken once a better one's probe has been late for this long, at least.
    pub late_grace: Duration,
    /// The same for a primary pair or one in use: if it may only be congested, and for a new session in any case.
    pub late_grace_preferred: Duration,
    pub late_grace_at_connect: Duration,
    /// At connect, no lesser pair is probed until the primary's probe has been late for this long. On a starved host
    /// every probe is late, and more of them only make that worse.
    pub primary_head_start: Duration,
    /// A new connection waits for a primary pair until that has failed, or its port has been down, for this long.
    pub second_try: Duration,
    /// Sessions that leave a pair within this time of the first share the probes that were made since.
    pub same_fault_within: Duration,
    /// For a failback: the pause doubles with each failed probe, up to a limit. A port event ends it at once.
    pub first_recheck: Duration,
    pub max_recheck: Duration,
    pub max_recheck_never_worked: Duration,
    /// Faults further apart than this are not a flapping link.
    pub flap_window: Duration,
}

/// How urgent a session's work is, most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Priority {
    /// Requests wait for it.
    Failover,
    Connect,
    /// The move of an idle connection, or of one that still works.
    Background,
}

/// Equal for the ranks of one host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct HostId(u64);

/// A NIC at each end, by position in that end's inventory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pair {
    pub sender: u8,
    pub receiver: u8,
}

impl Pair {
    /// `mlx5_0 -> mlx5_1`, as the JSON has it.
    pub fn name(self, sender: &Inventory, receiver: &Inventory) -> String {
        format!("{} -> {}", sender.name(self.sender), receiver.name(self.receiver))
    }

    /// `mlx5_0@a -> mlx5_1@b`, as messages have it.
    pub fn name_with_hosts(self, sender: &Inventory, receiver: &Inventory) -> String {
        format!("{} -> {}", sender.name_at_host(self.sender), receiver.name_at_host(self.receiver))
    }
}

/// A pair that a session runs on, with the GIDs and the MTU that passed its probe. A path is one rail, or several for a fused
/// device or a stripe over standbys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rail {
    pub pair: Pair,
    pub gids: GidPair,
    pub mtu: u32,
}

/// A path in words.
pub fn describe(rails: &[Rail], name: impl Fn(Pair) -> String) -> String {
    let rails: Vec<_> = rails.iter().map(|rail| format!("{} (MTU {})", name(rail.pair), rail.mtu)).collect();
    rails.join(" and ")
}

/// A set of one end's NICs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NicSet(u64);

impl NicSet {
    pub const ALL: Self = Self(u64::MAX);

    pub fn without(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    pub fn contains(self, nic: u8) -> bool {
        self.0.checked_shr(nic.into()).is_some_and(|rest| rest & 1 != 0)
    }
}

impl FromIterator<usize> for NicSet {
    fn from_iter<I: IntoIterator<Item = usize>>(nics: I) -> Self {
        Self(nics.into_iter().fold(0, |set, nic| set | 1u64.checked_shl(nic as u32).unwrap_or(0)))
    }
}
