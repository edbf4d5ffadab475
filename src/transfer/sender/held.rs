//! The sends of a group that wait for its last, so that all share one doorbell.

use crate::transfer::MAX_GROUP;

/// The polls for which they wait. NCCL's own transport holds them until the group is complete, but a caller may wait
/// for one send before it makes the next. NCCL's proxy tests every held send in each of its rounds, so this is many.
const HOLD_POLLS: u16 = 4096;

pub struct HeldSends {
    /// A bit for each position in the group whose send is here.
    positions: usize,
    polls: u16,
    /// The bits that any of their sizes has, and that all have.
    any_size: u32,
    all_sizes: u32,
    /// Their indices, by position.
    sends: [u8; MAX_GROUP],
}

impl Default for HeldSends {
    #[inline(always)]
    fn default() -> Self {
        Self { positions: 0, polls: 0, any_size: 0, all_sizes: u32::MAX, sends: [0; MAX_GROUP] }
    }
}

impl HeldSends {
    #[inline(always)]
    pub fn positions(&self) -> usize {
        self.positions
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.positions == 0
    }

    #[inline(always)]
    pub fn push(&mut self, position: usize, send: u8, size: u32) {
        self.positions |= 1 << position;
        (self.any_size, self.all_sizes) = (self.any_size | size, self.all_sizes & size);
        self.sends[position] = send;
    }

    /// Counts a poll, and returns whether the hold is over.
    pub fn is_due(&mut self) -> bool {
        self.polls = self.polls.saturating_add(u16::from(!self.is_empty()));
        self.polls >= HOLD_POLLS
    }

    /// Makes the hold due.
    pub fn expire(&mut self) {
        if !self.is_empty() {
            self.polls = HOLD_POLLS;
        }
    }

    /// Their size and indices, if they are a whole group of `group_len`, and of one size.
    #[inline(always)]
    pub fn as_run(&self, group_len: u8) -> Option<(u32, [u8; MAX_GROUP])> {
        let is_whole = self.positions + 1 == 1 << group_len;
        (is_whole && self.any_size == self.all_sizes).then_some((self.any_size, self.sends))
    }

    /// Each one's position and index.
    pub fn into_sends(self) -> impl Iterator<Item = (usize, u8)> {
        self.sends.into_iter().enumerate().filter(move |(position, _)| self.positions & 1 << position != 0)
    }
}
