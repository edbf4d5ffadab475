//! `isend`, `irecv`, `iflush` and `test` in every case. `plain` has a shorter way for the usual one.

use super::late_sends::LateSends;
use super::report::Place;
use super::{Comm, Endpoint};
use crate::error::{Error, Result, error};
use crate::handle::{Handle, Kind};
use crate::rdma::fault::Fault;
use crate::transfer::memory::Buffer;
use crate::transfer::receiver::{Receive, Target};
use crate::transfer::{MAX_GROUP, MAX_MESSAGE};

/// A buffer as the caller describes it.
#[derive(Clone, Copy)]
pub struct BufferDesc {
    pub address: u64,
    /// Negative `int` sizes arrive here as huge ones.
    pub len: usize,
    pub tag: i32,
    pub memory: Handle,
}

pub struct Posted {
    /// Null declines.
    pub request: Handle,
    /// NCCL's profiler is to be told of it.
    pub for_profiler: Option<Place>,
}

impl Posted {
    pub const DECLINED: Self = Self { request: Handle::NULL, for_profiler: None };
}

impl Comm {
    pub fn send(&mut self, posting: BufferDesc) -> Result<Posted> {
        let Endpoint::Sender(sender) = &mut self.machine else { return Err(wrong_end("isend", "receive")) };
        if posting.len > MAX_MESSAGE {
            return Err(bad_size(posting.len));
        }
        let buffer = self.regions.check(posting.memory, posting.address, posting.len as u32)?;
        let (Some(wire), None, false) = (&mut self.wire, &self.failure, self.paused) else {
            return self.send_without_wire();
        };
        let Some((handle, sent)) = sender.send(wire, &self.regions, buffer, posting.tag) else {
            if sender.has_backlog() {
                self.progress();
            } else if sender.is_starved(wire) {
                self.forage();
            }
            return Ok(Posted::DECLINED);
        };
        if sent != buffer.len {
            self.warn_of_truncation(buffer.len, sent);
        }
        Ok(self.after_posting(handle))
    }

    #[cold]
    fn send_without_wire(&mut self) -> Result<Posted> {
        let Some(failure) = &self.failure else { return Ok(Posted::DECLINED) };
        let late_sends = self.late_sends.as_mut().filter(|_| !failure.is_logged());
        let request = late_sends.and_then(LateSends::accept).ok_or_else(|| failure.clone())?;
        Ok(Posted { request, for_profiler: None })
    }

    pub fn receive(&mut self, count: usize, posting: impl Fn(usize) -> BufferDesc) -> Result<Posted> {
        let Endpoint::Receiver(receiver) = &mut self.machine else { return Err(wrong_end("irecv", "send")) };
        if !(1..=MAX_GROUP).contains(&count) {
            return Err(bad_count("irecv", count));
        }
        // While the failure is kept from NCCL, a receive waits as it would for a slow peer.
        if let Some(failure) = self.failure.as_ref().filter(|failure| failure.remaining_delay().is_none()) {
            return Err(failure.clone());
        }
        let handle = receiver.receive(count, |position| {
            let BufferDesc { address, len, tag, memory } = posting(position);
            if len > isize::MAX as usize {
                return Err(bad_size(len));
            }
            // No send is longer, so the rest of a larger buffer is never written.
            Ok(Target {
                buffer: self.regions.check(memory, address, len.min(MAX_MESSAGE) as u32)?,
                tag,
                size: 0,
            })
        })?;
        if let Some(wire) = &mut self.wire {
            receiver.advance(wire, &self.regions);
        }
        Ok(self.after_posting(handle))
    }

    fn after_posting(&mut self, request: Handle) -> Posted {
        let is_sample = self.stats.is_sample();
        if is_sample && request.is(Kind::Send) {
            self.stats.begin_timing(request);
        }
        let for_profiler = (is_sample || self.observers.is_profiled()).then(|| self.place());
        self.observers.posted(request);
        self.take_wire_fault();
        self.choose_way();
        Posted { request, for_profiler }
    }

    #[cold]
    fn warn_of_truncation(&mut self, len: u32, sent: u32) {
        if !std::mem::replace(&mut self.warned_of_truncation, true) {
            log::warn!(
                "{}: a send of {len} bytes was cut to the {sent} of its receive. NCCL 2.20 to 2.23 do this with \
                 registered buffers; otherwise the ranks disagree on a collective's size or on their settings",
                self.label
            );
        }
    }

    /// A null handle means that no flush is needed.
    pub fn flush(&mut self, count: usize, posting: impl Fn(usize) -> BufferDesc) -> Result<Handle> {
        let Endpoint::Receiver(_) = self.machine else { return Err(wrong_end("iflush", "send")) };
        if count > MAX_GROUP {
            return Err(bad_count("iflush", count));
        }
        let mut last_on_gpu = None;
        for BufferDesc { address, len, memory, .. } in (0..count).map(posting) {
            if len > MAX_MESSAGE {
                return Err(bad_size(len));
            }
            // One byte is read. NCCL 2.20 to 2.23 pass a size that may run past the registration's end.
            let buffer = self.regions.check(memory, address, len.min(1) as u32)?;
            last_on_gpu = self.regions.of(&buffer).on_gpu.then_some(buffer).or(last_on_gpu);
        }
        last_on_gpu.map_or(Ok(Handle::NULL), |buffer| self.begin_flush(buffer))
    }

    fn begin_flush(&mut self, buffer: Buffer) -> Result<Handle> {
        let handle = self.flusher.begin(buffer)?;
        self.advance_flushes();
        Ok(handle)
    }

    /// The size, once the send is done.
    pub fn test_send(&mut self, handle: Handle) -> Result<Option<u32>> {
        self.progress();
        let Endpoint::Sender(sender) = &mut self.machine else { return Err(stale_request(handle)) };
        let send = match sender.finish(handle) {
            Some(Some(send)) => send,
            None if !self.late_sends.as_ref().is_some_and(|late| late.contains(handle)) => {
                return Err(stale_request(handle));
            }
            _ => return self.unless_failed(None),
        };
        self.stats.count_done(handle, send.buffer.len);
        self.observers.done(handle, send.sequence, send.buffer.len, send.tag);
        Ok(Some(send.buffer.len))
    }

    /// Once the receive is done, calls `report` with each position and size.
    pub fn test_receive(&mut self, handle: Handle, mut report: impl FnMut(usize, u32)) -> Result<bool> {
        self.progress();
        if self.flushes_itself && !self.flush_before_reporting(handle)? {
            return Ok(false);
        }
        let Endpoint::Receiver(receiver) = &mut self.machine else { return Err(stale_request(handle)) };
        let receive = receiver.request(handle).ok_or_else(|| stale_request(handle))?;
        if !receive.is_delivered() {
            return self.unless_failed(false);
        }
        for (position, target) in receive.targets().iter().enumerate() {
            report(position, target.size);
            self.stats.count_done(handle, target.size);
            self.observers.done(handle, receive.first_sequence + position as u64, target.size, target.tag);
        }
        receiver.release(handle);
        Ok(true)
    }

    /// Whether the receive may be reported as it stands.
    #[cold]
    fn flush_before_reporting(&mut self, handle: Handle) -> Result<bool> {
        let Some(receive) = self.machine.receive(handle).filter(|receive| receive.is_delivered()) else {
            return Ok(true);
        };
        let mut flush = receive.flush;
        if flush.is_null() {
            let mut filled =
                receive.targets().iter().filter(|target| target.size > 0).map(|target| target.buffer);
            let on_gpu = filled.rfind(|buffer| self.regions.is_on_gpu(buffer));
            flush = on_gpu.map_or(Ok(Handle::NULL), |buffer| self.begin_flush(buffer))?;
            self.machine.receive(handle).into_iter().for_each(|receive| receive.flush = flush);
        }
        if flush.is_null() { Ok(true) } else { self.test_flush(flush) }
    }

    pub fn test_flush(&mut self, handle: Handle) -> Result<bool> {
        self.advance_flushes();
        match self.flusher.take_if_finished(handle) {
            None => Err(stale_request(handle)),
            // What a peer sent before it left can still be flushed.
            Some(false) if !self.flusher.is_reading() => self.unless_failed(false),
            Some(is_finished) => Ok(is_finished),
        }
    }

    /// Takes in completions, and posts what was waiting for them.
    pub fn progress(&mut self) {
        if self.is_poisoned {
            return;
        }
        match (&mut self.machine, &mut self.wire) {
            (Endpoint::Sender(sender), Some(wire)) => {
                wire.poll(sender, &mut self.stats.rails);
                sender.advance(wire, &self.regions);
            }
            (Endpoint::Receiver(receiver), Some(wire)) => {
                wire.poll(receiver, &mut self.stats.rails);
                receiver.advance_if_due(wire, &self.regions);
            }
            (_, None) => {}
        }
        self.take_wire_fault();
        self.advance_flushes();
    }

    fn advance_flushes(&mut self) {
        self.fault_pending |= self.flusher.unopened().is_some();
        if self.flusher.is_busy()
            && let Err(fault) = self.flusher.advance(&self.regions)
        {
            self.note(fault);
        }
    }

    pub(super) fn take_wire_fault(&mut self) {
        if let Some(fault) = self.wire.as_mut().and_then(|wire| wire.fault.take()) {
            self.note(fault);
        }
    }

    #[cold]
    pub(super) fn note(&mut self, fault: Fault) {
        self.wire.iter_mut().for_each(|wire| wire.is_plain = false);
        match fault {
            Fault::Link(fault) if self.link_fault.is_none() => self.link_fault = Some(fault),
            Fault::Fatal(error) if self.failure.is_none() => drop(self.fail(&error)),
            _ => return,
        }
        self.fault_pending = true;
    }

    #[inline(always)]
    pub(super) fn unless_failed<T>(&self, not_yet: T) -> Result<T> {
        self.failure.clone().map_or(Ok(not_yet), Err)
    }
}

impl Endpoint {
    fn receive(&mut self, handle: Handle) -> Option<&mut Receive> {
        match self {
            Self::Receiver(receiver) => receiver.request(handle),
            Self::Sender(_) => None,
        }
    }
}

#[cold]
pub fn stale_request(handle: Handle) -> Error {
    error!(InvalidArgument, "request {handle} is stale: it was already reported done, or never made")
}

#[cold]
fn wrong_end(call: &str, end: &str) -> Error {
    error!(InvalidArgument, "{call} was called on a {end} comm")
}

#[cold]
fn bad_count(call: &str, count: usize) -> Error {
    error!(Internal, "{call} was given {} buffers, and takes 1 to {MAX_GROUP}", count as isize)
}

#[cold]
fn bad_size(len: usize) -> Error {
    error!(
        InvalidArgument,
        "a size of {} bytes is out of range: a message has 0 to {MAX_MESSAGE}", len as isize
    )
}
