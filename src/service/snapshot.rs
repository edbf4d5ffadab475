//! What the application can ask about, as JSON. Fields are only ever added; `nccl-headers/keel.h` describes them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use serde::Serialize;

use super::session::Stage;
use super::{Outcome, Service, Session};
use crate::comm::Totals;
use crate::control::peer::Standing;
use crate::error::Error;
use crate::observe::leaks;
use crate::session::Role;
use crate::session::limits::Usage;

const FORMAT_VERSION: u32 = 1;

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("only maps with string keys are serialised")
}

#[derive(Serialize)]
pub struct Snapshot {
    version: u32,
    pid: u32,
    step: Option<u64>,
    leaked: leaks::Counts,
    #[serde(flatten)]
    activity: Activity,
}

#[derive(Default, Serialize)]
struct Activity {
    sessions: Vec<SessionState>,
    peers: Vec<PeerState>,
    /// `None` before the first `listen` or `connect`.
    limits: Option<LimitsInUse>,
    listeners: usize,
    handshakes_waiting: usize,
    links_dropped: u64,
    journal_records_dropped: u64,
}

#[derive(Serialize)]
struct LimitsInUse {
    sessions: Usage,
    queue_pairs: Usage,
    registered_bytes: Usage,
}

#[derive(Serialize)]
struct PeerState {
    name: String,
    standing: Standing,
}

#[derive(Serialize)]
struct SessionState {
    id: u64,
    role: Role,
    peer: String,
    device: String,
    state: &'static str,
    age_ms: u64,
    epoch: u32,
    path: String,
    recoveries: u32,
    open_requests: usize,
    registrations: usize,
    #[serde(flatten)]
    totals: Totals,
    trouble: Option<String>,
    error: Option<String>,
}

/// The terminal notification.
#[derive(Serialize)]
pub struct SessionEnd {
    version: u32,
    outcome: Outcome,
    #[serde(flatten)]
    session: SessionState,
}

impl Snapshot {
    pub fn of(service: Option<&Service>, step: Option<u64>) -> Self {
        let activity = service.map(Activity::of).unwrap_or_default();
        Self { version: FORMAT_VERSION, pid: std::process::id(), step, leaked: leaks::counts(), activity }
    }
}

impl Activity {
    fn of(service: &Service) -> Self {
        let now = Instant::now();
        let mut sessions: Vec<_> =
            service.sessions.all().iter().map(|session| SessionState::of(session)).collect();
        sessions.sort_by_key(|session| session.id);
        let peers = service.directory.peers();
        Self {
            sessions,
            peers: peers
                .iter()
                .map(|peer| PeerState { name: peer.name.clone(), standing: peer.standing(now) })
                .collect(),
            limits: Some(LimitsInUse {
                sessions: service.limits.sessions.usage(),
                queue_pairs: service.limits.queue_pairs.usage(),
                registered_bytes: service.limits.registered_bytes.usage(),
            }),
            listeners: service.listeners.count(),
            handshakes_waiting: service.handshakes.waiting(),
            links_dropped: service.directory.strangers_dropped.load(Relaxed),
            journal_records_dropped: service
                .journal
                .as_ref()
                .map_or(0, |journal| journal.dropped.load(Relaxed)),
        }
    }
}

impl SessionState {
    fn of(session: &Session) -> Self {
        let counts = session.with_comm(|comm| (comm.open_requests(), comm.regions.count(), comm.totals()));
        let (open_requests, registrations, totals) = counts.unwrap_or_default();
        let status = session.status.lock().clone();
        let state = match (&status.end, &status.trouble, status.stage) {
            (Some((Outcome::PeerClosed, _)), ..) => "peer_closed",
            (Some(_), ..) => "failed",
            (None, Some(_), _) => "recovering",
            (None, None, Stage::Open) => "running",
            (None, None, _) => "connecting",
        };
        Self {
            id: session.id,
            role: session.role,
            peer: session.peer.name.clone(),
            device: session.device.name.to_string_lossy().into_owned(),
            state,
            age_ms: session.created.elapsed().as_millis() as u64,
            epoch: status.epoch,
            path: status.path,
            recoveries: status.recoveries,
            open_requests,
            registrations,
            totals,
            trouble: status.trouble.map(|(cause, _)| cause),
            error: status
                .end
                .filter(|(outcome, _)| *outcome != Outcome::PeerClosed)
                .map(|(_, error)| error.to_string()),
        }
    }
}

impl SessionEnd {
    pub fn of(session: &Session, outcome: Outcome, cause: &Error) -> Self {
        let error = matches!(outcome, Outcome::Failed | Outcome::Cancelled).then(|| cause.to_string());
        Self {
            version: FORMAT_VERSION,
            outcome,
            session: SessionState { state: "ended", error, ..SessionState::of(session) },
        }
    }
}
