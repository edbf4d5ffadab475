//! The last [`WINDOW`] messages that the receiver has given a slot, and which of them have arrived.

use crate::transfer::{WINDOW, slot_of};

const _: () = assert!(WINDOW == u64::BITS as usize);

#[repr(C)]
pub struct Window {
    /// The sequence number of the next message to enter.
    end: u64,
    /// A bit for each slot whose message has not arrived.
    awaited: u64,
    slots: [Slot; WINDOW],
}

/// Where a message goes, and how much of it has come.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct Slot {
    /// The index of its receive, and its place among that receive's buffers.
    pub receive: u8,
    pub position: u8,
    /// Of a striped message that is incomplete; otherwise 0.
    pub parts: u8,
    /// Of those parts, or of the message once it has arrived.
    pub size: u32,
}

impl Window {
    pub fn new() -> Self {
        Self { end: 0, awaited: 0, slots: [Slot::default(); WINDOW] }
    }

    /// Gives a slot to message `sequence`, which is [`Self::end`]. The slot's last message must have arrived.
    #[inline(always)]
    pub fn push(&mut self, sequence: u64, receive: u8, position: u8) {
        let slot = &mut self.slots[slot_of(sequence)];
        (slot.receive, slot.position) = (receive, position);
        (self.end, self.awaited) = (sequence + 1, self.awaited | bit(slot_of(sequence)));
    }

    #[inline(always)]
    pub fn end(&self) -> u64 {
        self.end
    }

    /// The first message that has not arrived, or [`Self::end`].
    #[inline(always)]
    pub fn oldest(&self) -> u64 {
        let from_oldest_slot = self.awaited.rotate_right(slot_of(self.end) as u32);
        self.end + u64::from(from_oldest_slot.trailing_zeros()) - WINDOW as u64
    }

    /// Whether more than one message has not arrived. It is quicker than [`Self::oldest`].
    #[inline(always)]
    pub fn awaits_several(&self) -> bool {
        self.awaited & self.awaited.wrapping_sub(1) != 0
    }

    pub fn arrived(&self) -> u64 {
        self.end - u64::from(self.awaited.count_ones())
    }

    pub fn has_arrived(&self, sequence: u64) -> bool {
        sequence < self.oldest() || sequence < self.end && self.awaited & bit(slot_of(sequence)) == 0
    }

    /// The slot with this index, if its message has not arrived.
    #[inline(always)]
    pub fn awaited(&mut self, slot: usize) -> Option<&mut Slot> {
        (self.awaited & bit(slot) != 0).then_some(&mut self.slots[slot % WINDOW])
    }

    /// The slot's message must be awaited.
    #[inline(always)]
    pub fn mark_arrived(&mut self, slot: usize) {
        self.awaited ^= bit(slot);
    }

    pub fn forget_parts(&mut self) {
        self.slots.iter_mut().for_each(|slot| slot.parts = 0);
    }

    /// The sequence numbers and sizes of the messages that have arrived ahead of an older one.
    pub fn early(&self) -> impl Iterator<Item = (u64, u32)> {
        let early = (self.oldest()..self.end).filter(|&sequence| self.has_arrived(sequence));
        early.map(|sequence| (sequence, self.slots[slot_of(sequence)].size))
    }
}

#[inline(always)]
fn bit(slot: usize) -> u64 {
    1 << (slot % WINDOW)
}
