//! The PCI tree and the NUMA nodes in the imitation of `/sys`, with all that NCCL reads of them.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io};

use super::write;
use crate::topology::{LinkLayer, Topology, bus_id};

/// What a PCI function's configuration space says that it is.
#[derive(Clone, Copy)]
struct Identity {
    class: u32,
    vendor: u16,
    device: u16,
}

/// Not one of Broadcom's, for which NCCL has rules of its own.
const BRIDGE: Identity = Identity { class: 0x06_0400, vendor: 0x11f8, device: 0x5000 };
const GPU: Identity = Identity { class: 0x03_0200, vendor: 0x10de, device: 0x2330 };
const INFINIBAND_NIC: Identity = Identity { class: 0x02_0700, vendor: 0x15b3, device: 0x1021 };
const ETHERNET_NIC: Identity = Identity { class: 0x02_0000, ..INFINIBAND_NIC };
const DATA_DIRECT: Identity = Identity { class: 0x08_0100, vendor: 0x15b3, device: 0x2100 };

pub(crate) fn create(root: &Path, topology: &Topology) -> io::Result<()> {
    let nics = topology.devices.iter().filter_map(|device| {
        let is_ethernet = device.ports[0].link_layer == LinkLayer::Ethernet;
        let identity = if is_ethernet { ETHERNET_NIC } else { INFINIBAND_NIC };
        Some((device.pci_path.as_deref()?, identity, device.numa_node))
    });
    let gpus = topology.gpus.iter().map(|gpu| (gpu.pci_path.as_str(), GPU, gpu.numa_node));
    let data_direct = topology
        .devices
        .iter()
        .filter_map(|device| Some((device.data_direct.as_deref()?, DATA_DIRECT, device.numa_node)));
    let mut functions = BTreeMap::new();
    for (path, identity, numa_node) in nics.chain(data_direct).chain(gpus) {
        functions.insert(path, (identity, numa_node));
        // The first part of a path is the root complex, which is no function.
        for (end, _) in path.match_indices('/').skip(1) {
            functions.entry(&path[..end]).or_insert((BRIDGE, numa_node));
        }
    }
    for folder in ["bus/pci/devices", "class/pci_bus"] {
        fs::create_dir_all(root.join(folder))?;
    }
    for (path, &(identity, numa_node)) in &functions {
        create_function(root, path, identity, numa_node)?;
    }
    let numa_nodes: BTreeSet<_> =
        functions.values().map(|&(_, node)| node).filter(|&node| node >= 0).collect();
    let cpumap = all_cpus();
    numa_nodes
        .into_iter()
        .try_for_each(|node| write(&root.join(format!("devices/system/node/node{node}/cpumap")), &cpumap))
}

fn create_function(root: &Path, path: &str, identity: Identity, numa_node: i32) -> io::Result<()> {
    let folder = root.join("devices").join(path);
    let [vendor, device] = [identity.vendor, identity.device].map(|id| format!("{id:#06x}"));
    fs::create_dir_all(&folder)?;
    for (file, line) in [
        ("class", format!("{:#08x}", identity.class).as_str()),
        ("vendor", &vendor),
        ("device", &device),
        ("subsystem_vendor", &vendor),
        ("subsystem_device", &device),
        ("max_link_speed", "32.0 GT/s PCIe"),
        ("max_link_width", "16"),
        ("numa_node", &numa_node.to_string()),
    ] {
        fs::write(folder.join(file), format!("{line}\n"))?;
    }
    symlink(root.join("bus/pci"), folder.join("subsystem"))?;

    // NCCL finds a function from its bus id as `class/pci_bus/DDDD:BB/../../DDDD:BB:DD.F`.
    let bus_id = bus_id(path);
    let bus = bus_id.rsplit_once(':').map_or(bus_id, |(bus, _)| bus);
    let bus_folder = folder.with_file_name("pci_bus").join(bus);
    fs::create_dir_all(&bus_folder)?;
    link_once(&bus_folder, &root.join("class/pci_bus").join(bus))?;
    link_once(&folder, &root.join("bus/pci/devices").join(bus_id))
}

fn link_once(target: &Path, link: &Path) -> io::Result<()> {
    if link.is_symlink() { Ok(()) } else { symlink(target, link) }
}

/// A mask of every CPU. NCCL pins its threads to a node's CPUs, and the real machine may have few.
fn all_cpus() -> String {
    // SAFETY: sysconf has no preconditions.
    let cpus = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_CONF) }.max(1) as usize;
    vec!["ffffffff"; cpus.div_ceil(32)].join(",")
}
