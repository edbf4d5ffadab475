//! A driver resets its device: verbs give `EIO`, the fatal event comes later, and the device returns.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use softverbs_control::{FirstEvent, Reset, ResetStyle};

use crate::rig::*;

const SIZE: usize = 20_000;
/// Nothing can be destroyed, and the name changes.
const HARSH: ResetStyle = ResetStyle { first_event: FirstEvent::None, refuses_destroys: true, renames: true };

fn quick(topology: Topology) -> Case {
    case_on(topology).set("NCCL_KEEL_FAILBACK_MSEC", 20)
}

/// Runs `call` on a device that gives `EIO`. The fatal event comes once it has met that, and it must not return sooner.
fn between_eio_and_event<T>(rig: &Rig, reset: Reset, call: impl FnOnce() -> T) -> T {
    let (verbs, is_torn_down) = (rig.verbs, AtomicBool::new(false));
    let queries = verbs.calls(Verb::QueryDevice);
    reset.begin();
    thread::scope(|scope| {
        scope.spawn(|| {
            eventually("the question to the device", || verbs.calls(Verb::QueryDevice) > queries);
            thread::sleep(Duration::from_millis(20));
            is_torn_down.store(true, SeqCst);
            reset.tear_down();
        });
        let result = call();
        assert!(is_torn_down.load(SeqCst), "it returned while the QPs still ran");
        result
    })
}

fn assert_nothing_leaked() {
    let leaked = &snapshot()["leaked"];
    assert!(leaked.as_object().unwrap().values().all(|count| count == 0), "{leaked}");
}

#[test]
fn a_stream_leaves_a_nic_that_resets_and_comes_back_to_it() {
    for (device, first_event, refuses_destroys, standby) in [
        ("soft0", FirstEvent::None, true, "soft1 -> soft2"),
        ("soft2", FirstEvent::None, false, "soft0 -> soft3"),
        ("soft0", FirstEvent::QpFatal, false, "soft1 -> soft2"),
        ("soft2", FirstEvent::QpFatal, true, "soft0 -> soft3"),
        ("soft2", FirstEvent::PortError, true, "soft0 -> soft3"),
    ] {
        quick(Topology::roce(4)).run(|rig, net| {
            let (pair, idle) = (net.pair(0, 2)?, net.pair(0, 2)?);
            let (source, target) = rig.allocate_both(&idle, Memory::DmaBuf, SIZE)?;
            deliver(&idle, &source, &target, SIZE, 1)?;
            let (contexts, is_over) = (rig.verbs.live().contexts, AtomicBool::new(false));
            rig.fabric.links().for_each(|link| link.set_delay(Duration::from_micros(100)));
            let reset =
                rig.fabric.link(device).reset(ResetStyle { first_event, refuses_destroys, renames: true });
            thread::scope(|scope| {
                scope.spawn(|| {
                    // The second reset shows that the new context's events are watched.
                    for _ in 0..2 {
                        reset.run();
                        await_path(standby);
                        reset.finish();
                        await_path("soft0 -> soft2");
                    }
                    is_over.store(true, SeqCst);
                });
                while !is_over.load(SeqCst) {
                    pair.stream(Plan::mixed(20, SIZE)).unwrap();
                }
            });
            deliver(&idle, &source, &target, SIZE, 2)?;
            assert_eq!(count_warnings(&[device, "fatal error and is not used"]), 2);
            drop((source, target));
            pair.close()?;
            idle.close()?;
            eventually("the close of the dead contexts", || rig.verbs.live().contexts == contexts);
            assert_nothing_leaked();
            Ok(())
        });
    }
}

#[test]
fn the_only_nic_is_waited_for() {
    quick(Topology::roce(1)).run(|rig, net| {
        let (pair, reset) = (net.pair(0, 0)?, rig.fabric.link("soft0").reset(HARSH));
        let (source, target) = rig.allocate_both(&pair, Memory::Gpu, SIZE)?;
        deliver(&pair, &source, &target, SIZE, 1)?;
        rig.fabric.link("soft0").set_delay(TIMEOUT);
        source.fill(0..SIZE, 2);
        let receive = pair.recv.recv(target.all(), 0)?;
        reset.run();
        eventually("the outage", || sessions().iter().all(|session| session["waiting_for"] == "path"));
        let (late_source, late_target) = rig.allocate_both(&pair, Memory::DmaBuf, SIZE)?;
        rig.fabric.link("soft0").set_delay(Duration::ZERO);
        reset.finish();
        finish(&[pair.send.send(source.all(), 0)?, receive])?;
        finish(&pair.recv.iflush(&[target.all()])?)?;
        target.verify(0..SIZE, 2)?;
        deliver(&pair, &late_source, &late_target, SIZE, 3)
    });
}

#[test]
fn an_idle_connection_does_not_take_a_quick_reset_for_a_flap() {
    quick(Topology::infiniband(1)).set("NCCL_KEEL_STALL_MSEC", 60_000).run(|rig, net| {
        let (pair, reset) = (net.pair(0, 0)?, rig.fabric.link("soft0").reset(HARSH));
        reset.run();
        reset.finish();
        eventually("new QPs", || sessions().iter().all(|session| session["recoveries"] != 0));
        pair.transfer(SIZE, 1)
    });
}

#[test]
fn a_registration_that_meets_the_reset_succeeds() {
    for memory in Memory::ALL {
        quick(Topology::infiniband(4)).run(|rig, net| {
            let pair = net.pair(0, net.fuse(&[2, 3])?)?;
            let source = memory.allocate(&pair.send, SIZE, false)?;
            let reset = rig.fabric.link("soft3").reset(HARSH);
            let target = between_eio_and_event(rig, reset, || memory.allocate(&pair.recv, SIZE, true))?;
            (1..4).try_for_each(|seed| deliver(&pair, &source, &target, SIZE, seed))
        });
    }
}

#[test]
fn a_connect_that_meets_the_reset_takes_another_nic() {
    for (device, path) in [("soft0", "soft1 -> soft2"), ("soft2", "soft0 -> soft3")] {
        quick(Topology::infiniband(4)).run(|rig, net| {
            let reset = rig.fabric.link(device).reset(HARSH);
            let pair = thread::scope(|scope| {
                reset.begin();
                scope.spawn(|| {
                    thread::sleep(Duration::from_millis(100));
                    reset.tear_down();
                });
                net.pair(0, 2)
            })?;
            await_path(path);
            pair.transfer(SIZE, 1)
        });
    }
}

#[test]
fn a_buffer_under_an_open_receive_is_given_back_only_once_the_qps_are_gone() {
    // The event counts as proof of that even if it is not to end anything by itself.
    for heeds_events in [1, 0] {
        case().set("NCCL_IB_RETURN_ASYNC_EVENTS", heeds_events).run(|rig, net| {
            let pair = net.pair(0, 2)?;
            let target = pair.recv.allocate(SIZE)?;
            let _receive = pair.recv.recv(target.all(), 0)?;
            between_eio_and_event(rig, rig.fabric.link("soft2").reset(HARSH), || target.deregister())?;
            pair.close()?;
            assert_nothing_leaked();
            Ok(())
        });
    }
}
