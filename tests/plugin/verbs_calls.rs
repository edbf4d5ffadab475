//! How often a message calls `ibv_post_send` and `ibv_poll_cq`. Each post is a doorbell on a NIC.

use softverbs_control::{MrInfo, WorkFault};

use crate::rig::*;

const KIB: usize = 1024;
const ROUNDS: usize = 15;
const QPS: &str = "NCCL_IB_QPS_PER_CONNECTION";
const SPLIT: (&str, &str) = ("NCCL_IB_SPLIT_DATA_ON_QPS", "1");
const RETRY_EXCEEDED: u32 = 12;

#[derive(Clone, Copy)]
struct Shape {
    settings: &'static [(&'static str, &'static str)],
    size: usize,
    group: usize,
    memory: Memory,
    is_fused: bool,
}

const BULK: Shape = Shape { settings: &[], size: 128 * KIB, group: 1, memory: Memory::Host, is_fused: false };
const GROUP: Shape = Shape { size: 16 * KIB, group: 8, ..BULK };

impl Shape {
    fn run(self, body: impl FnOnce(&Rig, &Pair, &(Registration, Registration)) -> Result<()>) {
        case().set_all(self.settings).run(|rig, net| {
            let pair = if self.is_fused {
                net.pair(net.fuse(&[0, 1])?, net.fuse(&[2, 3])?)?
            } else {
                net.pair(0, 1)?
            };
            let buffers = rig.allocate_both(&pair, self.memory, self.size * self.group)?;
            body(rig, &pair, &buffers)
        });
    }

    fn receive(self, pair: &Pair, target: &Registration) -> Result<Request> {
        let buffer = |tag: usize| (target.slice(tag * self.size..(tag + 1) * self.size), tag as i32);
        pair.recv.recv_group(&(0..self.group).map(buffer).collect::<Vec<_>>())
    }

    fn send(self, pair: &Pair, source: &Registration, tag: usize) -> Result<Request> {
        pair.send.send(source.slice(tag * self.size..(tag + 1) * self.size), tag as i32)
    }

    /// One receive with its sends, in the order of NCCL's calls.
    fn exchange(self, pair: &Pair, (source, target): &(Registration, Registration)) -> Result<()> {
        let receive = self.receive(pair, target)?;
        let sends = (0..self.group).map(|tag| self.send(pair, source, tag)).collect::<Result<Vec<_>>>()?;
        assert_eq!(finish([&receive])?, [vec![self.size; self.group]]);
        finish(&pair.recv.iflush(&[target.all()])?)?;
        finish(&sends).map(drop)
    }
}

/// The counts are those of NCCL 2.32.3's own transport, or lower.
#[test]
fn each_shape_takes_a_fixed_number_of_posts_and_polls() {
    for (shape, posts_and_polls) in [
        (Shape { size: 8, ..BULK }, [2, 2]),
        (BULK, [2, 2]),
        (Shape { size: 4096 * KIB + 1, ..BULK }, [2, 2]),
        (Shape { settings: &[("NCCL_IB_ADAPTIVE_ROUTING", "0")], ..BULK }, [2, 2]),
        (Shape { memory: Memory::Gpu, ..BULK }, [3, 3]),
        (Shape { settings: &[(QPS, "16")], ..BULK }, [2, 2]),
        (Shape { settings: &[(QPS, "4"), SPLIT], ..BULK }, [5, 2]),
        (Shape { is_fused: true, ..BULK }, [3, 4]),
        (GROUP, [2, 2]),
        (Shape { settings: &[(QPS, "4")], ..GROUP }, [2, 2]),
    ] {
        shape.run(|rig, pair, buffers| {
            let calls = || [Verb::PostSend, Verb::PollCq].map(|verb| rig.verbs.calls(verb));
            let mut rounds = Vec::new();
            for _ in 0..ROUNDS {
                let before = calls();
                shape.exchange(pair, buffers)?;
                rounds.push([0, 1].map(|verb| calls()[verb] - before[verb]));
            }
            // The first flush waits for its QP, and a tick may poll in any round.
            rounds.sort();
            assert_eq!(rounds[ROUNDS / 2], posts_and_polls, "{rounds:?}");
            Ok(())
        });
    }
}

#[test]
fn a_send_that_is_tested_does_not_wait_for_the_rest_of_its_group() {
    GROUP.run(|_, pair, (source, target)| {
        let receive = GROUP.receive(pair, target)?;
        for tag in 0..GROUP.group {
            let send = GROUP.send(pair, source, tag)?;
            assert!((0..100).any(|_| send.test().unwrap().is_some()));
        }
        finish([&receive]).map(drop)
    });
}

#[test]
fn a_group_outlives_a_fault_at_any_work_request_of_its_chain() {
    GROUP.run(|rig, pair, buffers| {
        for nth in [1, 2, 7, 16] {
            let bytes = 0..GROUP.size * GROUP.group;
            buffers.0.fill(bytes.clone(), nth);
            rig.verbs.inject_work(WorkFault {
                nth,
                status: RETRY_EXCEEDED,
                device: Some("soft0".into()),
                opcode: None,
            });
            GROUP.exchange(pair, buffers)?;
            assert_eq!(rig.verbs.clear_faults(), 0);
            buffers.1.verify(bytes, nth)?;
        }
        Ok(())
    });
}

#[test]
fn every_empty_write_names_memory_that_its_peer_may_write() {
    const REMOTE_WRITE: u32 = 2;
    let shape = Shape { settings: &[("NCCL_KEEL_STALL_MSEC", "200")], is_fused: true, ..BULK };
    shape.run(|rig, pair, buffers| {
        let empty = Shape { size: 0, ..shape };
        rig.verbs.log_work(true);
        [shape, empty, empty].iter().try_for_each(|shape| shape.exchange(pair, buffers))?;
        // A receiver that waits posts keepalives on every QP.
        let receive = shape.receive(pair, &buffers.1)?;
        let (mut work, qps) = (Vec::new(), rig.verbs.qps());
        eventually("an empty write on every NIC", || {
            work.extend(rig.verbs.take_work_log().into_iter().filter(|work| work.len == 0));
            (0..4).all(|nic| work.iter().any(|work| work.device == format!("soft{nic}")))
        });
        for work in work {
            let own = qps.iter().find(|qp| qp.device == work.device && qp.qp_num == work.qp_num).unwrap();
            let peer =
                qps.iter().find(|qp| qp.qp_num == own.dest_qp_num && qp.dest_qp_num == own.qp_num).unwrap();
            let mrs = rig.verbs.mrs();
            let mr = mrs.iter().find(|mr| mr.device == peer.device && mr.rkey == work.rkey);
            let is_inside = |mr: &MrInfo| (mr.address..mr.address + mr.len).contains(&work.remote_address);
            assert!(mr.is_some_and(|mr| is_inside(mr) && mr.access & REMOTE_WRITE != 0), "{work:?}");
        }
        finish([&shape.send(pair, &buffers.0, 0)?, &receive]).map(drop)
    });
}
