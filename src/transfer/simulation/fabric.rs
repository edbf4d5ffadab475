//! The lanes of one epoch. They promise only what verbs does: one lane's writes take effect in order, and a
//! notice or an acknowledgement follows its data. The bytes of one write land in any order.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::buffers::{Buffers, offset_of, pieces};
use super::dice::Dice;
use super::scenario::{EpochParams, Workload};
use crate::transfer::MAX_GROUP;
use crate::transfer::credit::{FETCHED_AT, Ring};
use crate::transfer::imm_data::ImmData;
use crate::transfer::receiver::RecvQueues;
use crate::transfer::sender::{SendCookie, SendQueues, Write};

/// A write that has left the sender. It can land after the sender's fence, until the receiver's.
struct Packet {
    write: Write,
    message: usize,
    pieces: Vec<Range<usize>>,
}

#[derive(Default)]
struct Lane {
    posted: VecDeque<Write>,
    flying: VecDeque<Packet>,
    landed: VecDeque<SendCookie>,
    places_taken: usize,
    notices: VecDeque<(ImmData, u32)>,
    /// The receive work requests that the receiver has seen used up, and not posted again.
    used_recvs: usize,
    is_cut: bool,
    is_delayed: bool,
}

/// The rings outlive epochs, with whatever was left in them.
pub struct Fabric {
    ring: Box<Ring>,
    staging: Box<Ring>,
    pub link: Link,
}

pub struct Link {
    pub terms: EpochParams,
    pub sender_is_open: bool,
    pub receiver_is_open: bool,
    pub loses_acknowledgements: bool,
    pub loses_notices: bool,
    lanes: Vec<Lane>,
    /// For each write of credits, the bytes that have yet to land, with their places.
    credits: VecDeque<Vec<(usize, u8)>>,
    credits_unacknowledged: usize,
    /// The same for the last fetch, which keeps no order with those.
    fetched: Vec<(usize, u8)>,
}

impl Link {
    pub fn new(terms: EpochParams) -> Self {
        Self {
            terms,
            sender_is_open: false,
            receiver_is_open: false,
            loses_acknowledgements: false,
            loses_notices: false,
            lanes: (0..terms.layout.qps()).map(|_| Lane::default()).collect(),
            credits: VecDeque::new(),
            credits_unacknowledged: 0,
            fetched: Vec::new(),
        }
    }

    pub fn cut_a_lane(&mut self, dice: &mut Dice) {
        let lane = dice.below(self.lanes.len());
        self.lanes[lane].is_cut = true;
    }

    pub fn delay_a_lane(&mut self, dice: &mut Dice) {
        let lane = dice.below(self.lanes.len());
        self.lanes[lane].is_delayed = true;
    }

    pub fn is_damaged(&self) -> bool {
        self.loses_acknowledgements || self.loses_notices || self.lanes.iter().any(|lane| lane.is_cut)
    }

    /// A lane that passes `test`, and its rail.
    fn pick(&mut self, dice: &mut Dice, test: impl Fn(&Lane) -> bool) -> Option<(&mut Lane, usize)> {
        let (count, first) = (self.lanes.len(), dice.below(self.lanes.len()));
        let index = (first..count).chain(0..first).find(|&index| test(&self.lanes[index]))?;
        Some((&mut self.lanes[index], index % usize::from(self.terms.layout.rails)))
    }

    /// The sender's NIC reads some buffers.
    pub fn fetch(&mut self, dice: &mut Dice, sources: &Buffers) -> bool {
        if !self.sender_is_open {
            return false;
        }
        let Some((lane, rail)) = self.pick(dice, |lane| !lane.posted.is_empty()) else { return false };
        for write in lane.posted.drain(..dice.some_of(lane.posted.len())) {
            let mut message = 0;
            if write.len > 0 {
                message = sources.access(write.source, write.lkey, rail);
                assert_eq!(write.on_gpu, Buffers::is_on_gpu(write.source));
            }
            lane.flying.push_back(Packet { write, message, pieces: pieces(write.target, write.len) });
        }
        true
    }

    /// The receiver's NIC writes some lines.
    pub fn land(&mut self, dice: &mut Dice, targets: &mut Buffers, workload: &Workload) -> bool {
        if !self.receiver_is_open {
            return false;
        }
        let (acknowledges, notifies) =
            (self.sender_is_open && !self.loses_acknowledgements, !self.loses_notices);
        let window = self.terms.window;
        let Some((lane, rail)) = self.pick(dice, |lane| !lane.flying.is_empty() && !lane.is_cut) else {
            return false;
        };
        while let Some(Packet { write, message, pieces }) = lane.flying.front_mut() {
            for _ in 0..dice.some_of(pieces.len()) {
                let piece = dice.take(pieces);
                let expected = &workload.payloads[targets.access(write.target, write.rkey, rail)];
                let bytes = &workload.payloads[*message][offset_of(write.source)..];
                targets.land(write.target + piece.start as u64, &bytes[piece], expected);
            }
            if !pieces.is_empty() {
                break;
            }
            lane.notices.extend(write.imm.filter(|_| notifies).map(|imm| (imm, write.len)));
            assert!(lane.notices.len() + lane.used_recvs <= window, "a notice found no receive posted");
            lane.landed.extend(acknowledges.then_some(write.cookie()));
            lane.flying.pop_front();
            if dice.one_in(3) {
                break;
            }
        }
        true
    }

    /// Takes some of the completions of each of the sender's lanes, with their rails.
    pub fn poll_receipts(&mut self, dice: &mut Dice, mut take: impl FnMut(usize, SendCookie)) -> bool {
        let mut any = false;
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            let seen = if lane.is_delayed && !dice.one_in(16) { 0 } else { dice.some_of(lane.landed.len()) };
            lane.places_taken -= seen;
            lane.landed
                .drain(..seen)
                .for_each(|cookie| take(index % usize::from(self.terms.layout.rails), cookie));
            any |= seen > 0;
        }
        any
    }

    /// Takes some of the completions of each of the receiver's lanes.
    pub fn poll_notices(&mut self, dice: &mut Dice, mut take: impl FnMut(ImmData, u32)) -> bool {
        let mut any = false;
        for lane in &mut self.lanes {
            let seen = dice.some_of(lane.notices.len());
            lane.used_recvs += seen;
            lane.notices.drain(..seen).for_each(|(notice, len)| take(notice, len));
            any |= seen > 0;
        }
        any
    }
}

impl Fabric {
    pub fn new(terms: EpochParams) -> Self {
        Self { ring: empty_ring(), staging: empty_ring(), link: Link::new(terms) }
    }

    /// The sender's NIC writes some bytes of the oldest write of credits, or acknowledges one.
    pub fn land_credits(&mut self, dice: &mut Dice) -> bool {
        let link = &mut self.link;
        if !link.sender_is_open || link.lanes[0].is_cut {
            return false;
        }
        let fetched = dice.some_of(link.fetched.len());
        for _ in 0..fetched {
            let (at, byte) = dice.take(&mut link.fetched);
            set_byte(&self.ring, at, byte);
        }
        let Some(bytes) = link.credits.front_mut() else {
            return !link.loses_acknowledgements && std::mem::take(&mut link.credits_unacknowledged) > 0;
        };
        for _ in 0..dice.some_of(bytes.len()) {
            let (at, byte) = dice.take(bytes);
            set_byte(&self.ring, at, byte);
        }
        if bytes.is_empty() {
            link.credits.pop_front();
        }
        true
    }
}

impl SendQueues for Fabric {
    fn ring(&self) -> &Ring {
        &self.ring
    }

    fn room(&self, lane: usize) -> usize {
        (self.link.terms.send_depth - self.link.lanes[lane].places_taken).min(MAX_GROUP)
    }

    fn post(&mut self, lane: usize, writes: impl IntoIterator<Item = Write>) {
        let writes: Vec<_> = writes.into_iter().collect();
        assert!((1..=self.room(lane)).contains(&writes.len()), "an empty post, or one on a full lane");
        assert!(
            writes.iter().all(|write| write.len <= self.link.terms.max_write),
            "a write that is too long"
        );
        self.link.lanes[lane].places_taken += writes.len();
        self.link.lanes[lane].posted.extend(writes);
    }

    fn fetch_credits(&mut self, bytes: Range<usize>) {
        assert!(self.room(0) > 0, "a fetch on a full lane");
        if self.link.receiver_is_open && self.link.fetched.is_empty() {
            let staged = bytes.map(|at| (FETCHED_AT + at, byte(&self.staging, at)));
            self.link.fetched = staged.filter(|&(at, new)| byte(&self.ring, at) != new).collect();
        }
    }
}

impl RecvQueues for Fabric {
    fn staging(&self) -> &Ring {
        &self.staging
    }

    fn has_room(&self) -> bool {
        self.link.credits_unacknowledged < self.link.terms.credit_depth
    }

    fn replenish_recvs(&mut self) {
        self.link.lanes.iter_mut().for_each(|lane| lane.used_recvs = 0);
    }

    fn send_credits(&mut self, bytes: Range<usize>) {
        assert!(self.has_room(), "credits on a full lane");
        self.link.credits_unacknowledged += 1;
        self.link.credits.push_back(bytes.map(|at| (at, byte(&self.staging, at))).collect());
    }
}

pub fn empty_ring() -> Box<Ring> {
    Box::new(std::array::from_fn(|_| AtomicU64::new(0)))
}

pub fn byte(ring: &Ring, at: usize) -> u8 {
    ring[at / 8].load(Relaxed).to_ne_bytes()[at % 8]
}

pub fn set_byte(ring: &Ring, at: usize, byte: u8) {
    let mut word = ring[at / 8].load(Relaxed).to_ne_bytes();
    word[at % 8] = byte;
    ring[at / 8].store(u64::from_ne_bytes(word), Relaxed);
}
