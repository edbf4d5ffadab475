//! One process's dumps and journals, merged. What several of them hold counts once; only `dropped` is summed.

use std::collections::BTreeMap;

use keel::observe::event::{Class, DURATION_FIELD, Event, Value};
use keel::observe::origin::Origin;
use keel::observe::reader::Part;
use keel::observe::request_log::Record;

#[derive(Default)]
pub struct Process {
    pub origin: Origin,
    pub dropped: u64,
    pub events: Vec<Event>,
    pub sessions: BTreeMap<u64, Session>,
}

#[derive(Default)]
pub struct Session {
    pub role: Option<String>,
    pub peer: Option<String>,
    pub device: Option<String>,
    /// The requests, each with its training step if it comes from a journal.
    pub requests: Vec<(Record, Option<u64>)>,
}

impl Process {
    pub fn add(&mut self, part: Part) {
        self.dropped = self.dropped.saturating_add(part.dropped);
        for event in &part.events {
            let Some(id) = event.session_id() else { continue };
            let Session { role, peer, device, .. } = self.sessions.entry(id).or_default();
            for (known, field) in [(role, "role"), (peer, "peer"), (device, "device")] {
                *known = known.take().or_else(|| event.fields.get(field).map(ToString::to_string));
            }
        }
        self.events.extend(part.events);
        for batch in part.batches {
            let session = self.sessions.entry(batch.requests.session).or_default();
            session.role = Some(batch.requests.role);
            session.peer = session.peer.take().or(batch.peer);
            session.requests.extend(batch.requests.records.into_iter().map(|record| (record, batch.step)));
        }
    }

    /// Puts everything in order, and removes the repeats.
    pub fn sort(&mut self) {
        self.events.sort();
        self.events.dedup();
        for Session { requests, .. } in self.sessions.values_mut() {
            // Of two that are the same, the one that knows its step stays.
            requests.sort_by_key(|(record, step)| (record.posted_ns, record.sequence, step.is_none()));
            requests.dedup_by_key(|(record, _)| (record.posted_ns, record.sequence));
        }
    }
}

/// A process as its peers name it.
pub fn name_of(origin: &Origin) -> String {
    format!("{} pid {}", origin.host, origin.pid)
}

pub fn title_of(origin: &Origin) -> String {
    origin.rank.map_or_else(|| name_of(origin), |rank| format!("rank {rank} ({})", name_of(origin)))
}

pub fn count_in(event: &Event, field: &str) -> Option<u64> {
    match event.fields.get(field) {
        Some(&Value::Integer(count)) => u64::try_from(count).ok(),
        _ => None,
    }
}

/// When an event began, if it has a duration.
pub fn start_of(event: &Event) -> Option<u64> {
    event.time_ns.checked_sub(count_in(event, DURATION_FIELD).filter(|_| event.class != Class::Step)?)
}

/// The earliest time in a part.
pub fn first_ns(part: &Part) -> Option<u64> {
    let records = part.batches.iter().flat_map(|batch| &batch.requests.records);
    let events = part.events.iter().map(|event| start_of(event).unwrap_or(event.time_ns));
    events.chain(records.map(|record| record.posted_ns.min(record.done_ns))).min()
}
