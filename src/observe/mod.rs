//! What Keel counts and records about itself.
#![forbid(unsafe_code)]

pub mod clock;
pub mod counters;
pub mod dump;
pub mod event;
pub mod incidents;
pub mod journal;
pub mod journal_file;
pub mod leaks;
pub mod origin;
pub mod query;
pub mod recorder;
pub mod sockets;
pub mod status;
mod store;
