//! What a message asks of verbs, and when. Each `ibv_post_send` is a doorbell on a NIC.

use std::io::{BufRead, BufReader, Write};
use std::ops::Range;
use std::path::Path;

use keel::observe::query;
use keel::observe::sockets::SocketDir;
use keel::observe::trace::{Action, Span};
use keel_driver::profiler;
use softverbs_control::{MrInfo, WorkFault};

use crate::rig::*;

const KIB: usize = 1024;
const MIB: usize = KIB * KIB;
const ROUNDS: usize = 15;
const QPS: &str = "NCCL_IB_QPS_PER_CONNECTION";
const SPLIT: (&str, &str) = ("NCCL_IB_SPLIT_DATA_ON_QPS", "1");
const IN_ORDER: (&str, &str) = ("NCCL_IB_ADAPTIVE_ROUTING", "0");
const RETRY_EXCEEDED: u32 = 12;

#[derive(Clone, Copy)]
struct Shape {
    settings: &'static [(&'static str, &'static str)],
    size: usize,
    group: usize,
    /// By how much each send of a group is shorter than the one before it.
    taper: usize,
    memory: Memory,
    is_fused: bool,
}

const BULK: Shape =
    Shape { settings: &[], size: 128 * KIB, group: 1, taper: 0, memory: Memory::Host, is_fused: false };
const GROUP: Shape = Shape { size: 16 * KIB, group: 8, ..BULK };
const UNEVEN_GROUP: Shape = Shape { taper: 100, ..GROUP };
const SPLIT_ON_4: Shape = Shape { settings: &[(QPS, "4"), SPLIT], ..BULK };
const FUSED: Shape = Shape { is_fused: true, ..BULK };

impl Shape {
    fn run(self, body: impl FnOnce(&Rig, &Pair, &(Registration, Registration)) -> Result<()>) {
        self.run_in(case(), body);
    }

    fn run_in(self, case: Case, body: impl FnOnce(&Rig, &Pair, &(Registration, Registration)) -> Result<()>) {
        case.set_all(self.settings).run(|rig, net| {
            let pair = self.connect(net)?;
            body(rig, &pair, &self.allocate(rig, &pair)?)
        });
    }

    fn connect(self, net: &Net) -> Result<Pair> {
        if self.is_fused { net.pair(net.fuse(&[0, 1])?, net.fuse(&[2, 3])?) } else { net.pair(0, 1) }
    }

    fn allocate(self, rig: &Rig, pair: &Pair) -> Result<(Registration, Registration)> {
        rig.allocate_both(pair, self.memory, self.size * self.group)
    }

    fn sizes(self) -> Vec<usize> {
        (0..self.group).map(|tag| self.size - tag * self.taper).collect()
    }

    fn bytes_of(self, tag: usize) -> Range<usize> {
        tag * self.size..tag * self.size + self.sizes()[tag]
    }

    fn receive(self, pair: &Pair, target: &Registration) -> Result<Request> {
        let buffer = |tag: usize| (target.slice(tag * self.size..(tag + 1) * self.size), tag as i32);
        pair.recv.recv_group(&(0..self.group).map(buffer).collect::<Vec<_>>())
    }

    fn send(self, pair: &Pair, source: &Registration, tag: usize) -> Result<Request> {
        pair.send.send(source.slice(self.bytes_of(tag)), tag as i32)
    }

    /// One receive with its sends, in the order of NCCL's calls.
    fn exchange(self, pair: &Pair, (source, target): &(Registration, Registration)) -> Result<()> {
        let receive = self.receive(pair, target)?;
        let sends = (0..self.group).map(|tag| self.send(pair, source, tag)).collect::<Result<Vec<_>>>()?;
        assert_eq!(finish([&receive])?, [self.sizes()]);
        finish(&pair.recv.iflush(&[target.all()])?)?;
        finish(&sends).map(drop)
    }

    /// [`Self::exchange`], with a check of every byte.
    fn deliver(self, pair: &Pair, buffers: &(Registration, Registration), seed: u64) -> Result<()> {
        (0..self.group).for_each(|tag| buffers.0.fill(self.bytes_of(tag), seed + tag as u64));
        self.exchange(pair, buffers)?;
        (0..self.group).try_for_each(|tag| buffers.1.verify(self.bytes_of(tag), seed + tag as u64))
    }
}

fn posts_and_polls(rig: &Rig, mut action: impl FnMut() -> Result<()>) -> Result<[u64; 2]> {
    let calls = || [Verb::PostSend, Verb::PollCq].map(|verb| rig.verbs.calls(verb));
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let before = calls();
        action()?;
        rounds.push([0, 1].map(|verb| calls()[verb] - before[verb]));
    }
    // The first flush waits for its QP, and a tick may poll in any round.
    rounds.sort();
    Ok(rounds[ROUNDS / 2])
}

/// The counts are those of NCCL 2.32.3's own transport, or lower.
#[test]
fn each_shape_takes_a_fixed_number_of_posts_and_polls() {
    for (shape, expected) in [
        (Shape { size: 8, ..BULK }, [2, 2]),
        (Shape { settings: &[IN_ORDER], ..BULK }, [2, 2]),
        (BULK, [2, 2]),
        (Shape { size: 512 * KIB, ..BULK }, [2, 2]),
        (Shape { size: 4 * MIB + 1, ..BULK }, [2, 2]),
        (Shape { memory: Memory::Gpu, ..BULK }, [3, 3]),
        (Shape { memory: Memory::Gpu, size: 512 * KIB, ..BULK }, [3, 3]),
        (Shape { settings: &[(QPS, "2")], ..BULK }, [2, 2]),
        (Shape { settings: &[(QPS, "4")], ..BULK }, [2, 2]),
        (Shape { settings: &[(QPS, "16")], ..BULK }, [2, 2]),
        (SPLIT_ON_4, [5, 2]),
        (FUSED, [3, 4]),
        (Shape { size: 512 * KIB, ..FUSED }, [3, 4]),
        (GROUP, [2, 2]),
        (UNEVEN_GROUP, [2, 2]),
        (Shape { settings: &[(QPS, "4")], ..GROUP }, [2, 2]),
        (Shape { settings: &[(QPS, "4")], ..UNEVEN_GROUP }, [2, 2]),
        (Shape { group: 8, ..FUSED }, [3, 4]),
    ] {
        shape.run(|rig, pair, buffers| {
            assert_eq!(posts_and_polls(rig, || shape.exchange(pair, buffers))?, expected);
            Ok(())
        });
    }
}

#[test]
fn an_empty_test_polls_once_and_a_declined_send_calls_nothing() {
    for shape in [BULK, Shape { settings: &[(QPS, "16")], ..BULK }] {
        shape.run(|rig, pair, (source, target)| {
            let decline = || pair.send.isend(source.all(), 0).map(|send| assert!(send.is_none()));
            assert_eq!(posts_and_polls(rig, decline)?, [0, 0]);
            let receive = shape.receive(pair, target)?;
            assert_eq!(
                posts_and_polls(rig, || receive.test().map(|sizes| assert!(sizes.is_none())))?,
                [0, 1]
            );
            finish([&shape.send(pair, source, 0)?, &receive]).map(drop)
        });
    }
}

#[test]
fn a_group_of_one_size_takes_one_immediate_and_one_completion() {
    GROUP.run(|rig, pair, buffers| {
        // A tick may send the first writes of a group early.
        eventually("a group in one piece", || {
            let work = rig.work_of(|| GROUP.deliver(pair, buffers, 1)).unwrap();
            let sent = work.iter().filter(|work| work.device == "soft0");
            let sent: Vec<_> = sent.map(|work| (work.opcode, work.len as usize, work.signalled)).collect();
            sent == [&[(Opcode::Write, GROUP.size, false); 8][..], &[(Opcode::WriteWithImmediate, 0, true)]]
                .concat()
        });
        Ok(())
    });
}

/// NCCL's own transport posts a group in the `isend` of its last tag. Its proxy has at most 16 buffers open on a comm.
#[test]
fn a_group_is_posted_by_its_last_isend_while_nothing_is_acknowledged() {
    const OPEN: usize = 24;
    let large = |shape| Shape { size: 512 * KIB, ..shape };
    for shape in [
        GROUP,
        Shape { group: 2, ..GROUP },
        Shape { size: 8, group: 3, ..GROUP },
        large(UNEVEN_GROUP),
        Shape { settings: &[IN_ORDER, (QPS, "2")], ..UNEVEN_GROUP },
        large(Shape { group: 8, ..SPLIT_ON_4 }),
        large(Shape { group: 8, ..FUSED }),
    ] {
        shape.run_in(case().set("NCCL_KEEL_STALL_MSEC", 60_000), |rig, pair, (source, target)| {
            let mut requests =
                (0..OPEN / shape.group).map(|_| shape.receive(pair, target)).collect::<Result<Vec<_>>>()?;
            rig.fabric.links().for_each(|link| link.lose_sent(softverbs_control::Loss::Acks));
            for round in 0..requests.len() {
                let work = rig.work_of(|| {
                    for tag in (0..shape.group).rev().map(|tag| (tag + round) % shape.group) {
                        requests.push(
                            pair.send
                                .isend(source.slice(shape.bytes_of(tag)), tag as i32)?
                                .expect("a credit"),
                        );
                    }
                    Ok(())
                })?;
                let posted: u64 = writes_in(target, &work).iter().map(|(_, write)| write.len).sum();
                assert_eq!(posted as usize, shape.sizes().iter().sum::<usize>(), "in round {round}");
            }
            rig.fabric.heal();
            finish(&requests).map(drop)
        });
    }
}

#[test]
fn a_send_that_is_tested_does_not_wait_for_the_rest_of_its_group() {
    GROUP.run(|_, pair, (source, target)| {
        let receive = GROUP.receive(pair, target)?;
        for tag in 0..GROUP.group {
            let send = GROUP.send(pair, source, tag)?;
            assert!((0..5000).any(|_| send.test().unwrap().is_some()));
        }
        finish([&receive]).map(drop)
    });
}

#[test]
fn a_message_outlives_a_fault_or_a_refusal_at_any_work_request_of_its_chain() {
    let long = Shape { size: 3 * MIB, ..BULK };
    for (shape, chain) in
        [(BULK, &[1, 2][..]), (long, &[2, 4]), (GROUP, &[1, 5, 9]), (UNEVEN_GROUP, &[2, 7, 16])]
    {
        for status in [RETRY_EXCEEDED, WorkFault::REFUSED] {
            shape.run_in(case_on(garbling()), |rig, pair, buffers| {
                for (recoveries, &nth) in (1..).zip(chain) {
                    // A path on which nothing has moved would be blamed, and left.
                    shape.deliver(pair, buffers, 0)?;
                    rig.verbs.inject_work(WorkFault {
                        nth,
                        status,
                        device: Some("soft0".into()),
                        opcode: None,
                    });
                    shape.deliver(pair, buffers, 10 * nth)?;
                    assert_eq!(rig.verbs.clear_faults(), 0);
                    eventually("a recovery", || {
                        sessions().iter().all(|session| session["recoveries"] == recoveries)
                    });
                    await_path("soft0");
                }
                Ok(())
            });
        }
    }
}

fn garbling() -> Topology {
    Topology::infiniband(4).each_device(|_, device| device.garbles_completions = true)
}

#[test]
fn a_message_has_its_size_whatever_byte_len_says() {
    for shape in [
        Shape { size: 77, ..BULK },
        Shape { size: 16 * MIB + 77, ..BULK },
        Shape { size: 16 * MIB, settings: &[IN_ORDER], ..BULK },
        Shape { size: 33 * MIB + 1, ..FUSED },
    ] {
        shape.run_in(case_on(garbling()), |_, pair, buffers| shape.deliver(pair, buffers, 1));
    }
}

#[test]
fn a_group_of_long_messages_passes_through_the_shallowest_queues() {
    let topology =
        Topology::infiniband(2).each_device(|_, device| (device.max_qp_wr, device.max_cqe) = (8, 16));
    case_on(topology).run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Host, 16 * MIB + 1)?;
        let mut requests = vec![pair.recv.recv_group(&[(target.all(), 0); 5])?];
        for _ in 0..5 {
            requests.push(pair.send.send(source.all(), 0)?);
        }
        assert_eq!(finish(&requests)?[0], [16 * MIB + 1; 5]);
        Ok(())
    });
}

/// What a new connection posts for some messages of each kind, without what differs between connections.
fn packets(rig: &Rig, net: &Net) -> Result<Vec<WorkRecord>> {
    let mut work = Vec::new();
    for shape in [Shape { size: 8, ..BULK }, Shape { memory: Memory::Gpu, ..BULK }, GROUP, UNEVEN_GROUP] {
        let pair = shape.connect(net)?;
        let buffers = shape.allocate(rig, &pair)?;
        shape.exchange(&pair, &buffers)?;
        work.extend(rig.work_of(|| (0..20).try_for_each(|_| shape.exchange(&pair, &buffers)))?);
    }
    Ok(work.into_iter().map(|work| WorkRecord { qp_num: 0, remote_address: 0, rkey: 0, ..work }).collect())
}

/// Asks this process's own query socket, and returns the reply.
fn ask_about_trace(action: Action) -> String {
    let parent = std::env::var_os("NCCL_KEEL_QUERY_DIR").unwrap();
    let folder = SocketDir::all_in(Path::new(&parent)).unwrap().remove(0);
    let mut socket = folder.connect(&folder.living().unwrap()[0]).unwrap();
    socket.set_nonblocking(false).unwrap();
    socket.write_all(&query::Request::Trace { id: 1, action }.encode()).unwrap();
    BufReader::new(socket).lines().next().unwrap().unwrap()
}

#[test]
fn observers_change_no_packet() {
    profiler::offer();
    case().set("NCCL_KEEL_STALL_MSEC", 60_000).run_bare(|rig| {
        let net = rig.open()?;
        // A tick may send the first writes of a group early, which makes more of them.
        let fewest = |net: &Net| {
            let tries = (0..3).map(|_| packets(rig, net)).collect::<Result<Vec<_>>>();
            tries.map(|tries| tries.into_iter().min_by_key(Vec::len).unwrap())
        };
        let unobserved = fewest(&net)?;

        profiler::record(true);
        assert!(fewest(&net)? == unobserved && profiler::events().len() > 1000, "with a profiler");
        profiler::record(false);

        ask_about_trace(Action::Start { span: Span::Time { from: 0, length: 60_000 }, history: false });
        assert!(fewest(&net)? == unobserved, "with a trace");
        let mut trace = ask_about_trace(Action::Stop);
        eventually("a request in the trace", || {
            trace += &ask_about_trace(Action::Poll);
            trace.contains("posted_ns")
        });
        net.finalize()?;

        let journals = tempfile::tempdir().unwrap();
        // SAFETY: the plugin's threads have ended, and no other reads the environment.
        unsafe { std::env::set_var("NCCL_KEEL_JOURNAL_DIR", journals.path()) };
        let net = rig.open()?;
        assert!(fewest(&net)? == unobserved, "with a step journal");
        net.finalize()?;
        assert!(
            journals.path().read_dir().unwrap().any(|file| file.unwrap().metadata().unwrap().len() > 1000)
        );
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
