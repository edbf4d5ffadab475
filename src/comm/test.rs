//! `test`: polls, applies the completions, and then looks its request up.

use super::faults::Faults;
use super::flush::Flusher;
use super::observers::RequestObservers;
use super::recv::RecvComm;
use super::send::SendComm;
use super::stats::CommStats;
use crate::error::Result;
use crate::handle::Handle;
use crate::rdma::qp_set::{Polled, QpSet};
use crate::transfer::memory::Regions;
use crate::transfer::receiver::Receive;
use crate::transfer::sender::Send;

/// The answer for a request of one buffer.
pub enum Tested {
    Pending,
    Done { size: u32 },
}

/// One call of `test`, with the parts of the comm that both ends have.
///
/// It has two halves. The first polls, and answers if that is simple. The second gives any other answer.
pub struct Test<'a> {
    pub request: Handle,
    pub qps: &'a mut Option<Box<QpSet>>,
    pub regions: &'a Regions,
    pub faults: &'a mut Faults,
    pub observers: &'a mut RequestObservers,
    pub stats: &'a mut CommStats,
}

impl Test<'_> {
    #[inline(always)]
    pub fn poll_send(self, SendComm { sender, .. }: &mut SendComm) -> Option<Tested> {
        if !sender.request(self.request)?.is_delivered() {
            let qps = self.qps.as_deref_mut()?;
            if qps.poll(sender) == Polled::Nothing && !sender.has_backlog() {
                return pending_if_well(qps, self.faults);
            }
            sender.advance(qps, self.regions);
        }
        if self.observers.watch_completions() {
            return None;
        }
        let size = sender.finish(self.request, |send| send.buffer.len)?;
        self.stats.count_done(size);
        Some(Tested::Done { size })
    }

    #[inline(always)]
    pub fn poll_receive(self, RecvComm { receiver, flushes_itself }: &mut RecvComm) -> Option<Tested> {
        if !receiver.request(self.request)?.is_delivered() {
            let qps = self.qps.as_deref_mut()?;
            if qps.poll(receiver) == Polled::Nothing {
                return pending_if_well(qps, self.faults);
            }
            receiver.advance_if_due(qps, self.regions);
        }
        if self.observers.watch_completions() || *flushes_itself {
            return None;
        }
        let size = receiver.finish_single(self.request)?;
        self.stats.count_done(size);
        Some(Tested::Done { size })
    }

    #[inline(always)]
    pub fn finish_send(self, comm: &mut SendComm, set_size: impl Fn(usize, u32)) -> Result<bool> {
        let report = |send: &Send| {
            set_size(0, send.buffer.len);
            self.stats.count_done(send.buffer.len);
            self.observers.send_done(self.stats, self.request, send);
        };
        if comm.sender.finish(self.request, report).is_some() {
            return Ok(true);
        }
        comm.check_open(self.request)?;
        self.pending()
    }

    /// It also takes flushes.
    #[inline(always)]
    pub fn finish_receive(
        self,
        comm: &mut RecvComm,
        flusher: &mut Flusher,
        set_size: impl Fn(usize, u32),
    ) -> Result<bool> {
        let Some(receive) = comm.receiver.request(self.request) else {
            return flusher.test(self.regions, self.faults, self.request);
        };
        if !receive.is_delivered() {
            return self.pending();
        }
        if comm.flushes_itself && !flusher.flush_receive(self.regions, self.faults, receive)? {
            return Ok(false);
        }
        let report = |receive: &Receive| {
            for (position, target) in receive.targets().iter().enumerate() {
                set_size(position, target.size);
                self.stats.count_done(target.size);
            }
            self.observers.receive_done(self.request, receive);
        };
        Ok(comm.receiver.finish(self.request, report).is_some())
    }

    fn pending(self) -> Result<bool> {
        if let Some(qps) = self.qps {
            self.faults.take_from(qps);
        }
        self.faults.check().map(|()| false)
    }
}

#[inline(always)]
fn pending_if_well(qps: &QpSet, faults: &Faults) -> Option<Tested> {
    (!qps.has_fault() && faults.failure().is_none() && !faults.wakes_session).then_some(Tested::Pending)
}
