//! The application unmaps a buffer that is still registered, and then the connection has to move.

use std::sync::Arc;

use keel_driver::Comm;

use crate::rig::*;

const SIZE: usize = 8192;
const WHY: [&str; 2] = ["unmapped before deregMr", "Bad address"];

/// Takes away the last `SIZE` bytes of a secluded buffer.
fn unmap_end(buffer: &Buffer) {
    // SAFETY: the test touches those pages no more.
    unsafe { buffer.part(buffer.size() - SIZE..buffer.size()).unmap() }
}

fn secluded(comm: &Comm, size: usize) -> Result<Registration> {
    comm.register(&Buffer::secluded(size))
}

/// GPU memory that has been freed. Its MR keeps it.
fn freed_on_gpu(rig: &Rig, comm: &Comm) -> Result<Registration> {
    let gpu = rig.verbs.gpu_buffer(SIZE);
    // SAFETY: both addresses stay mapped while an MR of the memory exists.
    comm.register(&unsafe { Buffer::gpu(gpu.as_ptr(), gpu.backdoor(), SIZE, Arc::new(())) })
}

#[test]
fn only_a_request_on_it_fails_until_the_failback() {
    case().set("NCCL_KEEL_FAILBACK_MSEC", 20).run(|rig, net| {
        let pair = net.pair(0, 2)?;
        let on_host = [secluded(&pair.send, SIZE)?, secluded(&pair.recv, SIZE)?];
        on_host.iter().for_each(|buffer| unmap_end(buffer));
        let on_gpu = [freed_on_gpu(rig, &pair.send)?, freed_on_gpu(rig, &pair.recv)?];
        let (source, target) = rig.allocate_both(&pair, Memory::Gpu, SIZE)?;

        ["soft0", "soft2"].iter().for_each(|device| rig.fabric.link(device).down());
        deliver(&pair, &source, &target, SIZE, 1)?;
        await_path("soft1 -> soft3");
        for [lost_source, lost_target] in [&on_host, &on_gpu] {
            refused(pair.send.isend(lost_source.all(), 0), Code::SYSTEM_ERROR, &WHY);
            refused(pair.recv.recv(lost_target.all(), 0), Code::SYSTEM_ERROR, &WHY);
        }
        deliver(&pair, &source, &target, SIZE, 2)?;

        rig.fabric.heal();
        await_path("soft0 -> soft2");
        deliver(&pair, &on_gpu[0], &on_gpu[1], SIZE, 3)
    });
}

#[test]
fn a_buffer_in_the_intact_part_of_a_shared_region_moves() {
    case().run(|rig, net| {
        let pair = net.pair(0, 2)?;
        let pool = secluded(&pair.recv, 2 * SIZE)?;
        let (source, target) = (pair.send.allocate(SIZE)?, pair.recv.register(&pool.part(0..SIZE))?);
        unmap_end(&pool);
        rig.fabric.link("soft2").down();
        await_path("soft0 -> soft3");
        deliver(&pair, &source, &target, SIZE, 1)
    });
}

#[test]
fn a_request_that_is_open_on_it_fails_both_ends_with_the_reason() {
    case().run(|rig, net| {
        let pair = net.pair(0, 2)?;
        let target = secluded(&pair.recv, SIZE)?;
        let receive = pair.recv.recv(target.all(), 0)?;
        unmap_end(&target);
        rig.fabric.link("soft2").down();
        refused(receive.wait_for(TIMEOUT), Code::SYSTEM_ERROR, &WHY);
        eventually("the sender's end", || sessions().iter().all(|session| session["cause"] == "bad_address"));
        Ok(())
    });
}

#[test]
fn a_standby_that_finds_no_gpu_memory_at_all_is_not_taken() {
    let topology = Topology::infiniband(4).device(3, |device| device.lacks_peer_memory = true);
    case_on(topology).set("NCCL_KEEL_FAR_GPU_MOVES", 1).run(|rig, net| {
        let pair = net.pair(0, 2)?;
        let (source, target) = rig.allocate_both(&pair, Memory::Gpu, SIZE)?;
        rig.fabric.link("soft2").down();
        eventually("the failover", || sessions().iter().all(|session| session["recoveries"] != 0));
        deliver(&pair, &source, &target, SIZE, 1)
    });
}
