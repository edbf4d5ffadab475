//! Runs Keel, NVIDIA's verbs transports and perftest in turns, and reports ratios. See docs/performance.md.
//!
//! This process only conducts. Each contender runs in [`worker`] processes of its own, which take orders on
//! their standard input, so one of them may be on another host.

mod bench;
mod contender;
mod measures;
mod process;
mod protocol;
mod results;
mod tables;
mod worker;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

/// Measures Keel beside NVIDIA's verbs transports and perftest
#[derive(Parser)]
enum Command {
    /// Take measures, and merge them into the results file
    Run(Box<bench::Options>),
    /// Print the names of the measures, each after the place where it runs
    List,
    #[command(hide = true)]
    Worker { library: PathBuf, devices: String },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Run(options) => bench::run(&options),
        Command::List => {
            measures::ALL.iter().for_each(|measure| println!("{} {}", measure.place.name(), measure.name));
            Ok(())
        }
        Command::Worker { library, devices } => worker::serve(&library, &devices),
    }
}
