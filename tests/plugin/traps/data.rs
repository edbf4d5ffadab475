//! Traps in moving data.

use std::os::fd::AsRawFd;
use std::thread;
use std::time::Duration;

use softverbs_control::Loss;

use crate::rig::*;

#[test]
fn trap_01_no_write_breaks_an_ll128_line() {
    let topology = Topology::infiniband(2).each_device(|_, device| device.max_msg_sz = 50_000);
    case_on(topology).set("NCCL_IB_QPS_PER_CONNECTION", 3).set("NCCL_IB_SPLIT_DATA_ON_QPS", 1).run(
        |rig, net| {
            let fused = net.fuse(&[0, 1])?;
            let pair = net.pair(fused, fused)?;
            for size in [8_200, 49_999, 100_001, 1_000_003] {
                let (source, target) = rig.allocate_both(&pair, Memory::Host, size + 300)?;
                source.fill(0..size + 300, 9);
                let work = rig.work_of(|| deliver(&pair, &source, &target, size, 1))?;
                let writes = writes_in(&target, &work);
                assert!(writes.len() > 1 && writes.iter().all(|(offset, _)| offset % 128 == 0), "{writes:?}");
                assert_eq!(writes.iter().map(|(_, write)| write.len).sum::<u64>(), size as u64);
                assert!(is_blank(&target, size..size + 300));
            }
            Ok(())
        },
    );
}

#[test]
fn trap_02_no_duplicate_lands_in_a_reused_slot() {
    case().set("NCCL_KEEL_STALL_MSEC", 100).run(|rig, net| {
        let pair = net.pair(0, 2)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Host, 4096)?;
        rig.fabric.link("soft0").lose_sent(Loss::Acks);
        source.fill(0..4096, 1);
        let [send, receive] = begin(&pair, &source, &target, 4096)?;
        receive.wait_for(TIMEOUT)?;
        target.verify(0..4096, 1)?;
        target.fill(0..4096, 2);
        assert_eq!(*send.wait_for(TIMEOUT)?, [4096]);
        await_path("soft1 ->");
        rig.fabric.heal();
        pair.transfer(4096, 3)?;
        target.verify(0..4096, 2)
    });
}

#[test]
fn trap_03_the_cpu_never_touches_gpu_memory() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        for memory in Memory::ALL {
            let (source, target) = rig.allocate_both(&pair, memory, 4096)?;
            for size in [1, 8, 64] {
                let work = rig.work_of(|| deliver(&pair, &source, &target, size, size as u64))?;
                assert_eq!(writes_in(&target, &work)[0].1.inline, memory == Memory::Host);
            }
        }
        Ok(())
    });
}

#[test]
fn trap_04_a_flush_covers_every_nic_and_is_never_declined() {
    const SIZE: usize = 256 << 10;
    case().run(|rig, net| {
        let fused = net.fuse(&[0, 1, 2, 3])?;
        let pair = net.pair(fused, fused)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Gpu, SIZE)?;
        source.fill(0..SIZE, 1);
        assert_eq!(finish(&begin(&pair, &source, &target, SIZE)?)?[1], [SIZE]);
        assert!(is_blank(&target, 0..SIZE));
        let group = [target.slice(0..0), target.all(), target.slice(0..0)];
        let flushes = (0..300).map(|_| Ok(pair.recv.iflush(&group)?.expect("NULL means finished")));
        let flushes = flushes.collect::<Result<Vec<_>>>()?;
        flushes[0].wait_for(TIMEOUT)?;
        target.verify(0..SIZE, 1)?;
        finish(&flushes[1..]).map(drop)
    });
}

#[test]
fn trap_05_a_declined_send_writes_null_and_the_completion_hint_gets_a_request() {
    for version in VERSIONS {
        case().version(version).run(|rig, net| {
            let (table, pair) = (net.table(), net.pair(0, 1)?);
            let (source, target) = rig.allocate_both(&pair, Memory::Host, 64)?;
            // SAFETY: the comms are open and the buffers registered.
            unsafe {
                let declined = table.isend(pair.send.raw(), source.as_ptr(), 64, 0, source.handle());
                assert_eq!(declined, (Code::SUCCESS, Raw::NULL));
                let (data, handles, hint) = ([target.as_ptr()], [target.handle()], Raw::OPTIONAL_COMPLETION);
                let (code, request) = table.irecv(pair.recv.raw(), 1, &data, &[64], &[0], &handles, hint);
                assert!(code == Code::SUCCESS && request != hint && !request.is_null());
                assert_eq!(table.test(request, None), (Code::SUCCESS, 0), "the declined send had an effect");
                pair.send.send(source.all(), 0)?.wait_for(TIMEOUT)?;
                eventually("the receive", || table.test(request, None) == (Code::SUCCESS, 1));
            }
            Ok(())
        });
    }
}

#[test]
fn trap_08_a_slow_registration_stalls_no_traffic_on_its_comm() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Host, 4096)?;
        let before = (rig.verbs.calls(Verb::RegMr), rig.verbs.live().mrs);
        for nth in [1, 2] {
            rig.verbs.delay_call(Verb::RegMr, nth, Duration::from_millis(1500));
        }
        thread::scope(|scope| {
            let slow = [&*pair.send, &*pair.recv].map(|comm| scope.spawn(|| comm.allocate(4096)));
            eventually("both registrations", || rig.verbs.calls(Verb::RegMr) == before.0 + 2);
            (0..20).try_for_each(|seed| deliver(&pair, &source, &target, 4096, seed))?;
            assert_eq!(rig.verbs.live().mrs, before.1, "traffic waited for a registration");
            slow.into_iter().try_for_each(|thread| thread.join().unwrap().map(drop))
        })
    });
}

#[test]
fn trap_10_a_tag_chooses_only_inside_the_oldest_group() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Host, 4 * 128)?;
        let slot = |index: usize| target.slice(index * 128..(index + 1) * 128);
        let bytes = |index: usize| index * 128..index * 128 + 10 + index;
        (0..4).for_each(|index| source.fill(bytes(index), index as u64));
        let first = pair.recv.recv_group(&[(slot(0), 5), (slot(1), 9)])?;
        let second = pair.recv.recv_group(&[(slot(2), 9), (slot(3), 5)])?;

        pair.send.send(source.slice(bytes(1)), 9)?.wait_for(TIMEOUT)?;
        assert!(pair.send.isend(source.slice(bytes(2)), 9)?.is_none(), "matched across groups");
        assert!(pair.send.isend(source.slice(bytes(2)), 7)?.is_none(), "matched another tag");
        assert!(first.test()?.is_none());
        for (index, tag) in [(0, 5), (3, 5), (2, 9)] {
            assert_eq!(*pair.send.send(source.slice(bytes(index)), tag)?.wait_for(TIMEOUT)?, [10 + index]);
        }
        assert_eq!(finish([&first, &second])?, [[10, 11], [12, 13]]);
        (0..4).try_for_each(|index| target.verify(bytes(index), index as u64))
    });
}

#[test]
fn trap_11_the_cache_counts_references_and_keeps_nothing_after_the_last() {
    case().run(|rig, net| {
        let (first, second, pool) = (net.pair(0, 1)?, net.pair(0, 1)?, Buffer::new(1 << 16));
        let (idle, calls) = (rig.verbs.live().mrs, rig.verbs.calls(Verb::RegMr));
        let mut holders = vec![second.recv.register(&pool)?];
        holders.extend([first.recv.register(&pool)?, first.recv.register(&pool.part(100..200))?]);
        assert_eq!(rig.verbs.calls(Verb::RegMr), calls + 1);
        while !holders.is_empty() {
            assert_eq!(rig.verbs.live().mrs, idle + 1);
            holders.remove(0).deregister()?;
        }
        assert_eq!(rig.verbs.live().mrs, idle);
        let _anew = first.recv.register(&pool)?;
        assert_eq!(rig.verbs.calls(Verb::RegMr), calls + 2);
        Ok(())
    });
}

#[test]
fn trap_11_a_dma_buf_keeps_its_offset_and_outlives_the_callers_descriptor() {
    const OFFSET: usize = 2 * 4096 + 256;
    case().run(|rig, net| {
        let (gpu, pair) = (rig.verbs.gpu_buffer(1 << 16), net.pair(0, 2)?);
        let fd = gpu.export_dma_buf();
        let buffer = keel_rig::gpu_buffer(gpu).part(OFFSET..OFFSET + 1000);
        let target = pair.recv.register_dma_buf(&buffer, OFFSET as u64, fd.as_raw_fd())?;
        drop(fd);
        let source = pair.send.allocate(1000)?;
        for (seed, path) in [(1, "-> soft2"), (2, "-> soft3")] {
            await_path(path);
            source.fill(0..1000, seed);
            finish(&[pair.recv.recv(target.all(), 0)?, pair.send.send(source.all(), 0)?])?;
            target.verify(0..1000, seed)?;
            rig.fabric.link("soft2").down();
        }
        Ok(())
    });
}

#[test]
fn trap_15_sizes_have_the_width_of_their_version() {
    for version in VERSIONS {
        case().version(version).run(|rig, net| {
            let (table, pair) = (net.table(), net.pair(0, 1)?);
            let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 4096)?;
            source.fill(0..4096, 1);
            let slots: Vec<_> = (0..MAX_RECVS).map(|at| target.slice(at * 512..(at + 1) * 512)).collect();
            let receive = pair.recv.recv_group(&slots.iter().copied().zip(0..).collect::<Vec<_>>())?;
            for at in 0..MAX_RECVS {
                pair.send.send(source.slice(0..100 + at), at as i32)?.wait_for(TIMEOUT)?;
            }
            assert_eq!(*receive.wait_for(TIMEOUT)?, [100, 101, 102, 103, 104, 105, 106, 107]);
            finish(&pair.recv.iflush(&slots)?)?;
            (0..MAX_RECVS).try_for_each(|at| target.verify(at * 512..at * 513 + 100, 1))?;
            if version < 9 {
                return Ok(());
            }
            // Read as an `int`, this would be 8.
            let (huge, bad) = ((1 << 32) + 8, Code::INVALID_ARGUMENT);
            let (data, handles) = ([target.as_ptr()], [target.handle()]);
            // SAFETY: Keel checks sizes against the registration.
            unsafe {
                rejected(
                    table.isend(pair.send.raw(), source.as_ptr(), huge, 0, source.handle()),
                    bad,
                    &["size"],
                );
                let posted = table.irecv(pair.recv.raw(), 1, &data, &[huge], &[0], &handles, Raw::JUNK);
                rejected(posted, bad, &["outside"]);
            }
            Ok(())
        });
    }
}
