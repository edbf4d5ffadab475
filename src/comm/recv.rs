//! `irecv`.

use super::faults::Faults;
use super::request::{BufferDesc, bad_count, bad_size};
use crate::error::Result;
use crate::handle::Handle;
use crate::rdma::qp_set::QpSet;
use crate::transfer::imm_data::MIN_LONG;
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

    /// [`Self::irecv`] on a comm that runs, if the credits can be prepared at once. `None` has no effect.
    #[inline(always)]
    pub fn try_irecv(
        &mut self,
        qps: &mut QpSet,
        regions: &Regions,
        count: usize,
        desc: impl Fn(usize) -> BufferDesc,
    ) -> Option<Handle> {
        if count != 1 {
            self.receiver.make_room(qps, (2..=MAX_GROUP).contains(&count).then_some(count)?);
        }
        if self.receiver.is_on_one_rail() {
            self.try_receive::<true>(qps, regions, count, desc)
        } else {
            self.try_receive::<false>(qps, regions, count, desc)
        }
    }

    #[inline(always)]
    fn try_receive<const ONE_RAIL: bool>(
        &mut self,
        qps: &mut QpSet,
        regions: &Regions,
        count: usize,
        desc: impl Fn(usize) -> BufferDesc,
    ) -> Option<Handle> {
        self.receiver.try_receive::<ONE_RAIL>(
            qps,
            count,
            #[inline(always)]
            |position| {
                let desc = Some(desc(position)).filter(|desc| desc.len < MIN_LONG as usize)?;
                Some((regions.find(desc.memory, desc.address, desc.len as u32)?, desc.tag))
            },
        )
    }

    pub fn irecv(
        &mut self,
        qps: Option<&mut QpSet>,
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
        self.receiver.receive(qps, regions, count, |position| check(regions, desc(position)))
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
