//! The interface on which the ranks would meet. Nothing is opened on it.

use std::net::IpAddr;

use keel::config::Config;

use super::finding::{Check, Finding};
use crate::nccl::{Environment, Nccl};

const CHOOSE: &str = "set NCCL_SOCKET_IFNAME to an interface that the other hosts reach";

pub fn check(config: &Config, environment: &Environment, nccl: &Nccl, findings: &mut Vec<Finding>) {
    let ip = match keel::allowed_addresses(config) {
        Ok(addresses) => addresses[0].ip(),
        Err(error) => return findings.push(Check::Sockets.fail(error.to_string(), CHOOSE)),
    };
    let interfaces = interfaces();
    let name = interfaces.iter().find(|(_, address)| *address == ip).map_or("", |(name, _)| name);
    let text = format!("control links use {name} ({ip})");
    findings.push(if ip.is_loopback() || ["docker", "virbr"].iter().any(|local| name.starts_with(local)) {
        Check::Sockets
            .warn(format!("{text}, which only ranks on this host reach"), format!("for more hosts, {CHOOSE}"))
    } else {
        Check::Sockets.ok(text)
    });
    let list = environment.get("NCCL_SOCKET_IFNAME");
    if let Some(list) =
        list.filter(|list| !interfaces.iter().any(|(name, _)| nccl_may_take(&list.text, name)))
    {
        findings.push(Check::Sockets.fail(
            format!(
                "{nccl} takes NCCL_SOCKET_IFNAME={:?} ({}) letter for letter, and finds no interface for its own sockets",
                list.text, list.source
            ),
            "remove the quotes, spaces or carriage return",
        ));
    }
}

/// Keel forgives what launchers and editors leave around the names. NCCL does not.
fn nccl_may_take(list: &str, interface: &str) -> bool {
    let exact = list.strip_prefix('=');
    let mut names = exact.unwrap_or(list).split(',').filter_map(|entry| entry.split(':').next());
    list.is_empty()
        || list.starts_with('^')
        || names.any(|name| {
            !name.is_empty() && if exact.is_some() { interface == name } else { interface.starts_with(name) }
        })
}

fn interfaces() -> Vec<(String, IpAddr)> {
    let with_ip = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
        Some((entry.interface_name, v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))?))
    });
    with_ip.collect()
}
