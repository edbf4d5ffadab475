//! Turns what the state machine reports into log lines, events and the session's status.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use log::Level;
use parking_lot::Mutex;

use super::{Handover, Session};
use crate::comm::Comm;
use crate::config::Config;
use crate::control::ProcessKey;
use crate::error::{Error, error};
use crate::observe::event::Event;
use crate::observe::last_error::LastError;
use crate::path::inventory::Inventory;
use crate::path::planner::TOO_FAR_FOR_GPU;
use crate::path::{self, Pair, Rail};
use crate::recovery::{OutageKind, Outcome, Report};
use crate::transfer::Role;

const SAME_EVENT_WITHIN: Duration = Duration::from_secs(2);
/// Topics hold addresses and reasons, which a failing fabric can vary without end.
const MAX_TOPICS_PER_PEER: usize = 256;

pub struct SessionLog {
    config: Arc<Config>,
    dedup: Arc<LogDedup>,
    last_error: &'static LastError,
    /// The path in use, with its hosts.
    path: String,
}

impl SessionLog {
    pub fn new(config: &Arc<Config>, dedup: &Arc<LogDedup>, last_error: &'static LastError) -> Self {
        Self { config: config.clone(), dedup: dedup.clone(), last_error, path: String::new() }
    }

    pub fn report(&mut self, session: &Session, report: Report, local: &Inventory) {
        match report {
            Report::Outage { reason, since } => session.status.lock().outage = Some((reason, since)),
            Report::Fault(reason) => {
                let topic = session.status.lock().path.clone();
                session.label(Event::error("trouble", &reason).text("path", &topic)).record();
                let (hold, path) = (self.config.hold.as_secs_f32(), &self.path);
                log::log!(
                    // Sessions on one path, in either direction, may meet the same fault under different names.
                    self.level(session, &format!("fault on {topic}")),
                    "{session}: fault: {reason}. No data is lost; looking for a path for up to {hold} s. Meanwhile \
                     check the cables, switch ports and addresses of {path}"
                );
            }
            Report::StallCleared { lasted, was_fault } => {
                let outage = session.status.lock().outage.take();
                if let Some((reason, _)) = outage.filter(|_| was_fault) {
                    let event = Event::fault("recovered", "the path works again").caused_by(&reason);
                    session.label(event).lasted(lasted).record();
                    let (level, took) = (self.level(session, "stall cleared"), lasted.as_millis());
                    log::log!(level, "{session}: recovered after {took} ms: the path works again");
                }
            }
            Report::Resumed { epoch, rails, kind, lasted } => {
                let reason = self.set_path(session, epoch, &rails, kind, local);
                self.log_resumed(session, epoch, kind, lasted, reason);
            }
            Report::PairFailed { name, reason } => session
                .label(Event::error("pair_failed", &error!(ProbeFailed, "{reason}")).text("path", name))
                .record(),
            Report::OnlyFarNicsWork => log::log!(
                self.level(session, TOO_FAR_FOR_GPU),
                "{session}: holding, although other NICs are up: {TOO_FAR_FOR_GPU}"
            ),
            Report::PathWarning { topic, text } => {
                if self.dedup.is_first(session.peer.key, &topic) {
                    log::warn!("connections to {}: {text}", session.peer.name);
                }
            }
            Report::Probed { pair, result } => log::debug!("{session}: probe of {pair:?}: {result:?}"),
        }
    }

    /// Publishes a new epoch. Returns the reason for the outage that it ends.
    fn set_path(
        &mut self,
        session: &Session,
        epoch: u32,
        rails: &[Rail],
        kind: OutageKind,
        local: &Inventory,
    ) -> Option<Error> {
        let remote = session.peer.inventory.lock().clone().unwrap_or_default();
        let is_sender = session.role == Role::Sender;
        let (sender, receiver) = if is_sender { (local, &*remote) } else { (&*remote, local) };
        let peer_nic =
            |pair: Pair| remote.name(if is_sender { pair.receiver } else { pair.sender }).to_owned();
        self.path = path::describe(rails, |pair| pair.name_with_hosts(sender, receiver));
        let path = path::describe(rails, |pair| pair.name(sender, receiver));

        let mut status = session.status.lock();
        (status.epoch, status.path) = (epoch, path);
        status.peer_nics = rails.iter().map(|rail| peer_nic(rail.pair)).collect();
        status.recoveries += u32::from(kind != OutageKind::Connect);
        if is_sender && status.handover == Handover::NotYet {
            status.handover = Handover::Ready;
        }
        status.outage.take().map(|(reason, _)| reason)
    }

    fn log_resumed(
        &self,
        session: &Session,
        epoch: u32,
        kind: OutageKind,
        lasted: Duration,
        reason: Option<Error>,
    ) {
        let (path, took) = (&self.path, lasted.as_millis());
        let text = reason.as_ref().map(Error::to_string).unwrap_or_default();
        let mut event = match kind {
            OutageKind::Connect => Event::lifecycle("session_running"),
            OutageKind::Planned => Event::lifecycle("path_changed").text("text", &text),
            OutageKind::Stall | OutageKind::Fault => Event::fault("recovered", format_args!("now on {path}")),
        };
        if let Some(reason) = &reason {
            event = event.caused_by(reason);
        }
        let topic = session.status.lock().path.clone();
        event = event.text("path", &topic).count("epoch", epoch).lasted(lasted);
        session.label(event).record();
        match kind {
            OutageKind::Connect => log::debug!("{session}: connected on {path}"),
            OutageKind::Planned => {
                log::log!(self.level(session, &topic), "{session}: moved to {path} in {took} ms: {text}")
            }
            OutageKind::Stall | OutageKind::Fault => {
                log::log!(self.level(session, &topic), "{session}: recovered after {took} ms, now on {path}")
            }
        }
    }

    /// Records a session's end and fails its comm. Returns the error that stands.
    ///
    /// If NCCL is to get that later, the log hears of it now, whether or not a call is waiting, and from one of the
    /// sessions that share its cause.
    pub fn fail_comm(&self, session: &Session, outcome: Outcome, error: Error) -> Error {
        // Before NCCL can see the error, so that the dump has it.
        let event = if outcome.is_failure() {
            Event::error("session_failed", &error)
        } else {
            Event::lifecycle("session_ended")
        };
        session.label(event.variant("outcome", outcome)).record();

        let announces =
            !self.config.error_delay.is_zero() && outcome == Outcome::Failed && !error.is_secondary();
        let is_duplicate = announces && self.level(session, &error.to_string()) != Level::Warn;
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

    /// A warning, unless another session has just said the same.
    fn level(&self, session: &Session, topic: &str) -> Level {
        match self.dedup.replace(session.peer.key, session.id, topic) {
            Some((other, at)) if other != session.id && at.elapsed() < SAME_EVENT_WITHIN => Level::Info,
            _ => Level::Warn,
        }
    }
}

/// For each topic, the session that last spoke of it, and when.
type Topics = HashMap<String, (u64, Instant)>;

/// What has been logged about each peer. A fault hits every session with it, and one of them is enough to say so.
#[derive(Default)]
pub struct LogDedup(Mutex<HashMap<ProcessKey, Topics>>);

impl LogDedup {
    pub fn is_first(&self, peer: ProcessKey, topic: &str) -> bool {
        self.replace(peer, 0, topic).is_none()
    }

    fn replace(&self, peer: ProcessKey, session: u64, topic: &str) -> Option<(u64, Instant)> {
        let mut peers = self.0.lock();
        let topics = peers.entry(peer).or_default();
        if topics.len() == MAX_TOPICS_PER_PEER {
            topics.clear();
        }
        topics.insert(topic.to_owned(), (session, Instant::now()))
    }

    pub fn forget(&self, peer: ProcessKey) {
        self.0.lock().remove(&peer);
    }
}
