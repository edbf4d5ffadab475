//! Links to peer processes, and their messages. `docs/dev/protocol.md` has the formats.
//!
//! Each peer has one ordered, reliable channel, which outlives the TCP links that carry it.
#![forbid(unsafe_code)]

mod acceptor;
pub mod connect_handle;
mod dialer;
pub mod frame;
pub mod interfaces;
mod link;
pub mod message;
pub mod peer;
pub mod peer_table;
pub mod plane;
pub mod refusal;

use serde::{Deserialize, Serialize};

/// Covers the handle, the control messages and the data path. Both ends must have the same.
pub const PROTOCOL_VERSION: u16 = 1;

/// Names a process and, being secret, admits a link to it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessKey(pub u128);

impl ProcessKey {
    /// 48 of its bits, which tell processes apart and leave 80 secret.
    pub fn public_id(self) -> String {
        format!("{:012x}", self.0 & 0xffff_ffff_ffff)
    }
}

impl std::fmt::Debug for ProcessKey {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("ProcessKey(..)")
    }
}
