//! Addressing, and what the fabric does to the traffic of one QP.

use std::net::Ipv6Addr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use libc::{EINVAL, ENODATA, ENODEV, ETIMEDOUT};
use rdma_sys::ibv_ah_attr;
use softverbs_control::shared::{GID_TABLE_LEN, SharedState};
use softverbs_control::{Gid, GidFault, LinkLayer, Loss};

use crate::node::Node;
use crate::node::device::Nic;
use crate::node::ecmp::{self, FLOW_LABEL_MASK};
use crate::node::shaping::{Cable, Shaping};
use crate::{Result, require};

/// A QP's address vector, with the source GID as it was when the QP was connected.
#[derive(Clone, Copy, Default)]
pub struct Address {
    pub port: usize,
    /// 0 until the QP is connected.
    pub udp_port: u16,
    pub bond_member: usize,
    dlid: u16,
    global: Option<GlobalRoute>,
    /// A QP connected to itself skips the wire and its faults.
    to_itself: bool,
}

#[derive(Clone, Copy)]
struct GlobalRoute {
    source_index: usize,
    source: Gid,
    destination: Gid,
}

/// The state of a path at one revision of the shared state.
#[derive(Clone, Copy, Default)]
pub struct Route {
    revision: Option<u32>,
    /// The responder's UDP source port, which steers the acknowledgements.
    ack_port: u16,
    /// The port that requests arrive at, if any do.
    pub destination: Option<usize>,
    pub acks_lost: bool,
    /// The largest payload of a packet that gets through.
    pub mtu: u32,
    pub shaping: Option<Shaping>,
}

pub fn destination_gid(vector: &ibv_ah_attr) -> Ipv6Addr {
    // SAFETY: both forms of a GID are plain bytes.
    unsafe { vector.grh.dgid.raw }.into()
}

impl Address {
    pub fn new(nic: &Nic, vector: &ibv_ah_attr, qpn: u32, peer_qpn: u32) -> Result<Self> {
        let port = nic.port_id(vector.port_num.into())?;
        let ethernet = nic.node.ports[port].link_layer == LinkLayer::Ethernet;
        require(vector.sl < 16 && (vector.is_global != 0 || !ethernet), EINVAL)?;
        let has_label = vector.is_global != 0 && !nic.spec.ignores_flow_label;
        let flow_label = if has_label { vector.grh.flow_label & FLOW_LABEL_MASK } else { 0 };
        let (udp_port, to_itself) = (ecmp::udp_port(flow_label, qpn, peer_qpn), qpn == peer_qpn);
        let mut address = Self { port, udp_port, bond_member: 0, dlid: vector.dlid, global: None, to_itself };
        if vector.is_global != 0 {
            let source = nic.gid(vector.port_num.into(), vector.grh.sgid_index.into())?.ok_or(ENODATA)?;
            let fault = nic.node.shared().ports[port].gid_fault(vector.grh.sgid_index.into());
            require(fault != GidFault::ForeignAndRefused, ENODEV)?;
            let destination = Gid { address: destination_gid(vector), kind: source.kind };
            let is_ipv4 = |gid: Gid| gid.address.to_ipv4_mapped().is_some();
            require(is_ipv4(source) == is_ipv4(destination), EINVAL)?;
            address.global =
                Some(GlobalRoute { source_index: vector.grh.sgid_index.into(), source, destination });
        }
        // On Ethernet the kernel resolves the neighbour now. Silent loss does not stop that.
        require(!ethernet || address.resolves(nic.node), ETIMEDOUT)?;
        if let (members @ 1.., Some(global)) = (nic.node.ports[port].bond_members.len(), address.global) {
            address.bond_member = match flow_label {
                0 => nic.node.shared().ports[port].bond_order.deal(members),
                _ => ecmp::layer_3_4([global.source.address, global.destination.address], udp_port) % members,
            };
        }
        Ok(address)
    }

    /// The spines that requests cross, and acknowledgements from this UDP port.
    pub fn spines(&self, node: &Node, ack_port: u16) -> [Option<usize>; 2] {
        let to = self.addressed_port(node).filter(|_| self.udp_port != 0);
        [
            to.and_then(|to| ecmp::spine(node, self.port, to, self.udp_port)),
            to.filter(|_| ack_port != 0).and_then(|to| ecmp::spine(node, to, self.port, ack_port)),
        ]
    }

    /// The port that has this address, on the same switch and link layer.
    pub fn addressed_port(&self, node: &Node) -> Option<usize> {
        let (shared, from) = (node.shared(), node.ports[self.port]);
        let has_address = |id: usize| {
            let holds = |gid| (0..GID_TABLE_LEN).any(|index| shared.ports[id].gid(index) == Some(gid));
            (from.link_layer == LinkLayer::Ethernet || usize::from(self.dlid) == id + 1)
                && self.global.is_none_or(|global| holds(global.destination))
        };
        (0..node.ports.len()).find(|&id| {
            node.ports[id].switch == from.switch
                && node.ports[id].link_layer == from.link_layer
                && has_address(id)
        })
    }

    /// A port's own address needs no ARP.
    fn resolves(&self, node: &Node) -> bool {
        let answers = |port: usize| !node.shared().ports[port].ignores_arp.load(Relaxed);
        self.reachable_port(node).is_some_and(|to| {
            to == self.port
                || answers(self.port) && answers(to) && !self.has_fault(node, to, GidFault::Unresolved)
        })
    }

    /// Whether the GID at either end has the fault.
    fn has_fault(&self, node: &Node, to: usize, fault: GidFault) -> bool {
        let (from, to) = (&node.shared().ports[self.port], &node.shared().ports[to]);
        self.global.is_some_and(|global| {
            from.gid_fault(global.source_index) == fault
                || (0..GID_TABLE_LEN)
                    .any(|index| to.gid_fault(index) == fault && to.gid(index) == Some(global.destination))
        })
    }

    /// What the two ends' addresses do to requests for another port.
    fn loss(&self, node: &Node, to: usize) -> Option<Loss> {
        let is_misresolved = |port: usize| node.shared().ports[port].is_misresolved.load(Relaxed);
        let is_dropped = [GidFault::Unresolved, GidFault::Dropped]
            .into_iter()
            .any(|fault| self.has_fault(node, to, fault));
        match to != self.port {
            true if is_dropped || is_misresolved(to) => Some(Loss::Data),
            true if is_misresolved(self.port) => Some(Loss::Acks),
            _ => None,
        }
    }

    /// The count of QPs that keep its source's index from being used again.
    pub fn source_users<'a>(&self, node: &'a Node) -> Option<&'a AtomicU32> {
        Some(node.shared().ports[self.port].gid_users(self.global?.source_index))
    }

    fn reachable_port(&self, node: &Node) -> Option<usize> {
        let ports = &node.shared().ports;
        let from = &ports[self.port];
        let source_remains =
            self.global.is_none_or(|global| from.gid(global.source_index) == Some(global.source));
        self.addressed_port(node)
            .filter(|&to| self.to_itself || (source_remains && from.is_active() && ports[to].is_active()))
    }
}

impl Route {
    #[inline]
    pub fn is_current(&self, shared: &SharedState, ack_port: u16) -> bool {
        self.revision == Some(shared.revision.load(Acquire)) && self.ack_port == ack_port
    }

    pub fn find(node: &Node, address: &Address, ack_port: u16) -> Self {
        let shared = node.shared();
        let clear = Self {
            revision: Some(shared.revision.load(Acquire)),
            ack_port,
            mtu: u32::MAX,
            ..Self::default()
        };
        if address.to_itself {
            return Self {
                destination: address.addressed_port(node).or(address.global.map(|_| address.port)),
                ..clear
            };
        }
        let Some(to) = address.reachable_port(node) else { return clear };
        let ends = [address.port, to];
        let loss = match shared.loss[address.port][to].load(Relaxed) {
            lost if lost == Loss::Data as u8 => lost,
            other => address.loss(node, to).map_or(other, |loss| loss as u8),
        };
        let [mtu_here, mtu_there] =
            ends.map(|id| node.ports[id].mtu.min(shared.ports[id].switch_mtu.load(Relaxed)));
        let spines = address.spines(node, ack_port).map(|spine| spine.map(|spine| &shared.spines[spine]));
        let [is_cut, are_acks_cut] =
            spines.map(|spine| spine.is_some_and(|spine| spine.is_dead.load(Relaxed)));
        let is_paused = ends.iter().any(|&id| shared.ports[id].is_paused.load(Relaxed));
        let lacks_responder = spines[0].is_some() && spines[1].is_none();
        if loss == Loss::Data as u8 || is_cut || is_paused || lacks_responder {
            return clear;
        }
        let member = ecmp::receiving_member(node, address.port, to, address.udp_port);
        let from = Cable { port: address.port, member: address.bond_member };
        Self {
            destination: Some(to),
            acks_lost: loss == Loss::Acks as u8 || are_acks_cut,
            mtu: mtu_here.min(mtu_there),
            shaping: Shaping::between(node, from, Cable { port: to, member }, spines),
            ..clear
        }
    }
}

/// A clock that all processes share.
pub fn now_ns() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is valid for the call.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
