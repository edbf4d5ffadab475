//! The sender's part: it finds the path, decides when to leave one, and begins every epoch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::handshake::Phase;
use super::outage::{Outage, OutageKind};
use super::probes::Probing;
use super::state::RecoveryState;
use crate::control::connect_handle::ConnectHandle;
use crate::control::message::{SessionMsg, TrafficClass, printable};
use crate::control::peer::{Liveness, Peer};
use crate::error::{Result, error};
use crate::path::table::Failback;
use crate::path::{NicSet, Pair, Rail};
use crate::rdma::fault::LinkFault;
use crate::session::Session;
use crate::session::semaphore::Permit;
use crate::session::task::Event;

mod view;

use self::view::View;

/// A handshake that waits longer than this for its peer lets the next one in.
const LONGEST_TURN: Duration = Duration::from_secs(1);
/// A stall that probes cannot explain is borne twice as long each time, unless the last was this long ago.
const PATIENCE_RESETS_AFTER: Duration = Duration::from_secs(60);
const MOST_DOUBLINGS: u32 = 6;
/// A queue that has just drained lets a probe through before a tick has seen the data go.
const TIME_TO_SEE_PROGRESS: Duration = Duration::from_millis(150);
/// Time for a probe to show whether a stall is a fault.
const LEAST_HOLD_OF_A_STALL: Duration = Duration::from_secs(2);

pub struct Initiator {
    token: u128,
    remote_home: Vec<u8>,
    remote_reach: NicSet,
    class: TrafficClass,
    turn: Option<Permit>,
    probing: Probing,
    remote_stall: Option<LinkFault>,
    /// Whether a probe of the present path has failed during the present stall.
    path_has_failed: bool,
    /// Recent rebuilds on the same path after a stall, and when the last was.
    rebuilds: Option<(u32, Instant)>,
    /// Since when every epoch has stalled without moving anything.
    barren_since: Option<Instant>,
    /// The repaired pair for which the present epoch was begun.
    going_back_to: Option<Pair>,
}

impl Initiator {
    pub fn new(peer: &Arc<Peer>, invitation: &ConnectHandle, class: TrafficClass) -> Self {
        Self {
            token: invitation.token,
            remote_home: invitation.nics.clone(),
            remote_reach: NicSet::ALL,
            class,
            turn: None,
            probing: Probing::new(peer, class),
            remote_stall: None,
            path_has_failed: false,
            rebuilds: None,
            barren_since: None,
            going_back_to: None,
        }
    }

    pub fn handle(&mut self, session: &Session, course: &mut RecoveryState, event: Event) -> Result<()> {
        let (now, current) = (Instant::now(), course.agreement.epoch);
        match event {
            Event::Permit(turn) => {
                self.turn = Some(turn);
                course.trouble = Some(Outage::new(OutageKind::Connecting, now));
                session.send_with_next(SessionMsg::Open { token: self.token });
            }
            Event::SessionMsg(SessionMsg::Epoch(step)) => {
                let before = course.works.rails().to_vec();
                let ended = course.take_step(session, step)?.map(|trouble| (trouble.nature, trouble.began));
                if let Some(((nature, began), view)) =
                    ended.and_then(|ended| Some((ended, self.view(session)?)))
                {
                    self.turn = None;
                    view.review(session, &before, course.works.rails(), nature, began);
                }
            }
            Event::SessionMsg(SessionMsg::Suspect { epoch, rail, cause, certain }) if epoch == current => {
                let fault =
                    LinkFault { rail, error: error!(QpFailed, "at the receiver, {}", printable(&cause)) };
                if certain {
                    self.recover(session, course, fault, now)?;
                } else {
                    self.remote_stall = Some(fault);
                }
            }
            Event::SessionMsg(SessionMsg::ProbeExpired { number }) => {
                self.probing.on_expired(session, number)
            }
            Event::SessionMsg(SessionMsg::StallCleared) => self.remote_stall = None,
            Event::SessionMsg(SessionMsg::AllowedNics(reach)) => self.remote_reach = reach,
            Event::SessionMsg(SessionMsg::ProbeReady { number, answer }) => {
                self.probing.on_answer(session, number, answer)
            }
            Event::SessionMsg(SessionMsg::ProbeDone { number }) => self.probing.on_over(number),
            Event::SessionMsg(SessionMsg::Drill { epoch }) if epoch == current => {
                self.drill(session, course, now)?
            }
            Event::Drill if course.is_running() => self.drill(session, course, now)?,
            _ => {}
        }
        Ok(())
    }

    /// Returns when to look again.
    pub fn step(
        &mut self,
        session: &Session,
        course: &mut RecoveryState,
        now: Instant,
    ) -> Result<Option<Instant>> {
        if !course.has_run() && course.trouble.is_none() {
            return Ok(None);
        }
        self.turn.take_if(|_| course.trouble.as_ref().is_none_or(|trouble| trouble.age(now) > LONGEST_TURN));
        let next_poll = self.probing.advance(session, now);
        if let Some(fault) = course.certain_fault(session)? {
            self.recover(session, course, fault, now)?;
        }
        let view = self.view(session);
        let mut next_homecoming = None;
        if let Some(view) = &view {
            if course.is_running() {
                match course.stall(session)?.or_else(|| self.remote_stall.clone()) {
                    Some(stall) => self.weigh_stall(session, course, view, &stall, now)?,
                    None => next_homecoming = self.cruise(session, course, view, now)?,
                }
            }
            if matches!(course.agreement.phase, Phase::Fencing | Phase::Agreed) {
                self.search(session, course, view, now)?;
            }
            view.mention_gpu_limit(session, course);
        }
        let next_look = hold(session, course, view.as_ref(), now)?;
        Ok([next_poll, next_homecoming, next_look].into_iter().flatten().min())
    }

    fn view(&self, session: &Session) -> Option<View> {
        View::of(session, &self.remote_home, self.remote_reach)
    }

    fn recover(
        &mut self,
        session: &Session,
        course: &mut RecoveryState,
        fault: LinkFault,
        now: Instant,
    ) -> Result<()> {
        let had_started = course.is_running();
        let trouble = course.enter(session, OutageKind::Fault, &fault.error.to_string(), now);
        if had_started {
            trouble.trust_from = Some(now);
        }
        course.announce(session, &fault.error.to_string())?;
        let is_relapse = self.begin_epoch(session, course, &fault.error.to_string(), now)?;
        // Its probe passed, so without this the search would choose the same pair again and again.
        if let Some(view) = self.view(session).filter(|_| is_relapse || !had_started) {
            view.blame(session, course, &fault);
        }
        Ok(())
    }

    fn drill(&mut self, session: &Session, course: &mut RecoveryState, now: Instant) -> Result<()> {
        course.enter(session, OutageKind::Planned, crate::monitor::drill::CAUSE, now).trust_from = Some(now);
        self.begin_epoch(session, course, crate::monitor::drill::CAUSE, now).map(drop)
    }

    fn begin_epoch(
        &mut self,
        session: &Session,
        course: &mut RecoveryState,
        cause: &str,
        now: Instant,
    ) -> Result<bool> {
        let planned = course.trouble.as_ref().is_some_and(|trouble| trouble.nature == OutageKind::Planned);
        session.send(SessionMsg::Recovering { cause: cause.to_owned(), planned });
        (self.remote_stall, self.path_has_failed, self.going_back_to) = (None, false, None);
        let is_relapse = course.abandon(session, now)?;
        self.barren_since.take_if(|_| course.works.had_progress);
        Ok(is_relapse)
    }

    /// Probes for a path, and offers it once both ends have fenced.
    fn search(
        &mut self,
        session: &Session,
        course: &mut RecoveryState,
        view: &View,
        now: Instant,
    ) -> Result<()> {
        let rails = self.best_rails(session, course, view, now)?;
        self.notice_failed_return(session, course, view, now)?;
        if rails.is_empty() || course.agreement.phase != Phase::Agreed {
            return Ok(());
        }
        self.probing.cancel(session, true, now);
        let mut works = course.works.at(session);
        let params = view.params(session, rails, self.class);
        session.send(SessionMsg::Prepare { epoch: course.agreement.epoch, params: params.clone() });
        match works.build(params)? {
            Some(ours) => course.agreement.offer(ours, &mut works),
            None => session.wake_at(now),
        }
        Ok(())
    }

    /// A pair that fails while the session is on its way back to it has flapped again, and the move is now a recovery.
    fn notice_failed_return(
        &mut self,
        session: &Session,
        course: &mut RecoveryState,
        view: &View,
        now: Instant,
    ) -> Result<()> {
        let Some(pair) = self.going_back_to else { return Ok(()) };
        let mut book = session.peer.paths.lock();
        let Some(cause) = view.planner(course).failure_reason(&book, pair) else { return Ok(()) };
        book.note_fault(pair, course.trouble.as_ref().map_or(now, |trouble| trouble.began), now);
        drop(book);
        self.going_back_to = None;
        course.enter(session, OutageKind::Fault, &cause, now);
        course.announce(session, &cause)?;
        session.send(SessionMsg::Recovering { cause, planned: false });
        Ok(())
    }

    fn best_rails(
        &mut self,
        session: &Session,
        course: &RecoveryState,
        view: &View,
        now: Instant,
    ) -> Result<Vec<Rail>> {
        let planner = view.planner(course);
        self.probing.launch(session, &planner, |book| {
            let decision = planner.decide(book, now);
            (decision.probe, decision.rails)
        })
    }

    /// The lanes stay up until another path is proven, so congestion alone breaks nothing.
    fn weigh_stall(
        &mut self,
        session: &Session,
        course: &mut RecoveryState,
        view: &View,
        stall: &LinkFault,
        now: Instant,
    ) -> Result<()> {
        if course.trouble.is_none() {
            course.enter(session, OutageKind::Stall, &stall.error.to_string(), now).trust_from = Some(now);
        }
        let rails = self.best_rails(session, course, view, now)?;
        if view.objection_to(session, course).is_some() {
            self.path_has_failed = true;
            course.announce(session, &format!("{}, and a probe of that path fails", stall.error))?;
        }
        let config = &session.service.config;
        if rails.is_empty() || !config.recovery {
            return Ok(());
        }
        if rails == course.works.rails() {
            // A probe that had to queue shows congestion, which new lanes would only add to. It is tried again.
            let Some(passed_at) = view.passed_promptly_at(session, course) else {
                course.trouble.iter_mut().for_each(|trouble| trouble.trust_from = Some(now));
                return Ok(());
            };
            if now < passed_at + TIME_TO_SEE_PROGRESS {
                return Ok(());
            }
            // The path is clear, so the lanes sit in a long retransmission timeout, or on a dead ECMP route.
            let recent = self
                .rebuilds
                .filter(|&(_, at)| now < at + PATIENCE_RESETS_AFTER)
                .map_or(0, |(count, _)| count);
            let stalls = (1 << recent.min(MOST_DOUBLINGS)) - u32::from(self.path_has_failed);
            if let Some(trouble) =
                course.trouble.as_mut().filter(|trouble| trouble.age(now) < config.stall * stalls)
            {
                // The path may yet fail while this end is patient.
                trouble.trust_from =
                    trouble.trust_from.filter(|&from| now < from + config.stall).or(Some(now));
                return Ok(());
            }
            self.rebuilds = Some((recent + 1, now));
        }
        course.trouble.iter_mut().for_each(|trouble| trouble.nature = OutageKind::Fault);
        course.announce(session, &stall.error.to_string())?;
        if !self.begin_epoch(session, course, &stall.error.to_string(), now)? {
            return Ok(());
        }
        // Probes pass and lanes do not, so other pairs get their turn, and the hold runs.
        view.blame(session, course, stall);
        if now > *self.barren_since.get_or_insert(now) + config.hold {
            return Err(course.held_in_vain(
                session,
                session.peer.liveness(now),
                &view.tried(session, course),
            ));
        }
        Ok(())
    }

    /// All is well. If the session is away from the NICs that NCCL chose, it looks for the way back.
    fn cruise(
        &mut self,
        session: &Session,
        course: &mut RecoveryState,
        view: &View,
        now: Instant,
    ) -> Result<Option<Instant>> {
        if course.trouble.is_some() {
            self.path_has_failed = false;
            self.probing.cancel(session, false, now);
            course.calm(session, now);
        }
        let config = &session.service.config;
        let planner = view.planner(course);
        let mut away = planner.primary_pairs();
        away.retain(|&pair| {
            config.recovery
                && planner.addresses(pair).is_ok()
                && planner.current.iter().all(|rail| rail.pair != pair)
        });
        let soon = now + Duration::from_millis(200);
        let (repaired, next) = self.probing.launch(session, &planner, |book| {
            let (mut probe, mut repaired, mut next) = (Vec::new(), None, Vec::new());
            for pair in away {
                match book.failback(pair, planner.revisions(pair), config.failback, now) {
                    Failback::WaitUntil(time) => next.push(time),
                    Failback::GoBack => repaired = Some(pair),
                    Failback::Probe => {
                        probe.extend(book.probe_due(pair).is_none().then_some(pair));
                        next.push(soon);
                    }
                }
            }
            (probe, (repaired, next.into_iter().min()))
        })?;
        let Some(pair) = repaired else { return Ok(next) };
        if session.peer.liveness(now) == Liveness::Responsive {
            let cause = format!("{} works again", planner.name(pair));
            course.enter(session, OutageKind::Planned, &cause, now);
            self.begin_epoch(session, course, &cause, now)?;
            self.going_back_to = Some(pair);
        }
        Ok(Some(soon))
    }
}

/// Fails when the budget is spent. Returns when to look again.
fn hold(
    session: &Session,
    course: &mut RecoveryState,
    view: Option<&View>,
    now: Instant,
) -> Result<Option<Instant>> {
    let Some(nature) = course.trouble.as_ref().map(|trouble| trouble.nature) else { return Ok(None) };
    let (config, liveness) = (&session.service.config, course.look_around(session, now));
    let is_searching = course.agreement.phase == Phase::Agreed && liveness == Liveness::Responsive;
    let (counts, limit) = match nature {
        OutageKind::Connecting => (liveness == Liveness::Responsive, config.probe_deadline),
        OutageKind::Planned => {
            (is_searching || liveness == Liveness::Unreachable, config.hold.max(config.probe_deadline))
        }
        OutageKind::Fault => (!course.only_waits_for_stopped_peer(liveness), config.hold),
        OutageKind::Stall => {
            let hold = if config.recovery { config.hold } else { Duration::ZERO };
            (view.is_none_or(|view| !view.is_proven(session, course)), hold.max(LEAST_HOLD_OF_A_STALL))
        }
    };
    let Some(trouble) = &mut course.trouble else { return Ok(None) };
    let is_spent = trouble.budget.advance(now, counts) > limit;
    let silence = trouble.silence.advance(now, liveness == Liveness::Unreachable);
    let next_look = trouble.next_look(now);
    let tried = |course: &RecoveryState| view.map(|view| view.tried(session, course)).unwrap_or_default();

    if nature != OutageKind::Connecting {
        return if is_spent {
            Err(course.held_in_vain(session, liveness, &tried(course)))
        } else {
            Ok(Some(next_look))
        };
    }
    // As long as NCCL's own sockets would go on dialling: the nth pause is n times the first.
    let pauses = u64::from(config.socket_retry_cnt) * (u64::from(config.socket_retry_cnt) + 1) / 2;
    if silence
        > config.socket_retry_sleep.saturating_mul(pauses.try_into().unwrap_or(u32::MAX)).max(LONGEST_TURN)
    {
        if let Some(refusal) = session.peer.refusal() {
            let owner = refusal.address_owner(&session.service.peers, &session.peer.host);
            return Err(refusal.connect_error(owner));
        }
        return Err(error!(
            TcpUnreachable,
            "cannot reach the peer over TCP: {}. Check NCCL_SOCKET_IFNAME at both ends, and any firewall between them",
            session.peer.why_unreachable()
        ));
    }
    // A peer that is only slow to answer, or whose probes queue behind those of others, has not made any pair fail.
    if is_spent && is_searching && view.is_some_and(|view| view.has_lost_the_best(session, course)) {
        return Err(error!(
            NoPath,
            "no pair of NICs can carry RDMA to the peer. Check the cabling, or allow more NICs in NCCL_IB_HCA.{}",
            tried(course)
        ));
    }
    Ok(Some(next_look))
}
