//! The interface that the control connections would use. Nothing is opened on it.

use std::net::IpAddr;

use keel::config::Config;

use super::finding::{Check, Finding, Level};
use crate::logger::Warnings;
use crate::nccl::{Environment, Nccl};

const CHOOSE: &str = "set NCCL_SOCKET_IFNAME to an interface that the other hosts reach";

pub fn check(config: &Config, environment: &Environment, nccl: &Nccl, findings: &mut Vec<Finding>) {
    let warnings = Warnings::collect();
    let addresses = keel::allowed_addresses(config);
    findings.extend(
        warnings.take().iter().map(|warning| Check::Sockets.split_message(Level::Warning, warning, CHOOSE)),
    );
    let ip = match addresses {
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
    // Keel ignores quotes and spaces around the names. NCCL does not.
    if let Some((list, names)) = environment.get("NCCL_SOCKET_IFNAME").zip(config.nccl_socket_ifname())
        && !interfaces.iter().any(|(name, _)| names.matches(name))
    {
        findings.push(Check::Sockets.fail(
            format!(
                "{nccl} takes NCCL_SOCKET_IFNAME={:?} ({}) letter for letter, and finds no interface for its own sockets",
                list.text, list.source
            ),
            "remove the quotes, spaces, comment or carriage return, and put only commas between the names",
        ));
    }
}

fn interfaces() -> Vec<(String, IpAddr)> {
    let with_ip = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
        Some((entry.interface_name, v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))?))
    });
    with_ip.collect()
}
