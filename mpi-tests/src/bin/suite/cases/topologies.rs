//! Several peers at once.

use anyhow::Result;
use keel_driver::{DEFAULT_TIMEOUT, Plan, stream};
use keel_mpi_tests::Link;

use crate::job::Job;

pub fn fan_in(job: &Job) -> Result<()> {
    stream_between(job, |_, to| to == 0)
}

pub fn fan_out(job: &Job) -> Result<()> {
    stream_between(job, |from, _| from == 0)
}

pub fn all_to_all(job: &Job) -> Result<()> {
    stream_between(job, |_, _| true)
}

/// Runs a stream with its own data, all at the same time, for each pair of ranks that is `wanted`.
fn stream_between(job: &Job, wanted: fn(usize, usize) -> bool) -> Result<()> {
    job.with_net(|net| {
        let ranks = job.ranks.count();
        // Ranks of one parity share a side in the guest, and a device's traffic to itself skips the wire.
        let device = (job.ranks.rank() / 2) as i32 % net.devices()?;
        let (mut links, mut streams) = (Vec::new(), Vec::new());
        for pair in 0..ranks * ranks {
            let (from, to) = (pair / ranks, pair % ranks);
            if from != to
                && wanted(from, to)
                && let Some(mut link) = Link::open(job.ranks, net, device, from, to)?
            {
                link.close_listener()?;
                streams.push(link.stream(Plan { seed: pair as u64, ..Plan::mixed(100, 64 << 10) })?);
                links.push(link);
            }
        }
        stream::run(&mut streams.iter_mut().collect::<Vec<_>>(), DEFAULT_TIMEOUT)?;
        job.barrier()?;
        drop(streams);
        links.into_iter().try_for_each(Link::close)
    })
}
