//! Runs a session on a worker, from its first step to the one path by which every session ends.

use std::time::Instant;

use super::Stage;
use super::limits::Reservation;
use super::memory::DEREGISTERED_IN_USE;
use super::semaphore::Permit;
use super::{Outcome, Session};
use crate::comm::Comm;
use crate::control::message::{SessionMsg, printable};
use crate::error::{Error, Result, error};
use crate::monitor::snapshot::SessionEnd;
use crate::observe::clock;
use crate::recovery::handshake::End;
use crate::recovery::initiator::Initiator;
use crate::recovery::responder::Responder;
use crate::recovery::state::RecoveryState;
use crate::sys::thread::contain;
use crate::transfer::Delivered;
use crate::transfer::Role;

pub enum Event {
    SessionMsg(SessionMsg),
    /// The handshake may begin.
    Permit(Permit),
    Drill,
    /// NCCL has stopped polling the connect.
    Abandoned,
}

pub enum Duty {
    Initiator(Box<Initiator>),
    Responder(Responder),
}

impl Duty {
    pub fn role(&self) -> Role {
        match self {
            Self::Initiator(_) => Role::Sender,
            Self::Responder(_) => Role::Receiver,
        }
    }
}

pub struct SessionTask {
    /// `None` once the session has ended.
    duty: Option<Duty>,
    course: RecoveryState,
    /// `None` once it has been reaped.
    claim: Option<Reservation>,
    timer: Option<Instant>,
    report: Option<SessionEnd>,
}

impl SessionTask {
    pub fn new(duty: Duty, claim: Reservation) -> Self {
        Self {
            course: RecoveryState::new(duty.role()),
            duty: Some(duty),
            claim: Some(claim),
            timer: None,
            report: None,
        }
    }

    pub fn step(&mut self, session: &Session) {
        let now = Instant::now();
        self.timer = self.timer.filter(|&timer| timer > now);
        match session.charging(|| contain(|| self.try_step(session))) {
            Ok(Some(next)) if self.timer.is_none_or(|timer| next < timer) => {
                session.wake_at(*self.timer.insert(next))
            }
            Ok(_) => {}
            Err(cause) => self.end(session, Outcome::Failed, cause),
        }
    }

    /// Returns when to look again.
    fn try_step(&mut self, session: &Session) -> Result<Option<Instant>> {
        // Read first, so that what the peer said before it died is in the inbox.
        let death = session.peer.death();
        let death =
            death.map(|death| if self.course.has_run() { death } else { death.context("cannot connect") });
        for event in session.take_events() {
            match (event, &mut self.duty) {
                (_, None) => {}
                (Event::SessionMsg(SessionMsg::Close { delivered, failure }), _) => {
                    self.follow_peer_out(session, &delivered, failure)
                }
                (Event::Abandoned, _) => {
                    self.end(session, Outcome::Expired, error!(InvalidUsage, "it was abandoned"))
                }
                (event, Some(Duty::Initiator(lead))) => lead.handle(session, &mut self.course, event)?,
                (event, Some(Duty::Responder(follow))) => follow.handle(session, &mut self.course, event)?,
            }
        }
        // Also after the end: what a peer sent before it left must still be flushed.
        if let Ok(Some(loopback)) = session.with_comm(|comm| comm.unopened_loopback()) {
            let opened = loopback.open();
            drop(session.with_comm(|comm| comm.install_loopback(opened)));
        }
        let Some(duty) = &mut self.duty else { return Ok(None) };
        if let Some(failure) = session.with_comm(|comm| comm.failure().cloned())?.or(death) {
            return Err(failure);
        }
        match duty {
            Duty::Initiator(lead) => lead.step(session, &mut self.course, Instant::now()),
            Duty::Responder(follow) => follow.step(session, &mut self.course, Instant::now()),
        }
    }

    /// What the peer saw delivered still counts, so a peer that finished and left loses us nothing.
    fn follow_peer_out(&mut self, session: &Session, theirs: &Delivered, failure: Option<String>) {
        let mut works = self.course.works.at(session);
        let settled = works.destroy_lanes().and_then(|_| works.settle(theirs));
        let (outcome, cause) = match (settled, failure) {
            (Err(cause), _) => (Outcome::Failed, cause),
            (_, Some(text)) => {
                if text.contains(DEREGISTERED_IN_USE) {
                    drop(session.with_comm(|comm| comm.accept_late_sends(session.handle.slot())));
                }
                (Outcome::Failed, error!(PeerFailed, "the peer failed: {}", printable(&text)).secondary())
            }
            (_, None) => (
                Outcome::PeerClosed,
                error!(PeerClosed, "the peer has closed its end. If that is early, look in its log")
                    .secondary(),
            ),
        };
        self.end(session, outcome, cause);
    }

    /// Fences, fails what is still open, and tells the peer. Only the first call has any effect.
    pub fn end(&mut self, session: &Session, outcome: Outcome, cause: Error) {
        let Some(duty) = self.duty.take() else { return };
        let delivered =
            session.charging(|| self.course.works.at(session).destroy_lanes()).unwrap_or_default();
        // Before NCCL can see the error, so that the dump has it.
        session.label(outcome.event(&cause)).record();
        let failure = fail_comm(session, outcome, cause);
        if outcome != Outcome::PeerClosed {
            let has_failed = matches!(outcome, Outcome::Failed | Outcome::Cancelled);
            session.send(SessionMsg::Close { delivered, failure: has_failed.then(|| failure.to_string()) });
        }
        // Waits for any probe that a worker is connecting.
        drop(duty);
        if outcome == Outcome::Failed {
            log::info!("{failure}");
        }
        self.report = Some(SessionEnd::of(session, outcome, &failure));

        let mut status = session.status.lock();
        let is_held = status.stage == Stage::Open;
        // Neither open nor ready, while it is reaped. Its error shows only afterwards, when it holds nothing.
        status.stage = if is_held { Stage::Open } else { Stage::Connecting };
        drop(status);
        if !is_held {
            self.reap(session);
        }
        let mut status = session.status.lock();
        (status.end, status.trouble) = (Some((outcome, failure)), None);
        status.ended_ns =
            matches!(outcome, Outcome::Failed | Outcome::Cancelled | Outcome::PeerClosed).then(clock::now_ns);
        drop(status);
        if !is_held {
            session.service.sessions.remember_if_failed(session);
        }
    }

    /// Gives back all that an ended session holds: queue pairs and their queues, then registrations, then memory.
    pub fn reap(&mut self, session: &Session) {
        let Some(claim) = self.claim.take() else { return };
        self.course.works.destroy_spent_lanes();
        session.service.sessions.remember_if_failed(session);
        drop(session.with_comm(Comm::take_loopback));
        session.service.journal_step_of(session);
        session.trace_requests(false);
        session.book_comm();
        let mut registry = session.registry.lock();
        registry.clear();
        let seat = session.take_seat();
        drop(registry);
        drop((seat, session.service.sessions.remove(session.key()), claim));
        session.status.lock().stage = Stage::Over;
    }

    /// Once, after the session has ended.
    pub fn take_report(&mut self) -> Option<SessionEnd> {
        self.report.take()
    }
}

/// Returns the error that stands. If NCCL is to get it later, the log hears of it now, whether or not a call is
/// waiting, and from one of the connections that share its cause.
fn fail_comm(session: &Session, outcome: Outcome, cause: Error) -> Error {
    let may_be_delayed = !session.service.config.error_delay.is_zero();
    let announces = may_be_delayed && outcome == Outcome::Failed && !cause.is_secondary();
    let is_old_news = announces && session.level_of(&cause.to_string()) != log::Level::Warn;
    let fail = |comm: &mut Comm| {
        let failure = comm.fail(&cause);
        // Under the comm's lock, or NCCL's next call would announce it.
        if is_old_news {
            failure.mark_announced();
        }
        failure
    };
    let failure = session.with_comm(fail).unwrap_or(cause);
    if announces {
        session.service.shared.announce_delayed(&failure);
    }
    failure
}
