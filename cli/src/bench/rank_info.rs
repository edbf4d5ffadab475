//! What a rank tells rank 0 about itself.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use keel::config::Config;
use keel::device::Devices;
use keel::observe::origin::Origin;
use keel_driver::{Library, Net};
use serde::{Deserialize, Serialize};

use crate::logger::Warnings;
use crate::plugin;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RankInfo {
    pub host: String,
    /// Identifies the machine. Containers on it have host names of their own, yet share its NICs.
    pub boot_id: String,
    /// In NCCL's order, and then the ports that are down.
    pub nics: Vec<Nic>,
    /// Why the plugin cannot be used.
    pub problem: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    /// NCCL's number for it.
    pub device: Option<i32>,
    pub speed_mbps: u32,
    /// `Soft-RoCE` or `softverbs`.
    pub emulated_by: Option<String>,
    pub problem: Option<String>,
}

impl RankInfo {
    /// Opens the plugin and lists the NICs. A rank that cannot still joins, so that the report names it.
    pub fn collect(config: &Arc<Config>) -> (Self, Option<Net>) {
        let host = Origin::here().host;
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host.clone());
        let info = Self { host, boot_id: boot_id.trim().into(), ..Self::default() };
        match plugin::open(None).and_then(|net| Ok((nics(config)?, net))) {
            Ok((nics, net)) => (Self { nics, ..info }, Some(net)),
            Err(error) => (Self { problem: Some(format!("{error:#}")), ..info }, None),
        }
    }
}

/// Lists every NIC. The ncclNet table would leave out the ports that are down, which a health check looks for.
fn nics(config: &Arc<Config>) -> Result<Vec<Nic>> {
    let devices = Warnings::ignore_in(|| Devices::discover(config))?;
    let files = config.verbs_lib.as_deref().into_iter().chain(["libibverbs.so.1".as_ref()]);
    let verbs = files.map(Library::open).find_map(Result::ok);
    let is_softverbs = verbs.is_some_and(|verbs| verbs.address("softverbs_control").is_ok());
    let nics = (0..).zip(devices.nics()).map(|(device, nic)| {
        // Of the kernel's drivers for InfiniBand and RoCE, only rxe has this file.
        let is_rxe = Path::new("/sys/class/infiniband").join(&nic.context.name).join("parent").exists();
        let emulator = is_softverbs.then_some("softverbs").or(is_rxe.then_some("Soft-RoCE"));
        Nic {
            name: nic.name.clone(),
            device: devices.get(device).is_ok().then_some(device),
            speed_mbps: nic.speed,
            emulated_by: emulator.map(String::from),
            problem: nic.address().err().map(|error| error.to_string()),
        }
    });
    Ok(nics.collect())
}
