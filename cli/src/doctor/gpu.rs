//! Whether the NICs can reach GPU memory, and what in the PCI tree would hinder them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use keel::config::nccl_integer;
use keel::device::Devices;

use super::finding::{Check, Finding, Level};
use super::sysfs::{nic_dir, pci_devices, read};
use crate::nccl::Flavor;
use crate::units::plural;

/// VGA, 3D and other display controllers, and processing accelerators.
const GPU_CLASSES: [&str; 4] = ["0x0300", "0x0302", "0x0380", "0x1200"];
const FIRST_EXTENDED_CAPABILITY: usize = 0x100;
const ACS_CAPABILITY: u32 = 0xd;
/// The bits of the ACS control register that send requests and completions between peers up to the CPU.
const ACS_REDIRECTS: u32 = 0b1100;

pub fn check(sysfs: &Path, devices: &Devices, flavor: Flavor) -> Vec<Finding> {
    let gpus = gpus(sysfs, flavor);
    if gpus.is_empty() {
        return vec![Check::GpuDirect.note(format!("this host has no GPU for {flavor}"))];
    }
    let offered: Vec<_> = (0..).map_while(|dev| devices.get(dev).ok()).collect();
    let obstacle = dma_buf_obstacle(sysfs, flavor);
    let (direct, staged): (Vec<_>, Vec<_>) =
        offered.iter().partition(|device| device.gpu_direct || device.dma_buf && obstacle.is_none());
    let mut findings = Vec::new();
    if let Some(first) = staged.first() {
        let names: Vec<_> = staged.iter().map(|device| device.name.to_string_lossy()).collect();
        let (reason, remedy) = obstacle
            .filter(|_| first.dma_buf)
            .unwrap_or(("the NIC's driver has no dma-buf", "use Linux 5.12 and rdma-core 34 or later"));
        let module = match flavor {
            Flavor::Nccl => "run `modprobe nvidia-peermem`",
            Flavor::Rccl => "install an RDMA driver with the peer-memory interface",
        };
        findings.push(Check::GpuDirect.warn(
            format!(
                "{} cannot reach GPU memory, so data would be copied through the host's: no peer-memory module is \
                 loaded, and {reason}",
                names.join(", ")
            ),
            format!("{module}, or {remedy}"),
        ));
    }
    if let Some(first) = direct.first() {
        let way = if first.gpu_direct { "a peer-memory module" } else { "dma-buf" };
        let (ports, count) = (plural(direct.len(), "port"), plural(gpus.len(), "GPU"));
        findings
            .push(Check::GpuDirect.ok(format!("{count}, whose memory {ports} can register through {way}")));
        let dir = |name| fs::canonicalize(nic_dir(sysfs, name)).ok();
        let nics = direct.iter().filter_map(|device| dir(&device.members[0].context.name));
        let endpoints: BTreeSet<_> = gpus.into_iter().chain(nics).collect();
        findings.extend(acs(&endpoints).into_iter().chain(iommu(&endpoints)));
    }
    findings
}

/// The GPUs' directories in the PCI tree.
fn gpus(sysfs: &Path, flavor: Flavor) -> Vec<PathBuf> {
    let vendor = if flavor == Flavor::Nccl { "0x10de" } else { "0x1002" };
    let is_gpu = |device: &PathBuf| {
        read(device, "vendor") == vendor
            && GPU_CLASSES.iter().any(|class| read(device, "class").starts_with(class))
    };
    pci_devices(sysfs).filter(is_gpu).filter_map(|device| fs::canonicalize(device).ok()).collect()
}

/// Why the GPU's driver would not offer dma-buf, and the remedy.
fn dma_buf_obstacle(sysfs: &Path, flavor: Flavor) -> Option<(&'static str, &'static str)> {
    let setting = std::env::var("NCCL_DMABUF_ENABLE").ok();
    if !setting.as_deref().and_then(nccl_integer).map_or(flavor == Flavor::Nccl, |number| number != 0) {
        return Some(("NCCL_DMABUF_ENABLE is off", "set NCCL_DMABUF_ENABLE=1"));
    }
    (flavor == Flavor::Nccl && read(sysfs, "module/nvidia/taint").contains('P'))
        .then_some(("NVIDIA's proprietary kernel module has no dma-buf", "install the open kernel module"))
}

/// Checks ACS on the switch ports above the GPUs and NICs. Below a root port, traffic passes the CPU anyway.
fn acs(endpoints: &BTreeSet<PathBuf>) -> Option<Finding> {
    let is_on_pci = |dir: &Path| dir.join("config").is_file();
    let above = endpoints.iter().flat_map(|endpoint| endpoint.ancestors().skip(1));
    let bridges: BTreeSet<_> =
        above.filter(|bridge| is_on_pci(bridge) && bridge.parent().is_some_and(is_on_pci)).collect();
    let (mut redirecting, mut is_hidden) = (Vec::new(), false);
    for bridge in bridges {
        let space = fs::read(bridge.join("config")).unwrap_or_default();
        is_hidden |= space.len() < FIRST_EXTENDED_CAPABILITY;
        if acs_control(&space).is_some_and(|control| control & ACS_REDIRECTS != 0) {
            redirecting.push(bridge);
        }
    }
    if redirecting.is_empty() {
        let text = "only root can read whether PCIe ACS is on";
        return is_hidden
            .then(|| Check::GpuDirect.advise(Level::Note, text, "run `keel doctor` once as root"));
    }
    Some(Check::GpuDirect.warn(
        format!(
            "PCIe ACS is on at {}, so traffic between GPU and NIC detours through the CPU, and may fail with status 4",
            bus_ids(redirecting)
        ),
        "turn ACS off in the firmware, or with `setpci -s BRIDGE ECAP_ACS+6.w=0`; virtual machines need it, with ATS on the NIC",
    ))
}

/// The ACS control register of a PCI configuration space. The walk is bounded, as a damaged list may be a loop.
fn acs_control(space: &[u8]) -> Option<u32> {
    let word = |at: usize| Some(u32::from_le_bytes(*space.get(at..)?.first_chunk()?));
    let next = |&at: &usize| {
        Some(((word(at)? >> 20) & !3) as usize).filter(|&next| next >= FIRST_EXTENDED_CAPABILITY)
    };
    let mut list = std::iter::successors(Some(FIRST_EXTENDED_CAPABILITY), next).take(space.len() / 4);
    let acs = list.find(|&at| word(at).is_some_and(|header| header & 0xffff == ACS_CAPABILITY))?;
    Some(word(acs + 4)? >> 16)
}

fn iommu(endpoints: &BTreeSet<PathBuf>) -> Option<Finding> {
    let translated =
        endpoints.iter().filter(|endpoint| read(endpoint, "iommu_group/type").starts_with("DMA"));
    let translated: Vec<_> = translated.map(PathBuf::as_path).collect();
    let ids = (!translated.is_empty()).then(|| bus_ids(translated))?;
    let text = format!("the IOMMU translates addresses for {ids}, which slows or breaks GPUDirect");
    Some(Check::GpuDirect.warn(text, "boot with iommu=pt, which sets it to passthrough"))
}

fn bus_ids(dirs: Vec<&Path>) -> String {
    let ids: Vec<_> = dirs.iter().filter_map(|dir| Some(dir.file_name()?.to_string_lossy())).collect();
    ids.join(", ")
}
