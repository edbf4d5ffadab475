//! The sending end: matches sends to credits, cuts them into writes, and keeps each until it is delivered.

mod backlog;
mod epochs;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use self::backlog::Part;
use super::credit::{Credit, Format, Ring};
use super::credit_fetch::CreditFetchTimer;
use super::imm_data::ImmData;
use super::memory::{Buffer, Region, Regions};
use super::stripes::Stripes;
use super::{LINE, MAX_REQUESTS, QpLayout, SMALL, WINDOW, slot_of};
use crate::handle::slab::Slab;
use crate::handle::{Handle, Kind};

/// As many as NCCL has steps in flight.
const MOST_FETCHED: usize = 8;

pub trait SendQueues {
    fn ring(&self) -> &Ring;
    fn has_room(&self, lane: usize) -> bool;
    /// A failure shows later, as a fault of the wire.
    fn write(&mut self, lane: usize, write: &Write);
    /// Reads these bytes of the receiver's ring, on lane 0, to [`super::credit::FETCHED_AT`] further on in this one.
    fn fetch_credits(&mut self, bytes: Range<usize>);
}

#[derive(Clone, Copy)]
pub struct Write {
    pub source: u64,
    pub source_key: u32,
    /// The CPU must not read it, so it cannot go inline.
    pub on_gpu: bool,
    pub target: u64,
    pub target_key: u32,
    pub len: u32,
    pub notice: Option<ImmData>,
    /// Comes back through [`Sender::on_acknowledged`].
    pub receipt: Option<SendCookie>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendCookie {
    pub send: u8,
    /// What to take off the rail's backlog. A wire of one lane keeps none.
    pub bytes: u32,
    pub ends_part: bool,
}

/// How a part is cut into writes.
#[derive(Clone, Copy)]
pub struct ChunkLimits {
    /// A multiple of [`LINE`].
    pub longest_write: u32,
    /// The most that may travel with the notice. Adaptive routing spreads only plain writes.
    pub longest_with_notice: u32,
}

impl ChunkLimits {
    pub const NARROWEST: Self = Self { longest_write: LINE, longest_with_notice: 0 };
}

#[derive(Clone, Copy, Default)]
pub struct Send {
    pub buffer: Buffer,
    pub tag: i32,
    pub sequence: u64,
    parts_left: u8,
    /// The poll in which a part of it last finished; 0 for none.
    last_poll: u32,
}

impl Send {
    #[inline(always)]
    pub fn is_delivered(&self) -> bool {
        self.parts_left == 0
    }
}

/// Why a send did not take the short way. Neither has any effect.
pub enum Hindrance {
    NoCredit,
    Unusual,
}

/// The oldest receive that still has a buffer to fill. `len` is 0 until its first credit has come.
#[derive(Default)]
struct Group {
    first: u64,
    len: u8,
    matched: u8,
}

pub struct Sender {
    sends: Slab<Send>,
    group: Group,
    /// By slot, the size of the newest message.
    sizes: [u32; WINDOW],
    /// Sends that wait for their credit to come again in this epoch.
    replays: VecDeque<u8>,
    lanes: Vec<VecDeque<Part>>,
    /// Parts and replays not yet posted.
    backlog: usize,
    /// A message shorter than this is one write on lane 0, and skips the planning.
    direct_below: u32,
    layout: QpLayout,
    format: Format,
    cuts: ChunkLimits,
    stripes: Stripes,
    poll: u32,
    /// A send was declined for want of a credit since the last tick, and how many had been accepted before the last such.
    starved: bool,
    starved_at: u64,
    hunger: CreditFetchTimer,
}

impl Sender {
    pub fn new(slot: usize) -> Self {
        let layout = QpLayout::SINGLE_LANE;
        Self {
            sends: Slab::fixed(Handle::first(Kind::Send, slot), MAX_REQUESTS),
            group: Group::default(),
            sizes: [0; WINDOW],
            replays: VecDeque::new(),
            lanes: Vec::new(),
            backlog: 0,
            direct_below: 0,
            layout,
            format: Format::of(&layout),
            cuts: ChunkLimits::NARROWEST,
            stripes: Stripes::new(layout),
            poll: 1,
            starved: false,
            starved_at: u64::MAX,
            hunger: CreditFetchTimer::default(),
        }
    }

    /// Returns the request and the bytes that fit the receive. `None` declines, with no effect.
    pub fn send(
        &mut self,
        wire: &mut impl SendQueues,
        regions: &Regions,
        mut buffer: Buffer,
        tag: i32,
    ) -> Option<(Handle, u32)> {
        if let Ok(handle) = self.send_plain(wire, regions.of(&buffer), buffer, tag) {
            return Some((handle, buffer.len));
        }
        if !self.replays.is_empty() {
            return None;
        }
        let found = self.find_credit(wire.ring(), tag);
        if found.is_none() {
            self.starve();
        }
        let (position, credit) = found?;
        let (handle, send) = self.sends.claim()?;
        let sequence = self.group.first + u64::from(position);
        buffer.len = buffer.len.min(credit.capacity);
        *send = Send { buffer, tag, sequence, parts_left: 1, last_poll: 0 };
        self.sizes[slot_of(sequence)] = buffer.len;
        self.group.fill(position, credit.group_len);
        if self.is_one_write(wire, buffer.len) {
            wire.write(0, &whole(handle, sequence, regions.of(&buffer), buffer, &credit));
        } else {
            self.plan(wire.ring(), handle.index() as u8, &credit);
            self.post_backlog(wire, regions);
        }
        Some((handle, buffer.len))
    }

    /// The usual case: one write, for a receive of one buffer that it fits. [`Self::send`] takes any other.
    #[inline(always)]
    pub fn send_plain(
        &mut self,
        wire: &mut impl SendQueues,
        region: &Region,
        buffer: Buffer,
        tag: i32,
    ) -> Result<Handle, Hindrance> {
        if !self.is_one_write(wire, buffer.len) || self.group.len != 0 {
            return Err(Hindrance::Unusual);
        }
        let sequence = self.group.first;
        let credit = self.format.narrow().read_any_group(wire.ring(), sequence).ok_or(Hindrance::NoCredit)?;
        if credit.group_len != 1 || credit.tag != tag || credit.capacity < buffer.len {
            return Err(Hindrance::Unusual);
        }
        let (handle, send) = self.sends.reclaim().ok_or(Hindrance::Unusual)?;
        (send.buffer, send.tag, send.sequence, send.parts_left) = (buffer, tag, sequence, 1);
        self.sizes[slot_of(sequence)] = buffer.len;
        self.group.first += 1;
        wire.write(0, &whole(handle, sequence, region, buffer, &credit));
        Ok(handle)
    }

    #[inline(always)]
    fn is_one_write(&self, wire: &impl SendQueues, len: u32) -> bool {
        len < self.direct_below && self.backlog == 0 && wire.has_room(0)
    }

    /// A tag only chooses among the unfilled buffers of the oldest receive.
    #[inline(always)]
    fn find_credit(&self, ring: &Ring, tag: i32) -> Option<(u8, Credit)> {
        let (mut position, mut len) = (self.group.matched.trailing_ones() as u8, self.group.len);
        loop {
            let credit = self.credit(ring, self.group.first + u64::from(position))?;
            len = if len == 0 { credit.group_len } else { len };
            // Or a send could take a number of the next group, which a later send would take again.
            if credit.group_len != len {
                return None;
            }
            if credit.tag == tag {
                return Some((position, credit));
            }
            position = (position + 1..credit.group_len).find(|next| self.group.matched & 1 << next == 0)?;
        }
    }

    fn credit(&self, ring: &Ring, sequence: u64) -> Option<Credit> {
        self.format.read(ring, sequence).or_else(|| self.format.read_fetched(ring, sequence))
    }

    fn starve(&mut self) {
        (self.starved, self.starved_at) = (true, self.posted());
    }

    /// Follows a send that found no credit. True if one has been fetched; otherwise it fetches when that is due.
    pub fn forage(
        &mut self,
        wire: &mut impl SendQueues,
        latency: Duration,
        clock: impl Fn() -> Instant,
    ) -> bool {
        let sequence = self.group.first;
        if self.format.read_fetched(wire.ring(), sequence).is_some() {
            return true;
        }
        self.starve();
        let may_wait = || {
            self.layout.qps() == 1
                && sequence >= WINDOW as u64
                && self.sizes.iter().any(|&size| size <= SMALL)
        };
        if self.hunger.is_time_to_look(sequence, latency, may_wait, clock) && wire.has_room(0) {
            wire.fetch_credits(self.format.bytes(sequence, MOST_FETCHED.min(WINDOW - slot_of(sequence))));
        }
        false
    }

    /// Posts what had to wait for room or for a credit. Follows every poll of the completions.
    #[inline(always)]
    pub fn advance(&mut self, wire: &mut impl SendQueues, regions: &Regions) {
        self.poll = self.poll.wrapping_add(2);
        if self.backlog > 0 {
            self.post_backlog(wire, regions);
        }
    }

    #[inline(always)]
    pub fn on_acknowledged(&mut self, lane: usize, receipt: SendCookie) {
        if self.layout.rails > 1 {
            self.weigh(lane % usize::from(self.layout.rails), receipt);
        }
        self.on_acknowledged_plain(receipt);
    }

    /// For a caller that knows there is one rail.
    #[inline(always)]
    pub fn on_acknowledged_plain(&mut self, receipt: SendCookie) {
        if receipt.ends_part {
            self.sends[receipt.send.into()].parts_left -= 1;
        }
    }

    #[inline(never)]
    fn weigh(&mut self, rail: usize, receipt: SendCookie) {
        self.stripes.on_acknowledged(rail, receipt.bytes);
        if receipt.ends_part {
            let send = &mut self.sends[receipt.send.into()];
            // Within one poll, the order of completions is only the order in which the rails are polled.
            let previous = std::mem::replace(&mut send.last_poll, self.poll);
            if send.parts_left == 1 && previous != 0 && previous != self.poll {
                self.stripes.on_finished_last(rail);
            }
        }
    }

    #[cfg(any(test, fuzzing))]
    pub fn request(&self, handle: Handle) -> Option<&Send> {
        self.sends.get(handle)
    }

    /// Releases the send if it is delivered. The outer `None` is for a stale handle.
    #[inline(always)]
    pub fn finish(&mut self, handle: Handle) -> Option<Option<Send>> {
        self.sends.release_if(handle, |send| send.is_delivered().then_some(*send))
    }

    /// The same, if it is delivered or `has_just_ended`. Returns its size.
    #[inline(always)]
    pub fn finish_plain(
        &mut self,
        handle: Handle,
        has_just_ended: impl FnOnce() -> bool,
    ) -> Option<Option<u32>> {
        self.sends
            .release_if(handle, |send| (send.is_delivered() || has_just_ended()).then_some(send.buffer.len))
    }

    /// Whether a send has been declined for want of a credit since this was last asked.
    pub fn take_starved(&mut self) -> bool {
        std::mem::take(&mut self.starved)
    }

    /// Whether the last send was declined for want of a credit, and that still holds.
    pub fn is_starved(&self, wire: &impl SendQueues) -> bool {
        self.starved_at == self.posted()
            && (self.starved || self.credit(wire.ring(), self.group.first).is_none())
    }

    /// How many messages have been accepted.
    pub fn posted(&self) -> u64 {
        self.group.first + u64::from(self.group.matched.count_ones())
    }

    pub fn open_requests(&self) -> usize {
        self.sends.in_use()
    }

    /// How many messages have been reported done.
    pub fn reported(&self) -> u64 {
        self.posted() - self.open_requests() as u64
    }

    pub fn undelivered(&self) -> usize {
        self.sends.iter().filter(|(_, send)| !send.is_delivered()).count()
    }

    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        self.backlog > 0
    }

    pub fn may_read(&self, region: usize) -> bool {
        self.sends.iter().any(|(_, send)| !send.is_delivered() && send.buffer.region as usize == region)
    }
}

#[inline(always)]
fn whole(handle: Handle, sequence: u64, region: &Region, buffer: Buffer, credit: &Credit) -> Write {
    Write {
        source: buffer.address,
        source_key: region.keys[0],
        on_gpu: region.on_gpu,
        target: credit.address,
        target_key: credit.first_key,
        len: buffer.len,
        notice: Some(ImmData::new(sequence, false, 0)),
        receipt: Some(SendCookie { send: handle.index() as u8, bytes: 0, ends_part: true }),
    }
}

impl Group {
    #[inline(always)]
    fn fill(&mut self, position: u8, len: u8) {
        if self.len == 0 {
            self.len = len;
        }
        self.matched |= 1 << position;
        if self.matched.trailing_ones() >= self.len.into() {
            *self = Self { first: self.first + u64::from(self.len), len: 0, matched: 0 };
        }
    }
}
