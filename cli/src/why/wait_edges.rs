//! The edges of the wait graph: each process's long waits and failed connections.

use std::collections::HashMap;

use keel::error::{Cause, End};
use keel::observe::status::Status;
use serde::Serialize;

use super::flows::Flows;
use super::process_index::{NS_PER_MS, ProcessIndex, State};
use crate::describe::is_sender;
use crate::document::Connection;
use crate::legacy;

/// The most messages that one receive takes.
const MAX_GROUP: u64 = 8;
/// Time for an error to reach every rank.
const ERROR_SPREAD_MS: u64 = 60_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Credit,
    Data,
    Connect,
    Path,
    PathLost,
    PeerDied,
    PeerFailed,
    PeerClosed,
    OwnFailure,
    /// This and the following only say why a process is held up. No edge has them.
    #[serde(rename = "echo")]
    KnockOn,
    Slow,
    SameHost,
    Displaced,
}

impl Reason {
    pub fn is_wait(self) -> bool {
        matches!(self, Self::Credit | Self::Data | Self::Connect | Self::Path)
    }

    fn of_error(cause: Cause, end: End) -> Option<Self> {
        Some(match (cause, end) {
            (Cause::NoPath | Cause::HoldExpired | Cause::RecoveryDisabled | Cause::TcpUnreachable, _) => {
                Self::PathLost
            }
            // That is how NCCL closes a connection that is in use.
            (Cause::BufferDeregistered, End::Local) => return None,
            (Cause::BufferDeregistered | Cause::PeerClosed, End::Peer) => Self::PeerClosed,
            (Cause::PeerDied, End::Peer) => Self::PeerDied,
            (_, End::Peer) => Self::PeerFailed,
            _ => Self::OwnFailure,
        })
    }
}

#[derive(Clone, Copy)]
pub struct WaitEdge<'a> {
    pub waiter: usize,
    pub peer: usize,
    pub session: &'a Connection,
    pub other_end: Option<&'a Connection>,
    pub reason: Reason,
    /// When the wait began or the connection ended, and how long that was before the process answered.
    pub since_ns: u64,
    pub ms: u64,
}

/// One end of a connection. `own` and `peer` are positions in the index.
#[derive(Clone, Copy)]
struct Endpoint<'a> {
    own: usize,
    peer: usize,
    process: &'a Status,
    session: &'a Connection,
}

/// Collects the edges. Waits shorter than `min_ms` are normal, and are left out.
pub fn collect<'a>(index: &ProcessIndex<'a>, flows: &Flows, min_ms: u64) -> Vec<WaitEdge<'a>> {
    let mut ends = Vec::new();
    for (own, entry) in index.entries.iter().enumerate() {
        let Some(process) = entry.status else { continue };
        for session in process.sessions.iter().chain(&process.failed_sessions) {
            ends.extend(index.peer_of(session).map(|peer| Endpoint { own, peer, process, session }));
        }
    }
    let key = |end: &Endpoint| (end.own, end.peer, is_sender(end.session), end.session.number);
    let by_connection: HashMap<_, _> = ends.iter().map(|&end| (key(&end), end)).collect();
    let edge_of = |end @ Endpoint { own: waiter, peer, process, session }: Endpoint<'a>| {
        let other = by_connection.get(&(peer, waiter, !is_sender(session), session.number)).copied();
        let is_history = || {
            index[peer].state == State::Responding
                && index[peer].status.into_iter().chain([process]).any(|end| has_outlived(end, session))
        };
        let (reason, ms) = match ending(session) {
            Some(_) if is_history() => return None,
            Some(reason) => (reason, process.time_ns.saturating_sub(session.ended_ns?) / NS_PER_MS),
            None if session.waiting_ms < min_ms || index[waiter].state != State::Responding => return None,
            None => (wait(end, other, index[peer].state)?, session.waiting_ms),
        };
        let since_ns = process.time_ns.saturating_sub(ms.saturating_mul(NS_PER_MS));
        Some(WaitEdge { waiter, peer, session, other_end: other.map(|it| it.session), reason, since_ns, ms })
    };
    // The data may be due from another GPU than that of the process which is to send it.
    let to_senders = |edge: WaitEdge<'a>| match flows.at(edge.waiter, edge.session) {
        Some(flow) if edge.reason == Reason::Data && !flow.senders.is_empty() => {
            flow.senders.iter().map(|&peer| WaitEdge { peer, ..edge }).collect()
        }
        _ => vec![edge],
    };
    ends.into_iter().filter_map(edge_of).flat_map(to_senders).collect()
}

fn ending(session: &Connection) -> Option<Reason> {
    match &session.error {
        Some(error) => {
            let (cause, end) = session.cause.zip(session.end).unwrap_or_else(|| legacy::cause_of(error));
            Reason::of_error(cause, end)
        }
        // Ranks leave one by one when a job ends. That is early only if this end wanted more.
        None => session.has_failed_a_call.then_some(Reason::PeerClosed),
    }
}

/// Whether the job went on after a connection ended, as after aborting one communicator: a wait began long after.
fn has_outlived(process: &Status, ended: &Connection) -> bool {
    let since_ms = process.time_ns.saturating_sub(ended.ended_ns.unwrap_or(u64::MAX)) / NS_PER_MS;
    let is_later = |session: &Connection| session.waiting_ms.saturating_add(ERROR_SPREAD_MS) < since_ms;
    since_ms > ERROR_SPREAD_MS
        && process.sessions.iter().any(|it| it.state == "running" && it.waiting_for.is_some() && is_later(it))
}

/// What one end of a connection waits for, given what the other end says.
fn wait(Endpoint { process, session, .. }: Endpoint, other: Option<Endpoint>, peer: State) -> Option<Reason> {
    let own = match session.waiting_for.as_deref()? {
        "credit" => Reason::Credit,
        "data" => Reason::Data,
        "connect" => Reason::Connect,
        "wire" | "path" => Reason::Path,
        _ => return None,
    };
    if peer != State::Responding {
        return Some(own);
    }
    if own == Reason::Connect {
        // With both processes at work, a handshake waits either for its turn or for a path.
        return (process.handshakes_waiting == 0).then_some(Reason::Path);
    }
    let Some(Endpoint { process: other_process, session: other, .. }) = other else { return Some(own) };
    let in_flight = (session.open_requests as u64).saturating_mul(MAX_GROUP);
    if other_process.time_ns > process.time_ns
        && other.counters.messages > session.counters.messages.saturating_add(in_flight)
    {
        // The connection has moved on since this end was looked at.
        return None;
    }
    let is_shared = |end: &Connection| end.receives.as_ref().is_some_and(|receives| receives.tags.len() > 1);
    match (own, other.waiting_for.as_deref()) {
        (Reason::Path, _) | (_, Some("path")) => Some(Reason::Path),
        // The sender has posted, and has an edge of its own if the network is at fault.
        (Reason::Data, Some("wire")) => (other.waiting_ms >= session.waiting_ms / 2).then_some(Reason::Path),
        // A receive is for several GPUs. Those that have filled their part wait for the one that has not.
        (Reason::Credit, Some("data")) if is_shared(other) => None,
        (Reason::Data, Some("credit")) if is_shared(session) => Some(own),
        // The receiver has receives open, but none that the send could use.
        (Reason::Data, Some("credit")) => None,
        _ => Some(own),
    }
}
