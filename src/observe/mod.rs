//! What Keel counts and records about itself.
#![forbid(unsafe_code)]

pub mod counters;
pub mod journal;
pub mod journal_file;
pub mod leaks;
pub mod status;
