//! A process's step journal on disk: JSON lines, of which the newest are kept. `docs/steps.md` has the format.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;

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
    path: PathBuf,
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
        let path = dir.join(format!("keel-{}-{pid}.journal", host.replace('/', "_")));
        Self { path, header: format!("{header}\n").into_bytes(), limit_each: limit / 2, open: None }
    }

    pub fn path(&self) -> &Path {
        &self.path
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

    fn begin_file(&self) -> io::Result<(File, u64)> {
        self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
        if fs::metadata(&self.path).is_ok_and(|previous| previous.len() > 0) {
            fs::rename(&self.path, self.path.with_extension("journal.old"))?;
        }
        let mut file = File::options().create(true).append(true).open(&self.path)?;
        file.write_all(&self.header).inspect_err(|_| _ = file.set_len(0))?;
        Ok((file, self.header.len() as u64))
    }
}
