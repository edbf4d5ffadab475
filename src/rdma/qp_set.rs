//! The QPs of one epoch: posts a sender's or a receiver's work, hands it its completions, and keeps the first fault.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::completion::{CompletionSink, OnRail, Ordered, Traffic, WrId};
use super::cq_cache::CqCache;
use super::data_qp::{DataQp, PostStatus};
use super::factory::QpFactory;
use super::fault::{Fault, FirstFault};
use super::one_or_many::OneOrMany;
use super::setup::{Queues, Rail, RetiredQps};
use crate::control::message::{EpochParams, QpSetInfo, RemoteBlock};
use crate::device::{ControlBlock, Nic};
use crate::error::{Error, Result};
use crate::sys::hint::unlikely;
use crate::transfer::credit::{FETCHED_AT, Ring};
use crate::transfer::imm_data::ImmData;
use crate::transfer::receiver::RecvQueues;
use crate::transfer::sender::{Extent, SendCookie, SendQueues, Write};
use crate::transfer::watchdog::{Reading, Watchdog, WatchedQps};
use crate::transfer::{LINE, MAX_GROUP, QpMask, Role};
use crate::verbs::{Address, CqPoller, Operation, Verb, Wc, WriteList};

/// The completions that one `ibv_poll_cq` may return.
const POLL_BATCH: usize = 16;
const _: () = assert!(size_of::<Ring>() <= ControlBlock::LEN);

#[repr(C)]
pub struct QpSet {
    fault: FirstFault,
    /// The sender's credit ring, or the receiver's own ring.
    ring_address: u64,
    ring_lkey: u32,
    /// Credits are signalled about twice in each round of their queue.
    signal_mask: u16,
    polling: Polling,
    remote_ring: RemoteBlock,
    /// That of rail 0.
    first_cq: CqPoller,
    queues: Queues,
    /// The writes of the run that a sender is gathering.
    gathered: WriteList,
    max_write: u32,
}

/// How several QPs are polled.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Polling {
    OneRail,
    Rails,
    /// Either, while the sender wants the order of its completions.
    Ordered,
}

impl Polling {
    fn of(queues: &Queues) -> Self {
        if queues.rails.len() > 1 { Self::Rails } else { Self::OneRail }
    }
}

/// What a poll found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Polled {
    Nothing,
    All,
    /// As much as one poll takes. More may have completed.
    Batch,
}

impl QpSet {
    /// Creates the QPs. `nics` has this end's NIC and address for each rail of `params`.
    pub fn build(
        factory: &QpFactory,
        cqs: &mut CqCache,
        role: Role,
        nics: &[(Arc<Nic>, Address)],
        params: EpochParams,
    ) -> Result<(Self, QpSetInfo)> {
        let (queues, info) = Queues::create(factory, cqs, role, nics, params)?;
        let qps = Self {
            fault: FirstFault::default(),
            ring_address: queues.memory.block.addr(),
            ring_lkey: queues.memory.block.lkey(),
            signal_mask: (1 << queues.depths.sends.div_ceil(2).ilog2()) - 1,
            polling: Polling::of(&queues),
            remote_ring: RemoteBlock::default(),
            first_cq: CqPoller::new(queues.rails[0].cq.cq().clone()),
            queues,
            gathered: WriteList::new(if role == Role::Sender { MAX_GROUP } else { 0 }),
            max_write: LINE,
        };
        Ok((qps, info))
    }

    /// Connects them. An error comes with its rail. `ours` is left with the ECE options that were agreed.
    pub fn connect(
        &mut self,
        factory: &QpFactory,
        role: Role,
        ours: &mut QpSetInfo,
        theirs: &QpSetInfo,
    ) -> Result<(), (u8, Error)> {
        self.max_write = (ours.max_write.min(theirs.max_write) / LINE).max(1) * LINE;
        self.remote_ring = theirs.ring;
        self.queues.connect(factory, role, ours, theirs)
    }

    /// Fences them. Returns the successful completions that nobody had seen.
    pub fn stop(self) -> (Vec<Wc>, RetiredQps) {
        self.queues.stop()
    }

    /// Has every QP seem full.
    pub fn stop_posting(&mut self) {
        self.queues.qps.iter_mut().for_each(DataQp::stop_posting);
    }

    /// The longest write that both ends take, in whole lines.
    pub fn max_write(&self) -> u32 {
        self.max_write
    }

    pub fn recv_depth(&self) -> usize {
        self.queues.depths.receives as usize
    }

    pub fn first_qp_number(&self) -> u32 {
        self.queues.qps[0].qp.number()
    }

    /// This end's NIC on each rail.
    pub fn nics(&self) -> impl Iterator<Item = &Nic> {
        self.queues.rails.iter().map(|rail| &*rail.nic)
    }

    /// What each rail has carried, if there are several.
    pub fn traffic(&self) -> impl Iterator<Item = Traffic> {
        self.queues.rails.iter().map(|rail| rail.traffic)
    }

    /// Hands what has completed to `sink`.
    #[inline(always)]
    pub fn poll(&mut self, sink: &mut impl CompletionSink) -> Polled {
        let mut space = [const { MaybeUninit::uninit() }; POLL_BATCH];
        let polled = if let OneOrMany::One(qp) = &mut self.queues.qps {
            match self.first_cq.poll(&mut space) {
                Ok([only]) => return apply(qp, &mut self.fault, only, None, sink),
                polled => polled,
            }
        } else if self.polling != Polling::OneRail {
            return if self.polling == Polling::Rails {
                self.poll_rails(sink)
            } else {
                self.poll_ordered(sink)
            };
        } else {
            match self.first_cq.poll(&mut space) {
                Ok([only]) => {
                    return apply(
                        &mut self.queues.qps[WrId::of(only).qp()],
                        &mut self.fault,
                        only,
                        None,
                        sink,
                    );
                }
                polled => polled,
            }
        };
        match polled {
            Ok([]) => Polled::Nothing,
            Ok(batch) => self.apply_batch(batch, sink),
            Err(code) => self.note_refused_poll(code),
        }
    }

    #[cold]
    #[inline(never)]
    fn poll_ordered(&mut self, sink: &mut impl CompletionSink) -> Polled {
        let (mut space, usual) = ([const { MaybeUninit::uninit() }; POLL_BATCH], Polling::of(&self.queues));
        let polled = match usual {
            Polling::Rails => self.poll_rails(&mut Ordered(sink)),
            _ => match self.first_cq.poll(&mut space) {
                Ok([]) => Polled::Nothing,
                Ok(batch) => self.apply_batch(batch, &mut Ordered(sink)),
                Err(code) => self.note_refused_poll(code),
            },
        };
        if !sink.wants_order() {
            self.polling = usual;
        }
        polled
    }

    /// Has polls tell their sink the order of its completions, for as long as it wants that.
    pub fn report_order(&mut self) {
        self.polling = Polling::Ordered;
    }

    #[inline(never)]
    fn apply_batch(&mut self, batch: &[Wc], sink: &mut impl CompletionSink) -> Polled {
        let qps = &mut *self.queues.qps;
        for completion in batch {
            apply(&mut qps[WrId::of(completion).qp()], &mut self.fault, completion, None, sink);
        }
        if batch.len() < POLL_BATCH { Polled::All } else { Polled::Batch }
    }

    #[inline(never)]
    fn poll_rails(&mut self, sink: &mut impl CompletionSink) -> Polled {
        sink.begin_poll();
        let mut space = [const { MaybeUninit::uninit() }; POLL_BATCH];
        let Self { queues: Queues { rails, qps: OneOrMany::Many(qps), .. }, fault, .. } = self else {
            unreachable!("each rail has a QP")
        };
        let mut polled = Polled::Nothing;
        for (index, rail) in rails.iter_mut().enumerate() {
            match rail.cq.poll(&mut space) {
                Ok([only]) => {
                    let on_rail = Some((index, &mut rail.traffic));
                    polled = apply(&mut qps[WrId::of(only).qp()], fault, only, on_rail, sink);
                }
                Ok([]) => {}
                Ok(batch) => {
                    drain_rail(rail, index, qps, fault, Ok(batch), sink);
                    polled = Polled::All;
                }
                Err(code) => drain_rail(rail, index, qps, fault, Err(code), sink),
            }
        }
        polled
    }

    /// Whether any signalled work has not completed.
    pub fn awaits_completion(&self) -> bool {
        self.queues.qps.iter().any(DataQp::awaits_completion)
    }

    /// [`Self::awaits_completion`] on one rail.
    pub fn is_busy(&self, rail: usize) -> bool {
        self.queues.qps.iter().any(|qp| usize::from(qp.label.rail) == rail && qp.awaits_completion())
    }

    /// A number that changes whenever work is acknowledged.
    pub fn acknowledged(&self) -> u64 {
        self.queues.qps.iter().map(|qp| u64::from(qp.acknowledged())).sum()
    }

    /// Posts a keepalive on each QP that has room, also behind unacknowledged work: a later packet shows the peer's
    /// NIC that one was lost, long before the retransmit timer would.
    pub fn send_keepalive(&mut self) {
        (0..self.qp_count()).for_each(|qp| _ = self.try_post_keepalive(qp));
    }

    /// The QPs that have stalled, have had no acknowledgement for this long, or whose retries have run out.
    pub fn silent_qps(&self, now: Instant, time: Duration) -> QpMask {
        let is_silent = |qp: &DataQp| qp.has_timed_out || qp.watchdog.is_silent(qp.reading(), now, time);
        QpMask::of(self.queues.qps.iter().map(is_silent))
    }

    /// Writes or reads some bytes of the rings on QP 0. False if there is no room.
    #[inline(always)]
    fn try_post_on_ring(&mut self, verb: Verb, local_offset: usize, remote: Range<usize>) -> bool {
        let (qp, is_write) = (self.queues.qps.first_mut(), matches!(verb, Verb::Write));
        if !qp.has_room() {
            unlikely();
            return false;
        }
        let operation = Operation {
            id: 0,
            verb,
            local: (self.ring_address + local_offset as u64, self.ring_lkey),
            remote: (self.remote_ring.address.wrapping_add(remote.start as u64), self.remote_ring.key),
            len: remote.len() as u32,
            signalled: !is_write || qp.posted().wrapping_add(1) & self.signal_mask == 0,
            inline: is_write,
        };
        // SAFETY: the local bytes are in the ring, which is in the control block.
        let posted = unsafe { qp.post_control(0, operation) };
        self.check_post(0, posted);
        true
    }

    #[inline(always)]
    fn check_post(&mut self, qp: usize, PostStatus(code): PostStatus) {
        if code != 0 {
            self.note_refused_post(qp, code);
        }
    }

    #[cold]
    #[inline(never)]
    fn note_refused_post(&mut self, qp: usize, code: i32) {
        let qp = &mut self.queues.qps[qp];
        qp.stop_posting();
        self.fault.note(Box::new(qp.label.refusal("ibv_post_send", code)));
    }

    #[cold]
    #[inline(never)]
    fn note_refused_poll(&mut self, code: i32) -> Polled {
        self.fault.note(Box::new(self.queues.qps[0].label.refusal("ibv_poll_cq", code)));
        Polled::Nothing
    }

    #[inline(always)]
    pub fn has_fault(&self) -> bool {
        self.fault.is_some()
    }

    pub fn take_fault(&mut self) -> Option<Fault> {
        self.fault.take()
    }

    #[inline(always)]
    fn shared_ring(&self) -> &Ring {
        // SAFETY: `queues` keeps the page alive. It is aligned and large enough, and it is only ever accessed
        // through these atomics and by the NIC.
        unsafe { &*(self.ring_address as *const Ring) }
    }
}

#[inline(always)]
fn apply(
    qp: &mut DataQp,
    fault: &mut FirstFault,
    completion: &Wc,
    rail: OnRail,
    sink: &mut impl CompletionSink,
) -> Polled {
    if !completion.is_success() {
        note_failure(qp, fault, completion);
    } else if let Err(new) = sink.complete(qp, completion, rail) {
        fault.note(new);
    }
    Polled::All
}

/// Takes what a poll of a rail gave, and empties its CQ, or a rail with more than one batch would seem slow.
#[inline(never)]
fn drain_rail(
    rail: &mut Rail,
    index: usize,
    qps: &mut [DataQp],
    fault: &mut FirstFault,
    first: Result<&[Wc], i32>,
    sink: &mut impl CompletionSink,
) {
    let (mut space, mut polled) = ([const { MaybeUninit::uninit() }; POLL_BATCH], first);
    loop {
        let batch = match polled {
            Ok(batch) => batch,
            // QP `n` is the first on rail `n`.
            Err(code) => return fault.note(Box::new(qps[index].label.refusal("ibv_poll_cq", code))),
        };
        for completion in batch {
            apply(
                &mut qps[WrId::of(completion).qp()],
                fault,
                completion,
                Some((index, &mut rail.traffic)),
                sink,
            );
        }
        if batch.len() < POLL_BATCH {
            return;
        }
        polled = rail.cq.poll(&mut space);
    }
}

#[cold]
#[inline(never)]
fn note_failure(qp: &mut DataQp, fault: &mut FirstFault, completion: &Wc) {
    qp.track_drain(completion);
    fault.note_failure(&qp.label, completion);
}

/// Each post is safe because a send's buffer was checked against a registration, which is not released until the send is
/// delivered or the QPs are fenced.
impl SendQueues for QpSet {
    #[inline(always)]
    fn ring(&self) -> &Ring {
        self.shared_ring()
    }

    #[inline(always)]
    fn room(&self, qp: usize) -> usize {
        self.queues.qps[qp].room_for_writes()
    }

    fn outstanding(&self, qp: usize) -> usize {
        self.queues.qps[qp].outstanding()
    }

    #[inline(always)]
    fn post(&mut self, qp: usize, writes: impl IntoIterator<Item = Write>) {
        // SAFETY: see above.
        let posted = unsafe { self.queues.qps[qp].post_writes(writes) };
        self.check_post(qp, posted);
    }

    #[inline(always)]
    fn try_post(&mut self, index: usize, rest: &mut Extent, len: u32, imm: ImmData, send: u8) -> bool {
        let qp = match &mut self.queues.qps {
            OneOrMany::Many(qps) => &mut qps[index],
            OneOrMany::One(only) => {
                unlikely();
                only
            }
        };
        if !qp.has_room() {
            return false;
        }
        // SAFETY: see above.
        let posted = unsafe { qp.post_part(rest, len, imm, send) };
        self.check_post(index, posted);
        rest.split_off_front(len);
        true
    }

    #[inline(always)]
    fn try_post_on_single_qp(&mut self, extent: Extent, imm: ImmData, send: u8) -> bool {
        let OneOrMany::One(qp) = &mut self.queues.qps else { return false };
        if !qp.has_room() {
            return false;
        }
        // SAFETY: see above.
        let posted = unsafe { qp.post_only_part(extent, imm.with_size(extent.len), send) };
        self.check_post(0, posted);
        true
    }

    #[inline(always)]
    fn gather(&mut self, position: usize, Extent { source, target, lkey, rkey, len, .. }: Extent) {
        self.gathered.set(position, (source, lkey), (target, rkey), len);
    }

    #[inline(always)]
    fn try_post_gathered(&mut self, index: usize, count: u8, imm: ImmData, send: u8) -> bool {
        let qp = &mut self.queues.qps[index];
        if !qp.has_room_for_run(count) {
            return false;
        }
        // SAFETY: see above.
        let posted =
            unsafe { qp.post_run(&mut self.gathered, imm, SendCookie { send, ended: count, len: 0 }) };
        self.check_post(index, posted);
        true
    }

    fn fetch_credits(&mut self, bytes: Range<usize>) {
        // A receiver that lets nothing be fetched names no ring.
        if self.remote_ring.address != 0 {
            self.try_post_on_ring(Verb::Read, FETCHED_AT + bytes.start, bytes);
        }
    }
}

impl WatchedQps for QpSet {
    fn qp_count(&self) -> usize {
        self.queues.qps.len()
    }

    fn rail_count(&self) -> usize {
        self.queues.rails.len()
    }

    fn reading(&self, qp: usize) -> Reading {
        self.queues.qps[qp].reading()
    }

    fn watchdog(&self, qp: usize) -> &Watchdog {
        &self.queues.qps[qp].watchdog
    }

    fn watchdog_mut(&mut self, qp: usize) -> &mut Watchdog {
        &mut self.queues.qps[qp].watchdog
    }

    fn try_post_keepalive(&mut self, qp: usize) -> bool {
        let posted = self.queues.qps[qp].has_room().then(|| self.queues.qps[qp].post_keepalive());
        posted.map(|posted| self.check_post(qp, posted)).is_some()
    }
}

impl RecvQueues for QpSet {
    #[inline(always)]
    fn own_ring(&self) -> &Ring {
        self.shared_ring()
    }

    #[inline(always)]
    fn try_send_credits(&mut self, bytes: Range<usize>) -> bool {
        self.try_post_on_ring(Verb::Write, bytes.start, bytes)
    }

    fn replenish_recvs(&mut self) {
        if let Err(fault) = self.queues.qps.iter_mut().try_for_each(DataQp::replenish_recvs) {
            self.fault.note(fault);
        }
    }
}
