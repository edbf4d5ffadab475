//! The QPs of one epoch. They promise only what verbs does: one QP's writes take effect in order, and an
//! immediate or an acknowledgement follows its data. The bytes of one write land in any order.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::buffers::{Buffers, offset_of, pieces};
use super::rng::Rng;
use super::scenario::{EpochParams, Workload};
use crate::transfer::MAX_GROUP;
use crate::transfer::credit::{FETCHED_AT, Ring};
use crate::transfer::imm_data::ImmData;
use crate::transfer::receiver::RecvQueues;
use crate::transfer::sender::{Extent, SendCookie, SendQueues, Write};

/// A write in a send queue.
#[derive(Clone, Copy)]
struct Posted {
    extent: Extent,
    imm: Option<ImmData>,
    /// If it is signalled, its cookie, and the places in the queue that its completion frees.
    completion: Option<(SendCookie, usize)>,
}

/// A write that has left the sender. It can land after the sender's fence, until the receiver's.
struct Packet {
    write: Posted,
    message: usize,
    pieces: Vec<Range<usize>>,
}

#[derive(Default)]
struct Qp {
    posted: VecDeque<Posted>,
    flying: VecDeque<Packet>,
    landed: VecDeque<(SendCookie, usize)>,
    places_taken: usize,
    immediates: VecDeque<ImmData>,
    /// The receive work requests that the receiver has seen used up, and not posted again.
    used_recvs: usize,
    is_cut: bool,
    is_delayed: bool,
}

/// The rings outlive epochs, with whatever was left in them.
pub struct Fabric {
    ring: Box<Ring>,
    own_ring: Box<Ring>,
    pub link: Link,
}

pub struct Link {
    pub params: EpochParams,
    pub sender_is_open: bool,
    pub receiver_is_open: bool,
    pub loses_acknowledgements: bool,
    pub loses_immediates: bool,
    qps: Vec<Qp>,
    /// For each write of credits, the bytes that have yet to land, with their places.
    credits: VecDeque<Vec<(usize, u8)>>,
    credits_unacknowledged: usize,
    gathered: [Extent; MAX_GROUP],
    /// The same for the last fetch, which keeps no order with those.
    fetched: Vec<(usize, u8)>,
}

impl Link {
    pub fn new(params: EpochParams) -> Self {
        Self {
            params,
            sender_is_open: false,
            receiver_is_open: false,
            loses_acknowledgements: false,
            loses_immediates: false,
            qps: (0..params.layout.qps()).map(|_| Qp::default()).collect(),
            credits: VecDeque::new(),
            credits_unacknowledged: 0,
            gathered: Default::default(),
            fetched: Vec::new(),
        }
    }

    pub fn cut_a_qp(&mut self, rng: &mut Rng) {
        let qp = rng.below(self.qps.len());
        self.qps[qp].is_cut = true;
    }

    pub fn delay_a_qp(&mut self, rng: &mut Rng) {
        let qp = rng.below(self.qps.len());
        self.qps[qp].is_delayed = true;
    }

    pub fn is_damaged(&self) -> bool {
        self.loses_acknowledgements || self.loses_immediates || self.qps.iter().any(|qp| qp.is_cut)
    }

    /// A QP that passes `test`, and its rail.
    fn pick(&mut self, rng: &mut Rng, test: impl Fn(&Qp) -> bool) -> Option<(&mut Qp, usize)> {
        let (count, first) = (self.qps.len(), rng.below(self.qps.len()));
        let index = (first..count).chain(0..first).find(|&index| test(&self.qps[index]))?;
        Some((&mut self.qps[index], index % usize::from(self.params.layout.rails)))
    }

    /// The sender's NIC reads some buffers.
    pub fn fetch(&mut self, rng: &mut Rng, sources: &Buffers) -> bool {
        if !self.sender_is_open {
            return false;
        }
        let Some((qp, rail)) = self.pick(rng, |qp| !qp.posted.is_empty()) else { return false };
        for write in qp.posted.drain(..rng.some_of(qp.posted.len())) {
            let mut message = 0;
            if write.extent.len > 0 {
                message = sources.access(write.extent.source, write.extent.lkey, rail);
                assert_eq!(write.extent.on_gpu, Buffers::is_on_gpu(write.extent.source));
            }
            qp.flying.push_back(Packet {
                write,
                message,
                pieces: pieces(write.extent.target, write.extent.len),
            });
        }
        true
    }

    /// The receiver's NIC writes some lines.
    pub fn land(&mut self, rng: &mut Rng, targets: &mut Buffers, workload: &Workload) -> bool {
        if !self.receiver_is_open {
            return false;
        }
        let (acknowledges, keeps_imm) =
            (self.sender_is_open && !self.loses_acknowledgements, !self.loses_immediates);
        let window = self.params.window;
        let Some((qp, rail)) = self.pick(rng, |qp| !qp.flying.is_empty() && !qp.is_cut) else {
            return false;
        };
        while let Some(Packet { write, message, pieces }) = qp.flying.front_mut() {
            for _ in 0..rng.some_of(pieces.len()) {
                let piece = rng.take(pieces);
                let expected =
                    &workload.payloads[targets.access(write.extent.target, write.extent.rkey, rail)];
                let bytes = &workload.payloads[*message][offset_of(write.extent.source)..];
                targets.land(write.extent.target + piece.start as u64, &bytes[piece], expected);
            }
            if !pieces.is_empty() {
                break;
            }
            qp.immediates.extend(write.imm.filter(|_| keeps_imm));
            assert!(qp.immediates.len() + qp.used_recvs <= window, "an immediate found no receive posted");
            qp.landed.extend(write.completion.filter(|_| acknowledges));
            qp.flying.pop_front();
            if rng.one_in(3) {
                break;
            }
        }
        true
    }

    /// Takes some of the completions of each of the sender's QPs, with their rails.
    pub fn poll_acknowledgements(&mut self, rng: &mut Rng, mut take: impl FnMut(usize, SendCookie)) -> bool {
        let mut any = false;
        for (index, qp) in self.qps.iter_mut().enumerate() {
            let seen = if qp.is_delayed && !rng.one_in(16) { 0 } else { rng.some_of(qp.landed.len()) };
            for (cookie, places) in qp.landed.drain(..seen) {
                qp.places_taken -= places;
                take(index % usize::from(self.params.layout.rails), cookie);
            }
            any |= seen > 0;
        }
        any
    }

    /// Takes some of the completions of each of the receiver's QPs.
    pub fn poll_immediates(&mut self, rng: &mut Rng, mut take: impl FnMut(ImmData)) -> bool {
        let mut any = false;
        for qp in &mut self.qps {
            let seen = rng.some_of(qp.immediates.len());
            qp.used_recvs += seen;
            qp.immediates.drain(..seen).for_each(&mut take);
            any |= seen > 0;
        }
        any
    }
}

impl Fabric {
    pub fn new(params: EpochParams) -> Self {
        Self { ring: empty_ring(), own_ring: empty_ring(), link: Link::new(params) }
    }

    /// The sender's NIC writes some bytes of the oldest write of credits, or acknowledges one.
    pub fn land_credits(&mut self, rng: &mut Rng) -> bool {
        let link = &mut self.link;
        if !link.sender_is_open || link.qps[0].is_cut {
            return false;
        }
        let fetched = rng.some_of(link.fetched.len());
        for _ in 0..fetched {
            let (at, byte) = rng.take(&mut link.fetched);
            set_byte(&self.ring, at, byte);
        }
        let Some(bytes) = link.credits.front_mut() else {
            return !link.loses_acknowledgements && std::mem::take(&mut link.credits_unacknowledged) > 0;
        };
        for _ in 0..rng.some_of(bytes.len()) {
            let (at, byte) = rng.take(bytes);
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

    fn outstanding(&self, qp: usize) -> usize {
        self.link.qps[qp].places_taken
    }

    fn room(&self, qp: usize) -> usize {
        (self.link.params.send_depth - self.link.qps[qp].places_taken).min(MAX_GROUP)
    }

    fn post(&mut self, qp: usize, writes: impl IntoIterator<Item = Write>) {
        let writes: Vec<_> = writes.into_iter().collect();
        assert!((1..=self.room(qp)).contains(&writes.len()), "an empty post, or one on a full QP");
        assert!(
            writes.iter().all(|write| write.extent.len <= self.link.params.max_write),
            "a write that is too long"
        );
        self.link.qps[qp].places_taken += writes.len();
        let posted = |write: Write| Posted {
            extent: write.extent,
            imm: write.imm,
            completion: Some((write.cookie(), 1)),
        };
        self.link.qps[qp].posted.extend(writes.into_iter().map(posted));
    }

    fn gather(&mut self, position: usize, extent: Extent) {
        self.link.gathered[position] = extent;
    }

    fn try_post_gathered(&mut self, qp: usize, count: u8, imm: ImmData, send: u8) -> bool {
        let Link { params, qps, gathered, .. } = &mut self.link;
        let (qp, places) = (&mut qps[qp], usize::from(count) + 1);
        if qp.places_taken + places > params.send_depth {
            return false;
        }
        for &extent in &gathered[..count.into()] {
            assert!(
                (1..=params.max_write).contains(&extent.len),
                "a gathered write that is empty or too long"
            );
            qp.posted.push_back(Posted { extent, imm: None, completion: None });
        }
        let completion = Some((SendCookie { send, ended: count, len: 0 }, places));
        qp.posted.push_back(Posted { extent: Extent::default(), imm: Some(imm), completion });
        qp.places_taken += places;
        true
    }

    fn fetch_credits(&mut self, bytes: Range<usize>) {
        assert!(self.room(0) > 0, "a fetch on a full QP");
        if self.link.receiver_is_open && self.link.fetched.is_empty() {
            let prepared = bytes.map(|at| (FETCHED_AT + at, byte(&self.own_ring, at)));
            self.link.fetched = prepared.filter(|&(at, new)| byte(&self.ring, at) != new).collect();
        }
    }
}

impl RecvQueues for Fabric {
    fn own_ring(&self) -> &Ring {
        &self.own_ring
    }

    fn replenish_recvs(&mut self) {
        self.link.qps.iter_mut().for_each(|qp| qp.used_recvs = 0);
    }

    fn try_send_credits(&mut self, bytes: Range<usize>) -> bool {
        if self.link.credits_unacknowledged == self.link.params.credit_depth {
            return false;
        }
        self.link.credits_unacknowledged += 1;
        self.link.credits.push_back(bytes.map(|at| (at, byte(&self.own_ring, at))).collect());
        true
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
