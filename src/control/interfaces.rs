//! The addresses on which peers may reach this process, chosen as NCCL chooses its own.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use ipnet::IpNet;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

use crate::config::{Config, Family, NameFilter, warn_once};
use crate::error::{Result, error};

pub const MAX_ADDRESSES: usize = 16;

#[derive(Clone)]
struct Interface {
    name: String,
    address: SocketAddr,
    subnet: Option<IpNet>,
}

/// The addresses to listen on: at least one, and all of one family. The first goes into handles.
pub fn allowed_addresses(config: &Config) -> Result<Vec<SocketAddr>> {
    let listed =
        nix::ifaddrs::getifaddrs().map_err(|cause| error!(System, "cannot list interfaces: {cause}"))?;
    let interfaces =
        listed.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_RUNNING)).filter_map(|entry| {
            let address = socket_address(entry.address?)?;
            let netmask = entry.netmask.and_then(socket_address);
            let subnet = netmask.and_then(|netmask| IpNet::with_netmask(address.ip(), netmask.ip()).ok());
            Some(Interface { name: entry.interface_name, address, subnet })
        });
    choose(interfaces.collect(), config)
}

fn socket_address(storage: SockaddrStorage) -> Option<SocketAddr> {
    let v6 = || storage.as_sockaddr_in6().map(|v6| SocketAddrV6::new(v6.ip(), 0, 0, v6.scope_id()).into());
    storage.as_sockaddr_in().map(|v4| SocketAddr::new(v4.ip().into(), 0)).or_else(v6)
}

/// Applies the settings as Keel reads them or, if that leaves nothing, as NCCL does, which ignores some values.
fn choose(interfaces: Vec<Interface>, config: &Config) -> Result<Vec<SocketAddr>> {
    let root = config.comm_id.as_deref().and_then(|id| id.parse::<SocketAddr>().ok());
    let attempt = |names, family| select(interfaces.clone(), names, family, root);
    let (nccl_names, nccl_family) = (config.nccl_socket_ifname(), config.nccl_socket_family());
    attempt(config.socket_ifname.as_ref(), config.socket_family).or_else(|error| {
        let (variable, addresses) = match attempt(config.socket_ifname.as_ref(), nccl_family) {
            Ok(addresses) => ("NCCL_SOCKET_FAMILY", addresses),
            Err(_) => ("NCCL_SOCKET_IFNAME", attempt(nccl_names.as_ref(), nccl_family).map_err(|_| error)?),
        };
        let (text, ip) = (config.given.get(variable).map_or("", String::as_str), addresses[0].ip());
        warn_once(
            variable,
            format_args!("{variable}={text:?} leaves no interface, so it is read as NCCL reads it, which gives {ip}; correct or unset it"),
        );
        Ok(addresses)
    })
}

fn select(
    mut interfaces: Vec<Interface>,
    names: Option<&NameFilter>,
    family: Option<Family>,
    root: Option<SocketAddr>,
) -> Result<Vec<SocketAddr>> {
    interfaces.retain(|found| family.is_none_or(|family| Family::of(found.address.ip()) == family));
    // Each tier is used only if all before it are empty, but for those below 3, which back each other up.
    let tier = |interface: &Interface| match (names, interface.name.as_str()) {
        (Some(filter), name) => filter.matches(name).then_some(0),
        (None, name) if name.starts_with("ib") => Some(0),
        _ if root.zip(interface.subnet).is_some_and(|(root, subnet)| subnet.contains(&root.ip())) => Some(1),
        (None, name) => Some(
            ["docker", "lo", "virbr"].iter().position(|last| name.starts_with(last)).map_or(2, |at| at + 3),
        ),
    };
    let mut ranked: Vec<_> =
        interfaces.iter().filter_map(|found| Some((tier(found)?, found.address))).collect();
    ranked.sort_by_key(|&(tier, address)| (tier, is_link_local(address.ip()), address.is_ipv6()));
    let Some(&(best, first)) = ranked.first() else {
        let mut names: Vec<_> = interfaces.iter().map(|found| found.name.as_str()).collect();
        names.sort_unstable();
        names.dedup();
        return Err(error!(
            InvalidUsage,
            "no running interface fits NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY; this host has: {}",
            names.join(", ")
        ));
    };
    ranked.retain(|&(tier, address)| {
        let alike =
            address.is_ipv6() == first.is_ipv6() && is_link_local(address.ip()) == is_link_local(first.ip());
        let loops_back = address.ip().is_loopback() && !first.ip().is_loopback();
        tier <= best.max(2) && alike && !loops_back
    });
    Ok(ranked.into_iter().map(|(_, address)| address).take(MAX_ADDRESSES).collect())
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(host: &[(&str, &str)], settings: &[(&str, &str)]) -> Result<Vec<String>> {
        let interfaces = host.iter().map(|&(name, subnet)| {
            let subnet: IpNet = subnet.parse().unwrap();
            Interface {
                name: name.to_owned(),
                address: SocketAddr::new(subnet.addr(), 0),
                subnet: Some(subnet),
            }
        });
        let addresses = choose(interfaces.collect(), &Config::from_vars(settings.iter().copied())?)?;
        Ok(addresses.iter().map(|address| address.ip().to_string()).collect())
    }

    const HOST: [(&str, &str); 6] = [
        ("lo", "127.0.0.1/8"),
        ("docker0", "172.17.0.1/16"),
        ("eth0", "10.0.0.1/24"),
        ("eth1", "10.0.1.1/24"),
        ("eth1", "fd00::1/64"),
        ("ib0", "10.0.2.1/24"),
    ];

    #[test]
    fn the_order_is_nccls() {
        assert_eq!(chosen(&HOST, &[]).unwrap(), ["10.0.2.1", "10.0.0.1", "10.0.1.1"]);
        assert_eq!(chosen(&HOST[..5], &[("NCCL_COMM_ID", "10.0.1.9:1")]).unwrap(), ["10.0.1.1", "10.0.0.1"]);
        assert_eq!(chosen(&HOST[..2], &[]).unwrap(), ["172.17.0.1"]);
        assert_eq!(chosen(&HOST[..1], &[]).unwrap(), ["127.0.0.1"]);
    }

    #[test]
    fn settings_narrow_the_choice_or_explain_why_nothing_is_left() {
        assert_eq!(chosen(&HOST, &[("NCCL_SOCKET_IFNAME", "lo")]).unwrap(), ["127.0.0.1"]);
        assert_eq!(chosen(&HOST, &[("NCCL_SOCKET_FAMILY", "AF_INET6")]).unwrap(), ["fd00::1"]);
        let refusal = chosen(&HOST, &[("NCCL_SOCKET_IFNAME", "=eth")]).unwrap_err().to_string();
        assert!(refusal.contains("NCCL_SOCKET_IFNAME") && refusal.contains("eth0, eth1"), "{refusal}");
    }

    #[test]
    fn what_nccl_ignores_leaves_an_interface() {
        let (name, family) = ("NCCL_SOCKET_IFNAME", "NCCL_SOCKET_FAMILY");
        for (settings, first) in [
            (&[(name, "x")][..], "10.0.0.1"),
            (&[(name, "eth0:mgmt")], "10.0.0.1"),
            (&[(name, "^lo,docker, eth")], "10.0.0.1"),
            (&[(family, "IPv6")], "10.0.0.1"),
            (&[(family, "af_inet6"), (name, "'lo'")], "127.0.0.1"),
            (&[(family, "AF_INET6\r"), (name, "x")], "10.0.0.1"),
        ] {
            assert_eq!(chosen(&HOST[..3], settings).unwrap()[0], first, "{settings:?}");
        }
        assert!(chosen(&HOST[..3], &[(family, "AF_INET6")]).is_err());
    }
}
