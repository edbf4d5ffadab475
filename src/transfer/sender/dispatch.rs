//! Turns a send that has its credit into writes: cuts it into parts, and posts or queues each.

use super::backlog::Backlog;
use super::write::{Extent, SendQueues, Write};
use crate::transfer::imm_data::{ImmData, MIN_LONG};
use crate::transfer::memory::Keys;
use crate::transfer::stripes::{Part, Stripes, Turn};
use crate::transfer::{MAX_RAILS, MAX_WRITE, QpLayout, credit};

/// A send that has its credit.
#[derive(Clone, Copy)]
pub struct Matched {
    pub extent: Extent,
    pub sequence: u64,
    pub index: u8,
}

/// What every message touches comes last, next to the sender's.
#[repr(C)]
pub struct Dispatcher {
    pub stripes: Stripes,
    pub backlog: Backlog,
    max_write: u32,
    /// On the only rail, a message shorter than this is one write. It is 0 on several.
    single_write_below: u32,
    /// The same on the only QP.
    single_qp_below: u32,
}

impl Dispatcher {
    /// Writes carry at most `max_write` bytes, a multiple of [`crate::transfer::LINE`].
    pub fn new(layout: QpLayout, max_write: u32, backlog: Backlog) -> Self {
        let (stripes, max_write) = (Stripes::new(layout), max_write.min(MAX_WRITE));
        let single_write_below = if layout.rails == 1 { stripes.min_striped().min(max_write + 1) } else { 0 };
        let single_qp_below = if layout.qps() == 1 { single_write_below } else { 0 };
        Self { stripes, backlog, max_write, single_write_below, single_qp_below }
    }

    /// Whether a message of this size is one write on the only QP.
    #[inline(always)]
    pub fn fits_single_qp(&self, len: usize) -> bool {
        len < self.single_qp_below as usize
    }

    /// [`Self::dispatch`] of such a message, with no backlog. What finds no room waits for the next poll.
    #[inline(always)]
    pub fn dispatch_on_single_qp(&mut self, qps: &mut impl SendQueues, send: Matched) {
        let imm = ImmData::new(send.sequence, 0);
        if !qps.try_post_on_single_qp(send.extent, imm, send.index) {
            queue(&mut self.backlog, 0, &mut { send.extent }, send.extent.len, imm, send.index);
        }
    }

    /// Posts the gathered writes of a whole group, if each is one write on the only rail and all have room.
    #[inline(always)]
    pub fn try_post_run(
        &mut self,
        qps: &mut impl SendQueues,
        first: u64,
        count: u8,
        len: u32,
        send: u8,
    ) -> bool {
        self.stripes.choose_qps(|qp| qps.outstanding(qp));
        let is_posted = (1..self.single_write_below).contains(&len)
            && self.backlog.is_empty()
            && qps.try_post_gathered(self.stripes.next_qp(0), count, ImmData::run(first, count, len), send);
        if is_posted {
            self.stripes.pass_turn(0);
        }
        is_posted
    }

    /// Posts each part of a send, or queues it if it is long or has no room, or if it `must_queue` behind or beside
    /// others. [`Self::post_backlog`] must follow.
    #[inline(always)]
    pub fn dispatch(
        &mut self,
        qps: &mut impl SendQueues,
        send: Matched,
        lkeys: &Keys,
        turn: Turn,
        must_queue: bool,
    ) {
        let Self { backlog, stripes, max_write, .. } = self;
        let Matched { extent: mut rest, sequence, index } = send;
        let imm = ImmData::new(sequence, 0);
        stripes.choose_qps(|qp| qps.outstanding(qp));
        stripes.share(
            rest.len,
            turn,
            #[inline(always)]
            |Part { qp, rail, len, is_stripe }| {
                let imm = if is_stripe { imm.striped() } else { imm };
                if rail > 0 {
                    rest.lkey = lkeys[rail % MAX_RAILS];
                    rest.rkey = credit::key_on(qps.ring(), sequence, rail);
                }
                if must_queue || len > *max_write || !qps.try_post(qp, &mut rest, len, imm, index) {
                    queue(backlog, qp, &mut rest, len, imm, index);
                }
            },
        );
    }

    #[inline(always)]
    pub fn post_backlog(&mut self, qps: &mut impl SendQueues) {
        if !self.backlog.is_empty() {
            self.backlog.post(qps, self.max_write);
        }
    }
}

/// Takes a part off the front of `rest`, and queues it. A long one has a second immediate, for the rest of its size.
#[cold]
#[inline(never)]
fn queue(backlog: &mut Backlog, qp: usize, rest: &mut Extent, len: u32, imm: ImmData, send: u8) {
    let mut part = Write::ending_part(rest.split_off_front(len), imm.with_size(len), send);
    if len >= MIN_LONG {
        backlog.push(qp, Write { imm: Some(imm.prefix(len)), ..part.split_off_front(MAX_WRITE) });
    }
    backlog.push(qp, part);
}
