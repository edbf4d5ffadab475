//! The devices that NCCL is offered, and their properties.

use std::collections::BTreeSet;

use keel_driver::Properties;
use softverbs_control::{CallFault, Gid, GidType, LinkLayer, PeerMemory, Port, Speed};

use crate::rig::*;

fn each<T>(net: &Net, field: impl Fn(Properties) -> T) -> Result<Vec<T>> {
    (0..net.devices()?).map(|device| net.properties(device).map(&field)).collect()
}

#[test]
fn every_version_gets_every_property() {
    for version in VERSIONS {
        case().version(version).run(|rig, net| {
            let found = net.properties(1)?;
            let pci_path = rig.fabric.topology().devices[1].pci_path.as_ref().unwrap();
            let since = |first, value| (version >= first).then_some(value);
            let expected = Properties {
                name: "soft1".into(),
                pci_path: Some(format!(
                    "{}/devices/{pci_path}",
                    rig.fabric.sysfs().canonicalize().unwrap().display()
                )),
                guid: found.guid,
                ptr_support: PTR_HOST | PTR_CUDA | PTR_DMABUF,
                speed: 400_000,
                port: 1,
                latency: 0.0,
                max_comms: 1 << 16,
                max_recvs: 8,
                device_type: since(7, 0),
                device_version: since(7, 0),
                reg_is_global: since(8, 1),
                force_flush: since(9, 0),
                members: (version >= 9).then(|| vec![1]),
                max_p2p_bytes: (version >= 9).then_some(i32::MAX as usize),
                max_coll_bytes: (version >= 9).then_some(512 << 20),
                max_multi_request_size: since(11, 1),
                rail_id: (version >= 12).then_some(-1),
                plane_id: (version >= 12).then_some(-1),
            };
            assert_eq!((net.devices()?, &found), (4, &expected));
            assert!(found.guid != 0 && found.guid != net.properties(0)?.guid);
            Ok(())
        });
    }
}

#[test]
fn every_version_talks_to_every_other() {
    case().version(6).run_bare(|_| {
        let nets = VERSIONS.map(|version| Keel::load().table(version).open()).collect::<Result<Vec<_>>>()?;
        let mut couples = nets.iter().flat_map(|sender| nets.iter().map(move |receiver| (sender, receiver)));
        couples.try_for_each(|(sender, receiver)| sender.pair_with(0, receiver, 1)?.transfer(5000, 1))
    });
}

#[test]
fn speeds_go_up_to_xdr_with_or_without_the_speed_verb() {
    let links = [
        (Speed::Sdr, 1),
        (Speed::Fdr, 4),
        (Speed::Edr, 12),
        (Speed::Hdr, 2),
        (Speed::Xdr, 4),
        (Speed::Xdr, 8),
    ];
    for has_verb in [true, false] {
        let topology = Topology::infiniband(links.len()).each_device(|index, device| {
            (device.ports[0].speed, device.ports[0].lanes) = links[index];
            device.port_speed_verb = has_verb;
        });
        case_on(topology).run(|_, net| {
            assert_eq!(
                each(net, |device| device.speed)?,
                [2_500, 56_000, 300_000, 100_000, 800_000, 1_600_000]
            );
            Ok(())
        });
    }
}

#[test]
fn a_context_without_the_extended_calls_works() {
    let topology = Topology::infiniband(2).each_device(|_, device| {
        (device.ports[0].speed, device.ports[0].lanes) = (Speed::Edr, 4);
        (device.extended_context, device.port_speed_verb) = (false, false);
    });
    case_on(topology).run(|_, net| {
        assert_eq!(each(net, |device| device.speed)?, [100_000; 2]);
        net.pair(0, 1)?.transfer(4096, 1)
    });
}

fn two_ports_each() -> Topology {
    Topology::roce(2).each_device(|_, device| device.ports.push(Port::new(LinkLayer::Ethernet)))
}

#[test]
fn each_active_port_is_a_device() {
    case_on(two_ports_each().port(1, |port| port.active = false)).run(|rig, net| {
        assert_eq!(each(net, |device| device.name)?, ["soft0", "soft0_p2", "soft1_p2"]);
        let pair = net.pair(1, 2)?;
        assert!(rig.verbs.qps().iter().map(|qp| qp.port).eq([2, 2]));
        pair.transfer(4096, 1)
    });
}

/// NCCL matches `NCCL_NET_FORCE_MERGE` on the port, and takes one guid and port for one link.
#[test]
fn ports_count_from_1_on_each_pci_device() {
    let off_pci = two_ports_each().each_device(|_, device| device.pci_path = None);
    let virtual_functions = || {
        let path = |function: usize| format!("pci0000:00/0000:00:01.0/0000:10:{:02x}.1", function + 1);
        Topology::roce(4).each_device(|index, device| device.pci_path = Some(path(index)))
    };
    for (topology, merge_vfs, expected) in [
        (Topology::hgx(LinkLayer::InfiniBand), "1", [1, 1, 1, 1]),
        (Topology::dual_port(LinkLayer::InfiniBand), "1", [1, 2, 1, 2]),
        (two_ports_each(), "1", [1, 3, 1, 3]),
        (off_pci, "1", [1, 2, 1, 2]),
        (virtual_functions(), "1", [1, 2, 3, 4]),
        (virtual_functions(), "0", [1, 1, 1, 1]),
    ] {
        case_on(topology).set("NCCL_IB_MERGE_VFS", merge_vfs).run(|_, net| {
            assert_eq!(each(net, |device| device.port)?[..4], expected);
            Ok(())
        });
    }
}

#[test]
fn one_port_behind_two_pcie_endpoints_has_one_guid_and_port() {
    case_on(Topology::socket_direct(LinkLayer::InfiniBand)).run(|_, net| {
        let (near, far) = (net.properties(0)?, net.properties(4)?);
        assert_eq!((near.guid, near.port), (far.guid, far.port));
        assert_ne!(near.pci_path, far.pci_path);
        Ok(())
    });
}

#[test]
fn only_v8_lists_a_dual_port_card_as_one_device() {
    for (version, merging) in [(7, "1"), (8, "0"), (9, "1")] {
        let case = case_on(Topology::dual_port(LinkLayer::InfiniBand)).version(version);
        case.set("NCCL_IB_MERGE_NICS", merging).run(|_, net| {
            assert_eq!((net.devices()?, &*net.properties(1)?.name), (17, "soft1"));
            Ok(())
        });
    }
    case_on(Topology::dual_port(LinkLayer::InfiniBand)).version(8).run(|rig, net| {
        let found = each(net, |device| (device.name, device.speed, device.port))?;
        assert_eq!(found[1], ("soft2+soft3".into(), 400_000, 1));
        assert_eq!(found[8..], [("soft16".into(), 25_000, 1)]);
        refused(net.properties(9), Code::INVALID_ARGUMENT, &["use 0 to 8"]);
        let pair = net.pair(1, 7)?;
        assert_eq!(rig.devices_in_use(), ["soft14", "soft15", "soft2", "soft3"]);
        pair.transfer(1 << 20, 1)
    });
}

#[test]
fn only_nccl_from_2_27_is_refused_a_fusion_of_nics_that_are_not_on_pci() {
    let tables =
        (9..=12).flat_map(|table| [(table, Caller::Program, true), (table, Caller::StaticNccl, table == 9)]);
    for (version, caller, fuses) in tables.chain([(10, Caller::Nccl(22602), true)]) {
        let topology = Topology::roce(2).each_device(|_, device| device.pci_path = None);
        case_on(topology).version(version).called_by(caller).run(|_, net| {
            match net.fuse(&[0, 1]) {
                fused if fuses => fused.and_then(|fused| net.pair(fused, fused))?.transfer(1 << 20, 1)?,
                fused => refused(fused, Code::INVALID_USAGE, &["soft0 is not a PCI device"]),
            }
            Ok(())
        });
    }
}

#[test]
fn v9_alone_proves_a_release_that_wants_each_pci_functions_path() {
    for caller in [Caller::Program, Caller::StaticNccl] {
        for (version, function) in [(9, ".1"), (10, ".0")] {
            case_on(Topology::dual_port(LinkLayer::InfiniBand)).version(version).called_by(caller).run(
                |_, net| {
                    let path = net.properties(1)?.pci_path.unwrap();
                    assert!(path.ends_with(function), "{path}");
                    Ok(())
                },
            );
        }
    }
}

#[test]
fn gids_are_read_at_once_or_else_one_by_one() {
    for has_table in [true, false] {
        let topology = two_ports_each().device(0, |device| {
            let gid = |kind| Some(Gid::ipv4([10, 0, 7, 7], kind));
            device.ports[1].gids = vec![None, gid(GidType::RoceV1), None, None, None, gid(GidType::RoceV2)];
        });
        case_on(topology).run_bare(|rig| {
            if !has_table {
                let refusal =
                    CallFault { errno: Some(libc::EOPNOTSUPP), ..CallFault::next(Verb::QueryGidTable) };
                rig.verbs.inject_call(CallFault { times: u64::MAX, ..refusal });
            }
            let net = rig.open()?;
            let pair = net.pair(1, 0)?;
            let indices: BTreeSet<_> = rig.verbs.qps().iter().map(|qp| (qp.port, qp.gid_index)).collect();
            assert_eq!(indices, [(1, 3), (2, 5)].into());
            assert_eq!(rig.verbs.calls(Verb::QueryGid) == 0, has_table);
            pair.transfer(4096, 1)?;
            pair.close()?;
            net.finalize()
        });
    }
}

#[test]
fn nccl_ib_hca_chooses_ports_and_names_rails() {
    for (list, expected) in [
        ("soft1", &[("soft1", -1, -1), ("soft1_p2", -1, -1)][..]),
        ("^soft0:1,soft1", &[("soft0_p2", -1, -1)]),
        (" \"=soft0:2:0:5, soft1:1:3\"\r", &[("soft0_p2", 0, 5), ("soft1", 3, -1)]),
    ] {
        case_on(two_ports_each()).set("NCCL_IB_HCA", list).run(|_, net| {
            let found = each(net, |device| (device.name, device.rail_id.unwrap(), device.plane_id.unwrap()))?;
            assert!(
                found.iter().map(|(name, rail, plane)| (&**name, *rail, *plane)).eq(expected.iter().copied()),
                "{found:?}"
            );
            assert_eq!(count_warnings(&[]), 0);
            Ok(())
        });
    }
}

#[test]
fn devices_are_in_pci_order_from_2_29_7_unless_told_otherwise() {
    let (by_pci, as_listed) = (["soft0", "soft1"], ["soft1", "soft0"]);
    for (caller, setting, expected) in [
        (Caller::Program, "", by_pci),
        (Caller::Program, "0", as_listed),
        (Caller::Nccl(22907), "", by_pci),
        (Caller::Nccl(22903), "", as_listed),
        (Caller::Nccl(22903), "1", by_pci),
    ] {
        let mut topology = Topology::infiniband(2);
        topology.devices.reverse();
        case_on(topology).version(11).called_by(caller).set("NCCL_IB_DEVICE_PCI_ORDER", setting).run(
            |_, net| {
                assert_eq!(each(net, |device| device.name)?, expected);
                Ok(())
            },
        );
    }
}

#[test]
fn gpu_memory_is_claimed_and_taken_only_where_the_host_has_it() {
    for module in [PeerMemory::None, PeerMemory::Nvidia, PeerMemory::Amd] {
        for dma_buf in [false, true] {
            let topology = Topology::infiniband(2).each_device(|_, device| device.dma_buf = dma_buf);
            case_on(topology.peer_memory(module)).run(|rig, net| {
                let (pair, claimed) = (net.pair(0, 1)?, net.properties(0)?.ptr_support);
                for (memory, bit, is_there, remedy) in [
                    (Memory::Gpu, PTR_CUDA, module != PeerMemory::None, "modprobe nvidia_peermem"),
                    (Memory::DmaBuf, PTR_DMABUF, dma_buf, "NCCL_DMABUF_ENABLE=0"),
                ] {
                    assert_eq!(claimed & bit != 0, is_there);
                    match rig.allocate_both(&pair, memory, 4096) {
                        Ok((source, target)) if is_there => deliver(&pair, &source, &target, 4096, 1)?,
                        outcome if is_there => drop(outcome?),
                        outcome => refused(outcome, Code::SYSTEM_ERROR, &[remedy]),
                    }
                }
                Ok(())
            });
        }
    }
}

#[test]
fn a_fused_device_sums_its_members_and_stripes_over_them() {
    const SIZE: usize = 1 << 20;
    case().run(|rig, net| {
        let (near, far) = (net.fuse(&[0, 1])?, net.fuse(&[2, 3])?);
        let fused = net.properties(near)?;
        assert_eq!((&*fused.name, fused.speed, fused.members), ("soft0+soft1", 800_000, Some(vec![0, 1])));
        for (sender, receiver, writers, in_use) in [
            (near, far, ["soft0", "soft1"], &["soft0", "soft1", "soft2", "soft3"][..]),
            (near, 2, ["soft0", "soft1"], &["soft0", "soft1", "soft2"]),
            (2, near, ["soft2", "soft2"], &["soft0", "soft1", "soft2"]),
        ] {
            let pair = net.pair(sender, receiver)?;
            let (source, target) = rig.allocate_both(&pair, Memory::Gpu, SIZE)?;
            let work = rig.work_of(|| deliver(&pair, &source, &target, SIZE, 1))?;
            let mut parts = writes_in(&target, &work);
            parts.retain(|(_, write)| write.len > 0);
            assert!(
                parts
                    .iter()
                    .map(|(_, write)| (&*write.device, write.len))
                    .eq(writers.map(|nic| (nic, 1 << 19)))
            );
            assert_ne!(parts[0].1.qp_num, parts[1].1.qp_num);
            assert_eq!(rig.devices_in_use(), in_use);
            pair.stream(Plan::mixed(100, 100_000))?;
        }
        Ok(())
    });
}

#[test]
fn fusion_is_refused_with_its_reason() {
    let topology = || Topology::infiniband(5).port(1, |port| port.link_layer = LinkLayer::Ethernet);
    for (merging, members, reason) in
        [("1", [0, 4], "NUMA"), ("1", [0, 1], "InfiniBand and RoCE"), ("0", [2, 3], "NCCL_IB_MERGE_NICS")]
    {
        case_on(topology()).set("NCCL_IB_MERGE_NICS", merging).run(|_, net| {
            refused(net.fuse(&members), Code::INVALID_USAGE, &[reason]);
            assert_eq!(net.devices()?, 5);
            Ok(())
        });
    }
}

#[test]
fn nccl_is_refused_a_fusion_across_numa_nodes_only_where_that_saves_the_job() {
    for (release, forced, expected) in [
        (22501, "", [true, true]),
        (22703, "", [true, false]),
        (22703, "soft1,soft5", [true, true]),
        (23203, "", [false, false]),
        (23203, "soft0:1,soft4:1", [true, false]),
    ] {
        let case = case_on(Topology::infiniband(6)).called_by(Caller::Nccl(release));
        case.set("NCCL_IB_HCA", "^soft2,soft3").set("NCCL_NET_FORCE_MERGE", forced).run(|_, net| {
            for (members, fuses) in [[0, 2], [1, 3]].iter().zip(expected) {
                match net.fuse(members) {
                    fused if fuses => fused.and_then(|fused| net.pair(fused, fused))?.transfer(1 << 20, 1)?,
                    fused => refused(fused, Code::INVALID_USAGE, &["NUMA"]),
                }
            }
            Ok(())
        });
    }
}
