//! The immediate data of a part's last write, which tells the receiver what has arrived.

use super::{LINE, WINDOW, slot_of};

const STRIPED: u32 = WINDOW as u32;
/// The size counts 128-byte lines, since its bytes would not fit.
const IN_LINES: u32 = STRIPED << 1;
const SIZE_SHIFT: u32 = 8;
/// Parts shorter than this are told to the byte.
pub const EXACT_BELOW: u32 = 1 << (u32::BITS - SIZE_SHIFT);

/// From the low end: the message's slot (6 bits), two flags, and the part's size (24 bits).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImmData(pub u32);

impl ImmData {
    #[inline(always)]
    pub fn new(sequence: u64, size: u32) -> Self {
        if size < EXACT_BELOW {
            Self::exact(sequence, size)
        } else {
            Self(Self::exact(sequence, size / LINE).0 | IN_LINES)
        }
    }

    /// [`Self::new`] for a size below [`EXACT_BELOW`].
    #[inline(always)]
    pub fn exact(sequence: u64, size: u32) -> Self {
        Self(slot_of(sequence) as u32 | size << SIZE_SHIFT)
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

    /// The message's size, if this tells all of it.
    #[inline(always)]
    pub fn message_size(self) -> Option<u32> {
        (self.0 & (STRIPED | IN_LINES) == 0).then_some(self.0 >> SIZE_SHIFT)
    }

    /// The part's size. The completion's `byte_len` only supplies what follows the last whole line of a very long one.
    #[inline(always)]
    pub fn part_size(self, byte_len: u32) -> u32 {
        let told = self.0 >> SIZE_SHIFT;
        if self.0 & IN_LINES == 0 { told } else { told * LINE + byte_len % LINE }
    }
}
