//! What Keel counts and records about itself.
#![forbid(unsafe_code)]

pub mod clock;
pub mod counters;
pub mod drains;
pub mod dump;
pub mod dump_writer;
pub mod dynolog;
pub mod event;
mod event_ring;
pub mod faults;
pub mod history;
pub mod journal_file;
pub(crate) mod last_error;
pub mod leaks;
pub mod log_marks;
pub mod origin;
pub(crate) mod own_file;
pub mod query;
pub mod reader;
pub mod recorder;
pub mod request_log;
pub mod saved_status;
pub mod sockets;
pub mod status;
pub mod stream_timestamps;
pub mod thread_counters;
pub mod trace;

/// The name that an enum's variant has in JSON.
pub fn name_of(variant: impl serde::Serialize) -> String {
    serde_json::to_value(variant).ok().and_then(|name| name.as_str().map(String::from)).unwrap_or_default()
}

#[deprecated(note = "use `thread_counters`")]
pub mod incidents {
    pub use super::thread_counters::{during, note_leak, note_refusal};
}

#[deprecated(note = "use `request_log`")]
pub mod journal {
    pub use super::request_log::{
        MAX_OPEN_REQUESTS as MOST_OPEN_REQUESTS, Record, Records, RequestLog as StepLog,
    };
}

#[deprecated(note = "use `dump_writer`")]
pub mod scribe {
    pub use super::dump_writer::DumpWriter as Scribe;
}

#[deprecated(note = "use `stream_timestamps`")]
pub mod stamps {
    pub use super::stream_timestamps::{MAX_WAITING as MOST_WAITING, Ticket};
}
