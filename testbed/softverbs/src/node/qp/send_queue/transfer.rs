//! One attempt at one work request: the checks of both NICs, the copy, and the receive it consumes.

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use rdma_sys::ibv_wc_status::{
    IBV_WC_GENERAL_ERR, IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_REM_ACCESS_ERR,
    IBV_WC_REM_INV_REQ_ERR,
};
use softverbs_control::Opcode;

use super::Work;
use crate::arena::{COUNT_MASK, Gate, MrSlot, QpSlot, RKEY_BIT};
use crate::events::{QP_ACCESS_ERR, QP_REQ_ERR};
use crate::fence::HeldCopySlot;
use crate::node::cq::doorbell_bit;
use crate::node::device::MAX_SGE;
use crate::node::memory::{self, LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE};
use crate::node::qp::Qp;
use crate::node::route::Route;
use crate::peer::{Direction, Peer};
use crate::{gpu, placement};

/// The most that is copied between two checks of permission, which bounds the wait of a fence.
const MAX_COPY: u64 = 4 << 20;

pub enum AttemptError {
    /// No answer comes.
    Silence,
    NoReceive {
        timer: u8,
    },
    Failure(u32),
}

type Outcome<T> = Result<T, AttemptError>;

pub struct Attempt<'a> {
    pub qp: &'a Qp,
    pub route: &'a Route,
    pub peer: Option<&'a Peer>,
    pub psn: u32,
}

/// The far QP, as it was when it accepted the request.
struct Responder<'a> {
    peer: &'a Peer,
    qpn: u32,
    slot: &'a QpSlot,
    gate: Gate,
}

/// The local ranges of a request, which cannot be deregistered while this lives.
#[derive(Default)]
struct Pinned<'a> {
    addresses: [u64; MAX_SGE],
    mrs: [Option<&'a MrSlot>; MAX_SGE],
}

impl<'a> Attempt<'a> {
    /// Whether a retransmission of what has landed would be acknowledged now.
    pub fn is_acknowledged(&self) -> bool {
        !self.route.acks_lost && self.responder().is_some()
    }

    /// Returns the next PSN.
    pub fn carry_out(&self, work: &Work) -> Outcome<u32> {
        if let Some(status) = work.forced_status {
            let is_silent = status == softverbs_control::WorkFault::NO_ANSWER;
            return Err(if is_silent { AttemptError::Silence } else { AttemptError::Failure(status) });
        }
        if work.len > self.qp.nic().spec.max_msg_sz.into() {
            return Err(AttemptError::Failure(IBV_WC_LOC_LEN_ERR));
        }
        let local = Pinned::new(self.qp, work).ok_or(AttemptError::Failure(IBV_WC_LOC_PROT_ERR))?;
        let mtu = self.qp.slot().mtu.load(Relaxed);
        let too_large = work.len.min(mtu.into()) > self.route.mtu.into();
        if too_large || (self.route.acks_lost && work.opcode == Opcode::Read) {
            return Err(AttemptError::Silence);
        }
        let responder = self.responder().ok_or(AttemptError::Silence)?;
        let next_psn = (self.psn + work.len.div_ceil(mtu.into()).max(1) as u32) & COUNT_MASK;
        match self.deliver(&responder, work, &local, next_psn) {
            Ok(()) => Ok(next_psn),
            Err(_) if self.route.acks_lost => Err(AttemptError::Silence),
            Err(error) => Err(error),
        }
    }

    /// The far QP, if it is there, connected back to this one, and expects this PSN.
    fn responder(&self) -> Option<Responder<'a>> {
        const FULL_MEMBER: u16 = 0x8000;
        let (peer, own) = (self.peer.filter(|peer| peer.is_alive())?, self.qp.slot());
        let qpn = own.peer_qpn.load(Relaxed);
        let slot = peer.arena().qp(qpn);
        let gate = slot.gate();
        let pkeys = (own.pkey.load(Relaxed), slot.pkey.load(Relaxed));
        let answers = gate.is_open()
            && gate.expected_psn() == self.psn
            && self.route.destination == Some(slot.port.load(Relaxed).into())
            && slot.peer_port.load(Relaxed) == own.port.load(Relaxed)
            && slot.peer_qpn.load(Relaxed) == self.qp.qpn
            && (pkeys.0 ^ pkeys.1) & !FULL_MEMBER == 0
            && (pkeys.0 | pkeys.1) & FULL_MEMBER != 0;
        answers.then_some(Responder { peer, qpn, slot, gate })
    }

    fn deliver(&self, responder: &Responder, work: &Work, local: &Pinned, next_psn: u32) -> Outcome<()> {
        let Responder { peer, qpn, slot, gate } = *responder;
        let mtus = (self.qp.slot().mtu.load(Relaxed), slot.mtu.load(Relaxed));
        if mtus.0 != mtus.1 && work.len > mtus.0.min(mtus.1).into() {
            return Err(responder.violate(QP_REQ_ERR));
        }
        if slot.access.load(Relaxed) & right_for(work) == 0 && work.len != 0 {
            return Err(responder.violate(QP_ACCESS_ERR));
        }
        let notifies = work.opcode == Opcode::WriteWithImmediate;
        if notifies && slot.receives_posted.load(Acquire) == gate.receives_consumed() {
            return Err(AttemptError::NoReceive { timer: slot.rnr_timer.load(Relaxed) });
        }
        let copy_slot = peer.arena().copy_slots.enter(qpn, work.rkey ^ RKEY_BIT);
        if work.len != 0 {
            self.move_bytes(responder, &copy_slot, work, local)?;
        }
        if notifies {
            // The ring may have gone to another QP before the copy slot was entered.
            copy_slot.announce(0, 0);
            responder.require_unchanged()?;
            let receive = peer.arena().receive(slot, gate.receives_consumed());
            receive.immediate.store(work.immediate, Relaxed);
            receive.len.store(work.len as u32, Relaxed);
        }
        if !slot.commit(gate, next_psn, notifies) {
            return Err(AttemptError::Silence);
        }
        if notifies {
            let doorbell = &peer.arena().doorbells[slot.doorbell.load(Relaxed) as usize];
            doorbell.0.fetch_or(1 << doorbell_bit(qpn), SeqCst);
        }
        Ok(())
    }

    fn move_bytes(
        &self,
        responder: &Responder,
        copy_slot: &HeldCopySlot,
        work: &Work,
        local: &Pinned,
    ) -> Outcome<()> {
        let (node, lkey) = (self.qp.nic().node, work.rkey ^ RKEY_BIT);
        let mr = responder.peer.arena().mr(lkey);
        let mut remote = mr
            .translate(lkey, responder.slot.pd.load(Relaxed), right_for(work), work.remote_address, work.len)
            .ok_or_else(|| responder.violate(QP_ACCESS_ERR))?;
        let (is_gpu, port) = (mr.gpu.load(Relaxed), usize::from(responder.slot.port.load(Relaxed)));
        let window = Window { responder, copy_slot, mr, lkey };
        if work.opcode == Opcode::Read && is_gpu && responder.peer.is_local {
            node.nics().iter().filter(|nic| nic.port_ids.contains(&port)).for_each(memory::flush_by_read);
        }
        for (segment, &address) in work.segments().iter().zip(&local.addresses) {
            let len = u64::from(segment.length);
            if work.opcode == Opcode::Read {
                window.copy(Direction::FromPeer, address, remote, len)?;
            } else if mr.plane_stride.load(Relaxed) != 0 {
                if mr.is_far.load(Relaxed) {
                    placement::flags_early(node.shared(), remote, len, |offset, len| {
                        window.copy(Direction::ToPeer, address + offset, remote + offset, len)
                    })?;
                }
                window.write_unflushed(address, remote, len, port)?;
            } else {
                placement::in_pieces(node.shared(), remote, len, is_gpu, |offset, len| {
                    window.copy(Direction::ToPeer, address + offset, remote + offset, len)
                })?;
            }
            remote += len;
        }
        if work.opcode != Opcode::Read {
            self.qp.nic().bytes_written.fetch_add(work.len, Relaxed);
        }
        Ok(())
    }
}

fn right_for(work: &Work) -> u32 {
    if work.opcode == Opcode::Read { REMOTE_READ } else { REMOTE_WRITE }
}

impl Responder<'_> {
    fn require_unchanged(&self) -> Outcome<()> {
        if self.slot.gate() == self.gate && self.peer.is_alive() {
            Ok(())
        } else {
            Err(AttemptError::Silence)
        }
    }

    /// A bad request puts the responder's QP in error too.
    #[cold]
    fn violate(&self, event: u16) -> AttemptError {
        if !self.slot.close_from(self.gate) {
            return AttemptError::Silence;
        }
        self.slot.violation.store(event, SeqCst);
        self.peer.arena().violated.store(true, SeqCst);
        self.peer.member.wake();
        AttemptError::Failure(if event == QP_REQ_ERR {
            IBV_WC_REM_INV_REQ_ERR
        } else {
            IBV_WC_REM_ACCESS_ERR
        })
    }
}

/// Access to one MR of the responder, for as long as the responder allows.
struct Window<'a> {
    responder: &'a Responder<'a>,
    copy_slot: &'a HeldCopySlot<'a>,
    mr: &'a MrSlot,
    lkey: u32,
}

impl Window<'_> {
    fn copy(&self, direction: Direction, local: u64, remote: u64, len: u64) -> Outcome<()> {
        let mut done = 0;
        while done < len {
            let step = (len - done).min(MAX_COPY);
            let announced = self.copy_slot.announce(remote + done, step);
            self.responder.require_unchanged()?;
            if self.mr.key.load(SeqCst) != self.lkey {
                return Err(self.responder.violate(QP_ACCESS_ERR));
            }
            // SAFETY: the local range is pinned or inline, and the copy slot holds off the remote one's removal.
            let copied = unsafe { self.responder.peer.copy(direction, local + done, announced, step) };
            done += copied.map_err(|error| match error.raw_os_error() {
                Some(libc::ESRCH) => AttemptError::Silence,
                // Registered memory was unmapped, or is read-only.
                Some(libc::EFAULT) => self.responder.violate(QP_ACCESS_ERR),
                _ => AttemptError::Failure(IBV_WC_GENERAL_ERR),
            })?;
        }
        Ok(())
    }

    #[inline(never)]
    fn write_unflushed(&self, local: u64, remote: u64, len: u64, port: usize) -> Outcome<()> {
        let stride = self.mr.plane_stride.load(Relaxed);
        self.copy(Direction::ToPeer, local, remote + stride, len)?;
        let marks = [gpu::mark_of(port); 16 << 10];
        for offset in (0..len).step_by(marks.len()) {
            let step = (len - offset).min(marks.len() as u64);
            self.copy(Direction::ToPeer, marks.as_ptr() as u64, remote + 2 * stride + offset, step)?;
        }
        gpu::note_unflushed(self.mr, remote.saturating_sub(self.mr.base.load(Relaxed)), len);
        Ok(())
    }
}

impl<'a> Pinned<'a> {
    fn new(qp: &'a Qp, work: &Work) -> Option<Self> {
        let rights = if work.opcode == Opcode::Read { LOCAL_WRITE } else { 0 };
        let mut pinned = Self::default();
        for (index, segment) in work.segments().iter().enumerate() {
            pinned.addresses[index] = if work.inline {
                segment.addr
            } else {
                let mr = qp.nic().node.arena().mr(segment.lkey);
                mr.pins.fetch_add(1, SeqCst);
                pinned.mrs[index] = Some(mr);
                mr.translate(segment.lkey, qp.pd.handle, rights, segment.addr, segment.length.into())?
            };
        }
        Some(pinned)
    }
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        for mr in self.mrs.iter().flatten() {
            mr.pins.fetch_sub(1, SeqCst);
        }
    }
}
