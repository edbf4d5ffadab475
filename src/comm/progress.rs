//! What a comm's session asks of it in the same way at either end: to move, what it waits for, what it has delivered.

use super::far::Distance;
use super::faults::Faults;
use super::recv::RecvComm;
use super::send::SendComm;
use super::stats::Waits;
use crate::error::Result;
use crate::rdma::completion::CompletionSink;
use crate::rdma::qp_set::{Polled, QpSet};
use crate::transfer::memory::Regions;
use crate::transfer::receiver::Receive;
use crate::transfer::{Delivered, QpLayout};
use crate::verbs::Wc;

/// What a tick found.
pub struct TickResult {
    /// Something has changed that the session must act on.
    pub wake: bool,
    /// A period of bulk traffic has ended, which the session may judge when it has time.
    pub has_period: bool,
    /// It has large sends in flight.
    pub sends_bulk: bool,
    /// Work waits in software, and the caller is not advancing it.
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
    /// By a send, a flush or a copy from staging memory, which finishes without the peer's help.
    Read,
    Written,
}

/// A comm's end of its connection. An explicit discriminant is quicker to test.
#[repr(u8)]
#[allow(clippy::large_enum_variant, reason = "a box would cost each call a cache miss")]
pub enum Endpoint {
    Send(SendComm),
    Recv(RecvComm),
    /// A panic may have left its requests half changed, so they are gone.
    Poisoned,
}

impl Endpoint {
    /// Takes in all completions, and posts what was waiting for them.
    pub fn progress(&mut self, qps: Option<&mut QpSet>, regions: &Regions, faults: &mut Faults) {
        match (self, qps) {
            (Self::Send(SendComm { sender, .. }), Some(qps)) => {
                while qps.poll(sender) == Polled::Batch {}
                sender.end_hold();
                sender.advance(qps, regions);
            }
            (Self::Recv(comm), qps) => comm.progress(qps, regions, faults),
            _ => {}
        }
    }

    /// Whether work waits in software.
    pub fn has_backlog(&self) -> bool {
        match self {
            Self::Send(comm) => comm.sender.has_backlog(),
            Self::Recv(RecvComm { receiver, .. }) => {
                receiver.has_backlog() || receiver.staged().any(Receive::is_delivered)
            }
            Self::Poisoned => false,
        }
    }

    pub fn waits_for_data(&self) -> bool {
        matches!(self, Self::Recv(comm) if comm.receiver.is_waiting())
    }

    pub fn has_undelivered_sends(&self) -> bool {
        matches!(self, Self::Send(comm) if comm.sender.undelivered() > 0)
    }

    pub fn waits(&self, qps: Option<&QpSet>) -> Waits {
        match self {
            Self::Send(SendComm { sender, .. }) => Waits {
                acknowledgement: (sender.undelivered() > 0).then(|| qps.map_or(0, QpSet::acknowledged)),
                credit: qps.is_some_and(|qps| sender.is_starved(qps)).then(|| sender.accepted()),
                data: None,
            },
            _ => Waits { data: self.waits_for_data().then(|| self.arrived()), ..Waits::default() },
        }
    }

    pub fn arrived(&self) -> u64 {
        if let Self::Recv(comm) = self { comm.receiver.arrived() } else { 0 }
    }

    pub fn open_requests(&self) -> usize {
        match self {
            Self::Send(comm) => comm.sender.open_requests(),
            Self::Recv(comm) => comm.receiver.open_requests(),
            Self::Poisoned => 0,
        }
    }

    /// How many messages have been reported done, if that is still known.
    pub fn reported(&self) -> Option<u64> {
        match self {
            Self::Send(comm) => Some(comm.sender.reported()),
            Self::Recv(comm) => Some(comm.receiver.reported()),
            Self::Poisoned => None,
        }
    }

    pub fn use_of(&self, region: usize) -> Use {
        match self {
            Self::Send(comm) if comm.sender.may_read(region) => Use::Read,
            Self::Recv(comm) if comm.receiver.may_be_written(region) => Use::Written,
            Self::Recv(comm)
                if comm.receiver.staged().flat_map(Receive::targets).any(|it| it.buffer.uses(region)) =>
            {
                Use::Read
            }
            Self::Poisoned => Use::Written,
            _ => Use::None,
        }
    }

    pub fn absorb(&mut self, completions: &[Wc]) -> Result<()> {
        match self {
            Self::Send(comm) => comm.sender.absorb(completions),
            Self::Recv(comm) => comm.receiver.absorb(completions),
            Self::Poisoned => Ok(()),
        }
    }

    pub fn delivered(&self) -> Delivered {
        match self {
            Self::Send(comm) => comm.sender.delivered(),
            Self::Recv(comm) => comm.receiver.delivered(),
            Self::Poisoned => Delivered::default(),
        }
    }

    pub fn resume(&mut self, qps: &QpSet, layout: QpLayout, distance: Distance, faults: &mut Faults) {
        match self {
            Self::Send(comm) => comm.sender.resume(layout, qps.max_write()),
            Self::Recv(comm) => {
                comm.set_distance(distance, faults);
                comm.receiver.resume(layout, qps.recv_depth());
            }
            Self::Poisoned => {}
        }
    }
}
