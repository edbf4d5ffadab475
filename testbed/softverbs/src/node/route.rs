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
use crate::{Result, require};

/// A QP's address vector, with the source GID as it was when the QP was connected.
#[derive(Clone, Copy, Default)]
pub struct Address {
    pub port: usize,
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
    /// The port that requests arrive at, if any do.
    pub destination: Option<usize>,
    pub acks_lost: bool,
    /// The largest payload of a packet that gets through.
    pub mtu: u32,
    pub shaping: Shaping,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Shaping {
    delay_ns: u64,
    bottleneck: Option<Bottleneck>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Bottleneck {
    bytes_per_second: u64,
    direction: usize,
    port: usize,
}

pub fn destination_gid(vector: &ibv_ah_attr) -> Ipv6Addr {
    // SAFETY: both forms of a GID are plain bytes.
    unsafe { vector.grh.dgid.raw }.into()
}

impl Address {
    pub fn new(nic: &Nic, vector: &ibv_ah_attr, to_itself: bool) -> Result<Self> {
        let port = nic.port_id(vector.port_num.into())?;
        let ethernet = nic.node.ports[port].link_layer == LinkLayer::Ethernet;
        require(vector.sl < 16 && (vector.is_global != 0 || !ethernet), EINVAL)?;
        let mut address = Self { port, dlid: vector.dlid, global: None, to_itself };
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
        Ok(address)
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
    pub fn is_current(&self, shared: &SharedState) -> bool {
        self.revision == Some(shared.revision.load(Acquire))
    }

    pub fn find(node: &Node, address: &Address) -> Self {
        let shared = node.shared();
        let clear = Self { revision: Some(shared.revision.load(Acquire)), mtu: u32::MAX, ..Self::default() };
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
        let cables = if to == address.port { &ends[..1] } else { &ends };
        let delay_ns =
            cables.iter().map(|&id| shared.ports[id].delay_ns.load(Relaxed)).fold(0, u64::saturating_add);
        let limits = ends.into_iter().enumerate().map(|(direction, port)| Bottleneck {
            bytes_per_second: shared.ports[port].bytes_per_second.load(Relaxed),
            direction,
            port,
        });
        Self {
            destination: (loss != Loss::Data as u8).then_some(to),
            acks_lost: loss == Loss::Acks as u8,
            mtu: mtu_here.min(mtu_there),
            shaping: Shaping {
                delay_ns,
                bottleneck: limits.filter(|limit| limit.bytes_per_second != 0).min(),
            },
            ..clear
        }
    }
}

impl Shaping {
    pub fn is_none(&self) -> bool {
        self.delay_ns == 0 && self.bottleneck.is_none()
    }

    /// Books the wire for a request, and returns when it lands.
    pub fn schedule(&self, shared: &SharedState, len: u64) -> u64 {
        let now = now_ns();
        let sent = self.bottleneck.map_or(now, |Bottleneck { bytes_per_second, direction, port }| {
            let free_at = &shared.ports[port].free_at_ns[direction];
            let duration = len.saturating_mul(1_000_000_000) / bytes_per_second;
            free_at.fetch_max(now, Relaxed);
            free_at.fetch_add(duration, Relaxed).saturating_add(duration)
        });
        sent.saturating_add(self.delay_ns)
    }
}

/// A clock that all processes share.
pub fn now_ns() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is valid for the call.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
