//! Turns what the state machine reports into log lines, events and the session's status.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use log::Level;
use parking_lot::Mutex;

use super::blame::OutageTracker;
use super::displacement::Primary;
use super::incidents::{Incidents, Kind, Member, Witness};
use super::{Handover, Session};
use crate::comm::Comm;
use crate::config::Config;
use crate::control::ProcessKey;
use crate::error::{Cause, End, Error, error};
use crate::observe::clock;
use crate::observe::event::Event;
use crate::observe::last_error::LastError;
use crate::path::inventory::Inventory;
use crate::path::planner::CANNOT_REACH_GPU;
use crate::path::{self, Rail};
use crate::recovery::{OutageKind, Outcome, Report};
use crate::transfer::Role;

const SAME_EVENT_WITHIN: Duration = Duration::from_secs(2);
/// Topics hold addresses and reasons, which a failing fabric can vary without end.
const MAX_TOPICS_PER_PEER: usize = 256;
const STAYS_TOPIC: &str = "a NIC that they cannot leave";

pub struct SessionLog {
    config: Arc<Config>,
    dedup: Arc<LogDedup>,
    last_error: &'static LastError,
    pub outages: OutageTracker,
    path: Path,
    /// At a sender.
    primary: Option<Primary>,
    /// The incident that its outage belongs to, once that has proved to be a fault.
    incident: Option<Member>,
}

/// The path in use. Its NICs are named with their hosts.
#[derive(Default)]
struct Path {
    text: String,
    own_nics: Vec<String>,
    peer_nics: Vec<String>,
    since: Option<Instant>,
}

impl Path {
    fn nics(&self) -> Vec<String> {
        [&self.own_nics[..], &self.peer_nics].concat()
    }

    /// The NICs at which a fault with this reason may lie.
    fn suspects(&self, reason: &Error) -> Vec<String> {
        match (reason.cause(), reason.end()) {
            (Cause::PortDown | Cause::AddressChanged, End::Local) => self.own_nics.clone(),
            (Cause::PortDown | Cause::AddressChanged, End::Peer) => self.peer_nics.clone(),
            _ => self.nics(),
        }
    }
}

impl SessionLog {
    pub fn new(
        config: &Arc<Config>,
        dedup: &Arc<LogDedup>,
        last_error: &'static LastError,
        primary: Option<Primary>,
    ) -> Self {
        Self {
            config: config.clone(),
            dedup: dedup.clone(),
            last_error,
            outages: OutageTracker::default(),
            path: Path::default(),
            primary,
            incident: None,
        }
    }

    pub fn report(&mut self, session: &Session, report: Report, local: &Arc<Inventory>) {
        self.outages.observe(session, &report, local);
        match report {
            Report::Outage { reason, since } => session.status.lock().outage = Some((reason, since)),
            Report::Fault(reason) => self.log_fault(session, &reason),
            Report::StallCleared { lasted, was_fault } => {
                let outage = session.status.lock().outage.take();
                if let Some((reason, _)) = outage.filter(|_| was_fault) {
                    let event = Event::fault("recovered", "the path works again").caused_by(&reason);
                    session.label(event).lasted(lasted).record();
                    let (level, took) = (self.leave_incident(lasted), lasted.as_millis());
                    log::log!(level, "{session}: recovered after {took} ms: the path works again");
                }
            }
            Report::Resumed { epoch, rails, kind, lasted } => {
                let (before, reason) = self.set_path(session, epoch, &rails, kind, local);
                if let Some(primary) = &mut self.primary {
                    primary.on_resumed(session, &rails, reason.as_ref(), local);
                }
                if let Some(reason) =
                    reason.as_ref().filter(|reason| self.incident.is_none() && !reason.cause().is_tuning())
                {
                    self.join_without_fault(session, kind, reason, &before);
                }
                if kind != OutageKind::Connect {
                    session.status.lock().last_pause = lasted;
                }
                self.log_resumed(session, epoch, kind, lasted, reason);
            }
            Report::PairFailed { name, reason } => session
                .label(Event::error("pair_failed", &error!(ProbeFailed, "{reason}")).text("path", name))
                .record(),
            Report::Stays(reason) => {
                let is_first = session.status.lock().stays.replace(reason.clone()).is_none()
                    && self.join(session, Kind::PathWarning(STAYS_TOPIC.into()), Vec::new(), None).is_first;
                log::log!(warn_if(is_first), "{session}: stays on {}: {reason}", self.path.text);
            }
            Report::OnlyBarredNicsWork => log::log!(
                warn_if(self.incident.as_ref().is_none_or(Member::note_barred_nics)),
                "{session}: holding, although other NICs are up: {CANNOT_REACH_GPU}"
            ),
            Report::PathWarning { topic, text } => {
                if self.dedup.is_first(session.peer.key, &topic) {
                    let is_first = self.join(session, Kind::PathWarning(topic), Vec::new(), None).is_first;
                    log::log!(warn_if(is_first), "connections to {}: {text}", session.peer.name);
                }
            }
            Report::Loaded { pair, step, bytes_per_s } => {
                log::debug!("{session}: load probe of {pair:?} ({step:?}): {bytes_per_s} B/s")
            }
            Report::Probed { pair, result } => log::debug!("{session}: probe of {pair:?}: {result:?}"),
        }
    }

    fn log_fault(&mut self, session: &Session, reason: &Error) {
        let member = self.join(session, Kind::Fault, self.path.suspects(reason), self.path.since);
        let is_first = self.incident.insert(member).is_first;
        let event = session.label(Event::error("trouble", reason).text("path", &session.status.lock().path));
        if is_first {
            event.record_cause()
        } else {
            event.record()
        }
        let (hold, path) = (self.config.hold.as_secs_f32(), &self.path.text);
        log::log!(
            // A crashed host has a line of its own, and its cables are not to blame.
            warn_if(is_first && !self.dedup.silent.lock().contains(&session.peer.key)),
            "{session}: fault: {reason}. No data is lost; looking for a path for up to {hold} s. Meanwhile check the \
             cables, switch ports and addresses of {path}"
        );
    }

    fn join(&self, session: &Session, kind: Kind, nics: Vec<String>, path_since: Option<Instant>) -> Member {
        let witness = Witness { peer: session.peer.key, peer_name: &session.peer.name, nics, path_since };
        self.dedup.incidents.join(kind, witness, Instant::now())
    }

    /// Places a session that has left the path `before` with no [`Report::Fault`].
    fn join_without_fault(&mut self, session: &Session, outage: OutageKind, reason: &Error, before: &Path) {
        let kind = match outage {
            OutageKind::Connect => return,
            OutageKind::Planned => Kind::of_move(reason.cause()),
            OutageKind::Stall | OutageKind::Fault => Kind::Fault,
        };
        let nics = if kind == Kind::Fault { before.suspects(reason) } else { self.path.nics() };
        self.incident = Some(self.join(session, kind, nics, before.since));
    }

    /// Counts the session as running again. Returns the level of the line that says so.
    fn leave_incident(&mut self, lasted: Duration) -> Level {
        let now = *self.path.since.insert(Instant::now());
        warn_if(self.incident.take().is_none_or(|member| member.resume(&self.path.own_nics, lasted, now)))
    }

    /// Publishes a new epoch. Returns the previous path, and the reason for the outage that has ended.
    fn set_path(
        &mut self,
        session: &Session,
        epoch: u32,
        rails: &[Rail],
        kind: OutageKind,
        local: &Inventory,
    ) -> (Path, Option<Error>) {
        let remote = session.peer.inventory.lock().clone().unwrap_or_default();
        let is_sender = session.role == Role::Sender;
        let (sender, receiver) = if is_sender { (local, &*remote) } else { (&*remote, local) };
        let own_nic = |rail: &Rail| if is_sender { rail.pair.sender } else { rail.pair.receiver };
        let peer_nic = |rail: &Rail| if is_sender { rail.pair.receiver } else { rail.pair.sender };
        let new = Path {
            text: path::describe(rails, |pair| pair.name_with_hosts(sender, receiver)),
            own_nics: rails.iter().map(|rail| local.name_at_host(own_nic(rail))).collect(),
            peer_nics: rails.iter().map(|rail| remote.name_at_host(peer_nic(rail))).collect(),
            since: None,
        };
        let path = path::describe(rails, |pair| pair.name(sender, receiver));

        let mut status = session.status.lock();
        (status.epoch, status.path, status.stays) = (epoch, path, None);
        status.peer_nics = rails.iter().map(|rail| remote.name(peer_nic(rail)).to_owned()).collect();
        status.recoveries += u32::from(kind != OutageKind::Connect && !status.is_tuning());
        if let Some(cause @ (Cause::DeadRoute | Cause::LossyRoute | Cause::SlowRoute)) =
            status.outage.as_ref().map(|(reason, _)| reason.cause())
        {
            let routes = &mut status.routes;
            *if cause == Cause::DeadRoute { &mut routes.dead } else { &mut routes.slow } += 1;
            routes.last_ns = Some(clock::now_ns());
        }
        if is_sender && status.handover == Handover::NotYet {
            status.handover = Handover::Ready;
        }
        (std::mem::replace(&mut self.path, new), status.outage.take().map(|(reason, _)| reason))
    }

    fn log_resumed(
        &mut self,
        session: &Session,
        epoch: u32,
        kind: OutageKind,
        lasted: Duration,
        reason: Option<Error>,
    ) {
        let level = self.leave_incident(lasted);
        let (path, took) = (&self.path.text, lasted.as_millis());
        let text = reason.as_ref().map(Error::to_string).unwrap_or_default();
        let mut event = match kind {
            OutageKind::Connect => Event::lifecycle("session_running"),
            OutageKind::Planned => Event::lifecycle("path_changed").text("text", &text),
            OutageKind::Stall | OutageKind::Fault => Event::fault("recovered", format_args!("now on {path}")),
        };
        if let Some(reason) = &reason {
            event = event.caused_by(reason);
        }
        event = event.text("path", &session.status.lock().path).count("epoch", epoch).lasted(lasted);
        session.label(event).record();
        match kind {
            OutageKind::Connect => log::debug!("{session}: connected on {path}"),
            // Routine on a busy fabric.
            OutageKind::Planned if reason.is_some_and(|reason| reason.cause().is_tuning()) => {
                log::info!("{session}: rebuilt in {took} ms: {text}")
            }
            OutageKind::Planned => log::log!(level, "{session}: moved to {path} in {took} ms: {text}"),
            OutageKind::Stall | OutageKind::Fault => {
                log::log!(level, "{session}: recovered after {took} ms, now on {path}")
            }
        }
    }

    /// Records a session's end and fails its comm. Returns the error that stands.
    ///
    /// If NCCL is to get that later, the log hears of it now, whether or not a call is waiting, and from one of the
    /// sessions that share its cause.
    pub fn fail_comm(&mut self, session: &Session, outcome: Outcome, error: Error) -> Error {
        self.incident = None;
        self.outages.on_end(session, &error);
        // Before NCCL can see the error, so that the dump has it.
        let event = if outcome.is_failure() {
            Event::error("session_failed", &error)
        } else {
            Event::lifecycle("session_ended")
        };
        // With these, `keel why` can name a peer that left no file.
        let event = session.peer.rank().into_iter().fold(event, |event, rank| event.count("peer_rank", rank));
        session
            .label(event.variant("outcome", outcome))
            .text("peer_id", session.peer.key.public_id())
            .record();

        let announces =
            !self.config.error_delay.is_zero() && outcome == Outcome::Failed && !error.is_secondary();
        let is_duplicate = announces && self.is_repeat(session, &error.to_string());
        let fail = |comm: &mut Comm| {
            let failure = comm.fail(&error);
            // Under the comm's lock, or NCCL's next call would announce it.
            if is_duplicate {
                failure.mark_announced();
            }
            failure
        };
        let failure = session.with_comm(fail).unwrap_or(error);
        if announces {
            self.last_error.announce_delayed(&failure);
        }
        if outcome == Outcome::Failed {
            log::info!("{failure}");
        }
        failure
    }

    /// Whether another session with the peer has just said the same.
    fn is_repeat(&self, session: &Session, topic: &str) -> bool {
        let last = self.dedup.replace(session.peer.key, session.id, topic);
        last.is_some_and(|(other, at)| other != session.id && at.elapsed() < SAME_EVENT_WITHIN)
    }
}

fn warn_if(is_first: bool) -> Level {
    if is_first { Level::Warn } else { Level::Info }
}

/// For each topic, the session that last spoke of it, and when.
type Topics = HashMap<String, (u64, Instant)>;

/// What the process has logged. A fault hits many sessions, and one of them is enough to say so.
#[derive(Default)]
pub struct LogDedup {
    peers: Mutex<HashMap<ProcessKey, Topics>>,
    incidents: Incidents,
    /// The peers whose hosts have been reported as silent.
    silent: Mutex<HashSet<ProcessKey>>,
}

impl LogDedup {
    pub fn log_due_summaries(&self, now: Instant) {
        for summary in self.incidents.take_summaries(now) {
            log::warn!("{summary}");
        }
    }

    /// When the plugin stops.
    pub fn log_final_summaries(&self) {
        for summary in self.incidents.take_final_summaries() {
            log::warn!("{summary}");
        }
    }

    pub fn set_silent(&self, peer: ProcessKey, is_silent: bool) {
        let mut silent = self.silent.lock();
        _ = if is_silent { silent.insert(peer) } else { silent.remove(&peer) };
    }

    pub fn is_first(&self, peer: ProcessKey, topic: &str) -> bool {
        self.replace(peer, 0, topic).is_none()
    }

    fn replace(&self, peer: ProcessKey, session: u64, topic: &str) -> Option<(u64, Instant)> {
        let mut peers = self.peers.lock();
        let topics = peers.entry(peer).or_default();
        if topics.len() == MAX_TOPICS_PER_PEER {
            topics.clear();
        }
        topics.insert(topic.to_owned(), (session, Instant::now()))
    }

    pub fn forget(&self, peer: ProcessKey) {
        self.peers.lock().remove(&peer);
    }
}
