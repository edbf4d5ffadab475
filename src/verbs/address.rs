//! Where a port can be reached.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum LinkLayer {
    InfiniBand,
    Ethernet,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Ethernet => "RoCE",
        })
    }
}

/// What a peer needs to reach a port: its LID or GID, and its MTU.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Address {
    pub link_layer: LinkLayer,
    pub lid: u16,
    pub gid: [u8; 16],
    pub gid_index: u8,
    pub roce_v2: bool,
    /// The InfiniBand port demands a global route header even within its subnet.
    pub needs_grh: bool,
    /// The port's active MTU in bytes.
    pub mtu: u32,
    /// The netmask of the interface that has this IP address.
    pub prefix_len: Option<u8>,
}

impl Address {
    /// The IP address in a RoCE GID. `None` on InfiniBand.
    pub fn ip(&self) -> Option<IpAddr> {
        (self.link_layer == LinkLayer::Ethernet).then(|| Ipv6Addr::from(self.gid).to_canonical())
    }

    /// Whether no router lies between the two. If neither netmask is known, /24 or /64 is assumed.
    pub fn same_subnet(&self, other: &Self) -> bool {
        match self.ip() {
            None => other.link_layer == LinkLayer::InfiniBand && self.gid[6..8] == other.gid[6..8],
            Some(ip) => {
                let usual = if ip.is_ipv4() { 24 } else { 64 };
                self.shares_prefix(other, self.prefix_len.or(other.prefix_len).unwrap_or(usual))
            }
        }
    }

    /// Whether both have IP addresses that agree in their first `bits`.
    pub fn shares_prefix(&self, other: &Self, bits: u8) -> bool {
        let subnet = self.ip().and_then(|ip| IpNet::new(ip, bits).ok());
        subnet.zip(other.ip()).is_some_and(|(subnet, ip)| subnet.contains(&ip))
    }

    /// The LID by which other InfiniBand subnets reach the port with this GID.
    pub fn flid(gid: &[u8; 16]) -> Option<u16> {
        Some(u16::from_be_bytes([gid[4], gid[5]])).filter(|flid| *flid != 0)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.ip() {
            Some(ip) => write!(f, "{ip} (RoCE v{}, GID {})", 1 + u8::from(self.roce_v2), self.gid_index),
            None => write!(f, "LID {} ({})", self.lid, Ipv6Addr::from(self.gid)),
        }
    }
}

#[cfg(test)]
impl Address {
    pub(super) fn example(link_layer: LinkLayer, gid: &str) -> Self {
        let gid = gid.parse::<Ipv6Addr>().unwrap().octets();
        Self {
            link_layer,
            lid: 7,
            gid,
            gid_index: 1,
            roce_v2: true,
            needs_grh: false,
            mtu: 4096,
            prefix_len: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subnets_follow_the_real_netmask() {
        let roce = |gid| Address::example(LinkLayer::Ethernet, gid);
        let (near, far) = (roce("::ffff:10.0.1.2"), roce("::ffff:10.0.2.2"));
        assert!(near.same_subnet(&roce("::ffff:10.0.1.200")));
        assert!(!near.same_subnet(&far));
        assert!(Address { prefix_len: Some(16), ..near.clone() }.same_subnet(&far));
        assert!(!near.same_subnet(&roce("fd00::1")));
        assert!(!Address::example(LinkLayer::InfiniBand, "fe80::1").same_subnet(&near));
    }
}
