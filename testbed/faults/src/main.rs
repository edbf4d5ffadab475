//! Processes stream verified data through the plugin while this one breaks the network between them.

mod bulk;
mod cases;
mod collectives;
mod figures;
mod full_hosts;
mod job;
mod runner;
mod scenario;
mod soak;
mod star;

use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use keel_rig::Keel;

use crate::runner::Runner;

/// Streams verified data through Keel while the network fails: on Soft-RoCE in the guest, else on softverbs.
#[derive(Parser)]
struct Arguments {
    #[command(subcommand)]
    mode: Mode,
    #[command(flatten)]
    runner: Runner,
    #[command(flatten)]
    size: cases::Size,
    #[command(flatten)]
    draws: cases::Draws,
    /// Another build of the plugin to run.
    #[arg(long, global = true, value_name = "PATH")]
    plugin: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Mode {
    /// Runs the cases whose names contain one of the filters, or all.
    Test {
        filters: Vec<String>,
        /// Also those that CI leaves out for their time.
        #[arg(long)]
        all: bool,
    },
    /// Repeats the cases that measure a pause, and prints the ranges against the targets.
    Bench {
        filters: Vec<String>,
        #[arg(long, default_value_t = 3)]
        repeats: usize,
    },
    /// Injects random faults, shared out among the jobs.
    Soak(soak::Options),
}

fn main() -> Result<()> {
    keel_rig::serve_if_rank();
    let Arguments { mode, runner, size, draws, plugin } = Arguments::parse();
    if let Some(plugin) = plugin {
        let path = plugin.canonicalize().with_context(|| plugin.display().to_string())?;
        // SAFETY: there is no other thread yet.
        unsafe { env::set_var(Keel::PATH_VARIABLE, path) };
    }
    match mode {
        Mode::Test { filters, all } => {
            let mut cases = cases::matching(&filters, size, draws);
            cases.retain(|case| case.is_test && (all || !case.is_slow));
            runner.run(&cases).map(drop)
        }
        Mode::Bench { filters, repeats } => {
            let mut cases = cases::matching(&filters, size, draws);
            cases.retain(|case| case.is_timed);
            let figures = (0..repeats).map(|_| runner.run(&cases)).collect::<Result<Vec<_>>>()?;
            figures::print(runner.backend, &figures.concat());
            Ok(())
        }
        Mode::Soak(options) => soak::run(&runner, &options),
    }
}
