//! Memory that only the NIC may touch. softverbs supplies it; elsewhere these cases skip.

use anyhow::{Result, ensure};
use keel_driver::abi::PTR_CUDA;
use keel_driver::{Buffer, Net, Registration, pattern};
use keel_mpi_tests::{End, Link, softverbs};
use softverbs_control::GpuBuffer;

use crate::job::{Job, SMALL, Skip, expect_eq, wait};

pub fn register(job: &Job) -> Result<()> {
    with_gpu_memory(job, |_, _, _| Ok(()))
}

pub fn flush_after_receive(job: &Job) -> Result<()> {
    const TAG: i32 = 200;
    with_gpu_memory(job, |link, gpu, memory| {
        let mut message = [0; SMALL];
        pattern::fill(&mut message, TAG as u64);
        if !link.receives() {
            gpu.write(0, &message);
        }
        let request = link.post(memory.all(), TAG)?;
        job.barrier()?;
        expect_eq("the size", wait(&request)?[0], SMALL)?;
        if let End::Recv(comm) = &link.end {
            ensure!(gpu.read(0, SMALL) != message, "the bytes show before the flush, so it proves nothing");
            if let Some(flush) = comm.iflush(&[memory.all()])? {
                wait(&flush)?;
            }
            pattern::verify(&gpu.read(0, SMALL), TAG as u64)?;
        }
        job.barrier()
    })
}

fn with_gpu_memory(
    job: &Job,
    body: impl FnOnce(&Link, &GpuBuffer, &Registration) -> Result<()>,
) -> Result<()> {
    job.with_net(|net| {
        let gpu = allocate(net)?;
        job.with_link_on(net, 0, |link| {
            // SAFETY: `gpu` outlives the link, and so the registration.
            let memory = link.register(&unsafe { Buffer::foreign(gpu.as_ptr(), gpu.size(), PTR_CUDA) })?;
            body(link, &gpu, &memory)?;
            Ok(memory.deregister()?)
        })
    })
}

fn allocate(net: &Net) -> Result<GpuBuffer> {
    let softverbs = softverbs().ok_or(Skip("GPU memory is available only on softverbs".into()))?;
    ensure!(net.properties(0)?.ptr_support & PTR_CUDA != 0, Skip("the table offers no GPU support".into()));
    Ok(softverbs.gpu_buffer_needing_flush(SMALL))
}
