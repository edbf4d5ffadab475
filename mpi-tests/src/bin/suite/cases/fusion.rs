//! Devices made by `makeVDevice`.

use std::env;

use anyhow::{Result, ensure};
use keel_driver::{Code, DEFAULT_TIMEOUT, Net, Plan, stream};
use keel_mpi_tests::Link;

use crate::job::{Job, MIB, Message, Skip, expect_eq};

pub fn properties(job: &Job) -> Result<()> {
    job.with_net(|net| {
        let (members, count) = (job.members(net, 0..2)?, net.devices()?);
        let device = net.fuse(&members)?;
        expect_eq("the new device and the count", (device, net.devices()?), (count, count + 1))?;
        let (first, second) = (net.properties(members[0])?, net.properties(members[1])?);
        let fused = net.properties(device)?;
        expect_eq("the name", fused.name, format!("{}+{}", first.name, second.name))?;
        expect_eq("the speed", fused.speed, first.speed + second.speed)?;
        expect_eq("the members", fused.members, Some(members))
    })
}

pub fn no_members(job: &Job) -> Result<()> {
    job.with_net(|net| expect_refusal(job, net, 0, &job.members(net, 0..0)?))
}

pub fn negative_count(job: &Job) -> Result<()> {
    job.with_net(|net| expect_refusal(job, net, -1, &job.members(net, 0..0)?))
}

pub fn unknown_member(job: &Job) -> Result<()> {
    job.with_net(|net| expect_refusal(job, net, 2, &[job.members(net, 0..1)?[0], net.devices()?]))
}

pub fn merging_disabled(job: &Job) -> Result<()> {
    const SETTING: &str = "NCCL_IB_MERGE_NICS";
    ensure!(job.table.version() >= 11, Skip("without finalize, settings are read only once".into()));
    let previous = env::var_os(SETTING);
    // SAFETY: between cases the plugin has no thread, and MPI's are idle.
    unsafe { env::set_var(SETTING, "0") };
    let outcome = job.with_net(|net| expect_refusal(job, net, 2, &job.members(net, 0..2)?));
    // SAFETY: as above.
    unsafe { previous.map_or_else(|| env::remove_var(SETTING), |value| env::set_var(SETTING, value)) };
    outcome
}

fn expect_refusal(job: &Job, net: &Net, count: i32, members: &[i32]) -> Result<()> {
    let devices = net.devices()?;
    // SAFETY: the count does not exceed the members.
    let (code, _) = unsafe { job.table.make_vdevice(count, members) };
    expect_eq("makeVDevice", code, Code::INVALID_USAGE)?;
    expect_eq("the device count after a refusal", net.devices()?, devices)
}

pub fn repeated_member(job: &Job) -> Result<()> {
    job.with_net(|net| {
        let members = job.members(net, 0..2)?;
        let device = net.fuse(&[members[0], members[1], members[0]])?;
        let fused = net.properties(device)?;
        expect_eq("the speed", fused.speed, 2 * net.properties(members[0])?.speed)?;
        expect_eq("the members", fused.members, Some(members))?;
        job.with_link_on(net, device, |link| job.transfer_new(link, MIB, 1))
    })
}

/// First the receiver has two NICs and the sender one, then the reverse.
pub fn two_against_one(job: &Job) -> Result<()> {
    job.with_net(|net| {
        let fused = job.fuse(net, 0..2)?;
        for fused_rank in 0..2 {
            let device = if job.ranks.rank() == fused_rank { fused } else { 0 };
            job.with_link_on(net, device, |link| {
                [1, 4096, 65537, 4 * MIB].into_iter().try_for_each(|size| job.transfer_new(link, size, 1))
            })?;
        }
        Ok(())
    })
}

/// Sizes and addresses around the 128 bytes at which a message may be split.
pub fn unaligned_sizes(job: &Job) -> Result<()> {
    const SIZES: [usize; 12] = [1, 127, 129, 255, 257, 383, 385, 4095, 4097, 65535, 131073, MIB + 13];
    job.with_net(|net| {
        job.with_link_on(net, job.fuse(net, 0..3)?, |link| {
            for size in SIZES {
                let memory = link.allocate(size + 256)?;
                for offset in [0, 3] {
                    job.transfer(
                        link,
                        &memory,
                        Message { offset, sent: size, room: size + 100, tag: offset as i32 },
                    )?;
                }
            }
            Ok(())
        })
    })
}

pub fn huge(job: &Job) -> Result<()> {
    job.with_net(|net| {
        job.with_link_on(net, job.fuse(net, 0..2)?, |link| job.transfer_new(link, 64 * MIB, 1))
    })
}

pub fn both_directions(job: &Job) -> Result<()> {
    job.with_net(|net| {
        let device = job.fuse(net, 0..2)?;
        let links = [Link::towards(job.ranks, net, device, 0)?, Link::towards(job.ranks, net, device, 1)?];
        let plan = |seed| Plan { seed, ..Plan::mixed(32, MIB) };
        stream::run(&mut [&mut links[0].stream(plan(0))?, &mut links[1].stream(plan(1))?], DEFAULT_TIMEOUT)?;
        job.barrier()?;
        links.into_iter().try_for_each(Link::close)
    })
}
