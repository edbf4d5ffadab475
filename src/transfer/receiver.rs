//! The receiving end: advertises buffers as credits, and adds up what arrives in them.

use std::collections::VecDeque;
use std::ops::Range;

use super::credit::{Credit, Format, Ring};
use super::memory::{Buffer, Regions};
use super::notice::Notice;
use super::{Delivered, MAX_GROUP, MAX_REQUESTS, Shape, WINDOW, slot_of};
use crate::error::{Error, Result, error};
use crate::session::handle::{Handle, Kind};
use crate::session::slab::Slab;

pub trait ReceiveWire {
    /// Where credits are laid out before they are sent.
    fn staging(&self) -> &Ring;
    fn has_room(&self) -> bool;
    /// Writes these bytes of the staging ring to the same place in the sender's, having made sure that every
    /// lane can take `expected` notices. A failure shows later, as a fault of the wire.
    fn send_credits(&mut self, bytes: Range<usize>, expected: usize);
}

#[derive(Clone, Copy, Default)]
pub struct Target {
    pub buffer: Buffer,
    pub tag: i32,
    /// What arrived, once it has.
    pub size: u32,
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
}

/// A message inside the window.
#[derive(Clone, Copy, Default)]
struct Expected {
    receive: u8,
    position: u8,
    parts: u8,
    size: u32,
}

pub struct Receiver {
    receives: Slab<Receive>,
    /// Receives for which the window has no room yet.
    waiting: VecDeque<u8>,
    window: [Expected; WINDOW],
    /// A bit for each slot whose message has not arrived.
    awaited: u64,
    /// Sequence numbers: `oldest <= advertised <= admitted <= posted`. Everything before `oldest` has arrived.
    oldest: u64,
    advertised: u64,
    admitted: u64,
    posted: u64,
    window_len: u64,
    parts_per_stripe: u8,
    format: Format,
}

impl Receiver {
    pub fn new(slot: usize) -> Self {
        Self {
            receives: Slab::fixed(Handle::first(Kind::Receive, slot), MAX_REQUESTS),
            waiting: VecDeque::with_capacity(MAX_REQUESTS),
            window: [Expected::default(); WINDOW],
            awaited: 0,
            oldest: 0,
            advertised: 0,
            admitted: 0,
            posted: 0,
            window_len: WINDOW as u64,
            parts_per_stripe: 1,
            format: Format::of(&Shape::SINGLE_LANE),
        }
    }

    /// Opens a receive of `count` buffers, 1 to [`MAX_GROUP`]. On an error it has no effect.
    #[inline(always)]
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
        receive.count = count as u8;
        receive.unfilled = ((1u32 << count) - 1) as u8;
        receive.first_sequence = self.posted;
        receive.flush = Handle::NULL;
        let nothing_waits = self.admitted == self.posted;
        self.posted += count as u64;
        if !(nothing_waits && self.admit(handle.index() as u8, count as u8)) {
            self.waiting.push_back(handle.index() as u8);
        }
        Ok(handle)
    }

    /// A group enters the window whole, or the sender could wait for a tag that is not advertised.
    #[inline(always)]
    fn admit(&mut self, receive: u8, count: u8) -> bool {
        if self.admitted + u64::from(count) > self.oldest + self.window_len {
            return false;
        }
        for position in 0..count {
            let slot = slot_of(self.admitted);
            self.window[slot] = Expected { receive, position, parts: 0, size: 0 };
            self.awaited |= 1 << slot;
            self.admitted += 1;
        }
        true
    }

    /// Sends the credits that the window and the wire have room for.
    #[inline(always)]
    pub fn advance(&mut self, wire: &mut impl ReceiveWire, regions: &Regions) {
        if self.admitted != self.posted {
            self.admit_waiting();
        }
        while self.advertised < self.admitted && wire.has_room() {
            let first = self.advertised;
            let count = ((self.admitted - first) as usize).min(WINDOW - slot_of(first));
            for sequence in first..first + count as u64 {
                self.stage(wire.staging(), regions, sequence);
            }
            self.advertised += count as u64;
            wire.send_credits(self.format.bytes(first, count), (self.advertised - self.oldest) as usize);
        }
    }

    /// [`Self::advance`], for callers that seldom need it and should stay small.
    #[inline(never)]
    pub fn advance_apart(&mut self, wire: &mut impl ReceiveWire, regions: &Regions) {
        self.advance(wire, regions);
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
        if self.awaited & 1 << slot_of(sequence) == 0 {
            return;
        }
        let expected = self.window[slot_of(sequence)];
        let receive = &self.receives[expected.receive.into()];
        let Target { buffer, tag, .. } = receive.targets[usize::from(expected.position) % MAX_GROUP];
        let keys = &regions.of(&buffer).keys;
        let (address, capacity) = (buffer.address, buffer.len);
        let credit = Credit { address, capacity, tag, first_key: keys[0], group_len: receive.count };
        self.format.write(ring, sequence, &credit, keys);
    }

    /// An error means that the peer broke the protocol.
    #[inline(always)]
    pub fn on_notice(&mut self, notice: Notice, last_write: u32) -> Result<()> {
        let expected = &mut self.window[notice.slot()];
        let size = u64::from(expected.size) + notice.part_size(last_write);
        if notice.is_striped()
            && expected.parts + 1 < self.parts_per_stripe
            && self.awaited & 1 << notice.slot() != 0
        {
            expected.parts += 1;
            expected.size = size.min(u32::MAX.into()) as u32;
            return Ok(());
        }
        self.deliver(notice.slot(), size)
    }

    #[inline(always)]
    fn deliver(&mut self, slot: usize, size: u64) -> Result<()> {
        if self.awaited & 1 << slot == 0 {
            return Err(violation("a message for which no receive is open"));
        }
        let expected = &mut self.window[slot];
        let receive = &mut self.receives[expected.receive.into()];
        let position = usize::from(expected.position) % MAX_GROUP;
        if size > receive.targets[position].buffer.len.into() {
            return Err(violation("a message longer than its receive"));
        }
        expected.size = size as u32;
        receive.targets[position].size = size as u32;
        receive.unfilled &= !(1 << position);
        self.awaited &= !(1 << slot);
        let arrived_in_a_row = self.awaited.rotate_right(slot_of(self.oldest) as u32).trailing_zeros();
        self.oldest = self.admitted.min(self.oldest + u64::from(arrived_in_a_row));
        self.advertised = self.advertised.max(self.oldest);
        Ok(())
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

    pub fn arrived(&self) -> u64 {
        self.admitted - u64::from(self.awaited.count_ones())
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

    pub fn delivered(&self) -> Delivered {
        let arrived =
            (self.oldest..self.admitted).filter(|&sequence| self.awaited & 1 << slot_of(sequence) == 0);
        let also = arrived.map(|sequence| (sequence, self.window[slot_of(sequence)].size)).collect();
        Delivered { all_below: self.oldest, also }
    }

    /// Takes the sender's word for messages whose notice was lost in the fence. The wire must be fenced.
    pub fn settle(&mut self, theirs: &Delivered) -> Result<()> {
        for &(sequence, size) in &theirs.also {
            if sequence >= self.admitted {
                return Err(violation("word of a message that was never asked for"));
            }
            if sequence >= self.oldest && self.awaited & 1 << slot_of(sequence) != 0 {
                self.deliver(slot_of(sequence), size.into())?;
            }
        }
        Ok(())
    }

    /// Starts an epoch whose lanes each hold `notices`. Parts of messages count for nothing: they come again.
    pub fn resume(&mut self, shape: Shape, notices: usize) {
        for (slot, expected) in self.window.iter_mut().enumerate() {
            if self.awaited & 1 << slot != 0 {
                (expected.parts, expected.size) = (0, 0);
            }
        }
        self.advertised = self.oldest;
        self.window_len = notices.clamp(MAX_GROUP, WINDOW) as u64;
        (self.parts_per_stripe, self.format) = (shape.parts_per_stripe(), Format::of(&shape));
    }
}

#[cold]
fn violation(what: &str) -> Error {
    error!(
        Remote,
        "the peer broke the protocol with {what}; check that both ends run the same release of Keel"
    )
}
