//! `isend`, and `test` of a send.

use std::time::Instant;

use super::faults::Faults;
use super::request::{BufferDesc, Tested, bad_size, stale_request};
use super::stats::CommStats;
use super::test::{Reporter, pending};
use crate::error::Result;
use crate::handle::{Handle, Kind};
use crate::rdma::qp_set::{Polled, QpSet};
use crate::transfer::memory::Regions;
use crate::transfer::sender::Sender;
use crate::transfer::{MAX_MESSAGE, MAX_REQUESTS};

/// What only a send comm has.
#[repr(C)]
pub struct SendComm {
    /// Sends are declined, for a drill.
    pub is_paused: bool,
    has_warned_of_cut: bool,
    pub sender: Sender,
    /// `Some` if the peer deregistered a buffer under an open receive.
    late_sends: Option<LateSends>,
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

    /// [`Self::isend`] on a comm that runs, if it is quickly declined or is a single write. `None` has no effect.
    #[inline(always)]
    pub fn isend_single(
        &mut self,
        qps: &mut QpSet,
        regions: &Regions,
        desc: BufferDesc,
    ) -> Option<Option<Handle>> {
        if self.sender.is_still_starved(qps) {
            return Some(None);
        }
        if !self.sender.is_single_write(desc.len) || self.is_paused {
            return None;
        }
        self.sender
            .send_single(qps, regions.find(desc.memory, desc.address, desc.len as u32)?, desc.tag)
            .map(Some)
    }

    /// A null handle declines.
    #[inline(always)]
    pub fn isend(
        &mut self,
        qps: Option<&mut QpSet>,
        regions: &Regions,
        faults: &Faults,
        stats: &CommStats,
        desc: BufferDesc,
    ) -> Result<Handle> {
        if desc.len > MAX_MESSAGE {
            return Err(bad_size(desc.len));
        }
        let checked = regions.check(desc.memory, desc.address, desc.len as u32)?;
        let (Some(qps), None, false) = (qps, faults.failure(), self.is_paused) else {
            return self.isend_while_stopped(faults);
        };
        let on_cut = |len, sent| warn_of_cut(&mut self.has_warned_of_cut, &faults.label, len, sent);
        let Some(request) = self.sender.send(qps, checked, desc.tag, on_cut) else {
            self.on_declined(qps, regions, stats);
            return Ok(Handle::NULL);
        };
        Ok(request)
    }

    /// Between epochs, in a drill, or after a failure.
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

    #[cold]
    #[inline(never)]
    fn on_declined(&mut self, qps: &mut QpSet, regions: &Regions, stats: &CommStats) {
        if self.sender.has_backlog() {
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

    #[inline(always)]
    pub fn test(
        &mut self,
        qps: &mut Option<Box<QpSet>>,
        regions: &Regions,
        faults: &mut Faults,
        handle: Handle,
        reporter: Reporter<impl FnMut(usize, u32)>,
    ) -> Result<Tested> {
        let Some(send) = self.sender.request(handle) else { return self.test_late(faults, handle) };
        if !send.is_delivered() {
            let Some(qps) = qps else { return pending(None, faults) };
            if qps.poll(&mut self.sender) == Polled::Nothing {
                self.sender.advance(&mut **qps, regions);
                return pending(Some(qps), faults);
            }
            self.sender.advance(&mut **qps, regions);
        }
        match self.sender.finish(
            handle,
            #[inline(always)]
            |send| reporter.send_done(handle, send),
        ) {
            Some(tested) => Ok(tested),
            None => pending(qps.as_deref_mut(), faults),
        }
    }

    #[cold]
    #[inline(never)]
    fn test_late(&self, faults: &Faults, handle: Handle) -> Result<Tested> {
        match &self.late_sends {
            Some(late) if (late.first..late.first + late.count).contains(&handle.0) => {
                faults.check().map(|()| Tested::Pending)
            }
            _ => Err(stale_request(handle)),
        }
    }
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
