//! The simulated hosts' NICs, and what the network between them carries.

use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::spines::Spines;
use crate::path::Pair;
use crate::path::inventory::{BEYOND_SWITCH, Inventory, NicState};
use crate::verbs::{Address, LinkLayer};

/// A host and one of its NICs.
pub type Port = (usize, u8);

/// What happens to data QPs on a pair whose probes pass.
#[derive(Clone, Copy, PartialEq)]
pub enum BadQps {
    Fail,
    Stall,
    /// Only the first of several does.
    StallFirst,
    /// They work, and the last of several is far behind.
    LagLast,
}

/// What becomes of traffic between NICs of different numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AcrossRails {
    Carried,
    /// As on InfiniBand.
    Lost,
    /// As on RoCE.
    Unresolved,
}

pub struct Fabric {
    /// By host.
    pub inventories: Vec<Arc<Inventory>>,
    /// Each drops every packet.
    pub cut: HashSet<Port>,
    /// Each drops ARP too, so a move to RTR blocks for a second and fails.
    pub silent: HashSet<Port>,
    /// Every call on each takes a minute.
    pub hung: HashSet<Port>,
    /// By host, an index of its NICs' GID tables whose address resolves, and carries no RoCE.
    pub cut_gids: HashSet<(usize, u8)>,
    pub across_rails: AcrossRails,
    pub bad_qps: HashMap<Pair, BadQps>,
    /// Data makes no progress, and probes take this long.
    pub congestion: Option<Duration>,
    /// Pause frames hold every packet until then.
    pub paused_until: Option<Instant>,
    /// The largest packet that the switches carry.
    pub mtu: u32,
    pub round_trip: Duration,
    pub spines: Spines,
    /// Their error counters rise.
    pub with_link_errors: HashSet<Port>,
}

impl Fabric {
    /// NICs 0 and 1 of a host share a PCIe switch, as do 2 and 3, and so on.
    pub fn new(hosts: usize, nics: u8) -> Self {
        let inventory = |host: usize| {
            let nic = |nic: u8| NicState {
                name: format!("nic{nic}"),
                address: Ok(address((host, nic))),
                revision: 0,
                other_addresses: Default::default(),
                arp_flux: None,
                mark: None,
                bond_members: 1,
                speed: 400_000,
                pci_order: nic,
                distances: (0..nics)
                    .map(|other| if other / 2 == nic / 2 { 1 } else { BEYOND_SWITCH })
                    .collect(),
            };
            let host = ["a", "b"].get(host).map_or_else(|| format!("host{host}"), |&name| name.to_owned());
            Arc::new(Inventory { host, nics: (0..nics).map(nic).collect() })
        };
        Self {
            inventories: (0..hosts).map(inventory).collect(),
            cut: HashSet::new(),
            silent: HashSet::new(),
            hung: HashSet::new(),
            cut_gids: HashSet::new(),
            across_rails: AcrossRails::Carried,
            bad_qps: HashMap::new(),
            congestion: None,
            paused_until: None,
            mtu: 4096,
            round_trip: Duration::from_micros(200),
            spines: Spines::default(),
            with_link_errors: HashSet::new(),
        }
    }

    /// Changes every NIC of every host.
    pub fn edit_nics(&mut self, edit: impl Fn(usize, &mut NicState)) {
        for inventory in &mut self.inventories {
            Arc::make_mut(inventory).nics.iter_mut().enumerate().for_each(|(nic, state)| edit(nic, state));
        }
    }

    /// True if that changed it.
    pub fn set_port(&mut self, port @ (host, nic): Port, is_up: bool) -> bool {
        if self.is_up(port) == is_up {
            return false;
        }
        let state = &mut Arc::make_mut(&mut self.inventories[host]).nics[usize::from(nic)];
        state.address = if is_up { Ok(address(port)) } else { Err(format!("nic{nic} is down")) };
        state.revision += 1;
        true
    }

    /// Gives every NIC addresses up to this index of its GID table.
    pub fn add_addresses(&mut self, last_index: u8) {
        for (host, inventory) in self.inventories.iter_mut().enumerate() {
            for (state, nic) in Arc::make_mut(inventory).nics.iter_mut().zip(0..) {
                state
                    .other_addresses
                    .set((2..=last_index).map(|index| address_at((host, nic), index)).collect());
            }
        }
    }

    /// Only addresses of one index share a subnet.
    pub fn carries(&self, ports: [Port; 2], gids: [u8; 2]) -> bool {
        let is_open =
            gids[0] == gids[1] && ports.iter().all(|port| !self.cut_gids.contains(&(port.0, gids[0])));
        is_open
            && (ports[0].1 == ports[1].1 || self.across_rails == AcrossRails::Carried)
            && self.resolves(ports)
            && ports.iter().all(|&port| self.is_up(port) && !self.cut.contains(&port))
    }

    pub fn resolves(&self, ports: [Port; 2]) -> bool {
        (ports[0].1 == ports[1].1 || self.across_rails != AcrossRails::Unresolved)
            && !ports.iter().any(|port| self.silent.contains(port))
    }

    /// How long verbs calls take that cost this many microseconds on a healthy NIC.
    pub fn time_for(&self, port: Port, microseconds: u64) -> Duration {
        if self.hung.contains(&port) { Duration::from_secs(60) } else { Duration::from_micros(microseconds) }
    }

    fn is_up(&self, (host, nic): Port) -> bool {
        self.inventories[host].nics[usize::from(nic)].address.is_ok()
    }
}

/// A NIC's best address.
pub fn address(port: Port) -> Address {
    address_at(port, 1)
}

pub fn address_at((host, nic): Port, gid_index: u8) -> Address {
    Address {
        link_layer: LinkLayer::Ethernet,
        lid: 0,
        gid: Ipv4Addr::new(9 + gid_index, (host / 256) as u8, host as u8, nic).to_ipv6_mapped().octets(),
        gid_index,
        roce_v2: true,
        needs_grh: false,
        mtu: 4096,
        prefix_len: Some(8),
    }
}

/// The NIC that has this address.
pub fn nic_at(address: &Address) -> u8 {
    address.gid[15]
}
