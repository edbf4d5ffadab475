//! The short way through the data path, for what NCCL does nearly always: one buffer, one lane, nothing amiss.
//!
//! Each function returns `None`, having changed nothing that matters, when the call needs the long way in `data`.
//! A fault only marks the wire as not plain, so the next call or tick finds it.

use std::time::Instant;

use super::data::Posting;
use super::{Comm, Machine};
use crate::session::handle::Handle;
use crate::transfer::receiver::Target;

pub enum Tested {
    Pending,
    /// With its size.
    Done(u32),
}

impl Comm {
    /// Must follow every change to what it reads.
    pub(super) fn choose_way(&mut self) {
        let is_usual = !self.flushes_itself && !self.paused && !self.watchers.are_any();
        let is_well = self.failure.is_none() && self.link_fault.is_none();
        if let Some(wire) = &mut self.wire {
            wire.is_plain = is_usual && is_well && wire.fault.is_none() && wire.lanes.count() == 1;
        }
    }

    /// A null handle declines.
    #[inline(always)]
    pub fn send_plain(&mut self, posting: Posting) -> Option<Handle> {
        let (Machine::Sender(sender), Some(wire)) = (&mut self.machine, &mut self.wire) else { return None };
        let until_sample = self.meter.until_sample.checked_sub(1).filter(|_| wire.is_plain)?;
        let (buffer, region) = self.regions.find(posting.memory, posting.address, posting.plain_len()?)?;
        let handle = sender.send_plain(wire, region, buffer, posting.tag)?;
        if handle.is_null() {
            return (!self.forage()).then_some(handle);
        }
        self.meter.until_sample = until_sample;
        Some(handle)
    }

    /// Follows a send that found no credit. True if one has been fetched.
    #[inline(never)]
    pub(super) fn forage(&mut self) -> bool {
        let (Machine::Sender(sender), Some(wire)) = (&mut self.machine, &mut self.wire) else { return false };
        sender.forage(wire, self.meter.latest_latency, Instant::now)
    }

    #[inline(always)]
    pub fn receive_plain(&mut self, posting: Posting) -> Option<Handle> {
        let (Machine::Receiver(receiver), Some(wire)) = (&mut self.machine, &mut self.wire) else {
            return None;
        };
        let until_sample = self.meter.until_sample.checked_sub(1).filter(|_| wire.is_plain)?;
        let (buffer, region) = self.regions.find(posting.memory, posting.address, posting.plain_len()?)?;
        let target = Target { buffer, tag: posting.tag, size: 0 };
        self.meter.until_sample = until_sample;
        receiver.receive_plain(wire, &self.regions, &region.keys, target)
    }

    #[inline(always)]
    pub fn test_plain(&mut self, handle: Handle) -> Option<Tested> {
        let wire = self.wire.as_mut().filter(|wire| wire.is_plain)?;
        let size = match &mut self.machine {
            Machine::Sender(sender) if !sender.has_backlog() => {
                if !sender.request(handle)?.is_delivered() && !wire.poll_plain(sender) {
                    return Some(Tested::Pending);
                }
                let size = sender.finish(handle)??.buffer.len;
                if handle == self.meter.sampled {
                    self.meter.end_timing();
                }
                size
            }
            Machine::Receiver(receiver) => {
                if !receiver.request(handle)?.is_delivered() && !wire.poll_plain(receiver) {
                    receiver.advance_if_due(wire, &self.regions);
                    return Some(Tested::Pending);
                }
                receiver.advance_if_due(wire, &self.regions);
                receiver.finish_plain(handle)?
            }
            Machine::Sender(_) => return None,
        };
        self.meter.bytes_done += u64::from(size);
        Some(Tested::Done(size))
    }
}

impl Posting {
    #[inline(always)]
    fn plain_len(&self) -> Option<u32> {
        i32::try_from(self.len).ok().map(i32::cast_unsigned)
    }
}
