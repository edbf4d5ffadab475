//! What Keel counts and records about itself.
#![forbid(unsafe_code)]

pub mod clock;
pub mod counters;
pub mod dump;
pub mod dynolog;
pub mod event;
mod event_ring;
pub mod incidents;
pub mod journal;
pub mod journal_file;
pub(crate) mod last_error;
pub mod leaks;
pub mod log_line;
pub mod origin;
pub mod query;
pub mod reader;
pub mod recorder;
pub mod scribe;
pub mod sockets;
pub mod stamps;
pub mod status;
pub mod trace;
