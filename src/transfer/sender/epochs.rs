//! What the sender carries from one epoch to the next: what was delivered, and what must go again.

use std::collections::VecDeque;

use super::{ChunkLimits, Group, Sender};
use crate::transfer::credit::Format;
use crate::transfer::stripes::Stripes;
use crate::transfer::{Delivered, QpLayout, WINDOW, slot_of};

impl Sender {
    pub fn delivered(&self) -> Delivered {
        let Group { first, len, matched } = self.group;
        let open: Vec<_> =
            self.journal().into_iter().map(|index| self.sends[index.into()].sequence).collect();
        // The receiver advertised this group, so it has seen all that is a window older.
        let end = first + u64::from(len);
        let sent = (end.saturating_sub(WINDOW as u64)..end)
            .filter(|&at| at < first || matched & 1 << (at - first) != 0);
        let also = sent.filter(|at| !open.contains(at)).map(|at| (at, self.sizes[slot_of(at)]));
        Delivered { all_below: 0, also: also.collect() }
    }

    /// Takes the receiver's word for sends whose acknowledgement was lost. The wire must be fenced.
    pub fn settle(&mut self, theirs: &Delivered) {
        for index in self.journal() {
            let send = &mut self.sends[index.into()];
            if theirs.contains(send.sequence) {
                send.parts_left = 0;
            }
        }
    }

    /// Starts an epoch. Every undelivered send goes again, whole, once its credit has.
    pub fn resume(&mut self, layout: QpLayout, cuts: ChunkLimits) {
        self.replays = self.journal().into();
        // The new lanes may be several, and then nothing may be fetched.
        (self.backlog, self.hunger) = (self.replays.len(), Default::default());
        self.lanes = (0..layout.qps()).map(|_| VecDeque::with_capacity(WINDOW)).collect();
        self.direct_below =
            if layout.qps() == 1 { cuts.longest_with_notice.min(cuts.longest_write) + 1 } else { 0 };
        (self.layout, self.format, self.cuts, self.stripes) =
            (layout, Format::of(&layout), cuts, Stripes::new(layout));
    }

    /// The undelivered sends, oldest first.
    fn journal(&self) -> Vec<u8> {
        let mut open: Vec<_> = self.sends.iter().filter(|(_, send)| !send.is_delivered()).collect();
        open.sort_by_key(|(_, send)| send.sequence);
        open.iter().map(|(handle, _)| handle.index() as u8).collect()
    }
}
