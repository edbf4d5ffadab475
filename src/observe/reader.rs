//! Reads dumps and step journals back, for `keel trace`.

use serde::Deserialize;

use super::dump::{self, Header, Requests};
use super::event::Event;
use super::journal_file;
use super::origin::Origin;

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
pub struct Batch {
    #[serde(flatten)]
    pub requests: Requests,
    pub step: Option<u64>,
    pub peer: Option<String>,
    #[serde(default)]
    dropped: u64,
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

/// Tells the kinds of line apart.
#[derive(Deserialize)]
struct LineKind {
    format: Option<String>,
    version: Option<u64>,
    role: Option<serde::de::IgnoredAny>,
}

/// Several dumps and journals may follow each other in one file.
pub fn read(bytes: &[u8]) -> Result<Vec<Part>, Unreadable> {
    let mut parts: Vec<Part> = Vec::new();
    // Only for a dump: a journal does not say how long it is.
    let mut lines_left: Option<usize> = None;
    let mut number = 0;
    let damaged = |line, cause: &str| Unreadable::Damaged { line, cause: cause.to_owned() };
    for line in bytes.split_inclusive(|&byte| byte == b'\n') {
        number += 1;
        let bad_json = |cause: serde_json::Error| {
            damaged(number, cause.to_string().split(" at line ").next().unwrap_or_default())
        };
        match (serde_json::from_slice::<LineKind>(line), parts.last_mut()) {
            (Ok(LineKind { format: Some(format), version: Some(version), .. }), _) => {
                if lines_left.is_some_and(|left| left > 0) {
                    return Err(damaged(number, "the dump before it is cut short"));
                }
                let mut part = Part::default();
                if check_format(&format, version)? == dump::FORMAT {
                    let header: Header = serde_json::from_slice(line).map_err(bad_json)?;
                    (part.origin, part.dropped, lines_left) =
                        (header.origin, header.dropped, Some(header.lines));
                } else {
                    (part.origin, lines_left) = (serde_json::from_slice(line).map_err(bad_json)?, None);
                }
                parts.push(part);
            }
            (_, None) => return Err(Unreadable::Foreign),
            (Err(cause), Some(part)) if cause.is_eof() && lines_left.is_none() && !line.ends_with(b"\n") => {
                part.is_cut_short = true
            }
            (outline, Some(part)) => {
                if outline.map_err(bad_json)?.role.is_some() {
                    let batch: Batch = serde_json::from_slice(line).map_err(bad_json)?;
                    part.dropped = part.dropped.saturating_add(batch.dropped);
                    part.batches.push(batch);
                } else {
                    part.events.push(serde_json::from_slice(line).map_err(bad_json)?);
                }
                let surplus = || damaged(number, "its header announces fewer lines");
                lines_left = lines_left.map(|left| left.checked_sub(1).ok_or_else(surplus)).transpose()?;
            }
        }
    }
    match lines_left {
        _ if parts.is_empty() => Err(Unreadable::Empty),
        Some(1..) => Err(damaged(number, "it is cut short")),
        _ => Ok(parts),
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
