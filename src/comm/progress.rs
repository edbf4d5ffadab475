//! What the service does to a comm. Each step holds the comm's lock only for a moment: slow verbs calls happen
//! on parts that were taken out.

use std::time::{Duration, Instant};

use super::flush::Loopback;
use super::late_sends::LateSends;
use super::stats::RailStats;
use super::{Comm, Endpoint};
use crate::error::{Error, Kind, Result};
use crate::handle::Handle;
use crate::rdma::completion::Completes;
use crate::rdma::fault::{Fault, LinkFault};
use crate::rdma::qp_set::QpSet;
use crate::transfer::memory::Keys;
use crate::transfer::{Delivered, QpLayout};
use crate::verbs::Completion;

pub struct TickResult {
    /// Something has changed that the session must act on.
    pub wake: bool,
    /// Work waits in software and the owner is not advancing it.
    pub drive_backlog: bool,
    /// Nothing will change until somebody calls.
    pub is_at_rest: bool,
}

/// Counts that change whenever something is acknowledged or arrives.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct ProgressMark {
    /// In this epoch.
    pub acknowledged: u64,
    pub arrived: u64,
}

/// What the NIC may still do to a registration.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    None,
    /// By a send or a flush, which finishes without the peer's help.
    Read,
    Written,
}

impl Comm {
    /// Keeps a comm moving that gets no calls, watches its lanes, and samples its waits.
    pub fn tick(&mut self, now: Instant, elapsed: Duration, stall: Duration) -> TickResult {
        if self.is_poisoned {
            return TickResult {
                wake: std::mem::take(&mut self.fault_pending),
                drive_backlog: false,
                is_at_rest: true,
            };
        }
        let before = self.progress_mark();
        // Credits that wait for company, from a receiver that may have gone quiet.
        if let (Endpoint::Receiver(receiver), Some(wire)) = (&mut self.machine, &mut self.wire) {
            receiver.advance(wire, &self.regions);
        }
        if self.is_waiting_for_data()
            || self.wire.as_ref().is_some_and(QpSet::awaits_completion)
            || self.has_backlog()
        {
            self.progress();
        }
        let (waits, wire) = (self.waits(), &self.wire);
        let is_sending = self.has_undelivered_sends();
        self.stats.tick(waits, |rail| is_sending && wire.iter().any(|wire| wire.is_busy(rail)), now, elapsed);
        let starved = match &mut self.machine {
            Endpoint::Sender(sender) => sender.take_starved(),
            Endpoint::Receiver(_) => false,
        };
        let waits_for_peer = starved || self.is_waiting_for_data() || self.has_backlog();
        let stalled_rail = self.wire.as_mut().and_then(|wire| wire.watch(waits_for_peer, now, stall));
        self.take_wire_fault();
        let changed =
            std::mem::replace(&mut self.stalled_rail, stalled_rail).is_some() != stalled_rail.is_some();
        TickResult {
            wake: changed | std::mem::take(&mut self.fault_pending),
            drive_backlog: self.has_backlog() && self.progress_mark() != before,
            is_at_rest: waits.iter().all(|(_, mark)| mark.is_none())
                && self.wire.as_ref().is_none_or(|wire| !waits_for_peer && !wire.awaits_completion()),
        }
    }

    /// Takes in completions, and gives the peer's NIC something new to acknowledge. Returns [`Self::progress_mark`], or `None`
    /// between epochs.
    pub fn send_keepalive(&mut self) -> Option<ProgressMark> {
        self.progress();
        self.wire.as_mut()?.send_keepalive();
        Some(self.progress_mark())
    }

    pub fn progress_mark(&self) -> ProgressMark {
        let arrived = match &self.machine {
            Endpoint::Sender(_) => 0,
            Endpoint::Receiver(receiver) => receiver.arrived(),
        };
        ProgressMark { acknowledged: self.wire.as_ref().map_or(0, QpSet::progress), arrived }
    }

    pub fn has_backlog(&self) -> bool {
        match &self.machine {
            Endpoint::Sender(sender) => sender.has_backlog(),
            Endpoint::Receiver(receiver) => receiver.has_backlog(),
        }
    }

    fn is_waiting_for_data(&self) -> bool {
        matches!(&self.machine, Endpoint::Receiver(receiver) if receiver.is_waiting())
    }

    pub fn has_undelivered_sends(&self) -> bool {
        matches!(&self.machine, Endpoint::Sender(sender) if sender.undelivered() > 0)
    }

    pub fn open_requests(&self) -> usize {
        match &self.machine {
            Endpoint::Sender(sender) => sender.open_requests(),
            Endpoint::Receiver(receiver) => receiver.open_requests(),
        }
    }

    pub fn use_of(&self, memory: Handle) -> Use {
        match &self.machine {
            _ if self.is_poisoned => Use::Written,
            Endpoint::Sender(sender) if sender.may_read(memory.index()) => Use::Read,
            Endpoint::Receiver(receiver) if receiver.may_be_written(memory.index()) => Use::Written,
            _ if self.flusher.may_read(memory.index()) => Use::Read,
            _ => Use::None,
        }
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Returns the error that stands, which names both ends.
    pub fn fail(&mut self, cause: &Error) -> Error {
        let is_delayed = cause.kind() == Kind::Remote && !self.error_delay.is_zero();
        let failure = self.failure.get_or_insert_with(|| match cause.context(&self.label) {
            error if is_delayed => error.delayed(self.error_delay),
            error => error,
        });
        failure.clone()
    }

    /// Names both ends in the error of a call, as the comm's own failure does already.
    #[cold]
    pub fn label_error(&self, error: Error) -> Error {
        if self.failure.as_ref() == Some(&error) { error } else { error.context(&self.label) }
    }

    /// Has the coming failure show in `test`, and not in `isend`.
    pub fn accept_late_sends(&mut self, slot: usize) {
        if self.failure.is_none() {
            self.late_sends = Some(LateSends::new(slot));
        }
    }

    pub fn link_fault(&self) -> Option<LinkFault> {
        self.link_fault.clone()
    }

    pub fn stalled_rail(&self) -> Option<u8> {
        self.stalled_rail
    }

    /// The first half of a fence. Nothing is posted or completed after it.
    pub fn take_qps(&mut self) -> Option<QpSet> {
        self.stalled_rail = None;
        self.take_wire_fault();
        self.wire.take()
    }

    /// The second half, with what [`QpSet::stop`] found.
    pub fn absorb(&mut self, unseen: &[Completion]) {
        let absorbed = match &mut self.machine {
            _ if self.is_poisoned => Ok(()),
            Endpoint::Sender(sender) => sender.absorb(unseen),
            Endpoint::Receiver(receiver) => receiver.absorb(unseen),
        };
        absorbed.unwrap_or_else(|violation| self.note(Fault::Fatal(violation)));
    }

    pub fn pause_sends(&mut self, paused: bool) {
        self.paused = paused;
        self.choose_way();
    }

    pub fn delivered(&self) -> Delivered {
        match &self.machine {
            _ if self.is_poisoned => Delivered::default(),
            Endpoint::Sender(sender) => sender.delivered(),
            Endpoint::Receiver(receiver) => receiver.delivered(),
        }
    }

    /// Only on a fenced comm.
    pub fn settle(&mut self, theirs: &Delivered) -> Result<()> {
        self.unless_poisoned()?;
        match &mut self.machine {
            Endpoint::Sender(sender) => sender.settle(theirs),
            Endpoint::Receiver(receiver) => receiver.settle(theirs)?,
        }
        Ok(())
    }

    /// Flushes wait from now until [`Self::settle_flushes`].
    pub fn take_loopback(&mut self) -> Option<Loopback> {
        self.flusher.take_loopback()
    }

    /// An address in each GPU registration, with its keys.
    pub fn gpu_samples(&self) -> Vec<(u64, Keys)> {
        self.regions.on_gpu().map(|region| (region.address, region.keys)).collect()
    }

    /// If a flush waits for its readers, what they are made from.
    pub fn unopened_loopback(&self) -> Option<Loopback> {
        self.flusher.unopened().map(Loopback::blueprint)
    }

    /// Returns the loopback if it is no longer wanted, so that it is destroyed outside the lock.
    pub fn install_loopback(&mut self, opened: Result<Loopback, Fault>) -> Option<Loopback> {
        let unwanted = self.flusher.install(opened).unwrap_or_else(|fault| {
            self.note(fault);
            None
        });
        self.progress();
        unwanted
    }

    pub fn reserve_flushes(&mut self) {
        self.flusher.reserve();
    }

    pub fn is_flushing(&self) -> bool {
        self.flusher.is_busy()
    }

    pub fn settle_flushes(&mut self) {
        self.flusher.settle();
    }

    /// Starts an epoch, and replays the journal.
    pub fn resume(
        &mut self,
        wire: QpSet,
        layout: QpLayout,
        loopback: Option<Loopback>,
        flushes_itself: bool,
    ) {
        match &mut self.machine {
            Endpoint::Sender(sender) => sender.resume(layout, wire.cuts),
            Endpoint::Receiver(receiver) => receiver.resume(layout, wire.notices),
        }
        self.stats.rails = wire.nics.iter().map(|nic| RailStats::new(nic.index)).collect();
        loopback.into_iter().for_each(|loopback| self.flusher.resume(loopback));
        (self.wire, self.link_fault, self.flushes_itself) = (Some(wire), None, flushes_itself);
        self.choose_way();
        if self.has_backlog() {
            self.progress();
        }
    }
}
