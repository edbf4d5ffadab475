//! The bookkeeping behind sessions: handles, slots, limits and turns. Knows no verbs and no sockets.
#![forbid(unsafe_code)]

pub mod budget;
pub mod handle;
pub mod limits;
pub mod schedule;
pub mod slab;
pub mod slots;
pub mod turnstile;

use serde::{Deserialize, Serialize};

/// Connections are one-way. The sender connects, and leads every change of path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Sender,
    Receiver,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sender => "sender",
            Self::Receiver => "receiver",
        }
    }

    pub fn opposite(self) -> Self {
        match self {
            Self::Sender => Self::Receiver,
            Self::Receiver => Self::Sender,
        }
    }
}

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
