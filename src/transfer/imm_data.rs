//! The immediate data of a write, which tells the receiver what has arrived.

use super::{MAX_GROUP, MAX_WRITE, WINDOW, slot_of};

const STRIPED: u32 = WINDOW as u32;
/// The size field begins with a count of further messages.
const EXTENDED: u32 = STRIPED << 1;
const SIZE_SHIFT: u32 = 8;
const EXTENDED_SIZE_SHIFT: u32 = SIZE_SHIFT + MAX_GROUP.ilog2();
/// A part of this size or more needs two immediates to tell its size.
pub const MIN_LONG: u32 = 1 << (u32::BITS - SIZE_SHIFT);

const _: () = assert!(MAX_GROUP.is_power_of_two() && MAX_WRITE < 1 << (u32::BITS - EXTENDED_SIZE_SHIFT));

/// From the low end: the message's slot (6 bits), two flags, and a size (24 bits).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImmData(pub u32);

/// What an immediate says has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// A part of its slot's message.
    Part { size: u32 },
    /// All `count` messages of the group that begins at its slot, which are of one size.
    Run { count: u8, size: u32 },
    /// Nothing yet. The coming part is longer by this than its own immediate will say.
    Prefix { size: u32 },
}

impl ImmData {
    /// Ends a part. A long one needs a [`Self::prefix`] before it.
    #[inline(always)]
    pub fn new(sequence: u64, size: u32) -> Self {
        Self(slot_of(sequence) as u32 | size << SIZE_SHIFT)
    }

    /// Gives a size to an immediate that has none.
    #[inline(always)]
    pub fn with_size(self, size: u32) -> Self {
        Self(self.0 | size << SIZE_SHIFT)
    }

    /// Ends all messages of a group of `count`, 2 to [`MAX_GROUP`]. Each has `size` bytes, at most [`MAX_WRITE`].
    #[inline(always)]
    pub fn run(first_sequence: u64, count: u8, size: u32) -> Self {
        Self::extended(first_sequence, u32::from(count) - 1, size)
    }

    /// What precedes this immediate, to tell the bits of its part's `size` that it has no room for.
    pub fn prefix(self, size: u32) -> Self {
        Self::extended(self.slot() as u64, 0, size / MIN_LONG)
    }

    #[inline(always)]
    fn extended(sequence: u64, further: u32, size: u32) -> Self {
        Self(Self::new(sequence, further).0 | EXTENDED | size << EXTENDED_SIZE_SHIFT)
    }

    /// The same, for one of several parts.
    #[inline(always)]
    pub fn striped(self) -> Self {
        Self(self.0 | STRIPED)
    }

    #[inline(always)]
    pub fn slot(self) -> usize {
        self.0 as usize % WINDOW
    }

    #[inline(always)]
    pub fn is_striped(self) -> bool {
        self.0 & STRIPED != 0
    }

    #[inline(always)]
    pub fn arrival(self) -> Arrival {
        if self.0 & EXTENDED == 0 {
            return Arrival::Part { size: self.0 >> SIZE_SHIFT };
        }
        match ((self.0 >> SIZE_SHIFT) as u8 % MAX_GROUP as u8, self.0 >> EXTENDED_SIZE_SHIFT) {
            (0, size) => Arrival::Prefix { size: size.saturating_mul(MIN_LONG) },
            (further, size) => Arrival::Run { count: further + 1, size },
        }
    }
}
