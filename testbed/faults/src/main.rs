//! Two processes stream verified data through the plugin while this one breaks the network between them.

mod cases;
mod pauses;
mod runner;
mod scenario;
mod soak;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::runner::Runner;

/// Streams verified data through Keel while the network fails: on Soft-RoCE in the guest, else on softverbs.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    mode: Mode,
    #[command(flatten)]
    runner: Runner,
}

#[derive(Subcommand)]
enum Mode {
    /// Runs the cases whose names contain one of the filters, or all.
    Test { filters: Vec<String> },
    /// Repeats the cases that measure a pause, and prints the longest against its target.
    Bench {
        filters: Vec<String>,
        #[arg(long, default_value_t = 3)]
        repeats: usize,
    },
    /// Injects random faults, shared out among the jobs.
    Soak {
        #[arg(long)]
        faults: u64,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
}

fn main() -> Result<()> {
    keel_rig::serve_if_rank();
    let Arguments { mode, runner } = Arguments::parse();
    match mode {
        Mode::Test { filters } => runner.run(&cases::matching(&filters)).map(drop),
        Mode::Bench { filters, repeats } => {
            let mut cases = cases::matching(&filters);
            cases.retain(|case| case.is_timed);
            let figures = (0..repeats).map(|_| runner.run(&cases)).collect::<Result<Vec<_>>>()?;
            pauses::print(runner.backend, &figures.concat());
            Ok(())
        }
        Mode::Soak { faults, seed } => soak::run(&runner, faults, seed),
    }
}
