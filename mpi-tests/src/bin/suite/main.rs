//! Runs the cases that suit the number of ranks, one after another, and reports from rank 0.

mod cases;
mod job;
mod watchdog;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use keel_driver::{Table, log};
use keel_mpi_tests::{PeerLeft, Ranks, Subject};

use cases::Case;
use job::{Job, Skip};
use watchdog::Watchdog;

/// Tests an ncclNet table between processes. Run it under `mpirun -np 2`, and `-np 4` for the four-rank cases.
#[derive(Parser)]
struct Options {
    /// Run only the cases whose names contain one of these
    filters: Vec<String>,
    #[command(flatten)]
    subject: Subject,
    /// Print the names and rank counts of the cases, and run none
    #[arg(long)]
    list: bool,
    /// Let the cases whose names contain this skip; any other skip fails the run
    #[arg(long, value_name = "FILTER")]
    may_skip: Vec<String>,
    /// End the run if one case takes longer
    #[arg(long, value_name = "SECONDS", default_value_t = 180)]
    limit: u64,
    /// Leak on purpose in RapidConnectDisconnect, which must then fail
    #[arg(long)]
    plant_leak: bool,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    passed: usize,
    failed: usize,
    skipped: usize,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

/// How a rank's report begins if it skipped. An empty report is a pass, and any other a failure.
const SKIPPED: &str = "skipped: ";

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let mut cases = cases::all();
    cases.retain(|case| options.filters.is_empty() || case.matches(&options.filters));
    cases.retain(|case| !(case.keel_only && options.subject.is_nvidia()));
    if options.list {
        cases.iter().for_each(|case| println!("{} {}", case.ranks, case.name));
        return Ok(ExitCode::SUCCESS);
    }

    let table = options.subject.load()?;
    let ranks = Ranks::join()?;
    cases.retain(|case| case.ranks == ranks.count());
    ensure!(!cases.is_empty(), "no such case runs on {} ranks; see --list", ranks.count());
    Ok(if run_all(&cases, &options, &ranks, table) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run_all(cases: &[Case], options: &Options, ranks: &Ranks, table: Table) -> bool {
    let say = |line: String| {
        if ranks.rank() == 0 {
            println!("{line}");
        }
    };
    say(format!(
        "{} cases on {} ranks, table `{}` v{}",
        cases.len(),
        ranks.count(),
        table.name(),
        table.version()
    ));
    let watchdog = (ranks.rank() == 0).then(|| Watchdog::start(Duration::from_secs(options.limit)));
    let job = Job { ranks, table, plant_leak: options.plant_leak, is_nvidia: options.subject.is_nvidia() };
    let (mut tally, mut forbidden_skips) = (Tally::default(), 0);
    for case in cases {
        if let Some(watchdog) = &watchdog {
            let (name, limit, tally) =
                (case.name, options.limit, Tally { failed: tally.failed + 1, ..tally });
            watchdog
                .arm(format!("FAILED  {name}: still running after {limit} s, so the run ends here\n{tally}"));
        }
        let start = Instant::now();
        let reports = ranks.end_case(&run_one(case, &job));
        let title = format!("{} ({:.2} s)", case.name, start.elapsed().as_secs_f64());
        let failures = || reports.iter().enumerate().filter(|(_, report)| !report.is_empty());
        let left = PeerLeft.to_string();
        let skip = reports.iter().find_map(|report| report.strip_prefix(SKIPPED));
        match skip {
            None if failures().count() == 0 => {
                tally.passed += 1;
                say(format!("ok      {title}"));
            }
            Some(reason) if failures().all(|(_, report)| report.starts_with(SKIPPED) || *report == left) => {
                tally.skipped += 1;
                let allowed = case.matches(&options.may_skip);
                forbidden_skips += usize::from(!allowed);
                say(format!(
                    "skipped {title}: {reason}{}",
                    if allowed { "" } else { "; THIS FAILS THE RUN" }
                ));
            }
            _ => {
                tally.failed += 1;
                say(format!("FAILED  {title}"));
                failures().for_each(|(rank, report)| say(format!("  rank {rank}: {report}")));
            }
        }
    }
    say(tally.to_string());
    tally.failed + forbidden_skips == 0
}

/// Gives this rank's report.
fn run_one(case: &Case, job: &Job) -> String {
    log::take();
    let outcome =
        catch_unwind(AssertUnwindSafe(|| (case.run)(job))).unwrap_or_else(|_| Err(anyhow!("panicked")));
    match outcome {
        Ok(()) => String::new(),
        Err(error) if error.is::<Skip>() => format!("{SKIPPED}{error}"),
        Err(error) if error.is::<PeerLeft>() => PeerLeft.to_string(),
        Err(error) => {
            let warnings: String =
                log::warnings().iter().map(|warning| format!("\n    log: {warning}")).collect();
            format!("{error:#}{warnings}")
        }
    }
}
