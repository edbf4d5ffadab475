//! Dumps and journals, merged by process. What several of them hold counts once; only `dropped` is summed.

use std::collections::{BTreeMap, HashMap};

use keel::observe::event::Event;
use keel::observe::origin::Origin;
use keel::observe::reader::Part;
use keel::observe::request_log::Record;

#[derive(Default)]
pub struct Timeline {
    pub processes: Vec<Process>,
}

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

impl Timeline {
    pub fn add(&mut self, parts: Vec<Part>) {
        for part in parts {
            let process = self.process_of(part.origin);
            process.dropped = process.dropped.saturating_add(part.dropped);
            for event in &part.events {
                let Some(id) = event.session_id() else { continue };
                let Session { role, peer, device, .. } = process.sessions.entry(id).or_default();
                for (known, field) in [(role, "role"), (peer, "peer"), (device, "device")] {
                    *known = known.take().or_else(|| event.fields.get(field).map(ToString::to_string));
                }
            }
            process.events.extend(part.events);
            for batch in part.batches {
                let session = process.sessions.entry(batch.requests.session).or_default();
                session.role = Some(batch.requests.role);
                session.peer = session.peer.take().or(batch.peer);
                session
                    .requests
                    .extend(batch.requests.records.into_iter().map(|record| (record, batch.step)));
            }
        }
    }

    /// Finds or adds a process. Only ranks tell apart containers with one host name and pid, and journals have no rank.
    fn process_of(&mut self, origin: Origin) -> &mut Process {
        let is_same = |Process { origin: known, .. }: &Process| {
            (&known.host, known.pid) == (&origin.host, origin.pid)
                && known.rank.zip(origin.rank).is_none_or(|(known, new)| known == new)
        };
        let at = self.processes.iter().position(is_same).unwrap_or_else(|| {
            self.processes.push(Process::default());
            self.processes.len() - 1
        });
        let process = &mut self.processes[at];
        process.origin = Origin { rank: origin.rank.or(process.origin.rank), ..origin };
        process
    }

    /// Puts everything in order, and removes the repeats.
    pub fn sort(&mut self) {
        self.processes.sort_by_key(|Process { origin, .. }| {
            (origin.rank.unwrap_or(u32::MAX), origin.host.clone(), origin.pid)
        });
        for process in &mut self.processes {
            process.events.sort();
            process.events.dedup();
            for Session { requests, .. } in process.sessions.values_mut() {
                // Of two that are the same, the one that knows its step stays.
                requests.sort_by_key(|(record, step)| (record.posted_ns, record.sequence, step.is_none()));
                requests.dedup_by_key(|(record, _)| (record.posted_ns, record.sequence));
            }
        }
    }

    /// Each process's rank, by the name that its peers know. `None` for a name that several have.
    pub fn ranks(&self) -> HashMap<String, Option<u32>> {
        let mut ranks = HashMap::new();
        for process in &self.processes {
            ranks.entry(process.name()).and_modify(|rank| *rank = None).or_insert(process.origin.rank);
        }
        ranks
    }
}

impl Process {
    fn name(&self) -> String {
        format!("{} pid {}", self.origin.host, self.origin.pid)
    }

    pub fn title(&self) -> String {
        self.origin.rank.map_or_else(|| self.name(), |rank| format!("rank {rank} ({})", self.name()))
    }
}
