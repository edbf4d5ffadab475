//! Events on their way out of the process: a header, and then JSON lines. `docs/tracing.md` has the format.

use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use super::event_ring::Line;
use super::origin::{Origin, Run};
use super::request_log::Record;

pub const FORMAT: &str = "keel-events";
pub const FORMAT_VERSION: u32 = 1;
const MAX_EVENTS_PER_PIECE: usize = 1024;
const MAX_RECORDS_PER_PIECE: usize = 8192;

#[derive(Serialize, Deserialize)]
pub struct Header {
    pub format: String,
    pub version: u32,
    #[serde(flatten)]
    pub origin: Origin,
    /// `trace`, `fatal_error` or `drain`.
    pub reason: String,
    /// Events and requests that there was no room for.
    pub dropped: u64,
    /// How many follow, so that a reader can tell a file that was cut short.
    pub lines: usize,
}

/// Requests that one session has reported done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Requests {
    pub session: u64,
    pub role: String,
    pub records: Vec<Record>,
}

pub struct Dump {
    pub(super) origin: Origin,
    pub(crate) run: Run,
    pub(super) reason: &'static str,
    pub(super) dropped: u64,
    pub(super) events: Vec<Line>,
    pub(super) requests: Vec<Requests>,
}

impl Dump {
    pub(super) fn header(&self) -> String {
        #[derive(Serialize)]
        struct WithRun<'a> {
            #[serde(flatten)]
            header: Header,
            #[serde(flatten)]
            run: &'a Run,
        }
        let header = Header {
            format: FORMAT.to_owned(),
            version: FORMAT_VERSION,
            origin: self.origin.clone(),
            reason: self.reason.to_owned(),
            dropped: self.dropped,
            lines: self.events.len() + self.requests.len(),
        };
        serde_json::to_string(&WithRun { header, run: &self.run }).unwrap_or_default()
    }

    /// Splits off as much as can be written out in a few milliseconds.
    pub fn take_piece(&mut self) -> Self {
        let mut records = 0;
        let fits = |requests: &&Requests| {
            let has_room = records < MAX_RECORDS_PER_PIECE;
            records += requests.records.len();
            has_room
        };
        let batches = self.requests.iter().take_while(fits).count();
        Self {
            origin: self.origin.clone(),
            run: self.run.clone(),
            reason: self.reason,
            dropped: std::mem::take(&mut self.dropped),
            events: self.events.drain(..self.events.len().min(MAX_EVENTS_PER_PIECE)).collect(),
            requests: self.requests.drain(..batches).collect(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty() && self.requests.is_empty()
    }

    pub fn write_to(mut self, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "{}", self.header())?;
        self.events.sort_by_key(|line| line.time_ns);
        for line in &self.events {
            writeln!(out, "{}", line.json)?;
        }
        for requests in &self.requests {
            serde_json::to_writer(&mut *out, requests)?;
            writeln!(out)?;
        }
        out.flush()
    }

    pub fn into_bytes(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        // Writing to memory does not fail.
        let _ = self.write_to(&mut bytes);
        bytes
    }
}
