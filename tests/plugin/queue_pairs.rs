//! Settings and device properties, as they reach the queue pairs.

use std::collections::HashSet;

use keel_driver::abi::CommConfig;
use keel_driver::log;
use softverbs_control::{Gid, GidType, QpInfo};

use crate::rig::*;

/// The sender's and the receiver's queue pair of a connection that works, from `soft0` to `soft1`.
fn ends(rig: &Rig, net: &Net) -> Result<[QpInfo; 2]> {
    let pair = net.pair(0, 1)?;
    pair.transfer(10_000, 1)?;
    let qps = rig.verbs.qps();
    assert_eq!(qps.len(), 2);
    Ok(["soft0", "soft1"].map(|device| qps.iter().find(|qp| qp.device == device).unwrap().clone()))
}

#[test]
fn the_defaults_are_nccls() {
    case().run(|rig, net| {
        for qp in ends(rig, net)? {
            assert_eq!((qp.timeout, qp.retry_count, qp.rnr_retry, qp.mtu), (20, 7, 7, 4096));
            assert_eq!((qp.service_level, qp.pkey_index, qp.is_global), (0, 0, false));
            assert!(qp.dlid != 0 && qp.max_send_wr <= 64 && qp.max_recv_wr <= 64);
        }
        Ok(())
    });
}

#[test]
fn settings_reach_both_ends() {
    let topology = Topology::roce(2).each_device(|_, device| device.ports[0].pkeys.push(0x8001));
    let settings = [
        ("NCCL_IB_TIMEOUT", " 0x16\r"),
        ("NCCL_IB_RETRY_CNT", "'5'"),
        ("NCCL_IB_PKEY", "1"),
        ("NCCL_IB_SL", "3"),
        ("NCCL_IB_TC", "106"),
        ("NCCL_IB_FIFO_TC", "192"),
        ("NCCL_IB_USE_INLINE", "Off"),
    ];
    case_on(topology).set_all(&settings).run(|rig, net| {
        let ends = ends(rig, net)?;
        for qp in &ends {
            assert_eq!((qp.timeout, qp.retry_count, qp.pkey_index, qp.service_level), (22, 5, 1, 3));
        }
        assert_eq!(ends.map(|qp| qp.traffic_class), [106, 192]);
        assert!(rig.work_of(|| net.pair(0, 1)?.transfer(8, 1))?.iter().all(|work| !work.inline));
        Ok(())
    });
}

#[test]
fn each_communicator_has_its_traffic_class_unless_a_setting_overrides_it() {
    for version in 10..=12 {
        for (setting, expected) in [("", [5, 9]), ("40", [40, 40])] {
            case_on(Topology::roce(2)).version(version).set("NCCL_IB_TC", setting).run_bare(|rig| {
                let table = Keel::load().table(version);
                let open = |traffic_class| table.open_with(CommConfig { traffic_class }, Some(log::LOGGER));
                for (net, (level, class)) in
                    [open(5)?, open(256 + 9)?].iter().zip([5, 9].into_iter().zip(expected))
                {
                    assert_eq!(
                        ends(rig, net)?.map(|qp| (qp.service_level, qp.traffic_class)),
                        [(level, class); 2]
                    );
                }
                Ok(())
            });
        }
    }
}

/// As in a pod: holes, and other indices on each NIC.
fn sparse_gids() -> Topology {
    Topology::roce(2).each_device(|index, device| {
        let host = index as u8 + 1;
        let v6 =
            |prefix| Gid { address: [prefix, 0, 0, 0, 0, 0, 0, host.into()].into(), kind: GidType::RoceV2 };
        let gids = &mut device.ports[0].gids;
        *gids = vec![None; 2 * index];
        gids.extend([Some(v6(0xfe80)), None, Some(v6(0xfd00)), None]);
        gids.extend([GidType::RoceV1, GidType::RoceV2].map(|kind| Some(Gid::ipv4([10, 0, 0, host], kind))));
        gids.extend([None, Some(Gid::ipv4([10, 9, 0, host], GidType::RoceV2))]);
    })
}

#[test]
fn each_device_chooses_its_gid_by_address_across_holes() {
    for (settings, index) in [
        (&[][..], 5),
        (&[("NCCL_IB_ROCE_VERSION_NUM", "1")], 4),
        (&[("NCCL_IB_ADDR_FAMILY", "af_inet6")], 2),
        (&[("NCCL_IB_ADDR_RANGE", "10.9.0.0/16")], 7),
    ] {
        case_on(sparse_gids()).set_all(settings).run(|rig, net| {
            assert_eq!(
                ends(rig, net)?.map(|qp| (qp.is_global, qp.gid_index)),
                [(true, index), (true, index + 2)]
            );
            Ok(())
        });
    }
}

#[test]
fn a_pinned_gid_index_is_used_and_a_doubtful_one_is_explained() {
    case_on(Topology::roce(2)).set("NCCL_IB_GID_INDEX", 0).run(|rig, net| {
        assert_eq!(ends(rig, net)?.map(|qp| qp.gid_index), [0, 0]);
        assert_eq!(
            count_warnings(&["soft0", "index 0 (fe80:", "RoCE v1", "use index 3 (10.0.0.1, RoCE v2)"]),
            1
        );
        Ok(())
    });
    case_on(sparse_gids()).set("NCCL_IB_GID_INDEX", 3).set("NCCL_KEEL_PROBE_DEADLINE_MSEC", 200).run(
        |_, net| {
            log::take();
            refused(
                net.pair(0, 1),
                Code::REMOTE_ERROR,
                &["NCCL_IB_GID_INDEX=3 is an empty entry", "use index 5"],
            );
            Ok(())
        },
    );
}

#[test]
fn ece_is_agreed_only_if_both_ends_have_it_and_it_is_on() {
    for (setting, capable, expected) in [
        ("", [true, true], true),
        ("0", [true, true], false),
        ("", [true, false], false),
        ("", [false, true], false),
    ] {
        let topology = Topology::roce(2).each_device(|index, device| device.ece = capable[index]);
        case_on(topology).set("NCCL_IB_ECE_ENABLE", setting).run(|rig, net| {
            let [sender, receiver] = ends(rig, net)?;
            assert_eq!((sender.ece.is_some(), sender.ece), (expected, receiver.ece));
            Ok(())
        });
    }
}

#[test]
fn several_queue_pairs_take_turns_or_split_each_message() {
    const SIZE: usize = 256 << 10;
    for (split, per_message) in [(0, 1), (1, 4)] {
        let case = case().set("NCCL_IB_QPS_PER_CONNECTION", 4).set("NCCL_IB_SPLIT_DATA_ON_QPS", split);
        case.run(|rig, net| {
            let pair = net.pair(0, 1)?;
            let (source, target) = rig.allocate_both(&pair, Memory::Host, SIZE)?;
            let mut used = HashSet::new();
            for seed in 0..4 {
                let work = rig.work_of(|| deliver(&pair, &source, &target, SIZE, seed))?;
                let qps: HashSet<_> =
                    writes_in(&target, &work).iter().map(|(_, write)| write.qp_num).collect();
                assert_eq!(qps.len(), per_message);
                used.extend(qps);
            }
            assert_eq!((used.len(), rig.verbs.live().qps), (4, 8));
            pair.stream(Plan::mixed(200, 100_000)).map(drop)
        });
    }
}

#[test]
fn adaptive_routing_sends_the_immediate_after_the_data() {
    let (infiniband, roce) = (Topology::infiniband as fn(usize) -> _, Topology::roce as fn(usize) -> _);
    for (topology, settings, size, is_apart) in [
        (infiniband, &[][..], 8192, false),
        (infiniband, &[], 8320, true),
        (infiniband, &[("NCCL_IB_ADAPTIVE_ROUTING", "0")], 8320, false),
        (infiniband, &[("NCCL_IB_AR_THRESHOLD", "1K")], 2048, true),
        (roce, &[], 8320, false),
        (roce, &[("NCCL_IB_ADAPTIVE_ROUTING", "1")], 8320, true),
    ] {
        case_on(topology(2)).set_all(settings).run(|rig, net| {
            let pair = net.pair(0, 1)?;
            let (source, target) = rig.allocate_both(&pair, Memory::Host, size)?;
            let work = rig.work_of(|| deliver(&pair, &source, &target, size, 1))?;
            let writes: Vec<_> =
                writes_in(&target, &work).iter().map(|(_, it)| (it.opcode, it.len as usize)).collect();
            match is_apart {
                true => assert_eq!(writes, [(Opcode::Write, size), (Opcode::WriteWithImmediate, 0)]),
                false => assert_eq!(writes, [(Opcode::WriteWithImmediate, size)]),
            }
            Ok(())
        });
    }
}

#[test]
fn queues_are_clamped_to_low_device_caps() {
    let topology = Topology::infiniband(2)
        .each_device(|_, device| (device.max_qp_wr, device.max_cqe, device.max_inline) = (8, 16, 0));
    case_on(topology).run(|rig, net| {
        assert!(ends(rig, net)?.iter().all(|qp| qp.max_send_wr <= 8 && qp.max_recv_wr <= 8));
        net.pair(0, 1)?.stream(Plan { depth: 64, ..Plan::mixed(500, 20_000) })?;
        assert_eq!(count_warnings(&[]), 0);
        Ok(())
    });
}

#[test]
fn running_out_of_queues_gives_the_counts() {
    for (max_qp, max_cq, cap) in [(4, 100, "allows 4 QPs"), (100, 4, "and 4 CQs of")] {
        let topology =
            Topology::infiniband(2).device(0, |device| (device.max_qp, device.max_cq) = (max_qp, max_cq));
        case_on(topology).run(|_, net| {
            let pairs = (0..4).map(|_| net.pair(0, 1)).collect::<Result<Vec<_>>>()?;
            let listener = net.listen(1)?;
            refused(
                net.connect(0, listener.handle()),
                Code::SYSTEM_ERROR,
                &["soft0", "Keel holds 4 QPs", cap],
            );
            pairs.iter().try_for_each(|pair| pair.transfer(64, 1))
        });
    }
}
