//! The `keel` tool.

mod devices;
mod output;
#[allow(dead_code)]
mod plugin;
mod settings;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Shows how the Keel network plugin sees this host.
#[derive(Parser)]
#[command(name = "keel", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the devices that Keel would offer NCCL here, or say why there is none
    #[command(after_help = "Examples:\n  keel devices\n  NCCL_IB_HCA='^=mlx5_2' keel devices --json")]
    Devices {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List the settings in force in this environment
    #[command(after_help = "Examples:\n  keel settings\n  NCCL_IB_TIMEOUT=22 keel settings --json")]
    Settings {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Print the manual of all settings instead
        #[arg(long, conflicts_with = "json")]
        markdown: bool,
    },
}

fn main() -> ExitCode {
    plugin::install_logger();
    let report = match Arguments::parse().command {
        Command::Devices { json } => devices::report(json),
        Command::Settings { markdown: true, .. } => output::Report::success(keel::config::markdown()),
        Command::Settings { json, .. } => settings::report(json),
    };
    let failure = match io::stdout().write_all(report.text.as_bytes()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Some(format!("cannot write the output: {cause}"))
        }
        _ => report.failure,
    };
    failure.map_or(ExitCode::SUCCESS, |failure| {
        eprintln!("keel: {failure}");
        ExitCode::FAILURE
    })
}
