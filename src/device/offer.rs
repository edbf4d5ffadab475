//! The devices that NCCL sees: one for each active port, and the fusions that it asks for.

use std::collections::BTreeSet;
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

/// A device as NCCL sees it: one port, or several fused. The parameter lets the rules of fusion be tested without a
/// NIC.
#[derive(Clone)]
pub struct Device<Member = Arc<Nic>> {
    pub members: Vec<Member>,
    pub name: &'static CStr,
    /// The card's path in sysfs, which all its PCI functions share.
    pub pci_path: &'static CStr,
    /// The path of the first member's own PCI function.
    pub(crate) function_path: &'static CStr,
    pub guid: u64,
    /// The verbs port, plus the number of earlier ports on the same card: `mlx5_1:1` beside `mlx5_0:1` has 2. NCCL
    /// takes devices of one `guid` and `port` for one link behind several PCIe endpoints.
    pub port: i32,
    /// In Mbit/s, over all its members.
    pub speed: i32,
    pub max_comms: i32,
    /// NCCL's rail id, from `NCCL_IB_HCA`, or -1.
    pub rail_id: i16,
    /// The plane from `NCCL_IB_HCA`, or -1.
    pub plane_id: i16,
    /// GPU memory can be registered by its address.
    pub gpu_direct: bool,
    pub dma_buf: bool,
    pub link_layer: LinkLayer,
    numa_node: Option<u32>,
    on_pci: bool,
}

impl Device {
    /// Whether a GPU reaches `nic` as it reaches the members.
    pub(crate) fn is_near(&self, nic: &Nic) -> bool {
        self.members.iter().any(|member| member.index == nic.index || member.shares_pcie_switch(nic))
    }
}

/// One device for each of these NICs.
pub(super) fn physical(nics: &[Arc<Nic>], config: &Config, peer_memory: bool) -> Vec<Arc<Device>> {
    let mut devices: Vec<Arc<Device>> = Vec::new();
    for nic in nics {
        let entry = config.hca.as_ref().and_then(|hca| hca.entry(&nic.context.name, nic.port));
        let card = nic.location.card_path(config.merge_vfs);
        let pci_path = intern(if nic.data_direct { nic.location.path() } else { &card });
        let on_pci = nic.location.pci_id().is_some();
        let is_on_card = |earlier: &&Arc<Device>| {
            on_pci && earlier.members[0].location.card_path(config.merge_vfs) == card
        };
        let earlier_ports = devices.iter().filter(is_on_card).count();
        devices.push(Arc::new(Device {
            members: vec![nic.clone()],
            name: intern(&nic.name),
            pci_path,
            function_path: intern(nic.location.path()),
            guid: nic.context.guid,
            port: i32::from(nic.port) + earlier_ports as i32,
            speed: nic.speed.try_into().unwrap_or(i32::MAX),
            max_comms: nic.caps.max_qp.try_into().unwrap_or(i32::MAX),
            rail_id: entry.map_or(UNKNOWN, |entry| entry.rail),
            plane_id: entry.map_or(UNKNOWN, |entry| entry.plane),
            gpu_direct: peer_memory,
            dma_buf: nic.dma_buf,
            link_layer: nic.link_layer,
            numa_node: nic.numa_node,
            on_pci,
        }));
    }
    if let Some(warning) = plane_warning(nics, config) {
        crate::config::warn_once("NCCL_IB_HCA", warning);
        devices.iter_mut().for_each(|device| Arc::make_mut(device).plane_id = UNKNOWN);
    }
    devices
}

/// Why these NICs get no plane ids, although `NCCL_IB_HCA` gives them some.
pub(super) fn plane_warning(nics: &[Arc<Nic>], config: &Config) -> Option<String> {
    let named = nics.iter().filter_map(|nic| config.hca.as_ref()?.entry(&nic.context.name, nic.port));
    let planes: BTreeSet<_> = named.map(|entry| entry.plane).chain([UNKNOWN]).collect();
    let max = MAX_PLANES - 1;
    (planes.len() > MAX_PLANES)
        .then(|| format!("NCCL_IB_HCA names too many planes, so none is reported: use {max} at most"))
}

/// The devices' numbers, grouped as NCCL's own transport merged them by itself in 2.20 to 2.23: in twos, where they
/// are ports of one card with one link layer.
pub(super) fn port_pairs<M>(physical: &[Arc<Device<M>>]) -> Vec<Vec<i32>> {
    let card = |device: &Device<M>| (device.pci_path, device.guid, device.link_layer);
    let mut groups: Vec<Vec<i32>> = Vec::new();
    for (number, device) in (0..).zip(physical) {
        let is_partner =
            |group: &[i32]| matches!(*group, [only] if card(&physical[only as usize]) == card(device));
        match groups.iter_mut().find(|group| is_partner(group)) {
            Some(group) => group.push(number),
            None => groups.push(vec![number]),
        }
    }
    groups
}

/// Fails if NCCL, from 2.27, could not place a fusion of these devices. It looks for the place above the first
/// member's PCI node.
pub(super) fn require_pci<M>(physical: &[Arc<Device<M>>], numbers: &[i32]) -> Result<()> {
    match &parts(physical, numbers)?[..] {
        parts @ [first, _, ..] if !first.on_pci => Err(error!(
            InvalidUsage,
            "cannot fuse {}: {} is not a PCI device, so this NCCL release would find no path to the fused one. \
             It goes on with them unfused; NCCL_NET_MERGE_LEVEL=LOC keeps it from asking",
            joined_name(parts),
            first.name.to_string_lossy()
        )),
        _ => Ok(()),
    }
}

fn joined_name<M>(parts: &[&Device<M>]) -> String {
    parts.iter().map(|part| part.name.to_string_lossy()).collect::<Vec<_>>().join("+")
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
    across_numa: bool,
) -> Result<Device<M>> {
    let parts = parts(physical, numbers)?;
    let first = match parts[..] {
        [] => return Err(error!(InvalidUsage, "cannot fuse 0 devices: name 1 to {MAX_MEMBERS}")),
        [only] => return Ok(only.clone()),
        [first, ..] => first,
    };
    let name = joined_name(&parts);
    if let Some(reason) = why_not_fusable(&parts, merge_nics, across_numa) {
        return Err(error!(InvalidUsage, "cannot fuse {name}: {reason}"));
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

pub(super) fn spans_numa(nodes: impl Iterator<Item = Option<u32>>) -> bool {
    let mut known = nodes.flatten();
    known.next().is_some_and(|first| known.any(|node| node != first))
}

fn why_not_fusable<M>(parts: &[&Device<M>], merge_nics: bool, across_numa: bool) -> Option<String> {
    if !merge_nics {
        Some("NCCL_IB_MERGE_NICS is 0; unset it to allow this".into())
    } else if parts.len() > MAX_MEMBERS {
        Some(format!(
            "a device has {MAX_MEMBERS} members at most; narrow NCCL_NET_MERGE_LEVEL or NCCL_NET_FORCE_MERGE"
        ))
    } else if parts.iter().any(|part| part.link_layer != parts[0].link_layer) {
        Some("InfiniBand and RoCE do not mix; choose one kind with NCCL_IB_HCA".into())
    } else if !across_numa && spans_numa(parts.iter().map(|part| part.numa_node)) {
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
                function_path: intern(&format!("/card{number}")),
                guid: number as u64,
                port: 1,
                speed: 100_000,
                max_comms: 1000,
                rail_id: UNKNOWN,
                plane_id: UNKNOWN,
                gpu_direct: true,
                dma_buf: true,
                link_layer: LinkLayer::Ethernet,
                numa_node: Some(0),
                on_pci: true,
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
        let fused = fuse(&host, &[1, 0, 1], true, false).unwrap();
        assert_eq!((fused.name, &fused.members[..], fused.speed), (c"nic1+nic0", &[1, 0][..], 200_000));
        assert_eq!(
            (fused.pci_path, fused.rail_id, fused.plane_id, fused.dma_buf),
            (c"/card1", 4, 0x4006, true)
        );
        let mixed = fuse(&host, &[0, 2], true, false).unwrap();
        assert_eq!((mixed.rail_id, mixed.plane_id, mixed.dma_buf), (UNKNOWN, 0x4003, false));
    }

    #[test]
    fn one_member_is_copied_even_with_merging_off() {
        let copy = fuse(&host(2, |_, device| device.plane_id = 3), &[1, 1], false, false).unwrap();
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
        assert!(fuse(&host, &nine[..8], true, false).is_ok());
        for (numbers, merge_nics, reason) in [
            (&[][..], true, "0 devices"),
            (&[-1], true, "device -1"),
            (&[0, 11], true, "0 to 10"),
            (&[0, 1], false, "NCCL_IB_MERGE_NICS"),
            (&nine, true, "8 members"),
            (&[0, 9], true, "InfiniBand"),
            (&[0, 10], true, "NUMA"),
        ] {
            let error = fuse(&host, numbers, merge_nics, false).err().unwrap();
            assert!(error.kind() == Kind::InvalidUsage && error.to_string().contains(reason), "{error}");
        }
    }

    #[test]
    fn only_ports_of_one_card_and_link_layer_pair_up() {
        let host = host(8, |number, device| {
            let (card, guid) = [(0, 0), (1, 1), (0, 0), (0, 0), (0, 0), (1, 9), (2, 1), (1, 1)][number];
            (device.pci_path, device.guid) = (intern(&format!("/card{card}")), guid);
            if number == 7 {
                device.link_layer = LinkLayer::InfiniBand;
            }
        });
        assert_eq!(port_pairs(&host), [&[0, 2][..], &[1], &[3, 4], &[5], &[6], &[7]]);
    }

    #[test]
    fn a_fusion_has_a_place_if_its_first_member_is_on_pci() {
        let host = host(3, |number, device| device.on_pci = number == 0);
        let has_place = |numbers: &[i32]| require_pci(&host, numbers).is_ok();
        assert_eq!(
            [&[0, 1][..], &[1], &[1, 1], &[1, 0], &[1, 2]].map(has_place),
            [true, true, true, false, false]
        );
    }
}
