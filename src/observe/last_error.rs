//! Makes an error NCCL's last warning, which is all that `ncclGetLastError`, and so PyTorch, shows.
//!
//! NCCL keeps one line for the whole process. So an error ends in a line that stands alone, and that line is said
//! again after each warning that would take its place.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::log_marks::REPEAT_TARGET;
use crate::error::Error;

/// NCCL cuts a line at 1,024 bytes, its own prefix included. That has the time, the host and our file.
pub const MAX_LINE: usize = 860;
/// The log target of errors and of what leads up to one. The logger follows no such record with a repeat.
pub const ERROR_TARGET: &str = module_path!();
/// Time for the application to notice the error, abort, and ask for the text.
const REPEAT_FOR: Duration = Duration::from_secs(60);
const SHORTENED: &str = " (in full above)";
const REPEATED: &str = " (repeated)";

/// Which of two errors the application should be shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precedence {
    /// A fault of the network, a peer or this host.
    Cause,
    /// Perhaps only what an earlier cause led to, such as a peer's abort. It leaves such a cause in place.
    Effect,
    /// A mistake in a call or a setting. It takes any error's place, and gives way to any.
    Usage,
}

#[derive(Default)]
pub struct LastError(Mutex<Option<Kept>>);

struct Kept {
    line: String,
    precedence: Precedence,
    since: Instant,
}

impl LastError {
    /// `text` has both ends, the cause and the remedy first, and any long list after them. `note` is never cut off.
    pub fn log(&self, text: &str, note: &str, precedence: Precedence) {
        let start = shorten(text, MAX_LINE - note.len() - SHORTENED.len() - REPEATED.len());
        let line = format!("{start}{note}");
        // Before it is logged, so that another thread's warning either comes earlier or is followed by a repeat.
        let is_kept = self.keep(&line, precedence);
        if start.len() < text.len() {
            log::warn!("{text}");
            log::warn!(target: REPEAT_TARGET, "{line}{SHORTENED}");
        } else {
            log::warn!("{line}");
        }
        if !is_kept {
            self.repeat();
        }
    }

    /// Logs, once, an error that NCCL does not get yet.
    pub fn announce_delayed(&self, error: &Error) {
        if let Some(delay) = error.remaining_delay().filter(|_| error.mark_announced()) {
            let note =
                format!(". NCCL gets this error in {} ms (NCCL_KEEL_ERROR_DELAY_MSEC)", delay.as_millis());
            let precedence = if error.is_secondary() { Precedence::Effect } else { Precedence::Cause };
            self.log(&error.to_string(), &note, precedence);
        }
    }

    fn keep(&self, line: &str, precedence: Precedence) -> bool {
        let mut kept = self.0.lock();
        let has_cause =
            kept.as_ref().is_some_and(|kept| kept.is_fresh() && kept.precedence == Precedence::Cause);
        if has_cause && precedence == Precedence::Effect {
            return false;
        }
        *kept = Some(Kept { line: line.to_owned(), precedence, since: Instant::now() });
        true
    }

    /// Follows every other warning.
    pub fn repeat(&self) {
        let line = self.0.lock().as_ref().filter(|kept| kept.is_fresh()).map(|kept| kept.line.clone());
        if let Some(line) = line {
            log::warn!(target: REPEAT_TARGET, "{line}{REPEATED}");
        }
    }

    /// The job has gone on.
    pub fn clear(&self) {
        *self.0.lock() = None;
    }
}

impl Kept {
    fn is_fresh(&self) -> bool {
        self.since.elapsed() < REPEAT_FOR
    }
}

/// The start of `text` that fits, up to the end of a clause if one is near.
fn shorten(text: &str, limit: usize) -> &str {
    if text.len() <= limit {
        return text;
    }
    let end = (0..=limit).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    let start = &text[..end];
    let clause = [". ", "; ", " ["].iter().filter_map(|mark| start.rfind(mark)).max();
    &start[..clause.filter(|&at| at > limit / 2).or(start.rfind(' ')).unwrap_or(end)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_cut_after_a_clause_or_else_a_word_and_never_inside_a_letter() {
        assert_eq!(shorten("it fits. All", 12), "it fits. All");
        assert_eq!(shorten("a cause. Its remedy; a list of things", 24), "a cause. Its remedy");
        assert_eq!(shorten("a cause. One very long remedy", 24), "a cause. One very long");
        assert_eq!(shorten("ééé", 5), "éé");
    }
}
