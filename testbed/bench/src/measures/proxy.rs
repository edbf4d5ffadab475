//! The processor time of real NCCL's proxy thread, with each transport under it. `keel-job` runs the collectives.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use keel_driver::build_dir;

use crate::bench::Bench;
use crate::contender::{BASELINE, Transport};
use crate::results::{Bound, Figure, Measurement};

const RANKS: usize = 2;
const WORDS_PER_MIB: usize = 1 << 18;
/// Each collective, with the MiB of a rank's input.
const CASES: [(&str, usize); 4] =
    [("all-reduce", 1), ("all-to-all", 1), ("all-reduce", 64), ("all-to-all", 64)];

pub fn take(bench: &Bench, out: &mut Measurement) -> Result<()> {
    if !cfg!(target_arch = "x86_64") {
        println!("skipped: the stand-in for CUDA needs x86-64");
        return Ok(());
    }
    // Another release would bring another proxy.
    let transports: Vec<_> = bench
        .transports
        .iter()
        .filter(|transport| !transport.is_nvidia() || transport.name == BASELINE)
        .collect();
    ensure!(!transports.is_empty(), "it needs a plugin or {BASELINE}");
    for turn in bench.options.turns(7, transports.len()) {
        let transport = transports[turn];
        let times = run_job(bench, transport).context(transport.name.clone())?;
        for ((collective, mib), seconds) in CASES.into_iter().zip(times) {
            let figure = Figure::new(format!("Proxy thread, {collective} of {mib} MiB"), "ms");
            out.record(figure.versus_baseline(Bound::Under(1.0)), &transport.name, 1e3 * seconds);
        }
    }
    Ok(())
}

/// Gives a rank's time for one collective of each case.
fn run_job(bench: &Bench, transport: &Transport) -> Result<Vec<f64>> {
    let mut job = Command::new(build_dir().join("keel-job"));
    job.env("KEEL_CACHE", &bench.options.cache).env("NCCL_SET_THREAD_NAME", "1");
    // For LL128, softverbs would copy line by line, on the proxy thread.
    job.env("NCCL_PROTO", "Simple");
    job.args(["--hosts", &RANKS.to_string(), "--nccl", BASELINE.trim_start_matches("nccl-")]);
    if transport.is_nvidia() {
        job.args(["--net", "IB"]);
    } else {
        job.arg(format!("env=NCCL_NET_PLUGIN={}", transport.library.display()));
    }
    job.arg("init");
    // A turn moves a MiB for each of its milliseconds.
    let repeats = CASES.map(|(_, mib)| (bench.options.turn().as_millis() as usize / mib).max(1));
    for ((collective, mib), repeats) in CASES.into_iter().zip(repeats) {
        let words = mib * WORDS_PER_MIB / if collective == "all-to-all" { RANKS } else { 1 };
        // The first makes connections, and touches their buffers.
        let [first, timed] = [1, repeats].map(|times| format!("{collective}={words},{times}"));
        job.args([&first, "barrier", "proxy-time", &timed, "barrier", "proxy-time"]);
    }
    let output = job.arg("destroy").output().context("cannot run keel-job")?;
    let log = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "the job failed:\n{log}");

    let mut times = vec![0.0; CASES.len()];
    for rank in 0..RANKS {
        let mark = format!("rank {rank}: proxy time: ");
        let readings =
            log.lines().filter_map(|line| line.split_once(&mark)?.1.strip_suffix(" s")?.parse().ok());
        let readings: Vec<f64> = readings.collect();
        ensure!(readings.len() == 2 * CASES.len(), "rank {rank} did not give every time:\n{log}");
        for ((time, pair), repeats) in times.iter_mut().zip(readings.chunks(2)).zip(repeats) {
            *time += (pair[1] - pair[0]) / (RANKS * repeats) as f64;
        }
    }
    Ok(times)
}
