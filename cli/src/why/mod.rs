//! `keel why`

mod explain;
mod graph;
mod ports;
mod process_index;
mod render;
mod root;
mod slow;
#[cfg(test)]
mod tests;
mod verdict;
mod wait_edges;
mod wait_graph;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::Args;

use self::root::Kind;
use self::verdict::Thresholds;
use crate::document::Document;
use crate::live::Selection;
use crate::output::{Report, pretty};
use crate::units::{self, plural};

const STUCK: u8 = 3;
const ONLY_SLOW: u8 = 4;

/// Say why a job is stuck: follow who waits for whom, and name the rank or link at the root
#[derive(Args)]
#[command(after_help = "Examples:
  keel why                  # the processes on this host
  for host in $HOSTS; do ssh $host keel status --json > $host.json & done; wait
  keel why *.json           # the whole job
  keel why --after 60 --json

Exit status: 0 nothing is stuck, 1 cannot tell, 2 bad usage, 3 stuck, 4 only slow")]
pub struct Arguments {
    /// Files that `keel status --json` wrote, instead of the live processes
    #[arg(conflicts_with_all = ["dirs", "pids"])]
    files: Vec<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    /// A connection that has waited this long with nothing moving is stuck
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = units::seconds)]
    after: Duration,
    /// A busy rail is slow if similar rails carry this many times as much
    #[arg(long, value_name = "FACTOR", default_value = "3", value_parser = factor)]
    slow_factor: f64,
    /// List every root, and every rank that is held up
    #[arg(long, short)]
    all: bool,
    /// Print JSON, which always lists them all
    #[arg(long)]
    json: bool,
}

fn factor(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|it: &f64| it.is_finite() && *it > 1.0).ok_or("give a number above 1")
}

pub fn run(arguments: &Arguments) -> ExitCode {
    match investigate(arguments) {
        Ok((report, status)) => report.print_with_status(status),
        Err(error) => Report::of(Err(error), arguments.json).print(),
    }
}

pub fn investigate(arguments: &Arguments) -> Result<(Report, ExitCode)> {
    let (documents, unread) = documents(arguments)?;
    let stuck_ms = arguments.after.as_millis() as u64;
    let mut verdict = verdict::judge(&documents, Thresholds { stuck_ms, slow_factor: arguments.slow_factor });
    if verdict.roots.is_empty() && documents.iter().all(|document| document.processes.is_empty()) {
        let mut reasons = [unread, verdict.notes].concat();
        reasons.push(match (verdict.processes, arguments.files.is_empty()) {
            (1.., _) => "no process gave a status, so there is no telling".to_owned(),
            (0, true) => arguments.selection.nothing_found(),
            (0, false) => "there is no process to look at in the files".to_owned(),
        });
        bail!(reasons.join("\n"));
    }
    verdict.notes.extend(unread.iter().map(|cause| format!("Left out: {cause}")));
    let max_rows = if arguments.all { usize::MAX } else { render::MAX_ROWS };
    let text = if arguments.json { pretty(&verdict) } else { render::text(&verdict, max_rows) };
    let status = match verdict.roots.first().map(|root| root.kind) {
        Some(Kind::SlowRail) => ONLY_SLOW,
        Some(_) => STUCK,
        None => 0,
    };
    let failure = (status == 0 && !unread.is_empty())
        .then(|| format!("{} could not be read:\n{}", plural(unread.len(), "file"), unread.join("\n")));
    Ok((Report { text, failure }, status.into()))
}

/// The documents, and why each bad file is left out. That is no error: a host that wrote none is often the culprit.
fn documents(arguments: &Arguments) -> Result<(Vec<Document>, Vec<String>)> {
    if arguments.files.is_empty() {
        return Ok((vec![arguments.selection.collect_status()?], Vec::new()));
    }
    let (mut documents, mut unread) = (Vec::new(), Vec::new());
    for file in &arguments.files {
        match Document::read(file) {
            Ok(document) => documents.push(document),
            Err(cause) => unread.push(format!("{cause:#}")),
        }
    }
    ensure!(!documents.is_empty(), unread.join("\n"));
    Ok((documents, unread))
}
