//! What a step journal, a trace and NCCL's profiler add to a message.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use keel_rig::{Cluster, wait_until};
use serde_json::{Value, json};

use crate::bench::{self, Bench};
use crate::callgrind::{Counter, Event};
use crate::orders::{Load, Order};
use crate::results::{Bound, Figure, Measurement};

/// With the warm-up, it leaves room in a comm's journal. A full one would only count its requests.
const REPEATS: usize = 1024;

/// Of one message.
struct Cost {
    instructions: f64,
    work_requests: f64,
}

impl Cost {
    fn of(counter: &mut Counter, name: &str) -> Result<Self> {
        let instructions = counter.count(name, Load::Window, REPEATS)?;
        Ok(Self { instructions, work_requests: counter.worker.ask(&Order::CountWork)? })
    }
}

pub fn take(bench: &Bench, out: &mut Measurement) -> Result<()> {
    for transport in bench.transports.iter().filter(|transport| !transport.is_nvidia()) {
        let cluster = bench::softverbs();
        let start = |settings| Counter::start(bench, &cluster, transport, Event::Instructions, settings);
        let mut counter = start(&[])?;
        let plain = Cost::of(&mut counter, "unobserved")?;
        let (trace, profiler) = (traced(&mut counter, &cluster)?, profiled(&mut counter)?);
        drop(counter);
        let setting = format!("NCCL_KEEL_JOURNAL_DIR={}", cluster.path("journal").display());
        let journal = journalled(&mut start(&[&setting])?, &cluster)?;

        let mut extra_work = 0_f64;
        for (name, cost) in [("a step journal", journal), ("a trace", trace), ("a profiler", profiler)] {
            let figure = Figure::new(format!("Extra instructions, {name}"), "");
            let extra = cost.instructions - plain.instructions;
            out.record(figure.target(None, Bound::AtMost(200.0)), &transport.name, extra);
            extra_work = extra_work.max((cost.work_requests - plain.work_requests).abs());
        }
        let figure = Figure::new("Change in work requests, any of these", "");
        out.record(figure.target(None, Bound::AtMost(0.0)), &transport.name, extra_work);
    }
    Ok(())
}

fn journalled(counter: &mut Counter, cluster: &Cluster) -> Result<Cost> {
    let cost = Cost::of(counter, "journal")?;
    counter.worker.ask::<()>(&Order::BeginStep)?;
    wait_until("the journal", || fs::read_dir(cluster.path("journal")).is_ok_and(|files| files.count() > 0));
    Ok(cost)
}

fn profiled(counter: &mut Counter) -> Result<Cost> {
    counter.worker.ask::<usize>(&Order::Profile(true))?;
    let cost = Cost::of(counter, "profiler")?;
    let events: usize = counter.worker.ask(&Order::Profile(false))?;
    ensure!(events >= 2 * REPEATS, "the profiler got only {events} events");
    Ok(cost)
}

fn traced(counter: &mut Counter, cluster: &Cluster) -> Result<Cost> {
    let expect_running = |action| {
        let answer = ask_trace(cluster, action)?;
        ensure!(answer["answer"] == "running", "the trace is not on: {answer}");
        Ok(())
    };
    expect_running(json!({"start": {"span": {"time": {"from": 0, "length": 600_000}}, "history": false}}))?;
    let cost = Cost::of(counter, "trace")?;
    expect_running(json!("poll"))?;
    ask_trace(cluster, json!("stop")).map(|_| cost)
}

/// Asks the cluster's one process, as `keel trace` does.
fn ask_trace(cluster: &Cluster, action: Value) -> Result<Value> {
    let folder = fs::read_dir(cluster.path("sockets"))?.next().context("there is no query socket")??.path();
    let mut names = fs::read_dir(&folder)?.flatten().map(|entry| entry.file_name().display().to_string());
    let name = names.find(|name| name.ends_with(".sock")).context("there is no query socket")?;
    // The whole path may be too long for a socket's address.
    let folder = File::open(folder)?;
    let mut socket = UnixStream::connect(format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()))?;
    let request = json!({"version": 1, "ask": "trace", "id": 1, "action": action});
    socket.write_all(format!("{request}\n").as_bytes())?;
    let answer = BufReader::new(socket).lines().next().context("the process did not answer")??;
    Ok(serde_json::from_str(&answer)?)
}
