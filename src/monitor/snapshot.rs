//! Fills in the documents in which a process describes itself and a session's end.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;

use crate::comm::{Comm, Wait};
use crate::control::peer::{Liveness, Peer};
use crate::control::peer_table::PeerTable;
use crate::device::Nic;
use crate::error::{End, Error};
use crate::observe::origin::Origin;
use crate::observe::status::{self, Connection, Degraded, FORMAT_VERSION, NicStatus, Objects, Status};
use crate::observe::{clock, leaks, recorder};
use crate::path::inventory::Inventory;
use crate::recovery::Outcome;
use crate::session::limits::Limits;
use crate::session::nics::Nics;
use crate::session::semaphore::Semaphore;
use crate::session::table::SessionTable;
use crate::session::totals::Totals;
use crate::session::{self, Handover, Session, displacement};
use crate::transfer::Role;

const MAX_FAILED_SESSIONS: usize = 32;

/// What the status of a running plugin is read from.
pub struct Sources {
    pub sessions: Arc<SessionTable>,
    pub peers: Arc<PeerTable>,
    pub nics: Arc<Nics>,
    pub limits: Arc<Limits>,
    pub handshakes: Arc<Semaphore>,
    pub listeners: Arc<AtomicUsize>,
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("only maps with string keys are serialised")
}

/// Adds what a process has whether or not its plugin runs.
pub(super) fn of_process(activity: Status, totals: &Totals, step: Option<u64>) -> Status {
    let (leaked, recorder) = (leaks::counts(), recorder::get());
    let Origin { host, pid, rank } = recorder.origin().clone();
    let mut counters = totals.process.lock().clone();
    counters.leaked_objects = leaked.total();
    let (faults, history_records_dropped) = totals.faults.counts();
    Status {
        version: FORMAT_VERSION,
        keel_version: env!("CARGO_PKG_VERSION").into(),
        host,
        pid,
        rank,
        command: std::fs::read_to_string("/proc/self/comm").unwrap_or_default().trim_end().to_owned(),
        time_ns: clock::now_ns(),
        step,
        counters,
        leaked,
        faults,
        history_records_dropped,
        events_dropped: recorder.dropped(),
        tracing: recorder.is_tracing(),
        recent_faults: recorder.recent_faults_with_causes(),
        ..activity
    }
}

pub(super) fn of_instance(sources: &Sources, totals: &Totals) -> Status {
    let Sources { peers: peer_table, limits, nics, .. } = sources;
    let mut peers: BTreeMap<_, _> =
        peer_table.peers().into_iter().map(|peer| (peer.key, (peer, Objects::default()))).collect();
    let (mut sessions, inventory) = (Vec::new(), nics.ports.inventory());
    for session in sources.sessions.all() {
        let mut described = of_session(&session);
        if described.ended_ns.is_none() {
            let displaced = session.status.lock().displaced.clone();
            described.degraded = displacement::describe(&session, &displaced, &inventory);
        }
        // A dead peer is retired before NCCL closes its comms.
        peers.entry(session.peer.key).or_insert_with(|| (session.peer.clone(), Objects::default())).1 +=
            described.objects;
        sessions.push(described);
    }
    sessions.sort_by_key(|session| session.id);
    let mut peers: Vec<_> = peers.into_values().map(of_peer).collect();
    peers.sort_by(|one, other| one.name.cmp(&other.name));
    let (dead_peers, peers) = peers.into_iter().partition(|peer| peer.standing == "dead");
    let mut objects = Objects::default();
    nics.devices.contexts().iter().for_each(|context| objects += context.objects());
    Status {
        name: peer_table.me.to_string(),
        id: peer_table.me.key.public_id(),
        objects,
        nics: of_nics(nics, &inventory, &sessions, totals),
        sessions,
        peers,
        dead_peers,
        staging: nics.staging.usage(),
        limits: Some(status::Limits {
            sessions: limits.sessions.usage(),
            queue_pairs: limits.queue_pairs.usage(),
            registered_bytes: limits.registered_bytes.usage(),
        }),
        listeners: sources.listeners.load(Relaxed),
        handshakes_waiting: sources.handshakes.waiting(),
        links_dropped: peer_table.links_dropped.load(Relaxed),
        ..Status::default()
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

fn of_nics(nics: &Nics, inventory: &Inventory, sessions: &[Connection], totals: &Totals) -> Vec<NicStatus> {
    let counters = totals.nics.lock().clone();
    let describe = |(index, nic): (u8, &Arc<Nic>)| {
        let blames_it = |degraded: &&Degraded| degraded.end == End::Local && degraded.nic == nic.name;
        let mut displaced = sessions.iter().filter_map(|session| session.degraded.iter().find(blames_it));
        // Many hosts have ports with no cable.
        let is_spare = inventory.is_down(index) && inventory.port_revision(index) == 0;
        let condition = displacement::condition_of(inventory, index).filter(|_| !is_spare);
        NicStatus {
            inner: status::Nic {
                name: nic.name.clone(),
                is_up: !inventory.is_down(index),
                speed_mbps: nic.speed.into(),
                counters: counters.get(&nic.name).cloned().unwrap_or_default(),
                objects: nic.context.objects(),
            },
            displaced: displaced.clone().count(),
            degraded: condition.or_else(|| Some(displaced.next()?.reason)),
        }
    };
    inventory.indices().zip(nics.devices.nics()).map(describe).collect()
}

/// A session's state, and what it has waited for since when if that is not for its comm to say.
fn state_of(session: &Session, status: &session::Status) -> (&'static str, Option<(&'static str, Instant)>) {
    match (&status.end, &status.outage, status.handover) {
        (Some((Outcome::PeerClosed, _)), ..) => ("peer_closed", None),
        (Some(_), ..) => ("failed", None),
        (None, Some((_, since)), _) => ("recovering", Some(("path", *since))),
        (None, None, Handover::Done) => ("running", None),
        (None, None, _) => ("connecting", Some(("connect", session.created))),
    }
}

/// For how long a session has waited with nothing moving.
pub(super) fn wait_of(session: &Session) -> Option<Duration> {
    let (_, wait) = state_of(session, &session.status.lock());
    let of_comm = || session.with_comm(|comm| comm.waiting(Instant::now())).ok().flatten();
    wait.map(|(_, since)| since.elapsed()).or_else(|| Some(of_comm()?.1))
}

fn of_session(session: &Session) -> Connection {
    session.collect_counters();
    let status = session.status.lock().clone();
    let (of_comm, receives) =
        session.with_comm(|comm| (of_comm(session, &status, comm), comm.receives())).unwrap_or_default();
    let (state, wait) = state_of(session, &status);
    let (waiting_for, waiting_ms) = match wait {
        Some((what, since)) => (Some(what.into()), since.elapsed().as_millis() as u64),
        None => (of_comm.waiting_for.clone(), of_comm.waiting_ms),
    };
    let mut counters = session.counters.lock().clone();
    // Read under the same lock as the state, so the two agree.
    counters.recoveries = status.recoveries.into();
    let reason =
        status.end.as_ref().map(|(_, error)| error).or(status.outage.as_ref().map(|(reason, _)| reason));
    let (cause, end) = (reason.map(Error::cause), reason.map(Error::end));
    let inner = status::Session {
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
        trouble: status.outage.map(|(reason, _)| reason.to_string()),
        error: status
            .end
            .filter(|(outcome, _)| *outcome != Outcome::PeerClosed)
            .map(|(_, error)| error.to_string()),
        ..of_comm
    };
    Connection {
        inner,
        cause,
        end,
        routes: status.routes,
        proxy_thread: session.proxy_thread(),
        receives,
        ..Connection::default()
    }
}

fn of_comm(session: &Session, status: &session::Status, comm: &Comm) -> status::Session {
    let now = Instant::now();
    let waiting = comm.waiting(now);
    let rails = comm.stats.rails.iter().zip(&status.peer_nics).map(|(rail, peer_nic)| status::Rail {
        nic: session.devices.nics()[rail.nic].name.clone(),
        peer_nic: peer_nic.clone(),
        busy_bytes_per_s: rail.busy_bytes_per_s().filter(|_| session.role == Role::Sender),
        busy_share: rail.busy_share(now),
    });
    status::Session {
        rails: rails.collect(),
        open_requests: comm.open_requests(),
        registrations: comm.regions.count(),
        waiting_for: waiting.map(|(wait, _)| match wait {
            Wait::Acknowledgement => "wire".into(),
            Wait::Credit => "credit".into(),
            Wait::Data => "data".into(),
        }),
        waiting_ms: waiting.map_or(0, |(_, time)| time.as_millis() as u64),
        objects: comm.objects(),
        ..status::Session::default()
    }
}

/// The document for `keel_on_session_end`.
#[derive(Serialize)]
pub struct SessionEnd {
    version: u32,
    outcome: Outcome,
    #[serde(flatten)]
    session: Connection,
}

impl SessionEnd {
    pub fn of(session: &Session, outcome: Outcome, error: &Error) -> Self {
        let (state, waiting_for, waiting_ms) = ("ended".into(), None, 0);
        let text = outcome.is_failure().then(|| error.to_string());
        let inner =
            status::Session { state, error: text, waiting_for, waiting_ms, ..of_session(session).inner };
        let session =
            Connection { inner, cause: Some(error.cause()), end: Some(error.end()), ..Connection::default() };
        Self { version: FORMAT_VERSION, outcome, session }
    }
}

/// The first failed session with each peer. An abort closes every comm, and would take the first cause with it.
#[derive(Default)]
pub struct FailedSessions(Mutex<Vec<Connection>>);

impl FailedSessions {
    pub fn add_if_failed(&self, session: &Session) {
        let has_failed = match &session.status.lock().end {
            Some((Outcome::PeerClosed, error)) => error.is_logged(),
            end => matches!(end, Some((Outcome::Failed, _))),
        };
        if has_failed {
            let (described, mut failed) = (of_session(session), self.0.lock());
            failed.push(described);
            failed.sort_by_key(|session| session.ended_ns);
            let mut peers = HashSet::new();
            failed
                .retain(|session| peers.len() < MAX_FAILED_SESSIONS && peers.insert(session.peer_id.clone()));
        }
    }

    pub fn list(&self) -> Vec<Connection> {
        self.0.lock().clone()
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
