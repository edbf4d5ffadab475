//! One message at a time, in host memory.

use anyhow::Result;

use crate::job::{Job, MIB, Message, SMALL};

pub fn register_host_memory(job: &Job) -> Result<()> {
    job.with_link(|link| Ok(link.allocate(SMALL)?.deregister()?))
}

pub fn simple(job: &Job) -> Result<()> {
    job.with_link(|link| job.transfer_new(link, SMALL, 42))
}

pub fn several_sizes(job: &Job) -> Result<()> {
    let sizes = [1, 64, 256, 1024, 4096, 16384, 65536];
    job.with_link(|link| sizes.into_iter().try_for_each(|size| job.transfer_new(link, size, 100)))
}

pub fn zero_bytes(job: &Job) -> Result<()> {
    job.with_link(|link| {
        job.transfer(link, &link.allocate(SMALL)?, Message { sent: 0, ..Message::whole(SMALL, 50) })
    })
}

pub fn sequential(job: &Job) -> Result<()> {
    job.with_link(|link| {
        let memory = link.allocate(SMALL)?;
        (0..100).try_for_each(|tag| job.transfer(link, &memory, Message::whole(SMALL, tag)))
    })
}

pub fn large(job: &Job) -> Result<()> {
    job.with_link(|link| job.transfer_new(link, 16 * MIB, 400))
}
