//! Every process that the documents describe or mention, each once.

use std::collections::HashMap;
use std::fmt;

use keel::observe::status::{Nic, Session, Status};
use serde::Serialize;

use crate::document::{Document, Silent};

pub const NS_PER_MS: u64 = 1_000_000;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Who {
    pub rank: Option<u32>,
    /// Host and pid.
    pub name: String,
    pub id: String,
}

impl Who {
    pub fn host(&self) -> &str {
        self.name.rsplit_once(" pid ").map_or(&self.name, |(host, _)| host)
    }
}

impl fmt::Display for Who {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.rank {
            Some(rank) if formatter.alternate() => write!(formatter, "rank {rank} ({})", self.name),
            Some(rank) => write!(formatter, "rank {rank}"),
            None => formatter.write_str(&self.name),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    Responding,
    Stopped,
    Unreachable,
    #[default]
    Unseen,
}

#[derive(Default)]
pub struct Entry<'a> {
    pub who: Who,
    /// The state according to the newest report, its own or another's.
    pub state: State,
    state_ns: u64,
    /// The newest status that it gave.
    pub status: Option<&'a Status>,
    /// Why it gave no status, according to its host.
    pub silent: Option<&'a Silent>,
    /// Processes with the same number share NICs. Host names would not do: containers may share one.
    pub host_id: usize,
}

impl<'a> Entry<'a> {
    pub fn nic(&self, name: &str) -> Option<&'a Nic> {
        self.status?.nics.iter().map(|nic| &nic.inner).find(|nic| nic.name == name)
    }

    fn update_state(&mut self, state: State, time_ns: u64) {
        if time_ns >= self.state_ns {
            (self.state, self.state_ns) = (state, time_ns);
        }
    }
}

#[derive(Default)]
pub struct ProcessIndex<'a> {
    pub entries: Vec<Entry<'a>>,
    by_id: HashMap<&'a str, usize>,
    /// Positions by name. `None` for a name that several have.
    by_name: HashMap<String, Option<usize>>,
}

impl<'a> ProcessIndex<'a> {
    /// Indexes the documents. A peer's report overrules a process's own only if it is `margin_ms` newer.
    pub fn of(documents: &'a [Document], margin_ms: u64) -> Self {
        let (mut index, mut host_ids) = (Self::default(), HashMap::new());
        for (host_id, document) in documents.iter().enumerate() {
            for process in document.processes.iter().map(|answered| &answered.status) {
                let entry = index.insert(&process.id, &process.name, process.rank);
                if entry.status.is_none_or(|known| known.time_ns < process.time_ns) {
                    (entry.status, entry.host_id) = (Some(process), host_id);
                    entry.update_state(State::Responding, process.time_ns);
                }
            }
        }
        for process in index.entries.iter().filter_map(|entry| entry.status).collect::<Vec<_>>() {
            let reported_ns = process.time_ns.saturating_sub(margin_ms.saturating_mul(NS_PER_MS));
            for peer in process.all_peers() {
                let entry = index.insert(&peer.id, &peer.name, None);
                match peer.standing.as_str() {
                    "stopped" => entry.update_state(State::Stopped, reported_ns),
                    "unreachable" => entry.update_state(State::Unreachable, reported_ns),
                    _ => {}
                }
            }
            for session in process.sessions.iter().chain(&process.failed_sessions) {
                index.insert(&session.peer_id, &session.peer, session.peer_rank);
            }
        }
        for document in documents {
            for silent in &document.stopped {
                let known = Some(silent.name.clone()).filter(|name| !name.is_empty());
                let name = known.unwrap_or_else(|| format!("{} pid {}", document.host, silent.pid));
                let entry = index.insert(&silent.id, &name, silent.rank);
                entry.silent = Some(silent);
                if silent.state != "unreadable" {
                    entry.update_state(State::Stopped, document.time_ns);
                }
            }
        }
        for entry in index.entries.iter_mut().filter(|entry| entry.status.is_none()) {
            let next = documents.len() + host_ids.len();
            entry.host_id = *host_ids.entry(entry.who.host().to_owned()).or_insert(next);
        }
        index
    }

    pub fn peer_of(&self, session: &Session) -> Option<usize> {
        self.find(&session.peer_id, &session.peer)
    }

    fn find(&self, id: &str, name: &str) -> Option<usize> {
        if id.is_empty() { *self.by_name.get(name)? } else { self.by_id.get(id).copied() }
    }

    fn insert(&mut self, id: &'a str, name: &str, rank: Option<u32>) -> &mut Entry<'a> {
        let at = self.find(id, name).unwrap_or_else(|| {
            let at = self.entries.len();
            let who = Who { rank, name: name.to_owned(), id: id.to_owned() };
            self.entries.push(Entry { who, ..Entry::default() });
            self.by_id.insert(id, at);
            self.by_name.entry(name.to_owned()).and_modify(|known| *known = None).or_insert(Some(at));
            at
        });
        let entry = &mut self.entries[at];
        entry.who.rank = entry.who.rank.or(rank);
        entry
    }
}

impl<'a> std::ops::Index<usize> for ProcessIndex<'a> {
    type Output = Entry<'a>;

    fn index(&self, index: usize) -> &Entry<'a> {
        &self.entries[index]
    }
}
