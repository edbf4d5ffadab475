//! What a trace is asked to cover, and what a client of the query socket and the process say about it.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The longest trace. It also ends one whose last training step never comes.
pub const MAX_DURATION: Duration = Duration::from_secs(600);
#[deprecated(note = "use `MAX_DURATION`")]
pub const LONGEST: Duration = MAX_DURATION;
/// A client that has not asked for this long has gone, and its trace is thrown away.
pub const LEASE: Duration = Duration::from_secs(5);

/// What a trace covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Span {
    /// A time, in milliseconds. It starts at once if `from`, since 1970, has passed.
    Time { from: u64, length: u64 },
    /// Training steps, from the next that is at least `from`, and a multiple of `multiple_of`.
    Steps { from: u64, multiple_of: u64, count: u64 },
}

impl Span {
    /// Fixes the first step, given the one that will begin next.
    pub fn settle(self, next_step: u64) -> Self {
        let Self::Steps { from, multiple_of, count } = self else { return self };
        let from = from.max(next_step).checked_next_multiple_of(multiple_of.max(1)).unwrap_or(u64::MAX);
        Self::Steps { from, multiple_of, count }
    }

    /// The first step, and the one at whose beginning the trace ends.
    pub fn steps(self) -> Option<(u64, u64)> {
        let Self::Steps { from, count, .. } = self else { return None };
        Some((from, from.saturating_add(count)))
    }

    pub fn longest(self) -> Duration {
        match self {
            Self::Time { length, .. } => Duration::from_millis(length).min(MAX_DURATION),
            Self::Steps { .. } => MAX_DURATION,
        }
    }
}

/// A client's request about its trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Begins it. With `history`, it also has the events that were kept from before.
    Start { span: Span, history: bool },
    /// Renews the lease, and takes the next piece of a trace that has ended.
    Poll,
    /// Ends the trace early, and then polls.
    Stop,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    Waiting,
    Running,
    /// A part of the finished trace, as a dump of its own. Pieces are small, so that answering holds up nothing else.
    Piece {
        dump: String,
        is_last: bool,
    },
    Refused(String),
}
