//! Making and closing connections.

use std::collections::HashSet;
use std::fs::File;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use keel_driver::abi::HANDLE_SIZE;
use keel_driver::{End, Listener, Net};
use keel_mpi_tests::Link;
use keel_rig::census::{Baseline, Usage, VerbsObjects, check_leaks};

use crate::job::{Job, SMALL, expect_eq, finish, prepare};

pub fn listen_and_connect(job: &Job) -> Result<()> {
    job.with_link(|link| {
        ensure!(!link.raw().is_null(), "there is no comm");
        expect_eq("having a listener", link.listener.is_some(), job.receives())
    })
}

/// Closes a new connection at once, then one on which a send and two receives are open.
pub fn close_without_waiting(job: &Job) -> Result<()> {
    job.with_net(|net| {
        job.connect(net, 0)?.close()?;
        job.with_link_on(net, 0, |link| {
            let memory = link.allocate(2 * SMALL)?;
            link.post(memory.slice(0..SMALL), 1)?;
            if link.receives() {
                link.post(memory.slice(SMALL..2 * SMALL), 2)?;
            }
            job.barrier()?;
            Ok(memory.deregister()?)
        })?;
        job.with_link_on(net, 0, |link| job.transfer_new(link, SMALL, 3))
    })
}

pub fn listen_close_listen(job: &Job) -> Result<()> {
    job.with_net(|net| {
        let device = job.fuse_if_possible(net, 0..4)?;
        for round in 0..3 {
            if round == 2 && job.receives() {
                net.listen(device)?.close()?;
            }
            job.with_link_on(net, device, |link| job.transfer_new(link, SMALL, round))?;
        }
        Ok(())
    })
}

pub fn simultaneous_listens(job: &Job) -> Result<()> {
    job.with_net(|net| {
        let (two, three) = (job.fuse_if_possible(net, 0..2)?, job.fuse_if_possible(net, 1..4)?);
        let devices = [two, two, three, 0];
        let (mut listeners, mut handles) = (Vec::new(), Vec::new());
        for device in devices {
            let listener = job.receives().then(|| net.listen(device)).transpose()?;
            handles.push(
                job.ranks.gather_handles(listener.as_ref().map_or([0; HANDLE_SIZE], Listener::handle))?[0],
            );
            listeners.push(listener);
        }
        expect_eq("distinct handles", handles.iter().collect::<HashSet<_>>().len(), devices.len())?;

        let mut links = Vec::new();
        for ((listener, handle), device) in listeners.into_iter().zip(handles).zip(devices) {
            let end = match &listener {
                Some(listener) => End::Recv(listener.accept()?),
                None => End::Send(net.connect(device, handle)?),
            };
            links.push(Link { end, listener });
        }
        for (link, tag) in links.iter().zip(200..) {
            let memory = prepare(link, SMALL, tag as u64)?;
            let request = link.post(memory.all(), tag)?;
            // The sender never tests, and the message must still arrive.
            if link.receives() {
                finish(link, &request, &memory, tag as u64)?;
            }
            // Keel lets a send finish when its memory is deregistered under it; NVIDIA's transport does not.
            if job.is_nvidia {
                job.barrier()?;
            }
            memory.deregister()?;
        }
        job.barrier()?;
        links.into_iter().try_for_each(Link::close)
    })
}

pub fn sequential(job: &Job) -> Result<()> {
    job.with_net(|net| {
        (0..5).try_for_each(|round| job.with_link_on(net, 0, |link| job.transfer_new(link, SMALL, round)))
    })
}

pub fn rapid_without_leaks(job: &Job) -> Result<()> {
    job.with_net(|net| {
        let device = job.fuse_if_possible(net, 0..3)?;
        let rdma = VerbsObjects::now()?;
        // The first connection may start threads and a link to the peer, which are there to stay.
        job.with_link_on(net, device, |link| {
            let _memory = link.allocate(SMALL)?;
            let held = VerbsObjects::now()?;
            let all_seen = held.qps > rdma.qps && held.mrs > rdma.mrs && held.cqs > 0 && held.pds > 0;
            ensure!(all_seen, "the counts are blind: {rdma:?} without a connection, {held:?} with one");
            Ok(())
        })?;
        job.barrier()?;
        let baseline = Baseline::Exactly(Usage::at_rest());
        job.barrier()?;

        for _ in 0..100 {
            job.connect(net, device)?.close()?;
        }
        let _leak = job.plant_leak.then(|| leak_of_every_kind(job, net, device)).transpose()?;
        job.barrier()?;
        check_leaks(rdma, baseline, Duration::from_secs(3))
    })
}

/// A connection, a registration, a file and a thread, which all last as long as the result.
fn leak_of_every_kind(job: &Job, net: &Net, device: i32) -> Result<impl Sized + use<>> {
    let memory = job.connect(net, device)?.allocate(SMALL)?;
    let (keep_waiting, dropped) = mpsc::channel::<()>();
    thread::spawn(move || dropped.recv());
    Ok((memory, File::open("/dev/null")?, keep_waiting))
}
