//! Links to peer processes, and their messages. `docs/dev/protocol.md` has the formats.
//!
//! Each peer has one ordered, reliable channel, which outlives the TCP links that carry it.
#![forbid(unsafe_code)]

mod dialer;
pub mod directory;
mod door;
pub mod frame;
pub mod interfaces;
pub mod invitation;
mod link;
pub mod message;
pub mod peer;
pub mod refusal;
pub mod switchboard;

/// Covers the handle, the control messages and the data path. Both ends must have the same.
pub const PROTOCOL_VERSION: u16 = 1;
