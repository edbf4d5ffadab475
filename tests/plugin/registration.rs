//! What a registration costs, and what it lets a NIC do.

use softverbs_control::MrInfo;

use crate::rig::*;

const LOCAL_WRITE: u32 = 1;
const REMOTE_WRITE: u32 = 2;
const REMOTE_READ: u32 = 4;
const RELAXED_ORDERING: u32 = 1 << 20;

fn mrs_of(rig: &Rig, buffer: &Buffer) -> Vec<MrInfo> {
    rig.verbs.mrs().into_iter().filter(|mr| mr.address == buffer.as_ptr() as u64).collect()
}

#[test]
fn memory_gets_the_fewest_rights_and_only_its_own_bytes() {
    case().set("NCCL_IB_PCI_RELAXED_ORDERING", 0).run(|rig, net| {
        let peer = rig.open_peer()?;
        let pair = net.pair_with(0, &peer, 1)?;
        for memory in Memory::ALL {
            let (source, target) = rig.allocate_both(&pair, memory, 1000)?;
            let for_flush = if memory == Memory::Host { 0 } else { REMOTE_READ };
            for (held, rights) in [(&source, 0), (&target, LOCAL_WRITE | REMOTE_WRITE | for_flush)] {
                let mrs = mrs_of(rig, held);
                assert!(mrs.iter().map(|mr| (mr.access, mr.len)).eq([(rights, 1000)]), "{mrs:?}");
                assert_eq!(mrs[0].dma_buf_offset.is_some(), memory == Memory::DmaBuf);
            }
            deliver(&pair, &source, &target, 1000, 1)?;
        }
        Ok(())
    });
}

#[test]
fn control_memory_and_queue_pairs_get_the_fewest_rights() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        // The probe's queue pairs and blocks go a moment later.
        eventually("the end of the probe", || (rig.verbs.live().qps, rig.verbs.live().mrs) == (2, 4));
        let (source, target) = rig.allocate_both(&pair, Memory::DmaBuf, 1000)?;
        deliver(&pair, &source, &target, 1000, 1)?;

        let mrs = rig.verbs.mrs().into_iter().filter(|mr| !mr.gpu).map(|mr| (mr.device, mr.access));
        let qps = rig.verbs.qps().into_iter().map(|qp| (qp.device, qp.access));
        let sorted = |mut rights: Vec<(String, u32)>| {
            rights.sort();
            rights
        };
        let [sender, receiver] =
            ["soft0", "soft1"].map(|device| move |rights: u32| (device.to_owned(), rights));
        let (ring, flushed_byte, own_ring) = (LOCAL_WRITE | REMOTE_WRITE, LOCAL_WRITE, REMOTE_READ);
        let empty_target = LOCAL_WRITE | REMOTE_WRITE;
        assert_eq!(
            sorted(mrs.collect()),
            [
                sender(ring),
                sender(empty_target),
                receiver(flushed_byte),
                receiver(empty_target),
                receiver(own_ring)
            ]
        );
        let (flusher, fetched_qp) = (REMOTE_WRITE | REMOTE_READ, REMOTE_WRITE | REMOTE_READ);
        assert_eq!(sorted(qps.collect()), [sender(REMOTE_WRITE), receiver(flusher), receiver(fetched_qp)]);
        Ok(())
    });
}

#[test]
fn a_receiver_on_several_qps_lets_nothing_be_read() {
    case().set("NCCL_IB_QPS_PER_CONNECTION", 2).run(|rig, net| {
        let pair = net.pair(0, 1)?;
        pair.transfer(1000, 1)?;
        assert!(rig.verbs.mrs().iter().all(|mr| mr.access & REMOTE_READ == 0));
        assert!(rig.verbs.qps().iter().all(|qp| qp.access == REMOTE_WRITE));
        Ok(())
    });
}

#[test]
fn buffers_have_relaxed_ordering_and_control_memory_does_not() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let control = rig.verbs.mrs();
        assert!(!control.is_empty() && control.iter().all(|mr| mr.access & RELAXED_ORDERING == 0));
        for memory in Memory::ALL {
            let held = memory.allocate(&pair.recv, 4096, true)?;
            assert_ne!(mrs_of(rig, &held)[0].access & RELAXED_ORDERING, 0);
        }
        Ok(())
    });
}

#[test]
fn on_amd_gpus_only_receive_buffers_are_strictly_ordered_and_so_a_flush_shows_their_data() {
    case_on(Topology::infiniband(4).amd_gpus()).run(|rig, net| {
        let peer = rig.open_peer()?;
        let pair = peer.pair_with(0, net, 2)?;
        for memory in Memory::ALL {
            let (source, target) = rig.allocate_both(&pair, memory, 4096)?;
            deliver(&pair, &source, &target, 4096, 1)?;
            let is_relaxed = |held| mrs_of(rig, held)[0].access & RELAXED_ORDERING != 0;
            assert_eq!((is_relaxed(&source), is_relaxed(&target)), (true, memory == Memory::Host));
        }
        let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 4096)?;
        rig.fabric.link("soft2").down();
        await_path("soft0 -> soft3");
        deliver(&pair, &source, &target, 4096, 2)
    });
}

#[test]
fn on_amd_gpus_a_flush_misses_what_was_written_with_relaxed_ordering() {
    let case = case_on(Topology::infiniband(2).amd_gpus());
    case.set("RCCL_GDR_FLUSH_GPU_MEM_NO_RELAXED_ORDERING", 0).run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Gpu, 4096)?;
        assert!(deliver(&pair, &source, &target, 4096, 1).is_err() && is_blank(&target, 0..4096));
        Ok(())
    });
}

#[test]
fn a_pool_is_registered_once_on_each_nic_however_many_comms_share_it() {
    case().run(|rig, net| {
        let (fused, pool) = (net.fuse(&[0, 1])?, Buffer::new(1 << 20));
        let pairs = (0..20).map(|_| net.pair(2, fused)).collect::<Result<Vec<_>>>()?;
        let calls = rig.verbs.calls(Verb::RegMr);
        let holders = pairs.iter().map(|pair| pair.recv.register(&pool)).collect::<Result<Vec<_>>>()?;
        for (at, pair) in pairs.iter().enumerate() {
            pair.recv.register(&pool.part(at * 777..at * 777 + 5000))?.deregister()?;
        }
        assert_eq!(rig.verbs.calls(Verb::RegMr), calls + 2);
        assert!(mrs_of(rig, &pool).iter().map(|mr| &mr.device).eq(["soft0", "soft1"]));
        drop(holders);
        assert_eq!(mrs_of(rig, &pool), []);
        Ok(())
    });
}

/// How NCCL 2.20 to 2.23 register a user's buffer.
#[test]
fn a_registration_on_a_loopback_comm_serves_both_kinds_of_real_comm() {
    case().version(8).run(|rig, net| {
        let (peer, buffer) = (rig.open_peer()?, Buffer::new(1 << 20));
        let (loopback, outgoing, incoming) =
            (net.pair(0, 0)?, net.pair_with(0, &peer, 1)?, peer.pair_with(1, net, 0)?);
        let _whole = loopback.send.register(&buffer)?;
        let calls = rig.verbs.calls(Verb::RegMr);
        let _parts =
            [outgoing.send.register(&buffer.part(5..500))?, incoming.recv.register(&buffer.part(9..900))?];
        assert_eq!(rig.verbs.calls(Verb::RegMr), calls);
        Ok(())
    });
}

#[test]
fn overlapping_ranges_outlive_each_other() {
    case().run(|_, net| {
        let (pair, pool) = (net.pair(0, 1)?, Buffer::new(10_000));
        let (left, right) =
            (pair.recv.register(&pool.part(1..6000))?, pair.recv.register(&pool.part(4001..9999))?);
        let (inside, source) = (pair.recv.register(&pool.part(100..3000))?, pair.send.allocate(2900)?);
        left.deregister()?;
        source.fill(0..2900, 1);
        for target in [right, inside] {
            finish(&[pair.recv.recv(target.all(), 0)?, pair.send.send(source.all(), 0)?])?;
            target.verify(0..2900, 1)?;
        }
        Ok(())
    });
}

#[test]
fn a_refused_registration_gives_the_limit_the_bytes_and_the_remedy() {
    case().run(|rig, net| {
        let pair = net.pair(0, 1)?;
        let _pinned = pair.recv.allocate(1 << 20)?;
        let pinned = format!("pinned {} bytes", rig.verbs.mrs().iter().map(|mr| mr.len).sum::<u64>());
        rig.verbs.fail_call(Verb::RegMr, 1, libc::ENOMEM);
        let parts = ["12345 bytes", "soft1", "memlock limit is", &pinned, "ulimit -l", "CAP_IPC_LOCK"];
        refused(pair.recv.allocate(12_345), Code::SYSTEM_ERROR, &parts);
        pair.transfer(12_345, 1)
    });
}

#[test]
fn a_failure_on_the_second_nic_leaves_nothing_on_the_first() {
    case().run(|rig, net| {
        let pair = net.pair(2, net.fuse(&[0, 1])?)?;
        let before = rig.verbs.live();
        rig.verbs.fail_call(Verb::RegMr, 2, libc::ENOMEM);
        refused(pair.recv.allocate(4096), Code::SYSTEM_ERROR, &["on soft1"]);
        assert_eq!(rig.verbs.live(), before);
        pair.transfer(4096, 1)
    });
}
