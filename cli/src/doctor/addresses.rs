//! RoCE addresses that may not carry traffic, as far as one host can tell.

use std::net::IpAddr;

use keel::config::Config;
use keel::device::{ArpFlux, Devices, Nic};
use keel::verbs::Address;

use super::finding::{Check, Finding, Level};

pub fn check(devices: &Devices, config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (nic, flux) in devices.nics().iter().zip(devices.arp_flux()) {
        let Ok(addresses) = nic.addresses() else { continue };
        if nic.index < devices.count() && config.gid_index.is_none() {
            findings.extend(only_link_local(nic, &addresses));
        }
        findings.extend(several_subnets(nic, &addresses));
        findings.extend(flux.map(|flux| arp(nic, &flux)));
    }
    findings
}

fn is_link_local(address: &Address) -> bool {
    match address.ip() {
        Some(IpAddr::V4(ip)) => ip.is_link_local(),
        Some(IpAddr::V6(ip)) => ip.is_unicast_link_local(),
        None => false,
    }
}

fn only_link_local(nic: &Nic, addresses: &[Address]) -> Option<Finding> {
    addresses.iter().all(is_link_local).then(|| {
        let is_ipv6 = addresses[0].ip().is_some_and(|ip| ip.is_ipv6());
        let peers = if is_ipv6 { " and no IPv4 peer reaches" } else { "" };
        Check::Ports.warn(
            format!("{nic} has only a link-local address, which no router forwards{peers}"),
            "give its interface an IP address, or leave it out with NCCL_IB_HCA",
        )
    })
}

/// One address of each family is usual, and so are several of one IPv6 prefix.
fn several_subnets(nic: &Nic, addresses: &[Address]) -> Option<Finding> {
    let (first, others) = addresses.split_first()?;
    let is_ipv4 = |address: &Address| address.ip().map(|ip| ip.is_ipv4());
    let is_rival = |other: &Address| match is_link_local(first) {
        true => !is_link_local(other),
        false => is_ipv4(other) == is_ipv4(first) && !first.same_subnet(other),
    };
    let describe = |address: &Address| {
        let interface = nic.interface_of(address).map(|name| format!(" on {name}")).unwrap_or_default();
        Some(format!("{}{interface}", address.ip()?))
    };
    let all: Vec<_> = addresses.iter().filter_map(describe).collect();
    others.iter().any(is_rival).then(|| {
        Check::Ports.warn(
            format!(
                "{nic} has addresses on several subnets, and not all may carry RoCE: {}. Keel tries the first, and \
                 takes seconds to find another",
                all.join(", ")
            ),
            "name the RoCE subnets in NCCL_IB_ADDR_RANGE",
        )
    })
}

fn arp(nic: &Nic, flux: &ArpFlux) -> Finding {
    let text = format!("{nic} may lose its RoCE to another interface: {flux}");
    match flux.is_filtered {
        true => Check::Ports.advise(
            Level::Note,
            format!("{text}. Its arp_filter prevents that if each address has routes of its own (`ip rule`)"),
            ArpFlux::REMEDY,
        ),
        false => Check::Ports.warn(text, ArpFlux::REMEDY),
    }
}
