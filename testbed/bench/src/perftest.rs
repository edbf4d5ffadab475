//! perftest as the limit: bare RDMA writes, with no credits and no completion at the receiver.

use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use keel_rig::fabric::Nic;
use keel_rig::{Cluster, Side};

use crate::bench::Bench;
use crate::options::name_and_port;
use crate::orders::{SMALL, STEPS, Traffic};

/// A server whose client has failed ends by itself, also on another host.
const TIMEOUT_SECONDS: u64 = 120;
const SERVER_START_TIMEOUT: Duration = Duration::from_secs(20);

/// Gives the time for each message, or for each round trip.
pub fn run_traffic(bench: &Bench, cluster: &Cluster, traffic: Traffic, messages: usize) -> Result<f64> {
    let test = match traffic {
        Traffic::Stream { size } => {
            format!("ib_write_bw --size={size} --tx-depth={STEPS} --noPeak --report_gbits --output=bandwidth")
        }
        Traffic::PingPong => format!("ib_write_lat --size={SMALL} --output=latency"),
    };
    let gid = env::var("NCCL_IB_GID_INDEX").map(|index| format!("--gid-index={index}")).unwrap_or_default();
    let command = |side: Side, server: &str| {
        let device = cluster.name(Nic { side, rail: 0 });
        let (name, port) = name_and_port(&device);
        let line = format!(
            "timeout {TIMEOUT_SECONDS} {test} --iters={messages} --CPU-freq --ib-dev={name} --ib-port={port} {gid} {server}"
        );
        let mut command = cluster.command(side, &[], &line.split_whitespace().collect::<Vec<_>>());
        command.stdin(Stdio::null());
        command
    };
    let host =
        bench.options.peer.as_deref().map_or("127.0.0.1", |peer| peer.rsplit('@').next().unwrap_or(peer));
    let mut server = command(Side::B, "").stdout(Stdio::null()).spawn().context("cannot run perftest")?;
    let printed = run_client(&mut server, || command(Side::A, host).output())?;
    server.wait()?;
    let value: f64 = printed.trim().parse().with_context(|| format!("perftest printed {printed:?}"))?;
    Ok(match traffic {
        // Gigabits a second.
        Traffic::Stream { size } => 8e-9 * size as f64 / value,
        // Microseconds one way.
        Traffic::PingPong => 2e-6 * value,
    })
}

/// The server does not say when it listens, so the client tries until it is let in.
fn run_client(
    server: &mut Child,
    client: impl Fn() -> std::io::Result<std::process::Output>,
) -> Result<String> {
    let start = Instant::now();
    loop {
        thread::sleep(Duration::from_millis(50));
        let output = client()?;
        if output.status.success() {
            return Ok(String::from_utf8(output.stdout)?);
        }
        if server.try_wait()?.is_some() || start.elapsed() > SERVER_START_TIMEOUT {
            bail!("perftest failed: {}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
        }
    }
}
