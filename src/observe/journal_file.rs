//! A process's step journal on disk: JSON lines, of which the newest are kept. `docs/steps.md` has the format.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;

use super::own_file::{OwnFile, older};
use super::request_log::Record;

pub const FORMAT: &str = "keel-step-journal";
pub const FORMAT_VERSION: u32 = 1;

/// One comm's share of one step.
#[derive(Serialize)]
pub struct Entry {
    /// The training step. `None` before the first.
    pub step: Option<u64>,
    pub session: u64,
    pub role: &'static str,
    pub peer: String,
    pub dropped: u64,
    pub records: Vec<Record>,
}

pub struct JournalFile {
    names: OwnFile,
    /// `None` until it has a file.
    path: Option<PathBuf>,
    header: Vec<u8>,
    /// The most bytes in this file, and in the one before it.
    limit_each: u64,
    open: Option<(File, u64)>,
}

impl JournalFile {
    pub fn new(dir: &Path, host: &str, pid: u32, limit: u64) -> Self {
        let mut header = json!({ "format": FORMAT, "version": FORMAT_VERSION, "host": host, "pid": pid });
        if let Some(rank) = super::recorder::get().origin().rank {
            header["rank"] = rank.into();
        }
        header["started_ns"] = super::recorder::get().run().started_ns.into();
        let (names, header) = (OwnFile::new(dir, host, pid, "journal"), format!("{header}\n").into_bytes());
        Self { names, path: None, header, limit_each: limit / 2, open: None }
    }

    pub fn path(&self) -> &Path {
        self.path.as_deref().unwrap_or_else(|| self.names.choose())
    }

    pub fn append(&mut self, mut entry: Entry) -> io::Result<()> {
        let room = self.limit_each.saturating_sub(self.header.len() as u64);
        let line = loop {
            let line = serde_json::to_string(&entry)? + "\n";
            if line.len() as u64 <= room {
                break line;
            }
            if entry.records.is_empty() {
                return Err(io::Error::other("NCCL_KEEL_JOURNAL_MAX_BYTES leaves no room for a line"));
            }
            let older = entry.records.len().div_ceil(2);
            entry.records.drain(..older);
            entry.dropped += older as u64;
        };
        let (mut file, len) = match self.open.take() {
            Some((file, len)) if len + line.len() as u64 <= self.limit_each => (file, len),
            _ => self.begin_file()?,
        };
        // A full disk must not leave half a line, and later lines may fit again.
        let written = file.write_all(line.as_bytes()).inspect_err(|_| _ = file.set_len(len));
        self.open = Some((file, len + if written.is_ok() { line.len() as u64 } else { 0 }));
        written
    }

    fn begin_file(&mut self) -> io::Result<(File, u64)> {
        self.names.unique.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut path = self.path().to_owned();
        // Of two processes that choose a name at once, one makes the file, and the other chooses again.
        if self.path.is_none() && File::create_new(&path).is_err() {
            path = self.path().to_owned();
        }
        let path = &*self.path.insert(path);
        if fs::metadata(path).is_ok_and(|previous| previous.len() > 0) {
            fs::rename(path, older(path))?;
        }
        let mut file = File::options().create(true).append(true).open(path)?;
        file.write_all(&self.header).inspect_err(|_| _ = file.set_len(0))?;
        Ok((file, self.header.len() as u64))
    }
}
