//! Sends that are posted after the peer deregistered a buffer under an open receive.
//!
//! NCCL's own transport accepts these, since their credits have come, and fails them in `test`. Callers count on
//! that. Here each gets a handle that no real send has, and nothing else: its buffer is never read.

use crate::handle::{Handle, Kind};
use crate::transfer::MAX_REQUESTS;

pub struct LateSends {
    first: u64,
    count: u64,
}

impl LateSends {
    pub fn new(slot: usize) -> Self {
        Self { first: Handle::first(Kind::Send, slot).0 + MAX_REQUESTS as u64, count: 0 }
    }

    /// `None` once a comm could hold no more.
    pub fn accept(&mut self) -> Option<Handle> {
        let handle = (self.count < MAX_REQUESTS as u64).then_some(Handle(self.first + self.count))?;
        self.count += 1;
        Some(handle)
    }

    pub fn contains(&self, handle: Handle) -> bool {
        (self.first..self.first + self.count).contains(&handle.0)
    }
}
