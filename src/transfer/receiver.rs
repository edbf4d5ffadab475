//! The receiving end: advertises buffers as credits, and adds up what arrives in them.

mod epochs;

use std::collections::VecDeque;
use std::ops::Range;

use super::credit::{Credit, Format, Ring};
use super::imm_data::ImmData;
use super::memory::{Buffer, Keys, Regions};
use super::{MAX_GROUP, MAX_REQUESTS, QpLayout, SMALL, WINDOW, slot_of};
use crate::error::{Error, Result, error};
use crate::handle::slab::Slab;
use crate::handle::{Handle, Kind};

const NOT_STREAMING: u32 = u32::MAX;

pub trait RecvQueues {
    /// Where credits are laid out before they are sent.
    fn staging(&self) -> &Ring;
    fn has_room(&self) -> bool;
    /// Makes sure that every lane can take this many notices. A failure shows later, as a fault of the wire.
    fn expect_notices(&mut self, expected: usize);
    /// Expects notices, and writes these bytes of the staging ring to the same place in the sender's.
    fn send_credits(&mut self, bytes: Range<usize>, expected: usize);
}

#[derive(Clone, Copy, Default)]
pub struct Target {
    pub buffer: Buffer,
    pub tag: i32,
    /// What arrived, once it has.
    pub size: u32,
}

impl Target {
    #[inline(always)]
    fn credit(&self, keys: &Keys, group_len: u8) -> Credit {
        Credit {
            address: self.buffer.address,
            capacity: self.buffer.len,
            tag: self.tag,
            first_key: keys[0],
            group_len,
        }
    }
}

#[derive(Default)]
pub struct Receive {
    targets: [Target; MAX_GROUP],
    count: u8,
    /// A bit for each target whose message has not arrived.
    unfilled: u8,
    pub first_sequence: u64,
    /// The flush that must finish before this is reported done, if Keel started one.
    pub flush: Handle,
}

impl Receive {
    #[inline(always)]
    pub fn targets(&self) -> &[Target] {
        &self.targets[..usize::from(self.count).min(MAX_GROUP)]
    }

    #[inline(always)]
    pub fn is_delivered(&self) -> bool {
        self.unfilled == 0
    }

    #[inline(always)]
    fn open(&mut self, count: u8, first_sequence: u64) {
        (self.count, self.unfilled) = (count, ((1u32 << count) - 1) as u8);
        (self.first_sequence, self.flush) = (first_sequence, Handle::NULL);
    }
}

/// A message inside the window.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
struct Expected {
    receive: u8,
    position: u8,
    /// Of a striped message, so far.
    parts: u16,
    size: u32,
}

pub struct Receiver {
    receives: Slab<Receive>,
    /// Receives for which the window has no room yet.
    waiting: VecDeque<u8>,
    window: [Expected; WINDOW],
    /// A bit for each slot whose message has arrived ahead of an older one.
    early: u64,
    /// Sequence numbers: `oldest <= advertised <= admitted <= posted`. Everything before `oldest` has arrived.
    oldest: u64,
    advertised: u64,
    admitted: u64,
    posted: u64,
    /// Credits that were staged to wait for company.
    staged: Range<u64>,
    window_len: u64,
    parts_per_stripe: u16,
    format: Format,
    /// The size of the receive that was just reported, until the next is posted.
    just_reported: u32,
}

impl Receiver {
    pub fn new(slot: usize) -> Self {
        Self {
            receives: Slab::fixed(Handle::first(Kind::Receive, slot), MAX_REQUESTS),
            waiting: VecDeque::with_capacity(MAX_REQUESTS),
            window: [Expected::default(); WINDOW],
            early: 0,
            oldest: 0,
            advertised: 0,
            admitted: 0,
            posted: 0,
            staged: 0..0,
            window_len: WINDOW as u64,
            parts_per_stripe: 1,
            format: Format::of(&QpLayout::SINGLE_LANE),
            just_reported: NOT_STREAMING,
        }
    }

    /// Opens a receive of `count` buffers, 1 to [`MAX_GROUP`]. On an error it has no effect.
    pub fn receive(
        &mut self,
        count: usize,
        mut target: impl FnMut(usize) -> Result<Target>,
    ) -> Result<Handle> {
        let Some((handle, receive)) = self.receives.claim() else {
            return Err(error!(Internal, "more than {MAX_REQUESTS} receives are open on one connection"));
        };
        for position in 0..count.min(MAX_GROUP) {
            match target(position) {
                Ok(checked) => receive.targets[position] = checked,
                Err(refusal) => {
                    self.receives.release(handle);
                    return Err(refusal);
                }
            }
        }
        receive.open(count as u8, self.posted);
        let nothing_waits = self.admitted == self.posted;
        self.posted += count as u64;
        if !(nothing_waits && self.admit(handle.index() as u8, count as u8)) {
            self.waiting.push_back(handle.index() as u8);
        }
        Ok(handle)
    }

    /// The usual case: one buffer, on a wire of one lane with room for its credit. `None` has no effect, and leaves
    /// the receive to [`Self::receive`].
    ///
    /// In a running stream of small messages, the credit waits for company while the sender holds more than wait.
    /// The first receives of a comm, and any that does not follow a report, never wait. One that does is staged, so
    /// that the sender can fetch it if its poster goes quiet.
    #[inline(always)]
    pub fn receive_plain(
        &mut self,
        wire: &mut impl RecvQueues,
        regions: &Regions,
        keys: &Keys,
        target: Target,
    ) -> Option<Handle> {
        let sequence = self.posted;
        let expected = sequence + 1 - self.oldest;
        if self.admitted != sequence || expected > self.window_len || !wire.has_room() {
            return None;
        }
        let (handle, receive) = self.receives.reclaim()?;
        (receive.targets[0].buffer, receive.targets[0].tag) = (target.buffer, target.tag);
        receive.open(1, sequence);
        self.expect(sequence, handle.index() as u8, 0);
        (self.admitted, self.posted) = (sequence + 1, sequence + 1);

        let follows_small = std::mem::replace(&mut self.just_reported, NOT_STREAMING) <= SMALL;
        self.format.narrow().write(wire.staging(), sequence, &target.credit(keys, 1), keys);
        if expected > 2 && follows_small && sequence >= WINDOW as u64 && !self.are_credits_due() {
            wire.expect_notices(expected as usize);
            self.note_staged(sequence);
        } else if self.advertised == sequence {
            self.advertised += 1;
            wire.send_credits(self.format.narrow().bytes(sequence, 1), expected as usize);
        } else {
            // The sender can fetch it even if `advance` finds no room to send it.
            wire.expect_notices(expected as usize);
            self.note_staged(sequence);
            self.advance(wire, regions);
        }
        Some(handle)
    }

    #[inline(always)]
    fn note_staged(&mut self, sequence: u64) {
        self.staged = if self.staged.end == sequence { self.staged.start } else { sequence }..sequence + 1;
    }

    /// Whether as many credits wait as the sender holds, or more wait than would in a stream.
    #[inline(always)]
    fn are_credits_due(&self) -> bool {
        self.posted - self.advertised >= self.advertised - self.oldest || self.admitted != self.posted
    }

    /// A group enters the window whole, or the sender could wait for a tag that is not advertised.
    #[inline(always)]
    fn admit(&mut self, receive: u8, count: u8) -> bool {
        if self.admitted + u64::from(count) > self.oldest + self.window_len {
            return false;
        }
        for position in 0..count {
            self.expect(self.admitted, receive, position);
            self.admitted += 1;
        }
        true
    }

    #[inline(always)]
    fn expect(&mut self, sequence: u64, receive: u8, position: u8) {
        self.window[slot_of(sequence)] = Expected { receive, position, parts: 0, size: 0 };
    }

    /// [`Self::advance`], unless the credits that wait can go on waiting for company.
    #[inline(always)]
    pub fn advance_if_due(&mut self, wire: &mut impl RecvQueues, regions: &Regions) {
        if self.has_backlog() && (self.are_credits_due() || !self.can_all_be_fetched()) {
            self.advance(wire, regions);
        }
    }

    /// A credit that found no room on the wire was not staged.
    #[inline(always)]
    fn can_all_be_fetched(&self) -> bool {
        self.staged.start <= self.advertised && self.staged.end == self.posted
    }

    /// Sends the credits that the window and the wire have room for.
    #[inline(never)]
    pub fn advance(&mut self, wire: &mut impl RecvQueues, regions: &Regions) {
        if self.admitted != self.posted {
            self.admit_waiting();
        }
        // A new epoch may have a smaller window than what was admitted before it.
        let limit = self.admitted.min(self.oldest + self.window_len);
        while self.advertised < limit && wire.has_room() {
            let first = self.advertised;
            let count = ((limit - first) as usize).min(WINDOW - slot_of(first));
            let unstaged = if self.staged.contains(&first) { self.staged.end } else { first };
            for sequence in unstaged..first + count as u64 {
                self.stage(wire.staging(), regions, sequence);
            }
            self.advertised += count as u64;
            wire.send_credits(self.format.bytes(first, count), (self.advertised - self.oldest) as usize);
        }
    }

    #[inline(never)]
    fn admit_waiting(&mut self) {
        while let Some(&receive) = self.waiting.front() {
            if !self.admit(receive, self.receives[receive.into()].count) {
                break;
            }
            self.waiting.pop_front();
        }
    }

    #[inline(always)]
    fn stage(&self, ring: &Ring, regions: &Regions, sequence: u64) {
        // After a change of epoch, the window has gaps where messages had already arrived.
        if self.is_early(sequence) {
            return;
        }
        let expected = self.window[slot_of(sequence)];
        let receive = &self.receives[expected.receive.into()];
        let target = receive.targets[usize::from(expected.position) % MAX_GROUP];
        let keys = &regions.of(&target.buffer).keys;
        self.format.write(ring, sequence, &target.credit(keys, receive.count), keys);
    }

    /// An error means that the peer broke the protocol.
    #[inline(always)]
    pub fn on_notice(&mut self, notice: ImmData, last_write: u32) -> Result<()> {
        if notice != ImmData::new(self.oldest, false, 0) || self.oldest >= self.advertised || self.early != 0
        {
            return self.on_unusual_notice(notice, last_write);
        }
        self.fill(self.oldest, last_write.into())?;
        self.oldest += 1;
        Ok(())
    }

    #[inline(never)]
    fn on_unusual_notice(&mut self, notice: ImmData, last_write: u32) -> Result<()> {
        let sequence = self.oldest + slot_of((notice.slot() as u64).wrapping_sub(self.oldest)) as u64;
        if sequence >= self.admitted || self.is_early(sequence) {
            return Err(violation("a message for which no receive is open"));
        }
        let expected = &mut self.window[notice.slot()];
        let size = u64::from(expected.size) + notice.part_size(last_write);
        if notice.is_striped() && expected.parts + 1 < self.parts_per_stripe {
            (expected.parts, expected.size) = (expected.parts + 1, size.min(u32::MAX.into()) as u32);
            return Ok(());
        }
        self.deliver(sequence, size)
    }

    fn deliver(&mut self, sequence: u64, size: u64) -> Result<()> {
        self.fill(sequence, size)?;
        self.window[slot_of(sequence)].size = size as u32;
        self.early |= 1 << slot_of(sequence);
        while self.is_early(self.oldest) {
            self.early &= !(1 << slot_of(self.oldest));
            self.oldest += 1;
        }
        // A message may be settled before its credit has gone again.
        self.advertised = self.advertised.max(self.oldest);
        Ok(())
    }

    #[inline(always)]
    fn fill(&mut self, sequence: u64, size: u64) -> Result<()> {
        let expected = self.window[slot_of(sequence)];
        let receive = &mut self.receives[expected.receive.into()];
        let position = usize::from(expected.position) % MAX_GROUP;
        if size > receive.targets[position].buffer.len.into() {
            return Err(violation("a message longer than its receive"));
        }
        receive.targets[position].size = size as u32;
        receive.unfilled ^= 1 << position;
        Ok(())
    }

    #[inline(always)]
    fn is_early(&self, sequence: u64) -> bool {
        self.early & 1 << slot_of(sequence) != 0
    }

    /// Releases a receive of one buffer, and returns its size, if it is delivered or `poll` finds just the notice that
    /// delivers it. Any other notice is left to the caller. `None` is for a stale handle, or a group that is delivered.
    #[inline(always)]
    pub fn finish_plain(
        &mut self,
        handle: Handle,
        poll: impl FnOnce() -> Option<(ImmData, u32)>,
    ) -> Option<Option<u32>> {
        let mut is_delivered_group = false;
        let size = self.receives.release_if(handle, |receive| {
            if receive.is_delivered() {
                is_delivered_group = receive.count != 1;
                return (!is_delivered_group).then_some(receive.targets[0].size);
            }
            let ((notice, size), oldest) = (poll()?, self.oldest);
            let is_next = receive.first_sequence == oldest && oldest < self.advertised && self.early == 0;
            let fits = receive.count == 1 && size <= receive.targets[0].buffer.len;
            (is_next && fits && notice == ImmData::new(oldest, false, 0)).then(|| {
                self.oldest += 1;
                size
            })
        })?;
        if let Some(size) = size {
            self.just_reported = size;
        }
        (!is_delivered_group).then_some(size)
    }

    #[inline(always)]
    pub fn request(&mut self, handle: Handle) -> Option<&mut Receive> {
        self.receives.get_mut(handle)
    }

    #[inline(always)]
    pub fn release(&mut self, handle: Handle) {
        self.receives.release(handle);
    }

    pub fn open_requests(&self) -> usize {
        self.receives.in_use()
    }

    /// How many messages have been reported done.
    pub fn reported(&self) -> u64 {
        self.posted - self.receives.iter().map(|(_, receive)| u64::from(receive.count)).sum::<u64>()
    }

    pub fn arrived(&self) -> u64 {
        self.oldest + u64::from(self.early.count_ones())
    }

    pub fn is_waiting(&self) -> bool {
        self.oldest < self.posted
    }

    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        self.advertised < self.posted
    }

    pub fn may_be_written(&self, region: usize) -> bool {
        self.receives.iter().any(|(_, receive)| {
            let unfilled =
                receive.targets().iter().enumerate().filter(|(at, _)| receive.unfilled & 1 << at != 0);
            unfilled.into_iter().any(|(_, target)| target.buffer.region as usize == region)
        })
    }
}

#[cold]
fn violation(what: &str) -> Error {
    error!(
        ProtocolViolation,
        "the peer broke the protocol with {what}; check that both ends run the same release of Keel"
    )
}
