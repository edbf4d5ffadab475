//! What a comm tells about itself, and to whom.

use std::time::{Duration, Instant};

use super::observers::ProfilerEvents;
use super::stats::{CounterDelta, Wait, Waits};
use super::{Comm, Endpoint};
use crate::handle::Handle;
use crate::observe::request_log::RequestLog;
use crate::observe::status::Objects;
use crate::transfer::Role;

/// Where a request went, for NCCL's profiler.
#[derive(Clone, Copy)]
pub struct Place {
    pub nic: usize,
    /// 0 between epochs.
    pub qp: u32,
}

impl Comm {
    pub(super) fn waits(&self) -> Waits {
        let (wire, credit, data) = match &self.machine {
            _ if self.failure.is_some() => (None, None, None),
            Endpoint::Sender(sender) => {
                let is_starved = self.wire.as_ref().is_some_and(|wire| sender.is_starved(wire));
                (
                    (sender.undelivered() > 0).then(|| self.progress_mark().acknowledged),
                    is_starved.then(|| sender.posted()),
                    None,
                )
            }
            Endpoint::Receiver(receiver) => (None, None, receiver.is_waiting().then(|| receiver.arrived())),
        };
        [(Wait::Wire, wire), (Wait::Credit, credit), (Wait::Data, data)]
    }

    pub fn waiting(&self, now: Instant) -> Option<(Wait, Duration)> {
        self.stats.waiting(self.waits(), now)
    }

    pub fn drain_counters(&mut self) -> CounterDelta {
        match &self.machine {
            Endpoint::Sender(sender) => self.stats.drain(Role::Sender, sender.reported()),
            Endpoint::Receiver(receiver) => self.stats.drain(Role::Receiver, receiver.reported()),
        }
    }

    /// A region that several comms share counts for each.
    pub fn objects(&self) -> Objects {
        let (lanes, rails) = self.wire.as_ref().map_or((0, 0), |wire| (wire.lanes.count(), wire.cqs.count()));
        let (readers, mrs) = (self.flusher.readers(), self.regions.count() * self.stats.rails.len());
        Objects { qps: (lanes + readers) as u64, cqs: (rails + readers) as u64, mrs: mrs as u64 }
    }

    /// Returns the log that it had.
    pub fn set_trace_log(&mut self, log: Option<Box<RequestLog>>) -> Option<Box<RequestLog>> {
        let earlier = std::mem::replace(&mut self.observers.trace_log, log);
        self.choose_way();
        earlier
    }

    pub(super) fn place(&self) -> Place {
        Place {
            nic: self.stats.rails.first().map_or(0, |rail| rail.nic),
            qp: self.wire.as_ref().map_or(0, |wire| wire.lanes[0].qp.number()),
        }
    }

    pub fn keep_profiler_events(&mut self, request: Handle, events: ProfilerEvents) {
        self.observers.keep_events(request, events);
        self.choose_way();
    }

    pub fn take_profiler_events(&mut self, request: Handle) -> Option<ProfilerEvents> {
        self.observers.take_events(request)
    }
}
