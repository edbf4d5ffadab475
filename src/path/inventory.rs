//! What a process tells its peers about its NICs.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use super::penalty::Penalty;
use super::{HostId, NicSet};
use crate::device::{Devices, MAX_NICS, Nic};
use crate::error::{Cause, Error, Result, error};
use crate::verbs::Address;

/// Is added to the distance between two NICs that share no PCIe switch.
pub const BEYOND_SWITCH: u32 = 1 << 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    pub host: String,
    pub nics: Vec<NicState>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NicState {
    pub name: String,
    /// The best one, or why it cannot be used now.
    pub address: Result<Address, String>,
    /// Goes up with every change of `address`, which voids what was known about paths through this NIC.
    pub revision: u32,
    pub other_addresses: OtherAddresses,
    /// Another interface of its host that may answer ARP for it, in words.
    pub arp_flux: Option<String>,
    /// It changes no revision, since the NIC works as before.
    pub mark: Option<Mark>,
    pub bond_members: u8,
    /// In Mbit/s, when it last had an address.
    pub speed: u32,
    /// Its place among the NICs of its process, by PCI address. Unlike its position, that is the same if it was down at
    /// `init`.
    pub pci_order: u8,
    /// To each NIC of the same process, for ranking.
    pub distances: Vec<u32>,
}

/// Why a NIC is to be avoided, although it may work. Sessions use it only while they have no other path.
///
/// Of several on one NIC, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Mark {
    Penalised(Penalty),
    /// By `keel drill`. Sessions leave it as they would after a fault: they fence first.
    Drill,
    /// By `keel drain`.
    Drained,
}

impl Mark {
    /// Of the move by which a session leaves the NIC.
    pub fn cause(self) -> Cause {
        match self {
            Self::Penalised(_) => Cause::Penalised,
            Self::Drill => Cause::Drill,
            Self::Drained => Cause::Drain,
        }
    }

    /// The others are an operator's.
    pub fn is_penalty(self) -> bool {
        matches!(self, Self::Penalised(_))
    }

    pub fn adjective(self) -> &'static str {
        match self {
            Self::Penalised(_) => "penalised",
            Self::Drill => "out of use for a drill",
            Self::Drained => "drained",
        }
    }
}

/// A RoCE port's addresses besides its best. They come and go without harm to QPs that do not use them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OtherAddresses {
    pub list: Vec<Address>,
    revision: u32,
}

impl From<Vec<Address>> for OtherAddresses {
    fn from(list: Vec<Address>) -> Self {
        Self { list, revision: 0 }
    }
}

impl OtherAddresses {
    pub fn set(&mut self, list: Vec<Address>) {
        self.revision = self.revision.wrapping_add((list != self.list).into());
        self.list = list;
    }
}

impl NicState {
    /// Best first. It has none while it cannot be used.
    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.address.iter().flat_map(|best| std::iter::once(best).chain(&self.other_addresses.list))
    }
}

impl Inventory {
    /// The NICs as they were when last queried.
    pub fn of(devices: &Devices, host: String) -> Self {
        let nics = || devices.nics().iter().map(|nic| &**nic);
        let distance = |nic: &Nic, other| {
            nic.pci_distance(other) + if nic.shares_pcie_switch(other) { 0 } else { BEYOND_SWITCH }
        };
        let state = |nic: &Nic| NicState {
            name: nic.name.clone(),
            address: address_of(nic, &host),
            other_addresses: other_addresses_of(nic).into(),
            arp_flux: None,
            mark: None,
            revision: 0,
            bond_members: nic.bond_members.try_into().unwrap_or(u8::MAX),
            speed: nic.current_speed(),
            pci_order: nics().filter(|other| other.pci_order() < nic.pci_order()).count() as u8,
            distances: nics().map(|other| distance(nic, other)).collect(),
        };
        Self { nics: nics().map(state).collect(), host }
    }

    pub fn get(&self, nic: u8) -> Option<&NicState> {
        self.nics.get(usize::from(nic))
    }

    pub fn name(&self, nic: u8) -> &str {
        self.get(nic).map_or("an unknown NIC", |state| &state.name)
    }

    /// The name for messages, since both hosts may well have a NIC of that name.
    pub fn name_at_host(&self, nic: u8) -> String {
        format!("{}@{}", self.name(nic), self.host)
    }

    /// Goes up with every change of any of the NIC's addresses.
    pub fn revision(&self, nic: u8) -> u32 {
        self.get(nic).map_or(0, |state| state.revision.wrapping_add(state.other_addresses.revision))
    }

    /// Goes up with every change of the port, or of its best address.
    pub fn port_revision(&self, nic: u8) -> u32 {
        self.get(nic).map_or(0, |state| state.revision)
    }

    pub fn speed(&self, nic: u8) -> u32 {
        self.get(nic).map_or(0, |state| state.speed)
    }

    pub fn mark(&self, nic: u8) -> Option<Mark> {
        self.get(nic)?.mark
    }

    pub fn marked(&self) -> NicSet {
        self.indices().filter(|&nic| self.mark(nic).is_some()).map(usize::from).collect()
    }

    /// Each NIC counts once.
    pub fn total_speed(&self, nics: impl Iterator<Item = u8>) -> u32 {
        let nics: NicSet = nics.map(usize::from).collect();
        self.indices()
            .filter(|&nic| nics.contains(nic))
            .map(|nic| self.speed(nic))
            .fold(0, u32::saturating_add)
    }

    /// Whether the NIC exists, and has no address.
    pub fn is_down(&self, nic: u8) -> bool {
        self.get(nic).is_some_and(|state| state.address.is_err())
    }

    /// The address of a NIC whose number may come from a peer.
    pub fn address(&self, nic: u8) -> Result<Address> {
        let missing = || error!(ProtocolViolation, "the process on {} has no NIC number {nic}", self.host);
        self.get(nic).ok_or_else(missing)?.address.clone().map_err(|reason| error!(PortDown, "{reason}"))
    }

    /// The address at an index of a NIC's GID table.
    pub fn address_at(&self, nic: u8, gid_index: u8) -> Result<Address> {
        let found =
            self.get(nic).and_then(|state| state.addresses().find(|known| known.gid_index == gid_index));
        found.cloned().ok_or_else(|| self.describe_change(nic))
    }

    /// How a NIC has changed, if its [`Self::port_revision`] is no longer this one.
    pub fn change_since(&self, nic: u8, revision: u32) -> Option<Error> {
        (self.port_revision(nic) != revision).then(|| self.describe_change(nic))
    }

    /// How a NIC has changed, if it no longer has this address.
    pub fn change_from(&self, nic: u8, address: &Address) -> Option<Error> {
        self.get(nic)?.addresses().all(|known| known != address).then(|| self.describe_change(nic))
    }

    fn describe_change(&self, nic: u8) -> Error {
        match self.address(nic) {
            Ok(address) => error!(
                AddressChanged,
                "the address of {} changed, and is now {address}",
                self.name_at_host(nic)
            ),
            Err(error) => error,
        }
    }

    /// The NICs count too, since hosts may share a name.
    pub fn host_id(&self) -> HostId {
        let mut hasher = DefaultHasher::new();
        self.host.hash(&mut hasher);
        self.nics.iter().for_each(|nic| (&nic.name, nic.address.as_ref().ok()).hash(&mut hasher));
        HostId(hasher.finish())
    }

    pub fn indices(&self) -> impl Iterator<Item = u8> + Clone + use<> {
        0..self.nics.len().min(MAX_NICS) as u8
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

/// The port's address as last seen, or why it has none.
pub fn address_of(nic: &Nic, host: &str) -> Result<Address, String> {
    let best = nic.addresses().map(|mut all| all.swap_remove(0));
    best.map_err(|reason| format!("{nic}@{host} is not usable: {reason}"))
}

pub fn other_addresses_of(nic: &Nic) -> Vec<Address> {
    nic.addresses().into_iter().flatten().skip(1).collect()
}
