//! What a process tells its peers about its NICs.

use serde::{Deserialize, Serialize};

use crate::device::MAX_NICS;
use crate::verbs::Address;

/// Is added to the distance between two NICs that share no PCIe switch.
pub const BEYOND_SWITCH: u32 = 1 << 16;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory(pub Vec<NicState>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NicState {
    pub name: String,
    /// Or why it cannot be used now.
    pub address: Result<Address, String>,
    /// Goes up with every change of `address`, which voids what was known about paths through this NIC.
    pub revision: u32,
    pub bond_members: u8,
    /// To each NIC of the same process, for ranking.
    pub distances: Vec<u32>,
}

impl Inventory {
    pub fn get(&self, nic: u8) -> Option<&NicState> {
        self.0.get(usize::from(nic))
    }

    pub fn name(&self, nic: u8) -> &str {
        self.get(nic).map_or("an unknown NIC", |state| &state.name)
    }

    pub fn indices(&self) -> impl Iterator<Item = u8> + Clone + use<> {
        0..self.0.len().min(MAX_NICS) as u8
    }

    /// From `nic` to the nearest of `primary`: 0 if it is one of them.
    pub fn distance(&self, nic: u8, primary: &[u8]) -> u32 {
        let to = |&other: &u8| match other == nic {
            true => Some(0),
            false => Some(self.get(nic)?.distances.get(usize::from(other))?.saturating_add(1)),
        };
        primary.iter().filter_map(to).min().unwrap_or(u32::MAX)
    }
}
