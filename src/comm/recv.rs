//! `irecv`.

use super::far::{Distance, FarReceiver};
use super::faults::Faults;
use super::request::{BufferDesc, bad_count, bad_size};
use crate::error::Result;
use crate::handle::Handle;
use crate::rdma::qp_set::{Polled, QpSet};
use crate::transfer::imm_data::MIN_LONG;
use crate::transfer::memory::{Buffer, Regions};
use crate::transfer::receiver::Receiver;
use crate::transfer::receiver::staging::Hint;
use crate::transfer::{MAX_GROUP, MAX_MESSAGE};

/// What only a receive comm has.
#[repr(C)]
pub struct RecvComm {
    /// Set together with the receiver's staging.
    pub far: Option<Box<FarReceiver>>,
    pub receiver: Receiver,
}

impl RecvComm {
    pub fn new(slot: usize) -> Self {
        Self { far: None, receiver: Receiver::new(slot) }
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
        faults: &mut Faults,
        (count, hint): (usize, Hint),
        desc: impl Fn(usize) -> BufferDesc,
    ) -> Result<Handle> {
        if !(1..=MAX_GROUP).contains(&count) {
            return Err(bad_count("irecv", count));
        }
        // While the failure is kept from NCCL, a receive waits as it would for a slow peer.
        if let Some(failure) = faults.failure().filter(|failure| failure.remaining_delay().is_none()) {
            return Err(failure.clone());
        }
        let request =
            self.receiver.receive(qps, regions, (count, hint), |position| check(regions, desc(position)));
        if let Some(far) = &mut self.far {
            far.ask(&self.receiver, faults);
        }
        request
    }

    /// Takes in all completions, moves staged messages on, and posts what was waiting for either.
    pub fn progress(&mut self, mut qps: Option<&mut QpSet>, regions: &Regions, faults: &mut Faults) {
        let Self { far, receiver } = self;
        while qps.as_mut().is_some_and(|qps| qps.poll(receiver) == Polled::Batch) {}
        if let Some(far) = far {
            far.copy(receiver, regions, faults);
        }
        if let Some(qps) = qps {
            receiver.advance_if_due(qps, regions);
        }
        if let Some(far) = far {
            far.ask(receiver, faults);
        }
    }

    /// Before the receiver resumes.
    pub fn set_distance(&mut self, distance: Distance, faults: &mut Faults) {
        let policy = match distance {
            Distance::Near if self.far.is_none() => return,
            Distance::Near => None,
            Distance::Far(policy) => policy,
        };
        self.far = Some(Box::new(FarReceiver::new(distance)));
        self.receiver.begin_staging().resume(policy);
        self.leave_far_if_done(faults);
    }

    /// Returns to the fast paths on a near NIC, once the staging memory has gone.
    pub fn leave_far_if_done(&mut self, faults: &mut Faults) {
        let has_memory = self.receiver.staging().is_some_and(|staging| staging.has_memory());
        if self.far.take_if(|far| far.is_near && !has_memory).is_some() {
            self.receiver.end_staging();
        }
        faults.diverts_tests = self.far.is_some();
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
