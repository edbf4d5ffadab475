//! The memory in which a process shows its QPs and MRs to the processes that send to it.
//!
//! It is an anonymous file, so it goes with its last user. It holds no lock: a stopped process must
//! not hold up another.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::FromRawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use crate::Result;
use crate::fence::CopySlots;

pub const MAX_QPS: usize = 1 << 16;
pub const MAX_CQS: usize = 1 << 17;
pub const MAX_MRS: usize = 1 << 18;
const MAX_RECEIVES: usize = 1 << 25;
/// PSNs and the counts of receives wrap at 24 bits.
pub const COUNT_MASK: u32 = 0xff_ffff;
/// Sets an rkey apart from its lkey, so that one used for the other is caught.
pub const RKEY_BIT: u32 = 1 << 31;

#[repr(C)]
pub struct Arena {
    /// A requester has set some QP's `violation`.
    pub violated: AtomicBool,
    pub copy_slots: CopySlots,
    pub qps: [QpSlot; MAX_QPS],
    pub doorbells: [Doorbell; MAX_CQS],
    pub mrs: [MrSlot; MAX_MRS],
    receives: [Receive; MAX_RECEIVES],
}

/// A QP as a responder. All but the counters are set while the gate is closed.
#[repr(C, align(64))]
pub struct QpSlot {
    gate: AtomicU64,
    pub receives_posted: AtomicU32,
    /// How many requests of each queue the owner has freed by polling.
    pub receives_freed: AtomicU32,
    pub sends_freed: AtomicU32,
    pub ring_start: AtomicU32,
    pub ring_mask: AtomicU32,
    pub doorbell: AtomicU32,
    pub pd: AtomicU32,
    pub access: AtomicU32,
    pub peer_qpn: AtomicU32,
    pub mtu: AtomicU32,
    pub port: AtomicU16,
    /// The port that this QP's answers go to.
    pub peer_port: AtomicU16,
    /// The source port of those answers, or 0 until it is connected.
    pub udp_port: AtomicU16,
    pub pkey: AtomicU16,
    /// The asynchronous event that a bad request has earned, or 0.
    pub violation: AtomicU16,
    pub rnr_timer: AtomicU8,
}

/// All that a delivery changes, in one word, so that delivery and closing exclude each other.
#[derive(Clone, Copy, PartialEq)]
pub struct Gate(u64);

/// A bit for each group of a CQ's QPs in which a receive has been consumed.
#[repr(C, align(64))]
pub struct Doorbell(pub AtomicU64);

/// The owner writes the id, and the requester that consumes the receive writes the rest.
#[repr(C)]
pub struct Receive {
    pub wr_id: AtomicU64,
    pub immediate: AtomicU32,
    pub len: AtomicU32,
}

#[repr(C, align(64))]
pub struct MrSlot {
    /// The lkey, or 0 while the slot is free.
    pub key: AtomicU32,
    pub pd: AtomicU32,
    pub access: AtomicU32,
    /// The owner's own requests that are using the memory now.
    pub pins: AtomicU32,
    pub iova: AtomicU64,
    pub len: AtomicU64,
    /// Where the bytes are in the owner's address space.
    pub base: AtomicU64,
    /// The distance to the planes of GPU memory that needs a flush, or 0.
    pub plane_stride: AtomicU64,
    /// The pages with writes that await a flush.
    pub unflushed: AtomicU64,
    pub gpu: AtomicBool,
    /// The device lies beyond the GPU's PCIe switch.
    pub is_far: AtomicBool,
}

impl Arena {
    pub fn qp(&self, qpn: u32) -> &QpSlot {
        &self.qps[qpn as usize % MAX_QPS]
    }

    pub fn mr(&self, key: u32) -> &MrSlot {
        &self.mrs[key as usize % MAX_MRS]
    }

    pub fn receive(&self, qp: &QpSlot, count: u32) -> &Receive {
        &self.receives[(qp.ring_start.load(Relaxed) + (count & qp.ring_mask.load(Relaxed))) as usize]
    }
}

impl Gate {
    const OPEN: u64 = 1 << 63;
    const OPENINGS: u64 = 0x7fff << 48;

    pub fn is_open(self) -> bool {
        self.0 & Self::OPEN != 0
    }

    pub fn expected_psn(self) -> u32 {
        (self.0 >> 24) as u32 & COUNT_MASK
    }

    pub fn receives_consumed(self) -> u32 {
        self.0 as u32 & COUNT_MASK
    }

    fn with(self, psn: u32, consumed: u32) -> Self {
        Self(self.0 >> 48 << 48 | u64::from(psn & COUNT_MASK) << 24 | u64::from(consumed & COUNT_MASK))
    }
}

impl QpSlot {
    pub fn gate(&self) -> Gate {
        Gate(self.gate.load(SeqCst))
    }

    pub fn open(&self, psn: u32) {
        let openings = (self.gate().0 + (1 << 48)) & Gate::OPENINGS;
        self.gate.store(Gate(Gate::OPEN | openings).with(psn, 0).0, SeqCst);
    }

    pub fn close(&self) {
        self.gate.fetch_and(!Gate::OPEN, SeqCst);
    }

    /// Closes the gate unless it has changed since it was `seen`.
    pub fn close_from(&self, seen: Gate) -> bool {
        self.gate.compare_exchange(seen.0, seen.0 & !Gate::OPEN, SeqCst, SeqCst).is_ok()
    }

    /// Records a delivered request, unless the gate has changed since it was `seen`.
    pub fn commit(&self, seen: Gate, next_psn: u32, consumes_receive: bool) -> bool {
        let next = seen.with(next_psn, seen.receives_consumed() + u32::from(consumes_receive));
        self.gate.compare_exchange(seen.0, next.0, SeqCst, SeqCst).is_ok()
    }

    /// Empties the queues of a closed QP.
    pub fn clear(&self) {
        self.gate.fetch_and(Gate::OPENINGS, SeqCst);
        self.violation.store(0, Relaxed);
        self.udp_port.store(0, Relaxed);
        for counter in [&self.receives_posted, &self.receives_freed, &self.sends_freed] {
            counter.store(0, Relaxed);
        }
    }
}

impl MrSlot {
    /// Where a range lies in the owner's memory, if the key, PD, rights and bounds allow it.
    pub fn translate(&self, lkey: u32, pd: u32, rights: u32, address: u64, len: u64) -> Option<u64> {
        if lkey == 0 || self.key.load(SeqCst) != lkey {
            return None;
        }
        let offset = address.checked_sub(self.iova.load(Relaxed))?;
        let allowed = self.pd.load(Relaxed) == pd
            && self.access.load(Relaxed) & rights == rights
            && offset.checked_add(len)? <= self.len.load(Relaxed);
        allowed.then(|| self.base.load(Relaxed) + offset)
    }
}

/// Hands out the indices of a table of `LEN` entries.
#[derive(Default)]
pub struct Indices<const LEN: usize> {
    used: u32,
    freed: VecDeque<u32>,
}

impl<const LEN: usize> Indices<LEN> {
    /// A freed index rests behind this many others, so that a stale number rarely names a new object.
    const REUSE_DELAY: usize = 64;

    pub fn take(&mut self) -> Result<u32> {
        if self.freed.len() > Self::REUSE_DELAY || self.used as usize == LEN {
            return self.freed.pop_front().ok_or(libc::ENOMEM);
        }
        self.used += 1;
        Ok(self.used - 1)
    }

    pub fn release(&mut self, index: u32) {
        self.freed.push_back(index);
    }
}

/// Hands out receive rings, whose lengths are powers of two.
#[derive(Default)]
pub struct Rings {
    used: u32,
    freed: [Vec<u32>; 17],
}

impl Rings {
    pub fn take(&mut self, len: u32) -> Result<u32> {
        if let Some(start) = self.freed[len.ilog2() as usize].pop() {
            return Ok(start);
        }
        crate::require((self.used + len) as usize <= MAX_RECEIVES, libc::ENOMEM)?;
        self.used += len;
        Ok(self.used - len)
    }

    pub fn release(&mut self, start: u32, len: u32) {
        self.freed[len.ilog2() as usize].push(start);
    }
}

/// A sparse file in memory that has no path.
pub fn anonymous_file(label: &CStr, len: usize) -> io::Result<File> {
    // SAFETY: the label is a C string.
    let fd = unsafe { libc::memfd_create(label.as_ptr(), libc::MFD_CLOEXEC) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new and has no other owner.
    let file = unsafe { File::from_raw_fd(fd) };
    file.set_len(len as u64)?;
    Ok(file)
}
