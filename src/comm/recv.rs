//! `irecv`, and `test` of a receive.

use super::faults::Faults;
use super::flush::Flusher;
use super::request::{BufferDesc, Tested, bad_count, bad_size};
use super::test::{Reporter, pending};
use crate::error::Result;
use crate::handle::Handle;
use crate::rdma::qp_set::{Polled, QpSet};
use crate::transfer::memory::{Buffer, Regions};
use crate::transfer::receiver::Receiver;
use crate::transfer::{MAX_GROUP, MAX_MESSAGE};

/// What only a receive comm has.
#[repr(C)]
pub struct RecvComm {
    /// NCCL would not ask for the flush that this epoch's NICs need, so `test` makes it.
    pub flushes_itself: bool,
    pub receiver: Receiver,
}

impl RecvComm {
    pub fn new(slot: usize) -> Self {
        Self { flushes_itself: false, receiver: Receiver::new(slot) }
    }

    /// [`Self::irecv`] of one buffer on a comm that runs, if its credit can be staged at once. `None` has no effect.
    #[inline(always)]
    pub fn irecv_single<const ONE_RAIL: bool>(
        &mut self,
        qps: &mut QpSet,
        regions: &Regions,
        desc: BufferDesc,
    ) -> Option<Handle> {
        if desc.len > MAX_MESSAGE || ONE_RAIL && !self.receiver.is_on_one_rail() {
            return None;
        }
        self.receiver.receive_single::<ONE_RAIL>(
            qps,
            regions.find(desc.memory, desc.address, desc.len as u32)?,
            desc.tag,
        )
    }

    #[inline(always)]
    pub fn irecv(
        &mut self,
        mut qps: Option<&mut QpSet>,
        regions: &Regions,
        faults: &Faults,
        count: usize,
        desc: impl Fn(usize) -> BufferDesc,
    ) -> Result<Handle> {
        if !(1..=MAX_GROUP).contains(&count) {
            return Err(bad_count("irecv", count));
        }
        // While the failure is kept from NCCL, a receive waits as it would for a slow peer.
        if let Some(failure) = faults.failure().filter(|failure| failure.remaining_delay().is_none()) {
            return Err(failure.clone());
        }
        if let (1, Some(qps)) = (count, &mut qps)
            && let Some(request) = self.irecv_single::<false>(qps, regions, desc(0))
        {
            return Ok(request);
        }
        self.receiver.receive(
            qps,
            regions,
            count,
            #[inline(always)]
            |position| check(regions, desc(position)),
        )
    }

    /// Tests a receive, or a flush.
    #[inline(always)]
    pub fn test(
        &mut self,
        qps: &mut Option<Box<QpSet>>,
        regions: &Regions,
        faults: &mut Faults,
        flusher: &mut Flusher,
        handle: Handle,
        reporter: Reporter<impl FnMut(usize, u32)>,
    ) -> Result<Tested> {
        let Some(receive) = self.receiver.request(handle) else {
            return flusher.test(regions, faults, handle);
        };
        if !receive.is_delivered() {
            let Some(qps) = qps else { return pending(None, faults) };
            if qps.poll(&mut self.receiver) == Polled::Nothing {
                return pending(Some(qps), faults);
            }
            self.receiver.advance_if_due(&mut **qps, regions);
        }
        if self.flushes_itself {
            let flushed = self.flush_if_delivered(regions, faults, flusher, handle)?;
            if !flushed.is_done() {
                return Ok(flushed);
            }
        }
        match self.receiver.finish(
            handle,
            #[inline(always)]
            |receive| reporter.receive_done(handle, receive),
        ) {
            Some(tested) => Ok(tested),
            None => pending(qps.as_deref_mut(), faults),
        }
    }

    /// Begins or tests the flush of a receive that is delivered. It is done if there is nothing to wait for.
    #[cold]
    #[inline(never)]
    fn flush_if_delivered(
        &mut self,
        regions: &Regions,
        faults: &mut Faults,
        flusher: &mut Flusher,
        handle: Handle,
    ) -> Result<Tested> {
        let Some(receive) = self.receiver.request(handle).filter(|receive| receive.is_delivered()) else {
            return Ok(Tested::Done);
        };
        let mut filled =
            receive.targets().iter().filter(|target| target.size > 0).map(|target| target.buffer);
        if receive.flush.is_null()
            && let Some(buffer) = filled.rfind(|buffer| regions.is_on_gpu(buffer))
        {
            receive.flush = flusher.begin(regions, faults, (buffer, regions.of(&buffer)))?;
        }
        if receive.flush.is_null() { Ok(Tested::Done) } else { flusher.test(regions, faults, receive.flush) }
    }
}

#[inline(always)]
fn check(regions: &Regions, desc: BufferDesc) -> Result<(Buffer, i32)> {
    let len = match i32::try_from(desc.len) {
        Ok(len) => len.cast_unsigned(),
        Err(_) => clamp_size(desc.len)?,
    };
    Ok((regions.check(desc.memory, desc.address, len)?.0, desc.tag))
}

/// No send is longer than [`MAX_MESSAGE`], so the rest of a larger buffer is never written.
#[cold]
fn clamp_size(len: usize) -> Result<u32> {
    if len > isize::MAX as usize { Err(bad_size(len)) } else { Ok(MAX_MESSAGE as u32) }
}
