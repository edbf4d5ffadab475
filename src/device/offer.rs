//! The devices that NCCL sees: one for each active port, and the fusions that it asks for.

use std::ffi::CStr;
use std::sync::Arc;

use super::intern::intern;
use super::nic::Nic;
use crate::config::Config;
use crate::error::{Result, error};
use crate::verbs::LinkLayer;

pub const MAX_MEMBERS: usize = 8;
const UNKNOWN: i16 = -1;
/// A fused device's plane id is this bit, and one below it for each member's plane.
const FUSED_PLANE: i16 = 1 << 14;
const MAX_PLANES: usize = 13;

/// The parameter lets the rules of fusion be tested without a NIC.
#[derive(Clone)]
pub struct Device<Member = Arc<Nic>> {
    pub members: Vec<Member>,
    pub name: &'static CStr,
    pub pci_path: &'static CStr,
    pub guid: u64,
    /// Tells the functions and ports of one card apart, from 0. It is not the verbs port.
    pub port: i32,
    /// Mbit/s.
    pub speed: i32,
    pub max_comms: i32,
    /// -1 if unknown.
    pub rail_id: i16,
    /// -1 if unknown.
    pub plane_id: i16,
    /// GPU memory can be registered by its address.
    pub gpu_direct: bool,
    pub dma_buf: bool,
    pub link_layer: LinkLayer,
    numa_node: Option<u32>,
}

pub(super) fn physical(nics: &[Arc<Nic>], config: &Config, peer_memory: bool) -> Result<Vec<Arc<Device>>> {
    let mut devices: Vec<Arc<Device>> = Vec::new();
    for nic in nics {
        let entry = config.hca.as_ref().and_then(|hca| hca.entry(&nic.context.name, nic.port));
        let pci_path = intern(&nic.place.card_path(config.merge_vfs));
        devices.push(Arc::new(Device {
            members: vec![nic.clone()],
            name: intern(&nic.name),
            pci_path,
            guid: nic.context.guid,
            port: next_port(&devices, pci_path, nic.context.guid),
            speed: nic.speed.try_into().unwrap_or(i32::MAX),
            max_comms: nic.caps.max_qp.try_into().unwrap_or(i32::MAX),
            rail_id: entry.map_or(UNKNOWN, |entry| entry.rail),
            plane_id: entry.map_or(UNKNOWN, |entry| entry.plane),
            gpu_direct: peer_memory,
            dma_buf: nic.dma_buf,
            link_layer: nic.link_layer,
            numa_node: nic.numa_node,
        }));
    }
    if planes(&devices).len() > MAX_PLANES {
        return Err(error!(
            InvalidUsage,
            "NCCL_IB_HCA names too many planes: use {} at most",
            MAX_PLANES - 1
        ));
    }
    Ok(devices)
}

/// NCCL takes devices with the same guid and port for one link, so the pair must be unique.
fn next_port<M>(earlier: &[Arc<Device<M>>], pci_path: &CStr, guid: u64) -> i32 {
    let related = earlier.iter().filter(|device| device.pci_path == pci_path || device.guid == guid);
    related.map(|device| device.port + 1).max().unwrap_or(0)
}

/// The distinct plane ids in order of appearance, after the unknown one.
fn planes<M>(physical: &[Arc<Device<M>>]) -> Vec<i16> {
    let mut planes = vec![UNKNOWN];
    for device in physical {
        if !planes.contains(&device.plane_id) {
            planes.push(device.plane_id);
        }
    }
    planes
}

pub(super) fn fuse<M: Clone>(
    physical: &[Arc<Device<M>>],
    numbers: &[i32],
    merge_nics: bool,
) -> Result<Device<M>> {
    let parts = parts(physical, numbers)?;
    let first = match parts[..] {
        [] => return Err(error!(InvalidUsage, "cannot fuse 0 devices: name 1 to {MAX_MEMBERS}")),
        [only] => return Ok(only.clone()),
        [first, ..] => first,
    };
    let name = parts.iter().map(|part| part.name.to_string_lossy()).collect::<Vec<_>>().join("+");
    if let Some(obstacle) = obstacle(&parts, merge_nics) {
        return Err(error!(InvalidUsage, "cannot fuse {name}: {obstacle}"));
    }
    let used_planes = planes(physical).into_iter().enumerate();
    let used_planes = used_planes.filter(|(_, plane)| parts.iter().any(|part| part.plane_id == *plane));
    Ok(Device {
        members: parts.iter().flat_map(|part| part.members.clone()).collect(),
        name: intern(&name),
        speed: parts.iter().map(|part| part.speed).fold(0, i32::saturating_add),
        max_comms: parts.iter().map(|part| part.max_comms).fold(i32::MAX, i32::min),
        rail_id: if parts.iter().all(|part| part.rail_id == first.rail_id) { first.rail_id } else { UNKNOWN },
        plane_id: used_planes.fold(FUSED_PLANE, |id, (index, _)| id | 1 << index),
        dma_buf: parts.iter().all(|part| part.dma_buf),
        ..*first
    })
}

/// The devices with these numbers, each once.
fn parts<'a, M>(physical: &'a [Arc<Device<M>>], numbers: &[i32]) -> Result<Vec<&'a Device<M>>> {
    let distinct = numbers.iter().enumerate().filter(|(at, number)| !numbers[..*at].contains(number));
    let parts = distinct.map(|(_, &number)| {
        let part = usize::try_from(number).ok().and_then(|number| physical.get(number));
        let last = physical.len() - 1;
        part.map(Arc::as_ref).ok_or_else(|| {
            error!(InvalidUsage, "cannot fuse device {number}: the physical devices are 0 to {last}")
        })
    });
    parts.collect()
}

fn obstacle<M>(parts: &[&Device<M>], merge_nics: bool) -> Option<String> {
    let numa_nodes = || parts.iter().filter_map(|part| part.numa_node);
    if !merge_nics {
        Some("NCCL_IB_MERGE_NICS is 0; unset it to allow this".into())
    } else if parts.len() > MAX_MEMBERS {
        Some(format!(
            "a device has {MAX_MEMBERS} members at most; narrow NCCL_NET_MERGE_LEVEL or NCCL_NET_FORCE_MERGE"
        ))
    } else if parts.iter().any(|part| part.link_layer != parts[0].link_layer) {
        Some("InfiniBand and RoCE do not mix; choose one kind with NCCL_IB_HCA".into())
    } else if numa_nodes().min() != numa_nodes().max() {
        Some("they are on different NUMA nodes; narrow NCCL_NET_MERGE_LEVEL or NCCL_NET_FORCE_MERGE".into())
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Kind;

    fn host(count: usize, adjust: impl Fn(usize, &mut Device<usize>)) -> Vec<Arc<Device<usize>>> {
        let device = |number| {
            let mut device = Device {
                members: vec![number],
                name: intern(&format!("nic{number}")),
                pci_path: intern(&format!("/card{number}")),
                guid: number as u64,
                port: 0,
                speed: 100_000,
                max_comms: 1000,
                rail_id: UNKNOWN,
                plane_id: UNKNOWN,
                gpu_direct: true,
                dma_buf: true,
                link_layer: LinkLayer::Ethernet,
                numa_node: Some(0),
            };
            adjust(number, &mut device);
            Arc::new(device)
        };
        (0..count).map(device).collect()
    }

    #[test]
    fn a_fused_device_joins_names_speeds_rails_and_planes() {
        let host = host(3, |number, device| {
            (device.rail_id, device.plane_id, device.dma_buf) =
                [(4, 7, true), (4, 9, true), (5, UNKNOWN, false)][number];
        });
        let fused = fuse(&host, &[1, 0, 1], true).unwrap();
        assert_eq!((fused.name, &fused.members[..], fused.speed), (c"nic1+nic0", &[1, 0][..], 200_000));
        assert_eq!(
            (fused.pci_path, fused.rail_id, fused.plane_id, fused.dma_buf),
            (c"/card1", 4, 0x4006, true)
        );
        let mixed = fuse(&host, &[0, 2], true).unwrap();
        assert_eq!((mixed.rail_id, mixed.plane_id, mixed.dma_buf), (UNKNOWN, 0x4003, false));
    }

    #[test]
    fn one_member_is_copied_even_with_merging_off() {
        let copy = fuse(&host(2, |_, device| device.plane_id = 3), &[1, 1], false).unwrap();
        assert_eq!((copy.name, copy.speed, copy.plane_id), (c"nic1", 100_000, 3));
    }

    #[test]
    fn refusals_give_their_reason() {
        let host = host(11, |number, device| match number {
            9 => device.link_layer = LinkLayer::InfiniBand,
            10 => device.numa_node = Some(1),
            _ => (),
        });
        let nine: Vec<_> = (0..9).collect();
        assert!(fuse(&host, &nine[..8], true).is_ok());
        for (numbers, merge_nics, reason) in [
            (&[][..], true, "0 devices"),
            (&[-1], true, "device -1"),
            (&[0, 11], true, "0 to 10"),
            (&[0, 1], false, "NCCL_IB_MERGE_NICS"),
            (&nine, true, "8 members"),
            (&[0, 9], true, "InfiniBand"),
            (&[0, 10], true, "NUMA"),
        ] {
            let error = fuse(&host, numbers, merge_nics).err().unwrap();
            assert!(error.kind() == Kind::InvalidUsage && error.to_string().contains(reason), "{error}");
        }
    }

    #[test]
    fn siblings_and_namesakes_get_the_next_port() {
        let earlier = host(2, |number, device| device.port = number as i32);
        assert_eq!(next_port(&earlier, c"/card0", 7), 1);
        assert_eq!(next_port(&earlier, c"/card7", 1), 2);
        assert_eq!(next_port(&earlier, c"/card7", 7), 0);
    }
}
