//! Memory that only the NIC may touch. softverbs supplies it; elsewhere these cases skip.

use anyhow::{Result, ensure};
use keel_driver::abi::PTR_CUDA;
use keel_driver::{End, Registration};
use keel_mpi_tests::Link;
use keel_rig::Memory;
use softverbs_control::Softverbs;

use crate::job::{Job, SMALL, Skip, expect_eq, wait};

pub fn register(job: &Job) -> Result<()> {
    with_gpu_memory(job, |_, _| Ok(()))
}

pub fn flush_after_receive(job: &Job) -> Result<()> {
    const TAG: i32 = 200;
    with_gpu_memory(job, |link, memory| {
        if !link.receives() {
            memory.fill(0..SMALL, TAG as u64);
        }
        let request = link.post(memory.all(), TAG)?;
        job.barrier()?;
        expect_eq("the size", wait(&request)?[0], SMALL)?;
        if let End::Recv(comm) = &link.end {
            let verify = || memory.verify(0..SMALL, TAG as u64);
            ensure!(verify().is_err(), "the bytes show before the flush, so it proves nothing");
            if let Some(flush) = comm.iflush(&[memory.all()])? {
                wait(&flush)?;
            }
            verify()?;
        }
        job.barrier()
    })
}

fn with_gpu_memory(job: &Job, body: impl FnOnce(&Link, &Registration) -> Result<()>) -> Result<()> {
    job.with_net(|net| {
        ensure!(Softverbs::loaded().is_some(), Skip("GPU memory is available only on softverbs".into()));
        ensure!(
            net.properties(0)?.ptr_support & PTR_CUDA != 0,
            Skip("the table offers no GPU support".into())
        );
        job.with_link_on(net, 0, |link| {
            let memory = Memory::Gpu.allocate(link, SMALL, true)?;
            body(link, &memory)?;
            Ok(memory.deregister()?)
        })
    })
}
