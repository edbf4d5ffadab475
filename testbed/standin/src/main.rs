//! `keel-job` runs checked collectives under an unmodified NCCL or RCCL, on the stand-in in `runtime/`.
//!
//! The `launcher` starts this program again for each `rank`, and every rank runs the same list of `step`s.

mod communicator;
mod launcher;
mod nccl;
mod options;
mod rank;
mod rendezvous;
mod step;

use std::process::ExitCode;

use clap::Parser;

use crate::options::Options;

fn main() -> ExitCode {
    let options = Options::parse();
    if let Some(rendezvous) = rendezvous::Rendezvous::from_environment() {
        rank::run(&options, rendezvous);
        return ExitCode::SUCCESS;
    }
    match launcher::run(&options) {
        Ok(()) => {
            println!("job: passed");
            ExitCode::SUCCESS
        }
        Err(error) => {
            println!("job: FAILED: {error:#}");
            ExitCode::FAILURE
        }
    }
}
