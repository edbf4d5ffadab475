//! `test`: looks its request up, polls if that is not delivered, applies the completions, and reports.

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
use crate::transfer::receiver::Receiver;
use crate::transfer::sender::Sender;

/// What a request is found to be before any poll.
pub enum Lookup {
    /// A send that was delivered, and is released now.
    Done,
    Open(Open),
    /// It is left to [`Test::finish_send`] or [`Test::finish_receive`].
    Other,
}

/// An open request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Open {
    UndeliveredSend,
    UndeliveredReceive,
    DeliveredReceive,
}

/// What a request is after a poll.
pub enum Tested {
    Pending,
    /// It is released.
    Done,
    /// The same, and an observer is to hear of it.
    Observed,
}

/// One call of `test`, with the parts of the comm that both ends have.
///
/// It has three steps. The lookup and the poll answer if that is simple, and the last gives any other answer.
pub struct Test<'a, S> {
    pub request: Handle,
    /// Gets each buffer's position and size, as the request is released.
    pub set_size: S,
    pub qps: &'a mut Option<QpSet>,
    pub regions: &'a Regions,
    pub faults: &'a mut Faults,
    pub observers: &'a RequestObservers,
    pub stats: &'a mut CommStats,
}

impl<S: Fn(usize, u32)> Test<'_, S> {
    /// It cannot panic.
    #[inline(always)]
    pub fn look_up_send(mut self, SendComm { sender, .. }: &mut SendComm) -> Lookup {
        let Some(send) = sender.request(self.request) else { return Lookup::Other };
        if !send.is_delivered() {
            Lookup::Open(Open::UndeliveredSend)
        } else if !self.observers.watch_completions() && self.release_send(sender) {
            Lookup::Done
        } else {
            Lookup::Other
        }
    }

    /// It cannot panic.
    #[inline(always)]
    pub fn look_up_receive(self, RecvComm { receiver, .. }: &mut RecvComm) -> Lookup {
        let Some(receive) = receiver.request(self.request) else { return Lookup::Other };
        Lookup::Open(if receive.is_delivered() { Open::DeliveredReceive } else { Open::UndeliveredReceive })
    }

    #[inline(always)]
    pub fn poll_send(mut self, SendComm { sender, .. }: &mut SendComm) -> Option<Tested> {
        let qps = self.qps.as_mut()?;
        qps.poll(sender);
        sender.advance(qps, self.regions);
        if self.release_send(sender) { Some(self.done()) } else { self.pending_if_well() }
    }

    #[inline(always)]
    pub fn poll_receive(self, comm: &mut RecvComm) -> Option<Tested> {
        let qps = self.qps.as_mut()?;
        if qps.poll(&mut comm.receiver) == Polled::Nothing {
            return self.pending_if_well();
        }
        comm.receiver.advance_if_due(qps, self.regions);
        self.report_receive(comm)
    }

    #[inline(always)]
    pub fn report_receive(mut self, RecvComm { receiver, far }: &mut RecvComm) -> Option<Tested> {
        if far.is_some() {
            return None;
        }
        if self.release_receive(receiver) { Some(self.done()) } else { self.pending_if_well() }
    }

    #[inline(always)]
    pub fn finish_send(mut self, comm: &mut SendComm) -> Result<bool> {
        if comm.sender.request(self.request).is_some() && self.release_send(&mut comm.sender) {
            return Ok(true);
        }
        comm.check_open(self.request)?;
        self.pending()
    }

    /// It also takes flushes.
    #[inline(always)]
    pub fn finish_receive(mut self, comm: &mut RecvComm, flusher: &mut Flusher) -> Result<bool> {
        let Some(receive) = comm.receiver.request(self.request) else {
            return flusher.test(self.regions, self.faults, self.request);
        };
        if comm.far.is_some() {
            if !is_visible_from_afar(self.request, comm, flusher, self.qps, self.regions, self.faults)? {
                return Ok(false);
            }
        } else if !receive.is_delivered() {
            return self.pending();
        }
        Ok(self.release_receive(&mut comm.receiver))
    }

    /// Reports and releases the open send, if it is delivered.
    #[inline(always)]
    fn release_send(&mut self, sender: &mut Sender) -> bool {
        let Some(size) = sender.finish(self.request) else { return false };
        self.report(0, size);
        true
    }

    #[inline(always)]
    fn release_receive(&mut self, receiver: &mut Receiver) -> bool {
        receiver.finish(
            self.request,
            #[inline(always)]
            |position, size| self.report(position, size),
        )
    }

    #[inline(always)]
    fn report(&mut self, position: usize, size: u32) {
        self.stats.count_done(size);
        (self.set_size)(position, size);
    }

    #[inline(always)]
    fn done(&self) -> Tested {
        if self.observers.watch_completions() { Tested::Observed } else { Tested::Done }
    }

    #[inline(always)]
    fn pending_if_well(&self) -> Option<Tested> {
        let is_well = !self.qps.as_ref()?.has_fault() && self.faults.failure().is_none();
        (is_well && [self.faults.wakes_session, self.faults.diverts_tests] == [false; 2])
            .then_some(Tested::Pending)
    }

    fn pending(self) -> Result<bool> {
        if let Some(qps) = self.qps {
            self.faults.take_from(qps);
        }
        self.faults.check().map(|()| false)
    }
}

/// Moves a comm on a far NIC on, and returns whether the GPU can see all of an open receive. NCCL would not ask for the
/// flush that such a NIC needs.
#[cold]
#[inline(never)]
fn is_visible_from_afar(
    request: Handle,
    comm: &mut RecvComm,
    flusher: &mut Flusher,
    qps: &mut Option<QpSet>,
    regions: &Regions,
    faults: &mut Faults,
) -> Result<bool> {
    comm.progress(qps.as_mut(), regions, faults);
    if let Some(qps) = qps {
        faults.take_from(qps);
    }
    let (staging, index) = (comm.receiver.staging(), request.index());
    let (is_staged, is_flushed) =
        staging.map_or((false, false), |it| (it.holds(index), it.is_flushed(index)));
    let can_copy = comm.far.as_ref().is_some_and(|far| !far.is_stopped);
    match comm.receiver.request(request).filter(|receive| receive.is_delivered()) {
        // What a peer sent before it left can still be copied.
        Some(_) if is_staged && can_copy => Ok(false),
        Some(receive) if !is_staged => Ok(is_flushed || flusher.flush_receive(regions, faults, receive)?),
        _ => faults.check().map(|()| false),
    }
}
