//! `isend`.

use std::time::Instant;

use super::faults::Faults;
use super::request::{BufferDesc, bad_size, stale_request};
use super::stats::CommStats;
use crate::error::Result;
use crate::handle::{Handle, Kind};
use crate::rdma::qp_set::QpSet;
use crate::transfer::memory::{Buffer, Region, Regions};
use crate::transfer::sender::Sender;
use crate::transfer::{MAX_MESSAGE, MAX_REQUESTS};

/// What only a send comm has.
#[repr(C)]
pub struct SendComm {
    /// Sends are declined, for a drill.
    pub is_paused: bool,
    has_warned_of_cut: bool,
    /// `Some` if the peer deregistered a buffer under an open receive.
    late_sends: Option<LateSends>,
    pub sender: Sender,
}

/// Sends that come after the peer deregistered a buffer under an open receive.
///
/// NCCL's own transport accepts these, since their credits have come, and fails them in `test`. Callers count on
/// that. Here each gets a handle that no real send has, and nothing else: its buffer is never read.
struct LateSends {
    first: u64,
    count: u64,
}

impl SendComm {
    pub fn new(slot: usize) -> Self {
        Self { is_paused: false, has_warned_of_cut: false, sender: Sender::new(slot), late_sends: None }
    }

    /// `None` declines.
    #[inline(always)]
    pub fn isend(
        &mut self,
        qps: Option<&mut QpSet>,
        regions: &Regions,
        faults: &Faults,
        stats: &CommStats,
        desc: BufferDesc,
    ) -> Result<Option<Handle>> {
        if desc.len > MAX_MESSAGE {
            return Err(bad_size(desc.len));
        }
        let checked = regions.check(desc.memory, desc.address, desc.len as u32)?;
        let (Some(qps), None, false) = (qps, faults.failure(), self.is_paused) else {
            return self.isend_while_stopped(faults).map(|request| (!request.is_null()).then_some(request));
        };
        let on_cut = |len, sent| warn_of_cut(&mut self.has_warned_of_cut, &faults.label, len, sent);
        let request = self.sender.send(qps, regions, checked, desc.tag, on_cut);
        if request.is_none() {
            self.on_declined(qps, regions, stats);
        }
        Ok(request)
    }

    /// Between epochs, in a drill, or after a failure. A null handle declines.
    #[cold]
    #[inline(never)]
    fn isend_while_stopped(&mut self, faults: &Faults) -> Result<Handle> {
        let Some(failure) = faults.failure() else { return Ok(Handle::NULL) };
        match &mut self.late_sends {
            Some(late) if !failure.is_logged() && late.count < MAX_REQUESTS as u64 => {
                late.count += 1;
                Ok(Handle(late.first + late.count - 1))
            }
            _ => Err(failure.clone()),
        }
    }

    fn on_declined(&mut self, qps: &mut QpSet, regions: &Regions, stats: &CommStats) {
        if self.sender.is_blocked() {
            qps.poll(&mut self.sender);
            self.sender.advance(qps, regions);
        } else {
            self.sender.fetch_credits_if_due(qps, stats.latest_latency(), Instant::now);
        }
    }

    /// Has the coming failure show in `test`, and not in `isend`.
    pub fn accept_late_sends(&mut self, slot: usize) {
        let first = Handle::first(Kind::Send, slot).0 + MAX_REQUESTS as u64;
        self.late_sends = Some(LateSends { first, count: 0 });
    }

    /// Fails if the handle is neither an open send's nor a late one's.
    pub fn check_open(&self, handle: Handle) -> Result<()> {
        let is_late = |late: &LateSends| (late.first..late.first + late.count).contains(&handle.0);
        let is_open = self.sender.request(handle).is_some() || self.late_sends.as_ref().is_some_and(is_late);
        if is_open { Ok(()) } else { Err(stale_request(handle)) }
    }
}

/// A send's buffer, if it has a possible size and lies inside its registration.
#[inline(always)]
pub fn find_send_buffer(regions: &Regions, desc: BufferDesc) -> Option<(Buffer, &Region)> {
    if desc.len > MAX_MESSAGE { None } else { regions.find(desc.memory, desc.address, desc.len as u32) }
}

#[cold]
fn warn_of_cut(has_warned: &mut bool, label: &str, len: u32, sent: u32) {
    if !std::mem::replace(has_warned, true) {
        log::warn!(
            "{label}: a send of {len} bytes was cut to the {sent} of its receive. NCCL 2.20 to 2.23 do this with \
             registered buffers; otherwise the ranks disagree on a collective's size or on their settings"
        );
    }
}
