//! The immediate of a part's last write, which tells the receiver what has arrived.

use super::{LINE, WINDOW, slot_of};

const SLOT_BITS: u32 = WINDOW.ilog2();
const STRIPED: u32 = 1 << SLOT_BITS;
const LINES_SHIFT: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImmData(pub u32);

impl ImmData {
    /// `written_before`: the whole lines that plain writes carried ahead of this one, in bytes.
    #[inline(always)]
    pub fn new(sequence: u64, striped: bool, written_before: u32) -> Self {
        Self(
            slot_of(sequence) as u32
                | if striped { STRIPED } else { 0 }
                | (written_before / LINE) << LINES_SHIFT,
        )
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
    pub fn part_size(self, last_write: u32) -> u64 {
        u64::from(self.0 >> LINES_SHIFT) * u64::from(LINE) + u64::from(last_write)
    }
}
