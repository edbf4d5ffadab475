//! Credits, matching and striping, as state machines that do no I/O. `docs/dev/protocol.md` has the formats.
//!
//! A connection's messages are numbered in the order in which their receive buffers were posted. A message travels
//! as one *part*, or as one on each of several QPs if it is *striped*. A *rail* is a pair of NICs, one at each end.
#![forbid(unsafe_code)]

pub mod balance;
pub mod credit;
mod credit_fetch;
pub mod imm_data;
pub mod memory;
pub mod receiver;
pub mod sender;
#[cfg(test)]
mod simulation;
pub mod stripes;
pub mod throughput;
pub mod watchdog;

use serde::{Deserialize, Serialize};

/// Credits that the sender may hold at once.
pub const WINDOW: usize = 64;
/// Sends, or receives, open on one comm.
pub const MAX_REQUESTS: usize = 256;
/// Buffers in one receive.
pub const MAX_GROUP: usize = 8;
pub const MAX_RAILS: usize = 8;
pub const MAX_QPS: usize = 128;
/// `test` reports sizes as `int`.
pub const MAX_MESSAGE: usize = i32::MAX as usize;
/// A longer part goes as several writes, whose completions show that a slow rail is still moving.
pub const MAX_WRITE: u32 = 1 << 20;
/// A GPU polls lines of this size for their flag, so no write may begin or end inside one.
pub const LINE: u32 = 128;
/// The largest message after which credits are coalesced: up to here a credit costs as many packets as the data.
const MAX_COALESCING_SIZE: u32 = 4096;

/// What both ends know about the QPs of one epoch. QP `n` runs on rail `n % rails`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpLayout {
    pub rails: u8,
    pub qps_per_rail: u8,
    /// Whether a striped message has a part on every QP, or on one QP of each rail.
    pub split_on_every_qp: bool,
    /// New in each epoch, so that no old credit passes for a current one.
    pub seed: u64,
}

impl QpLayout {
    pub const SINGLE_QP: Self = Self { rails: 1, qps_per_rail: 1, split_on_every_qp: false, seed: 0 };

    pub fn qps(&self) -> usize {
        usize::from(self.rails) * usize::from(self.qps_per_rail)
    }

    pub fn parts_per_stripe(&self) -> u8 {
        if self.split_on_every_qp { self.qps() as u8 } else { self.rails }
    }

    pub fn is_valid(&self) -> bool {
        usize::from(self.rails) <= MAX_RAILS && (1..=MAX_QPS).contains(&self.qps())
    }
}

/// Some of an epoch's QPs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QpMask(u128);

impl QpMask {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u128::MAX);

    /// Those for which `flags` is true, from QP 0 on.
    pub fn of(flags: impl IntoIterator<Item = bool>) -> Self {
        Self(flags.into_iter().zip(0..MAX_QPS).fold(0, |mask, (flag, qp)| mask | u128::from(flag) << qp))
    }

    pub fn contains(self, qp: usize) -> bool {
        qp < MAX_QPS && self.0 >> qp & 1 != 0
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..MAX_QPS).filter(move |&qp| self.contains(qp))
    }

    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The messages that one end saw complete.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Delivered {
    pub all_below: u64,
    /// Sequence number and size of later ones.
    pub also: Vec<(u64, u32)>,
}

impl Delivered {
    pub fn contains(&self, sequence: u64) -> bool {
        sequence < self.all_below || self.also.iter().any(|&(seen, _)| seen == sequence)
    }
}

/// A message's place in the credit ring and in the receiver's window.
#[inline(always)]
fn slot_of(sequence: u64) -> usize {
    sequence as usize % WINDOW
}

/// An end of a connection, which is one-way. The sender connects, and leads every change of path.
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
