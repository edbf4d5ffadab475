//! The lanes of one epoch: posts the transfer machines' work, and keeps count of what each queue holds.

mod watch;

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::Arc;

use super::completion::{Completes, WrId};
use super::factory::ControlMem;
use super::fault::Fault;
use super::non_empty::NonEmpty;
use crate::comm::stats::RailStats;
use crate::control::message::RemoteBlock;
use crate::device::{ControlBlock, Nic};
use crate::transfer::Role;
use crate::transfer::credit::{FETCHED_AT, Ring};
use crate::transfer::receiver::RecvQueues;
use crate::transfer::sender::{ChunkLimits, SendCookie, SendQueues, Write};
use crate::transfer::watchdog::Watchdog;
use crate::verbs::{Completion, Cq, Operation, Qp, ReceiveBatch, SendRequest, Verb, opcode, status};

const POLL_BATCH: usize = 16;
/// Receives are posted again this many at a time.
const RESTOCK_BATCH: usize = 16;
const _: () = assert!(size_of::<Ring>() <= ControlBlock::LEN);

/// Room for what one poll finds.
pub(crate) struct Batch([MaybeUninit<Completion>; POLL_BATCH]);

impl Default for Batch {
    #[inline(always)]
    fn default() -> Self {
        Self([const { MaybeUninit::uninit() }; POLL_BATCH])
    }
}

pub struct QpSet {
    pub(crate) lanes: NonEmpty<DataQp>,
    /// One for each rail.
    pub(crate) cqs: NonEmpty<Arc<Cq>>,
    pub(crate) nics: Vec<Arc<Nic>>,
    /// The sender's credit ring, or the receiver's staging ring: its address and local key.
    ring: (u64, u32),
    _anchor: Arc<ControlMem>,
    pub(crate) remote_ring: RemoteBlock,
    pub(crate) cuts: ChunkLimits,
    /// The receives that each lane holds when it is fully stocked.
    pub(crate) notices: usize,
    /// Receives used up and not posted again, over all lanes.
    consumed: usize,
    /// Credits are signalled about twice in each round of their queue.
    signal_mask: u16,
    scratch: SendRequest,
    /// The first thing that went wrong, until the comm takes it.
    pub(crate) fault: Option<Fault>,
    /// One lane, and nothing amiss or unusual: calls may take the short way.
    pub(crate) is_plain: bool,
}

pub(crate) struct DataQp {
    pub qp: Qp,
    /// Counts of work requests, which wrap. `signalled` is `posted` as of the last signalled one.
    posted: u16,
    signalled: u16,
    acknowledged: u16,
    depth: u16,
    consumed: usize,
    receives: ReceiveBatch,
    watchdog: Watchdog,
    role: Role,
    /// The queue that touches this end's buffers has given a failed completion, so it has stopped.
    has_stopped: bool,
}

impl DataQp {
    pub fn new(qp: Qp, index: usize, depth: u32, role: Role) -> Self {
        let batch = if role == Role::Receiver { RESTOCK_BATCH } else { 1 };
        let receives = ReceiveBatch::new(WrId::of_receive(index).0, batch);
        let (depth, watchdog) = (depth as u16, Watchdog::default());
        Self {
            qp,
            posted: 0,
            signalled: 0,
            acknowledged: 0,
            depth,
            consumed: 0,
            receives,
            watchdog,
            role,
            has_stopped: false,
        }
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.posted.wrapping_sub(self.acknowledged) < self.depth
    }

    /// For a lane in the error state.
    pub fn is_drained(&self) -> bool {
        self.has_stopped || self.role == Role::Sender && self.posted == self.acknowledged
    }

    fn awaits_completion(&self) -> bool {
        self.signalled != self.acknowledged
    }
}

impl QpSet {
    pub(crate) fn new(
        lanes: Vec<DataQp>,
        cqs: Vec<Arc<Cq>>,
        nics: Vec<Arc<Nic>>,
        anchor: Arc<ControlMem>,
        notices: usize,
    ) -> Self {
        Self {
            is_plain: false,
            signal_mask: (1 << lanes[0].depth.div_ceil(2).ilog2()) - 1,
            lanes: NonEmpty::new(lanes),
            cqs: NonEmpty::new(cqs),
            nics,
            ring: (anchor.block.addr(), anchor.block.lkey()),
            _anchor: anchor,
            remote_ring: RemoteBlock::default(),
            cuts: ChunkLimits::NARROWEST,
            notices,
            consumed: 0,
            scratch: SendRequest::default(),
            fault: None,
        }
    }

    /// Hands what has completed to `machine`.
    pub(crate) fn poll<M: Completes>(&mut self, machine: &mut M, meters: &mut [RailStats]) {
        for (rail, stats) in meters.iter_mut().enumerate() {
            loop {
                let mut space = Batch::default();
                let batch = self.poll_rail(rail, &mut space);
                self.take::<false, M>(rail, batch, machine, |completion| {
                    stats.carried.add(M::carried(completion))
                });
                if batch.len() < POLL_BATCH {
                    break;
                }
            }
        }
    }

    /// The caller must count or take in all that this returns.
    #[inline(always)]
    pub(crate) fn poll_plain<'a>(&mut self, space: &'a mut Batch) -> &'a [Completion] {
        self.poll_rail(0, space)
    }

    #[inline(always)]
    pub(crate) fn take_plain(&mut self, batch: &[Completion], machine: &mut impl Completes) {
        self.take::<true, _>(0, batch, machine, |_| {});
    }

    #[inline(always)]
    fn poll_rail<'a>(&mut self, rail: usize, space: &'a mut Batch) -> &'a [Completion] {
        self.cqs[rail].poll(&mut space.0).unwrap_or_else(|code| {
            self.note_refusal("ibv_poll_cq", code, rail);
            &[]
        })
    }

    #[inline(always)]
    fn take<const ONE_LANE: bool, M: Completes>(
        &mut self,
        rail: usize,
        batch: &[Completion],
        machine: &mut M,
        mut count: impl FnMut(&Completion),
    ) {
        for completion in batch {
            if completion.status != status::SUCCESS {
                self.note_failure(completion, rail);
                continue;
            }
            let lane = if ONE_LANE { 0 } else { WrId(completion.wr_id).lane() };
            if M::TAKES_NOTICES && completion.opcode == opcode::RECV_WITH_IMM {
                self.count_notice(lane);
            } else {
                self.count_acknowledgement(lane, completion);
                if M::TAKES_NOTICES {
                    continue;
                }
            }
            count(completion);
            if let Err(violation) = machine.complete::<ONE_LANE>(completion) {
                self.note(Fault::Fatal(violation));
            }
        }
    }

    #[inline(always)]
    pub(crate) fn count_notice(&mut self, lane: usize) {
        self.lanes[lane].consumed += 1;
        self.consumed += 1;
    }

    #[inline(always)]
    pub(crate) fn count_acknowledgement(&mut self, lane: usize, completion: &Completion) {
        self.lanes[lane].acknowledged = WrId(completion.wr_id).posted();
    }

    /// Posts `operation`, after filling in its id. It is signalled if it has a receipt.
    #[inline(always)]
    fn post(&mut self, index: usize, mut operation: Operation, receipt: Option<SendCookie>) {
        let lane = &mut self.lanes[index];
        lane.posted = lane.posted.wrapping_add(1);
        if receipt.is_some() {
            lane.signalled = lane.posted;
        }
        operation.id = WrId::new(lane.posted, index, receipt.unwrap_or(WrId::NO_RECEIPT)).0;
        operation.signalled = receipt.is_some();
        operation.inline &= operation.len.wrapping_sub(1) < lane.qp.inline_limit();
        // SAFETY: the local bytes are the ring, to which the lanes are anchored, or a send's buffer, which was
        // checked against a registration that is not released until the send is delivered or the wire is fenced.
        let code = unsafe { lane.qp.post(&mut self.scratch, &operation) };
        if code != 0 {
            // Nothing may follow it: a later notice would vouch for these bytes too.
            lane.depth = 0;
            self.note_refusal("ibv_post_send", code, index);
        }
    }

    #[inline(always)]
    fn write_ring(&mut self, lane: usize, bytes: Range<usize>, signalled: bool) {
        let offset = bytes.start as u64;
        let operation = Operation {
            id: 0,
            verb: Verb::Write,
            local: (self.ring.0 + offset, self.ring.1),
            remote: (self.remote_ring.address.wrapping_add(offset), self.remote_ring.key),
            len: bytes.len() as u32,
            signalled,
            inline: true,
        };
        self.post(lane, operation, signalled.then_some(WrId::NO_RECEIPT));
    }

    /// Fills a new receiver's lanes with receives.
    pub(crate) fn stock(&mut self) -> Result<(), Fault> {
        (0..self.lanes.count()).for_each(|index| self.lanes[index].consumed = self.notices);
        self.restock();
        self.fault.take().map_or(Ok(()), Err)
    }

    #[inline(never)]
    fn restock(&mut self) {
        self.consumed = 0;
        for index in 0..self.lanes.count() {
            let lane = &mut self.lanes[index];
            let code = lane.qp.post_receives(&mut lane.receives, std::mem::take(&mut lane.consumed));
            if code != 0 {
                self.note_refusal("ibv_post_recv", code, index);
            }
        }
    }

    #[cold]
    fn note_refusal(&mut self, call: &str, code: i32, lane: usize) {
        let rail = lane % self.nics.len();
        self.note(Fault::of_call(call, code, rail as u8, &self.nics[rail].name));
    }

    /// Keeps track of how far a failing lane has drained.
    pub(crate) fn note_last_words(&mut self, completion: &Completion) {
        let id = WrId(completion.wr_id);
        let lane = &mut self.lanes[id.lane()];
        if completion.status != status::SUCCESS {
            lane.has_stopped |= lane.role == Role::Sender || id.is_receive();
        } else if completion.opcode != opcode::RECV_WITH_IMM {
            lane.acknowledged = id.posted();
        }
    }

    #[cold]
    fn note_failure(&mut self, completion: &Completion, rail: usize) {
        self.note_last_words(completion);
        // What is flushed after a failure adds nothing.
        if self.fault.is_none() || completion.status != status::FLUSHED {
            self.note(Fault::of_completion(completion, rail as u8, &self.nics[rail].name));
        }
    }

    /// The first fault stands, unless a fatal one follows it.
    #[cold]
    fn note(&mut self, fault: Fault) {
        self.is_plain = false;
        if matches!((&self.fault, &fault), (None, _) | (Some(Fault::Link(_)), Fault::Fatal(_))) {
            self.fault = Some(fault);
        }
    }

    #[inline(always)]
    fn shared_ring(&self) -> &Ring {
        // SAFETY: the anchor keeps the page alive. It is aligned and large enough, and it is only ever accessed
        // through these atomics and by the NIC.
        unsafe { &*(self.ring.0 as *const Ring) }
    }
}

impl SendQueues for QpSet {
    #[inline(always)]
    fn ring(&self) -> &Ring {
        self.shared_ring()
    }

    #[inline(always)]
    fn has_room(&self, lane: usize) -> bool {
        self.lanes[lane].has_room()
    }

    #[inline(always)]
    fn write(&mut self, lane: usize, write: &Write) {
        let operation = Operation {
            id: 0,
            verb: write.notice.map_or(Verb::Write, |notice| Verb::WriteWithImmediate(notice.0)),
            local: (write.source, write.source_key),
            remote: (write.target, write.target_key),
            len: write.len,
            signalled: false,
            inline: !write.on_gpu,
        };
        self.post(lane, operation, write.receipt);
    }

    fn fetch_credits(&mut self, bytes: Range<usize>) {
        // A receiver that lets nothing be fetched names no ring.
        if self.remote_ring.address == 0 {
            return;
        }
        let operation = Operation {
            id: 0,
            verb: Verb::Read,
            local: (self.ring.0 + (FETCHED_AT + bytes.start) as u64, self.ring.1),
            remote: (self.remote_ring.address.wrapping_add(bytes.start as u64), self.remote_ring.key),
            len: bytes.len() as u32,
            signalled: true,
            inline: false,
        };
        self.post(0, operation, Some(WrId::NO_RECEIPT));
    }
}

impl RecvQueues for QpSet {
    #[inline(always)]
    fn staging(&self) -> &Ring {
        self.shared_ring()
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.lanes[0].has_room()
    }

    #[inline(always)]
    fn expect_notices(&mut self, expected: usize) {
        if self.consumed + expected > self.notices {
            self.restock();
        }
    }

    #[inline(always)]
    fn send_credits(&mut self, bytes: Range<usize>, expected: usize) {
        self.expect_notices(expected);
        self.write_ring(0, bytes, self.lanes[0].posted & self.signal_mask == self.signal_mask);
        // After the credit, which the sender may be waiting for.
        if self.consumed >= RESTOCK_BATCH {
            self.restock();
        }
    }
}
