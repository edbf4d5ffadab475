//! The QPs of one epoch: posts a sender's or a receiver's work, hands it its completions, and keeps the first fault.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::completion::{CompletionSink, Traffic, WrId, has_imm};
use super::cq_cache::CqCache;
use super::data_qp::{DataQp, Refused};
use super::factory::QpFactory;
use super::fault::Fault;
use super::setup::{Queues, RetiredQps};
use crate::control::message::{EpochParams, QpSetInfo, RemoteBlock};
use crate::device::{ControlBlock, Nic};
use crate::error::{Error, Result};
use crate::transfer::credit::{FETCHED_AT, Ring};
use crate::transfer::receiver::RecvQueues;
use crate::transfer::sender::{SendQueues, Write};
use crate::transfer::watchdog::Finding;
use crate::transfer::{LINE, Role};
use crate::verbs::{Address, Completion, Operation, Verb, status};

/// The completions that one `ibv_poll_cq` may return.
const POLL_BATCH: usize = 16;
const _: () = assert!(size_of::<Ring>() <= ControlBlock::LEN);

#[repr(C)]
pub struct QpSet {
    /// The first thing that went wrong, until the comm takes it.
    fault: Option<Box<Fault>>,
    /// The sender's credit ring, or the receiver's staging ring.
    ring_address: u64,
    ring_lkey: u32,
    /// Credits are signalled about twice in each round of their queue.
    signal_mask: u16,
    remote_ring: RemoteBlock,
    queues: Queues,
    max_write: u32,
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
            fault: None,
            ring_address: queues.memory.block.addr(),
            ring_lkey: queues.memory.block.lkey(),
            signal_mask: (1 << queues.depths.sends.div_ceil(2).ilog2()) - 1,
            remote_ring: RemoteBlock::default(),
            queues,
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
    pub fn stop(self) -> (Vec<Completion>, RetiredQps) {
        self.queues.stop()
    }

    /// The longest write that both ends take, in whole lines.
    pub fn max_write(&self) -> u32 {
        self.max_write
    }

    pub fn recv_depth(&self) -> usize {
        self.queues.depths.receives as usize
    }

    pub fn qp_count(&self) -> usize {
        self.queues.qps.count()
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
        if self.queues.rails.count() == 1 {
            self.poll_rail::<true, _>(0, sink)
        } else if self.poll_rails(sink) {
            Polled::All
        } else {
            Polled::Nothing
        }
    }

    /// Returns whether anything had completed. It empties each CQ, or a rail with more than one batch would seem slow.
    #[inline(never)]
    fn poll_rails(&mut self, sink: &mut impl CompletionSink) -> bool {
        sink.begin_poll();
        let (mut rail, mut found) = (0, false);
        while rail < self.queues.rails.count() {
            let polled = self.poll_rail::<false, _>(rail, sink);
            found |= polled != Polled::Nothing;
            rail += usize::from(polled != Polled::Batch);
        }
        found
    }

    #[inline(always)]
    fn poll_rail<const ONE_RAIL: bool, S: CompletionSink>(&mut self, rail: usize, sink: &mut S) -> Polled {
        let mut space = [const { MaybeUninit::uninit() }; POLL_BATCH];
        match self.queues.rails[rail].cq.poll(&mut space) {
            Ok([]) => Polled::Nothing,
            // A caller that spins finds completions one at a time.
            Ok([only]) => {
                self.apply::<ONE_RAIL, S>(rail, only, sink);
                Polled::All
            }
            Ok(batch) => {
                self.apply_batch::<ONE_RAIL, S>(rail, batch, sink);
                if batch.len() < POLL_BATCH { Polled::All } else { Polled::Batch }
            }
            Err(code) => {
                self.note_refusal("ibv_poll_cq", rail, code);
                Polled::Nothing
            }
        }
    }

    #[inline(never)]
    fn apply_batch<const ONE_RAIL: bool, S: CompletionSink>(
        &mut self,
        rail: usize,
        batch: &[Completion],
        sink: &mut S,
    ) {
        for completion in batch {
            self.apply::<ONE_RAIL, S>(rail, completion, sink);
        }
    }

    #[inline(always)]
    fn apply<const ONE_RAIL: bool, S: CompletionSink>(
        &mut self,
        rail: usize,
        completion: &Completion,
        sink: &mut S,
    ) {
        if completion.status != status::SUCCESS {
            return self.note_failure(completion);
        }
        let id = WrId(completion.wr_id);
        let qp = &mut self.queues.qps[id.qp()];
        match S::ROLE {
            Role::Sender => qp.count_acknowledgement(id),
            Role::Receiver if has_imm(completion) => qp.count_recv(),
            Role::Receiver => return qp.count_acknowledgement(id),
        }
        if !ONE_RAIL {
            sink.count(rail, id, completion, &mut self.queues.rails[rail].traffic);
        }
        if let Err(violation) = sink.complete(id, completion) {
            self.note_violation(violation);
        }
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
        for index in 0..self.qp_count() {
            if self.queues.qps[index].has_room() {
                self.post_keepalive(index);
            }
        }
    }

    /// Posts the keepalives that are due. Returns a rail that has stalled.
    pub fn watch(&mut self, waits_for_peer: bool, now: Instant, stall: Duration) -> Option<u8> {
        let mut stalled = None;
        for index in 0..self.qp_count() {
            match self.queues.qps[index].check_watchdog(waits_for_peer, now, stall) {
                Finding::Fine => {}
                Finding::KeepaliveDue => self.post_keepalive(index),
                Finding::Stalled => stalled = Some(self.queues.qps[index].label.rail),
            }
        }
        stalled
    }

    fn post_keepalive(&mut self, index: usize) {
        let posted = self.queues.qps[index].post_keepalive(index);
        self.check_post(index, posted);
    }

    /// Writes or reads `len` bytes of the rings on QP 0.
    #[inline(always)]
    fn post_on_ring(&mut self, verb: Verb, local_offset: usize, remote: Range<usize>, signalled: bool) {
        let operation = Operation {
            id: 0,
            verb,
            local: (self.ring_address + local_offset as u64, self.ring_lkey),
            remote: (self.remote_ring.address.wrapping_add(remote.start as u64), self.remote_ring.key),
            len: remote.len() as u32,
            signalled,
            inline: matches!(verb, Verb::Write),
        };
        // SAFETY: the local bytes are in the ring, which is in the control block.
        let posted = unsafe { self.queues.qps[0].post_control(0, operation) };
        self.check_post(0, posted);
    }

    #[inline(always)]
    fn check_post(&mut self, qp: usize, posted: Result<(), Refused>) {
        if let Err(Refused(code)) = posted {
            self.note_refusal("ibv_post_send", qp, code);
        }
    }

    /// QP `n` is also the first on rail `n`.
    #[cold]
    #[inline(never)]
    fn note_refusal(&mut self, call: &str, qp: usize, code: i32) {
        self.note(self.queues.qps[qp].label.refusal(call, code));
    }

    #[cold]
    #[inline(never)]
    fn note_failure(&mut self, completion: &Completion) {
        let qp = &mut self.queues.qps[WrId(completion.wr_id).qp()];
        qp.track_drain(completion);
        // What is flushed after a failure adds nothing.
        if self.fault.is_none() || completion.status != status::FLUSHED {
            let fault = qp.label.failure(completion);
            self.note(fault);
        }
    }

    #[cold]
    #[inline(never)]
    fn note_violation(&mut self, violation: Error) {
        self.note(Fault::Fatal(violation));
    }

    /// The first fault stands, unless a fatal one follows it.
    #[cold]
    #[inline(never)]
    fn note(&mut self, fault: Fault) {
        if matches!((self.fault.as_deref(), &fault), (None, _) | (Some(Fault::Path(_)), Fault::Fatal(_))) {
            self.fault = Some(Box::new(fault));
        }
    }

    #[inline(always)]
    pub fn has_fault(&self) -> bool {
        self.fault.is_some()
    }

    pub fn take_fault(&mut self) -> Option<Fault> {
        self.fault.take().map(|fault| *fault)
    }

    #[inline(always)]
    fn shared_ring(&self) -> &Ring {
        // SAFETY: `queues` keeps the page alive. It is aligned and large enough, and it is only ever accessed
        // through these atomics and by the NIC.
        unsafe { &*(self.ring_address as *const Ring) }
    }
}

impl SendQueues for QpSet {
    #[inline(always)]
    fn ring(&self) -> &Ring {
        self.shared_ring()
    }

    #[inline(always)]
    fn room(&self, qp: usize) -> usize {
        self.queues.qps[qp].room_for_writes()
    }

    #[inline(always)]
    fn has_room(&self, qp: usize) -> bool {
        self.queues.qps[qp].has_room()
    }

    #[inline(always)]
    fn post(&mut self, qp: usize, writes: impl IntoIterator<Item = Write>) {
        // SAFETY: a send's buffer was checked against a registration, which is not released until the send is
        // delivered or the QPs are fenced.
        let posted = unsafe { self.queues.qps[qp].post_writes(qp, writes) };
        self.check_post(qp, posted);
    }

    fn fetch_credits(&mut self, bytes: Range<usize>) {
        // A receiver that lets nothing be fetched names no ring.
        if self.remote_ring.address != 0 {
            self.post_on_ring(Verb::Read, FETCHED_AT + bytes.start, bytes, true);
        }
    }
}

impl RecvQueues for QpSet {
    #[inline(always)]
    fn staging(&self) -> &Ring {
        self.shared_ring()
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.queues.qps[0].has_room()
    }

    #[inline(always)]
    fn send_credits(&mut self, bytes: Range<usize>) {
        let signalled = self.queues.qps[0].posted().wrapping_add(1) & self.signal_mask == 0;
        self.post_on_ring(Verb::Write, bytes.start, bytes, signalled);
    }

    fn replenish_recvs(&mut self) {
        for index in 0..self.qp_count() {
            if let Err(fault) = self.queues.qps[index].replenish_recvs() {
                self.note(fault);
            }
        }
    }
}
