//! Reads dumps and step journals back, for `keel trace` and `keel why`.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use serde::Deserialize;

use super::dump::{self, Header, Requests};
use super::event::Event;
use super::journal_file;
use super::origin::{Origin, Run};
use super::request_log::Record;

/// A first line that is longer is no header.
const MAX_HEADER: u64 = 1 << 16;

/// What follows one header.
#[derive(Debug, Default)]
pub struct Part {
    pub origin: Origin,
    pub dropped: u64,
    pub events: Vec<Event>,
    pub batches: Vec<Batch>,
    /// A journal whose process ended in the middle of a line. That line is left out.
    pub is_cut_short: bool,
}

/// A journal's line, or a dump's, which lacks the last three.
#[derive(Debug, Deserialize)]
#[non_exhaustive]
pub struct Batch {
    #[serde(flatten)]
    pub requests: Requests,
    pub step: Option<u64>,
    pub peer: Option<String>,
    #[serde(default)]
    pub dropped: u64,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unreadable {
    #[error("it is empty")]
    Empty,
    #[error("it is neither a dump of events nor a step journal, or its first line is damaged")]
    Foreign,
    #[error(
        "it has version {found} of {format}, which is newer than this keel reads ({known}); use a newer keel"
    )]
    Newer { format: &'static str, found: u64, known: u32 },
    #[error("it is damaged at line {line}: {cause}")]
    Damaged { line: usize, cause: String },
}

/// A [`Part`], with where it lies in its input.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Section {
    pub part: Part,
    pub run: Run,
    pub bytes: Range<u64>,
}

/// Tells the kinds of line apart.
#[derive(Deserialize)]
struct LineKind {
    format: Option<String>,
    version: Option<u64>,
    role: Option<serde::de::IgnoredAny>,
}

/// A [`Batch`] without `flatten`, which would hold the records at ten times their size.
#[derive(Deserialize)]
struct FlatBatch {
    session: u64,
    role: String,
    records: Vec<Record>,
    step: Option<u64>,
    peer: Option<String>,
    #[serde(default)]
    dropped: u64,
}

/// Several dumps and journals may follow each other in one file.
pub fn read(mut bytes: &[u8]) -> Result<Vec<Part>, Unreadable> {
    // Reading from memory does not fail.
    Sections::of(&mut bytes).map_while(Result::ok).map(|section| Ok(section?.part)).collect()
}

/// The same for an input of any size, one part at a time. It ends at the first error.
pub struct Sections<'a> {
    /// `None` after the end.
    input: Option<&'a mut dyn BufRead>,
    offset: u64,
    line_number: usize,
    open: Option<Section>,
    /// Only for a dump: a journal does not say how long it is.
    lines_left: Option<usize>,
}

impl Iterator for Sections<'_> {
    type Item = io::Result<Result<Section, Unreadable>>;

    fn next(&mut self) -> Option<Self::Item> {
        let (input, mut line) = (self.input.take()?, Vec::new());
        loop {
            line.clear();
            let max = if self.offset == 0 { MAX_HEADER } else { u64::MAX };
            let taken = match (&mut *input).take(max).read_until(b'\n', &mut line) {
                Ok(0) => return Some(Ok(self.finish())),
                Ok(_) => self.take_line(&line),
                Err(cause) => return Some(Err(cause)),
            };
            if let Some(section) = taken.transpose() {
                self.input = section.is_ok().then_some(input);
                return Some(Ok(section));
            }
        }
    }
}

impl<'a> Sections<'a> {
    pub fn of(input: &'a mut dyn BufRead) -> Self {
        Self { input: Some(input), offset: 0, line_number: 0, open: None, lines_left: None }
    }

    /// Returns the section that a header has ended.
    fn take_line(&mut self, line: &[u8]) -> Result<Option<Section>, Unreadable> {
        let start = self.offset;
        (self.offset, self.line_number) = (start + line.len() as u64, self.line_number + 1);
        let number = self.line_number;
        let damaged = |cause: &str| Unreadable::Damaged { line: number, cause: cause.to_owned() };
        let bad_json = |cause: serde_json::Error| {
            damaged(cause.to_string().split(" at line ").next().unwrap_or_default())
        };
        match (serde_json::from_slice::<LineKind>(line), &mut self.open) {
            (Ok(LineKind { format: Some(format), version: Some(version), .. }), _) => {
                if self.lines_left.is_some_and(|left| left > 0) {
                    return Err(damaged("the dump before it is cut short"));
                }
                let mut part = Part::default();
                if check_format(&format, version)? == dump::FORMAT {
                    let header: Header = serde_json::from_slice(line).map_err(bad_json)?;
                    (part.origin, part.dropped, self.lines_left) =
                        (header.origin, header.dropped, Some(header.lines));
                } else {
                    (part.origin, self.lines_left) = (serde_json::from_slice(line).map_err(bad_json)?, None);
                }
                let run = serde_json::from_slice(line).map_err(bad_json)?;
                return Ok(self.open.replace(Section { part, run, bytes: start..self.offset }));
            }
            (_, None) => return Err(Unreadable::Foreign),
            (Err(cause), Some(Section { part, bytes, .. }))
                if cause.is_eof() && self.lines_left.is_none() && !line.ends_with(b"\n") =>
            {
                (part.is_cut_short, bytes.end) = (true, self.offset)
            }
            (outline, Some(Section { part, bytes, .. })) => {
                if outline.map_err(bad_json)?.role.is_some() {
                    let FlatBatch { session, role, records, step, peer, dropped } =
                        serde_json::from_slice(line).map_err(bad_json)?;
                    part.dropped = part.dropped.saturating_add(dropped);
                    part.batches.push(Batch {
                        requests: Requests { session, role, records },
                        step,
                        peer,
                        dropped,
                    });
                } else {
                    part.events.push(serde_json::from_slice(line).map_err(bad_json)?);
                }
                let surplus = || damaged("its header announces fewer lines");
                let lines_left = self.lines_left.map(|left| left.checked_sub(1).ok_or_else(surplus));
                (self.lines_left, bytes.end) = (lines_left.transpose()?, self.offset);
            }
        }
        Ok(None)
    }

    fn finish(&mut self) -> Result<Section, Unreadable> {
        match self.lines_left {
            Some(1..) => Err(Unreadable::Damaged { line: self.line_number, cause: "it is cut short".into() }),
            _ => self.open.take().ok_or(Unreadable::Empty),
        }
    }
}

fn check_format(name: &str, found: u64) -> Result<&'static str, Unreadable> {
    let formats =
        [(dump::FORMAT, dump::FORMAT_VERSION), (journal_file::FORMAT, journal_file::FORMAT_VERSION)];
    match formats.into_iter().find(|(format, _)| *format == name) {
        Some((format, known)) if found > u64::from(known) => Err(Unreadable::Newer { format, found, known }),
        Some((format, _)) => Ok(format),
        None => Err(Unreadable::Foreign),
    }
}
