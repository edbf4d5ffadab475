//! The executor: it feeds a session's state machine with events, and carries out its actions.
//!
//! An action that can block needs its NICs' and its host's shares of the threads. While one is full, the task gives its
//! thread back, and takes no event until it has been run again with that share.

use std::sync::Arc;
use std::time::Instant;

use super::epoch::EpochResources;
use super::log::SessionLog;
use super::nics::Nics;
use super::probe::ProbeQps;
use super::reaper::Reaper;
use super::staging::Step;
use super::table::SessionTable;
use super::{Handover, Notification, Session, displacement, flush};
use crate::comm::Comm;
use crate::control::message::{EpochMsg, SessionMsg};
use crate::control::peer::Liveness;
use crate::error::{Cause, Error, Result};
use crate::path::Priority;
use crate::recovery::queue::{Share, Shares};
use crate::recovery::state::State;
use crate::recovery::timers::{self, HEALTH_REFRESH_INTERVAL, PORT_QUERY_FRESH_FOR};
use crate::recovery::{Action, Event, Health, Outcome, PeerStatus, QpStatus, Recovery};
use crate::sys::thread::contain;
use crate::transfer::{Delivered, QpMask, Role};

pub(super) struct SessionTask {
    pub recovery: Recovery,
    pub epoch: EpochResources,
    pub probes: ProbeQps,
    pub log: SessionLog,
    pub reaper: Reaper,
    pub nics: Arc<Nics>,
    pub sessions: Arc<SessionTable>,
    pub pending: Pending,
}

/// What a task holds or owes for a while.
#[derive(Default)]
pub(super) struct Pending {
    /// What it is to end with, once it has its shares.
    failure: Option<Error>,
    /// When a wake-up is due.
    timer: Option<Instant>,
    /// What the state machine has asked for in this run.
    next_poll: Option<Instant>,
    /// When it asked whether the peer lives, after a NAK, and how many messages the peer had been sent by then.
    ping: Option<(Instant, u64)>,
    needs_health_refresh: bool,
    notification: Option<Notification>,
    has_ended: bool,
}

/// Whether the state machine's actions have all been carried out.
#[derive(PartialEq, Eq)]
#[must_use]
enum Progress {
    Done,
    AwaitsShares,
}

impl SessionTask {
    /// Runs after every wake-up.
    pub fn run(&mut self, session: &Arc<Session>) {
        self.pending.timer.take_if(|timer| *timer <= Instant::now());
        let progress =
            session.count_incidents(|| contain(|| self.try_run(session))).unwrap_or_else(|error| {
                if !self.pending.has_ended && !self.acquire(session, self.all_shares(session)) {
                    self.pending.failure = Some(error);
                    return Progress::AwaitsShares;
                }
                self.end(session, Outcome::Failed, error);
                Progress::Done
            });
        if progress == Progress::AwaitsShares {
            session.wake_as(Priority::Background);
        } else if self.recovery.machine().has_run() {
            session.release_permit();
        }
    }

    fn try_run(&mut self, session: &Arc<Session>) -> Result<Progress> {
        self.pending.failure.take().map_or(Ok(()), Err)?;
        // Read first, so that what the peer said before it died is in the inbox.
        let death = session.peer.failure(session.role, session.number);
        if let (Some(nak), None) = (session.with_comm(|comm| comm.nak().cloned())?, &death) {
            return self.await_sign_of_life(session, nak);
        }
        if self.take_events(session)? == Progress::AwaitsShares {
            return Ok(Progress::AwaitsShares);
        }
        if self.pending.has_ended {
            // What a peer sent before it left must still be copied and flushed.
            return self.serve_comm(session);
        }
        let has_run = self.recovery.machine().has_run();
        let death = death.map(|death| if has_run { death } else { death.context("cannot connect") });
        if let Some(failure) = session.with_comm(|comm| comm.failure().cloned())?.or(death) {
            return Err(failure);
        }
        let results = self.probes.poll(session, timers::probe_call_due(has_run), Instant::now());
        session.inbox.lock().extend(results);
        if self.take_events(session)? == Progress::AwaitsShares {
            return Ok(Progress::AwaitsShares);
        }
        self.handle(session, Event::Poll(self.qp_status(session)?));
        self.log.outages.review(session, &*self.nics.ports);
        if self.execute_all(session)? == Progress::AwaitsShares {
            return Ok(Progress::AwaitsShares);
        }
        if std::mem::take(&mut self.pending.needs_health_refresh) {
            session.peer.ping();
            self.nics.ports.refresh_if_older_than(HEALTH_REFRESH_INTERVAL);
        }
        let next_poll =
            self.pending.next_poll.take().into_iter().chain(self.probes.next_poll(Instant::now())).min();
        self.wake_at(session, next_poll);
        // Last, since a fence finishes every flush by itself.
        self.serve_comm(session)
    }

    /// Fails with a NAK once the peer has answered since. Until then nothing is retried, and its death is the better cause.
    fn await_sign_of_life(&mut self, session: &Session, nak: Error) -> Result<Progress> {
        let now = Instant::now();
        let (pinged_at, messages) = *self.pending.ping.get_or_insert_with(|| {
            log::info!("{session}: asking whether the peer lives, since {nak}");
            (now, session.peer.ask_for_sign_of_life())
        });
        if session.peer.has_acknowledged(messages) || now >= pinged_at + timers::MAX_WAIT_AFTER_NAK {
            return Err(nak);
        }
        self.wake_at(session, Some(now + timers::probe_poll_interval(now - pinged_at)));
        Ok(Progress::Done)
    }

    fn wake_at(&mut self, session: &Session, time: Option<Instant>) {
        if let Some(time) = time.filter(|&time| self.pending.timer.is_none_or(|timer| time < timer)) {
            session.at(*self.pending.timer.insert(time), |session| session.wake_as(Priority::Background));
        }
    }

    /// Gives the comm the loopback QPs and the staging memory for which its requests wait.
    fn serve_comm(&mut self, session: &Arc<Session>) -> Result<Progress> {
        let acquire = || {
            let shares =
                Share::of_qps(session.nics().into_iter().map(|nic| nic as u8), session.peer.host_id());
            session.workers.acquire(session.id, shares, Priority::Failover)
        };
        if flush::awaits_readers(session) {
            if !acquire() {
                return Ok(Progress::AwaitsShares);
            }
            flush::open_readers(session);
        }
        match self.epoch.staging_step(session, self.pending.has_ended) {
            Step::Serve(_) if !acquire() => return Ok(Progress::AwaitsShares),
            // It runs again for the next need, or for the fault that it has met.
            Step::Serve(need) if self.epoch.serve_staging(session, need)? => session.wake(),
            Step::Serve(_) => {}
            Step::Rebuild(reason) => session.post(Event::Rebuild(reason)),
            Step::WaitUntil(time) => self.wake_at(session, time),
        }
        Ok(Progress::Done)
    }

    /// Carries out the actions that are left, and then handles the events that are in the inbox now.
    fn take_events(&mut self, session: &Session) -> Result<Progress> {
        let mut left = session.inbox.lock().len();
        while self.execute_all(session)? == Progress::Done {
            let event = (left > 0).then(|| session.take_event()).flatten();
            match event {
                None => return Ok(Progress::Done),
                _ if self.pending.has_ended => {}
                Some(Event::Message(SessionMsg::Accept)) if session.role == Role::Receiver => {
                    session.status.lock().handover = Handover::Done
                }
                Some(Event::Message(SessionMsg::Displaced(pairs))) if session.role == Role::Receiver => {
                    displacement::adopt(session, &pairs)
                }
                Some(event) => self.handle(session, event),
            }
            left -= 1;
        }
        Ok(Progress::AwaitsShares)
    }

    fn qp_status(&self, session: &Session) -> Result<QpStatus> {
        let is_up = self.recovery.machine().qps_are_up();
        let status = session.with_comm(|comm| {
            if comm.stall().is_some() {
                // The acknowledgement may have come since the tick.
                comm.progress();
            }
            let (fault, stall) = (comm.path_fault().filter(|_| is_up), comm.stall().filter(|_| is_up));
            QpStatus {
                silent: match fault.is_some() || stall.is_some() {
                    true => comm.silent_qps(Instant::now(), self.recovery.machine().config.stall),
                    false => QpMask::NONE,
                },
                fault: self.epoch.lost_device().filter(|_| is_up).or(fault),
                stall,
                usual_wait: comm.usual_wait(),
                period: comm.take_bulk_period(),
                is_busy: comm.is_busy(),
            }
        })?;
        // Work can fail before the port's event is read, and the port's state makes the better cause.
        if status.fault.is_some() {
            self.nics.ports.read_events();
            self.nics.ports.refresh_if_older_than(PORT_QUERY_FRESH_FOR);
        }
        Ok(status)
    }

    fn execute_all(&mut self, session: &Session) -> Result<Progress> {
        while let Some(action) = self.recovery.poll_action() {
            if self.shares_for(session, &action).is_some_and(|shares| !self.acquire(session, shares)) {
                self.recovery.put_back(action);
                return Ok(Progress::AwaitsShares);
            }
            // Counted at once, since the next action may report the session's end.
            if let Some(result) = session.count_incidents(|| self.execute(session, action))? {
                self.handle(session, result);
            }
        }
        Ok(Progress::Done)
    }

    /// `None` if the action cannot block.
    fn shares_for(&self, session: &Session, action: &Action) -> Option<Shares> {
        let host = session.peer.host_id();
        match action {
            Action::CreateQps { nics, .. } => Some(Share::of_qps(nics.iter().map(|(nic, _)| *nic), host)),
            Action::ConnectQps(_) => Some(Share::of_qps(self.epoch.next_nics(), host)),
            // It may have to make a loopback QP.
            Action::Resume if session.role == Role::Receiver => {
                Some(Share::of_qps(self.epoch.next_nics(), host))
            }
            Action::Fence { keeps_next: true } => Some(Share::of_qps(self.epoch.running_nics(), host)),
            Action::Fence { .. } | Action::End { .. } => Some(self.all_shares(session)),
            _ => None,
        }
    }

    fn all_shares(&self, session: &Session) -> Shares {
        Share::of_qps(self.epoch.running_nics().chain(self.epoch.next_nics()), session.peer.host_id())
    }

    fn acquire(&self, session: &Session, shares: Shares) -> bool {
        session.workers.acquire(session.id, shares, self.recovery.machine().priority())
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
        let (local, remote) = (self.nics.ports.inventory(), peer.inventory.lock().clone());
        let (allowed_nics, paths) = (session.memory.reach.allowed_nics(), &mut *peer.paths.lock());
        let Nics { routes, stripes, health: nics, .. } = &*self.nics;
        self.recovery.handle(
            event,
            now,
            &mut Health {
                local,
                remote,
                allowed_nics,
                paths,
                routes,
                nics,
                stripes,
                load: self.sessions.loads.beside(session),
                peer: status,
            },
        );
        // Under the table's lock, so that a sibling that changes the table later knows that this one waits.
        *session.rank.lock() = self.recovery.rank();
        if self.recovery.machine().priority() == Priority::Failover {
            self.log.outages.note_urgent(session);
        }
    }

    /// Returns the action's result, if it has one at once. An error ends the session.
    fn execute(&mut self, session: &Session, action: Action) -> Result<Option<Event>> {
        match action {
            Action::Send(message) => send(session, message),
            Action::Fence { keeps_next } => return self.epoch.fence(session, keeps_next).map(Some),
            Action::Settle(theirs) => session.with_comm(|comm| comm.settle(&theirs))??,
            Action::CreateQps { params, nics } => return self.epoch.create(session, params, nics).map(Some),
            Action::ConnectQps(theirs) => return self.epoch.connect(session, &theirs).map(Some),
            Action::DiscardQps => self.epoch.discard(session),
            Action::Resume => {
                // It may have failed for a request that cannot be replayed.
                session.with_comm(|comm| comm.failure().or(comm.nak()).cloned())?.map_or(Ok(()), Err)?;
                self.epoch.resume(session)
            }
            Action::CreateProbeQp { number, nic, address, params } => {
                self.probes.create(session, number, (nic, address), params)
            }
            Action::ConnectProbeQp { number, remote } => self.probes.connect(session, number, remote),
            Action::WriteProbe { number, target, mtu } => {
                return Ok(self.probes.write(number, target, mtu, Instant::now()));
            }
            Action::LoadProbe { number, target, time } => self.probes.load(session, number, target, time),
            Action::DestroyProbeQp { number } => self.probes.destroy(number),
            Action::PollAt(time) => {
                self.pending.next_poll =
                    Some(self.pending.next_poll.map_or(time, |earlier| earlier.min(time)))
            }
            Action::RefreshHealth => self.pending.needs_health_refresh = true,
            Action::PollWhenBusy => session.with_comm(Comm::wake_when_busy)?,
            Action::PollSiblings => self.poll_siblings(session),
            Action::PollAllSiblings => {
                self.sessions.with_peer(session.peer.key).iter().for_each(Session::wake_for_change)
            }
            Action::Report(report) => self.log.report(session, report, &self.nics.ports.inventory()),
            Action::End { outcome, error, peer_delivered } => {
                self.shut_down(session, outcome, error, peer_delivered)
            }
        }
        Ok(None)
    }

    fn poll_siblings(&self, session: &Session) {
        for sibling in self.sessions.with_peer(session.peer.key) {
            if sibling.role == Role::Sender && sibling.id != session.id && sibling.rank.lock().is_some() {
                sibling.wake_as(Priority::Background);
            }
        }
    }

    /// Ends the session from outside, or after an action has failed. Only the first call has any effect.
    pub fn end(&mut self, session: &Session, outcome: Outcome, error: Error) {
        if !matches!(self.recovery.machine().state(), State::Ended) {
            self.handle(session, Event::End(outcome, error.clone()));
        }
        // The machine may have ended before, and most actions are void either way.
        while let Some(action) = self.recovery.poll_action() {
            match action {
                Action::PollSiblings => self.poll_siblings(session),
                Action::End { outcome, error, peer_delivered } => {
                    self.shut_down(session, outcome, error, peer_delivered)
                }
                _ => {}
            }
        }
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
        drop(session.with_comm(Comm::finish_staging));
        let failure = self.log.fail_comm(session, outcome, error);
        if outcome != Outcome::PeerClosed {
            let failure = outcome.is_failure().then(|| (&failure).into());
            session.send(SessionMsg::Close { delivered: fenced.unwrap_or_default(), failure });
        }
        session.release_permit();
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
