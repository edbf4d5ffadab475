//! The verbs calls of a receiver's move, and the CQ that it keeps on its primary NIC to save two of them.

use std::time::Duration;

use softverbs_control::CallFault;

use crate::rig::*;

const SIZE: usize = 4096;
const SLOW: Duration = Duration::from_secs(1);
const PRIMARY: &str = "soft2";
const STANDBY: &str = "soft3";
/// The calls that make, change or destroy an object.
const OBJECT_VERBS: [Verb; 10] = {
    use Verb::*;
    [AllocPd, DeallocPd, RegMr, RegDmabufMr, DeregMr, CreateCq, DestroyCq, CreateQp, ModifyQp, DestroyQp]
};
const QUERIES: [Verb; 6] = {
    use Verb::*;
    [QueryPort, QueryGid, QueryGidEx, QueryGidTable, QueryPkey, QueryQp]
};

/// Connections into GPU buffers of their own on the primary NIC, which have flushed.
struct Receivers<'a> {
    rig: &'a Rig,
    connections: Vec<((Registration, Registration), Pair)>,
}

impl<'a> Receivers<'a> {
    fn new(rig: &'a Rig, net: &Net, count: u64) -> Result<Self> {
        let connect = |_| {
            let pair = net.pair(0, 2)?;
            Ok((rig.allocate_both(&pair, Memory::Gpu, SIZE)?, pair))
        };
        let receivers = Self { rig, connections: (0..count).map(connect).collect::<Result<_>>()? };
        receivers.deliver();
        // softverbs counts apart the calls that have a cost, which leaves the senders' out.
        for device in [PRIMARY, STANDBY] {
            for verb in OBJECT_VERBS.into_iter().chain(QUERIES) {
                rig.fabric.link(device).set_cost(verb, Duration::from_nanos(1));
            }
        }
        Ok(receivers)
    }

    fn deliver(&self) {
        let seed = self.rig.verbs.calls(Verb::PostSend);
        for ((source, target), pair) in &self.connections {
            deliver(pair, source, target, SIZE, seed).unwrap();
        }
    }

    /// Takes the primary's port down or up, and keeps traffic going until all run on `device`.
    fn move_to(&self, device: &str) {
        let link = self.rig.fabric.link(PRIMARY);
        if device == PRIMARY {
            link.up()
        } else {
            link.down()
        }
        eventually("the move", || {
            self.deliver();
            sessions().iter().all(|session| text(&session["path"]).contains(device))
        });
        self.deliver();
    }

    fn await_no_qp_on(&self, device: &str) {
        eventually("the end of the old QPs", || !self.rig.devices_in_use().iter().any(|used| used == device));
    }

    /// The calls so far on the receivers' NICs.
    fn calls(&self, verbs: &[Verb]) -> u64 {
        let all = self.rig.verbs.slow_calls();
        all.iter().filter(|calls| verbs.contains(&calls.verb)).map(|calls| calls.delayed).sum()
    }

    #[track_caller]
    fn assert_moved_twice(&self) {
        assert!(sessions().iter().all(|session| session["recoveries"] == 2), "{}", snapshot());
    }
}

fn quick_failback(topology: Topology) -> Case {
    case_on(topology).set("NCCL_KEEL_FAILBACK_MSEC", 50)
}

fn flushing_late() -> Case {
    quick_failback(Topology::infiniband(4).each_device(|_, device| device.flushes_late = true))
}

/// Each way takes 6 calls for the QP, 1 for the standby's CQ and 1 for its MR. What all the receivers share, such as
/// probes and loopback QPs, must come to less than one more call for each.
#[test]
fn a_gpu_receiver_fails_over_and_back_with_8_calls_each_way() {
    const COUNT: u64 = 128;
    quick_failback(Topology::infiniband(4)).run(|rig, net| {
        let receivers = Receivers::new(rig, net, COUNT)?;
        for (from, to) in [(PRIMARY, STANDBY), (STANDBY, PRIMARY)] {
            let before = [receivers.calls(&OBJECT_VERBS), receivers.calls(&QUERIES)];
            receivers.move_to(to);
            receivers.await_no_qp_on(from);
            let calls = receivers.calls(&OBJECT_VERBS) - before[0];
            let queries = receivers.calls(&QUERIES) - before[1];
            eprintln!("to {to}: {calls} calls and {queries} queries");
            assert!((1..=8).contains(&(calls / COUNT)) && queries < COUNT, "{:?}", rig.verbs.slow_calls());
        }
        Ok(())
    });
}

#[test]
fn completions_that_a_destroyed_qp_left_in_a_cq_do_not_reach_the_next() {
    const COUNT: u64 = 16;
    flushing_late().run(|rig, net| {
        let receivers = Receivers::new(rig, net, COUNT)?;
        receivers.move_to(STANDBY);
        receivers.await_no_qp_on(PRIMARY);
        let before = receivers.calls(&[Verb::CreateCq]);
        receivers.move_to(PRIMARY);
        assert!(receivers.calls(&[Verb::CreateCq]) - before < COUNT, "the CQs were not reused");
        receivers.assert_moved_twice();
        Ok(())
    });
}

#[test]
fn a_cq_is_not_reused_while_its_last_qp_exists() {
    flushing_late().run(|rig, net| {
        let receivers = Receivers::new(rig, net, 1)?;
        let on_primary = |qp: &softverbs_control::QpInfo| qp.device == PRIMARY && qp.dest_qp_num != qp.qp_num;
        eventually("the end of the probes", || {
            rig.verbs.qps().iter().filter(|qp| on_primary(qp)).count() == 1
        });
        let old = rig.verbs.qps().into_iter().find(on_primary).unwrap().qp_num;
        let exists = || rig.verbs.qps().iter().any(|qp| qp.qp_num == old);

        let slow = CallFault { delay: SLOW, ..CallFault::next(Verb::DestroyQp) };
        rig.verbs.inject_call(CallFault { device: Some(PRIMARY.into()), ..slow });
        receivers.move_to(STANDBY);
        receivers.move_to(PRIMARY);
        receivers.await_no_qp_on(STANDBY);
        let live = rig.verbs.live();
        assert!(live.cqs >= live.qps, "two QPs share a CQ: {live:?}");
        eventually("the end of the old QP", || !exists());
        receivers.deliver();
        receivers.assert_moved_twice();
        Ok(())
    });
}

#[test]
fn the_last_receiver_to_leave_a_nic_does_not_wait_for_its_loopback_qp() {
    case().run(|rig, net| {
        let receivers = Receivers::new(rig, net, 1)?;
        eventually("the end of the probes", || rig.verbs.live().qps == 3);
        rig.fabric.link(PRIMARY).set_cost(Verb::DestroyQp, 2 * TIMEOUT);
        receivers.move_to(STANDBY);
        assert_eq!(rig.verbs.qps().iter().filter(|qp| qp.device == PRIMARY).count(), 2);
        // The close must wait for both.
        rig.fabric.link(PRIMARY).set_cost(Verb::DestroyQp, SLOW);
        Ok(())
    });
}

/// Only a drain shows that a CQ still works.
#[test]
fn the_cq_of_a_qp_that_did_not_drain_is_not_kept() {
    for drains in [true, false] {
        quick_failback(Topology::infiniband(4)).run(|rig, net| {
            let receivers = Receivers::new(rig, net, 1)?;
            if !drains {
                let refusal = CallFault { errno: Some(libc::EIO), ..CallFault::next(Verb::ModifyQp) };
                rig.verbs.inject_call(CallFault { device: Some(PRIMARY.into()), ..refusal });
            }
            receivers.move_to(STANDBY);
            receivers.await_no_qp_on(PRIMARY);
            eventually("a CQ for each QP, and one if kept", || {
                let live = rig.verbs.live();
                live.cqs == live.qps + u32::from(drains)
            });
            // The rig checks that a close on the standby leaves nothing.
            Ok(())
        });
    }
}
