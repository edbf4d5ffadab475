//! Failed completions and asynchronous events.

use keel_driver::poll_until;
use softverbs_control::WorkFault;

use crate::rig::*;

// Values of `ibv_wc_status`.
const LOCAL_PROTECTION: u32 = 4;
const FLUSHED: u32 = 5;
const REMOTE_ACCESS: u32 = 10;
const RETRY_EXCEEDED: u32 = 12;

fn fail_on(rig: &Rig, device: &str, opcode: Opcode, nth: u64, status: u32) {
    rig.verbs.inject_work(WorkFault { nth, status, device: Some(device.into()), opcode: Some(opcode) });
}

fn host() -> String {
    nix::unistd::gethostname().unwrap().into_string().unwrap()
}

fn recoveries() -> Vec<u64> {
    sessions().iter().map(|session| session["recoveries"].as_u64().unwrap()).collect()
}

#[test]
fn a_protection_error_is_fatal_at_both_ends_with_the_acs_hint() {
    for status in [LOCAL_PROTECTION, REMOTE_ACCESS] {
        case().run(|rig, net| {
            let (pair, bystander) = (net.pair(0, 1)?, net.pair(0, 1)?);
            let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 4096)?;
            let created = rig.verbs.calls(Verb::CreateQp);
            fail_on(rig, "soft0", Opcode::WriteWithImmediate, 1, status);
            for request in begin(&pair, &source, &target, 4096)? {
                refused(
                    request.wait_for(TIMEOUT),
                    Code::REMOTE_ERROR,
                    &[&format!("status {status}"), "ACS", "IOMMU"],
                );
                assert_eq!(request.test().unwrap_err().code(), Some(Code::REMOTE_ERROR));
            }
            assert!(pair.send.isend(source.all(), 0).is_err() && pair.recv.recv(target.all(), 0).is_err());
            assert_eq!(
                (rig.verbs.calls(Verb::CreateQp), count_warnings(&[])),
                (created, 0),
                "retried, or said again"
            );
            bystander.transfer(4096, 1)
        });
    }
}

#[test]
fn a_protection_error_that_only_the_fence_sees_is_fatal() {
    // Nothing tests the send, so the port's event nearly always comes before a tick takes the completion.
    for status in [LOCAL_PROTECTION, REMOTE_ACCESS].repeat(2) {
        case().run(|rig, net| {
            let pair = net.pair(0, 2)?;
            let (source, target) = rig.allocate_both(&pair, Memory::Host, 4096)?;
            deliver(&pair, &source, &target, 4096, 1)?;
            fail_on(rig, "soft0", Opcode::WriteWithImmediate, 1, status);
            let [send, receive] = begin(&pair, &source, &target, 4096)?;
            rig.fabric.link("soft0").down();
            for request in [receive, send] {
                refused(request.wait_for(TIMEOUT), Code::REMOTE_ERROR, &[&format!("status {status}"), "ACS"]);
            }
            Ok(())
        });
    }
}

#[test]
fn a_protection_error_in_a_flush_is_fatal_at_both_ends() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 4096)?;
        fail_on(rig, "soft1", Opcode::Read, 1, LOCAL_PROTECTION);
        refused(deliver(&pair, &source, &target, 4096, 1), Code::REMOTE_ERROR, &["ACS"]);
        refused(
            poll_until("isend", TIMEOUT, || pair.send.isend(source.all(), 0)),
            Code::REMOTE_ERROR,
            &["ACS"],
        );
        Ok(())
    });
}

#[test]
fn a_link_error_in_data_or_credits_is_recovered() {
    for status in [RETRY_EXCEEDED, FLUSHED] {
        for (device, opcode) in
            [("soft0", Opcode::WriteWithImmediate), ("soft0", Opcode::Write), ("soft1", Opcode::Write)]
        {
            case().run(|rig, net| {
                let pair = net.pair(0, 1)?;
                fail_on(rig, device, opcode, 20, status);
                pair.stream(Plan::mixed(300, 30_000))?;
                assert_eq!((rig.verbs.clear_faults(), recoveries()), (0, vec![1, 1]));
                warned(&["fault:", &format!("{device}@{} reported", host()), &format!("status {status}")]);
                Ok(())
            });
        }
    }
}

#[test]
fn a_failed_completion_is_told_with_its_status_opcode_qp_and_gids() {
    for (device, opcode, name, gids) in [
        ("soft0", Opcode::Write, "IBV_WR_RDMA_WRITE", [1, 2]),
        ("soft0", Opcode::WriteWithImmediate, "IBV_WR_RDMA_WRITE_WITH_IMM", [1, 2]),
        ("soft1", Opcode::Write, "IBV_WR_RDMA_WRITE", [2, 1]),
        ("soft1", Opcode::Read, "IBV_WR_RDMA_READ", [2, 2]),
    ] {
        case_on(Topology::roce(2)).set("NCCL_IB_ADAPTIVE_ROUTING", 1).run(|rig, net| {
            let pair = net.pair(0, 1)?;
            let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 30_000)?;
            let work = rig.work_of(|| deliver(&pair, &source, &target, 30_000, 1))?;
            let is_like = |work: &&WorkRecord| work.device == device && work.opcode == opcode;
            let (qp, [local, remote]) = (work.iter().rfind(is_like).unwrap().qp_num, gids);
            fail_on(rig, device, opcode, 1, REMOTE_ACCESS);
            let told = [
                format!("{device}@{} reported IBV_WC_REM_ACCESS_ERR", host()),
                format!("for {name} on QP {qp}, local GID ::ffff:10.0.0.{local}, remote GID ::ffff:10.0.0.{remote}."),
            ];
            refused(deliver(&pair, &source, &target, 30_000, 2), Code::REMOTE_ERROR, &[&told[0], &told[1]]);
            Ok(())
        });
    }
}

#[test]
fn a_link_error_in_a_flush_is_recovered_and_the_data_shows() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 4096)?;
        fail_on(rig, "soft1", Opcode::Read, 1, RETRY_EXCEEDED);
        (1..4).try_for_each(|seed| deliver(&pair, &source, &target, 4096, seed))?;
        assert_eq!((rig.verbs.clear_faults(), recoveries()), (0, vec![1, 1]));
        Ok(())
    });
}

#[test]
fn flushes_that_keep_failing_are_held_against_their_own_rail() {
    for (failing, healthy) in [("soft2", "soft3"), ("soft3", "soft2")] {
        case().set("NCCL_KEEL_FAILBACK_MSEC", 60_000).run(|rig, net| {
            let pair = net.pair(net.fuse(&[0, 1])?, net.fuse(&[2, 3])?)?;
            let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 4096)?;
            deliver(&pair, &source, &target, 4096, 1)?;
            let is_in_use = |nic| text(&sessions()[0]["path"]).contains(nic);
            // A rail is blamed once an epoch fails soon after it began.
            for count in (1..10).take_while(|_| is_in_use(failing) && is_in_use(healthy)) {
                fail_on(rig, failing, Opcode::Read, 1, RETRY_EXCEEDED);
                finish(&pair.recv.iflush(&[target.all()])?)?;
                eventually("the recovery", || recoveries() == [count, count]);
            }
            assert!(is_in_use(healthy) && !is_in_use(failing), "{}", sessions()[0]["path"]);
            Ok(())
        });
    }
}

#[test]
fn with_recovery_off_a_link_error_fails_both_ends() {
    case().set("NCCL_KEEL_RECOVERY", 0).run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Host, 64)?;
        fail_on(rig, "soft0", Opcode::WriteWithImmediate, 1, RETRY_EXCEEDED);
        for request in begin(&pair, &source, &target, 64)? {
            refused(request.wait_for(TIMEOUT), Code::REMOTE_ERROR, &["status 12", "NCCL_KEEL_RECOVERY=0"]);
        }
        Ok(())
    });
}

#[test]
fn a_dead_device_is_left_by_old_and_new_connections() {
    for (device, path) in [("soft0", "soft1 -> soft2"), ("soft2", "soft0 -> soft3")] {
        case().run(|rig, net| {
            let pair = net.pair(0, 2)?;
            let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 4096)?;
            deliver(&pair, &source, &target, 4096, 1)?;
            rig.fabric.link(device).kill_device();
            deliver(&pair, &source, &target, 4096, 2)?;
            eventually("the warning", || {
                count_warnings(&[device, "fatal error and is not used any more"]) == 1
            });
            let later = net.pair(0, 2)?;
            await_path(path);
            later.transfer(4096, 3)
        });
    }
}

#[test]
fn unknown_and_harmless_events_disturb_nothing() {
    case().run(|rig, net| {
        let (pair, _witness) = (net.pair(0, 1)?, net.pair(2, 2)?);
        // LID, P_Key and subnet manager changes that change nothing, and events of newer kernels.
        for kind in [11, 12, 13, 17, 18, 20, 999] {
            ["soft0", "soft1"].iter().for_each(|device| rig.fabric.link(device).raise_event(kind));
        }
        // Events are taken in order, so once this one has been, all have.
        rig.fabric.link("soft2").down();
        eventually("the last event", || recoveries()[2..] == [1, 1]);
        pair.stream(Plan::mixed(100, 10_000))?;
        assert_eq!(recoveries()[..2], [0, 0]);
        Ok(())
    });
}
