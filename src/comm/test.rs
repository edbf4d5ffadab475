//! How a `test` ends, for a send and for a receive alike.

use super::faults::Faults;
use super::observers::RequestObservers;
use super::request::Tested;
use super::stats::CommStats;
use crate::error::Result;
use crate::handle::Handle;
use crate::rdma::qp_set::QpSet;
use crate::transfer::receiver::Receive;
use crate::transfer::sender::Send;

/// The answer for a request that is not done.
#[inline(always)]
pub fn pending(qps: Option<&mut QpSet>, faults: &mut Faults) -> Result<Tested> {
    match qps {
        Some(qps) if !qps.has_fault() && faults.failure().is_none() => Ok(Tested::Pending),
        qps => blocked(qps, faults),
    }
}

#[cold]
#[inline(never)]
fn blocked(qps: Option<&mut QpSet>, faults: &mut Faults) -> Result<Tested> {
    if let Some(qps) = qps {
        faults.take_from(qps);
    }
    faults.check().map(|()| Tested::Blocked)
}

/// Tells the caller, the counters and the observers of a request that is done.
pub struct Reporter<'a, F> {
    pub stats: &'a mut CommStats,
    pub observers: &'a mut RequestObservers,
    /// Gives the caller each buffer's position and size.
    pub set_size: F,
}

impl<F: FnMut(usize, u32)> Reporter<'_, F> {
    #[inline(always)]
    pub fn send_done(mut self, handle: Handle, send: &Send) -> Tested {
        self.count(0, send.buffer.len);
        if !self.observers.watch_completions() {
            return Tested::Done;
        }
        self.observers.send_done(self.stats, handle, send)
    }

    #[inline(always)]
    pub fn receive_done(mut self, handle: Handle, receive: &Receive) -> Tested {
        match receive.only_target() {
            Some(only) => self.count(0, only.size),
            None => {
                for (position, target) in receive.targets().iter().enumerate() {
                    self.count(position, target.size);
                }
            }
        }
        if !self.observers.watch_completions() {
            return Tested::Done;
        }
        self.observers.receive_done(handle, receive)
    }

    #[inline(always)]
    fn count(&mut self, position: usize, size: u32) {
        (self.set_size)(position, size);
        self.stats.count_done(size);
    }
}
