//! Writes that cannot be posted yet, queued by QP.

use std::collections::VecDeque;

use super::{SendQueues, Write};
use crate::transfer::WINDOW;

#[derive(Default)]
#[repr(C)]
pub struct Backlog {
    /// What is left of each part, which may be more than one write can carry.
    queues: Vec<VecDeque<Write>>,
    /// The indices of sends that wait for their credit to come again in this epoch, oldest first.
    replays: VecDeque<u8>,
    /// Parts and replays that are not wholly posted.
    len: usize,
}

impl Backlog {
    pub fn new(qps: usize, replays: Vec<u8>) -> Self {
        let queues = (0..qps).map(|_| VecDeque::with_capacity(WINDOW)).collect();
        Self { len: replays.len(), queues, replays: replays.into() }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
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

    /// Posts all that the QPs have room for, cut into writes of at most `max_write` bytes.
    #[inline(never)]
    pub fn post(&mut self, qps: &mut impl SendQueues, max_write: u32) {
        for (qp, queue) in self.queues.iter_mut().enumerate() {
            while let queued @ 1.. = queue.len()
                && let room @ 1.. = qps.room(qp)
            {
                qps.post(qp, std::iter::from_fn(|| next_write(queue, max_write)).take(room));
                self.len -= queued - queue.len();
            }
        }
    }
}

#[inline(always)]
fn next_write(queue: &mut VecDeque<Write>, max_write: u32) -> Option<Write> {
    let part = queue.front_mut()?;
    if part.extent.len <= max_write { queue.pop_front() } else { Some(part.split_off_front(max_write)) }
}
