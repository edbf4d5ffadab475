//! Runs Keel, NVIDIA's verbs transports and perftest in turns, and reports ratios. See docs/performance.md.
//!
//! This process only coordinates. Each contender runs in [`worker`] processes of its own, which take orders on
//! their standard input, so one of them may be on another host.

mod bench;
mod callgrind;
mod contender;
mod machine;
mod measures;
mod options;
mod orders;
mod page;
mod pair;
mod perftest;
mod plot;
mod results;
mod run;
mod tables;
mod worker;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

/// Measures Keel beside NVIDIA's verbs transports and perftest
#[derive(Parser)]
enum Command {
    /// Take measures, and merge them into the results file
    Run(Box<options::Options>),
    /// Print the names of the measures, each after the place where it runs
    List,
    /// Print the tables of a results file
    Show { results: PathBuf },
    /// Merge results into PAGE's own (PAGE.json), and redraw its tables and its plot (PAGE.svg)
    Render { page: PathBuf, results: Vec<PathBuf> },
    #[command(hide = true)]
    Worker { library: PathBuf },
}

fn main() -> ExitCode {
    execute(Command::parse()).map_or_else(
        |error| {
            eprintln!("keel-bench: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn execute(command: Command) -> Result<()> {
    match command {
        Command::Run(options) => run::run(&options)?,
        Command::List => {
            measures::ALL.iter().for_each(|measure| println!("{} {}", measure.place.name(), measure.name))
        }
        Command::Show { results } => page::show(&results)?,
        Command::Render { page, results } => page::render(&page, &results)?,
        Command::Worker { library } => worker::serve(&library)?,
    }
    Ok(())
}
