//! Two ranks move verified data through a table, and rank 0 prints latency and bandwidth by size.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use keel_driver::{PATIENCE, Plan, Properties, log};
use keel_mpi_tests::{Link, Ranks, Subject, softverbs};

const SIZES: [usize; 8] = [8, 256, 4 << 10, 32 << 10, 128 << 10, 1 << 20, 4 << 20, 16 << 20];
/// Each figure comes from at least this much traffic, however fast the devices are.
const SAMPLE_TIME: Duration = Duration::from_millis(300);

/// Streams verified data between two ranks. Run it under `mpirun -np 2`.
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    subject: Subject,
    /// The device's index in the table
    #[arg(long, default_value_t = 0)]
    device: i32,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let ranks = Ranks::join()?;
    if let Err(error) = demo(&options, &ranks) {
        eprintln!("rank {}: {error:#}", ranks.rank());
        log::warnings().iter().for_each(|warning| eprintln!("  {warning}"));
        ranks.abort();
    }
    Ok(())
}

fn demo(options: &Options, ranks: &Ranks) -> Result<()> {
    ensure!(ranks.count() == 2, "run this under `mpirun -np 2`");
    let say = |line: String| {
        if ranks.rank() == 0 {
            println!("{line}");
        }
    };
    let table = options.subject.load()?;
    let net = table.open()?;
    let device = net.properties(options.device)?;
    let there = Link::towards(ranks, &net, options.device, 0)?;
    let back = Link::towards(ranks, &net, options.device, 1)?;

    say(format!(
        "Two ranks, through the v{} table of `{}`; rank 0 is on {}.",
        table.version(),
        table.name(),
        device.name
    ));
    if is_emulated(&device) {
        say("EMULATED device: these figures say nothing about a real NIC.".into());
    }
    say(format!("\n{:>8} {:>14} {:>18} {:>10}", "size", "latency (us)", "bandwidth (MB/s)", "messages"));
    let mut total = 0;
    for size in SIZES {
        let latency = latency(ranks, [&there, &back], size)?;
        let (messages, elapsed) = stream(ranks, &there, size)?;
        let bytes = messages * size as u64;
        let (micros, rate) = (latency.as_secs_f64() * 1e6, bytes as f64 / elapsed.as_secs_f64() / 1e6);
        say(format!("{:>8} {micros:>14.1} {rate:>18.2} {messages:>10}", human(size)));
        total += bytes;
    }
    say("\nLatency is half the median round trip. Bandwidth includes writing and checking every byte.".into());
    say(format!("All {:.1} MB of the streams arrived intact.", total as f64 / 1e6));
    ranks.barrier()?;
    there.close()?;
    back.close()?;
    Ok(net.finalize()?)
}

/// Rank 1 sends and rank 0 answers. Each receive is posted ahead of its send, as NCCL does.
fn latency(ranks: &Ranks, [there, back]: [&Link; 2], size: usize) -> Result<Duration> {
    let (inbound, outbound) = if there.receives() { (there, back) } else { (back, there) };
    let (received, sent) = (inbound.allocate(size)?, outbound.allocate(size)?);
    sent.fill(0..size, size as u64);
    let mut trips = Vec::new();
    repeat_for_sample_time(ranks, |count| {
        let mut arrival = inbound.post(received.all(), 0)?;
        ranks.barrier()?;
        for remaining in (0..count).rev() {
            let start = Instant::now();
            let opening = (!there.receives()).then(|| outbound.post(sent.all(), 0)).transpose()?;
            arrival.wait()?;
            if remaining > 0 {
                arrival = inbound.post(received.all(), 0)?;
            }
            opening.map_or_else(|| outbound.post(sent.all(), 0), Ok)?.wait()?;
            trips.push(start.elapsed());
        }
        Ok(())
    })?;
    received.verify(0..size, size as u64)?;
    trips.sort();
    // Only the rank that opens a trip sees the whole of it.
    let median = if there.receives() { Duration::ZERO } else { trips[trips.len() / 2] };
    Ok(Duration::from_nanos(ranks.max(median.as_nanos() as u64)? / 2))
}

/// Gives the number of messages and the time that they took.
fn stream(ranks: &Ranks, link: &Link, size: usize) -> Result<(u64, Duration)> {
    let depth = ((32 << 20) / size).min(8);
    let mut stream = link.stream(Plan { depth, seed: size as u64, ..Plan::fixed(0, size) })?;
    ranks.barrier()?;
    repeat_for_sample_time(ranks, |count| {
        stream.end_at(stream.posted() + count * depth as u64);
        Ok(stream.run(PATIENCE).map(drop)?)
    })?;
    Ok((stream.report().messages, stream.report().elapsed))
}

/// Calls `round` with 1, 2, 4 and so on, until the ranks agree that the time is up.
fn repeat_for_sample_time(ranks: &Ranks, mut round: impl FnMut(u64) -> Result<()>) -> Result<()> {
    let start = Instant::now();
    let mut count = 1;
    loop {
        round(count)?;
        if ranks.max(u64::from(start.elapsed() > SAMPLE_TIME))? != 0 {
            return Ok(());
        }
        count *= 2;
    }
}

fn is_emulated(device: &Properties) -> bool {
    let on_pci = device.pci_path.as_ref().is_some_and(|path| path.contains("/pci"));
    let software = ["rxe", "siw"].iter().any(|driver| device.name.starts_with(driver));
    software || !on_pci || softverbs().is_some()
}

fn human(size: usize) -> String {
    match size.ilog2() {
        20.. => format!("{} MiB", size >> 20),
        10.. => format!("{} KiB", size >> 10),
        _ => format!("{size} B"),
    }
}
