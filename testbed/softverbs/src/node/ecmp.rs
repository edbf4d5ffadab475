//! The hashes that choose a QP's UDP source port, its spine, and its member of a bond.

use std::net::Ipv6Addr;

use softverbs_control::LinkLayer;

use crate::node::Node;
use crate::random::hash;

pub const FLOW_LABEL_MASK: u32 = 0xf_ffff;
const ROCE_PORT: u16 = 4791;

/// As Linux derives it: from the flow label, or without one from both QP numbers.
pub fn udp_port(flow_label: u32, qpn: u32, peer_qpn: u32) -> u16 {
    let product = u64::from(qpn) * u64::from(peer_qpn);
    let folded = product ^ product >> 20;
    let label = if flow_label == 0 { (folded ^ folded >> 40) as u32 & FLOW_LABEL_MASK } else { flow_label };
    0xc000 | (label & 0x3fff ^ label >> 14) as u16
}

/// The spine that packets from one port to another cross, if they leave their leaf.
pub fn spine(node: &Node, from: usize, to: usize, udp_port: u16) -> Option<usize> {
    let spines = node.dir.topology.spines;
    (spines != 0 && node.ports[from].leaf != node.ports[to].leaf)
        .then(|| (switch_hash(node, from, to, udp_port) % u64::from(spines)) as usize)
}

/// The member of a bond that its leaf delivers to.
pub fn receiving_member(node: &Node, from: usize, to: usize, udp_port: u16) -> usize {
    (switch_hash(node, from, to, udp_port) >> 32) as usize % node.ports[to].bond_members.len().max(1)
}

/// InfiniBand's switches look only at the addresses.
fn switch_hash(node: &Node, from: usize, to: usize, udp_port: u16) -> u64 {
    let udp_port = if node.ports[from].link_layer == LinkLayer::Ethernet { udp_port } else { 0 };
    hash(&[node.dir.topology.seed, from as u64, to as u64, udp_port.into()])
}

/// The hash of Linux's bonding policy `layer3+4`, which takes the headers as they lie in memory.
pub fn layer_3_4(addresses: [Ipv6Addr; 2], udp_port: u16) -> usize {
    let ports = (u32::from(udp_port) << 16 | u32::from(ROCE_PORT)).to_be();
    // The prefixes of two IPv4 addresses cancel out.
    let both = addresses[0].to_bits() ^ addresses[1].to_bits();
    let mut hash = (0..4).fold(ports, |hash, word| hash ^ ((both >> (32 * word)) as u32).to_be());
    hash ^= hash >> 16;
    hash ^= hash >> 8;
    hash as usize >> 1
}
