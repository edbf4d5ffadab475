//! The process's event recorder. Its lock is the last in every order, and the data path never takes it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::clock::now_ns;
use super::dump::{Dump, Requests};
use super::event::{Class, Event};
use super::event_ring::{EventRing, Line, Retention};
use super::origin::{Origin, Run};
use super::request_log::Record;
use super::status::{Fault, WithCause};
use super::stream_timestamps::{StreamTimestamps, Ticket};
use crate::sys::fork::{self, PerProcess};

#[cfg(test)]
mod tests;

const RECENT_FAULTS: usize = 16;
/// The pause that ends a burst of events of one type.
pub(crate) const BURST_GAP: Duration = Duration::from_secs(10);

static RECORDER: PerProcess<Recorder> = PerProcess::empty();

/// The process's recorder. A forked child gets an empty one.
pub fn get() -> &'static Recorder {
    RECORDER.get_or_init(|| {
        fork::watch(|_| RECORDER.forget());
        Recorder { origin: Origin::here(), run: Run::here(), ..Recorder::default() }
    })
}

impl Event {
    /// Hands the event to the process's recorder.
    pub fn record(self) {
        get().record(self);
    }

    /// The same for an event that explains others, and is to outlast them.
    pub(crate) fn record_cause(self) {
        get().record_as(self, |_, _| Retention::Cause);
    }

    /// The same for a type that comes in bursts. The first of a burst is kept as a cause.
    pub(crate) fn record_first_as_cause(self) {
        get().record_as(self, State::note_burst);
    }
}

#[derive(Default)]
pub struct Recorder {
    /// Who this process is. Read once: a thread of ours must not read the environment while the program may be changing
    /// it.
    origin: Origin,
    run: Run,
    is_tracing: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    kept: EventRing,
    recorded: u64,
    /// The number of the last event drained. A drain removes nothing, so it takes nothing from a later dump.
    drained: u64,
    dropped: u64,
    dropped_since_drain: u64,
    trace: Option<Trace>,
    stream_timestamps: StreamTimestamps,
    /// The time of the last event of each type that comes in bursts.
    bursts: BTreeMap<String, u64>,
}

struct Trace {
    events: EventRing,
    requests: Vec<Requests>,
    /// The bytes left for requests.
    room: usize,
    dropped: u64,
}

/// What a drain yields.
pub enum Drained {
    Nothing,
    Text(Vec<u8>),
    /// Nothing was taken: the oldest event would make a text of this length.
    NeedsRoom(usize),
}

impl Recorder {
    pub fn record(&self, event: Event) {
        self.record_as(event, |_, _| Retention::Ordinary);
    }

    fn record_as(&self, event: Event, retention: impl FnOnce(&mut State, &Event) -> Retention) {
        let mut state = self.lock_with_reached_events();
        // Stamped under the lock, so that the order of events is the order of their times.
        let event = Event { time_ns: now_ns(), ..event };
        let retention = retention(&mut state, &event);
        state.insert(&event, retention);
    }

    /// Holds the event back until its ticket is stamped. `None`, and a drop, if too many wait.
    pub fn reserve(&self, event: Event) -> Option<Ticket> {
        let mut state = self.lock_with_reached_events();
        let ticket = state.stream_timestamps.reserve(event);
        state.count_drops(ticket.is_none().into());
        ticket
    }

    pub fn cancel(&self, ticket: Ticket) {
        self.state.lock().stream_timestamps.cancel(ticket);
    }

    /// Locks the state, and adds the events that their GPU streams have reached.
    fn lock_with_reached_events(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        for event in state.stream_timestamps.take_reached() {
            state.insert(&event, Retention::Ordinary);
        }
        state
    }

    /// Adds requests to the trace, if one is on. `dropped` counts what the caller had no room for.
    pub fn record_requests(&self, session: u64, role: &'static str, records: &[Record], dropped: u64) {
        let state = &mut *self.state.lock();
        let Some(trace) = &mut state.trace else { return };
        let overhead = size_of::<Requests>() + role.len();
        let kept = &records[..records.len().min(trace.room.saturating_sub(overhead) / size_of::<Record>())];
        if !kept.is_empty() {
            trace.room -= overhead + size_of_val(kept);
            trace.requests.push(Requests { session, role: role.to_owned(), records: kept.to_vec() });
        }
        let dropped = dropped + (records.len() - kept.len()) as u64;
        trace.dropped += dropped;
        state.dropped += dropped;
    }

    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    pub(crate) fn run(&self) -> &Run {
        &self.run
    }

    pub fn is_tracing(&self) -> bool {
        self.is_tracing.load(Relaxed)
    }

    /// Events and traced requests that there was no room for.
    pub fn dropped(&self) -> u64 {
        self.state.lock().dropped
    }

    /// The latest faults, the newest last.
    pub fn recent_faults(&self) -> Vec<Fault> {
        self.recent_faults_with_causes().into_iter().map(|fault| fault.inner).collect()
    }

    pub(crate) fn recent_faults_with_causes(&self) -> Vec<WithCause<Fault>> {
        let lines = self.state.lock().kept.newest(Class::Fault, RECENT_FAULTS);
        let events = lines.iter().filter_map(|line| serde_json::from_str::<Event>(&line.json).ok());
        events
            .map(|event| WithCause {
                cause: event.variant_in("cause"),
                end: event.variant_in("end"),
                inner: Fault {
                    time_ns: event.time_ns,
                    session: event.session_id(),
                    text: event.fields.get("text").map(ToString::to_string).unwrap_or_default(),
                    kind: event.kind,
                },
            })
            .collect()
    }

    /// Begins a trace in which requests may take `room` bytes. With `history`, it begins with all the events that are
    /// kept.
    pub fn start_trace(&self, room: usize, history: bool) {
        let mut state = self.lock_with_reached_events();
        let events = if history { state.kept.clone() } else { EventRing::default() };
        state.trace = Some(Trace { events, requests: Vec::new(), room, dropped: 0 });
        self.is_tracing.store(true, Relaxed);
    }

    /// Ends the trace. `finish` hands in the last requests, and returns events for this dump alone.
    pub fn stop_trace(&self, finish: impl FnOnce() -> Vec<Event>) -> Option<Dump> {
        self.is_tracing.store(false, Relaxed);
        let context = finish();
        let Trace { events, requests, dropped, .. } = self.lock_with_reached_events().trace.take()?;
        let events = context.iter().map(|event| Line::of(event, 0)).chain(events.after(0)).collect();
        Some(Dump {
            origin: self.origin.clone(),
            run: self.run.clone(),
            reason: "trace",
            dropped,
            events,
            requests,
        })
    }

    /// A dump of all the events that are kept, drained or not.
    pub fn fatal_dump(&self) -> Dump {
        let state = self.lock_with_reached_events();
        let events = state.kept.after(0);
        Dump {
            origin: self.origin.clone(),
            run: self.run.clone(),
            reason: "fatal_error",
            dropped: state.recorded - events.len() as u64,
            events,
            requests: Vec::new(),
        }
    }

    /// Takes the oldest events that no drain has taken, as many as fit in `room` bytes.
    pub fn drain(&self, room: usize) -> Drained {
        let mut state = self.lock_with_reached_events();
        let events = state.kept.oldest_after(state.drained, room);
        let mut dump = Dump {
            origin: self.origin.clone(),
            run: self.run.clone(),
            reason: "drain",
            dropped: state.dropped_since_drain,
            events,
            requests: Vec::new(),
        };
        let Some(oldest) = dump.events.first() else { return Drained::Nothing };
        // The header can only become shorter as events are left out.
        let mut length = dump.header().len() + 1;
        let least = length + oldest.json.len() + 1;
        dump.events.retain(|line| {
            length += line.json.len() + 1;
            length <= room
        });
        let Some(newest) = dump.events.last() else { return Drained::NeedsRoom(least) };
        (state.drained, state.dropped_since_drain) = (newest.sequence, 0);
        drop(state);
        Drained::Text(dump.into_bytes())
    }
}

impl State {
    fn note_burst(&mut self, event: &Event) -> Retention {
        match self.bursts.insert(event.kind.clone(), event.time_ns) {
            Some(last) if event.time_ns < last + BURST_GAP.as_nanos() as u64 => Retention::Ordinary,
            _ => Retention::Cause,
        }
    }

    fn insert(&mut self, event: &Event, retention: Retention) {
        self.recorded += 1;
        let line = Line::of(event, self.recorded);
        if let Some(trace) = &mut self.trace {
            trace.dropped += trace.events.push(event.class, retention, line.clone(), 0);
        }
        // Every long job outgrows the ring of steps, which is no loss to report unless somebody drains them.
        let is_missed = event.class != Class::Step || self.drained > 0;
        let evicted = self.kept.push(event.class, retention, line, self.drained);
        self.count_drops(if is_missed { evicted } else { 0 });
    }

    fn count_drops(&mut self, count: u64) {
        self.dropped += count;
        self.dropped_since_drain += count;
    }
}
