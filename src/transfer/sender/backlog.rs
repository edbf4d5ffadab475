//! Writes that cannot be posted yet, queued by QP.

use std::collections::VecDeque;

use super::{SendQueues, Write};
use crate::transfer::WINDOW;

/// The polls for which an unfinished group's writes are held. NCCL's own transport holds them until the group is
/// complete, but a caller may wait for one send before it makes the next.
const HOLD_POLLS: u8 = 64;

#[derive(Default)]
pub struct Backlog {
    /// Parts and replays that are not wholly posted.
    len: usize,
    /// Polls until what is queued is posted, although its group is unfinished.
    hold: u8,
    /// What is left of each part, which may be more than one write can carry.
    queues: Vec<VecDeque<Write>>,
    /// The indices of sends that wait for their credit to come again in this epoch, oldest first.
    replays: VecDeque<u8>,
}

impl Backlog {
    pub fn new(qps: usize, replays: Vec<u8>) -> Self {
        let queues = (0..qps).map(|_| VecDeque::with_capacity(WINDOW)).collect();
        Self { len: replays.len(), hold: 0, queues, replays: replays.into() }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn has_replays(&self) -> bool {
        !self.replays.is_empty()
    }

    pub fn next_replay(&self) -> Option<u8> {
        self.replays.front().copied()
    }

    pub fn pop_replay(&mut self) {
        self.len -= usize::from(self.replays.pop_front().is_some());
    }

    #[inline(always)]
    pub fn push(&mut self, qp: usize, part: Write) {
        self.queues[qp].push_back(part);
        self.len += 1;
    }

    /// Posts a part of one write if its QP has room.
    #[inline(never)]
    pub fn post_or_push(&mut self, qps: &mut impl SendQueues, qp: usize, part: &Write) {
        if qps.has_room(qp) { qps.post(qp, [*part]) } else { self.push_cold(qp, part) }
    }

    #[cold]
    #[inline(never)]
    fn push_cold(&mut self, qp: usize, part: &Write) {
        self.push(qp, *part);
    }

    /// Holds what is pushed next, so that a group shares one doorbell. Older work is never held back.
    #[inline(always)]
    pub fn hold_if_empty(&mut self) {
        if self.is_empty() {
            self.hold = HOLD_POLLS;
        }
    }

    pub fn end_hold(&mut self) {
        self.hold = 0;
    }

    /// Counts a poll against the hold, and returns whether it lasts.
    pub fn stays_held(&mut self) -> bool {
        self.hold = self.hold.saturating_sub(1);
        self.hold > 0
    }

    /// Posts all that the QPs have room for, cut into writes of at most `max_write` bytes.
    #[inline(never)]
    pub fn post(&mut self, qps: &mut impl SendQueues, max_write: u32) {
        self.hold = 0;
        for (qp, queue) in self.queues.iter_mut().enumerate() {
            while !queue.is_empty() && qps.has_room(qp) {
                let (queued, room) = (queue.len(), qps.room(qp));
                qps.post(qp, std::iter::from_fn(|| next_write(queue, max_write)).take(room));
                self.len -= queued - queue.len();
            }
        }
    }
}

#[inline(always)]
fn next_write(queue: &mut VecDeque<Write>, max_write: u32) -> Option<Write> {
    let part = queue.front_mut()?;
    if part.len <= max_write {
        return queue.pop_front();
    }
    let write = Write { len: max_write, imm: None, ..*part };
    part.skip(max_write);
    part.len -= max_write;
    Some(write)
}
