//! The last [`WINDOW`] messages that the receiver has given a slot, and which of them have arrived.

use crate::transfer::{MAX_GROUP, WINDOW, slot_of};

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
    /// From the low end: the index of its receive (8 bits), its place among that receive's buffers (8), and the parts
    /// of it that have come (16). One store sets them all.
    state: u32,
    /// Of what has come so far, or of the message once it has arrived.
    pub size: u32,
}

impl Slot {
    const PART: u32 = 1 << 16;

    #[inline(always)]
    pub fn receive(&self) -> usize {
        usize::from(self.state as u8)
    }

    #[inline(always)]
    pub fn position(&self) -> usize {
        (self.state >> 8) as usize % MAX_GROUP
    }

    /// Counts a part, and returns how many have come.
    #[inline(always)]
    pub fn count_part(&mut self) -> u32 {
        self.state += Self::PART;
        self.state / Self::PART
    }
}

impl Window {
    pub fn new() -> Self {
        Self { end: 0, awaited: 0, slots: [Slot::default(); WINDOW] }
    }

    /// Says where a message that has not entered is to go. Its slot's last message must have arrived.
    #[inline(always)]
    pub fn assign(&mut self, sequence: u64, receive: u8, position: usize) {
        self.slots[slot_of(sequence)] =
            Slot { state: u32::from(receive) + ((position as u32) << 8), size: 0 };
    }

    /// Lets in `count` messages that have been assigned. `first` is [`Self::end`].
    #[inline(always)]
    pub fn admit(&mut self, first: u64, count: usize) {
        self.awaited |= bits(slot_of(first), count);
        self.end = first + count as u64;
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

    /// Records that the `count` awaited messages from this slot on have arrived.
    #[inline(always)]
    pub fn mark_run_arrived(&mut self, slot: usize, count: usize, size: u32) {
        // Their sizes are only needed for `early`.
        if slot != slot_of(self.oldest()) {
            (slot..slot + count).for_each(|slot| self.slots[slot % WINDOW].size = size);
        }
        self.awaited ^= bits(slot, count);
    }

    pub fn forget_parts(&mut self) {
        for index in 0..WINDOW {
            if let Some(slot) = self.awaited(index) {
                *slot = Slot { state: slot.state % Slot::PART, size: 0 };
            }
        }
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

#[inline(always)]
fn bits(slot: usize, count: usize) -> u64 {
    ((1u64 << count) - 1).rotate_left(slot as u32)
}
