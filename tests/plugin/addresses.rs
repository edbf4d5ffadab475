//! RoCE ports whose first address is not the one to use, or does not stay where it was.

use std::collections::BTreeSet;
use std::time::Duration;

use softverbs_control::{Gid, GidFault, GidType};

use crate::rig::*;

/// Each port has a link-local GID, and then one address for each prefix, from index 1 on.
fn hosts(devices: usize, prefixes: &[[u8; 2]]) -> Topology {
    Topology::roce(devices).each_device(|index, device| {
        let host = index as u8 + 1;
        let link_local =
            Gid { address: [0xfe80, 0, 0, 0, 0, 0, 0, host.into()].into(), kind: GidType::RoceV2 };
        let others =
            prefixes.iter().map(|&[first, second]| Gid::ipv4([first, second, 0, host], GidType::RoceV2));
        device.ports[0].gids = [link_local].into_iter().chain(others).map(Some).collect();
    })
}

/// The devices and GID indices of all QPs, loopback ones included.
fn gids_in_use(rig: &Rig) -> Vec<String> {
    let used: BTreeSet<_> =
        // A probe's QP may not have its address yet.
        rig.verbs.qps().iter().filter(|qp| qp.is_global).map(|qp| format!("{}/{}", qp.device, qp.gid_index)).collect();
    used.into_iter().collect()
}

/// Moves a message into GPU memory, which takes a loopback QP.
fn deliver_to_gpu(rig: &Rig, pair: &Pair, seed: u64) -> Result<()> {
    let (source, target) = rig.allocate_both(pair, Memory::Gpu, 10_000)?;
    deliver(pair, &source, &target, 10_000, seed)
}

#[track_caller]
fn await_gids(rig: &Rig, expected: [&str; 2]) {
    eventually("QPs at the expected GIDs alone", || gids_in_use(rig) == expected);
}

#[test]
fn a_pinned_address_is_followed_to_another_index() {
    case_on(Topology::roce(2)).set("NCCL_IB_GID_INDEX", 3).set("NCCL_KEEL_HOLD_MSEC", 5000).run(
        |rig, net| {
            let pair = net.pair(0, 1)?;
            deliver_to_gpu(rig, &pair, 1)?;
            // So that the old QPs still refer to the entries when the addresses return.
            rig.fabric.set_cost(Verb::DestroyQp, TIMEOUT);
            for link in rig.fabric.links() {
                let gid = link.gid(3).unwrap();
                link.set_gid(3, None);
                assert_eq!(link.add_gid(gid), 4);
            }
            rig.fabric.set_cost(Verb::DestroyQp, Duration::ZERO);
            // Another address at the pinned index is not the one that was meant.
            rig.fabric.link("soft0").set_gid(3, Some(Gid::ipv4([10, 0, 0, 99], GidType::RoceV2)));
            deliver_to_gpu(rig, &pair, 2)?;
            await_gids(rig, ["soft0/4", "soft1/4"]);
            net.pair(1, 0)?.transfer(10_000, 3)
        },
    );
}

#[test]
fn a_later_init_keeps_the_pinned_address_while_the_port_has_it() {
    case_on(Topology::roce(2)).set("NCCL_IB_GID_INDEX", 3).run_bare(|rig| {
        rig.open()?.finalize()?;
        let other = |host| Some(Gid::ipv4([10, 0, 0, host], GidType::RoceV2));
        let [moved, renumbered] = ["soft0", "soft1"].map(|name| rig.fabric.link(name));
        moved.set_gid(4, moved.gid(3));
        moved.set_gid(3, other(98));
        renumbered.set_gid(3, other(99));
        let net = rig.open()?;
        let pair = net.pair(0, 1)?;
        await_gids(rig, ["soft0/4", "soft1/3"]);
        pair.close()?;
        net.finalize()
    });
}

#[test]
fn a_link_local_ipv4_address_comes_last() {
    case_on(hosts(2, &[[169, 254], [10, 0]])).run(|rig, net| {
        let _pair = net.pair(0, 1)?;
        await_gids(rig, ["soft0/2", "soft1/2"]);
        assert_eq!((rig.verbs.calls(Verb::CreateQp), count_warnings(&[])), (4, 0));
        Ok(())
    });
}

#[test]
fn a_first_address_that_carries_no_roce_is_passed_over_once_for_all_peers() {
    case_on(hosts(4, &[[192, 168], [10, 0]])).set("NCCL_IB_MQP_RETRY_CNT", 0).run(|rig, net| {
        rig.fabric.link("soft1").set_gid_fault(1, GidFault::Unresolved);
        let peers = [rig.open_peer()?, rig.open_peer()?];
        let pair = net.pair_with(0, &peers[0], 1)?;
        deliver_to_gpu(rig, &pair, 1)?;
        await_gids(rig, ["soft0/2", "soft1/2"]);
        warned(&[
            "192.168.0.1 (RoCE v2, GID 1) to 192.168.0.2",
            "does not carry RoCE",
            "so it uses 10.0.0.1",
        ]);
        let created = rig.verbs.calls(Verb::CreateQp);
        net.pair_with(0, &peers[1], 1)?.transfer(10_000, 2)?;
        assert_eq!((rig.verbs.calls(Verb::CreateQp) - created, count_warnings(&[])), (4, 1));
        Ok(())
    });
}

#[test]
fn the_settings_bound_the_addresses_that_are_probed() {
    for (variable, value) in [("NCCL_IB_GID_INDEX", "1"), ("NCCL_IB_ADDR_RANGE", "192.168.0.0/16")] {
        let quick =
            [("NCCL_KEEL_PROBE_DEADLINE_MSEC", "100"), ("NCCL_IB_MQP_RETRY_CNT", "0"), (variable, value)];
        case_on(hosts(2, &[[192, 168], [10, 0]])).set_all(&quick).run(|rig, net| {
            rig.fabric.links().for_each(|link| link.set_gid_fault(1, GidFault::Unresolved));
            // A port still reaches itself, so the connection has a detour, but at the same address.
            let _pair = net.pair(0, 1)?;
            assert!(gids_in_use(rig).iter().all(|gid| gid.ends_with("/1")), "{:?}", gids_in_use(rig));
            warned(&["which NCCL chose, does not work"]);
            Ok(())
        });
    }
}

#[test]
fn a_pod_takes_its_own_address_and_not_its_hosts() {
    for (fault, pin) in
        [(GidFault::ForeignAndRefused, "-1"), (GidFault::Foreign, "-1"), (GidFault::ForeignAndRefused, "1")]
    {
        case_on(hosts(2, &[[10, 0], [10, 5], [10, 6]])).set("NCCL_IB_GID_INDEX", pin).run_bare(|rig| {
            for link in rig.fabric.links() {
                [0, 1, 3].into_iter().for_each(|index| link.set_gid_fault(index, fault));
            }
            let net = rig.open()?;
            let pair = net.pair(0, 1)?;
            deliver_to_gpu(rig, &pair, 1)?;
            await_gids(rig, ["soft0/2", "soft1/2"]);
            let of_pin = count_warnings(&["index 1 (10.0.0.1", "another network namespace", "uses index 2"]);
            assert_eq!([of_pin, count_warnings(&[])], [usize::from(pin == "1"); 2]);
            pair.close()?;
            net.finalize()
        });
    }
}
