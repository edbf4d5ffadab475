//! `isend`, `irecv`, `iflush` and `test`.

use super::fault::Fault;
use super::wire::WorkId;
use super::{Comm, Machine};
use crate::error::{Error, Result, error};
use crate::session::handle::Handle;
use crate::transfer::memory::Buffer;
use crate::transfer::notice::Notice;
use crate::transfer::receiver::{Receiver, Target};
use crate::transfer::sender::Sender;
use crate::transfer::{MAX_GROUP, MAX_MESSAGE};
use crate::verbs::{Completion, opcode};

/// A buffer as the caller describes it.
#[derive(Clone, Copy)]
pub struct Posting {
    pub address: u64,
    /// Negative `int` sizes arrive here as huge ones.
    pub len: usize,
    pub tag: i32,
    pub memory: Handle,
}

impl Comm {
    /// A null handle declines.
    #[inline(always)]
    pub fn send(&mut self, posting: Posting) -> Result<Handle> {
        let Machine::Sender(sender) = &mut self.machine else { return Err(wrong_end("isend", "receive")) };
        if posting.len > MAX_MESSAGE {
            return Err(bad_size(posting.len));
        }
        let buffer = self.regions.check(posting.memory, posting.address, posting.len as u32)?;
        let (Some(wire), None, false) = (&mut self.wire, &self.failure, self.paused) else {
            return self.unless_failed(Handle::NULL);
        };
        let Some((handle, sent)) = sender.send(wire, &self.regions, buffer, posting.tag) else {
            self.starved = true;
            if sender.has_backlog() {
                self.progress();
            }
            return Ok(Handle::NULL);
        };
        if wire.fault.is_some() || sent != buffer.len || self.step_log.is_some() {
            self.after_posting(handle, (sent != buffer.len).then_some((buffer.len, sent)));
        }
        Ok(handle)
    }

    #[inline(always)]
    pub fn receive(&mut self, count: usize, posting: impl Fn(usize) -> Posting) -> Result<Handle> {
        let Machine::Receiver(receiver) = &mut self.machine else { return Err(wrong_end("irecv", "send")) };
        if !(1..=MAX_GROUP).contains(&count) {
            return Err(bad_count("irecv", count));
        }
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let handle = receiver.receive(count, |position| {
            let Posting { address, len, tag, memory } = posting(position);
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
        if self.wire.as_ref().is_some_and(|wire| wire.fault.is_some()) || self.step_log.is_some() {
            self.after_posting(handle, None);
        }
        Ok(handle)
    }

    #[cold]
    fn after_posting(&mut self, handle: Handle, truncation: Option<(u32, u32)>) {
        self.step_log.iter_mut().for_each(|log| log.posted(handle.index()));
        if let Some((len, sent)) = truncation
            && !std::mem::replace(&mut self.warned_of_truncation, true)
        {
            log::warn!(
                "{}: a send of {len} bytes was cut to the {sent} of its receive. The ranks probably disagree on a \
                 collective's size, or on their NCCL settings",
                self.label
            );
        }
        self.take_wire_fault();
    }

    /// A null handle means that no flush is needed.
    pub fn flush(&mut self, count: usize, posting: impl Fn(usize) -> Posting) -> Result<Handle> {
        let Machine::Receiver(_) = self.machine else { return Err(wrong_end("iflush", "send")) };
        if count > MAX_GROUP {
            return Err(bad_count("iflush", count));
        }
        let mut last_on_gpu = None;
        for Posting { address, len, memory, .. } in (0..count).map(posting) {
            let buffer =
                self.regions.check(memory, address, u32::try_from(len).map_err(|_| bad_size(len))?)?;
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
    #[inline(always)]
    pub fn test_send(&mut self, handle: Handle) -> Result<Option<u32>> {
        let Machine::Sender(sender) = &mut self.machine else { return Err(stale_request(handle)) };
        let Some(send) = sender.request(handle) else { return Err(stale_request(handle)) };
        if (!send.is_delivered() || sender.has_backlog())
            && let Some(wire) = &mut self.wire
        {
            wire.poll(|completion| acknowledge(sender, completion));
            sender.advance(wire, &self.regions);
            if wire.fault.is_some() {
                self.take_wire_fault();
                return Ok(None);
            }
        }
        let Some(&send) = sender.request(handle).filter(|send| send.is_delivered()) else {
            return self.unless_failed(None);
        };
        sender.release(handle);
        self.totals.messages += 1;
        self.totals.bytes += u64::from(send.buffer.len);
        if let Some(log) = &mut self.step_log {
            log.done(handle.index(), send.sequence, send.buffer.len, send.tag);
        }
        Ok(Some(send.buffer.len))
    }

    /// Once the receive is done, calls `report` with each position and size.
    #[inline(always)]
    pub fn test_receive(&mut self, handle: Handle, mut report: impl FnMut(usize, u32)) -> Result<bool> {
        if self.flushes_itself && !self.flush_before_reporting(handle)? {
            return Ok(false);
        }
        let Machine::Receiver(receiver) = &mut self.machine else { return Err(stale_request(handle)) };
        let Some(receive) = receiver.request(handle) else { return Err(stale_request(handle)) };
        if (!receive.is_delivered() || receiver.has_backlog())
            && !self.flushes_itself
            && let Some(wire) = &mut self.wire
        {
            let mut violation = None;
            wire.poll(|completion| take_notice(receiver, completion, &mut violation));
            if receiver.has_backlog() {
                receiver.advance_apart(wire, &self.regions);
            }
            if wire.fault.is_some() || violation.is_some() {
                violation.into_iter().for_each(|violation| self.note(Fault::Fatal(violation)));
                self.take_wire_fault();
                return Ok(false);
            }
        }
        let Some(receive) = receiver.request(handle).filter(|receive| receive.is_delivered()) else {
            return self.unless_failed(false);
        };
        for (position, target) in receive.targets().iter().enumerate() {
            report(position, target.size);
            self.totals.messages += 1;
            self.totals.bytes += u64::from(target.size);
            if let Some(log) = &mut self.step_log {
                log.done(handle.index(), receive.first_sequence + position as u64, target.size, target.tag);
            }
        }
        receiver.release(handle);
        Ok(true)
    }

    /// Whether the receive may be reported as it stands.
    #[cold]
    fn flush_before_reporting(&mut self, handle: Handle) -> Result<bool> {
        self.progress();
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
    #[inline(never)]
    pub fn progress(&mut self) {
        let mut violation = None;
        match (&mut self.machine, &mut self.wire) {
            (Machine::Sender(sender), Some(wire)) => {
                wire.poll(|completion| acknowledge(sender, completion));
                sender.advance(wire, &self.regions);
            }
            (Machine::Receiver(receiver), Some(wire)) => {
                wire.poll(|completion| take_notice(receiver, completion, &mut violation));
                receiver.advance_apart(wire, &self.regions);
            }
            (_, None) => {}
        }
        violation.into_iter().for_each(|violation| self.note(Fault::Fatal(violation)));
        self.take_wire_fault();
        self.advance_flushes();
    }

    fn advance_flushes(&mut self) {
        if self.flusher.is_busy()
            && let Err(fault) = self.flusher.advance(&self.regions)
        {
            self.note(fault);
        }
    }

    #[cold]
    pub(super) fn take_wire_fault(&mut self) {
        if let Some(fault) = self.wire.as_mut().and_then(|wire| wire.fault.take()) {
            self.note(fault);
        }
    }

    #[cold]
    pub(super) fn note(&mut self, fault: Fault) {
        match fault {
            Fault::Link(fault) if self.link_fault.is_none() => self.link_fault = Some(fault),
            Fault::Fatal(error) if self.failure.is_none() => self.failure = Some(error.context(&self.label)),
            _ => return,
        }
        self.alarm = true;
    }

    #[inline(always)]
    fn unless_failed<T>(&self, not_yet: T) -> Result<T> {
        self.failure.clone().map_or(Ok(not_yet), Err)
    }
}

impl Machine {
    fn receive(&mut self, handle: Handle) -> Option<&mut crate::transfer::receiver::Receive> {
        match self {
            Self::Receiver(receiver) => receiver.request(handle),
            Self::Sender(_) => None,
        }
    }
}

#[inline(always)]
pub(super) fn acknowledge(sender: &mut Sender, completion: &Completion) {
    let id = WorkId(completion.wr_id);
    sender.on_acknowledged(id.lane(), id.receipt());
}

#[inline(always)]
pub(super) fn take_notice(receiver: &mut Receiver, completion: &Completion, violation: &mut Option<Error>) {
    if completion.opcode == opcode::RECV_WITH_IMM
        && let Err(error) = receiver.on_notice(Notice(u32::from_be(completion.imm_data)), completion.byte_len)
    {
        *violation = Some(error);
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
