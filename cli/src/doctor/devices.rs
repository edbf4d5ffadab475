//! The verbs library, the devices and their ports, as the plugin's own discovery finds them. It runs in a child.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use keel::config::Config;
use keel::device::{Devices, Nic, Survey};
use keel::verbs::LinkLayer;
use serde::{Deserialize, Serialize};

use super::features::Hardware;
use super::finding::{Check, Finding, Level};
use super::{addresses, gpu, memlock};
use crate::drain::DrainedPorts;
use crate::logger::Warnings;
use crate::nccl::Flavor;
use crate::units::plural;

/// The connections of the smallest ring: two channels, each to the next rank and from the previous one.
const MIN_CONNECTIONS: u32 = 4;
/// Too few connections for an all-to-all between a few hundred ranks.
const FEW_CONNECTIONS: u32 = 1024;
const CORRECT_HCA: &str = "correct NCCL_IB_HCA";
const SEE_DEVINFO: &str = "see what `ibv_devinfo` and dmesg say";

#[derive(Default, Serialize, Deserialize)]
pub struct DeviceReport {
    pub findings: Vec<Finding>,
    /// The ports that NCCL is offered, and that have an address.
    pub nics: Vec<Port>,
    pub hardware: Hardware,
}

#[derive(Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    /// The value of `NCCL_IB_HCA` that allows this port alone.
    pub hca_filter: String,
    pub speed_mbps: u32,
}

pub fn survey(flavor: Flavor) -> Result<DeviceReport> {
    let config = Arc::new(Config::from_env_quietly()?);
    let mut findings = Vec::new();
    let (devices, sysfs) = match discover(&config, &mut findings) {
        Ok(found) => found,
        Err(failures) => {
            findings.extend(failures.into_iter().chain([memlock::check(None)]));
            return Ok(DeviceReport { findings, ..DeviceReport::default() });
        }
    };
    let offered = &devices.nics()[..devices.count()];
    findings.push(Check::Devices.ok(format!("{flavor} is offered {}", plural(offered.len(), "port"))));
    let drained = DrainedPorts::of(&config);
    for nic in devices.nics() {
        findings.push(port(nic, nic.index < offered.len()));
        findings.extend(drained.contains(nic).then(|| {
            Check::Ports.warn(
                format!("{nic} is drained, so its connections would run on standbys"),
                format!("once it is repaired, run `keel undrain {nic}`"),
            )
        }));
        findings.extend(nic.gid_warning().into_iter().chain(nic.fallbacks()).map(|warning| {
            Check::Ports.split_message(Level::Warning, warning, "correct or unset that setting")
        }));
    }
    let usable: Vec<&Nic> = offered.iter().map(Arc::as_ref).filter(|nic| nic.address().is_ok()).collect();
    findings.extend(addresses::check(&devices, &config));
    findings.extend(usable.iter().filter_map(|nic| capacity(nic, &config)));
    findings.extend(tight_limits(&config));
    findings.extend(mismatches(&usable));
    findings.extend(super::standbys::check(&devices, &usable, &config, &drained));
    findings.push(memlock::check(usable.first().copied()));
    findings.extend(gpu::check(&sysfs, &devices, flavor));
    let filter = |nic: &Nic| format!("={}:{}", nic.context.name, nic.port);
    let nics = usable
        .iter()
        .map(|nic| Port { name: nic.name.clone(), hca_filter: filter(nic), speed_mbps: nic.speed })
        .collect();
    Ok(DeviceReport { findings, nics, hardware: Hardware::of(&sysfs, &usable, devices.nics()) })
}

/// Opens the devices, and returns them with the root of sysfs. The error is the failures that prevent that.
fn discover(config: &Arc<Config>, findings: &mut Vec<Finding>) -> Result<(Devices, PathBuf), Vec<Finding>> {
    let warnings = Warnings::collect();
    let (survey, of_library) = (Survey::take(config), warnings.take());
    findings
        .extend(of_library.iter().map(|text| Check::Verbs.split_message(Level::Warning, text, SEE_DEVINFO)));
    let survey = survey.map_err(|error| [Check::Verbs.split_message(Level::Failure, error, SEE_DEVINFO)])?;
    findings.push(Check::Verbs.ok(verbs_file(config.verbs_lib.as_deref().filter(|_| of_library.is_empty()))));

    let warn = |remedy| move |text| Check::Devices.split_message(Level::Warning, text, remedy);
    let fail = |text: String, remedy| Check::Devices.split_message(Level::Failure, text, remedy);
    findings.extend(survey.filter_warnings().into_iter().map(warn("correct or remove that entry")));
    if let Some(obstacles) = survey.obstacles() {
        return Err(obstacles
            .iter()
            .map(|why| fail(format!("no usable RDMA device. {why}"), SEE_DEVINFO))
            .collect());
    }
    findings.extend(survey.faults().into_iter().map(warn(SEE_DEVINFO)));
    findings.extend(survey.passed_over().into_iter().map(|why| Check::Devices.note(warn("")(why).text)));
    findings.extend(survey.topo_file_warning().map(str::to_owned).map(warn("correct it")));
    let sysfs = survey.root.clone();
    // What it logs, the survey and the ports report too.
    let devices = Warnings::ignore_in(|| Devices::of(survey))
        .map_err(|error| [fail(error.to_string(), CORRECT_HCA)])?;
    findings.extend(devices.plane_warning().map(|text| Check::Devices.warn(text, CORRECT_HCA)));
    Ok((devices, sysfs))
}

fn verbs_file(named: Option<&Path>) -> String {
    let mapped = || {
        let maps = fs::read_to_string("/proc/self/maps").ok()?;
        let line = maps.lines().find(|line| line.contains("/libibverbs.so"))?;
        Some(line[line.find('/')?..].to_owned())
    };
    let named = named.map(|file| file.display().to_string());
    format!("loaded {}", named.or_else(mapped).unwrap_or("libibverbs".into()))
}

/// Checks a port's address. Lacking one is a failure only on a port that NCCL is offered, and so would use.
fn port(nic: &Nic, is_offered: bool) -> Finding {
    let address = match nic.address() {
        Ok(address) => address,
        Err(error) => {
            let level = if is_offered { Level::Failure } else { Level::Warning };
            return Check::Ports.split_message(level, error, SEE_DEVINFO);
        }
    };
    let bond = match nic.bond_members {
        1 => String::new(),
        members => format!(" over a bond of {members} links, with a queue pair for each"),
    };
    let role = if is_offered { "" } else { "; a standby only" };
    let (link_layer, speed, mtu) = (nic.link_layer, speed(nic), address.mtu);
    Check::Ports.ok(format!("{nic}: {link_layer}, {speed}{bond}, MTU {mtu}, {address}{role}"))
}

fn speed(nic: &Nic) -> String {
    format!("{} Gbit/s", f64::from(nic.speed) / 1000.0)
}

fn capacity(nic: &Nic, config: &Config) -> Option<Finding> {
    let each = config.qps_per_connection.max(nic.bond_members) as u32;
    let (qps, cqs) = (nic.caps.max_qp, nic.caps.max_cq);
    let connections = (qps / each).min(cqs);
    let count = plural(connections as usize, "connection");
    (connections < FEW_CONNECTIONS).then(|| {
        Check::Devices.advise(
            if connections < MIN_CONNECTIONS { Level::Failure } else { Level::Warning },
            format!("{nic} allows {qps} QPs and {cqs} CQs, which is {count} for all processes together"),
            "raise the limits in its firmware or driver, or lower NCCL_IB_QPS_PER_CONNECTION or NCCL_MAX_NCHANNELS",
        )
    })
}

/// Warns of ports that differ in link layer, MTU or speed.
fn mismatches(nics: &[&Nic]) -> Vec<Finding> {
    let mut findings = Vec::from_iter(differences(nics, |nic| nic.link_layer.to_string()).map(|kinds| {
        Check::Ports.warn(
            format!("link layers are mixed: {kinds}. Keel pairs like with like, which may not be the NIC that was chosen"),
            "unless the job is meant to use both fabrics, choose one with NCCL_IB_HCA",
        )
    }));
    for link_layer in [LinkLayer::InfiniBand, LinkLayer::Ethernet] {
        let alike: Vec<_> = nics.iter().copied().filter(|nic| nic.link_layer == link_layer).collect();
        let mtus = differences(&alike, |nic| nic.address().map_or(0, |address| address.mtu).to_string());
        findings.extend(mtus.map(|mtus| {
            Check::Ports.warn(
                format!("MTUs differ: {mtus}. A path runs with the smaller of its two"),
                "give every port and switch the same MTU; for 4096 on RoCE, `ip link set INTERFACE mtu 4200` or more",
            )
        }));
        findings.extend(differences(&alike, speed).map(|speeds| {
            Check::Ports.warn(
                format!("speeds differ: {speeds}"),
                "check the slower cable and switch port, or leave that NIC out with NCCL_IB_HCA",
            )
        }));
    }
    findings
}

/// Lists the NICs by a property, as in "1024 on a; 4096 on b, c", unless all are the same.
fn differences(nics: &[&Nic], property: impl Fn(&Nic) -> String) -> Option<String> {
    let mut groups: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for nic in nics {
        groups.entry(property(nic)).or_default().push(&nic.name);
    }
    let groups: Vec<_> =
        groups.iter().map(|(value, names)| format!("{value} on {}", names.join(", "))).collect();
    (groups.len() > 1).then(|| groups.join("; "))
}

fn tight_limits(config: &Config) -> impl Iterator<Item = Finding> {
    let limits = [
        ("NCCL_KEEL_MAX_SESSIONS", config.max_sessions, MIN_CONNECTIONS.into()),
        ("NCCL_KEEL_MAX_QPS", config.max_qps, MIN_CONNECTIONS.into()),
        ("NCCL_KEEL_MAX_REGISTERED_BYTES", config.max_registered_bytes, memlock::MIN_JOB_BYTES),
    ];
    limits.into_iter().filter(|(_, limit, min)| limit < min).map(|(name, limit, min)| {
        Check::Settings
            .fail(format!("{name} is {limit}, and the smallest ring takes {min}"), "raise or unset it")
    })
}
