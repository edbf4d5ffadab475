//! Finds and reads the files that `keel history` is given.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use keel::observe::faults::Record;
use keel::observe::history::{self, EXTENSION, History};

use crate::live;
use crate::output::remark;
use crate::units::plural;

/// Of a file that is named, or of standard input. Either may hold a whole cluster's.
const MAX_INPUT_BYTES: u64 = 1 << 30;
/// Tools that collect files often make a directory for each host, and repeat the path under it.
const MAX_DEPTH: usize = 4;

#[derive(Default)]
pub struct Found {
    pub records: Vec<Record>,
    /// Some file has dropped old records.
    pub has_dropped: bool,
    /// Some records were not selected.
    pub has_others: bool,
    /// Why files that were named could not be read.
    pub failures: Vec<String>,
}

/// Where a job in this environment writes.
pub fn default_dir() -> PathBuf {
    history::dir(&live::settings(&["NCCL_KEEL_HISTORY_DIR", live::DIR_VARIABLE]))
}

/// With no path, it reads this host's directory. It fails if no path can be read.
pub fn read(paths: &[PathBuf], is_selected: impl Fn(&Record) -> bool) -> Result<Found> {
    let mut reader = Reader { found: Found::default(), is_selected };
    if paths.is_empty() {
        let dir = default_dir();
        match reader.read_dir(&dir, None) {
            // The first fault makes it.
            Err(cause) if cause.kind() == ErrorKind::NotFound => {}
            read => read.with_context(|| format!("cannot look in {}", dir.display()))?,
        }
    }
    for path in paths {
        let read = match path.is_dir() {
            true => reader.read_dir(path, Some(MAX_DEPTH)),
            false => read_named(path).map(|history| reader.add(path, history)),
        };
        reader.found.failures.extend(read.err().map(|cause| format!("{}: {cause}", path.display())));
    }
    if !paths.is_empty() && reader.found.failures.len() == paths.len() {
        bail!(reader.found.failures.join("\n"));
    }
    Ok(reader.found)
}

struct Reader<F> {
    found: Found,
    is_selected: F,
}

impl<F: Fn(&Record) -> bool> Reader<F> {
    /// With a `depth`, it is a collection, whose files may have any name. Otherwise only a job's own are read.
    fn read_dir(&mut self, dir: &Path, depth: Option<usize>) -> io::Result<()> {
        for entry in fs::read_dir(dir)?.flatten() {
            let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
            let is_history = name.starts_with("keel-") && name.contains(&format!(".{EXTENSION}"));
            let read = match (entry.file_type().is_ok_and(|kind| kind.is_dir()), depth) {
                (true, Some(depth @ 1..)) => self.read_dir(&path, Some(depth - 1)),
                (false, _) if is_history || depth.is_some() && history::is_one(&path) => {
                    History::read(&path).map(|history| self.add(&path, history))
                }
                _ => continue,
            };
            // Anyone may have left it there.
            if let Err(cause) = read {
                remark(&format!("{} is left out: {cause}", path.display()));
            }
        }
        Ok(())
    }

    fn add(&mut self, path: &Path, History { mut log, damaged, .. }: History) {
        if damaged > 0 {
            remark(&format!("{}: left out {}", path.display(), plural(damaged, "damaged line")));
        }
        let count = log.records.len();
        log.records.retain(&self.is_selected);
        self.found.has_others |= log.records.len() < count;
        self.found.has_dropped |= log.dropped > 0;
        self.found.records.extend(log.records);
    }
}

fn read_named(path: &Path) -> io::Result<History> {
    let input: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    History::parse(&history::read_bounded(input, MAX_INPUT_BYTES)?)
}
