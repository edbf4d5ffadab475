//! `keel bench`: the ranks connect to rank 0, which tells pairs of them what to measure through the plugin.

mod blame;
mod control;
mod coordinator;
mod heat_map;
mod launch;
mod link;
pub mod node_list;
mod plan;
mod pmi;
mod progress;
mod protocol;
mod rank_info;
mod rendezvous;
mod results;
mod standard;
mod text;
mod traffic;
mod worker;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::value_parser;
use keel::config::Config;

use self::control::ControlSocket;
use self::coordinator::Coordinator;
use self::launch::Launch;
use self::protocol::{Finish, Instruction};
use self::rank_info::RankInfo;
use self::results::{Load, Results};
use self::worker::Worker;
use crate::nccl::NcclArgs;
use crate::output::{Report, pretty};

const UNHEALTHY: u8 = 3;
const DUMP: &str = "NCCL_KEEL_DUMP";
/// How long a rank may be silent. It sends two keepalives a second, however busy it is.
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(20);

const EXAMPLES: &str = "\
Examples:
  mpirun -np 16 keel bench                        each rank with two neighbours
  srun -N 32 keel bench --all-pairs --all-rails --html fabric.html
  torchrun --nproc-per-node 8 --no-python keel bench --json
  keel bench --listen --all-rails                 by hand, on node1
  keel bench --connect node1                      by hand, on node2

Exit status: 0 if every link is healthy, 3 if one is not, 1 if the benchmark could not be run.";

/// Measure latency and bandwidth between ranks, and name the links that are slow or broken
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    coverage: plan::Coverage,
    /// The size of the messages that measure bandwidth, in KiB
    #[arg(long, value_name = "KIB", default_value_t = 512, value_parser = value_parser!(u32).range(1..=Load::MAX_KIB))]
    size: u32,
    /// How long each figure is measured, in milliseconds
    #[arg(long, value_name = "MS", default_value_t = 200, value_parser = value_parser!(u64).range(1..=600_000))]
    time: u64,
    /// Write and check every byte of every message. One core then limits the bandwidth
    #[arg(long)]
    verify_all: bool,
    /// A link is slow if its bandwidth is this far below the typical one [default: 30, or 75 on emulated devices]
    #[arg(long, value_name = "PERCENT", value_parser = value_parser!(u8).range(0..=100))]
    tolerance: Option<u8>,
    /// A link is also slow if it carries less than this, in Gbit/s
    #[arg(long, value_name = "GBPS", value_parser = positive)]
    min_gbps: Option<f64>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write a heat map to this file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Draw the progress bar although standard error seems to be no terminal, as under srun
    #[arg(long)]
    progress: bool,
    #[command(flatten)]
    nccl: NcclArgs,
    /// Without a launcher: be rank 0 of two, and wait for the other
    #[arg(long, conflicts_with = "connect", help_heading = "Rendezvous")]
    listen: bool,
    /// The host of rank 0. Without a launcher: be rank 1 of two
    #[arg(long, value_name = "HOST", help_heading = "Rendezvous")]
    connect: Option<String>,
    /// The TCP port of rank 0; with --listen, 0 takes any [default: derived from the job; by hand, 18617]
    #[arg(long, help_heading = "Rendezvous")]
    port: Option<u16>,
    /// How long to wait for all ranks to join, in seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u64).range(2..=86_400), help_heading = "Rendezvous")]
    timeout: u64,
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0).ok_or("not a number above 0")
}

impl Arguments {
    fn timeout(&self) -> Duration {
        Duration::from_secs(self.timeout)
    }

    fn keepalive_timeout(&self) -> Duration {
        self.timeout().min(KEEPALIVE_TIMEOUT)
    }

    fn load(&self) -> Load {
        Load { message_bytes: self.size as usize * 1024, time_ms: self.time, verify_all: self.verify_all }
    }
}

pub fn run(args: &Arguments) -> ExitCode {
    find_rank_and_run(args).unwrap_or_else(|error| fail(args, &error))
}

fn find_rank_and_run(args: &Arguments) -> Result<ExitCode> {
    let launch = Launch::find(args, &|name| std::env::var(name).ok())?;
    match run_rank(args, &launch) {
        // Standard output is rank 0's.
        Err(error) if launch.rank != 0 && !launch.is_by_hand => {
            Ok(Report::failure(format!("rank {}: {error:#}", launch.rank)).print())
        }
        outcome => outcome,
    }
}

fn run_rank(args: &Arguments, launch: &Launch) -> Result<ExitCode> {
    prepare_environment(&args.nccl)?;
    // The plugin reads the settings too, and warns for itself.
    let config = Arc::new(Config::from_env_quietly()?);
    if let Some(path) = args.html.as_ref().filter(|_| launch.rank == 0 || launch.is_by_hand) {
        try_writing(path).with_context(|| format!("cannot write {}", path.display()))?;
    }
    if launch.rank == 0 { run_coordinator(args, launch, &config) } else { run_worker(args, launch, &config) }
}

/// Checks that the path is writable, and leaves it as it was, since the benchmark may yet fail.
fn try_writing(path: &Path) -> std::io::Result<()> {
    if File::create_new(path).is_ok() {
        // The other of two ranks started by hand may be doing the same.
        let _ = fs::remove_file(path);
        return Ok(());
    }
    File::options().append(true).create(true).open(path).map(drop)
}

/// Exports the settings of `nccl.conf`, as NCCL does for its plugin.
fn prepare_environment(nccl: &NcclArgs) -> Result<()> {
    let environment = nccl.environment()?;
    let of_files = environment.variables().filter(|variable| variable.is_from_file());
    // A broken link is a finding here, and no reason for a dump.
    let no_dumps = environment.get(DUMP).is_none().then_some((DUMP, "0"));
    for (name, text) in
        of_files.map(|variable| (variable.name.as_str(), variable.text.as_str())).chain(no_dumps)
    {
        // SAFETY: the plugin has no threads yet, and no other thread reads the environment.
        unsafe { std::env::set_var(name, text) };
    }
    Ok(())
}

/// Runs rank 0. It prints before it lets the others exit, since a launcher ends the job when one rank fails.
fn run_coordinator(args: &Arguments, launch: &Launch, config: &Arc<Config>) -> Result<ExitCode> {
    let acceptor = rendezvous::Acceptor::open(launch, config)?;
    let (info, net) = RankInfo::collect(config);
    let (to_worker, to_coordinator) = ControlSocket::pair()?;
    let worker = Worker::start(net, to_coordinator, args.keepalive_timeout());
    let mut coordinator = Coordinator::new(launch.size, args.keepalive_timeout());
    coordinator.add(0, info, to_worker);
    match acceptor
        .accept_ranks(&mut coordinator, launch, args.timeout())
        .and_then(|()| coordinator.measure(args, launch))
    {
        Ok(results) => {
            let status = show(args, &results);
            let finish =
                Finish { healthy: results.healthy, results: launch.is_by_hand.then(|| results.into()) };
            coordinator.broadcast(&Instruction::Finish(finish));
            let _ = worker.wait();
            Ok(status)
        }
        Err(error) => {
            let status = fail(args, &error);
            coordinator.broadcast(&Instruction::Abort(format!("{error:#}")));
            Ok(status)
        }
    }
}

fn run_worker(args: &Arguments, launch: &Launch, config: &Arc<Config>) -> Result<ExitCode> {
    let (info, net) = RankInfo::collect(config);
    let control = rendezvous::join(launch, config, info, args.timeout())?;
    let Finish { healthy, results } = Worker::start(net, control, args.keepalive_timeout()).wait()?;
    Ok(results.map_or(status_of(healthy), |results| show(args, &results)))
}

fn show(args: &Arguments, results: &Results) -> ExitCode {
    let mut report = Report::success(if args.json { pretty(results) } else { text::render(results) });
    if let Some(path) = &args.html
        && let Err(cause) = fs::write(path, heat_map::render(results))
    {
        report.failure = Some(format!("cannot write {}: {cause}", path.display()));
    }
    report.print_with_status(status_of(results.healthy))
}

fn status_of(healthy: bool) -> ExitCode {
    if healthy { ExitCode::SUCCESS } else { UNHEALTHY.into() }
}

fn fail(args: &Arguments, error: &anyhow::Error) -> ExitCode {
    Report::of(Err(anyhow!("{error:#}")), args.json).print()
}
