//! Turns the events of a dump into a status. It has the connections that failed, and no waits.

use std::collections::BTreeMap;

use anyhow::Result;
use keel::error::Cause;
use keel::observe::event::{Class, Event};
use keel::observe::reader::{Section, Sections};
use keel::observe::status::{Fault, Session, Status, WithCause};

use super::input::Source;
use crate::document::{Connection, Document};
use crate::trace::timeline::{count_in, name_of};

/// The processes of one file, in which each may have many dumps.
#[derive(Default)]
pub struct Folded(BTreeMap<(String, Option<u32>, Option<u64>), Process>);

#[derive(Default)]
struct Process {
    status: Status,
    started_ns: Option<u64>,
    /// When a call last failed since a peer had closed.
    refused_ns: Option<u64>,
}

impl Folded {
    pub fn add(&mut self, mut dump: &[u8]) -> Result<()> {
        for section in Sections::of(&mut dump) {
            let Section { part, run, .. } = section??;
            let name = name_of(&part.origin);
            let process = self.0.entry((name.clone(), part.origin.rank, run.started_ns)).or_default();
            let times = part.events.iter().map(|event| event.time_ns);
            process.started_ns = times.chain(run.started_ns).chain(process.started_ns).min();
            part.events.iter().for_each(|event| process.add(event));
            let status = &mut process.status;
            (status.host, status.pid, status.rank) = (part.origin.host, part.origin.pid, part.origin.rank);
            (status.name, status.job) = (name, run.job);
            status.id = run.id.unwrap_or(std::mem::take(&mut status.id));
        }
        Ok(())
    }

    /// `None` for each process in which nothing has failed.
    pub fn into_sources(self) -> impl Iterator<Item = Option<Source>> {
        self.0.into_values().map(|Process { mut status, started_ns, refused_ns }| {
            for session in &mut status.failed_sessions {
                session.has_failed_a_call = refused_ns >= session.ended_ns;
            }
            status.failed_sessions.retain(|session| session.error.is_some() || session.has_failed_a_call);
            let dump_started_ns = Some(started_ns.unwrap_or(0));
            (!status.failed_sessions.is_empty())
                .then(|| Source { document: Document::of(status), dump_started_ns })
        })
    }
}

impl Process {
    fn add(&mut self, event: &Event) {
        let Event { time_ns, class, .. } = *event;
        self.status.time_ns = self.status.time_ns.max(time_ns);
        let text = |name: &str| event.fields.get(name).map(ToString::to_string).unwrap_or_default();
        let (cause, end) = (event.variant_in("cause"), event.variant_in("end"));
        let (state, error) = match event.kind.as_str() {
            _ if class == Class::Application => return,
            "session_failed" => ("failed", Some(text("text"))),
            "session_ended" if text("outcome") == "peer_closed" => ("peer_closed", None),
            "trouble" => {
                let inner = Fault {
                    time_ns,
                    kind: event.kind.clone(),
                    session: event.session_id(),
                    text: text("text"),
                };
                return self.status.recent_faults.push(WithCause { inner, cause, end });
            }
            "error" if cause.is_none_or(|cause| cause == Cause::PeerClosed) => {
                return self.refused_ns = Some(time_ns);
            }
            _ => return,
        };
        let inner = Session {
            id: event.session_id().unwrap_or(0),
            number: count_in(event, "number").unwrap_or(0),
            role: text("role"),
            peer: text("peer"),
            peer_id: text("peer_id"),
            peer_rank: count_in(event, "peer_rank").and_then(|rank| rank.try_into().ok()),
            device: text("device"),
            state: state.into(),
            error,
            ended_ns: Some(time_ns),
            ..Session::default()
        };
        self.status.failed_sessions.push(Connection { inner, cause, end, ..Connection::default() });
    }
}
