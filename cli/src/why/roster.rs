//! Every process that the documents describe or mention, each once.

use std::collections::HashMap;
use std::fmt;

use keel::observe::status::{Nic, Process};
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
    Answers,
    Stopped,
    Unreachable,
    #[default]
    Unseen,
}

#[derive(Default)]
pub struct Member<'a> {
    pub who: Who,
    /// By the newest word of it.
    pub state: State,
    state_ns: u64,
    /// Its newest account of itself.
    pub status: Option<&'a Process>,
    /// What its host said, when it gave none.
    pub silent: Option<&'a Silent>,
    /// Those with the same place have the same NICs. Host names alone would not do: containers may share one.
    pub place: usize,
}

impl<'a> Member<'a> {
    pub fn nic(&self, name: &str) -> Option<&'a Nic> {
        self.status?.nics.iter().find(|nic| nic.name == name)
    }

    fn learn(&mut self, state: State, time_ns: u64) {
        if time_ns >= self.state_ns {
            (self.state, self.state_ns) = (state, time_ns);
        }
    }
}

#[derive(Default)]
pub struct Roster<'a> {
    pub members: Vec<Member<'a>>,
    by_id: HashMap<&'a str, usize>,
    /// `None` if several have the name.
    by_name: HashMap<String, Option<usize>>,
}

impl<'a> Roster<'a> {
    /// A peer's word overrules a process's own only if it is `margin_ms` newer.
    pub fn of(documents: &'a [Document], margin_ms: u64) -> Self {
        let (mut roster, mut places) = (Self::default(), HashMap::new());
        for (place, document) in documents.iter().enumerate() {
            for process in document.processes.iter().map(|answered| &answered.status) {
                let member = roster.enrol(&process.id, &process.name, process.rank);
                if member.status.is_none_or(|known| known.time_ns < process.time_ns) {
                    (member.status, member.place) = (Some(process), place);
                    member.learn(State::Answers, process.time_ns);
                }
            }
        }
        for process in roster.members.iter().filter_map(|member| member.status).collect::<Vec<_>>() {
            let said_ns = process.time_ns.saturating_sub(margin_ms.saturating_mul(NS_PER_MS));
            for peer in process.all_peers() {
                let member = roster.enrol(&peer.id, &peer.name, None);
                match peer.standing.as_str() {
                    "stopped" => member.learn(State::Stopped, said_ns),
                    "unreachable" => member.learn(State::Unreachable, said_ns),
                    _ => {}
                }
            }
            for session in process.sessions.iter().chain(&process.failed_sessions) {
                roster.enrol(&session.peer_id, &session.peer, session.peer_rank);
            }
        }
        for document in documents {
            for silent in &document.stopped {
                let known = Some(silent.name.clone()).filter(|name| !name.is_empty());
                let name = known.unwrap_or_else(|| format!("{} pid {}", document.host, silent.pid));
                let member = roster.enrol(&silent.id, &name, silent.rank);
                member.silent = Some(silent);
                if silent.state != "unreadable" {
                    member.learn(State::Stopped, document.time_ns);
                }
            }
        }
        for member in roster.members.iter_mut().filter(|member| member.status.is_none()) {
            let next = documents.len() + places.len();
            member.place = *places.entry(member.who.host().to_owned()).or_insert(next);
        }
        roster
    }

    pub fn find(&self, id: &str, name: &str) -> Option<usize> {
        if id.is_empty() { *self.by_name.get(name)? } else { self.by_id.get(id).copied() }
    }

    fn enrol(&mut self, id: &'a str, name: &str, rank: Option<u32>) -> &mut Member<'a> {
        let index = self.find(id, name).unwrap_or_else(|| {
            let index = self.members.len();
            let who = Who { rank, name: name.to_owned(), id: id.to_owned() };
            self.members.push(Member { who, ..Member::default() });
            self.by_id.insert(id, index);
            self.by_name.entry(name.to_owned()).and_modify(|known| *known = None).or_insert(Some(index));
            index
        });
        let member = &mut self.members[index];
        member.who.rank = member.who.rank.or(rank);
        member
    }
}

impl<'a> std::ops::Index<usize> for Roster<'a> {
    type Output = Member<'a>;

    fn index(&self, index: usize) -> &Member<'a> {
        &self.members[index]
    }
}
