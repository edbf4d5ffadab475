//! A pipelined stream whose receiver checks the order, size and bytes of every message.
//!
//! Both ends derive each message from the same [`Plan`], so they may be in different processes. As in NCCL's
//! proxy, a few steps are in flight in a ring of slots, and only the oldest is tested. Polling allocates nothing.

use std::array;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use crate::abi::{MAX_RECVS, PTR_HOST};
use crate::comm::{End, RecvComm, Registration, Request, SendComm};
use crate::pattern::scramble;
use crate::{Error, Result, poll_until};

/// The bytes after a message's end that a guarded stream checks.
const MARGIN: usize = 128;
/// The seed of the pattern in memory that nothing may write to.
const WIPED: u64 = u64::MAX;

/// What a stream sends. Wherever messages are counted, a group is one.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub messages: u64,
    pub max_size: usize,
    /// Sizes are drawn evenly from `min_size..=max_size`.
    pub min_size: usize,
    /// Messages in flight.
    pub depth: usize,
    pub seed: u64,
    /// The tag of a group's first message. The others count up from it.
    pub tag: c_int,
    /// Each receive takes a group of 1 to 8 messages, most of them small, which are sent in another order.
    pub is_grouped: bool,
    /// Late and stray accesses show too, for twice the memory. The sender overwrites a buffer once its send is done.
    /// The receiver checks a margin after each message, wipes the buffer, and checks much later that it is still wiped.
    pub is_guarded: bool,
}

struct Message {
    seed: u64,
    tag: c_int,
    /// Where it lies in the ring.
    bytes: Range<usize>,
}

impl Plan {
    pub fn fixed(messages: u64, size: usize) -> Self {
        Self { min_size: size, ..Self::mixed(messages, size) }
    }

    /// Sizes from 0 to `max_size`.
    pub fn mixed(messages: u64, max_size: usize) -> Self {
        Self {
            messages,
            max_size,
            min_size: 0,
            depth: 8,
            seed: 0,
            tag: 0,
            is_grouped: false,
            is_guarded: false,
        }
    }

    /// The bytes of registered memory that each end needs.
    pub fn ring_size(&self) -> usize {
        self.slots() as usize * self.max_group() * self.recv_size()
    }

    /// A guarded slot rests for as long as it works, so that the next message does not cover a late write up.
    fn slots(&self) -> u64 {
        self.depth as u64 * if self.is_guarded { 2 } else { 1 }
    }

    fn max_group(&self) -> usize {
        if self.is_grouped { MAX_RECVS } else { 1 }
    }

    fn recv_size(&self) -> usize {
        self.max_size + if self.is_guarded { MARGIN } else { 0 }
    }

    fn group_size(&self, index: u64) -> usize {
        pick([1, 1, 1, 2, 3, MAX_RECVS], self.seed << 32 ^ index).min(self.max_group())
    }

    fn group(self, index: u64) -> impl Iterator<Item = Message> {
        (0..self.group_size(index)).map(move |position| self.message(index, position))
    }

    fn message(&self, index: u64, position: usize) -> Message {
        let seed = (self.seed << 32).wrapping_add(index) ^ (position as u64) << 60;
        let draw = scramble(!seed);
        let bound =
            if self.is_grouped { pick([0, 64, 64, 1000, 5000, 5000, usize::MAX], draw) } else { usize::MAX };
        let size = self.min_size + draw as usize % (bound.min(self.max_size - self.min_size) + 1);
        let start = ((index % self.slots()) as usize * self.max_group() + position) * self.recv_size();
        Message { seed, tag: self.tag + position as c_int, bytes: start..start + size }
    }
}

fn pick<const N: usize>(choices: [usize; N], seed: u64) -> usize {
    choices[scramble(seed) as usize % N]
}

impl Message {
    fn margin(&self) -> Range<usize> {
        self.bytes.end..self.bytes.end + MARGIN
    }

    fn check_size(&self, found: usize) -> Result<()> {
        let (seed, expected) = (self.seed, self.bytes.len());
        if found == expected { Ok(()) } else { Err(Error::WrongSize { seed, found, expected }) }
    }
}

/// What one end has finished so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    pub messages: u64,
    pub bytes: u64,
    /// The longest time in which no message finished, and when it ended.
    pub longest_pause: Option<(Duration, SystemTime)>,
}

/// The open requests of a group: a sender's by position, or a receiver's receive and then its flush.
type Requests = [Option<Request>; MAX_RECVS];

/// One end of a stream.
pub struct Stream {
    end: End,
    plan: Plan,
    ring: Registration,
    open: VecDeque<Requests>,
    /// How many groups are in their slots, so that a declined send is not written again.
    filled: u64,
    /// How many sends of the newest group have been accepted, or 0 once all have.
    partly_sent: usize,
    /// When a message last finished, or else the first poll.
    last_progress: Option<Instant>,
    report: Report,
}

impl Stream {
    /// A stream in new host memory.
    pub fn new(end: End, plan: Plan) -> Result<Self> {
        let ring = end.allocate(plan.ring_size())?;
        Ok(Self::in_memory(end, plan, ring))
    }

    /// A stream in [`Plan::ring_size`] bytes that are registered on this end. A receiver flushes GPU memory.
    pub fn in_memory(end: End, plan: Plan, ring: Registration) -> Self {
        let (open, report) = (VecDeque::with_capacity(plan.depth), Report::default());
        Self { end, plan, ring, open, filled: 0, partly_sent: 0, last_progress: None, report }
    }

    pub fn end(&self) -> &End {
        &self.end
    }

    pub fn report(&self) -> Report {
        self.report
    }

    pub fn reset_longest_pause(&mut self) {
        self.report.longest_pause = None;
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
        let (before, since) = (self.report.messages, *self.last_progress.get_or_insert_with(Instant::now));
        self.post()?;
        while !self.open.is_empty() && self.test_oldest()? {
            self.open.pop_front();
            let sizes = self.plan.group(self.report.messages).map(|message| message.bytes.len() as u64);
            self.report.bytes += sizes.sum::<u64>();
            self.report.messages += 1;
        }
        if self.report.messages == before {
            return Ok(false);
        }
        let pause = *self.last_progress.insert(Instant::now()) - since;
        self.report.longest_pause = self.report.longest_pause.max(Some((pause, SystemTime::now())));
        // So that work is in flight until the next poll, for a fault to meet.
        self.post().map(|()| true)
    }

    /// Polls this end to its finish. `limit` bounds each pause, not the whole.
    pub fn run(&mut self, limit: Duration) -> Result<Report> {
        run(&mut [self], limit).map(|()| self.report)
    }

    /// Deregisters the ring and closes the comm.
    pub fn close(self) -> Result<()> {
        self.ring.deregister().and(self.end.close())
    }

    fn post(&mut self) -> Result<()> {
        while self.partly_sent > 0 || self.open.len() < self.plan.depth && self.posted() < self.plan.messages
        {
            match self.end.clone() {
                End::Recv(comm) => self.post_receive(&comm)?,
                End::Send(comm) if self.post_send(&comm)? => {}
                End::Send(_) => break,
            }
        }
        Ok(())
    }

    /// False if `isend` declined.
    fn post_send(&mut self, comm: &SendComm) -> Result<bool> {
        let index = self.posted() - u64::from(self.partly_sent > 0);
        if self.filled == index {
            self.plan.group(index).for_each(|message| self.ring.fill(message.bytes, message.seed));
            self.filled += 1;
        }
        // Tags, not order, match a send to its place in the group.
        let count = self.plan.group_size(index);
        let position = (index as usize + self.partly_sent) % count;
        let message = self.plan.message(index, position);
        let Some(request) = comm.isend(self.ring.slice(message.bytes), message.tag)? else {
            return Ok(false);
        };
        if self.partly_sent == 0 {
            self.open.push_back(Requests::default());
        }
        self.open[(index - self.report.messages) as usize][position] = Some(request);
        self.partly_sent = (self.partly_sent + 1) % count;
        Ok(true)
    }

    fn post_receive(&mut self, comm: &RecvComm) -> Result<()> {
        let (plan, ring, index) = (self.plan, &self.ring, self.posted());
        if plan.is_guarded {
            for old in index.checked_sub(plan.slots()).into_iter().flat_map(|old| plan.group(old)) {
                let late_write = Error::Contract("a buffer was written after its receive was done");
                ring.verify(old.bytes, WIPED).or(Err(late_write))?;
            }
            plan.group(index).for_each(|message| ring.fill(message.margin(), WIPED));
        }
        let count = plan.group_size(index);
        let buffers: [_; MAX_RECVS] = array::from_fn(|position| {
            let Message { bytes, tag, .. } = plan.message(index, position % count);
            (ring.slice(bytes.start..bytes.start + plan.recv_size()), tag)
        });
        let mut requests = Requests::default();
        requests[0] = Some(comm.recv_group(&buffers[..count])?);
        self.open.push_back(requests);
        Ok(())
    }

    /// Whether the oldest group is done and has passed its checks.
    fn test_oldest(&mut self) -> Result<bool> {
        let (plan, ring, index) = (self.plan, &self.ring, self.report.messages);
        let is_all_posted = self.partly_sent == 0 || self.open.len() > 1;
        let requests = &mut self.open[0];
        let End::Recv(comm) = &self.end else {
            return Ok(test_sends(plan, index, ring, requests)? && is_all_posted);
        };
        let [receive, flush, ..] = requests;
        if let Some(request) = receive {
            let Some(sizes) = request.test()? else { return Ok(false) };
            *receive = None;
            plan.group(index).zip(&*sizes).try_for_each(|(message, &size)| message.check_size(size))?;
            if ring.kind() != PTR_HOST {
                let buffers: [_; MAX_RECVS] =
                    array::from_fn(|position| ring.slice(plan.message(index, position % sizes.len()).bytes));
                *flush = comm.iflush(&buffers[..sizes.len()])?;
            }
        }
        if let Some(flush) = flush
            && flush.test()?.is_none()
        {
            return Ok(false);
        }
        for message in plan.group(index) {
            ring.verify(message.bytes.clone(), message.seed)?;
            if plan.is_guarded {
                let overrun = Error::Contract("bytes were written past a message's end");
                ring.verify(message.margin(), WIPED).or(Err(overrun))?;
                ring.fill(message.bytes, WIPED);
            }
        }
        Ok(true)
    }
}

/// Whether all the sends of a group that are posted are done.
fn test_sends(plan: Plan, index: u64, ring: &Registration, requests: &mut Requests) -> Result<bool> {
    for (message, open) in plan.group(index).zip(requests.iter_mut()) {
        let Some(sizes) = open.as_ref().map(Request::test).transpose()?.flatten() else { continue };
        *open = None;
        message.check_size(sizes[0])?;
        if plan.is_guarded {
            ring.fill(message.bytes, !message.seed);
        }
    }
    Ok(requests.iter().all(Option::is_none))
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
