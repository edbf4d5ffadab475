//! Many of everything, between two ranks.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use keel_driver::stream::Stream;
use keel_driver::{Buffer, DEFAULT_TIMEOUT, Net, Plan, Registration, Request};
use keel_mpi_tests::Link;

use crate::job::{Job, MIB, Message, SMALL, expect_eq, finish, prepare, wait};

/// 256 receives wait on each of 32 connections before the first send.
pub fn credit_depth(job: &Job) -> Result<()> {
    const CONNECTIONS: i32 = 32;
    const DEPTH: i32 = 256;
    job.with_net(|net| {
        let devices = net.devices()?;
        let links =
            (0..CONNECTIONS).map(|index| job.connect(net, index % devices)).collect::<Result<Vec<_>>>()?;
        let tags = |index: i32| index * DEPTH..(index + 1) * DEPTH;
        if job.receives() {
            let backlogs = links
                .iter()
                .zip(0..)
                .map(|(link, index)| Backlog::post(link, tags(index).map(|tag| (tag, tag as u64))));
            let backlogs = backlogs.collect::<Result<Vec<_>>>()?;
            job.barrier()?;
            for (index, backlog) in backlogs.into_iter().enumerate() {
                backlog.finish().with_context(|| format!("connection {index}"))?;
            }
        } else {
            job.barrier()?;
            for (link, index) in links.iter().zip(0..) {
                send_from_one_registration(link, tags(index))
                    .with_context(|| format!("connection {index}"))?;
            }
        }
        job.barrier()?;
        links.into_iter().try_for_each(Link::close)
    })
}

/// Posts all the sends before it tests any. Each has its tag for a seed.
fn send_from_one_registration(link: &Link, tags: std::ops::Range<i32>) -> Result<()> {
    let memory = link.allocate(tags.len() * SMALL)?;
    let mut requests = Vec::new();
    for (slot, tag) in tags.enumerate() {
        let range = slot * SMALL..(slot + 1) * SMALL;
        memory.fill(range.clone(), tag as u64);
        requests.push(link.post(memory.slice(range), tag)?);
    }
    requests.iter().try_for_each(|request| expect_eq("the size sent", wait(request)?[0], SMALL))?;
    Ok(memory.deregister()?)
}

/// Open requests, each with a registration and a seed of its own.
struct Backlog<'a> {
    link: &'a Link,
    open: Vec<(Request, Registration, u64)>,
}

impl<'a> Backlog<'a> {
    fn post(link: &'a Link, tags_and_seeds: impl Iterator<Item = (i32, u64)>) -> Result<Self> {
        let open = tags_and_seeds.map(|(tag, seed)| {
            let memory = prepare(link, SMALL, seed)?;
            Ok((link.post(memory.all(), tag)?, memory, seed))
        });
        Ok(Self { link, open: open.collect::<Result<_>>()? })
    }

    fn finish(self) -> Result<()> {
        for (request, memory, seed) in &self.open {
            finish(self.link, request, memory, *seed)?;
        }
        Ok(self.open.into_iter().try_for_each(|(_, memory, _)| memory.deregister())?)
    }
}

/// The second registration must outlive the first.
pub fn register_twice(job: &Job) -> Result<()> {
    job.with_link(|link| {
        let buffer = Buffer::new(SMALL);
        let (first, second) = (link.register(&buffer)?, link.register(&buffer)?);
        job.transfer(link, &first, Message::whole(SMALL, 1))?;
        first.deregister()?;
        job.transfer(link, &second, Message::whole(SMALL, 2))?;
        Ok(second.deregister()?)
    })
}

pub fn many_registrations(job: &Job) -> Result<()> {
    job.with_link(|link| {
        let all = (0..512).map(|_| link.allocate(SMALL)).collect::<Result<Vec<_>, _>>()?;
        for (memory, tag) in all.into_iter().zip(0..) {
            job.transfer(link, &memory, Message::whole(SMALL, tag))?;
            memory.deregister()?;
        }
        Ok(())
    })
}

/// All 50 are open at once, so only their order tells them apart.
pub fn tag_reuse(job: &Job) -> Result<()> {
    job.with_link(|link| Backlog::post(link, (0..50).map(|seed| (0, seed)))?.finish())
}

pub fn size_sweep(job: &Job) -> Result<()> {
    #[rustfmt::skip]
    const SIZES: [usize; 25] = [
        1, 2, 7, 8, 63, 64, 65, 127, 128, 129, 1000, 1024, 4095, 4096, 4097, 8192, 8193, 65536, 131071, 524288,
        MIB, MIB + 1, 4 * MIB, 16 * MIB, 64 * MIB,
    ];
    job.with_link(|link| SIZES.into_iter().try_for_each(|size| job.transfer_new(link, size, 1)))
}

pub fn endurance(job: &Job) -> Result<()> {
    job.with_link(|link| {
        let report = link.stream(Plan::mixed(10_000, SMALL))?.run(DEFAULT_TIMEOUT)?;
        expect_eq("messages", report.messages, 10_000)
    })
}

/// As in NCCL, one thread connects while another moves data.
pub fn connections_under_load(job: &Job) -> Result<()> {
    job.with_net(|net| {
        job.with_link_on(net, 0, |busy| {
            let mut load = busy.stream(Plan::mixed(u64::MAX, SMALL))?;
            let stop = AtomicBool::new(false);
            thread::scope(|scope| {
                let progress = scope.spawn(|| keep_moving(&mut load, &stop));
                let outcome = hold_connections(job, net, 1000);
                stop.store(true, Ordering::Relaxed);
                progress.join().map_err(|_| anyhow!("the load panicked"))?.context("the load").and(outcome)
            })?;
            ensure!(load.report().messages > 0, "the load never moved");
            load.end_at(job.ranks.max(load.posted())?);
            Ok(load.run(DEFAULT_TIMEOUT).map(drop)?)
        })
    })
}

fn keep_moving(load: &mut Stream, stop: &AtomicBool) -> Result<()> {
    while !stop.load(Ordering::Relaxed) {
        load.poll()?;
        // Two ranks with two threads each may have only two cores.
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// Opens them all, then moves a message through each, then closes them.
fn hold_connections(job: &Job, net: &Net, count: i32) -> Result<()> {
    let mut links = Vec::new();
    for index in 0..count {
        let mut link = job.connect(net, 0).with_context(|| format!("connection {index}"))?;
        link.close_listener()?;
        links.push(link);
    }
    for (link, tag) in links.iter().zip(0..) {
        job.transfer_new(link, SMALL, tag).with_context(|| format!("connection {tag}"))?;
    }
    links.into_iter().try_for_each(Link::close)
}
