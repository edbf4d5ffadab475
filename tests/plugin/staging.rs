//! GPU memory on NICs beyond its PCIe switch, on the `hgx` machine. softverbs lets such a NIC's flags overtake its data.

use std::sync::atomic::{AtomicU64, Ordering::Acquire};
use std::thread;
use std::time::Instant;

use softverbs_control::{CallFault, LinkLayer, WorkFault};

use crate::rig::*;

const STEP: usize = 48 * 1024;
const STEPS: usize = 8;
const RETRY_EXCEEDED: u32 = 12;
/// Each caller, the size of its GPU's lines, and the passes that Keel makes for it.
const CALLERS: [(Caller, usize, usize); 4] = [
    (Caller::Nccl(23203), 128, 2),
    (Caller::Rccl(22606), 64, 2),
    (Caller::Rccl(22807), 64, 3),
    (Caller::StaticNccl, 128, 3),
];

fn hgx() -> Case {
    case_on(Topology::hgx(LinkLayer::InfiniBand)).called_by(CALLERS[0].0).set("NCCL_KEEL_FAILBACK_MSEC", 50)
}

/// A connection from GPU 0 to GPU 1, with a ring of steps at each end.
struct Ring {
    source: Registration,
    target: Registration,
    /// Where the GPU sees the target.
    backdoor: usize,
    line: usize,
    pair: Pair,
}

impl Ring {
    fn new(rig: &Rig, net: &Net, line: usize) -> Result<Self> {
        let pair = net.pair(0, 1)?;
        rig.verbs.use_gpu(0);
        let source = Memory::Gpu.allocate(&pair.send, STEPS * STEP, false)?;
        rig.verbs.use_gpu(1);
        let gpu = rig.verbs.gpu_buffer(STEPS * STEP);
        let backdoor = gpu.backdoor() as usize;
        Ok(Self { source, target: pair.recv.register(&keel_rig::gpu_buffer(gpu))?, backdoor, line, pair })
    }

    /// The same, once the receiver's cable is dead and it has moved.
    fn far(rig: &Rig, net: &Net, line: usize) -> Result<Self> {
        let ring = Self::new(rig, net, line)?;
        rig.fabric.link("soft1").down();
        ring.pair.transfer(1, 0)?;
        Ok(ring)
    }

    fn bytes(step: u64) -> std::ops::Range<usize> {
        let start = step as usize % STEPS * STEP;
        start..start + STEP
    }

    /// A line's flag is its step. Steps count from 1.
    fn word(step: u64, index: usize, line: usize) -> u64 {
        if (index + 1).is_multiple_of(line / 8) { step } else { step << 32 | index as u64 }
    }

    fn post(&self, step: u64) -> Result<Request> {
        self.pair.recv.recv_needing_no_completion(self.target.slice(Self::bytes(step)), 0)
    }

    fn send(&self, step: u64) -> Result<Request> {
        let words = (0..STEP / 8).flat_map(|index| Self::word(step, index, self.line).to_ne_bytes());
        self.source.write(Self::bytes(step).start, &words.collect::<Vec<_>>());
        self.pair.send.send(self.source.slice(Self::bytes(step)), 0)
    }

    /// Transfers a step, whose first pass gets no answer. Returns its receive, and the device that copies it.
    fn hang_a_copy(&self, rig: &Rig, step: u64) -> Result<(Request, String)> {
        let (receive, send) = (self.post(step)?, self.send(step)?);
        let work = rig.work_of(|| {
            rig.verbs.inject_work(WorkFault {
                nth: 1,
                status: WorkFault::NO_ANSWER,
                device: None,
                opcode: Some(Opcode::Read),
            });
            send.wait_for(TIMEOUT)?;
            assert!(receive.test()?.is_none());
            Ok(())
        })?;
        Ok((receive, writes_in(&self.target, &work)[0].1.device.clone()))
    }

    /// How much of this work went to the GPU.
    fn bytes_written(&self, work: &[WorkRecord]) -> usize {
        writes_in(&self.target, work).iter().map(|(_, write)| write.len as usize).sum()
    }

    /// Runs `transfer` while a thread takes the lines of these steps as a GPU does. Returns how many were stale.
    fn poll_during(&self, steps: &[u64], transfer: impl FnOnce() -> Result<()>) -> Result<usize> {
        let (backdoor, line) = (self.backdoor, self.line);
        let load = move |step, index: usize| {
            // SAFETY: the word is inside the target, which outlives the thread.
            unsafe { AtomicU64::from_ptr((backdoor + Self::bytes(step).start + 8 * index) as *mut u64) }
                .load(Acquire)
        };
        let gpu = || {
            let (words, began, mut stale) = (line / 8, Instant::now(), 0);
            let mut missing: Vec<_> = steps
                .iter()
                .flat_map(|&step| (0..STEP / 8).step_by(words).map(move |at| (step, at)))
                .collect();
            while !missing.is_empty() {
                assert!(began.elapsed() < TIMEOUT, "{} lines never came", missing.len());
                missing.retain(|&(step, at)| {
                    let has_come = load(step, at + words - 1) == step;
                    let is_wrong = |index| load(step, index) != Self::word(step, index, line);
                    stale += usize::from(has_come && (at..at + words).any(is_wrong));
                    !has_come
                });
            }
            stale
        };
        thread::scope(|scope| {
            let gpu = scope.spawn(gpu);
            transfer()?;
            Ok(gpu.join().unwrap())
        })
    }

    /// Moves a lap of the ring, with all its receives open. Returns the number of stale lines.
    fn lap(&self, lap: u64) -> Result<usize> {
        let steps: Vec<_> = (1..=STEPS as u64).map(|step| lap * STEPS as u64 + step).collect();
        self.poll_during(&steps, || {
            let receives = steps.iter().map(|&step| self.post(step)).collect::<Result<Vec<_>>>()?;
            let sends = steps.iter().map(|&step| self.send(step)).collect::<Result<Vec<_>>>()?;
            assert_eq!(finish(sends.iter().chain(&receives))?, [[STEP]; 2 * STEPS]);
            Ok(())
        })
    }
}

/// The bytes of host memory that are registered for staging. Keel's other regions are smaller than a step.
fn staging_bytes(rig: &Rig) -> u64 {
    let regions = rig.verbs.mrs().into_iter().filter(|mr| !mr.gpu && mr.len % STEP as u64 == 0);
    regions.map(|mr| (mr.address, mr.len)).collect::<std::collections::BTreeMap<_, _>>().values().sum()
}

fn receivers_nics() -> Vec<String> {
    let receiver = sessions().into_iter().find(|session| session["role"] == "receiver").unwrap();
    receiver["rails"].as_array().unwrap().iter().map(|rail| text(&rail["nic"]).to_owned()).collect()
}

#[test]
fn a_gpu_that_polls_flags_never_sees_stale_data() {
    for (caller, line, passes) in CALLERS {
        hgx().called_by(caller).run(|rig, net| {
            let ring = Ring::far(rig, net, line)?;
            let work =
                rig.work_of(|| (0..3).try_for_each(|lap| ring.lap(lap).map(|stale| assert_eq!(stale, 0))))?;
            assert_eq!(ring.bytes_written(&work), passes * 3 * STEPS * STEP);
            Ok(())
        });
    }
}

#[test]
fn without_staging_it_does() {
    for (caller, line, _) in &CALLERS[..2] {
        hgx().called_by(*caller).set("NCCL_KEEL_FAR_GPU_MOVES", 1).run(|rig, net| {
            assert_ne!(Ring::far(rig, net, *line)?.lap(0)?, 0);
            assert_eq!(staging_bytes(rig), 0);
            Ok(())
        });
    }
}

#[test]
fn a_second_fault_in_any_pass_shows_no_stale_data() {
    for (caller, line, passes) in &CALLERS[..3] {
        // A pass's write or flush fails; or it hangs, with or without a dead cable to explain that.
        for (opcode, status, cuts_cable) in [
            (Opcode::Read, RETRY_EXCEEDED, false),
            (Opcode::Read, WorkFault::NO_ANSWER, true),
            (Opcode::Write, WorkFault::NO_ANSWER, false),
        ] {
            hgx().called_by(*caller).set("NCCL_KEEL_STALL_MSEC", 150).run(|rig, net| {
                let ring = Ring::far(rig, net, *line)?;
                assert_eq!(ring.lap(0)?, 0);
                for pass in 1..=*passes as u64 {
                    let (step, epoch) = (STEPS as u64 + pass, sessions()[0]["epoch"].clone());
                    let receive = ring.post(step)?;
                    let stale = ring.poll_during(&[step], || {
                        let send = ring.send(step)?;
                        rig.verbs.log_work(true);
                        rig.verbs.inject_work(WorkFault {
                            nth: pass,
                            status,
                            device: None,
                            opcode: Some(opcode),
                        });
                        send.wait_for(TIMEOUT)?;
                        let mut flushes = Vec::new();
                        while flushes.len() < pass as usize {
                            assert!(receive.test()?.is_none());
                            flushes.extend(
                                rig.verbs
                                    .take_work_log()
                                    .into_iter()
                                    .filter(|work| work.opcode == Opcode::Read),
                            );
                        }
                        if cuts_cable {
                            rig.fabric.link(&flushes[pass as usize - 1].device).down();
                        }
                        receive.wait_for(TIMEOUT).map(drop)
                    })?;
                    assert!(stale == 0 && rig.verbs.clear_faults() == 0 && sessions()[0]["epoch"] != epoch);
                }
                Ok(())
            });
        }
    }
}

#[test]
fn receives_that_were_open_at_the_fault_are_staged_and_failback_frees_all() {
    for version in [8, 9, 12] {
        hgx().version(version).run(|rig, net| {
            let ring = Ring::new(rig, net, 128)?;
            let healthy = rig.work_of(|| finish(&[ring.post(8)?, ring.send(8)?]).map(drop))?;
            assert_eq!((ring.bytes_written(&healthy), staging_bytes(rig)), (STEP, 0));

            let receives = [ring.post(1)?, ring.post(2)?];
            rig.fabric.link("soft1").down();
            let sends = ring.poll_during(&[1], || finish([&ring.send(1)?, &receives[0]]).map(drop))?;
            assert_eq!((sends, staging_bytes(rig)), (0, (STEPS * STEP) as u64));
            assert_eq!(snapshot()["staging"]["bytes"], STEPS * STEP);

            // The second is in staging memory, and only the NIC that NCCL chose gets to copy it.
            rig.verbs.inject_work(WorkFault {
                nth: 1,
                status: WorkFault::NO_ANSWER,
                device: None,
                opcode: Some(Opcode::Read),
            });
            ring.send(2)?.wait_for(TIMEOUT)?;
            rig.fabric.link("soft1").up();
            await_path("soft0 -> soft1");
            receives[1].wait_for(TIMEOUT)?;
            assert_eq!(ring.poll_during(&[2], || Ok(()))?, 0);
            let is_home = |device: &str| ["soft0", "soft1"].contains(&device);
            eventually("the release", || {
                staging_bytes(rig) == 0
                    && snapshot()["staging"]["bytes"] == 0
                    && rig.verbs.mrs().iter().all(|mr| is_home(&mr.device))
                    && rig.devices_in_use().iter().all(|device| is_home(device))
            });
            let healthy = rig.work_of(|| finish(&[ring.post(3)?, ring.send(3)?]).map(drop))?;
            assert_eq!(ring.bytes_written(&healthy), STEP);
            Ok(())
        });
    }
}

#[test]
fn only_what_may_be_ll128_is_staged_and_the_rest_is_flushed() {
    let (nccl, new_rccl) = (CALLERS[0].0, CALLERS[2].0);
    // The table, the caller, a setting, the buffers of the receive and their size, and whether it is staged.
    let rows = [
        (12, nccl, None, 1, STEP, false),
        (9, nccl, Some(("NCCL_GDR_FLUSH_DISABLE", "1")), 1, STEP, false),
        (12, nccl, Some(("NCCL_NET_OPTIONAL_RECV_COMPLETION", "0")), 1, STEP, true),
        (8, nccl, Some(("NCCL_GDR_FLUSH_DISABLE", "1")), 1, STEP, true),
        (8, nccl, Some(("NCCL_PROTO", "^LL128")), 1, STEP, false),
        (8, nccl, None, 1, 128 * STEP, false),
        (8, nccl, Some(("NCCL_LL128_BUFFSIZE", "8388608")), 1, 128 * STEP, true),
        (8, nccl, None, 3, STEP, false),
        (12, new_rccl, None, 3, STEP, true),
    ];
    for (version, caller, setting, count, len, is_staged) in rows {
        hgx().version(version).called_by(caller).set_all(setting.as_slice()).run(|rig, net| {
            let ring = Ring::far(rig, net, 128)?;
            let target = Memory::DmaBuf.allocate(&ring.pair.recv, count * len, false)?;
            let buffers: Vec<_> =
                (0..count).map(|at| (target.slice(at * len..(at + 1) * len), at as i32)).collect();
            let mut requests = vec![ring.pair.recv.recv_group(&buffers)?];
            // Sizes that end inside a line, and an empty one.
            let sizes = &[STEP - 13, 0, 70][..count];
            for (at, size) in sizes.iter().enumerate() {
                ring.source.fill(at * STEP..at * STEP + size, at as u64);
                requests
                    .push(ring.pair.send.send(ring.source.slice(at * STEP..at * STEP + size), at as i32)?);
            }
            assert_eq!(finish(&requests)?[0], sizes);
            for (at, size) in sizes.iter().enumerate() {
                target.verify(at * len..at * len + size, at as u64)?;
                assert!(is_blank(&target, at * len + size..(at + 1) * len));
            }
            assert_eq!(staging_bytes(rig) > 0, is_staged);
            Ok(())
        });
    }
}

#[test]
fn a_group_that_is_half_there_survives_two_moves() {
    hgx().called_by(CALLERS[2].0).run(|rig, net| {
        let ring = Ring::new(rig, net, 64)?;
        let buffers: Vec<_> = (1..=3).map(|step| (ring.target.slice(Ring::bytes(step)), 0)).collect();
        let receive = ring.pair.recv.recv_group(&buffers)?;
        ring.send(1)?.wait_for(TIMEOUT)?;
        rig.fabric.link("soft1").down();
        ring.send(2)?.wait_for(TIMEOUT)?;
        rig.fabric.link("soft1").up();
        await_path("soft0 -> soft1");
        assert_eq!(finish([&ring.send(3)?, &receive])?[1], [STEP; 3]);
        assert_eq!(ring.poll_during(&[1, 2, 3], || Ok(()))?, 0);
        Ok(())
    });
}

#[test]
fn connections_take_turns_within_the_bound_although_one_waits_for_ever() {
    hgx().set("NCCL_KEEL_MAX_STAGING_BYTES", 2 * STEP).run(|rig, net| {
        let rings = [(); 4].map(|()| Ring::far(rig, net, 128).unwrap());
        let unanswered = [rings[0].post(1)?, rings[1].post(1)?];
        eventually("all staging memory", || staging_bytes(rig) == 2 * STEP as u64);
        for ring in &rings[2..] {
            for step in 1..=2 {
                let transfer = || finish(&[ring.post(step)?, ring.send(step)?]).map(drop);
                assert!(ring.poll_during(&[step], transfer)? == 0 && staging_bytes(rig) <= 2 * STEP as u64);
            }
        }
        for (ring, receive) in rings.iter().zip(&unanswered) {
            assert_eq!(ring.poll_during(&[1], || finish([&ring.send(1)?, receive]).map(drop))?, 0);
        }
        assert_eq!(count_warnings(&["take turns", "NCCL_KEEL_MAX_STAGING_BYTES"]), 1);
        Ok(())
    });
}

#[test]
fn a_receive_beyond_the_bound_fails_with_the_setting() {
    hgx().set("NCCL_KEEL_MAX_STAGING_BYTES", 1000).run(|rig, net| {
        let ring = Ring::far(rig, net, 128)?;
        refused(ring.post(1)?.wait_for(TIMEOUT), Code::SYSTEM_ERROR, &["raise NCCL_KEEL_MAX_STAGING_BYTES"]);
        Ok(())
    });
}

#[test]
fn what_a_closed_peer_sent_is_still_copied() {
    hgx().run(|rig, net| {
        let ring = Ring::far(rig, net, 128)?;
        let receive = ring.post(1)?;
        ring.send(1)?.wait_for(TIMEOUT)?;
        let Ring { source, target, pair: Pair { send, recv: _recv }, .. } = ring;
        source.deregister()?;
        send.close()?;
        eventually("the peer's close", || sessions().iter().all(|session| session["state"] != "running"));
        assert_eq!(*receive.wait_for(TIMEOUT)?, [STEP]);
        assert_eq!(target.read(Ring::bytes(1))[STEP - 8..], 1u64.to_ne_bytes());
        Ok(())
    });
}

#[test]
fn deregistering_stops_a_copy_that_hangs() {
    hgx().set("NCCL_KEEL_STALL_MSEC", 60_000).run(|rig, net| {
        let ring = Ring::far(rig, net, 128)?;
        assert_eq!(ring.lap(0)?, 0);
        let (receive, _) = ring.hang_a_copy(rig, 9)?;
        assert_ne!(staging_bytes(rig), 0);
        ring.target.deregister()?;
        assert_eq!(staging_bytes(rig), 0);
        refused(receive.test(), Code::INVALID_USAGE, &["deregistered"]);
        Ok(())
    });
}

/// All but `soft6` are kept from other switches' GPUs.
fn isolated() -> Case {
    let isolate = |host: Topology, nic| host.device(nic, |device| device.is_isolated = nic != 6);
    case_on((0..8).fold(Topology::hgx(LinkLayer::InfiniBand), isolate))
        .called_by(CALLERS[0].0)
        .set("NCCL_IB_HCA", "^soft8")
}

#[test]
fn a_nic_that_cannot_reach_the_gpu_is_skipped_at_either_end() {
    for (cable, path) in [("soft0", "soft6 -> "), ("soft1", "-> soft6")] {
        isolated().run(|rig, net| {
            let ring = Ring::new(rig, net, 128)?;
            rig.fabric.link(cable).down();
            finish(&[ring.post(1)?, ring.send(1)?])?;
            await_path(path);
            assert_eq!(ring.poll_during(&[1], || Ok(()))?, 0);
            assert_ne!(count_warnings(&["is skipped", "cannot reach", "ACS"]), 0);
            Ok(())
        });
    }
}

#[test]
fn reg_mr_takes_gpu_memory_on_a_far_nic_and_leaves_one_that_cannot_reach_it() {
    isolated().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        ["soft0", "soft1", "soft6"].into_iter().for_each(|nic| rig.fabric.link(nic).down());
        pair.transfer(STEP, 1)?;
        rig.verbs.use_gpu(0);
        let source = Memory::Gpu.allocate(&pair.send, STEP, false)?;
        rig.verbs.use_gpu(1);
        let target = Memory::DmaBuf.allocate(&pair.recv, STEP, false)?;
        rig.fabric.link("soft6").up();
        deliver(&pair, &source, &target, STEP, 2)?;
        assert_eq!(receivers_nics(), ["soft6"]);
        Ok(())
    });
}

#[test]
fn a_hold_beside_nics_that_cannot_reach_the_gpu_says_so_and_spares_host_memory() {
    isolated().set("NCCL_IB_HCA", "soft0,soft1,soft2").set("NCCL_KEEL_HOLD_MSEC", 1000).run(|rig, net| {
        let (ring, on_host) = (Ring::new(rig, net, 128)?, net.pair(0, 1)?);
        let receive = ring.post(1)?;
        rig.fabric.link("soft1").down();
        refused(
            receive.wait_for(TIMEOUT),
            Code::REMOTE_ERROR,
            &["NCCL_KEEL_HOLD_MSEC", "cannot reach", "ACS"],
        );
        on_host.transfer(STEP, 1)
    });
}

#[test]
fn reg_mr_succeeds_although_a_standby_refuses_the_buffer() {
    for machine in [Topology::hgx(LinkLayer::InfiniBand), Topology::infiniband(4)] {
        case_on(machine.device(3, |device| device.dma_buf = false)).run(|rig, net| {
            let pair = net.pair(0, 2)?;
            rig.fabric.link("soft2").down();
            pair.transfer(STEP, 1)?;
            assert!(receivers_nics().contains(&"soft3".into()));
            let (source, target) = rig.allocate_both(&pair, Memory::DmaBuf, STEP)?;
            deliver(&pair, &source, &target, STEP, 2)?;
            assert!(!receivers_nics().contains(&"soft3".into()));
            Ok(())
        });
    }
}

#[test]
fn a_standby_that_is_reset_during_a_copy_loses_nothing() {
    hgx().run(|rig, net| {
        let ring = Ring::far(rig, net, 128)?;
        assert_eq!(ring.lap(0)?, 0);
        let (receive, device) = ring.hang_a_copy(rig, 9)?;
        rig.fabric.link(&device).kill_device();
        assert_eq!(ring.poll_during(&[9], || receive.wait_for(TIMEOUT).map(drop))?, 0);
        Ok(())
    });
}

#[test]
fn a_copy_that_cannot_be_stopped_fails_dereg_mr() {
    hgx().set("NCCL_KEEL_STALL_MSEC", 60_000).run_bare(|rig| {
        let net = rig.open()?;
        let ring = Ring::far(rig, &net, 128)?;
        assert_eq!(ring.lap(0)?, 0);
        let (_receive, _) = ring.hang_a_copy(rig, 9)?;
        let Ring { source, target, pair: Pair { send, recv }, .. } = ring;
        source.deregister().and(send.close())?;
        // With the data QPs gone, only the copier is left to stop.
        eventually("the peer's close", || sessions().iter().all(|session| session["state"] != "running"));
        for verb in [Verb::ModifyQp, Verb::DestroyQp] {
            rig.verbs.inject_call(CallFault { errno: Some(libc::EBUSY), times: 8, ..CallFault::next(verb) });
        }
        refused(target.deregister(), Code::SYSTEM_ERROR, &["may still use the buffer"]);
        rig.verbs.clear_faults();
        drop(recv.close());
        net.finalize()?;
        rig.allow_leaks();
        Ok(())
    });
}

#[test]
fn an_idle_ring_is_striped_ahead_of_many_connections_that_were_hardly_used() {
    hgx().run(|rig, net| {
        let _idle = (0..110).map(|_| net.pair(0, 1)).collect::<Result<Vec<_>>>()?;
        let ring = Ring::new(rig, net, 128)?;
        let is_ring =
            |session: &serde_json::Value| session["role"] == "receiver" && session["registrations"] == 1;
        finish(&[ring.post(1)?, ring.send(1)?])?;
        rig.fabric.link("soft1").down();
        eventually("every move", || sessions().iter().all(|session| session["recoveries"] == 1));
        let is_striped =
            |it: &&serde_json::Value| it["role"] == "receiver" && it["rails"].as_array().unwrap().len() > 1;
        assert_eq!(Vec::from_iter(sessions().iter().filter(is_striped).map(is_ring)), [true]);
        Ok(())
    });
}
