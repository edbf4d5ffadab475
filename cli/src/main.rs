//! The `keel` tool.
#![cfg_attr(fuzzing, no_main, allow(dead_code))]

mod bench;
mod child;
mod describe;
mod devices;
mod doctor;
mod document;
mod drain;
mod drill;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod history;
mod installation;
mod legacy;
mod live;
mod logger;
mod manual;
mod metrics;
mod nccl;
mod output;
mod plugin;
mod run;
mod settings;
mod status;
mod top;
mod trace;
mod units;
mod why;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use self::output::Report;

/// Shows how the Keel network plugin sees this host, and what its jobs are doing.
#[derive(Parser)]
#[command(name = "keel", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Arguments),
    Doctor(doctor::Arguments),
    Bench(bench::Arguments),
    Status(status::Arguments),
    Trace(trace::Arguments),
    Top(top::Arguments),
    Why(why::Arguments),
    Metrics(metrics::Arguments),
    History(history::Arguments),
    /// Move every connection off a NIC with no fault, and keep later jobs off it
    #[command(after_help = drain::EXAMPLES)]
    Drain(drain::Arguments),
    /// Put a drained NIC back in use
    #[command(after_help = drain::EXAMPLES, mut_arg("force", |force| force.hide(true)))]
    Undrain(drain::Arguments),
    Drill(drill::Arguments),
    /// List the devices that Keel would offer NCCL here, or say why there is none
    #[command(after_help = "Examples:\n  keel devices\n  NCCL_IB_HCA='^=mlx5_2' keel devices --json")]
    Devices {
        #[command(flatten)]
        nccl: nccl::NcclArgs,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List the settings in force in this environment and nccl.conf
    #[command(after_help = "Examples:\n  keel settings\n  NCCL_IB_TIMEOUT=22 keel settings --json")]
    Settings {
        #[command(flatten)]
        nccl: nccl::NcclArgs,
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Print the manual of all settings instead
        #[arg(long, conflicts_with = "json")]
        markdown: bool,
    },
    Manual(manual::Manual),
    Completions(manual::Completions),
}

fn main() -> ExitCode {
    logger::install();
    let report = match Arguments::parse().command {
        Command::Run(arguments) => return run::run(&arguments),
        Command::Bench(arguments) => return bench::run(&arguments),
        Command::Status(arguments) => status::report(arguments),
        Command::Doctor(arguments) => doctor::report(arguments),
        Command::Drain(arguments) => drain::drain(&arguments),
        Command::Undrain(arguments) => drain::undrain(&arguments),
        Command::Drill(arguments) => drill::report(&arguments),
        Command::Devices { nccl, json } => Report::of(devices::report(&nccl, json), json),
        Command::Trace(arguments) => trace::report(arguments),
        Command::Top(arguments) => top::report(arguments),
        Command::Why(arguments) => return why::run(&arguments),
        Command::Metrics(arguments) => metrics::report(arguments),
        Command::History(arguments) => history::report(arguments),
        Command::Settings { markdown: true, .. } => Report::success(keel::config::markdown()),
        Command::Settings { nccl, json, .. } => Report::of(settings::report(&nccl, json), json),
        Command::Manual(manual) => manual.report(),
        Command::Completions(completions) => completions.report(),
    };
    report.print()
}
