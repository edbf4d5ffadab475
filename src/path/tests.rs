//! The planner and the table, on made-up hosts and a made-up clock.

mod choice;
mod failback;
mod probing;
mod spreading;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::inventory::{BEYOND_SWITCH, Inventory, NicState};
use super::planner::{Planner, Side};
use super::search::{self, Decision};
use super::table::{Lateness, PathTable, ProbeState};
use super::{NicSet, Pair, Priority, Rail, Timing};
use crate::verbs::{Address, LinkLayer};

const MTU: u32 = 4096;
const NO_ANSWER: &str = "no answer";
/// When a probe counts as late.
const DUE_AFTER: Duration = Duration::from_millis(50);
const TIMING: Timing = Timing {
    retry_preferred: Duration::from_millis(100),
    retry_other: Duration::from_millis(1500),
    late_grace: Duration::ZERO,
    late_grace_preferred: Duration::from_secs(1),
    late_grace_at_connect: Duration::from_secs(5),
    primary_head_start: Duration::ZERO,
    second_try: Duration::from_millis(900),
    same_fault_within: Duration::from_secs(10),
    first_recheck: Duration::from_millis(250),
    max_recheck: Duration::from_secs(8),
    max_recheck_never_worked: Duration::from_secs(300),
    flap_window: Duration::from_secs(600),
};

fn pair((sender, receiver): (u8, u8)) -> Pair {
    Pair { sender, receiver }
}

fn ends(pair: Pair) -> (u8, u8) {
    (pair.sender, pair.receiver)
}

struct Host {
    inventory: Inventory,
    primary: Vec<u8>,
    allowed: NicSet,
}

impl Host {
    /// All NICs are on one subnet. NICs 0 and 1 share a PCIe switch, as do 2 and 3, and so on.
    fn new(name: &str, nics: u8, primary: &[u8]) -> Self {
        let nic = |index: u8| NicState {
            name: format!("{name}{index}"),
            address: Ok(Address {
                link_layer: LinkLayer::Ethernet,
                lid: 0,
                gid: Ipv4Addr::new(10, 0, 0, index).to_ipv6_mapped().octets(),
                gid_index: 1,
                roce_v2: true,
                needs_grh: false,
                mtu: MTU,
                prefix_len: Some(24),
            }),
            revision: 0,
            other_addresses: Default::default(),
            arp_flux: None,
            mark: None,
            bond_members: 1,
            speed: 400_000,
            pci_order: index,
            distances: (0..nics)
                .map(|other| if other / 2 == index / 2 { 1 } else { BEYOND_SWITCH })
                .collect(),
        };
        Self {
            inventory: Inventory { host: name.to_owned(), nics: (0..nics).map(nic).collect() },
            primary: primary.to_vec(),
            allowed: NicSet::ALL,
        }
    }

    /// Puts each NIC under a PCIe switch of its own, and each four on a NUMA node.
    fn separate_switches(&mut self) {
        for (index, nic) in self.inventory.nics.iter_mut().enumerate() {
            for (other, distance) in nic.distances.iter_mut().enumerate() {
                *distance = BEYOND_SWITCH + if other / 4 == index / 4 { 8 } else { 110 };
            }
        }
    }

    fn address(&mut self, nic: usize) -> &mut Address {
        self.inventory.nics[nic].address.as_mut().unwrap()
    }

    fn set_subnets(&mut self, subnets: &[u8]) {
        subnets.iter().enumerate().for_each(|(nic, &subnet)| self.address(nic).gid[14] = subnet);
    }

    fn unplug(&mut self, nic: usize) {
        let state = &mut self.inventory.nics[nic];
        state.address = Err(format!("{} is down", state.name));
        state.revision += 1;
    }

    fn side(&self) -> Side {
        Side {
            inventory: Arc::new(self.inventory.clone()),
            primary: self.primary.clone(),
            allowed: self.allowed,
        }
    }
}

/// Plays the initiator's part: starts the probes that the planner asks for, and records their results.
struct Search {
    sender: Host,
    receiver: Host,
    current: Vec<Rail>,
    ignore_probes_before: Option<Instant>,
    subnet_prefix: Option<u8>,
    width: Option<usize>,
    seed: u64,
    /// How each probe that gets no result becomes late.
    lateness: Lateness,
    table: PathTable,
    now: Instant,
    probed: Vec<(u8, u8)>,
}

impl Search {
    fn new(nics: u8, sender_primary: &[u8], receiver_primary: &[u8]) -> Self {
        Self {
            sender: Host::new("a", nics, sender_primary),
            receiver: Host::new("b", nics, receiver_primary),
            current: Vec::new(),
            ignore_probes_before: None,
            subnet_prefix: None,
            width: Some(1),
            seed: 0,
            lateness: Lateness::UnacknowledgedWrites,
            table: PathTable::default(),
            now: Instant::now(),
            probed: Vec::new(),
        }
    }

    /// Eight NICs at each end, each alone under its PCIe switch, and a ninth of 25 Gb/s.
    fn on_hgx(sender_primary: u8, receiver_primary: u8) -> Self {
        let mut search = Self::new(9, &[sender_primary], &[receiver_primary]);
        for host in [&mut search.sender, &mut search.receiver] {
            host.separate_switches();
            host.inventory.nics[8].speed = 25_000;
        }
        search
    }

    fn planner(&self) -> Planner {
        Planner {
            current: self.current.clone(),
            ignore_probes_before: self.ignore_probes_before,
            width: self.width,
            seed: self.seed,
            priority: Priority::Failover,
            subnet_prefix: self.subnet_prefix,
            ..Planner::new(self.sender.side(), self.receiver.side())
        }
    }

    fn decide(&self) -> Decision {
        search::decide(&self.planner(), &self.table, &TIMING, self.now)
    }

    fn rails(&self) -> Vec<(u8, u8)> {
        self.decide().rails.iter().map(|rail| ends(rail.pair)).collect()
    }

    /// Returns the probes that start now.
    fn launch(&mut self) -> Vec<(u8, u8)> {
        let wanted = self.decide().probe;
        wanted.iter().for_each(|&pair| {
            self.table.set_probe(
                pair,
                Priority::Failover,
                Some(ProbeState::Late(self.now + DUE_AFTER, self.lateness)),
            )
        });
        self.probed.extend(wanted.iter().copied().map(ends));
        wanted.into_iter().map(ends).collect()
    }

    fn finish(&mut self, probe: (u8, u8), passes: bool) {
        let (pair, outcome) = (pair(probe), if passes { Ok(MTU) } else { Err(NO_ANSWER.to_owned()) });
        self.table.set_probe(pair, Priority::Failover, None);
        self.table.record(pair, self.planner().revisions(pair), outcome, self.now);
    }

    /// Answers every probe at once, until no more are wanted. Returns the rails, if any.
    fn settle(&mut self, works: impl Fn((u8, u8)) -> bool) -> Vec<(u8, u8)> {
        loop {
            let probes = self.launch();
            if probes.is_empty() {
                return self.rails();
            }
            assert!(self.probed.len() < 1000, "the search never ends");
            probes.into_iter().for_each(|probe| self.finish(probe, works(probe)));
        }
    }
}
