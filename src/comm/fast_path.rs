//! The short way through the data path, for what NCCL does nearly always: one buffer, one lane, nothing amiss.
//!
//! Each function returns `None`, having changed nothing that matters, when the call needs the long way in `data`.
//! A fault only marks the wire as not plain, so the next call or tick finds it.

use std::time::Instant;

use super::data::BufferDesc;
use super::{Comm, Endpoint};
use crate::handle::Handle;
use crate::rdma::completion::{ends_send, notice_in};
use crate::rdma::qp_set::Batch;
use crate::transfer::receiver::Target;
use crate::transfer::sender::Hindrance;
use crate::verbs::Completion;

pub enum Tested {
    Pending,
    /// With its size.
    Done(u32),
}

impl Comm {
    /// Must follow every change to what it reads.
    pub(super) fn choose_way(&mut self) {
        let is_usual = !self.flushes_itself && !self.paused && !self.observers.are_any();
        let is_well = self.failure.is_none() && self.link_fault.is_none();
        if let Some(wire) = &mut self.wire {
            wire.is_plain = is_usual && is_well && wire.fault.is_none() && wire.lanes.count() == 1;
        }
    }

    /// A null handle declines.
    #[inline(always)]
    pub fn send_plain(&mut self, posting: BufferDesc) -> Option<Handle> {
        let (Endpoint::Sender(sender), Some(wire)) = (&mut self.machine, &mut self.wire) else { return None };
        if !wire.is_plain || self.stats.until_sample == 0 {
            return None;
        }
        let (buffer, region) = self.regions.find(posting.memory, posting.address, posting.plain_len()?)?;
        match sender.send_plain(wire, region, buffer, posting.tag) {
            Ok(handle) => {
                self.stats.until_sample -= 1;
                Some(handle)
            }
            Err(Hindrance::NoCredit) => (!self.forage()).then_some(Handle::NULL),
            Err(Hindrance::Unusual) => None,
        }
    }

    /// Follows a send that found no credit. True if one has been fetched.
    #[inline(never)]
    pub(super) fn forage(&mut self) -> bool {
        let (Endpoint::Sender(sender), Some(wire)) = (&mut self.machine, &mut self.wire) else {
            return false;
        };
        sender.forage(wire, self.stats.latest_latency, Instant::now)
    }

    #[inline(always)]
    pub fn receive_plain(&mut self, posting: BufferDesc) -> Option<Handle> {
        let (Endpoint::Receiver(receiver), Some(wire)) = (&mut self.machine, &mut self.wire) else {
            return None;
        };
        if !wire.is_plain || self.stats.until_sample == 0 {
            return None;
        }
        let (buffer, region) = self.regions.find(posting.memory, posting.address, posting.plain_len()?)?;
        let target = Target { buffer, tag: posting.tag, size: 0 };
        let handle = receiver.receive_plain(wire, &self.regions, &region.keys, target)?;
        self.stats.until_sample -= 1;
        Some(handle)
    }

    /// A caller that spins finds completions one at a time, and tests the request that is next to complete. Such a
    /// completion finishes the request on the spot.
    #[inline(always)]
    pub fn test_plain(&mut self, handle: Handle) -> Option<Tested> {
        let wire = self.wire.as_mut().filter(|wire| wire.is_plain)?;
        let (mut space, mut batch) = (Batch::default(), [].as_slice());
        let size = match &mut self.machine {
            Endpoint::Sender(sender) if sender.has_backlog() => return None,
            Endpoint::Sender(sender) => sender.finish_plain(handle, || {
                batch = wire.poll_plain(&mut space);
                let ending =
                    if let [only] = batch { Some(only).filter(|only| ends_send(only, handle)) } else { None };
                ending.map(|only| wire.count_acknowledgement(0, only)).is_some()
            })?,
            Endpoint::Receiver(receiver) => {
                let size = receiver.finish_plain(handle, || {
                    batch = wire.poll_plain(&mut space);
                    if let [only] = batch { notice_in(only) } else { None }
                })?;
                if size.is_some() && !batch.is_empty() {
                    wire.count_notice(0);
                }
                receiver.advance_if_due(wire, &self.regions);
                size
            }
        };
        match size {
            Some(size) => Some(self.count_done(handle, size)),
            None if batch.is_empty() => Some(Tested::Pending),
            None => self.test_after(batch, handle),
        }
    }

    #[inline(never)]
    fn test_after(&mut self, batch: &[Completion], handle: Handle) -> Option<Tested> {
        let wire = self.wire.as_mut()?;
        let size = match &mut self.machine {
            Endpoint::Sender(sender) => {
                wire.take_plain(batch, sender);
                sender.finish_plain(handle, || false)?
            }
            Endpoint::Receiver(receiver) => {
                wire.take_plain(batch, receiver);
                receiver.advance_if_due(wire, &self.regions);
                receiver.finish_plain(handle, || None)?
            }
        };
        Some(size.map_or(Tested::Pending, |size| self.count_done(handle, size)))
    }

    #[inline(always)]
    fn count_done(&mut self, request: Handle, size: u32) -> Tested {
        self.stats.count_done(request, size);
        Tested::Done(size)
    }
}

impl BufferDesc {
    #[inline(always)]
    fn plain_len(&self) -> Option<u32> {
        i32::try_from(self.len).ok().map(i32::cast_unsigned)
    }
}
