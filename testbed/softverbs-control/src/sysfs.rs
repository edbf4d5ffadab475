//! The imitation of `/sys` that `ibv_device.ibdev_path` points into.

mod pci;

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::topology::{Device, Gid, GidType, LinkLayer, PeerMemory, Topology};

/// Old releases of NCCL do not look for the first.
const NVIDIA_PEER_MEMORY: [&str; 2] = ["module/nvidia_peermem", "kernel/mm/memory_peers/nv_mem"];

/// A file in a port's `counters` folder.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorCounter {
    SymbolError,
    PortRcvErrors,
    LinkDowned,
    LinkErrorRecovery,
}

/// In the order of [`ErrorCounter`].
const ERROR_COUNTERS: [&str; 4] = ["symbol_error", "port_rcv_errors", "link_downed", "link_error_recovery"];

pub(crate) fn create(root: &Path, topology: &Topology) -> io::Result<()> {
    // A killed process may have left half a tree.
    fs::remove_dir_all(root).ok();
    fs::create_dir_all(root.join("class/infiniband"))?;
    pci::create(root, topology)?;
    topology.devices.iter().try_for_each(|device| create_device(root, device))?;
    for (id, (device, number, port)) in topology.ports().enumerate() {
        let folder = port_folder(root, device, number);
        let ethernet = port.link_layer == LinkLayer::Ethernet;
        write(&folder.join("link_layer"), if ethernet { "Ethernet" } else { "InfiniBand" })?;
        set_state(root, device, number, port.active)?;
        ERROR_COUNTERS.iter().try_for_each(|name| write(&folder.join("counters").join(name), "0"))?;
        for (index, gid) in port.initial_gids(id).into_iter().enumerate() {
            set_gid(root, device, number, index, gid)?;
        }
        if ethernet {
            let (net, name) = (root.join("class/net"), netdev(device, number));
            let members = port.bond_members.len() as u64;
            write(&net.join(&name).join("speed"), &(port.megabits() * members.max(1)).to_string())?;
            if members > 0 {
                write(&net.join(&name).join("bonding/slaves"), &port.bond_members.join(" "))?;
                write(&net.join(&name).join("bonding/xmit_hash_policy"), "layer3+4 1")?;
            }
        }
    }
    match topology.peer_memory {
        PeerMemory::None => Ok(()),
        PeerMemory::Nvidia => {
            NVIDIA_PEER_MEMORY.iter().try_for_each(|module| write(&root.join(module).join("version"), "1.0"))
        }
        PeerMemory::Amd => write(&root.join("kernel/mm/memory_peers/amdkfd/version"), "1.0"),
    }
}

fn create_device(root: &Path, device: &Device) -> io::Result<()> {
    let parent = root.join("devices").join(device.pci_path.as_deref().unwrap_or("virtual"));
    let folder = parent.join("infiniband").join(&device.name);
    write(&folder.join("node_type"), "1: CA")?;
    if device.pci_path.is_some() {
        symlink(&parent, folder.join("device"))?;
    }
    symlink(&folder, root.join("class/infiniband").join(&device.name))
}

pub(crate) fn set_state(root: &Path, device: &Device, number: u8, active: bool) -> io::Result<()> {
    write(&port_folder(root, device, number).join("state"), if active { "4: ACTIVE" } else { "1: DOWN" })
}

pub(crate) fn raise_counter(
    root: &Path,
    device: &Device,
    number: u8,
    counter: ErrorCounter,
    by: u64,
) -> io::Result<()> {
    let path = port_folder(root, device, number).join("counters").join(ERROR_COUNTERS[counter as usize]);
    let count: u64 = fs::read_to_string(&path)?.trim().parse().map_err(io::Error::other)?;
    write(&path, &(count + by).to_string())
}

pub(crate) fn set_gid(
    root: &Path,
    device: &Device,
    number: u8,
    index: usize,
    gid: Option<Gid>,
) -> io::Result<()> {
    let folder = port_folder(root, device, number);
    let [address, kind, interface] =
        ["gids", "gid_attrs/types", "gid_attrs/ndevs"].map(|part| folder.join(part).join(index.to_string()));
    let Some(gid) = gid else {
        for path in [address, kind, interface] {
            fs::remove_file(path).ok();
        }
        return Ok(());
    };
    write(&address, &gid.address.segments().map(|segment| format!("{segment:04x}")).join(":"))?;
    write(&kind, if gid.kind == GidType::RoceV2 { "RoCE v2" } else { "IB/RoCE v1" })?;
    if gid.kind == GidType::InfiniBand { Ok(()) } else { write(&interface, &netdev(device, number)) }
}

pub(crate) fn set_arp_ignore(root: &Path, device: &Device, number: u8, mode: u8) -> io::Result<()> {
    let conf = root.with_file_name("proc/sys/net/ipv4/conf");
    write(&conf.join(netdev(device, number)).join("arp_ignore"), &mode.to_string())
}

fn port_folder(root: &Path, device: &Device, number: u8) -> PathBuf {
    // Not by way of `class/infiniband`, where a reset may change the name.
    let parent = root.join("devices").join(device.pci_path.as_deref().unwrap_or("virtual"));
    parent.join(format!("infiniband/{}/ports/{number}", device.name))
}

fn netdev(device: &Device, number: u8) -> String {
    device.ports[usize::from(number) - 1]
        .netdev
        .clone()
        .unwrap_or_else(|| format!("{}p{number}", device.name))
}

/// Replaces a file in one step, so that a reader never finds it empty.
fn write(path: &Path, line: &str) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_extension("new");
    fs::write(&draft, format!("{line}\n"))?;
    fs::rename(draft, path)
}
