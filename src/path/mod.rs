//! Which NIC pairs, addresses and MTUs a session may run on, and how healthy each is. Does no I/O.
#![forbid(unsafe_code)]

pub mod inventory;
pub mod planner;
pub mod table;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

/// A NIC at each end, by position in that end's inventory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pair {
    pub sender: u8,
    pub receiver: u8,
}

/// A pair that passed a probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rail {
    pub pair: Pair,
    pub mtu: u32,
}

/// A set of one end's NICs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NicSet(u64);

impl NicSet {
    pub const ALL: Self = Self(u64::MAX);

    pub fn contains(self, nic: u8) -> bool {
        self.0.checked_shr(nic.into()).is_some_and(|rest| rest & 1 != 0)
    }
}

impl FromIterator<usize> for NicSet {
    fn from_iter<I: IntoIterator<Item = usize>>(nics: I) -> Self {
        Self(nics.into_iter().fold(0, |set, nic| set | 1u64.checked_shl(nic as u32).unwrap_or(0)))
    }
}
