//! A host's fault history on disk: `DIR/keel-UID-BOOT-NONCE.history`. `docs/history.md` has the format.
//!
//! Each user has a file for each boot, which all of that user's processes write and anyone may read. The kernel's boot
//! id is the same in all of a host's containers, and keeps apart hosts that share `DIR`. Anyone may have put anything
//! there, so no link is followed, and only a bounded part of a few regular files is read.

#[cfg(test)]
mod tests;
pub(crate) mod writer;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::faults::{FaultCounts, FaultLog};
use super::sockets::boot_id;
use crate::config::Config;

pub const FORMAT: &str = "keel-history";
pub const FORMAT_VERSION: u32 = 1;
pub const EXTENSION: &str = "history";

/// It outlasts a reboot, which often follows a fault.
const DEFAULT_DIR: &str = "/var/tmp";
/// More than a writer can fill.
const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_HEADER_BYTES: u64 = 32 << 10;
/// Of one boot. A second one comes only of a race, or of damage to the first.
const MAX_FILES_PER_USER: usize = 8;

/// The first line of a file, whose records follow one to a line. `keel history --json` has them inside.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub format: String,
    pub version: u32,
    pub host: String,
    #[serde(flatten)]
    pub log: FaultLog,
    /// The lines that could not be read.
    #[serde(skip)]
    pub damaged: usize,
}

/// The directory that these settings choose.
pub fn dir(config: &Config) -> PathBuf {
    let shared = || config.is_set("NCCL_KEEL_QUERY_DIR").then(|| config.query_dir.clone());
    config.history_dir.clone().or_else(shared).unwrap_or_else(|| DEFAULT_DIR.into())
}

impl History {
    pub fn new(host: &str, log: FaultLog) -> Self {
        Self { format: FORMAT.into(), version: FORMAT_VERSION, host: host.into(), log, damaged: 0 }
    }

    /// Reads one history, or several that were joined.
    pub fn parse(bytes: &[u8]) -> io::Result<Self> {
        let mut lines = bytes.split(|&byte| byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
        let first = lines.next().ok_or_else(|| invalid("it is empty".into()))?;
        let foreign = || invalid(format!("it is damaged, or not a {FORMAT} file"));
        let mut all = Self::parse_header(first)?.ok_or_else(foreign)?;
        for line in lines {
            if let Ok(record) = serde_json::from_slice(line) {
                all.log.records.push(record);
            } else if let Some(Self { log, .. }) = Self::parse_header(line)? {
                all.log.totals += &log.totals;
                all.log.dropped = all.log.dropped.saturating_add(log.dropped);
                all.log.records.extend(log.records);
            } else {
                all.damaged += 1;
            }
        }
        Ok(all)
    }

    /// `None` if the line is no whole header.
    fn parse_header(line: &[u8]) -> io::Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Version {
            format: String,
            version: u64,
        }
        match serde_json::from_slice(line).ok().filter(|it: &Version| it.format == FORMAT) {
            None | Some(Version { version: 0, .. }) => Ok(None),
            Some(Version { version, .. }) if version > FORMAT_VERSION.into() => Err(invalid(format!(
                "it is newer than this tool: it has version {version}, and this keel reads up to {FORMAT_VERSION}"
            ))),
            Some(_) => Ok(serde_json::from_slice(line).ok()),
        }
    }

    /// Reads a file that was found in a directory.
    pub fn read(path: &Path) -> io::Result<Self> {
        Self::parse(&read_bounded(open_regular(path, false)?, MAX_FILE_BYTES)?)
    }

    /// The same of its first line alone.
    pub fn read_totals(path: &Path) -> io::Result<FaultCounts> {
        let mut line = Vec::new();
        BufReader::new(open_regular(path, false)?.take(MAX_HEADER_BYTES)).read_until(b'\n', &mut line)?;
        Ok(Self::parse(&line)?.log.totals)
    }

    fn into_lines(mut self) -> io::Result<String> {
        let records = std::mem::take(&mut self.log.records);
        let lines = records.iter().map(serde_json::to_string);
        let lines = [serde_json::to_string(&self)].into_iter().chain(lines);
        lines.map(|line| Ok(line? + "\n")).collect()
    }
}

/// Whether it is a regular file that begins as a history does.
pub fn is_one(path: &Path) -> bool {
    let start = format!("{{\"format\":\"{FORMAT}\"");
    let mut bytes = vec![0; start.len()];
    open_regular(path, false).and_then(|mut file| file.read_exact(&mut bytes)).is_ok()
        && bytes == start.as_bytes()
}

pub fn read_bounded(input: impl Read, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match input.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 > max_bytes {
        true => Err(invalid(format!("it is too large for a history: over {} MiB", max_bytes >> 20))),
        false => Ok(bytes),
    }
}

/// Every user's files for this host, since it was booted.
pub fn files_of_this_boot(dir: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(histories(&list(dir, Some(&boot_id()?), &[EXTENSION])?).cloned().collect())
}

/// The first few of each user.
fn histories(files: &[Listed]) -> impl Iterator<Item = &PathBuf> {
    let mut counts = HashMap::<u32, usize>::new();
    files.iter().filter(|file| file.has_extension(EXTENSION)).filter_map(move |file| {
        let count = counts.entry(file.owner).or_default();
        *count += 1;
        (*count <= MAX_FILES_PER_USER).then_some(&file.path)
    })
}

/// A regular file that is named as a writer names its own.
struct Listed {
    path: PathBuf,
    owner: u32,
    boot: String,
    /// In seconds since 1970.
    modified: i64,
}

impl Listed {
    fn has_extension(&self, extension: &str) -> bool {
        self.path.extension().is_some_and(|it| it == extension)
    }
}

/// In the order of their names. Thousands of hosts may share `dir`, so only a file whose name fits is examined.
fn list(dir: &Path, of_boot: Option<&str>, extensions: &[&str]) -> io::Result<Vec<Listed>> {
    let examine = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let (stem, extension) = name.strip_prefix("keel-")?.rsplit_once('.')?;
        let [_user, boot, _nonce] = stem.split('-').collect::<Vec<_>>()[..] else { return None };
        if !extensions.contains(&extension) || of_boot.is_some_and(|wanted| wanted != boot) {
            return None;
        }
        let metadata = entry.metadata().ok().filter(fs::Metadata::is_file)?;
        Some(Listed {
            path: entry.path(),
            owner: metadata.uid(),
            boot: boot.into(),
            modified: metadata.mtime(),
        })
    };
    let mut files: Vec<_> = fs::read_dir(dir)?.flatten().filter_map(examine).collect();
    files.sort_by(|one, other| one.path.cmp(&other.path));
    Ok(files)
}

fn open_regular(path: &Path, write: bool) -> io::Result<File> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).write(write).custom_flags(flags).open(path)?;
    file.metadata()?.is_file().then_some(file).ok_or_else(|| invalid("it is not a regular file".into()))
}

fn invalid(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}
