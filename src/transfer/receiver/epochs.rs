//! What the receiver carries from one epoch to the next: what has arrived, and which credits must go again.

use super::{Receiver, violation};
use crate::error::Result;
use crate::transfer::credit::Format;
use crate::transfer::{Delivered, MAX_GROUP, QpLayout, WINDOW, slot_of};

impl Receiver {
    pub fn delivered(&self) -> Delivered {
        let arrived = (self.oldest..self.admitted).filter(|&sequence| self.is_early(sequence));
        let also = arrived.map(|sequence| (sequence, self.window[slot_of(sequence)].size)).collect();
        Delivered { all_below: self.oldest, also }
    }

    /// Takes the sender's word for messages whose notice was lost in the fence. The wire must be fenced.
    pub fn settle(&mut self, theirs: &Delivered) -> Result<()> {
        for &(sequence, size) in &theirs.also {
            if sequence >= self.admitted {
                return Err(violation("word of a message that was never asked for"));
            }
            if sequence >= self.oldest && !self.is_early(sequence) {
                self.deliver(sequence, size.into())?;
            }
        }
        Ok(())
    }

    /// Starts an epoch whose lanes each hold `notices`. Parts of messages count for nothing: they come again.
    pub fn resume(&mut self, layout: QpLayout, notices: usize) {
        for (slot, expected) in self.window.iter_mut().enumerate() {
            if self.early & 1 << slot == 0 {
                (expected.parts, expected.size) = (0, 0);
            }
        }
        (self.advertised, self.staged) = (self.oldest, 0..0);
        self.window_len = notices.clamp(MAX_GROUP, WINDOW) as u64;
        (self.parts_per_stripe, self.format) = (layout.parts_per_stripe().into(), Format::of(&layout));
    }
}
