//! `keel status`

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use keel::observe::status::{Limits, Staging, Usage};

use crate::describe::{self, Severity};
use crate::document::{Answered, Connection, Document};
use crate::live::Selection;
use crate::output::{Report, Tone, abridged, aligned, paint, pretty, printable};
use crate::units::{self, plural};

/// The rows for each process, without `--all`.
const MAX_ROWS: usize = 12;
const SEE_ALL: &str = "; --all lists them";

/// Show every Keel process on this host: its connections, their state, age and path, and the limits in use
#[derive(Args)]
#[command(after_help = "Examples:
  keel status
  keel status --pid 4242 --all
  keel status --job $SLURM_JOB_ID
  sudo keel status --dir /run/keel      # all users' jobs that have NCCL_KEEL_QUERY_DIR there
  keel status --json > $(hostname).json  # for `keel why`, or for `keel status FILE`")]
pub struct Arguments {
    /// Show a file that `keel status --json` wrote, instead of the live processes
    #[arg(conflicts_with_all = ["dirs", "pids"])]
    file: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    /// List every connection, however many there are
    #[arg(long, short)]
    all: bool,
    /// Print JSON, which always has every connection
    #[arg(long)]
    json: bool,
}

pub fn report(arguments: Arguments) -> Report {
    Report::of(text(&arguments).map(Report::success), arguments.json)
}

fn text(Arguments { file, selection, all, json }: &Arguments) -> Result<String> {
    let mut document = file.as_deref().map_or_else(|| selection.collect_status(), Document::read)?;
    selection.narrow(&mut document);
    let is_empty =
        document.processes.is_empty() && document.stopped.is_empty() && document.forbidden.is_empty();
    if is_empty && !(selection.pids.is_empty() && selection.jobs.is_empty()) {
        bail!(match file {
            Some(file) => format!("{} has no process of job {}", file.display(), selection.jobs.join(" or ")),
            None => selection.nothing_found(),
        });
    }
    if *json {
        return Ok(pretty(&document));
    }
    let mut parts = vec![paint(describe::headline(&document), Tone::Strong) + "\n"];
    if is_empty && file.is_none() {
        parts = vec![printable(selection.nothing_found()) + "\n"];
    }
    parts.extend(document.stopped.iter().map(|silent| {
        let title =
            describe::title(&silent.origin, silent.pid, silent.rank, silent.job.as_deref(), &silent.command);
        format!("{}\n  {}\n", paint(title, Tone::Strong), paint(describe::why_silent(silent), Tone::Bad))
    }));
    let max_rows = if *all { usize::MAX } else { MAX_ROWS };
    parts.extend(document.processes.iter().map(|process| self::process(process, max_rows)));
    parts
        .extend(document.forbidden.iter().map(|other| paint(describe::forbidden(other), Tone::Faint) + "\n"));
    Ok(parts.join("\n"))
}

fn process(process: &Answered, max: usize) -> String {
    let mut lines = vec![(summary(process), Tone::Plain)];
    lines.extend(process.limits.iter().map(limits));
    if let Staging { bytes: bytes @ 1.., limit_bytes, waiting } = process.staging {
        let text = format!("staging memory: {} of {}", units::bytes(bytes), units::bytes(limit_bytes));
        lines.push(match waiting {
            0 => (text, Tone::Plain),
            _ => (format!("{text}, with {} waiting for some", plural(waiting, "connection")), Tone::Warning),
        });
    }
    let leaked = process.counters.leaked_objects;
    if leaked > 0 {
        let text = format!("leaked on purpose: {leaked} objects that the NIC may still touch");
        lines.push((text, Tone::Warning));
    }
    lines.extend(describe::route_changes(&process.sessions).map(|text| (text, Tone::Plain)));
    let degraded = describe::degraded([&process.status]).into_iter().map(|what| format!("degraded: {what}"));
    let down = process.nics.iter().filter(|nic| !nic.is_up).map(|nic| format!("NIC {} is down", nic.name));
    let unresponsive = process.all_peers().filter(|peer| peer.standing != "responsive");
    let warnings = degraded
        .chain(down)
        .chain(unresponsive.map(|peer| format!("peer {} is {}", peer.name, peer.standing)));
    lines.extend(abridged(warnings, max, SEE_ALL).into_iter().map(|warning| (warning, Tone::Warning)));
    lines.extend(sessions(&process.sessions, max));
    let title =
        describe::title(&process.origin, process.pid, process.rank, process.job.as_deref(), &process.command);
    let body: String = lines.into_iter().map(|(line, tone)| format!("  {}\n", paint(line, tone))).collect();
    format!("{}\n{body}", paint(title, Tone::Strong))
}

fn summary(process: &Answered) -> String {
    let mut states = BTreeMap::<_, usize>::new();
    process.sessions.iter().for_each(|session| *states.entry(describe::state(session)).or_default() += 1);
    let states: Vec<_> = states.iter().map(|(state, count)| format!("{count} {state}")).collect();
    let states = if states.is_empty() { String::new() } else { format!(" ({})", states.join(", ")) };
    let counters = &process.counters;
    let mut parts = vec![
        format!("{}{states}", plural(process.sessions.len(), "connection")),
        plural(process.peers.len(), "peer"),
        format!("{} sent", units::bytes(counters.bytes_sent)),
        format!("{} received", units::bytes(counters.bytes.saturating_sub(counters.bytes_sent))),
    ];
    if counters.recoveries > 0 {
        parts.push(format!("recovered {}", plural(counters.recoveries as usize, "time")));
    }
    parts.extend(process.step.map(|step| format!("step {step}")));
    parts.extend(process.tracing.then(|| "tracing".into()));
    parts.extend((!process.keel_version.is_empty()).then(|| format!("Keel {}", process.keel_version)));
    parts.join(", ")
}

fn limits(limits: &Limits) -> (String, Tone) {
    let usage = |what: &str, usage: &Usage, show: fn(u64) -> String| {
        let refused =
            if usage.refusals > 0 { format!(" ({} refused)", usage.refusals) } else { String::new() };
        format!("{} of {} {what}{refused}", show(usage.used), show(usage.limit))
    };
    let text = format!(
        "limits: {}, {}, {}",
        usage("connections", &limits.sessions, |count| count.to_string()),
        usage("queue pairs", &limits.queue_pairs, |count| count.to_string()),
        usage("registered", &limits.registered_bytes, units::bytes),
    );
    let is_tight = describe::limits(limits)
        .iter()
        .any(|(_, usage)| usage.refusals > 0 || usage.used > usage.limit - usage.limit / 10);
    (text, if is_tight { Tone::Warning } else { Tone::Plain })
}

/// The table of connections. If not all fit, it has those that most need attention.
fn sessions(sessions: &[Connection], max: usize) -> Vec<(String, Tone)> {
    if sessions.is_empty() {
        return Vec::new();
    }
    let mut shown: Vec<_> = sessions.iter().collect();
    shown.sort_by_key(|session| {
        std::cmp::Reverse((Severity::of(session), session.waiting_ms, session.counters.bytes))
    });
    shown.truncate(max);
    shown.sort_by_key(|session| session.id);
    let row = |session: &&Connection| {
        let cells = [
            session.id.to_string(),
            session.role.clone(),
            session.peer.clone(),
            describe::state(session).into(),
            units::millis(session.age_ms),
            describe::waiting(session),
            units::count(session.counters.messages),
            units::bytes(session.counters.bytes),
            session.path.clone(),
        ];
        (cells, Severity::of(session).tone())
    };
    let header = ["ID", "ROLE", "PEER", "STATE", "AGE", "WAITS FOR", "MESSAGES", "BYTES", "PATH"];
    let mut lines = aligned(header, shown.iter().map(row));
    if shown.len() < sessions.len() {
        lines.push((format!("and {} more{SEE_ALL}", sessions.len() - shown.len()), Tone::Faint));
    }
    lines.extend(shown.iter().filter_map(|session| {
        let why = session.error.as_ref().or(session.trouble.as_ref())?;
        Some((format!("connection {}: {why}", session.id), Severity::of(session).tone()))
    }));
    lines
}
