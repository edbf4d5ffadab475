//! Reads statuses and dumps from files, directories and standard input. Any of them may hold several, end to end.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use keel::observe::{dump, journal_file};
use serde::Deserialize;

use super::dumps;
use crate::document::{self, Document};

/// A file in a directory is read if its format is named this near its start.
const MAX_SNIFFED: u64 = 4096;
/// The levels of subdirectories that are read, such as one for each host.
const MAX_DEPTH: usize = 2;

/// A document, and what kind of file gave it.
pub struct Source {
    pub document: Document,
    /// For a dump: when its process began.
    pub dump_started_ns: Option<u64>,
}

#[derive(Default)]
pub struct Input {
    pub sources: Vec<Source>,
    /// Why each bad file is left out. That is no error: a host that wrote none is often the culprit.
    pub unread: Vec<String>,
    /// The dumps in which no connection fails.
    pub uneventful_dumps: usize,
}

#[derive(Deserialize)]
struct Header {
    format: Option<String>,
    /// In a dump.
    lines: Option<usize>,
}

impl Input {
    pub fn read(paths: &[PathBuf]) -> Self {
        let mut input = Self::default();
        for path in paths {
            if path == Path::new("-") {
                input.add("standard input", read_all(io::stdin()));
            } else if path.is_dir() {
                input.add_dir(path, 0);
            } else {
                input.add_file(path);
            }
        }
        input
    }

    fn add_dir(&mut self, dir: &Path, depth: usize) {
        let mut entries: Vec<_> = match fs::read_dir(dir) {
            Ok(entries) => entries.flatten().collect(),
            Err(_) if depth > 0 => return,
            Err(cause) => return self.unread.push(format!("cannot read {}: {cause}", dir.display())),
        };
        // A file that is still being written is hidden.
        entries.retain(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let path = entry.path();
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) && depth < MAX_DEPTH {
                self.add_dir(&path, depth + 1);
            } else if path.is_file() && seems_ours(&path) {
                self.add_file(&path);
            }
        }
    }

    fn add_file(&mut self, path: &Path) {
        self.add(&path.display().to_string(), File::open(path).and_then(read_all));
    }

    pub fn add(&mut self, name: &str, bytes: io::Result<Vec<u8>>) {
        let bytes = match bytes {
            Ok(bytes) => bytes,
            Err(cause) => return self.unread.push(format!("cannot read {name}: {cause}")),
        };
        let (mut rest, mut folded, mut first_error) =
            (bytes.trim_ascii_start(), dumps::Folded::default(), None);
        for number in 1.. {
            let len = self.add_first(rest, &mut folded).unwrap_or_else(|cause| {
                let place = if number > 1 { format!(", document {number}") } else { String::new() };
                first_error.get_or_insert_with(|| format!("{name}{place}: {cause:#}"));
                next_document(rest)
            });
            rest = rest[len..].trim_ascii_start();
            if rest.is_empty() {
                break;
            }
        }
        self.unread.extend(first_error);
        for source in folded.into_sources() {
            self.uneventful_dumps += usize::from(source.is_none());
            self.sources.extend(source);
        }
    }

    /// Takes the document or the dump with which `bytes` begin, and returns its length.
    fn add_first(&mut self, bytes: &[u8], folded: &mut dumps::Folded) -> Result<usize> {
        let mut values = serde_json::Deserializer::from_slice(bytes).into_iter::<Header>();
        let damaged = "it is damaged, or neither a status nor a dump";
        let header = values.next().context("it is damaged: it is empty")?.context(damaged)?;
        match header.format.as_deref() {
            Some(document::FORMAT) => {
                let len = values.byte_offset();
                let document = document::parse_versioned(&bytes[..len], document::FORMAT, document::VERSION)?;
                self.sources.push(Source { document, dump_started_ns: None });
                Ok(len)
            }
            Some(dump::FORMAT) => {
                let lines = bytes.split_inclusive(|&byte| byte == b'\n');
                let len = lines.take(header.lines.unwrap_or(0).saturating_add(1)).map(<[u8]>::len).sum();
                folded.add(&bytes[..len])?;
                Ok(len)
            }
            Some(journal_file::FORMAT) => bail!("it is a step journal, which only `keel trace` reads"),
            _ => bail!("it is not a {} file, nor a dump", document::FORMAT),
        }
    }
}

fn read_all(mut input: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.read_to_end(&mut bytes).map(|_| bytes)
}

/// Whether a file in a directory is meant for `keel why`. An empty one may be that of a host that did not answer.
fn seems_ours(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_named_so = name.ends_with(".json") || name.ends_with(".events");
    let Ok(start) = File::open(path).and_then(|file| read_all(file.take(MAX_SNIFFED))) else {
        // Another user's, in a directory that all share.
        return false;
    };
    let names = |format| String::from_utf8_lossy(&start).contains(&format!("\"{format}\""));
    names(document::FORMAT) || names(dump::FORMAT) || is_named_so && start.is_empty()
}

/// Where the next document begins after a damaged one, or the end.
fn next_document(bytes: &[u8]) -> usize {
    let begins =
        |&at: &usize| bytes[at] == b'{' && bytes[at + 1..].trim_ascii_start().starts_with(b"\"format\"");
    (1..bytes.len()).find(begins).unwrap_or(bytes.len())
}
