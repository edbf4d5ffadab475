//! The executor: it feeds a session's state machine with events, and carries out its actions.

use std::sync::Arc;
use std::time::Instant;

use super::epoch::EpochResources;
use super::log::SessionLog;
use super::nics::Ports;
use super::probe::ProbeQps;
use super::reaper::Reaper;
use super::semaphore::Permit;
use super::{Handover, Notification, Session, flush, memory};
use crate::comm::Comm;
use crate::control::message::{EpochMsg, SessionMsg};
use crate::control::peer::Liveness;
use crate::error::{Cause, Error, Result};
use crate::recovery::state::State;
use crate::recovery::timers::{HEALTH_REFRESH_INTERVAL, PORT_QUERY_FRESH_FOR};
use crate::recovery::{Action, Event, Health, Outcome, PeerStatus, QpStatus, Recovery};
use crate::sys::thread::contain;
use crate::transfer::{Delivered, Role};

/// What other threads give a session's task.
pub enum Input {
    Event(Event),
    Permit(Permit),
}

impl From<Event> for Input {
    fn from(event: Event) -> Self {
        Self::Event(event)
    }
}

pub(super) struct SessionTask {
    pub recovery: Recovery,
    pub epoch: EpochResources,
    pub probes: ProbeQps,
    pub log: SessionLog,
    pub reaper: Reaper,
    pub ports: Arc<dyn Ports>,
    pub pending: Pending,
}

/// What a task holds or owes for a while.
#[derive(Default)]
pub(super) struct Pending {
    permit: Option<Permit>,
    /// When a wake-up is due.
    timer: Option<Instant>,
    /// What the state machine has asked for in this run.
    next_poll: Option<Instant>,
    needs_health_refresh: bool,
    notification: Option<Notification>,
    has_ended: bool,
}

impl SessionTask {
    /// Runs after every wake-up.
    pub fn run(&mut self, session: &Session) {
        self.pending.timer.take_if(|timer| *timer <= Instant::now());
        if let Err(error) = session.count_incidents(|| contain(|| self.try_run(session))) {
            self.end(session, Outcome::Failed, error);
        }
    }

    fn try_run(&mut self, session: &Session) -> Result<()> {
        // Read first, so that what the peer said before it died is in the inbox.
        let death = session.peer.failure(session.role, session.number);
        let inputs = std::mem::take(&mut *session.inbox.lock());
        for input in inputs {
            match input {
                _ if self.pending.has_ended => {}
                Input::Permit(permit) => {
                    self.pending.permit = Some(permit);
                    self.dispatch(session, Event::Start)?;
                }
                Input::Event(Event::Message(SessionMsg::Accept)) if session.role == Role::Receiver => {
                    session.status.lock().handover = Handover::Done
                }
                Input::Event(event) => self.dispatch(session, event)?,
            }
        }
        // Also after the end: what a peer sent before it left must still be flushed.
        flush::open_readers(session);
        if self.pending.has_ended {
            return Ok(());
        }
        let has_run = self.recovery.machine().has_run();
        let death = death.map(|death| if has_run { death } else { death.context("cannot connect") });
        if let Some(failure) = session.with_comm(|comm| comm.failure().cloned())?.or(death) {
            return Err(failure);
        }
        for event in self.probes.poll(Instant::now()) {
            self.dispatch(session, event)?;
        }
        let qps = self.qp_status(session)?;
        self.dispatch(session, Event::Poll(qps))?;
        if std::mem::take(&mut self.pending.needs_health_refresh) {
            session.peer.ping();
            self.ports.refresh_if_older_than(HEALTH_REFRESH_INTERVAL);
        }
        let next_poll =
            self.pending.next_poll.take().into_iter().chain(self.probes.next_poll(Instant::now())).min();
        if let Some(time) = next_poll.filter(|&time| self.pending.timer.is_none_or(|timer| time < timer)) {
            session.wake_at(*self.pending.timer.insert(time));
        }
        Ok(())
    }

    fn qp_status(&self, session: &Session) -> Result<QpStatus> {
        if !self.recovery.machine().qps_are_up() {
            return Ok(QpStatus::default());
        }
        let status = session
            .with_comm(|comm| QpStatus { fault: comm.path_fault(), stalled_rail: comm.stalled_rail() })?;
        // Work can fail before the port's event is read, and the port's state makes the better cause.
        if status.fault.is_some() {
            self.ports.read_events();
            self.ports.refresh_if_older_than(PORT_QUERY_FRESH_FOR);
        }
        Ok(status)
    }

    /// Handles an event, and carries out all that follows from it.
    fn dispatch(&mut self, session: &Session, event: Event) -> Result<()> {
        self.handle(session, event);
        while let Some(action) = self.recovery.poll_action() {
            // Counted at once, since the next action may report the session's end.
            if let Some(result) = session.count_incidents(|| self.execute(session, action))? {
                self.handle(session, result);
            }
        }
        Ok(())
    }

    fn handle(&mut self, session: &Session, event: Event) {
        let (peer, now) = (&session.peer, Instant::now());
        let liveness = peer.liveness(now);
        let status = PeerStatus {
            liveness,
            refusal: peer
                .refusal()
                .map(|refusal| (refusal, session.peers.owner_of(refusal.address.ip(), &peer.host))),
            dial_failure: if liveness == Liveness::Unreachable {
                peer.why_unreachable()
            } else {
                String::new()
            },
        };
        let (local, remote) = (self.ports.inventory(), peer.inventory.lock().clone());
        let (allowed_nics, paths) = (memory::allowed_nics(session), &mut *peer.paths.lock());
        self.recovery.handle(event, now, &mut Health { local, remote, allowed_nics, paths, peer: status });
    }

    /// Returns the action's result, if it has one at once. An error ends the session.
    fn execute(&mut self, session: &Session, action: Action) -> Result<Option<Event>> {
        match action {
            Action::Send(message) => send(session, message),
            Action::Fence => return self.epoch.fence(session).map(Some),
            Action::Settle(theirs) => session.with_comm(|comm| comm.settle(&theirs))??,
            Action::CreateQps { params, nics } => return self.epoch.create(session, params, nics).map(Some),
            Action::ConnectQps(theirs) => return self.epoch.connect(session, &theirs).map(Some),
            Action::Resume => self.epoch.resume(session),
            Action::CreateProbeQp { number, nic, address } => {
                return Ok(Some(self.probes.create(number, nic, &address)));
            }
            Action::ConnectProbeQp { number, remote, mtu, class } => {
                self.probes.connect(session, number, remote, mtu, class)
            }
            Action::WriteProbe { number, target, mtu } => {
                return Ok(self.probes.write(number, target, mtu, Instant::now()));
            }
            Action::DestroyProbeQp { number } => self.probes.destroy(number),
            Action::PollAt(time) => {
                self.pending.next_poll =
                    Some(self.pending.next_poll.map_or(time, |earlier| earlier.min(time)))
            }
            Action::RefreshHealth => self.pending.needs_health_refresh = true,
            Action::ReleasePermit => self.pending.permit = None,
            Action::Report(report) => self.log.report(session, report, &self.ports.inventory()),
            Action::End { outcome, error, peer_delivered } => {
                self.shut_down(session, outcome, error, peer_delivered)
            }
        }
        Ok(None)
    }

    /// Ends the session from outside, or after an action has failed. Only the first call has any effect.
    pub fn end(&mut self, session: &Session, outcome: Outcome, error: Error) {
        if !matches!(self.recovery.machine().state(), State::Ended) {
            self.handle(session, Event::End(outcome, error.clone()));
        }
        // The machine may have ended just before the failure, and the other actions are void either way.
        while self.recovery.poll_action().is_some() {}
        self.shut_down(session, outcome, error, None);
    }

    /// The one way in which every session ends: it fences, fails what is still open, and tells the peer.
    fn shut_down(
        &mut self,
        session: &Session,
        mut outcome: Outcome,
        mut error: Error,
        theirs: Option<Delivered>,
    ) {
        if std::mem::replace(&mut self.pending.has_ended, true) {
            return;
        }
        let mut fenced = session.count_incidents(|| self.epoch.destroy_qps(session));
        if let Some(theirs) = theirs {
            let settle = |comm: &mut Comm| comm.settle(&theirs).map(|()| comm.delivered());
            fenced = fenced.and_then(|_| session.with_comm(settle)?);
            if let Err(failure) = &fenced {
                (outcome, error) = (Outcome::Failed, failure.clone());
            } else if error.cause() == Cause::BufferDeregistered {
                drop(session.with_comm(|comm| comm.accept_late_sends(session.handle.slot())));
            }
        }
        let failure = self.log.fail_comm(session, outcome, error);
        if outcome != Outcome::PeerClosed {
            let failure = outcome.is_failure().then(|| (&failure).into());
            session.send(SessionMsg::Close { delivered: fenced.unwrap_or_default(), failure });
        }
        self.pending.permit = None;
        self.probes.destroy_all();
        self.pending.notification = Some(self.reaper.finish(session, outcome, failure, &mut self.epoch));
    }

    /// Gives back all that an ended session holds.
    pub fn reap(&mut self, session: &Session) {
        self.reaper.reap(session, &mut self.epoch);
    }

    /// Once, after the session has ended.
    pub fn take_notification(&mut self) -> Option<Notification> {
        self.pending.notification.take()
    }
}

fn send(session: &Session, message: SessionMsg) {
    // The receiver can do nothing with these before the message that follows, so it is not woken for them.
    let can_wait = match message {
        SessionMsg::Open { .. } => true,
        SessionMsg::Epoch { message: EpochMsg::Go, .. } => session.status.lock().handover != Handover::Done,
        _ => false,
    };
    if can_wait { session.peer.send_with_next(session.address(message)) } else { session.send(message) }
}
