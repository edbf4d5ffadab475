//! Fills in the documents in which a process describes itself and a session's end.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use serde::Serialize;

use crate::comm::{Comm, Wait};
use crate::control::peer::{Liveness, Peer};
use crate::error::Error;
use crate::observe::origin::Origin;
use crate::observe::status::{self, FORMAT_VERSION, Objects, Process};
use crate::observe::{clock, leaks, recorder};
use crate::plugin::service::{Service, Shared};
use crate::session::{Outcome, Session};
use crate::session::{Stage, Status};
use crate::transfer::Role;

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("only maps with string keys are serialised")
}

pub fn of_process(shared: &Shared, service: Option<&Service>) -> Process {
    // First, since it brings the ledger up to date.
    let activity = service.map(of_service).unwrap_or_default();
    let (leaked, recorder) = (leaks::counts(), recorder::get());
    let Origin { host, pid, rank } = recorder.origin().clone();
    let mut counters = shared.ledger.total.lock().clone();
    counters.leaked_objects = leaked.total();
    Process {
        version: FORMAT_VERSION,
        host,
        pid,
        rank,
        command: std::fs::read_to_string("/proc/self/comm").unwrap_or_default().trim_end().to_owned(),
        time_ns: clock::now_ns(),
        step: shared.steps.current(),
        counters,
        leaked,
        events_dropped: recorder.dropped(),
        tracing: recorder.is_tracing(),
        recent_faults: recorder.recent_faults(),
        ..activity
    }
}

fn of_service(service: &Service) -> Process {
    let Service { peers: directory, limits, devices, .. } = service;
    let mut peers: BTreeMap<_, _> =
        directory.peers().into_iter().map(|peer| (peer.key, (peer, Objects::default()))).collect();
    let mut sessions = Vec::new();
    for session in service.sessions.all() {
        let described = of_session(&session);
        // The directory forgets a dead peer before NCCL closes its comms.
        peers.entry(session.peer.key).or_insert_with(|| (session.peer.clone(), Objects::default())).1 +=
            described.objects;
        sessions.push(described);
    }
    sessions.sort_by_key(|session| session.id);
    let mut peers: Vec<_> = peers.into_values().map(of_peer).collect();
    peers.sort_by(|one, other| one.name.cmp(&other.name));
    let (dead_peers, peers) = peers.into_iter().partition(|peer| peer.standing == "dead");
    let mut objects = Objects::default();
    devices.contexts().iter().for_each(|context| objects += context.objects());
    Process {
        name: directory.me.to_string(),
        id: directory.me.key.public_id(),
        objects,
        sessions,
        failed_sessions: service.sessions.failed(),
        peers,
        dead_peers,
        nics: of_nics(service),
        limits: Some(status::Limits {
            sessions: limits.sessions.usage(),
            queue_pairs: limits.queue_pairs.usage(),
            registered_bytes: limits.registered_bytes.usage(),
        }),
        listeners: service.listeners.count(),
        handshakes_waiting: service.handshakes.waiting(),
        links_dropped: directory.links_dropped.load(Relaxed),
        journal_records_dropped: service.journal.as_ref().map_or(0, |journal| journal.dropped.load(Relaxed)),
        ..Process::default()
    }
}

fn of_peer((peer, objects): (Arc<Peer>, Objects)) -> status::Peer {
    let standing = match peer.liveness(Instant::now()) {
        _ if peer.is_retired() => "dead",
        Liveness::Responsive => "responsive",
        Liveness::Stopped => "stopped",
        Liveness::Unreachable => "unreachable",
    };
    let counters = peer.counters.lock().clone();
    status::Peer {
        name: peer.name.clone(),
        id: peer.key.public_id(),
        standing: standing.into(),
        counters,
        objects,
    }
}

fn of_nics(service: &Service) -> Vec<status::Nic> {
    let (inventory, counters) = (service.nics.inventory(), service.shared.ledger.nics.lock().clone());
    let nics = service.devices.nics().iter().zip(&inventory.0);
    nics.map(|(nic, state)| status::Nic {
        name: nic.name.clone(),
        is_up: state.address.is_ok(),
        speed_mbps: nic.speed.into(),
        counters: counters.get(&nic.name).cloned().unwrap_or_default(),
        objects: nic.context.objects(),
    })
    .collect()
}

pub(crate) fn of_session(session: &Session) -> status::Session {
    session.book_comm();
    let status = session.status.lock().clone();
    let of_comm = session.with_comm(|comm| of_comm(session, &status, comm)).unwrap_or_default();
    let (state, wait) = match (&status.end, &status.trouble, status.stage) {
        (Some((Outcome::PeerClosed, _)), ..) => ("peer_closed", None),
        (Some(_), ..) => ("failed", None),
        (None, Some((_, since)), _) => ("recovering", Some(("path", *since))),
        (None, None, Stage::Open) => ("running", None),
        (None, None, _) => ("connecting", Some(("connect", session.created))),
    };
    let (waiting_for, waiting_ms) = match wait {
        Some((what, since)) => (Some(what.into()), since.elapsed().as_millis() as u64),
        None => (of_comm.waiting_for.clone(), of_comm.waiting_ms),
    };
    let mut counters = session.counters.lock().clone();
    // The one that agrees with the state.
    counters.recoveries = status.recoveries.into();
    status::Session {
        id: session.id,
        number: session.number,
        role: session.role.name().into(),
        peer: session.peer.name.clone(),
        peer_id: session.peer.key.public_id(),
        peer_rank: session.peer.rank(),
        device: session.device.name.to_string_lossy().into_owned(),
        state: state.into(),
        age_ms: session.created.elapsed().as_millis() as u64,
        epoch: status.epoch,
        path: status.path,
        waiting_for,
        waiting_ms,
        counters,
        ended_ns: status.ended_ns,
        has_failed_a_call: status.end.as_ref().is_some_and(|(_, error)| error.is_logged()),
        trouble: status.trouble.map(|(cause, _)| cause),
        error: status
            .end
            .filter(|(outcome, _)| *outcome != Outcome::PeerClosed)
            .map(|(_, error)| error.to_string()),
        ..of_comm
    }
}

fn of_comm(session: &Session, status: &Status, comm: &Comm) -> status::Session {
    let now = Instant::now();
    let waiting = comm.waiting(now);
    let rails = comm.stats.rails.iter().zip(&status.peer_nics).map(|(rail, peer_nic)| status::Rail {
        nic: session.service.devices.nics()[rail.nic].name.clone(),
        peer_nic: peer_nic.clone(),
        busy_bytes_per_s: rail.busy_bytes_per_s().filter(|_| session.role == Role::Sender),
        busy_share: rail.busy_share(now),
    });
    status::Session {
        rails: rails.collect(),
        open_requests: comm.open_requests(),
        registrations: comm.regions.count(),
        waiting_for: waiting.map(|(wait, _)| match wait {
            Wait::Wire => "wire".into(),
            Wait::Credit => "credit".into(),
            Wait::Data => "data".into(),
        }),
        waiting_ms: waiting.map_or(0, |(_, time)| time.as_millis() as u64),
        objects: comm.objects(),
        ..status::Session::default()
    }
}

/// The terminal notification.
#[derive(Serialize)]
pub struct SessionEnd {
    version: u32,
    outcome: Outcome,
    #[serde(flatten)]
    session: status::Session,
}

impl SessionEnd {
    pub fn of(session: &Session, outcome: Outcome, cause: &Error) -> Self {
        let error = matches!(outcome, Outcome::Failed | Outcome::Cancelled).then(|| cause.to_string());
        let (state, waiting_for, waiting_ms) = ("ended".into(), None, 0);
        let session = status::Session { state, error, waiting_for, waiting_ms, ..of_session(session) };
        Self { version: FORMAT_VERSION, outcome, session }
    }
}
