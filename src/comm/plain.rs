//! The short way through the data path, for what NCCL does nearly always: one buffer, one lane, nothing amiss.
//!
//! Each function returns `None`, having changed nothing that matters, when the call needs the long way in `data`.
//! A fault only marks the wire as not plain, so the next call or tick finds it.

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
    /// A null handle declines.
    #[inline(always)]
    pub fn send_plain(&mut self, posting: Posting) -> Option<Handle> {
        let (Machine::Sender(sender), Some(wire)) = (&mut self.machine, &mut self.wire) else { return None };
        if !wire.is_plain || self.paused {
            return None;
        }
        let (buffer, region) = self.regions.find(posting.memory, posting.address, posting.plain_len()?)?;
        sender.send_plain(wire, region, buffer, posting.tag)
    }

    #[inline(always)]
    pub fn receive_plain(&mut self, posting: Posting) -> Option<Handle> {
        let (Machine::Receiver(receiver), Some(wire)) = (&mut self.machine, &mut self.wire) else {
            return None;
        };
        if !wire.is_plain {
            return None;
        }
        let (buffer, region) = self.regions.find(posting.memory, posting.address, posting.plain_len()?)?;
        receiver.receive_plain(
            wire,
            &self.regions,
            &region.keys,
            Target { buffer, tag: posting.tag, size: 0 },
        )
    }

    #[inline(always)]
    pub fn test_plain(&mut self, handle: Handle) -> Option<Tested> {
        let wire = self.wire.as_mut().filter(|wire| wire.is_plain)?;
        let size = match &mut self.machine {
            Machine::Sender(sender) if !sender.has_backlog() => {
                if !sender.request(handle)?.is_delivered() && !wire.poll_plain(sender) {
                    return Some(Tested::Pending);
                }
                sender.finish(handle)??.buffer.len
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
        self.bytes_done += u64::from(size);
        Some(Tested::Done(size))
    }
}

impl Posting {
    #[inline(always)]
    fn plain_len(&self) -> Option<u32> {
        i32::try_from(self.len).ok().map(i32::cast_unsigned)
    }
}
