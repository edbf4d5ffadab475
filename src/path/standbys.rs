//! The NICs that would stand in for one of this host's, for the tool.

use std::sync::Arc;

use super::NicSet;
use super::inventory::Inventory;
use super::planner::{Planner, Side};
use super::ranking::Ranking;
use super::table::PathTable;
use crate::device::{Devices, Nic};

/// A NIC to which connections can move.
#[non_exhaustive]
pub struct Standby {
    pub nic: Arc<Nic>,
    /// From 1. Connections are spread over the standbys of the best rank that works.
    pub rank: usize,
    pub is_slower: bool,
}

/// Where the connections on `nic` go if it fails, best first. It assumes a peer that is like this host, and that the
/// fabric carries every pair.
pub fn standbys(devices: &Devices, nic: &Nic) -> Vec<Standby> {
    let (inventory, failed) = (Arc::new(Inventory::of(devices, String::new())), nic.index as u8);
    let side = |allowed| Side { inventory: inventory.clone(), primary: vec![failed], allowed };
    let others = (0..devices.nics().len()).filter(|&other| other != nic.index).collect();
    let planner = Planner::new(side(others), side(NicSet::ALL));
    let mut standbys = Vec::<Standby>::new();
    for group in Ranking::new(&planner, &PathTable::default()).standbys {
        let rank = standbys.last().map_or(1, |last| last.rank + 1);
        let is_slower = group.merit.speed.0 < inventory.speed(failed);
        for other in group.pairs.iter().map(|pair| &devices.nics()[usize::from(pair.sender)]) {
            if standbys.iter().all(|known| known.nic.index != other.index) {
                standbys.push(Standby { nic: other.clone(), rank, is_slower });
            }
        }
    }
    standbys
}
