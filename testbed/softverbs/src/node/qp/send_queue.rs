//! A QP's send queue: posting, order, completions and retry timers.

mod schedule;
mod transfer;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use libc::{EINVAL, ENOMEM};
use rdma_sys::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_RTS};
use rdma_sys::ibv_wc_status::{
    IBV_WC_RETRY_EXC_ERR, IBV_WC_RNR_RETRY_EXC_ERR, IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR,
};
use rdma_sys::{ibv_qp_attr, ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wc_opcode, ibv_wr_opcode};
use softverbs_control::{Opcode, WorkRecord};

use self::schedule::{Schedule, Transit, after_timeouts};
use self::transfer::{Attempt, AttemptError};
use crate::node::cq::Completion;
use crate::node::device::MAX_SGE;
use crate::node::qp::{Qp, State};
use crate::node::route::{Address, Route, now_ns};
use crate::peer::Peer;
use crate::random::hash;
use crate::{Result, lock, require};

/// The longest that the engine leaves a QP on a shaped route alone. A further post does not wake it.
const MAX_SHAPED_PAUSE: Duration = Duration::from_millis(4);

pub struct Work {
    pub opcode: Opcode,
    pub len: u64,
    pub remote_address: u64,
    pub rkey: u32,
    pub immediate: u32,
    pub inline: bool,
    pub forced_status: Option<u32>,
    segments: [ibv_sge; MAX_SGE],
    segment_count: usize,
    /// Inline data is copied only if it outstays the call that posted it.
    inline_copy: Option<Box<[u8]>>,
    wr_id: u64,
    number: u32,
    signalled: bool,
    /// It counts only on a shaped route.
    transit: Transit,
    /// It has landed, and its acknowledgement is on a route that works.
    is_answered: bool,
}

#[derive(Default)]
pub struct SendQueue {
    psn: u32,
    posted: u32,
    pending: VecDeque<Work>,
    /// How many of the pending requests have landed without being acknowledged.
    landed: usize,
    route: Route,
    peer: Option<Arc<Peer>>,
    schedule: Schedule,
    /// On a shaped route: when the next burst, landing or acknowledgement is due.
    next_event_ns: u64,
    silent_since_ns: Option<u64>,
    refused_since_ns: Option<u64>,
}

impl Qp {
    /// # Safety
    /// The request's scatter list, and its data if inline, must be readable.
    pub unsafe fn post_send(&self, state: &mut State, request: &ibv_send_wr) -> Result<()> {
        require(matches!(state.attributes.qp_state, IBV_QPS_RTS | IBV_QPS_ERR), EINVAL)?;
        let sends = &mut state.sends;
        require(
            sends.posted.wrapping_sub(self.slot().sends_freed.load(Acquire)) < self.capacity.max_send_wr,
            ENOMEM,
        )?;
        // SAFETY: by the caller's promise.
        let mut work = unsafe { Work::new(self, request, sends.posted.wrapping_add(1)) }?;
        work.forced_status = self.nic().node.process.faults.work(|| work.record(self));
        require(work.forced_status != Some(softverbs_control::WorkFault::REFUSED), ENOMEM)?;
        sends.posted = work.number;
        sends.pending.push_back(work);
        if self.advance(state) {
            if let Some(work) = state.sends.pending.back_mut().filter(|work| work.inline) {
                // SAFETY: by the caller's promise.
                unsafe { work.keep_inline_data() };
            }
            if !std::mem::replace(&mut state.listed, true) {
                lock(&self.nic().node.held).push(self.this.clone());
                self.nic().node.local.member.wake();
            }
        }
        Ok(())
    }

    /// The engine's attempt at held work. If some is still held, returns how soon the next is worth making.
    pub fn retry(&self) -> Option<Duration> {
        let state = &mut *lock(&self.state);
        state.listed = self.advance(state);
        state.listed.then(|| match state.sends.silent_since_ns {
            // A hundred processes whose work gets no answer must not take a whole core.
            Some(since) => Duration::from_nanos(now_ns().saturating_sub(since)) / 8,
            None => {
                Duration::from_nanos(state.sends.next_event_ns.saturating_sub(now_ns())).min(MAX_SHAPED_PAUSE)
            }
        })
    }

    fn advance(&self, state: &mut State) -> bool {
        if state.attributes.qp_state == IBV_QPS_ERR {
            state.sends.flush(self);
        } else if !state.sends.pending.is_empty()
            && let Err(status) = state.sends.run(self, &state.attributes, &state.address)
        {
            state.sends.complete_first(self, status);
            self.enter_error(state);
        }
        !state.sends.pending.is_empty()
    }
}

impl SendQueue {
    pub fn new() -> Self {
        // Room for the usual case, so that an unhindered post never allocates.
        Self { pending: VecDeque::with_capacity(1), ..Self::default() }
    }

    pub fn start(&mut self, qp: &Qp, psn: u32) {
        self.psn = psn;
        self.schedule = Schedule::seeded(hash(&[qp.nic().node.dir.topology.seed, qp.qpn.into()]));
    }

    pub fn flush(&mut self, qp: &Qp) {
        while !self.pending.is_empty() {
            self.complete_first(qp, IBV_WC_WR_FLUSH_ERR);
        }
    }

    /// Carries out all that can go now. An error is the status of the first pending request.
    fn run(&mut self, qp: &Qp, attributes: &ibv_qp_attr, address: &Address) -> std::result::Result<(), u32> {
        self.refresh(qp, attributes, address);
        // On an unshaped route every time has come.
        let mut now = u64::MAX;
        self.next_event_ns = 0;
        if let Some(shaping) = &self.route.shaping {
            now = now_ns();
            self.next_event_ns = self.schedule.advance(&mut self.pending, shaping, attributes, now);
        }
        let error = self.carry_out_due(qp, now);
        let Some(first) = self.pending.front() else { return Ok(()) };
        if self.route.shaping.is_some() {
            if first.transit.has_expired(now) {
                return Err(IBV_WC_RETRY_EXC_ERR);
            }
            let lands_ns = self.pending.get(self.landed).map_or(u64::MAX, |work| work.transit.lands_ns);
            self.next_event_ns = self.next_event_ns.min(lands_ns).min(first.transit.acknowledged_ns);
        }
        // Whatever holds a later request, the first one is waiting for its acknowledgement.
        let error =
            if self.landed > 0 { (!first.is_answered).then_some(AttemptError::Silence) } else { error };
        error.map_or(Ok(()), |error| self.wait_to_retry(error, attributes))
    }

    /// Lands and completes the requests whose time has come. Returns what holds the next one, if it is not time.
    fn carry_out_due(&mut self, qp: &Qp, now: u64) -> Option<AttemptError> {
        loop {
            let attempt = Attempt { qp, route: &self.route, peer: self.peer.as_deref(), psn: self.psn };
            let first = self.pending.front()?;
            if self.landed > 0
                && first.transit.acknowledged_ns <= now
                && (first.is_answered || attempt.is_acknowledged())
            {
                self.complete_first(qp, IBV_WC_SUCCESS);
                continue;
            }
            let work = self.pending.get_mut(self.landed).filter(|work| work.transit.lands_ns <= now)?;
            match attempt.carry_out(work) {
                Ok(next_psn) => (self.psn, work.is_answered) = (next_psn, !self.route.acks_lost),
                Err(error) => {
                    // It is reported after the earlier requests, and a second attempt would find the responder gone.
                    if let AttemptError::Failure(status) = error {
                        work.forced_status = Some(status);
                    }
                    return Some(error);
                }
            }
            self.landed += 1;
        }
    }

    fn refresh(&mut self, qp: &Qp, attributes: &ibv_qp_attr, address: &Address) {
        let node = qp.nic().node;
        if self.peer.is_none() {
            self.peer = node.owner_of(attributes.dest_qp_num);
        }
        let responder = self.peer.as_ref().filter(|_| node.dir.topology.spines != 0);
        let ack_port = responder.map_or(0, |peer| peer.udp_port(attributes.dest_qp_num));
        if !self.route.is_current(node.shared(), ack_port) {
            let old = std::mem::replace(&mut self.route, Route::find(node, address, ack_port));
            if old.shaping != self.route.shaping {
                self.schedule.restart(&mut self.pending, self.landed, now_ns());
            }
            // The silence of a pause is over once packets pass, even if no request ends for a while.
            if old.destination.is_none() && self.route.destination.is_some() {
                self.silent_since_ns = None;
            }
        }
    }

    /// Waits out a failed attempt for as long as the QP's retry budget allows.
    fn wait_to_retry(
        &mut self,
        error: AttemptError,
        attributes: &ibv_qp_attr,
    ) -> std::result::Result<(), u32> {
        const FOR_EVER: u8 = 7;
        let (since, budget_ns, status) = match error {
            AttemptError::Failure(status) => return Err(status),
            AttemptError::Silence => {
                let budget = after_timeouts(0, attributes, attributes.retry_cnt + 1);
                (&mut self.silent_since_ns, Some(budget), IBV_WC_RETRY_EXC_ERR)
            }
            AttemptError::NoReceive { timer } => {
                self.silent_since_ns = None;
                let budget = rnr_delay_ns(timer) * u64::from(attributes.rnr_retry);
                let budget = (attributes.rnr_retry != FOR_EVER).then_some(budget);
                (&mut self.refused_since_ns, budget, IBV_WC_RNR_RETRY_EXC_ERR)
            }
        };
        let now = now_ns();
        let waited = now - *since.get_or_insert(now);
        if budget_ns.is_some_and(|budget| waited >= budget) { Err(status) } else { Ok(()) }
    }

    fn complete_first(&mut self, qp: &Qp, status: u32) {
        let Some(work) = self.pending.pop_front() else { return };
        self.landed = self.landed.saturating_sub(1);
        (self.silent_since_ns, self.refused_since_ns) = (None, None);
        if work.signalled || status != IBV_WC_SUCCESS {
            let (opcode, len) = match work.opcode {
                Opcode::Read => (ibv_wc_opcode::IBV_WC_RDMA_READ, work.len as u32),
                _ => (ibv_wc_opcode::IBV_WC_RDMA_WRITE, 0),
            };
            let (wr_id, frees) = (work.wr_id, work.number);
            qp.send_cq.push(Completion { wr_id, qpn: qp.qpn, status, opcode, len, immediate: 0, frees });
        }
    }
}

/// InfiniBand's RNR timer doubles every second code, from 10 µs; code 0 is the longest.
fn rnr_delay_ns(code: u8) -> u64 {
    match code {
        0 => 10_000 << 16,
        1 => 10_000,
        _ if code.is_multiple_of(2) => 10_000 << (code / 2),
        _ => 15_000 << (code / 2),
    }
}

impl Work {
    unsafe fn new(qp: &Qp, request: &ibv_send_wr, number: u32) -> Result<Self> {
        let opcode = match request.opcode {
            ibv_wr_opcode::IBV_WR_RDMA_WRITE => Opcode::Write,
            ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM => Opcode::WriteWithImmediate,
            ibv_wr_opcode::IBV_WR_RDMA_READ => Opcode::Read,
            _ => return Err(EINVAL),
        };
        require(request.num_sge as u32 <= qp.capacity.max_send_sge, EINVAL)?;
        let mut segments = [ibv_sge { addr: 0, length: 0, lkey: 0 }; MAX_SGE];
        let (mut segment_count, mut len) = (0, 0);
        for index in 0..request.num_sge as usize {
            // SAFETY: the caller's list has `num_sge` entries.
            let segment = unsafe { *request.sg_list.add(index) };
            // An empty entry's key is not checked.
            segments[segment_count] = segment;
            segment_count += usize::from(segment.length != 0);
            len += u64::from(segment.length);
        }
        let inline = request.send_flags & ibv_send_flags::IBV_SEND_INLINE.0 != 0;
        require(!inline || opcode != Opcode::Read, EINVAL)?;
        require(!inline || len <= qp.capacity.max_inline_data.into(), ENOMEM)?;
        // SAFETY: these are the unions' members for the three opcodes, and all are integers.
        let (target, immediate) =
            unsafe { (request.wr.rdma, request.imm_data_invalidated_rkey_union.imm_data) };
        Ok(Self {
            opcode,
            len,
            remote_address: target.remote_addr,
            rkey: target.rkey,
            immediate: if opcode == Opcode::WriteWithImmediate { immediate } else { 0 },
            inline,
            forced_status: None,
            segments,
            segment_count,
            inline_copy: None,
            wr_id: request.wr_id,
            number,
            signalled: qp.signals_all || request.send_flags & ibv_send_flags::IBV_SEND_SIGNALED.0 != 0,
            transit: Transit::UNSENT,
            is_answered: false,
        })
    }

    pub fn segments(&self) -> &[ibv_sge] {
        &self.segments[..self.segment_count]
    }

    unsafe fn keep_inline_data(&mut self) {
        // SAFETY: the caller is still inside the call that posted these ranges.
        let bytes_of = |segment: &ibv_sge| unsafe {
            std::slice::from_raw_parts(segment.addr as *const u8, segment.length as usize)
        };
        let copy = self.segments().iter().flat_map(bytes_of).copied().collect();
        let addr = self.inline_copy.insert(copy).as_ptr() as u64;
        self.segments[0] = ibv_sge { addr, length: self.len as u32, lkey: 0 };
        self.segment_count = self.segment_count.min(1);
    }

    fn record(&self, qp: &Qp) -> WorkRecord {
        WorkRecord {
            device: qp.nic().spec.name.clone(),
            qp_num: qp.qpn,
            opcode: self.opcode,
            len: self.len,
            remote_address: self.remote_address,
            rkey: self.rkey,
            immediate: self.immediate,
            inline: self.inline,
            signalled: self.signalled,
        }
    }
}
