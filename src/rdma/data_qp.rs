//! One of the QPs that carry a connection's messages and credits, with a count of what its queues hold.

use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use super::completion::{WrId, has_imm};
use super::factory::Depths;
use super::fault::{Fault, QpLabel};
use crate::control::message::RemoteBlock;
use crate::transfer::sender::Write;
use crate::transfer::watchdog::{Finding, Reading, Watchdog};
use crate::transfer::{LINE, MAX_GROUP, Role};
use crate::verbs::{Completion, Operation, Qp, ReceiveBatch, SendChain, Verb, status};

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
    used_recvs: u32,
    /// The most that may travel with an immediate: adaptive routing spreads only writes without one.
    max_with_imm: u32,
    pub qp: Qp,
    pub label: QpLabel,
    /// The remote address and rkey for zero-length writes.
    pub empty_target: RemoteBlock,
    recvs: ReceiveBatch,
    watchdog: Watchdog,
    role: Role,
    /// The queue that touches this end's buffers has given a failed completion, so it has stopped.
    has_stopped: bool,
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
            used_recvs,
            max_with_imm: u32::MAX,
            qp,
            label,
            empty_target: RemoteBlock::default(),
            recvs: ReceiveBatch::new(WrId::of_recv(index).0, batch),
            watchdog: Watchdog::default(),
            role,
            has_stopped: false,
        }
    }

    /// Has writes of more than `threshold` bytes send their whole lines apart from their immediate.
    pub fn use_adaptive_routing(&mut self, threshold: u32) {
        self.max_with_imm = threshold.max(LINE - 1);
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

    /// Posts the writes with one doorbell, and asks for a completion of each. `index` is this QP's.
    ///
    /// # Safety
    /// Their sources stay registered until they have completed or the QP is fenced.
    #[inline(always)]
    pub unsafe fn post_writes(
        &mut self,
        index: usize,
        writes: impl IntoIterator<Item = Write>,
    ) -> Result<(), Refused> {
        let mut space = [const { MaybeUninit::uninit() }; MAX_CHAIN * MAX_WRS_PER_WRITE];
        let (mut chain, mut posted) = (SendChain::new(&mut space), self.posted);
        for write in writes {
            let verb = write.imm.map_or(Verb::Write, |imm| Verb::WriteWithImmediate(imm.0));
            let id = |posted| WrId::new(verb, index, posted).with(write.cookie()).0;
            let (local, remote) = ((write.source, write.lkey), (write.target, write.rkey));
            let whole =
                Operation { id: 0, verb, local, remote, len: write.len, signalled: true, inline: false };
            if write.len > self.max_with_imm && write.imm.is_some() {
                let (lines, rest) = (write.len / LINE * LINE, write.len % LINE);
                let unsignalled = WrId::new(Verb::Write, index, 0).0;
                chain.push(&Operation {
                    id: unsignalled,
                    verb: Verb::Write,
                    len: lines,
                    signalled: false,
                    ..whole
                });
                posted = posted.wrapping_add(2);
                if rest == 0 {
                    // It names the buffer's start, since the end may lie outside the registration.
                    chain.push(&Operation { id: id(posted), len: 0, ..whole });
                } else {
                    let after = |(address, key): (u64, u32)| (address.wrapping_add(lines.into()), key);
                    chain.push(&Operation {
                        id: id(posted),
                        local: after(local),
                        remote: after(remote),
                        len: rest,
                        ..whole
                    });
                }
            } else if write.len > self.qp.inline_limit() {
                posted = posted.wrapping_add(1);
                chain.push(&Operation { id: id(posted), ..whole });
            } else if write.len == 0 {
                posted = posted.wrapping_add(1);
                let RemoteBlock { address, key } = self.empty_target;
                chain.push(&Operation { id: id(posted), remote: (address, key), ..whole });
            } else {
                posted = posted.wrapping_add(1);
                chain.push(&Operation { id: id(posted), inline: !write.on_gpu, ..whole });
            }
        }
        (self.posted, self.signalled) = (posted, posted);
        // SAFETY: the caller's promise.
        unsafe { self.ring_doorbell(chain) }
    }

    /// Posts one work request that is no part of a message, after filling in its id. `index` is this QP's.
    ///
    /// # Safety
    /// Its local bytes are in the control block that the QP holds.
    #[inline(always)]
    pub unsafe fn post_control(&mut self, index: usize, operation: Operation) -> Result<(), Refused> {
        self.posted = self.posted.wrapping_add(1);
        if operation.signalled {
            self.signalled = self.posted;
        }
        let mut space = [MaybeUninit::uninit()];
        let mut chain = SendChain::new(&mut space);
        let inline = operation.inline && operation.len <= self.qp.inline_limit();
        chain.push(&Operation { id: WrId::new(operation.verb, index, self.posted).0, inline, ..operation });
        // SAFETY: the caller's promise.
        unsafe { self.ring_doorbell(chain) }
    }

    /// Posts a signalled empty write, which the peer's NIC acknowledges even if its process is stopped.
    pub fn post_keepalive(&mut self, index: usize) -> Result<(), Refused> {
        let remote = (self.empty_target.address, self.empty_target.key);
        let empty = Operation {
            id: 0,
            verb: Verb::Write,
            local: (0, 0),
            remote,
            len: 0,
            signalled: true,
            inline: false,
        };
        // SAFETY: it has no local bytes.
        unsafe { self.post_control(index, empty) }
    }

    #[inline(always)]
    unsafe fn ring_doorbell(&mut self, chain: SendChain) -> Result<(), Refused> {
        // SAFETY: the caller's promise.
        match unsafe { self.qp.post_chain(chain) } {
            0 => Ok(()),
            code => {
                // No write may follow: its immediate would vouch for bytes that were never posted.
                self.max_in_flight = 0;
                Err(Refused(code))
            }
        }
    }

    pub fn replenish_recvs(&mut self) -> Result<(), Fault> {
        match self.qp.post_receives(&mut self.recvs, std::mem::take(&mut self.used_recvs) as usize) {
            0 => Ok(()),
            code => Err(self.label.refusal("ibv_post_recv", code)),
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
    pub fn track_drain(&mut self, completion: &Completion) {
        let id = WrId(completion.wr_id);
        if completion.status != status::SUCCESS {
            self.has_stopped |= self.role == Role::Sender || id.is_recv();
        } else if !has_imm(completion) {
            self.count_acknowledgement(id);
        }
    }

    /// Whether the NIC is done with a QP that is in the error state.
    pub fn is_drained(&self) -> bool {
        self.has_stopped || self.role == Role::Sender && self.posted == self.acknowledged
    }

    pub fn awaits_completion(&self) -> bool {
        self.signalled != self.acknowledged
    }

    pub fn check_watchdog(&mut self, waits_for_peer: bool, now: Instant, stall: Duration) -> Finding {
        let reading = Reading {
            acknowledged: self.acknowledged,
            awaits_completion: self.awaits_completion(),
            has_unsignalled: self.posted != self.signalled,
            waits_for_peer,
        };
        self.watchdog.check(reading, now, stall)
    }
}

/// The error number of `ibv_post_send`.
pub struct Refused(pub i32);
