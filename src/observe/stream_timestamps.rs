//! Events that get their time when a GPU stream reaches them. The driver's callback only stores that time.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::clock::now_ns;
use super::event::Event;

pub const MAX_WAITING: usize = 4096;
/// A bit that is set in a ticket, and in no time before the year 2262.
const IS_TICKET: u64 = 1 << 63;

/// For each waiting event its ticket, and then the time at which the stream reached it.
static SLOTS: [AtomicU64; MAX_WAITING] = [const { AtomicU64::new(0) }; MAX_WAITING];

/// Names a waiting event. It never repeats, so a callback that a captured graph runs again cannot stamp another event.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket(pub u64);

impl Ticket {
    /// Stores the present time. It takes no lock and allocates nothing.
    pub fn stamp(self) {
        let _ = self.slot().compare_exchange(self.0, now_ns(), Relaxed, Relaxed);
    }

    fn slot(self) -> &'static AtomicU64 {
        &SLOTS[self.0 as usize % MAX_WAITING]
    }
}

#[derive(Default)]
pub(super) struct StreamTimestamps {
    waiting: Vec<(Ticket, Event)>,
    used: Vec<Ticket>,
}

impl StreamTimestamps {
    /// Adds an event to those that wait. `None` if too many do.
    pub fn reserve(&mut self, event: Event) -> Option<Ticket> {
        // The clock's first reading allocates, so it must not be the callback's.
        now_ns();
        let ticket = match self.used.pop() {
            Some(Ticket(used)) => Ticket(used + MAX_WAITING as u64),
            None if self.waiting.len() < MAX_WAITING => Ticket(IS_TICKET | self.waiting.len() as u64),
            None => return None,
        };
        ticket.slot().store(ticket.0, Relaxed);
        self.waiting.push((ticket, event));
        Some(ticket)
    }

    pub fn cancel(&mut self, ticket: Ticket) {
        let cancelled = self.waiting.extract_if(.., |(waiting, _)| *waiting == ticket);
        self.used.extend(cancelled.map(|(ticket, _)| ticket));
    }

    /// Takes the events that their streams have reached, with their times.
    pub fn take_reached(&mut self) -> Vec<Event> {
        let reached = self.waiting.extract_if(.., |(ticket, _)| ticket.slot().load(Relaxed) != ticket.0);
        let mut events = Vec::new();
        for (ticket, event) in reached {
            self.used.push(ticket);
            events.push(Event { time_ns: ticket.slot().load(Relaxed), ..event });
        }
        events.sort_by_key(|event| event.time_ns);
        events
    }
}
