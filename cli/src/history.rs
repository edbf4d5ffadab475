//! `keel history`

pub mod files;
mod listing;

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use clap::Args;
use keel::observe::faults::{Record, port_name};

use self::listing::Listing;
use crate::output::{Report, json_line};

/// List the faults that jobs have met on this host, by NIC and time, or merge the files of many hosts
#[derive(Args)]
#[command(after_help = "Examples:
  keel history
  keel history --since 12h --nic mlx5_3 --all
  srun sh -c 'keel history --json > histories/$(hostname).json' && keel history histories")]
pub struct Arguments {
    /// History files, what `keel history --json` wrote, directories of either, or - for standard input [default: this
    /// host's directory]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Look in this directory, which the job has as NCCL_KEEL_HISTORY_DIR or NCCL_KEEL_QUERY_DIR; may be repeated
    #[arg(long = "dir", value_name = "DIR")]
    dirs: Vec<PathBuf>,
    /// Only these NICs, as mlx5_0 or mlx5_0@HOST
    #[arg(long = "nic", value_name = "NIC", value_delimiter = ',')]
    nics: Vec<String>,
    /// Only what these jobs were the first to see
    #[arg(long = "job", value_name = "ID", value_delimiter = ',')]
    jobs: Vec<String>,
    /// Only the last 90min or 2days, or what came after a time in UTC, as "2026-03-01 22:00:00"
    #[arg(long, value_name = "AGE|TIME", value_parser = since_ns)]
    since: Option<u64>,
    /// List every NIC and record, however many there are
    #[arg(long, short)]
    all: bool,
    /// Print one line of JSON, which always has every record
    #[arg(long)]
    json: bool,
}

fn since_ns(text: &str) -> Result<u64, &'static str> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let time = || humantime::parse_rfc3339_weak(text).ok()?.duration_since(SystemTime::UNIX_EPOCH).ok();
    let since: Option<Duration> =
        humantime::parse_duration(text).ok().map(|age| now.saturating_sub(age)).or_else(time);
    let since = since.ok_or("give an age, as 12h, or a time in UTC, as \"2026-03-01 22:00:00\"")?;
    Ok(since.as_nanos().try_into().unwrap_or(u64::MAX))
}

pub fn report(arguments: Arguments) -> Report {
    Report::of(run(&arguments), arguments.json)
}

fn run(arguments: &Arguments) -> Result<Report> {
    let paths = [&arguments.paths[..], &arguments.dirs].concat();
    let found = files::read(&paths, |record| arguments.selects(record))?;
    let listing = Listing::of(found.records, found.has_dropped);
    let text = match (arguments.json, listing.is_empty()) {
        (true, _) => json_line(listing.to_json()),
        (false, false) => listing.to_text(arguments.all),
        (false, true) if found.has_others => "no recorded fault matches\n".into(),
        (false, true) if paths.is_empty() => format!(
            "no fault is recorded under {:?}. If jobs set NCCL_KEEL_HISTORY_DIR or NCCL_KEEL_QUERY_DIR, give that directory\n",
            files::default_dir()
        ),
        (false, true) => "no fault is recorded there\n".into(),
    };
    Ok(Report { text, failure: (!found.failures.is_empty()).then(|| found.failures.join("\n")) })
}

impl Arguments {
    fn selects(&self, record: &Record) -> bool {
        let (nic, host) = listing::subject(record);
        let is_named = |name: &String| match name.split_once('@') {
            Some((name, at)) => (port_name(name), at) == (nic, host),
            None => port_name(name) == nic,
        };
        (self.nics.is_empty() || self.nics.iter().any(is_named))
            && (self.jobs.is_empty() || record.job.as_ref().is_some_and(|job| self.jobs.contains(job)))
            && self.since.is_none_or(|since_ns| record.span().end >= since_ns)
    }
}
