//! The receiving end: advertises buffers as credits, and adds up what arrives in them.

mod receive;
pub mod staging;
mod window;

use std::collections::VecDeque;
use std::ops::Range;

pub use self::receive::{Receive, Target};
use self::staging::{CopyQueues, Hint, Landing, Staging};
use self::window::Window;
use super::credit::{Format, Ring};
use super::imm_data::{Arrival, ImmData, MIN_LONG};
use super::memory::{Buffer, Region, Regions};
use super::{
    Delivered, MAX_COALESCING_SIZE, MAX_GROUP, MAX_MESSAGE, MAX_REQUESTS, QpLayout, WINDOW, slot_of,
};
use crate::error::{Error, Result, error};
use crate::handle::slab::Slab;
use crate::handle::{Handle, Kind};
use crate::sys::hint::unlikely;

const NOTHING_REPORTED: u32 = u32::MAX;

/// The QPs, as a receiver uses them. A refused post shows later, as a fault.
pub trait RecvQueues {
    /// Where credits are laid out before they are sent.
    fn own_ring(&self) -> &Ring;
    /// Writes these bytes of its own ring to the same place in the sender's. False if there is no room.
    fn try_send_credits(&mut self, bytes: Range<usize>) -> bool;
    /// Posts again the receive work requests that immediates have used up.
    fn replenish_recvs(&mut self);
}

/// A message is posted, enters the window, has its credit prepared, and has that advertised. Each step has a sequence
/// number below which it is done: `advertised <= prepared <= window.end() <= posted`.
#[repr(C)]
pub struct Receiver {
    receives: Slab<Receive, MAX_REQUESTS>,
    posted: u64,
    prepared: u64,
    advertised: u64,
    /// Every QP holds the receive work requests for each message below this, so their credits may be prepared.
    limit: u64,
    replenish_at: u64,
    /// The first message whose credit may be coalesced. None may on several QPs, as the sender could not fetch it.
    coalesce_from: u64,
    format: Format,
    /// The size of the receive that was just reported, until the next is posted.
    just_reported: u32,
    /// The credits that are not advertised were kept back on purpose.
    is_coalescing: bool,
    /// A buffer could take a part of [`MIN_LONG`] bytes, which uses two receive work requests.
    expects_long_parts: bool,
    parts_per_stripe: u32,
    /// The depth of each QP's receive queue.
    recv_depth: u8,
    /// How many messages full receive queues can take. With `staging` it is 0, and so `limit` turns every receive
    /// away from [`Self::try_receive`].
    max_awaited: u8,
    window: Window,
    /// The indices of the receives that have not entered the window.
    waiting: VecDeque<u8>,
    /// Only on a NIC that is far from the GPU, and until what came through it has been copied.
    staging: Option<Box<Staging>>,
}

impl Receiver {
    pub fn new(slot: usize) -> Self {
        Self {
            receives: Slab::fixed(Handle::first(Kind::Receive, slot)),
            posted: 0,
            prepared: 0,
            advertised: 0,
            limit: 0,
            replenish_at: 0,
            coalesce_from: u64::MAX,
            format: Format::of(&QpLayout::SINGLE_QP),
            just_reported: NOTHING_REPORTED,
            is_coalescing: false,
            expects_long_parts: false,
            parts_per_stripe: 1,
            recv_depth: WINDOW as u8,
            max_awaited: WINDOW as u8,
            window: Window::new(),
            waiting: VecDeque::with_capacity(MAX_REQUESTS),
            staging: None,
        }
    }

    /// Whether a credit has one key only.
    #[inline(always)]
    pub fn is_on_one_rail(&self) -> bool {
        self.format.is_narrow()
    }

    /// [`Self::receive`], if the credits can be prepared at once. `None` leaves the receive to that.
    ///
    /// `buffer` gives each position's buffer, which is shorter than [`MIN_LONG`], and tag.
    #[inline(always)]
    pub fn try_receive<'a, const ONE_RAIL: bool>(
        &mut self,
        qps: &mut impl RecvQueues,
        count: usize,
        buffer: impl Fn(usize) -> Option<((Buffer, &'a Region), i32)>,
    ) -> Option<Handle> {
        let (first, count) = (self.posted, count.min(MAX_GROUP));
        if self.prepared != first || first + count as u64 > self.limit {
            return None;
        }
        let mut vacant = self.receives.vacant()?;
        let (format, index) =
            (if ONE_RAIL { self.format.narrow() } else { self.format }, vacant.index() as u8);
        let (handle, end) = if count == 1 {
            let ((buffer, region), tag) = buffer(0)?;
            let (handle, receive) = vacant.claim();
            (receive.targets[0].buffer, receive.targets[0].tag) = (buffer, tag);
            receive.open(1, first);
            self.window.assign(first, index, 0);
            Target { buffer, tag, size: 0 }.prepare(format, qps.own_ring(), first, &region.keys, 1);
            (handle, first + 1)
        } else {
            let (ring, mut sequence) = (qps.own_ring(), first);
            for (position, target) in vacant.value().targets[..count].iter_mut().enumerate() {
                let ((buffer, region), tag) = buffer(position)?;
                (target.buffer, target.tag) = (buffer, tag);
                self.window.assign(sequence, index, position);
                // If a later buffer is refused, this credit is never sent, and it does not count if it is fetched.
                Target { buffer, tag, size: 0 }.prepare(format, ring, sequence, &region.keys, count as u8);
                sequence += 1;
            }
            vacant.value().open(count as u8, first);
            (vacant.claim().0, sequence)
        };
        self.window.admit(first, count);
        (self.posted, self.prepared) = (end, end);

        // In a running stream of small messages, a credit is kept back while the sender holds more than are kept.
        // It is not if others wait for room: they may be the rest of a group, without which the sender can use none.
        let follows_small =
            std::mem::replace(&mut self.just_reported, NOTHING_REPORTED) <= MAX_COALESCING_SIZE;
        if count == 1
            && follows_small
            && self.window.awaits_several()
            && first >= self.coalesce_from
            && (self.is_coalescing || self.advertised == first)
            && !self.are_credits_due()
        {
            self.is_coalescing = true;
        } else if self.advertised == first
            && slot_of(first) + count <= WINDOW
            && qps.try_send_credits(format.bytes(first, count))
        {
            self.advertised = self.prepared;
        } else {
            self.advertise(qps);
        }
        self.replenish_if_due(qps);
        Some(handle)
    }

    /// Posts receive work requests early, if that lets [`Self::try_receive`] take `count` buffers.
    #[inline(always)]
    pub fn make_room(&mut self, qps: &mut impl RecvQueues, count: usize) {
        let end = self.posted + count as u64;
        if end > self.limit && end <= self.window.oldest() + u64::from(self.max_awaited) {
            self.replenish(qps);
        }
    }

    /// Opens a receive of `count` buffers, 1 to [`MAX_GROUP`], and advertises it if it can. An error has no effect.
    ///
    /// `qps` is `None` between epochs.
    #[inline(always)]
    pub fn receive(
        &mut self,
        qps: Option<&mut impl RecvQueues>,
        regions: &Regions,
        (count, hint): (usize, Hint),
        mut buffer_and_tag: impl FnMut(usize) -> Result<(Buffer, i32)>,
    ) -> Result<Handle> {
        let (first, count) = (self.posted, count.min(MAX_GROUP));
        let Some((handle, receive)) = self.receives.claim() else { return Err(too_many_receives()) };
        for (position, target) in receive.targets[..count].iter_mut().enumerate() {
            match buffer_and_tag(position) {
                Ok(checked) => (target.buffer, target.tag) = checked,
                Err(refusal) => {
                    self.receives.release(handle);
                    return Err(refusal);
                }
            }
        }
        receive.open(count as u8, first);
        if let Some(staging) = &mut self.staging {
            staging.note_post(handle.index(), hint);
        }
        if receive.targets().iter().any(|target| target.buffer.len >= MIN_LONG) {
            self.expect_long_parts();
        }
        (self.posted, self.just_reported) = (first + count as u64, NOTHING_REPORTED);
        self.waiting.push_back(handle.index() as u8);
        if let Some(qps) = qps {
            self.advance(qps, regions);
            self.replenish_if_due(qps);
        }
        Ok(handle)
    }

    /// From now on, counts two receive work requests for each message.
    #[cold]
    fn expect_long_parts(&mut self) {
        let before = self.max_awaited;
        self.expects_long_parts = true;
        self.set_max_awaited();
        self.limit = self.limit.saturating_sub((before - self.max_awaited).into());
    }

    fn set_max_awaited(&mut self) {
        self.max_awaited = if self.staging.is_some() { 0 } else { self.queue_capacity() };
    }

    /// A group must fit. Where that overdraws a very shallow queue, the sender's NIC retries until this end polls.
    fn queue_capacity(&self) -> u8 {
        (self.recv_depth >> u8::from(self.expects_long_parts)).max(MAX_GROUP as u8)
    }

    /// Whether as many credits are kept back as the sender holds.
    #[inline(always)]
    fn are_credits_due(&self) -> bool {
        self.posted + self.window.oldest() >= 2 * self.advertised
    }

    /// [`Self::advance`], unless coalesced credits can go on waiting. It follows a poll that found anything.
    #[inline(always)]
    pub fn advance_if_due(&mut self, qps: &mut impl RecvQueues, regions: &Regions) {
        if self.has_backlog() && (!self.is_coalescing || self.are_credits_due()) {
            self.advance(qps, regions);
        }
    }

    /// Sends all the credits that the window and the QPs have room for.
    #[inline(never)]
    pub fn advance(&mut self, qps: &mut impl RecvQueues, regions: &Regions) {
        if self.prepared != self.posted {
            self.prepare_waiting(qps, regions);
        }
        self.advertise(qps);
    }

    #[inline(never)]
    fn prepare_waiting(&mut self, qps: &mut impl RecvQueues, regions: &Regions) {
        let full = self.window.oldest() + u64::from(self.queue_capacity());
        if self.posted > self.limit && self.limit < full {
            self.replenish(qps);
        }
        let limit = if self.staging.is_some() { full } else { self.limit };
        if self.prepared < self.window.end() {
            self.prepare_again(qps.own_ring(), regions, limit);
        }
        // A group enters the window whole, or the sender could wait for a tag that is not advertised.
        while let Some(&index) = self.waiting.front()
            && let count = self.receives[index.into()].targets().len()
            && self.prepared == self.window.end()
            && self.prepared + count as u64 <= limit
            && let Some(landing) = self.landing(index, regions)
        {
            for position in 0..count {
                self.receives[index.into()].prepare(position, &landing, self.format, qps.own_ring(), regions);
                self.window.assign(self.prepared + position as u64, index, position);
            }
            self.window.admit(self.prepared, count);
            self.prepared = self.window.end();
            self.waiting.pop_front();
        }
    }

    /// Prepares the credits of an earlier epoch. There are gaps where messages had arrived, and the new queues may be
    /// too shallow for all.
    #[cold]
    fn prepare_again(&mut self, ring: &Ring, regions: &Regions, limit: u64) {
        self.prepared = self.prepared.max(self.window.oldest());
        while self.prepared < self.window.end().min(limit) {
            if let Some(&mut slot) = self.window.awaited(slot_of(self.prepared)) {
                let Some(landing) = self.landing(slot.receive() as u8, regions) else { return };
                self.receives[slot.receive()].prepare(slot.position(), &landing, self.format, ring, regions);
            }
            self.prepared += 1;
        }
    }

    /// `None` if the receive must wait for staging memory.
    fn landing(&mut self, index: u8, regions: &Regions) -> Option<Landing> {
        let Some(staging) = &mut self.staging else { return Some(Landing::default()) };
        staging.landing(index, &self.receives[index.into()], &self.window, regions)
    }

    /// Sends the prepared credits, as far as there is room.
    #[inline(never)]
    fn advertise(&mut self, qps: &mut impl RecvQueues) {
        self.is_coalescing = false;
        // The sender may have fetched a credit and used it.
        self.advertised = self.advertised.max(self.window.oldest().min(self.prepared));
        while self.advertised < self.prepared {
            let first = self.advertised;
            let count = ((self.prepared - first) as usize).min(WINDOW - slot_of(first));
            if !qps.try_send_credits(self.format.bytes(first, count)) {
                break;
            }
            self.advertised += count as u64;
        }
    }

    /// It follows the credits, which the sender may be waiting for.
    #[inline(always)]
    fn replenish_if_due(&mut self, qps: &mut impl RecvQueues) {
        if self.prepared >= self.replenish_at {
            self.replenish(qps);
        }
    }

    #[cold]
    #[inline(never)]
    fn replenish(&mut self, qps: &mut impl RecvQueues) {
        qps.replenish_recvs();
        self.note_full_queues();
    }

    fn note_full_queues(&mut self) {
        self.limit = self.window.oldest() + u64::from(self.max_awaited);
        self.replenish_at = self.prepared + u64::from(self.max_awaited / 2);
    }

    /// Takes an immediate. An error means that the peer broke the protocol.
    #[inline(always)]
    pub fn on_imm(&mut self, imm: ImmData) -> Result<()> {
        match imm.arrival() {
            Arrival::Part { size } => self.on_part(imm.slot(), size, imm.is_striped()),
            Arrival::Run { count, size } => self.on_run(imm.slot(), count, size),
            Arrival::Prefix { size } => self.on_prefix(imm.slot(), size),
        }
    }

    /// Takes an [`Arrival::Part`].
    #[inline(always)]
    pub fn on_part(&mut self, index: usize, size: u32, is_striped: bool) -> Result<()> {
        let slot = self.window.awaited(index).ok_or_else(unawaited)?;
        // Prefixes add up to less than 2 GiB, and so do the parts.
        let size = slot.size + size;
        if is_striped && slot.count_part() < self.parts_per_stripe {
            slot.size = size;
            return Ok(());
        }
        self.deliver(index, size)
    }

    /// Takes an [`Arrival::Run`].
    #[inline(always)]
    pub fn on_run(&mut self, index: usize, count: u8, size: u32) -> Result<()> {
        let slot = *self.window.awaited(index).ok_or_else(unawaited)?;
        let receive = &mut self.receives[slot.receive()];
        if (slot.position(), receive.count, receive.unfilled) != (0, count, count) {
            return Err(unawaited());
        }
        for target in &mut receive.targets[..usize::from(count).min(MAX_GROUP)] {
            if size > target.buffer.len {
                return Err(too_long());
            }
            target.size = size;
        }
        self.window.mark_run_arrived(index, count.into(), size);
        receive.unfilled = 0;
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn on_prefix(&mut self, index: usize, size: u32) -> Result<()> {
        let slot = self.window.awaited(index).ok_or_else(unawaited)?;
        let sum = slot.size.checked_add(size).filter(|&sum| sum as usize <= MAX_MESSAGE);
        slot.size = sum.ok_or_else(too_long)?;
        Ok(())
    }

    /// Records that the message in this slot has arrived, unless it had before.
    #[inline(always)]
    fn deliver(&mut self, index: usize, size: u32) -> Result<()> {
        let Some(slot) = self.window.awaited(index) else { return Ok(()) };
        let (receive, position) = (&mut self.receives[slot.receive()], slot.position());
        if size > receive.targets[position].buffer.len {
            return Err(too_long());
        }
        (slot.size, receive.targets[position].size) = (size, size);
        receive.unfilled -= 1;
        self.window.mark_arrived(index);
        Ok(())
    }

    /// The receive with this handle, unless that is stale.
    #[inline(always)]
    pub fn request(&mut self, handle: Handle) -> Option<&mut Receive> {
        self.receives.get_mut(handle)
    }

    /// Releases an open receive if it is delivered, after giving `report` each buffer's position and size.
    #[inline(always)]
    pub fn finish(&mut self, open: Handle, mut report: impl FnMut(usize, u32)) -> bool {
        let just_reported = &mut self.just_reported;
        let finished = self.receives.release_open_if(
            open,
            #[inline(always)]
            |receive| {
                if [receive.count, receive.unfilled] == [1, 0] {
                    *just_reported = receive.targets[0].size;
                    report(0, receive.targets[0].size);
                    return Some(());
                }
                unlikely();
                if !receive.is_delivered() {
                    return None;
                }
                for (position, target) in receive.targets().iter().enumerate() {
                    report(position, target.size);
                }
                Some(())
            },
        );
        finished.is_some()
    }

    /// The receive that has just been released.
    #[inline(always)]
    pub fn finished(&self, handle: Handle) -> &Receive {
        &self.receives[handle.index()]
    }

    pub fn open_requests(&self) -> usize {
        self.receives.in_use()
    }

    /// How many messages have been reported done.
    pub fn reported(&self) -> u64 {
        self.posted - self.receives.iter().map(|(_, receive)| u64::from(receive.count)).sum::<u64>()
    }

    /// How many receives have been reported done since the last was posted.
    ///
    /// Nothing counts them. A post reuses the entry that was released last, which ends the run of released ones.
    pub fn reported_since_post(&self) -> usize {
        let ending_at = |&end: &u64| {
            let is_before = |it: &&Receive| it.count > 0 && it.first_sequence + u64::from(it.count) == end;
            self.receives.released().find(is_before).map(|receive| receive.first_sequence)
        };
        std::iter::successors(Some(self.reported()), ending_at).count() - 1
    }

    /// The tags of the open and the latest receives.
    pub fn tags(&self) -> impl Iterator<Item = i32> {
        let receives = self.receives.iter().map(|(_, receive)| receive).chain(self.receives.released());
        receives.flat_map(Receive::targets).map(|target| target.tag)
    }

    /// The tags of the buffers for which the oldest undelivered receive waits.
    pub fn awaited_tags(&self) -> impl Iterator<Item = i32> {
        let undelivered = self.receives.iter().map(|(_, receive)| receive).filter(|it| !it.is_delivered());
        let oldest = undelivered.min_by_key(|receive| receive.first_sequence);
        let targets =
            oldest.into_iter().flat_map(|receive| (receive.first_sequence..).zip(receive.targets()));
        targets.filter(|&(sequence, _)| !self.window.has_arrived(sequence)).map(|(_, target)| target.tag)
    }

    /// How many messages have arrived.
    pub fn arrived(&self) -> u64 {
        self.window.arrived()
    }

    /// Whether a posted buffer still waits for its message.
    pub fn is_waiting(&self) -> bool {
        self.arrived() < self.posted
    }

    /// Whether a posted buffer has not been advertised.
    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        self.advertised < self.posted
    }

    pub fn may_be_written(&self, region: usize) -> bool {
        self.receives.iter().any(|(_, receive)| {
            let mut targets = (receive.first_sequence..).zip(receive.targets());
            targets.any(|(sequence, target)| !self.window.has_arrived(sequence) && target.buffer.uses(region))
        })
    }

    /// This end's report after a fence.
    pub fn delivered(&self) -> Delivered {
        Delivered { all_below: self.window.oldest(), also: self.window.early().collect() }
    }

    /// Takes the sender's word for messages whose completion was lost in the fence. The QPs must be fenced.
    pub fn settle(&mut self, theirs: &Delivered) -> Result<()> {
        for &(sequence, size) in &theirs.also {
            if sequence >= self.window.end() {
                return Err(violation("word of a message that was never asked for"));
            }
            if sequence >= self.window.oldest() {
                self.deliver(slot_of(sequence), size)?;
            }
        }
        self.forget_awaited_staging();
        Ok(())
    }

    /// Starts an epoch whose QPs each hold `recv_depth` receive work requests. Parts that had come will come again.
    pub fn resume(&mut self, layout: QpLayout, recv_depth: usize) {
        self.window.forget_parts();
        (self.advertised, self.prepared, self.is_coalescing) =
            (self.window.oldest(), self.window.oldest(), false);
        // A comm's first messages are never coalesced: it may not be a stream at all.
        self.coalesce_from = if layout.qps() == 1 { WINDOW as u64 } else { u64::MAX };
        (self.parts_per_stripe, self.format) = (layout.parts_per_stripe().into(), Format::of(&layout));
        self.recv_depth = recv_depth.clamp(MAX_GROUP, WINDOW) as u8;
        self.set_max_awaited();
        self.note_full_queues();
    }
}

/// Staging.
impl Receiver {
    pub fn staging(&self) -> Option<&Staging> {
        self.staging.as_deref()
    }

    pub fn staging_mut(&mut self) -> Option<&mut Staging> {
        self.staging.as_deref_mut()
    }

    /// Has every receive go through [`Self::receive`] and staging. [`Self::resume`] must follow.
    pub fn begin_staging(&mut self) -> &mut Staging {
        self.staging.get_or_insert_with(|| Box::new(Staging::new()))
    }

    /// Prepares no more credits in this epoch.
    pub fn halt(&mut self) {
        self.begin_staging().halt();
        (self.max_awaited, self.limit) = (0, 0);
    }

    /// No receive may hold a slot.
    pub fn end_staging(&mut self) {
        self.staging = None;
        self.set_max_awaited();
    }

    pub fn copy_staged(&mut self, qps: &mut impl CopyQueues, regions: &Regions) {
        if let Some(staging) = &mut self.staging {
            staging.advance(&self.receives, &self.window, qps, regions);
        }
    }

    /// Frees the staging memory of messages that have not arrived, and now never will in this epoch.
    pub fn forget_awaited_staging(&mut self) {
        if let Some(staging) = &mut self.staging {
            staging.forget_awaited(&self.receives, &self.window);
        }
    }

    /// The receives that hold staging memory.
    pub fn staged(&self) -> impl Iterator<Item = &Receive> {
        self.staging.iter().flat_map(|staging| staging.held()).map(|index| &self.receives[index])
    }
}

#[cold]
fn too_many_receives() -> Error {
    error!(Internal, "more than {MAX_REQUESTS} receives are open on one connection")
}

#[cold]
fn unawaited() -> Error {
    violation("a message for which no receive is open")
}

#[cold]
fn too_long() -> Error {
    violation("a message longer than its receive")
}

#[cold]
fn violation(what: &str) -> Error {
    error!(
        ProtocolViolation,
        "the peer broke the protocol with {what}; check that both ends run the same release of Keel"
    )
}
