//! Reads the words of a release that had no types for them: its status files, and the log of its plugin file.
//!
//! These texts are that release's, and never change.

use std::sync::OnceLock;

use keel::error::{Cause, End};
use keel::observe::log_marks::LineKind;
use keel::observe::status::Session;
use keel_driver::log::Line;

use crate::logger;

/// The version that such a plugin file has logged.
pub static LOGGED_VERSION: OnceLock<String> = OnceLock::new();

/// As much of an error's cause as `keel why` tells apart.
pub fn cause_of(error: &str) -> (Cause, End) {
    let has = |words: &str| error.contains(words);
    let end = if has("the peer failed: ") { End::Peer } else { End::Local };
    let no_path =
        ["no path came back", "no pair of NICs", "forbids a recovery", "cannot reach the peer over TCP"];
    match end {
        _ if no_path.into_iter().any(has) => (Cause::NoPath, End::Path),
        _ if has("as after an abort") => (Cause::BufferDeregistered, end),
        End::Local if has("has exited or was killed") => (Cause::PeerDied, End::Peer),
        _ => (Cause::Unknown, end),
    }
}

pub fn says_down(session: &Session, nic: &str) -> bool {
    let text = session.trouble.as_ref().or(session.error.as_ref());
    text.is_some_and(|text| text.contains(&format!("{nic} is not usable")))
}

/// Why `nic` cannot reach itself, if the error lists that pair. Otherwise the whole error.
pub fn reason_of_pair<'a>(error: &'a str, nic: &str) -> &'a str {
    let reason =
        error.rsplit_once(&format!("[{nic} -> {nic}: ")).and_then(|(_, rest)| rest.split(']').next());
    reason.map_or(error, |reason| reason.trim_start_matches("at the peer, "))
}

pub fn log_line(Line { level, text, .. }: Line) {
    if let Some((version, _)) = text.strip_prefix("NET/Keel: version ").and_then(|rest| rest.split_once(','))
    {
        LOGGED_VERSION.get_or_init(|| version.into());
    }
    let kind = if text.ends_with(" (in full above)") || text.ends_with(" (repeated)") {
        LineKind::Repeat
    } else if text.starts_with("NET/Keel: (continued)") {
        LineKind::Continuation
    } else {
        LineKind::First
    };
    logger::log_line(Line { level, flags: kind.warning_flags(), text });
}
