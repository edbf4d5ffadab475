//! Two ranks stream verified data, and a cable is pulled under them. `mpi-tests/demo` runs this where NCCL cannot.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Error, Result, ensure};
use keel_driver::stream::Stream;
use keel_driver::{DEFAULT_TIMEOUT, Library, Plan, log};
use keel_mpi_tests::{Link, Ranks};
use keel_rig::in_guest;
use softverbs_control::{FABRIC_VARIABLE, Fabric, Topology};

const TICK: Duration = Duration::from_millis(500);
const TICKS_BEFORE: u32 = 3;
const TICKS_AFTER: u32 = 4;
/// The switch port of the receiver's first NIC, in the guest.
const PULL: [&str; 4] = ["link", "set", "swa0", "down"];

fn main() -> Result<()> {
    let is_emulated = in_guest() || env::var_os(FABRIC_VARIABLE).is_some();
    ensure!(
        is_emulated,
        "this takes a link down, so it runs only in the guest or on softverbs: use `make demo`"
    );
    let ranks = Ranks::join()?;
    if let Err(error) = demo(&ranks) {
        eprintln!("rank {}: {error:#}", ranks.rank());
        log::warnings().iter().for_each(|warning| eprintln!("  {warning}"));
        ranks.abort();
    }
    Ok(())
}

fn demo(ranks: &Ranks) -> Result<()> {
    let net = Library::keel()?.table(12)?.open()?;
    let link = Link::towards(ranks, &net, 0, 0)?;
    let mut stream = link.stream(Plan::fixed(u64::MAX, 64 << 10))?;
    ranks.barrier()?;
    if link.receives() {
        narrate(&mut stream, &net.properties(0)?.name)?;
        // The sender cannot be ahead of the receives that are posted.
        stream.end_at(stream.posted());
        ranks.send(1, stream.posted());
    } else {
        let messages = loop {
            match ranks.try_recv() {
                Some(messages) => break messages,
                None => advance(&mut stream)?,
            }
        };
        stream.end_at(messages);
    }
    let report = stream.run(DEFAULT_TIMEOUT)?;
    if link.receives() {
        println!(
            "All {} messages arrived once, in order and intact. The longest pause was {} ms.",
            report.messages,
            report.longest_pause.map_or(0, |(pause, _)| pause.as_millis())
        );
    }
    ranks.barrier()?;
    drop(stream);
    link.close()?;
    Ok(net.finalize()?)
}

/// Pulls the cable part-way, and goes on until traffic has flowed for a while on the new path.
fn narrate(stream: &mut Stream, nic: &str) -> Result<()> {
    let (start, mut has_recovered) = (Instant::now(), false);
    let mut tick = |stream: &mut Stream| -> Result<bool> {
        let (began, before) = (Instant::now(), stream.report().bytes);
        while began.elapsed() < TICK {
            advance(stream)?;
        }
        for line in log::take().into_iter().filter(|line| line.level == log::WARN) {
            has_recovered |= line.text.contains("recovered after");
            println!("         {}", line.text);
        }
        let rate = (stream.report().bytes - before) as f64 / began.elapsed().as_secs_f64() / 1e6;
        println!("{:5.1} s  {rate:6.1} MB/s received and checked", start.elapsed().as_secs_f32());
        Ok(has_recovered)
    };
    for _ in 0..TICKS_BEFORE {
        tick(stream)?;
    }
    println!("         >>> Pulling the cable of {nic}");
    let nic = nic.to_owned();
    let pull = thread::spawn(move || pull_cable(&nic));
    while !tick(stream)? {
        ensure!(start.elapsed() < DEFAULT_TIMEOUT, "Keel has not recovered");
    }
    pull.join().expect("pulling the cable panicked")?;
    (1..TICKS_AFTER).try_for_each(|_| tick(stream).map(drop))
}

fn pull_cable(nic: &str) -> Result<()> {
    if in_guest() {
        ensure!(Command::new("ip").args(PULL).status()?.success(), "the cable could not be pulled");
    } else {
        Fabric::join(Topology::from_environment().map_err(Error::msg)?).link(nic).down();
    }
    Ok(())
}

/// The emulated NIC needs the core too.
fn advance(stream: &mut Stream) -> Result<()> {
    stream.poll()?;
    thread::yield_now();
    Ok(())
}
