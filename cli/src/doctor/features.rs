//! What a job on this host gives up, or runs outside Keel, when Keel takes the place of NCCL's or RCCL's transport.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use keel::device::Nic;
use serde::{Deserialize, Serialize};

use super::finding::{Check, Finding, Level};
use super::sysfs::{nic_dir, pci_devices, read};
use crate::nccl::{Environment, Flavor, Nccl, Release};

const MELLANOX: &str = "0x15b3";
/// The PCI function through which a ConnectX-8 reaches a GPU directly.
const DATA_DIRECT_FUNCTION: &str = "0x2100";
const PENSANDO: &str = "0x1dd8";
const COMPARE: &str = "measure the job's bandwidth with Keel and without";

/// The NICs for which the built-in transports have more than plain verbs.
#[derive(Default, Serialize, Deserialize)]
pub struct Hardware {
    /// It shows in sysfs.
    has_data_direct: bool,
    /// The NICs that use it.
    data_direct_nics: Vec<String>,
    /// Those of them whose dma-bufs no other port can register.
    without_standby: Vec<String>,
    is_mostly_ainic: bool,
    has_ainic: bool,
}

impl Hardware {
    /// `nics` are the usable ones that NCCL is offered, and `all` has the standbys too.
    pub fn of(sysfs: &Path, nics: &[&Nic], all: &[Arc<Nic>]) -> Self {
        let mut by_vendor = BTreeMap::<String, usize>::new();
        for nic in nics {
            *by_vendor.entry(read(&nic_dir(sysfs, &nic.context.name), "vendor")).or_default() += 1;
        }
        let is_data_direct = |device: &Path| {
            read(device, "vendor") == MELLANOX && read(device, "device") == DATA_DIRECT_FUNCTION
        };
        let ainics = by_vendor.remove(PENSANDO).unwrap_or(0);
        let direct = || nics.iter().filter(|nic| nic.data_direct);
        let has_standby = |nic: &Nic| {
            let is_other_port =
                |other: &Nic| !Arc::ptr_eq(&other.context, &nic.context) || other.port != nic.port;
            all.iter()
                .any(|other| is_other_port(other) && other.dma_buf && other.link_layer == nic.link_layer)
        };
        Self {
            data_direct_nics: direct().map(|nic| nic.name.clone()).collect(),
            without_standby: direct().filter(|nic| !has_standby(nic)).map(|nic| nic.name.clone()).collect(),
            has_data_direct: by_vendor.contains_key(MELLANOX)
                && pci_devices(sysfs).any(|device| is_data_direct(&device)),
            is_mostly_ainic: ainics > by_vendor.into_values().max().unwrap_or(0),
            has_ainic: ainics > 0,
        }
    }
}

pub fn check(nccl: &Nccl, environment: &Environment, hardware: &Hardware) -> Vec<Finding> {
    // Then the job had nothing of the built-in verbs transport before, either.
    let is_verbs_off = environment.is_on("NCCL_IB_DISABLE") == Some(true);
    let of_verbs = match nccl.flavor {
        _ if is_verbs_off => [None, None],
        Flavor::Nccl => [gin(nccl, environment), data_direct(nccl, environment, hardware)],
        Flavor::Rccl => [ainic(nccl, environment, hardware), None],
    };
    of_verbs.into_iter().chain([sharp(environment)]).flatten().collect()
}

/// Checks GPU-initiated networking. Whether a job uses it shows only if the job tunes it.
fn gin(nccl: &Nccl, environment: &Environment) -> Option<Finding> {
    let release = nccl.rules();
    if release < Release::GIN || environment.is_on("NCCL_GIN_ENABLE") == Some(false) {
        return None;
    }
    if release < Release::GIN_BESIDE_PLUGIN {
        let (lost, comes) = if release < Release::RMA { ("GIN", "it") } else { ("GIN and RMA", "them") };
        return Some(Check::Features.warn(
            format!(
                "{nccl} takes {lost} only from its network plugin, and Keel does not provide {comes}, so the device \
                 API does not work between hosts"
            ),
            "if the job uses it, take NCCL 2.29.7 or later; if not, NCCL_GIN_ENABLE=0 says so",
        ));
    }
    let is_tuned = environment.variables().any(|variable| {
        ["NCCL_GIN_", "NCCL_RMA_"].iter().any(|prefix| variable.name.starts_with(prefix))
            && variable.name != "NCCL_RMA_DISABLE"
            && !variable.text.is_empty()
    });
    Some(Check::Features.advise(
        if is_tuned { Level::Warning } else { Level::Note },
        "from NCCL 2.29.7, GIN and RMA traffic bypasses Keel: it has no failover, and `keel status` does not show it",
        "if the job uses the device API or one-sided calls between hosts, expect a link fault to end it",
    ))
}

fn data_direct(nccl: &Nccl, environment: &Environment, hardware: &Hardware) -> Option<Finding> {
    let is_on =
        nccl.rules() >= Release::DATA_DIRECT && environment.is_on("NCCL_IB_DATA_DIRECT") != Some(false);
    match (&hardware.data_direct_nics[..], &hardware.without_standby[..]) {
        _ if !is_on => None,
        ([], _) => hardware.has_data_direct.then(|| {
            Check::Features.warn(
                "this host has an mlx5 data-direct function, but libmlx5 offers it for no NIC, so traffic to GPU memory \
                 takes a longer way",
                "update rdma-core and the kernel, until `mlx5dv_get_data_direct_sysfs_path` works",
            )
        }),
        (nics, []) => Some(Check::Features.advise(
            Level::Note,
            format!(
                "data-direct is used on {}, which Keel has not done on hardware. A standby takes such GPU memory only if \
                 the GPU's driver allows that way to it",
                nics.join(", ")
            ),
            "take a port down under a test job; if that holds instead of moving, set NCCL_IB_DATA_DIRECT=0",
        )),
        (_, nics) => Some(Check::Features.warn(
            format!(
                "GPU memory cannot move from {}: with data-direct it is a dma-buf, which no other NIC can register",
                nics.join(", ")
            ),
            "allow a second NIC with dma-buf in NCCL_IB_HCA, or set NCCL_IB_DATA_DIRECT=0 and NCCL_DMABUF_ENABLE=0",
        )),
    }
}

/// Warns if RCCL would use its AINIC transport: where AINICs are the most common NIC, or where it is asked to.
fn ainic(nccl: &Nccl, environment: &Environment, hardware: &Hardware) -> Option<Finding> {
    let is_chosen = environment.is_on("RCCL_AINIC_ROCE").unwrap_or(hardware.is_mostly_ainic);
    (hardware.has_ainic && is_chosen && nccl.rules() >= Release::AINIC).then(|| {
        let text = "Keel replaces RCCL's AINIC transport, and drives these NICs through plain verbs, without its offloads";
        Check::Features.warn(text, COMPARE)
    })
}

/// Warns if SHARP is asked for. NCCL looks for CollNet only in the network plugin's own file.
fn sharp(environment: &Environment) -> Option<Finding> {
    (environment.is_on("NCCL_COLLNET_ENABLE") == Some(true)).then(|| {
        Check::Features.warn(
            "NCCL_COLLNET_ENABLE has no effect: Keel has no CollNet, so no switch reduces with SHARP",
            "unset it, or keep the SHARP plugin for the jobs that gain by it",
        )
    })
}
