//! One of the QPs that carry a connection's messages and credits, with a count of what its queues hold.

use std::mem::MaybeUninit;

use super::completion::WrId;
use super::factory::Depths;
use super::fault::{Fault, QpLabel};
use crate::control::message::RemoteBlock;
use crate::transfer::imm_data::ImmData;
use crate::transfer::sender::{Extent, SendCookie, Write};
use crate::transfer::watchdog::{Reading, Watchdog};
use crate::transfer::{MAX_GROUP, Role};
use crate::verbs::{Operation, Qp, ReceiveBatch, SendChain, Verb, Wc, WriteList, status};

/// The receive work requests in one `ibv_post_recv`.
const RECV_BATCH: usize = 16;
/// The writes in one `ibv_post_send`.
const MAX_CHAIN: usize = MAX_GROUP;
/// With adaptive routing, a write's immediate has a work request of its own.
const MAX_WRS_PER_WRITE: usize = 2;

/// What every message touches comes first, to share a cache line.
#[repr(C)]
pub struct DataQp {
    /// Counts of send work requests, which wrap. `signalled` is `posted` as of the last signalled one.
    posted: u16,
    signalled: u16,
    acknowledged: u16,
    /// The send queue's depth, less what a write may need beyond one work request; 0 once a post was refused.
    max_in_flight: u16,
    /// Receive work requests that were used up and not posted again.
    used_recvs: u16,
    /// Its place among its connection's QPs.
    index: u8,
    /// The most that may travel with an immediate: adaptive routing spreads only writes without one.
    max_with_imm: u32,
    pub qp: Qp,
    pub label: QpLabel,
    /// The remote address and rkey for zero-length writes.
    pub empty_target: RemoteBlock,
    recvs: ReceiveBatch,
    pub watchdog: Watchdog,
    role: Role,
    /// The queue that touches this end's buffers has given a failed completion, so it has stopped.
    has_stopped: bool,
    /// Its retries have run out.
    pub has_timed_out: bool,
}

impl DataQp {
    /// A receiver's QP starts with all its receives still to be posted.
    pub fn new(qp: Qp, label: QpLabel, index: usize, role: Role, depths: Depths) -> Self {
        let (batch, used_recvs) = if role == Role::Receiver { (RECV_BATCH, depths.receives) } else { (1, 0) };
        Self {
            posted: 0,
            signalled: 0,
            acknowledged: 0,
            max_in_flight: depths.sends as u16
                - if role == Role::Sender { MAX_WRS_PER_WRITE as u16 - 1 } else { 0 },
            used_recvs: used_recvs as u16,
            index: index as u8,
            max_with_imm: u32::MAX,
            qp,
            label,
            empty_target: RemoteBlock::default(),
            recvs: ReceiveBatch::new(WrId::of_recv(index).0, batch),
            watchdog: Watchdog::default(),
            role,
            has_stopped: false,
            has_timed_out: false,
        }
    }

    /// Has writes of more than `threshold` bytes send them apart from their immediate.
    pub fn use_adaptive_routing(&mut self, threshold: u32) {
        self.max_with_imm = threshold;
    }

    /// Whether one more write or work request fits.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.posted.wrapping_sub(self.acknowledged) < self.max_in_flight
    }

    /// How many writes [`Self::post_writes`] may be given.
    #[inline(always)]
    pub fn room_for_writes(&self) -> usize {
        let free = self.max_in_flight.saturating_sub(self.posted.wrapping_sub(self.acknowledged));
        usize::from(free).div_ceil(MAX_WRS_PER_WRITE).min(MAX_CHAIN)
    }

    #[inline(always)]
    pub fn posted(&self) -> u16 {
        self.posted
    }

    pub fn acknowledged(&self) -> u16 {
        self.acknowledged
    }

    /// Posts the writes with one doorbell, and asks for a completion of each.
    ///
    /// # Safety
    /// Their sources stay registered until they have completed or the QP is fenced.
    #[inline(always)]
    pub unsafe fn post_writes(&mut self, writes: impl IntoIterator<Item = Write>) -> PostStatus {
        let mut space = [const { MaybeUninit::uninit() }; MAX_CHAIN * MAX_WRS_PER_WRITE];
        let mut chain = SendChain::new(&mut space);
        for write in writes {
            self.push_write(&mut chain, self.index, &write.extent, write.imm, write.cookie());
        }
        // SAFETY: the caller's promise.
        PostStatus(unsafe { self.qp.post_chain(chain) })
    }

    /// Posts the first `len` bytes of `rest` as a part of a send. It is apart from its caller's loop, so that each has all
    /// the registers. `imm` has no size yet.
    ///
    /// # Safety
    /// As for [`Self::post_writes`].
    #[inline(never)]
    pub unsafe fn post_part(&mut self, rest: &Extent, len: u32, imm: ImmData, send: u8) -> PostStatus {
        let (extent, imm) = (&Extent { len, ..*rest }, imm.with_size(len));
        let mut space = [const { MaybeUninit::uninit() }; MAX_WRS_PER_WRITE];
        let mut chain = SendChain::new(&mut space);
        self.push_write(
            &mut chain,
            self.index,
            extent,
            Some(imm),
            SendCookie { send, ended: 1, len: extent.len },
        );
        // SAFETY: the caller's promise.
        PostStatus(unsafe { self.qp.post_chain(chain) })
    }

    /// Posts all of a send on a connection's only QP.
    ///
    /// # Safety
    /// As for [`Self::post_writes`].
    #[inline(always)]
    pub unsafe fn post_only_part(&mut self, extent: Extent, imm: ImmData, send: u8) -> PostStatus {
        let mut space = [const { MaybeUninit::uninit() }; MAX_WRS_PER_WRITE];
        let mut chain = SendChain::new(&mut space);
        self.push_write(&mut chain, 0, &extent, Some(imm), SendCookie { send, ended: 1, len: 0 });
        // SAFETY: the caller's promise.
        PostStatus(unsafe { self.qp.post_chain(chain) })
    }

    #[inline(always)]
    fn push_write(
        &mut self,
        chain: &mut SendChain,
        index: u8,
        extent: &Extent,
        imm: Option<ImmData>,
        cookie: SendCookie,
    ) {
        let remote = (extent.target, extent.rkey);
        let request = chain.begin((extent.source, extent.lkey), remote, extent.len);
        let verb = imm.map_or(Verb::Write, |imm| Verb::WriteWithImmediate(imm.0));
        let id = |posted| WrId::new(verb, index, posted).with(cookie).0;
        if extent.len > self.max_with_imm && imm.is_some() {
            request.finish(WrId::new(Verb::Write, index, 0).0, Verb::Write, false, false);
            chain.push(&Operation { id: id(self.count_signalled(2)), remote, ..self.empty_write(verb) });
        } else if extent.len > self.qp.inline_limit() {
            request.finish(id(self.count_signalled(1)), verb, true, false);
        } else if extent.len > 0 {
            request.finish(id(self.count_signalled(1)), verb, true, !extent.on_gpu);
        } else {
            chain.push(&Operation { id: id(self.count_signalled(1)), ..self.empty_write(verb) });
        }
    }

    /// Counts work requests of which the last is signalled, and returns the new count.
    #[inline(always)]
    fn count_signalled(&mut self, requests: u16) -> u16 {
        self.posted = self.posted.wrapping_add(requests);
        self.signalled = self.posted;
        self.posted
    }

    /// Whether [`Self::post_run`] may be given this many writes.
    #[inline(always)]
    pub fn has_room_for_run(&self, count: u8) -> bool {
        self.posted.wrapping_sub(self.acknowledged) + u16::from(count) <= self.max_in_flight
    }

    /// Posts as many of `writes` as the cookie ends, and an empty write whose completion stands for them all.
    ///
    /// # Safety
    /// As for [`Self::post_writes`].
    #[inline(always)]
    pub unsafe fn post_run(
        &mut self,
        writes: &mut WriteList,
        imm: ImmData,
        cookie: SendCookie,
    ) -> PostStatus {
        let (mut space, verb) = ([MaybeUninit::uninit()], Verb::WriteWithImmediate(imm.0));
        let mut chain = SendChain::new(&mut space);
        let id =
            WrId::new(verb, self.index, self.count_signalled(u16::from(cookie.ended) + 1)).with(cookie).0;
        chain.push(&Operation { id, ..self.empty_write(verb) });
        let unsignalled = WrId::new(Verb::Write, self.index, 0).0;
        // SAFETY: the caller's promise.
        PostStatus(unsafe { self.qp.post_list(writes, cookie.ended.into(), unsignalled, chain) })
    }

    #[inline(always)]
    fn empty_write(&self, verb: Verb) -> Operation {
        let remote = (self.empty_target.address, self.empty_target.key);
        Operation { id: 0, verb, local: (0, 0), remote, len: 0, signalled: true, inline: false }
    }

    /// Posts one work request that is no part of a message, after filling in its id. `index` is this QP's.
    ///
    /// # Safety
    /// Its local bytes are in the control block that the QP holds.
    #[inline(always)]
    pub unsafe fn post_control(&mut self, index: u8, operation: Operation) -> PostStatus {
        self.posted = self.posted.wrapping_add(1);
        if operation.signalled {
            self.signalled = self.posted;
        }
        let mut space = [MaybeUninit::uninit()];
        let mut chain = SendChain::new(&mut space);
        let inline = operation.inline && operation.len <= self.qp.inline_limit();
        chain.push(&Operation { id: WrId::new(operation.verb, index, self.posted).0, inline, ..operation });
        // SAFETY: the caller's promise.
        PostStatus(unsafe { self.qp.post_chain(chain) })
    }

    /// Posts a signalled empty write, which the peer's NIC acknowledges even if its process is stopped.
    pub fn post_keepalive(&mut self) -> PostStatus {
        // SAFETY: it has no local bytes.
        unsafe { self.post_control(self.index, self.empty_write(Verb::Write)) }
    }

    /// Follows a refused post, of which a part may have been taken. No write may follow it: its immediate would vouch
    /// for bytes that were never posted.
    pub fn stop_posting(&mut self) {
        self.max_in_flight = 0;
    }

    #[inline(always)]
    pub fn replenish_recvs(&mut self) -> Result<(), Box<Fault>> {
        match self.qp.post_receives(&mut self.recvs, std::mem::take(&mut self.used_recvs) as usize) {
            0 => Ok(()),
            code => Err(Box::new(self.label.refusal("ibv_post_recv", code))),
        }
    }

    #[inline(always)]
    pub fn count_recv(&mut self) {
        self.used_recvs += 1;
    }

    #[inline(always)]
    pub fn count_acknowledgement(&mut self, id: WrId) {
        self.acknowledged = id.posted();
    }

    /// Keeps track of how far a failing QP has drained.
    pub fn track_drain(&mut self, completion: &Wc) {
        let id = WrId::of(completion);
        if !completion.is_success() {
            self.has_timed_out |= completion.status() == status::RETRY_EXCEEDED;
            self.has_stopped |= self.role == Role::Sender || id.is_recv();
        } else if completion.imm().is_none() {
            self.count_acknowledgement(id);
        }
    }

    /// Whether the NIC is done with a QP that is in the error state.
    pub fn is_drained(&self) -> bool {
        self.has_stopped || self.role == Role::Sender && self.posted == self.acknowledged
    }

    pub fn outstanding(&self) -> usize {
        self.posted.wrapping_sub(self.acknowledged).into()
    }

    pub fn awaits_completion(&self) -> bool {
        self.signalled != self.acknowledged
    }

    pub fn reading(&self) -> Reading {
        Reading {
            acknowledged: self.acknowledged,
            awaits_completion: self.awaits_completion(),
            has_unsignalled: self.posted != self.signalled,
        }
    }
}

/// What `ibv_post_send` returned: 0, or an error number after which [`DataQp::stop_posting`] must be called.
#[must_use]
pub struct PostStatus(pub i32);
