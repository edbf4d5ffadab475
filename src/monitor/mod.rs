//! What watches the sessions from outside: status queries, traces, the step journal and drills.
#![forbid(unsafe_code)]

pub mod drill;
pub mod dynolog;
pub mod queries;
pub mod requests;
pub mod snapshot;
pub mod steps;
pub mod tracing;
