//! Sessions that move to another NIC, and the memory that moves with them.

use std::time::Duration;

use softverbs_control::{CallFault, Loss};

use crate::rig::*;

const SLOT: usize = 20_000;
const WITHOUT_STAGING: [(&str, &str); 3] =
    [("NCCL_PROTO", "^LL128"), ("NCCL_PROTO", "Simple"), ("NCCL_KEEL_FAR_GPU_MOVES", "1")];

#[test]
fn registrations_groups_and_flushes_survive_a_move() {
    let slot = |at: usize| at * SLOT..(at + 1) * SLOT;
    for (version, cable, path) in [
        (6, "soft0", "soft1 -> soft2"),
        (7, "soft2", "soft0 -> soft3"),
        (8, "soft2", "soft0 -> soft3"),
        (9, "soft0", "soft1 -> soft2"),
        (10, "soft2", "soft0 -> soft3"),
        (11, "soft0", "soft1 -> soft2"),
        (12, "soft2", "soft0 -> soft3"),
    ] {
        case().version(version).run(|rig, net| {
            let pair = net.pair(0, 2)?;
            let held = Memory::ALL.map(|memory| rig.allocate_both(&pair, memory, 2 * SLOT).unwrap());
            let targets = |at| held.iter().map(move |(_, target)| target.slice(slot(at)));
            let post = |at| pair.recv.recv_group(&targets(at).zip(0..).collect::<Vec<_>>());
            let send = |kind: usize, at| {
                held[kind].0.fill(slot(at), (kind * 2 + at) as u64);
                pair.send.send(held[kind].0.slice(slot(at)), kind as i32)
            };
            let receives = [post(0)?, post(1)?];

            // Of the first group, one message has arrived unflushed, one is under way, and one is not yet sent.
            send(1, 0)?.wait_for(TIMEOUT)?;
            rig.fabric.link("soft0").lose_sent(Loss::Data);
            let under_way = send(2, 0)?;
            rig.fabric.link(cable).down();
            rig.fabric.link("soft0").lose_towards(rig.fabric.link("soft3"), Loss::None);
            let sends = [under_way, send(0, 0)?, send(2, 1)?, send(0, 1)?, send(1, 1)?];
            assert_eq!(finish(sends.iter().chain(&receives))?[5..], [[SLOT; 3]; 2]);
            await_path(path);

            for at in 0..2 {
                finish(&pair.recv.iflush(&targets(at).collect::<Vec<_>>())?)?;
                (0..3).try_for_each(|kind| held[kind].1.verify(slot(at), (kind * 2 + at) as u64))?;
            }
            assert!(
                count_warnings(&["fault:", &with_hosts(cable)]) > 0
                    && count_warnings(&["recovered", &with_hosts(path)]) > 0
            );
            Ok(())
        });
    }
}

#[test]
fn a_flush_that_is_open_during_a_move_finishes() {
    case().run(|rig, net| {
        let pair = net.pair(0, net.fuse(&[2, 3])?)?;
        let (source, target) = rig.allocate_both(&pair, Memory::DmaBuf, 8 * SLOT)?;
        source.fill(0..8 * SLOT, 1);
        finish(&begin(&pair, &source, &target, 8 * SLOT)?)?;
        let flush = pair.recv.iflush(&[target.all()])?.unwrap();
        rig.fabric.link("soft2").down();
        eventually("the move", || sessions().iter().all(|session| session["recoveries"] == 1));
        flush.wait_for(TIMEOUT)?;
        target.verify(0..8 * SLOT, 1)?;
        deliver(&pair, &source, &target, 8 * SLOT, 2)
    });
}

#[test]
fn a_standby_nic_holds_nothing_before_a_move_or_after_failback() {
    case().set("NCCL_KEEL_FAILBACK_MSEC", 50).run(|rig, net| {
        let pair = net.pair(0, 2)?;
        let (source, target) = rig.allocate_both(&pair, Memory::DmaBuf, SLOT)?;
        deliver(&pair, &source, &target, SLOT, 1)?;
        let at_home = rig.verbs.live();
        assert_eq!((rig.devices_in_use(), at_home.pds), (vec!["soft0".into(), "soft2".into()], 2));
        assert_eq!(["soft1", "soft3"].map(|standby| rig.verbs.bytes_written(standby)), [0, 0]);

        rig.fabric.link("soft2").down();
        await_path("soft0 -> soft3");
        deliver(&pair, &source, &target, SLOT, 2)?;
        rig.fabric.link("soft2").up();
        await_path("soft0 -> soft2");
        deliver(&pair, &source, &target, SLOT, 3)?;
        eventually("the standby's release", || rig.verbs.live() == at_home);
        assert!(rig.verbs.mrs().iter().all(|mr| ["soft0", "soft2"].contains(&&*mr.device)));
        Ok(())
    });
}

#[test]
fn a_port_that_fails_during_failback_is_a_fault_and_no_failback() {
    case().set("NCCL_KEEL_FAILBACK_MSEC", 50).run(|rig, net| {
        let pair = net.pair(0, 2)?;
        let all = |field, value: serde_json::Value| sessions().iter().all(|session| session[field] == value);
        rig.fabric.link("soft2").down();
        eventually("the move", || all("recoveries", 1.into()));
        let recovered = count_warnings(&["recovered after"]);

        // The receiver's fence keeps the failback open for long enough.
        let slow_fence = CallFault { delay: Duration::from_secs(2), ..CallFault::next(Verb::ModifyQp) };
        rig.verbs.inject_call(CallFault { device: Some("soft3".into()), ..slow_fence });
        rig.fabric.link("soft2").up();
        eventually("the way back", || all("state", "recovering".into()));
        rig.fabric.link("soft2").down();
        eventually("the recovery's line", || count_warnings(&["recovered after"]) > recovered);
        eventually("the second recovery", || all("recoveries", 2.into()));
        await_path("soft0 -> soft3");
        assert_eq!(count_warnings(&["works again"]), 0);
        pair.transfer(SLOT, 1)
    });
}

#[test]
fn a_move_that_finds_no_room_for_its_qps_first_destroys_its_old_ones() {
    case().run(|rig, net| {
        let pair = net.pair(0, 2)?;
        // The first is the probe's.
        let no_room = CallFault { nth: 2, errno: Some(libc::ENOMEM), ..CallFault::next(Verb::CreateQp) };
        rig.verbs.inject_call(CallFault { device: Some("soft3".into()), ..no_room });
        rig.fabric.link("soft2").down();
        pair.transfer(SLOT, 1)?;
        await_path("soft0 -> soft3");
        assert!(rig.verbs.clear_faults() == 0 && sessions().iter().all(|end| end["epoch"] == 1));
        Ok(())
    });
}

#[test]
fn a_failback_with_no_room_for_two_sets_of_qps_fences_first_and_is_no_fault() {
    let case = case().set("NCCL_KEEL_FAILBACK_MSEC", 50).set("NCCL_IB_QPS_PER_CONNECTION", 4);
    case.run(|rig, net| {
        let pair = net.pair(0, 2)?;
        rig.fabric.link("soft2").down();
        pair.transfer(SLOT, 1)?;
        await_path("soft0 -> soft3");
        let faults = count_warnings(&["fault:"]);
        // Two probes go before it.
        let no_room =
            CallFault { nth: 4, errno: Some(libc::ENOMEM), times: 2, ..CallFault::next(Verb::CreateQp) };
        rig.verbs.inject_call(CallFault { device: Some("soft2".into()), ..no_room });
        rig.fabric.link("soft2").up();
        await_path("soft0 -> soft2");
        assert_eq!((rig.verbs.clear_faults(), count_warnings(&["fault:"])), (0, faults));
        pair.transfer(SLOT, 2)
    });
}

fn cut_switch(rig: &Rig, devices: [&str; 2]) {
    devices.iter().for_each(|device| rig.fabric.link(device).down());
}

#[test]
fn on_a_far_nic_keel_flushes_by_itself() {
    for (variable, value) in WITHOUT_STAGING {
        case().set(variable, value).run(|rig, net| {
            let pair = net.pair(0, 2)?;
            let early = rig.allocate_both(&pair, Memory::Gpu, SLOT)?;
            cut_switch(rig, ["soft2", "soft3"]);
            await_far_move();
            for (source, target) in [early, rig.allocate_both(&pair, Memory::DmaBuf, SLOT)?] {
                source.fill(0..SLOT, 1);
                finish(&begin(&pair, &source, &target, SLOT)?)?;
                target.verify(0..SLOT, 1)?;
            }
            Ok(())
        });
    }
}

#[test]
fn a_move_passes_over_a_nic_that_cannot_take_the_memory() {
    let topology = Topology::infiniband(4).device(3, |device| device.dma_buf = false);
    case_on(topology).run(|rig, net| {
        let pair = net.pair(0, 2)?;
        let (source, target) = rig.allocate_both(&pair, Memory::DmaBuf, SLOT)?;
        rig.fabric.link("soft2").down();
        await_far_move();
        deliver(&pair, &source, &target, SLOT, 1)
    });
}

#[test]
fn a_move_stays_among_the_allowed_nics_and_may_use_a_port_that_was_down_at_init() {
    let topology = Topology::infiniband(4).port(3, |port| port.active = false);
    case_on(topology).set("NCCL_IB_HCA", "^soft1").run(|rig, net| {
        let pair = net.pair(0, net.device_named("soft2")?)?;
        cut_switch(rig, ["soft0", "soft2"]);
        rig.fabric.link("soft3").up();
        await_path("soft3 -> soft3");
        pair.transfer(SLOT, 1)
    });
}

/// Waits until the receiver has left the PCIe switch of `soft2` and `soft3`.
fn await_far_move() {
    let is_far = |path: &str| path.contains("-> soft0") || path.contains("-> soft1");
    eventually("a far move", || {
        sessions().iter().all(|it| it["state"] == "running" && is_far(text(&it["path"])))
    });
}
