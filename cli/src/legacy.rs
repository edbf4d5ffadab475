//! Reads the words of a release that had no types for them: its status files, and the log of its plugin file.
//!
//! These texts are that release's, and never change.

use std::sync::OnceLock;

use keel::observe::log_line::LineKind;
use keel_driver::log::Line;

use crate::logger;

/// The version that such a plugin file has logged.
pub static LOGGED_VERSION: OnceLock<String> = OnceLock::new();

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
