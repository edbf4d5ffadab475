//! A pipelined stream whose receiver checks the order, size and bytes of every message.
//!
//! Both ends derive each message from the same [`Plan`], so they may be in different processes. As in NCCL's
//! proxy, a few steps are in flight in a ring of slots, and only the oldest is tested.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::{Error, RecvComm, Registration, Request, Result, SendComm, pattern, poll_until};

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub messages: u64,
    /// The size of each slot and each posted receive.
    pub max_size: usize,
    /// Sizes are drawn evenly from `min_size..=max_size`.
    pub min_size: usize,
    /// Messages in flight.
    pub depth: usize,
    pub seed: u64,
    pub tag: c_int,
}

impl Plan {
    pub fn fixed(messages: u64, size: usize) -> Self {
        Self { messages, max_size: size, min_size: size, depth: 8, seed: 0, tag: 0 }
    }

    /// Sizes from 0 to `max_size`.
    pub fn mixed(messages: u64, max_size: usize) -> Self {
        Self { min_size: 0, ..Self::fixed(messages, max_size) }
    }

    /// The seed of a message's pattern, and where it lies in the ring.
    fn message(&self, index: u64) -> (u64, Range<usize>) {
        let seed = (self.seed << 32).wrapping_add(index);
        let start = (index % self.depth as u64) as usize * self.max_size;
        let size = self.min_size + pattern::scramble(!seed) as usize % (self.max_size - self.min_size + 1);
        (seed, start..start + size)
    }
}

/// What one end has finished so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    pub messages: u64,
    pub bytes: u64,
    /// From the first poll to the latest finished message.
    pub elapsed: Duration,
    /// The longest time in which no message finished.
    pub longest_pause: Duration,
}

enum End {
    Sender(SendComm),
    Receiver(RecvComm),
}

/// One end of a stream.
pub struct Stream {
    end: End,
    plan: Plan,
    ring: Registration,
    open: VecDeque<Request>,
    /// How many messages are in their slots, so that a declined send is not written again.
    filled: u64,
    started: Option<Instant>,
    report: Report,
}

impl Stream {
    pub fn sender(comm: &SendComm, plan: Plan) -> Result<Self> {
        Ok(Self::new(End::Sender(comm.clone()), plan, comm.allocate(plan.depth * plan.max_size)?))
    }

    pub fn receiver(comm: &RecvComm, plan: Plan) -> Result<Self> {
        Ok(Self::new(End::Receiver(comm.clone()), plan, comm.allocate(plan.depth * plan.max_size)?))
    }

    fn new(end: End, plan: Plan, ring: Registration) -> Self {
        let open = VecDeque::with_capacity(plan.depth);
        Self { end, plan, ring, open, filled: 0, started: None, report: Report::default() }
    }

    pub fn report(&self) -> Report {
        self.report
    }

    /// How many messages this end has posted, finished ones included.
    pub fn posted(&self) -> u64 {
        self.report.messages + self.open.len() as u64
    }

    /// Moves the stream's end. Give both ends the same count, and no less than either has posted.
    pub fn end_at(&mut self, messages: u64) {
        assert!(messages >= self.posted(), "more than {messages} messages are already posted");
        self.plan.messages = messages;
    }

    pub fn is_finished(&self) -> bool {
        self.report.messages == self.plan.messages
    }

    /// Posts and finishes what it can without waiting, and tells whether any message finished.
    pub fn poll(&mut self) -> Result<bool> {
        let started = *self.started.get_or_insert_with(Instant::now);
        while self.open.len() < self.plan.depth && self.posted() < self.plan.messages {
            let Some(request) = self.post(self.posted())? else { break };
            self.open.push_back(request);
        }
        let before = self.report.messages;
        while let Some(oldest) = self.open.front() {
            let Some(sizes) = oldest.test()? else { break };
            self.open.pop_front();
            self.finish(sizes[0])?;
        }
        if self.report.messages == before {
            return Ok(false);
        }
        let elapsed = started.elapsed();
        self.report.longest_pause = self.report.longest_pause.max(elapsed - self.report.elapsed);
        self.report.elapsed = elapsed;
        Ok(true)
    }

    /// Polls this end to its finish. `limit` bounds each pause, not the whole.
    pub fn run(&mut self, limit: Duration) -> Result<Report> {
        run(&mut [self], limit).map(|()| self.report)
    }

    fn post(&mut self, index: u64) -> Result<Option<Request>> {
        let (seed, range) = self.plan.message(index);
        match &self.end {
            End::Sender(comm) => {
                if self.filled == index {
                    self.ring.fill(range.clone(), seed);
                    self.filled += 1;
                }
                comm.isend(self.ring.slice(range), self.plan.tag)
            }
            End::Receiver(comm) => {
                let slot = range.start..range.start + self.plan.max_size;
                comm.recv(self.ring.slice(slot), self.plan.tag).map(Some)
            }
        }
    }

    fn finish(&mut self, size: usize) -> Result<()> {
        let (seed, range) = self.plan.message(self.report.messages);
        if size != range.len() {
            return Err(Error::WrongSize { seed, found: size, expected: range.len() });
        }
        if matches!(self.end, End::Receiver(_)) {
            self.ring.verify(range, seed)?;
        }
        self.report.messages += 1;
        self.report.bytes += size as u64;
        Ok(())
    }
}

/// Polls several ends in turn until all are finished. It fails if none finishes a message for `limit`.
pub fn run(streams: &mut [&mut Stream], limit: Duration) -> Result<()> {
    while !streams.iter().all(|stream| stream.is_finished()) {
        poll_until("the next message of a stream", limit, || {
            let moved = streams.iter_mut().try_fold(false, |moved, stream| Ok(stream.poll()? | moved))?;
            Ok(moved.then_some(()))
        })?;
    }
    Ok(())
}
