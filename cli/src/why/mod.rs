//! `keel why`

mod degraded;
mod dumps;
mod explain;
mod flows;
mod graph;
mod input;
mod laggards;
mod ports;
mod process_index;
mod render;
mod root;
mod runs;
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

use self::input::Input;
use self::root::Kind;
use self::verdict::Thresholds;
use crate::document::Document;
use crate::live::Selection;
use crate::output::{Report, pretty};
use crate::units::{self, plural};

const STUCK: u8 = 3;
const ONLY_SLOW: u8 = 4;
const ONLY_DEGRADED: u8 = 5;
const AFTERWARDS: &str = "If it has ended, give the directory of its saved statuses: by default, /var/tmp";

/// Say why a job is stuck: follow who waits for whom, and name the rank or link at the root
#[derive(Args)]
#[command(after_help = "Examples:
  keel why                  # the processes on this host
  for host in $HOSTS; do ssh $host keel status --json > $host.json & done; wait
  keel why *.json           # the whole job
  for host in $HOSTS; do ssh $host keel status --json; done | keel why -
  keel why /var/tmp --job 4242   # afterwards, from the statuses that the processes saved
  keel why --after 60 --json

Exit status: 0 nothing is stuck, 1 cannot tell, 2 bad usage, 3 stuck, 4 only slow, 5 only degraded")]
pub struct Arguments {
    /// Statuses and dumps, or directories of them, instead of the live processes. `-` is standard input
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
    let mut notes = Vec::new();
    let Gathered { documents, unread, has_waits } = gather(arguments, &mut notes)?;
    let stuck_ms = arguments.after.as_millis() as u64;
    let mut verdict = verdict::judge(&documents, Thresholds { stuck_ms, slow_factor: arguments.slow_factor });
    verdict.notes.extend(notes);
    if verdict.roots.is_empty() && (!has_waits || documents.iter().all(|it| it.processes.is_empty())) {
        let mut reasons = [unread, verdict.notes].concat();
        let jobs = arguments.selection.jobs.join(" or ");
        reasons.push(match (verdict.processes, arguments.files.is_empty()) {
            (1.., _) => "no process gave a status, so there is no telling".to_owned(),
            (0, true) => arguments.selection.nothing_found() + ". " + AFTERWARDS,
            (0, false) if jobs.is_empty() => "there is no process to look at in the files".to_owned(),
            (0, false) => format!("there is no process of job {jobs} in the files"),
        });
        bail!(reasons.join("\n"));
    }
    verdict.notes.extend(unread.iter().map(|cause| format!("Left out: {cause}")));
    let max_rows = if arguments.all { usize::MAX } else { render::MAX_ROWS };
    let text = if arguments.json { pretty(&verdict) } else { render::text(&verdict, max_rows) };
    let status = match verdict.roots.first().map(|root| root.kind) {
        Some(Kind::Degraded) => ONLY_DEGRADED,
        Some(Kind::SlowRail) => ONLY_SLOW,
        Some(_) => STUCK,
        None => 0,
    };
    let failure = (status == 0 && !unread.is_empty())
        .then(|| format!("{} could not be read:\n{}", plural(unread.len(), "file"), unread.join("\n")));
    Ok((Report { text, failure }, status.into()))
}

struct Gathered {
    documents: Vec<Document>,
    /// Why each bad file is left out.
    unread: Vec<String>,
    /// False if there are only dumps, which cannot show that nothing is stuck.
    has_waits: bool,
}

fn gather(arguments: &Arguments, notes: &mut Vec<String>) -> Result<Gathered> {
    if arguments.files.is_empty() {
        let documents = vec![arguments.selection.collect_status()?];
        return Ok(Gathered { documents, unread: Vec::new(), has_waits: true });
    }
    let Input { mut sources, unread, uneventful_dumps } = Input::read(&arguments.files);
    ensure!(!sources.is_empty() || unread.is_empty(), unread.join("\n"));
    if uneventful_dumps > 0 {
        let count = plural(uneventful_dumps, "dump");
        notes.push(format!(
            "No connection fails in {count}. A dump shows no waits; `keel trace` draws its events."
        ));
    }
    sources.iter_mut().for_each(|source| arguments.selection.narrow(&mut source.document));
    sources.retain(|source| source.document.saved.is_none() || !source.document.processes.is_empty());
    let has_waits = sources.iter().any(|source| source.dump_started_ns.is_none());
    Ok(Gathered { documents: runs::choose(sources, notes), unread, has_waits })
}
