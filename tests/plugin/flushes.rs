//! The loopback QP that the receivers on a NIC share.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use softverbs_control::{CallFault, WorkFault};

use crate::rig::*;

const SIZE: usize = 4096;
// Values of `ibv_wc_status`.
const FLUSHED: u32 = 5;
const REMOTE_ACCESS: u32 = 10;

/// A connection to GPU memory that has flushed once. Fields drop in this order.
struct Connection {
    source: Registration,
    target: Registration,
    pair: Pair,
}

impl Connection {
    fn new(rig: &Rig, pair: Pair) -> Result<Self> {
        let (source, target) = rig.allocate_both(&pair, Memory::Gpu, SIZE)?;
        deliver(&pair, &source, &target, SIZE, 0)?;
        Ok(Self { source, target, pair })
    }

    fn deliver(&self, seed: u64) -> Result<()> {
        deliver(&self.pair, &self.source, &self.target, SIZE, seed)
    }

    /// Moves a message that stays invisible until it is flushed.
    fn receive(&self, seed: u64) -> Result<()> {
        self.source.fill(0..SIZE, seed);
        finish(&begin(&self.pair, &self.source, &self.target, SIZE)?).map(drop)
    }

    fn flush(&self) -> Result<Request> {
        Ok(self.pair.recv.iflush(&[self.target.all()])?.expect("GPU memory is flushed"))
    }
}

fn connections(rig: &Rig, net: &Net, count: usize) -> Result<Vec<Connection>> {
    (0..count).map(|_| Connection::new(rig, net.pair(0, 1)?)).collect()
}

/// The device of each QP that is connected to itself.
fn loopback_qps(rig: &Rig) -> Vec<String> {
    let qps = rig.verbs.qps().into_iter().filter(|qp| qp.dest_qp_num == qp.qp_num);
    let mut devices: Vec<_> = qps.map(|qp| qp.device).collect();
    devices.sort();
    devices
}

fn fail_read(rig: &Rig, nth: u64, status: u32) {
    rig.verbs.inject_work(WorkFault { nth, status, device: None, opcode: Some(Opcode::Read) });
}

fn recoveries() -> u64 {
    sessions().iter().map(|session| session["recoveries"].as_u64().unwrap()).sum()
}

#[test]
fn receivers_share_one_qp_on_each_nic_which_goes_with_the_last_of_them() {
    case().run(|rig, net| {
        let mut plain = connections(rig, net, 20)?;
        let fused = Connection::new(rig, net.pair(net.fuse(&[2, 3])?, net.fuse(&[0, 1])?)?)?;
        assert_eq!(loopback_qps(rig), ["soft0", "soft1"]);
        eventually("the end of the probes", || rig.verbs.live().qps == 2 * 20 + 4 + 2);

        // The first one made the QP.
        let (last, created) = (plain.pop().unwrap(), rig.verbs.calls(Verb::CreateQp));
        drop((plain, fused));
        last.deliver(1)?;
        assert_eq!((loopback_qps(rig), rig.verbs.calls(Verb::CreateQp)), (vec!["soft1".into()], created));
        Ok(())
    });
}

#[test]
fn more_flushes_than_the_queue_holds_finish_whichever_is_tested() {
    for max_qp_wr in [8, 32_768] {
        case_on(Topology::infiniband(2).each_device(|_, device| device.max_qp_wr = max_qp_wr)).run(
            |rig, net| {
                let all = connections(rig, net, 12)?;
                all.iter().try_for_each(|connection| connection.receive(1))?;
                let (created, mut flushes) = (rig.verbs.calls(Verb::CreateQp), Vec::new());
                for connection in &all {
                    flushes.push((0..32).map(|_| connection.flush()).collect::<Result<Vec<_>>>()?);
                }
                for (connection, flushes) in all.iter().zip(&flushes).rev() {
                    finish(flushes)?;
                    connection.target.verify(0..SIZE, 1)?;
                }
                assert_eq!(rig.verbs.calls(Verb::CreateQp), created, "a post was refused");
                Ok(())
            },
        );
    }
}

#[test]
fn a_bad_key_fails_only_its_own_comm() {
    // Whoever polls first sees the failure.
    for order in [[0, 1, 2], [1, 2, 0], [2, 0, 1]] {
        case().run(|rig, net| {
            let all = connections(rig, net, 4)?;
            all.iter().try_for_each(|connection| connection.receive(1))?;
            fail_read(rig, 2, REMOTE_ACCESS);
            let flushes = [all[0].flush()?, all[1].flush()?, all[2].flush()?];
            for at in order {
                if at == 1 {
                    refused(flushes[at].wait_for(TIMEOUT), Code::REMOTE_ERROR, &["IBV_WR_RDMA_READ", "ACS"]);
                } else {
                    flushes[at].wait_for(TIMEOUT)?;
                    all[at].target.verify(0..SIZE, 1)?;
                }
            }
            // This one was idle.
            all[3].flush()?.wait_for(TIMEOUT)?;
            all[3].target.verify(0..SIZE, 1)?;
            all[0].deliver(2)?;
            assert_eq!((recoveries(), loopback_qps(rig)), (0, vec!["soft1".into()]));
            Ok(())
        });
    }
}

#[test]
fn a_failure_that_names_no_read_is_nobodys_and_a_worker_replaces_the_qp() {
    let faults: [fn(&Rig); 3] = [
        |rig| fail_read(rig, 1, FLUSHED),
        |rig| rig.verbs.fail_call(Verb::PostSend, 2, libc::EIO),
        |rig| rig.verbs.fail_call(Verb::PollCq, 1, libc::EIO),
    ];
    for fault in faults {
        case().run(|rig, net| {
            let all = connections(rig, net, 3)?;
            all.iter().try_for_each(|connection| connection.receive(1))?;
            // Only the flushes post and poll from now on.
            let (sends, receivers): (Vec<_>, Vec<_>) =
                all.into_iter().map(|it| ((it.source, it.pair.send), (it.target, it.pair.recv))).unzip();
            drop(sends);
            eventually("the end of the data QPs", || rig.verbs.live().qps == 1);
            for verb in [Verb::CreateQp, Verb::DestroyQp] {
                let delay = Duration::from_millis(1);
                rig.verbs.inject_call(CallFault { delay, ..CallFault::next(verb) });
            }
            fault(rig);
            let flush = |(target, recv): &(Registration, keel_driver::RecvComm)| recv.iflush(&[target.all()]);
            finish(receivers.iter().map(flush).collect::<Result<Vec<_>>>()?.iter().flatten())?;
            receivers.iter().try_for_each(|(target, _)| target.verify(0..SIZE, 1))?;
            eventually("the end of the failed QP", || rig.verbs.live().qps == 1);
            assert_eq!(rig.verbs.clear_faults(), 0);
            let calls = rig.verbs.slow_calls();
            let is_worker = |thread: &str| thread.starts_with("keel-") && thread != "keel-service";
            assert!(calls.len() >= 2 && calls.iter().all(|call| is_worker(&call.thread)), "{calls:?}");
            Ok(())
        });
    }
}

#[test]
fn a_comm_that_keeps_breaking_the_qp_is_found_on_one_of_its_own() {
    case().set("NCCL_KEEL_RECOVERY", 0).run(|rig, net| {
        let all = connections(rig, net, 2)?;
        (1..=3).for_each(|nth| fail_read(rig, nth, FLUSHED));
        refused(all[0].flush()?.wait_for(TIMEOUT), Code::REMOTE_ERROR, &["IBV_WC_WR_FLUSH_ERR"]);
        assert_eq!(rig.verbs.clear_faults(), 0);
        all[1].deliver(1)
    });
}

#[test]
fn deregistering_under_a_read_that_hangs_stops_it_and_spares_other_flushes() {
    case().run(|rig, net| {
        let mut all = connections(rig, net, 2)?;
        let (leaving, staying) = (all.remove(0), all.remove(0));
        staying.receive(1)?;
        let silent = rig.verbs.qps().into_iter().find(|qp| qp.dest_qp_num == qp.qp_num).unwrap();
        fail_read(rig, 1, WorkFault::NO_ANSWER);
        let (hanging, flush) = (leaving.flush()?, staying.flush()?);
        assert!(hanging.test()?.is_none() && flush.test()?.is_none());
        leaving.target.deregister()?;
        assert!(!rig.verbs.qps().contains(&silent), "the read can still reach the memory");
        flush.wait_for(TIMEOUT)?;
        staying.target.verify(0..SIZE, 1)?;
        staying.deliver(2)
    });
}

#[test]
fn a_connection_with_only_a_flush_open_moves_before_an_idle_one() {
    case().run(|rig, net| {
        let _idle = net.pair(0, 2)?;
        let connection = Connection::new(rig, net.pair(0, 2)?)?;
        connection.receive(1)?;
        fail_read(rig, 1, WorkFault::NO_ANSWER);
        let flush = connection.flush()?;
        rig.fabric.link("soft2").down();
        flush.wait_for(TIMEOUT)?;
        connection.deliver(2)?;
        assert_eq!(sessions().iter().filter(|end| end["state"] == "running" && end["epoch"] == 0).count(), 2);
        Ok(())
    });
}

#[test]
fn a_final_flush_replaces_a_qp_that_does_not_answer() {
    case().run(|rig, net| {
        let connection = Connection::new(rig, net.pair(0, 2)?)?;
        connection.receive(1)?;
        // An open receive, so that it has to move.
        let spare = connection.pair.recv.allocate(SIZE)?;
        let _open = connection.pair.recv.recv(spare.all(), 0)?;
        fail_read(rig, 1, WorkFault::NO_ANSWER);
        rig.fabric.link("soft2").down();
        await_path("soft0 -> soft3");
        assert_eq!(rig.verbs.clear_faults(), 0);
        connection.target.verify(0..SIZE, 1)
    });
}

#[test]
fn leaving_with_a_flush_untested_keeps_the_qp() {
    case().run(|rig, net| {
        let mut all = connections(rig, net, 2)?;
        let (leaving, created) = (all.remove(0), rig.verbs.calls(Verb::CreateQp));
        all[0].receive(1)?;
        let (_untested, flush) = (leaving.flush()?, all[0].flush()?);
        // An open receive makes the deregistration fence at once.
        let _open = leaving.pair.recv.recv(leaving.target.all(), 0)?;
        leaving.target.deregister()?;
        leaving.pair.close()?;
        flush.wait_for(TIMEOUT)?;
        assert_eq!(rig.verbs.calls(Verb::CreateQp), created);
        all[0].target.verify(0..SIZE, 1)
    });
}

#[test]
fn threads_flush_through_one_qp_while_it_fails_under_them() {
    case().run(|rig, net| {
        let fused = Connection::new(rig, net.pair(net.fuse(&[2, 3])?, net.fuse(&[0, 1])?)?)?;
        let mut all = connections(rig, net, 2)?;
        all.push(fused);
        [100, 700, 1500].into_iter().for_each(|nth| fail_read(rig, nth, FLUSHED));
        let start = Barrier::new(all.len());
        let run = |connection: &Connection| {
            start.wait();
            (1..=100).try_for_each(|seed| {
                connection.receive(seed)?;
                let flushes = (0..8).map(|_| connection.flush()).collect::<Result<Vec<_>>>()?;
                flushes[0].wait_for(TIMEOUT)?;
                connection.target.verify(0..SIZE, seed)?;
                finish(&flushes[1..]).map(drop)
            })
        };
        thread::scope(|scope| {
            for connection in &all {
                scope.spawn(|| run(connection).unwrap());
            }
        });
        assert_eq!((rig.verbs.clear_faults(), recoveries()), (0, 0));
        Ok(())
    });
}

#[test]
fn iflush_and_test_return_while_another_comm_is_inside_the_qp() {
    case().run(|rig, net| {
        let all = connections(rig, net, 2)?;
        all.iter().try_for_each(|connection| connection.receive(1))?;
        let link = rig.fabric.link("soft1");
        link.set_cost(Verb::PostSend, TIMEOUT);
        let flushes = thread::scope(|scope| {
            let held = scope.spawn(|| all[0].flush());
            let start = Instant::now();
            while rig.verbs.slow_calls().is_empty() {
                assert!(start.elapsed() < TIMEOUT, "the first flush was never posted");
                thread::yield_now();
            }
            let flush = all[1].flush()?;
            assert!(flush.test()?.is_none() && !held.is_finished());
            link.set_cost(Verb::PostSend, Duration::ZERO);
            Ok([held.join().unwrap()?, flush])
        })?;
        finish(&flushes)?;
        all.iter().try_for_each(|connection| connection.target.verify(0..SIZE, 1))
    });
}
