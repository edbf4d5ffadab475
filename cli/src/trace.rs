//! `keel trace`: records live processes, or merges files, into a timeline that Perfetto opens.

mod catalogue;
mod chrome;
mod record;
pub mod timeline;

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use keel::observe::origin::Origin;
use keel::observe::reader::{self, Unreadable};
use keel::observe::trace::{Action, MAX_DURATION, Span};
use serde::Serialize;
use serde_json::json;

use self::catalogue::Catalogue;
use self::timeline::Process;
use crate::live::Selection;
use crate::output::{self, Report};
use crate::units;

const MAX_HEADER: u64 = 4096;
const DEFAULT_TIME: Duration = Duration::from_secs(3);
const DEFAULT_TIME_FOR_STEPS: Duration = Duration::from_secs(60);

const EXAMPLES: &str = "\
Examples:
  keel trace --seconds 5                     every process on this host, into keel-trace.json
  keel trace --steps 2 --pid 4242            the next two training steps of one process
  keel trace --dump -o $(hostname).events    on each host, and then on one:
  keel trace *.events -o job.json
  keel trace /tmp/keel-*.events journals/*   what led to a fatal error, with the step journals

Open the result in Perfetto's viewer.";

/// Record live processes, or merge dumps and step journals, into a file that Perfetto opens
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Dumps and step journals to merge. With none, the processes on this host are recorded
    #[arg(value_name = "FILE", conflicts_with_all = ["seconds", "steps", "history", "dump", "dirs", "pids", "jobs"])]
    files: Vec<PathBuf>,
    /// How long to record, 600 at most [default: 3; with --steps, the longest wait: 60]
    #[arg(long, short, value_parser = units::seconds)]
    seconds: Option<Duration>,
    /// Record this many training steps, from the next call of minibatch_begin_hook
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// Include the events that the processes have kept from before the recording
    #[arg(long)]
    history: bool,
    /// Write a dump instead, to be merged with those of other hosts
    #[arg(long)]
    dump: bool,
    /// The file to write [default: keel-trace.json, or keel-trace.events with --dump]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    /// Print the summary as JSON
    #[arg(long)]
    json: bool,
}

pub fn report(arguments: Arguments) -> Report {
    Report::of(run(&arguments), arguments.json)
}

fn run(arguments: &Arguments) -> Result<Report> {
    let default = if arguments.dump { "keel-trace.events" } else { "keel-trace.json" };
    let path = arguments.output.as_deref().unwrap_or(Path::new(default));
    let unwritable = || format!("cannot write {}", path.display());
    check_output(path, arguments).with_context(unwritable)?;

    let (mut catalogue, mut notes, mut recorded) = (Catalogue::default(), Vec::new(), None);
    if arguments.files.is_empty() {
        let (span, limit) = arguments.span()?;
        let start = Action::Start { span, history: arguments.history };
        let dumps = recorded.insert(record::record(&arguments.selection, start, limit, &mut notes)?);
        dumps.rewind()?;
        catalogue.add_stream(dumps).context("cannot read what the processes sent")?;
    }
    for file in &arguments.files {
        if catalogue.add_file(file).with_context(|| format!("cannot read {}", file.display()))? {
            notes.push(format!("the last line of {} is cut short, and is left out", file.display()));
        }
    }
    catalogue.sort();

    let mut out = BufWriter::new(File::create(path).with_context(unwritable)?);
    let mut timeline = match recorded.filter(|_| arguments.dump) {
        Some(mut dumps) => {
            let copied = dumps.rewind().and_then(|()| io::copy(&mut dumps, out.get_mut()));
            copied.map(|_| None)
        }
        None => chrome::Writer::begin(&catalogue, out).map(Some),
    }
    .with_context(unwritable)?;
    let mut totals = Vec::new();
    for entry in &catalogue.processes {
        let process = catalogue.load(entry)?;
        timeline.as_mut().map_or(Ok(()), |timeline| timeline.add(&process)).with_context(unwritable)?;
        totals.push(Totals::of(process));
    }
    timeline.map_or(Ok(()), chrome::Writer::finish).with_context(unwritable)?;
    notes.iter().for_each(|note| output::remark(&output::printable(note)));
    Ok(Report::success(summary(&totals, path, &notes, arguments.json)))
}

impl Arguments {
    /// What to ask for, and when to stop waiting for it.
    fn span(&self) -> Result<(Span, Duration)> {
        let time = self.seconds.unwrap_or(self.steps.map_or(DEFAULT_TIME, |_| DEFAULT_TIME_FOR_STEPS));
        ensure!(time <= MAX_DURATION, "a trace takes {} seconds at most", MAX_DURATION.as_secs());
        let by_time = Span::Time { from: 0, length: time.as_millis() as u64 };
        Ok((self.steps.map_or(by_time, |count| Span::Steps { from: 0, multiple_of: 1, count }), time))
    }
}

/// Checks, before anything is recorded, that the output can be written and would overwrite no input.
fn check_output(path: &Path, arguments: &Arguments) -> Result<()> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let Some(existing) = identity(path) else {
        return Ok(File::create_new(path).and_then(|_| fs::remove_file(path))?);
    };
    let is_input = arguments.files.iter().any(|input| identity(input) == Some(existing));
    ensure!(!is_input, "it is one of the files to merge; name another with --output");
    ensure!(!path.is_dir(), "it is a directory");
    if path.is_file() {
        File::options().append(true).open(path)?;
    }
    // As after `-o *.events`, with the output's name forgotten.
    if path.is_file() && !arguments.dump {
        let mut start = Vec::new();
        File::open(path)?.take(MAX_HEADER).read_to_end(&mut start)?;
        let is_other = matches!(reader::read(&start), Err(Unreadable::Empty | Unreadable::Foreign));
        ensure!(is_other, "it is a dump or a journal; name another with --output");
    }
    Ok(())
}

/// A process's row of the summary.
#[derive(Serialize)]
struct Totals {
    #[serde(flatten)]
    origin: Origin,
    sessions: u64,
    events: u64,
    requests: u64,
    dropped: u64,
}

impl Totals {
    fn of(Process { origin, dropped, events, sessions }: Process) -> Self {
        let requests = sessions.values().map(|session| session.requests.len() as u64).sum();
        Self { origin, sessions: sessions.len() as u64, events: events.len() as u64, requests, dropped }
    }
}

fn summary(processes: &[Totals], path: &Path, notes: &[String], as_json: bool) -> String {
    if as_json {
        let file = path.to_string_lossy();
        return output::pretty(json!({ "version": 1, "file": file, "processes": processes, "notes": notes }));
    }
    let rows = processes.iter().map(|it| {
        let [sessions, events, requests, dropped] =
            [it.sessions, it.events, it.requests, it.dropped].map(units::count);
        [timeline::title_of(&it.origin), sessions, events, requests, dropped]
    });
    let table = output::table(["PROCESS", "CONNECTIONS", "EVENTS", "REQUESTS", "DROPPED"], rows);
    format!("{table}\nWrote {}\n", output::printable(path.to_string_lossy()))
}
