//! `keel drill`

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use keel::observe::drains::port_name;
use keel::observe::origin::Origin;
use keel::observe::query::NicAction;
use serde::Serialize;
use serde_json::json;

use crate::drain::processes::Processes;
use crate::live::Selection;
use crate::output::{Report, emit, pretty, printable};
use crate::units::{self, plural};

const EXAMPLES: &str = "\
Each NIC's connections stop their QPs, find a standby, send again what was under way, run there, and fail back.
No port or cable is touched. The status is 1 unless every connection has done all of that.

Examples:
  keel drill                      # each NIC that is in use, in turn
  keel drill mlx5_3 --job $SLURM_JOB_ID --hold 10";

/// Prove that a running job fails over onto its standby NICs
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// The NIC, as `keel devices` names it [default: each that has connections]
    nic: Option<String>,
    /// How long the connections run on the standbys
    #[arg(long, value_name = "SECONDS", value_parser = units::seconds, default_value = "2")]
    hold: Duration,
    /// How long to wait for them to move, each way
    #[arg(long, value_name = "SECONDS", value_parser = units::seconds, default_value = "30")]
    timeout: Duration,
    #[command(flatten)]
    selection: Selection,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// The drill of one NIC.
#[derive(Default, Serialize)]
struct Outcome {
    nic: String,
    connections: usize,
    moved: usize,
    longest_pause_ns: u64,
    bytes_on_standbys: u64,
    problems: Vec<String>,
}

pub fn report(args: &Arguments) -> Report {
    Report::of(run(args), args.json)
}

fn run(args: &Arguments) -> Result<Report> {
    let (host, processes) = (Origin::here().host, Processes::look(&args.selection)?);
    let mut problems = processes.unreached();
    ensure!(
        processes.count() > 0,
        "{host}: {}",
        if problems.is_empty() { args.selection.nothing_found() } else { problems.join("\n") }
    );
    let mut nics: BTreeSet<_> =
        processes.nics().filter(|it| it.connections > 0).map(|it| &*it.name).collect();
    let in_use = Vec::from_iter(nics.iter().copied()).join(", ");
    nics.retain(|&nic| args.nic.as_deref().is_none_or(|named| port_name(named) == nic));
    match &args.nic {
        _ if in_use.is_empty() => bail!("{host}: no process has a connection, so there is nothing to drill"),
        Some(nic) if nics.is_empty() => {
            bail!("{host}: no connection is on a NIC {nic:?}; those in use are {in_use}")
        }
        _ => {}
    }
    let mut outcomes = Vec::new();
    for nic in nics {
        let outcome = drill(args, nic)?;
        if !args.json {
            // A drill of eight NICs takes a while.
            let _ = emit(&(printable(format!("{host}: {}", outcome.line())) + "\n"));
        }
        problems.extend(outcome.problems.iter().cloned());
        outcomes.push(outcome);
    }
    let passed = problems.is_empty();
    let text = match args.json {
        true => pretty(
            json!({ "version": 1, "host": host, "passed": passed, "nics": outcomes, "problems": problems }),
        ),
        false => String::new(),
    };
    Ok(Report {
        text,
        failure: (!passed).then(|| format!("{host}: the drill failed\n{}", problems.join("\n"))),
    })
}

fn drill(Arguments { selection, timeout, hold, .. }: &Arguments, nic: &str) -> Result<Outcome> {
    let before = Processes::look(selection)?;
    let connections = before.sum(nic, |it| it.connections);
    let problems = before.obstacles(nic, |it| it.connections > 0);
    let mut outcome = Outcome { nic: nic.into(), connections, problems, ..Outcome::default() };
    if !outcome.problems.is_empty() {
        return Ok(outcome);
    }
    // Each request renews a lease, so the drill ends by itself if the tool does.
    let renew = || Processes::tell(selection, nic, NicAction::Drill);
    let is_running = |now: &Processes| now.have_settled(nic) && now.sum(nic, |it| it.recovering) == 0;
    let moved = Processes::poll(renew, *timeout, is_running)?;
    let held = Processes::poll(renew, *hold, |now| now.sum(nic, |it| it.connections + it.recovering) > 0)?;
    let recovering = held.remarks(nic, |it| {
        (it.recovering > 0)
            .then(|| format!("{} met a fault on a standby of {nic}", plural(it.recovering, "connection")))
    });
    outcome.problems.extend([held.still_on(nic), recovering].concat());
    outcome.moved = connections.saturating_sub(held.sum(nic, |it| it.connections));
    outcome.longest_pause_ns = moved.with(nic).map(|(_, it)| it.longest_pause_ns).max().unwrap_or(0);
    let [at_first, at_last] =
        [&moved, &held].map(|processes| processes.sum(nic, |it| it.bytes_away as usize));
    outcome.bytes_on_standbys = at_last.saturating_sub(at_first) as u64;

    let away = |now: &Processes| now.sum(nic, |it| it.away).saturating_sub(before.sum(nic, |it| it.away));
    let after = Processes::poll(
        || Processes::tell(selection, nic, NicAction::EndDrill),
        *timeout,
        |now| away(now) == 0,
    )?;
    if away(&after) > 0 {
        outcome.problems.push(format!(
            "{} did not fail back to {nic} in time (--timeout)",
            plural(away(&after), "connection")
        ));
    }
    if let failed @ 1.. = after.sum(nic, |it| it.failed).saturating_sub(before.sum(nic, |it| it.failed)) {
        outcome.problems.push(format!(
            "{} failed during the drill of {nic}; see `keel status`",
            plural(failed, "connection")
        ));
    }
    if before.with(nic).any(|(was, _)| after.with(nic).all(|(is, _)| is.socket != was.socket)) {
        outcome.problems.push(format!("a process ended or stopped answering during the drill of {nic}"));
    }
    Ok(outcome)
}

impl Outcome {
    fn line(&self) -> String {
        let Self { nic, moved, .. } = self;
        let all = plural(self.connections, "connection");
        if !self.problems.is_empty() {
            return format!("{nic} FAILED: {moved} of {all} failed over");
        }
        let pause = units::duration(Duration::from_nanos(self.longest_pause_ns));
        let carried = match self.bytes_on_standbys {
            0 => "had no traffic there but probes".into(),
            bytes => format!("carried {} there", units::bytes(bytes)),
        };
        format!(
            "{nic} passed: {all} failed over to standbys, the slowest in {pause}, {carried}, and failed back"
        )
    }
}
