//! The control plane: TCP links to peer processes, and their messages.
//! Each peer has one ordered, reliable channel, which outlives the TCP links that carry it. In this module a "link" is
//! always such a TCP connection. `docs/dev/protocol.md` has the formats.
#![forbid(unsafe_code)]

mod acceptor;
pub mod channel;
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
#[cfg(test)]
mod tests;
mod waker;

use serde::{Deserialize, Serialize};

/// Covers the handle, the control messages and the data path. Both ends must have the same.
pub const PROTOCOL_VERSION: u16 = 2;

/// A process's random name. It is secret, and a dialler must show it to be given a link.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProcessKey(pub u128);

impl ProcessKey {
    /// An id for the status: 48 bits of the key, which tell processes apart and leave 80 secret.
    pub fn public_id(self) -> String {
        format!("{:012x}", self.0 & 0xffff_ffff_ffff)
    }
}

impl std::fmt::Debug for ProcessKey {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("ProcessKey(..)")
    }
}
