//! Interfaces that answer ARP for a NIC's address.
//!
//! By default Linux answers for any of its addresses on any interface. With two on one subnet a peer may learn the
//! wrong one's MAC address. TCP does not mind that, but a NIC drops RoCE for an address that is not in its GID table.

use std::fmt;
use std::fs;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use ipnet::IpNet;

use super::Nic;
use super::sysfs::read;
use crate::sys::interface::{Interface, Interfaces};

/// Of an address that no interface shows.
const USUAL_PREFIX_LEN: u8 = 24;

/// Another interface that may answer ARP for a NIC.
#[derive(Debug, PartialEq, Eq)]
pub struct ArpFlux {
    /// The NIC's interface, and the address at stake.
    interface: String,
    subnet: IpNet,
    other: String,
    /// The other has `arp_filter=1`, which is a cure if each address has routes of its own.
    pub is_filtered: bool,
}

impl ArpFlux {
    pub const REMEDY: &str = "run `sysctl -w net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2` on that \
                              host and `ip neigh flush all` on its peers, or give each NIC a subnet of its own";
}

impl fmt::Display for ArpFlux {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { interface, subnet, other, .. } = self;
        write!(
            f,
            "{other} shares {} with {interface}, and its arp_ignore lets it answer ARP for {}",
            subnet.trunc(),
            subnet.addr()
        )
    }
}

/// For each NIC, an interface that may answer for it.
pub(super) fn survey(nics: &[Arc<Nic>]) -> Vec<Option<ArpFlux>> {
    let of_nic = |nic: &Arc<Nic>| -> Vec<Interface> {
        let named = nic.addresses().unwrap_or_default().into_iter().filter_map(|address| {
            let subnet = IpNet::new(address.ip()?, address.prefix_len.unwrap_or(USUAL_PREFIX_LEN)).ok()?;
            Some(Interface::new(nic.interface_of(&address)?, subnet))
        });
        named.collect()
    };
    let own: Vec<_> = nics.iter().map(of_nic).collect();
    let listed = Interfaces::list().unwrap_or_default();
    let all: Vec<_> = own.iter().flatten().chain(listed.running()).collect();
    let first = |(nic, own): (&Arc<Nic>, &Vec<Interface>)| {
        own.iter().find_map(|own| find(&nic.dir.root(), own, &all))
    };
    nics.iter().zip(&own).map(first).collect()
}

/// `sys` is where sysfs is mounted, beside procfs.
fn find(sys: &Path, own: &Interface, all: &[&Interface]) -> Option<ArpFlux> {
    let subnet = own.subnet().filter(|subnet| matches!(subnet.addr(), IpAddr::V4(_)))?;
    let conf = sys.parent()?.join("proc/sys/net/ipv4/conf");
    // The kernel takes the larger of the two.
    let setting = |name: &str, key: &str| {
        [name, "all"].into_iter().filter_map(|name| read(conf.join(name).join(key))?.parse::<u8>().ok()).max()
    };
    // An interface does not answer for one in another VRF.
    let vrf = |name: &str| fs::read_link(sys.join("class/net").join(name).join("master")).ok();
    let answers = |other: &&&Interface| {
        other.name() != own.name()
            && other.subnet().is_some_and(|theirs| {
                theirs.addr() != subnet.addr() && subnet.contains(&theirs.addr()) && theirs.contains(&subnet.addr())
            })
            // 1 and 2 keep it to its own addresses, and 8 silences it.
            && setting(other.name(), "arp_ignore").is_some_and(|mode| !matches!(mode, 1 | 2 | 8))
            && vrf(other.name()) == vrf(own.name())
    };
    let flux = |other: &&Interface| ArpFlux {
        interface: own.name().to_owned(),
        subnet,
        other: other.name().to_owned(),
        is_filtered: setting(other.name(), "arp_filter").is_some_and(|mode| mode != 0),
    };
    all.iter().filter(answers).map(flux).min_by_key(|flux| flux.is_filtered)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::sysfs::tests::write;

    #[test]
    fn only_an_interface_on_the_subnet_that_answers_for_others_counts() {
        let host = tempfile::tempdir().unwrap();
        let set =
            |name: &str, value: &str| write(host.path(), &format!("proc/sys/net/ipv4/conf/{name}"), value);
        let interfaces = Interfaces::of(&[
            ("eth0", "10.0.0.1/16"),
            ("eth0", "10.0.0.7/16"),
            ("eth1", "10.0.1.1/16"),
            ("eth2", "10.1.0.1/16"),
        ]);
        let all: Vec<_> = interfaces.running().collect();
        let of = |index: usize| find(&host.path().join("sys"), all[index], &all);
        assert_eq!(of(0), None, "with no procfs nothing is known");
        set("all/arp_ignore", "0\n");
        let text = "eth1 shares 10.0.0.0/16 with eth0, and its arp_ignore lets it answer ARP for 10.0.0.1";
        assert_eq!((of(0).unwrap().to_string().as_str(), of(3)), (text, None));
        set("eth1/arp_filter", "1\n");
        assert_eq!([0, 2].map(|index| of(index).unwrap().is_filtered), [true, false]);
        set("eth1/arp_ignore", "1\n");
        assert_eq!((of(0), of(2).unwrap().other.as_str()), (None, "eth0"));
        set("all/arp_ignore", "2\n");
        assert_eq!(of(2), None);

        set("all/arp_ignore", "0\n");
        write(host.path(), "sys/class/net/eth0/mtu", "");
        std::os::unix::fs::symlink("../red", host.path().join("sys/class/net/eth0/master")).unwrap();
        assert_eq!(of(2), None, "another VRF");
    }
}
