//! `irecv`.

use super::faults::Faults;
use super::request::{BufferDesc, bad_count, bad_size};
use crate::error::Result;
use crate::handle::Handle;
use crate::rdma::qp_set::QpSet;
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
    pub fn try_irecv<const ONE_RAIL: bool>(
        &mut self,
        qps: &mut QpSet,
        regions: &Regions,
        desc: impl FnOnce() -> BufferDesc,
    ) -> Option<Handle> {
        if ONE_RAIL && !self.receiver.is_on_one_rail() || !self.receiver.can_receive_single() {
            return None;
        }
        let desc = Some(desc()).filter(|desc| desc.len <= MAX_MESSAGE)?;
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
            && let Some(request) = self.try_irecv::<false>(qps, regions, || desc(0))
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
