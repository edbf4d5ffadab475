//! An endless stream of grouped receives of mixed sizes, in which any wrong, late or stray byte shows.
//!
//! A sender overwrites each buffer as soon as its send is done, so a replay from it would be seen. A receiver
//! checks a buffer when it is done, wipes it, and checks much later that it is still wiped.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use keel_driver::abi::MAX_RECVS;
use keel_driver::{Comm, RecvComm, Request, SendComm};

use super::protocol::{Progress, Traffic};
use super::ring::Ring;
use crate::dice::Dice;

/// Groups in flight.
pub const DEPTH: u64 = 3;
/// Slots rest for as long as they work, so that a late write is not covered up.
const SLOTS: u64 = 2 * DEPTH;
const LONGEST: usize = 40_000;
/// Checked after each message's end.
const MARGIN: usize = 128;
const STRIDE: usize = LONGEST + MARGIN;
const WIPED: u64 = u64::MAX;

pub enum Direction {
    Send(SendComm),
    Receive(RecvComm),
}

struct Message {
    tag: i32,
    seed: u64,
    bytes: Range<usize>,
}

struct Group {
    messages: Vec<Message>,
    /// A receiver has one for the whole group, and then one for its flush. `None` once it is done.
    requests: Vec<Option<Request>>,
}

pub struct Stream {
    ring: Ring,
    direction: Direction,
    seed: u64,
    open: VecDeque<Group>,
    last_done: Option<Instant>,
    pub limit: u64,
    pub progress: Progress,
}

impl Direction {
    fn comm(&self) -> &Comm {
        match self {
            Self::Send(comm) => comm,
            Self::Receive(comm) => comm,
        }
    }
}

impl Stream {
    pub fn new(direction: Direction, Traffic { seed, memory }: Traffic) -> Result<Self> {
        let ring = Ring::new(direction.comm(), memory, SLOTS as usize * MAX_RECVS * STRIDE)?;
        let (open, progress) = (VecDeque::new(), Progress::default());
        Ok(Self { ring, direction, seed, open, last_done: None, limit: u64::MAX, progress })
    }

    pub fn comm(&self) -> &Comm {
        self.direction.comm()
    }

    pub fn poll(&mut self) -> Result<()> {
        self.finish_groups()?;
        while self.progress.posted < self.limit.min(self.progress.done + DEPTH) {
            self.begin_group()?;
        }
        self.send()
    }

    pub fn close(self) -> Result<()> {
        self.ring.registration.deregister()?;
        Ok(match self.direction {
            Direction::Send(comm) => comm.close(),
            Direction::Receive(comm) => comm.close(),
        }?)
    }

    fn messages(&self, group: u64) -> Vec<Message> {
        let mut dice = Dice::new(self.seed << 32 ^ group);
        let message = |position: usize, dice: &mut Dice| {
            let start = ((group % SLOTS) as usize * MAX_RECVS + position) * STRIDE;
            let longest = dice.pick(&[0, 64, 64, 1000, 5000, 5000, LONGEST]);
            Message { tag: position as i32, seed: dice.roll(), bytes: start..start + dice.below(longest + 1) }
        };
        (0..dice.pick(&[1, 1, 1, 2, 3, MAX_RECVS])).map(|position| message(position, &mut dice)).collect()
    }

    fn begin_group(&mut self) -> Result<()> {
        let index = self.progress.posted;
        let mut group = Group { messages: self.messages(index), requests: Vec::new() };
        let Ring { bytes, registration, .. } = &self.ring;
        match &self.direction {
            Direction::Send(_) => {
                group.messages.iter().for_each(|message| bytes.fill(message.bytes.clone(), message.seed));
                // Tags, not order, match a send to its place in the group.
                let turn = index as usize % group.messages.len();
                group.messages.rotate_left(turn);
            }
            Direction::Receive(comm) => {
                for old in index.checked_sub(SLOTS).into_iter().flat_map(|old| self.messages(old)) {
                    bytes
                        .verify(old.bytes, WIPED)
                        .context("a buffer was written after its receive was done")?;
                }
                group.messages.iter().for_each(|message| bytes.fill(message.margin(), WIPED));
                let room = |message: &Message| message.bytes.start..message.bytes.start + STRIDE;
                let slices: Vec<_> = group
                    .messages
                    .iter()
                    .map(|message| (registration.slice(room(message)), message.tag))
                    .collect();
                group.requests.push(Some(comm.recv_group(&slices)?));
            }
        }
        self.open.push_back(group);
        self.progress.posted += 1;
        Ok(())
    }

    fn send(&mut self) -> Result<()> {
        let Direction::Send(comm) = &self.direction else { return Ok(()) };
        for Group { messages, requests } in &mut self.open {
            for message in &messages[requests.len()..] {
                let slice = self.ring.registration.slice(message.bytes.clone());
                let Some(request) = comm.isend(slice, message.tag)? else { return Ok(()) };
                requests.push(Some(request));
            }
        }
        Ok(())
    }

    fn finish_groups(&mut self) -> Result<()> {
        while let Some(group) = self.open.front_mut() {
            let is_done = match &self.direction {
                Direction::Send(_) => group.test_sends(&self.ring)?,
                Direction::Receive(comm) => group.test_receive(comm, &self.ring)?,
            };
            if !is_done {
                break;
            }
            self.progress.bytes +=
                group.messages.iter().map(|message| message.bytes.len() as u64).sum::<u64>();
            self.progress.done += 1;
            self.open.pop_front();
            let pause = self.last_done.replace(Instant::now()).map_or(Duration::ZERO, |last| last.elapsed());
            self.progress.longest_pause = self.progress.longest_pause.max(Some((pause, SystemTime::now())));
        }
        Ok(())
    }
}

impl Group {
    fn test_sends(&mut self, ring: &Ring) -> Result<bool> {
        for (message, open) in self.messages.iter().zip(&mut self.requests) {
            let Some(sizes) = open.as_ref().map(Request::test).transpose()?.flatten() else { continue };
            message.expect_size(sizes[0])?;
            ring.bytes.fill(message.bytes.clone(), !message.seed);
            *open = None;
        }
        Ok(self.requests.len() == self.messages.len() && self.requests.iter().all(Option::is_none))
    }

    fn test_receive(&mut self, comm: &RecvComm, ring: &Ring) -> Result<bool> {
        if let Some(receive) = &self.requests[0] {
            let Some(sizes) = receive.test()? else { return Ok(false) };
            self.messages.iter().zip(&*sizes).try_for_each(|(message, &size)| message.expect_size(size))?;
            self.requests[0] = None;
            if ring.needs_flush() {
                let slices: Vec<_> = self
                    .messages
                    .iter()
                    .map(|message| ring.registration.slice(message.bytes.clone()))
                    .collect();
                self.requests.push(comm.iflush(&slices)?);
            }
        }
        if let Some(Some(flush)) = self.requests.get(1)
            && flush.test()?.is_none()
        {
            return Ok(false);
        }
        for message in &self.messages {
            ring.bytes.verify(message.bytes.clone(), message.seed)?;
            ring.bytes.verify(message.margin(), WIPED).context("bytes were written past a message's end")?;
            ring.bytes.fill(message.bytes.clone(), WIPED);
        }
        Ok(true)
    }
}

impl Message {
    fn margin(&self) -> Range<usize> {
        self.bytes.end..self.bytes.end + MARGIN
    }

    fn expect_size(&self, size: usize) -> Result<()> {
        ensure!(size == self.bytes.len(), "a message of {} bytes was reported as {size}", self.bytes.len());
        Ok(())
    }
}
