//! Completion queues.
//!
//! Send completions are pushed by this process. Receive completions are gathered from the QPs' rings
//! in the arena, where requesters leave them and ring the CQ's doorbell.

use std::collections::{BTreeMap, VecDeque};
use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use libc::{EINVAL, EOVERFLOW};
use rdma_sys::{ibv_cq, ibv_wc, ibv_wc_flags, ibv_wc_opcode, ibv_wc_status};
use softverbs_control::Verb;

use crate::arena::{Arena, COUNT_MASK};
use crate::events::{AsyncEvent, CQ_ERR};
use crate::node::device::{Context, Users};
use crate::{CStruct, Result, Zeroed, lock, require};

#[repr(C)]
pub struct Cq {
    raw: CStruct<ibv_cq>,
    pub context: Arc<Context>,
    pub index: u32,
    pub users: Users,
    capacity: usize,
    /// Lets an empty poll go without the lock.
    has_news: AtomicBool,
    inner: Mutex<Inner>,
}

struct Queue {
    completions: VecDeque<Completion>,
    overrun: bool,
}

struct Inner {
    queue: Queue,
    /// How many receives of each QP have been gathered, by doorbell bit and QP number.
    gathered: BTreeMap<(u32, u32), u32>,
}

pub struct Completion {
    pub wr_id: u64,
    pub qpn: u32,
    pub status: u32,
    pub opcode: u32,
    pub len: u32,
    pub immediate: u32,
    /// The count of its queue's requests that polling this completion frees.
    pub frees: u32,
}

/// The bit that announces a QP's receives.
pub fn doorbell_bit(qpn: u32) -> u32 {
    qpn % u64::BITS
}

impl Cq {
    pub fn create(context: Arc<Context>, entries: i32, cq_context: *mut libc::c_void) -> Result<*mut ibv_cq> {
        let nic = context.nic;
        nic.call_alive(Verb::CreateCq)?;
        context.association.require()?;
        require(entries > 0 && entries as u32 <= nic.spec.max_cqe, EINVAL)?;
        let mut objects = lock(&nic.node.objects);
        nic.cqs.require_below(nic.spec.max_cq)?;
        let index = objects.cq_indices.take()?;
        nic.cqs.add();
        context.users.add();
        let raw = ibv_cq {
            context: context.pointer(),
            cq_context,
            handle: index,
            cqe: entries,
            ..Zeroed::zeroed()
        };
        let capacity = entries as usize;
        let queue = Queue { completions: VecDeque::with_capacity(capacity), overrun: false };
        let inner = Inner { queue, gathered: BTreeMap::new() };
        let (users, has_news) = Default::default();
        let cq =
            Self { raw: CStruct::new(raw), context, index, users, capacity, has_news, inner: inner.into() };
        Ok(Arc::into_raw(Arc::new(cq)) as *mut _)
    }

    pub fn release(&self) -> Result<()> {
        let nic = self.context.nic;
        nic.call(Verb::DestroyCq)?;
        self.users.require_none()?;
        self.context.events.retire(self.pointer() as usize);
        lock(&nic.node.objects).cq_indices.release(self.index);
        nic.cqs.remove();
        self.context.users.remove();
        Ok(())
    }

    pub fn pointer(&self) -> *mut ibv_cq {
        self.raw.get()
    }

    pub fn poll(&self, out: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
        self.context.nic.call(Verb::PollCq)?;
        if self.doorbell().load(Relaxed) == 0 && !self.has_news.load(Acquire) {
            return Ok(0);
        }
        let mut inner = lock(&self.inner);
        self.gather(&mut inner, 0);
        require(!inner.queue.overrun, EOVERFLOW)?;
        let count = out.len().min(inner.queue.completions.len());
        for (slot, completion) in out.iter_mut().zip(inner.queue.completions.drain(..count)) {
            let qp = self.arena().qp(completion.qpn);
            let freed = if completion.is_receive() { &qp.receives_freed } else { &qp.sends_freed };
            freed.store(completion.frees, Release);
            let wc = slot.write(completion.to_wc());
            if self.context.nic.spec.garbles_completions {
                completion.garble(wc);
            }
        }
        self.has_news.store(!inner.queue.completions.is_empty(), Release);
        Ok(count)
    }

    pub fn push(&self, completion: Completion) {
        self.append(&mut lock(&self.inner).queue, completion);
    }

    /// Starts gathering the receives of a QP whose queues are empty.
    pub fn watch(&self, qpn: u32) {
        lock(&self.inner).gathered.insert((doorbell_bit(qpn), qpn), 0);
    }

    /// Stops gathering the receives of a QP.
    pub fn unwatch(&self, qpn: u32) {
        lock(&self.inner).gathered.remove(&(doorbell_bit(qpn), qpn));
    }

    /// Drops the unpolled completions of a QP, as mlx5 does.
    pub fn forget(&self, qpn: u32) {
        lock(&self.inner).queue.completions.retain(|completion| completion.qpn != qpn);
    }

    /// Completes the receives of a closed QP: the consumed ones, then up to `limit` others as flushed.
    pub fn flush_receives(&self, qpn: u32, limit: u32) {
        let mut inner = lock(&self.inner);
        self.gather(&mut inner, 1 << doorbell_bit(qpn));
        let Inner { queue, gathered } = &mut *inner;
        if let Some(gathered) = gathered.get_mut(&(doorbell_bit(qpn), qpn)) {
            let posted = self.arena().qp(qpn).receives_posted.load(Relaxed);
            let until = (*gathered + limit.min(posted.wrapping_sub(*gathered) & COUNT_MASK)) & COUNT_MASK;
            self.complete_receives(queue, qpn, gathered, until, ibv_wc_status::IBV_WC_WR_FLUSH_ERR);
        }
    }

    fn gather(&self, inner: &mut Inner, also: u64) {
        let Inner { queue, gathered } = inner;
        let mut bits = also | self.doorbell().swap(0, SeqCst);
        while bits != 0 {
            let bit = bits.trailing_zeros();
            bits &= bits - 1;
            for (&(_, qpn), gathered) in gathered.range_mut((bit, 0)..(bit + 1, 0)) {
                let consumed = self.arena().qp(qpn).gate().receives_consumed();
                // Flushing takes the count past what was consumed.
                if consumed.wrapping_sub(*gathered) & COUNT_MASK <= COUNT_MASK / 2 {
                    self.complete_receives(queue, qpn, gathered, consumed, ibv_wc_status::IBV_WC_SUCCESS);
                }
            }
        }
    }

    fn complete_receives(&self, queue: &mut Queue, qpn: u32, gathered: &mut u32, until: u32, status: u32) {
        while *gathered != until {
            let receive = self.arena().receive(self.arena().qp(qpn), *gathered);
            *gathered = (*gathered + 1) & COUNT_MASK;
            let completion = Completion {
                wr_id: receive.wr_id.load(Relaxed),
                qpn,
                status,
                opcode: ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM,
                len: receive.len.load(Relaxed),
                immediate: receive.immediate.load(Relaxed),
                frees: *gathered,
            };
            self.append(queue, completion);
        }
    }

    fn append(&self, queue: &mut Queue, completion: Completion) {
        if completion.status != ibv_wc_status::IBV_WC_SUCCESS && self.context.association.is_torn_down() {
            return;
        }
        if queue.completions.is_empty() {
            // Starting over at the front keeps a deep, idle queue out of resident memory.
            queue.completions.clear();
        }
        if queue.completions.len() < self.capacity {
            queue.completions.push_back(completion);
        } else if !std::mem::replace(&mut queue.overrun, true) {
            self.context.events.push(AsyncEvent { element: self.pointer() as usize, kind: CQ_ERR.into() });
        }
        self.has_news.store(true, Release);
    }

    fn arena(&self) -> &Arena {
        self.context.nic.node.arena()
    }

    fn doorbell(&self) -> &AtomicU64 {
        &self.arena().doorbells[self.index as usize].0
    }
}

impl Completion {
    fn is_receive(&self) -> bool {
        self.opcode & ibv_wc_opcode::IBV_WC_RECV != 0
    }

    fn to_wc(&self) -> ibv_wc {
        let mut wc = ibv_wc { wr_id: self.wr_id, status: self.status, qp_num: self.qpn, ..Zeroed::zeroed() };
        // Verbs leaves the other fields of a failed completion undefined, so nobody may lean on them.
        if self.status == ibv_wc_status::IBV_WC_SUCCESS {
            wc.opcode = self.opcode;
            wc.byte_len = self.len;
            wc.imm_data_invalidated_rkey_union.imm_data = self.immediate;
            wc.wc_flags = if self.is_receive() { ibv_wc_flags::IBV_WC_WITH_IMM.0 } else { 0 };
        }
        wc
    }

    /// Makes it look like a receive wherever verbs allows, so that a reader of undefined fields goes wrong.
    #[cold]
    fn garble(&self, wc: &mut ibv_wc) {
        const NONSENSE: u32 = 0x5a5a_5a5a;
        let is_success = self.status == ibv_wc_status::IBV_WC_SUCCESS;
        wc.byte_len = NONSENSE;
        if is_success {
            wc.vendor_err = NONSENSE;
        } else {
            (wc.opcode, wc.wc_flags) =
                (ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM, ibv_wc_flags::IBV_WC_WITH_IMM.0);
        }
        if !is_success || !self.is_receive() {
            wc.imm_data_invalidated_rkey_union.imm_data = NONSENSE;
        }
    }
}
