//! The receiver's part: it answers probes, reports what it suspects, and follows the sender from epoch to epoch.

use std::time::{Duration, Instant};

use super::outage::{Outage, OutageKind};
use super::state::RecoveryState;
use crate::control::message::{QpInfo, RemoteBlock, SessionMsg, TrafficClass, printable};
use crate::control::peer::Liveness;
use crate::error::{Kind, Result, error};
use crate::rdma::fault::LinkFault;
use crate::session::Session;
use crate::session::Stage;
use crate::session::probe::{Probe, SMALLEST_MTU};
use crate::session::task::Event;

/// From its answer, however long that waited for a thread.
const PROBE_LIFETIME: Duration = Duration::from_secs(10);
const MOST_PROBES: usize = 64;
/// The sender knows more about what was tried, so its error should come first.
const SENDER_GOES_FIRST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Responder {
    probes: Vec<Answering>,
    has_probed: bool,
    has_reported_stall: bool,
}

struct Answering {
    number: u32,
    probe: Probe,
    /// Where to write, from when the sender is ready until the write is over.
    target: Option<RemoteBlock>,
    expires: Option<Instant>,
    is_over: bool,
}

impl Answering {
    /// False once it has been freed.
    fn advance(&mut self, session: &Session, now: Instant) -> bool {
        let number = self.number;
        let fail = |reason| SessionMsg::ProbeReady { number, answer: Err(reason) };
        if let Some(outcome) = self.target.and_then(|target| self.probe.write(target, SMALLEST_MTU, now)) {
            session.send(outcome.map_or_else(fail, |_| SessionMsg::ProbeDone { number }));
            self.target = None;
        }
        self.expires = self.expires.or_else(|| self.probe.has_answered().then(|| now + PROBE_LIFETIME));
        if self.expires.is_some_and(|expires| now >= expires) && !std::mem::replace(&mut self.is_over, true) {
            session.send(SessionMsg::ProbeExpired { number });
        }
        !self.is_over || !self.probe.try_free()
    }
}

impl Drop for Responder {
    /// Those that only queue go first, or each would be started and waited for in turn.
    fn drop(&mut self) {
        self.probes.retain(|answering| !answering.probe.try_free());
    }
}

impl Responder {
    pub fn handle(&mut self, session: &Session, course: &mut RecoveryState, event: Event) -> Result<()> {
        let now = Instant::now();
        if !course.has_run() {
            course.trouble.get_or_insert_with(|| Outage::new(OutageKind::Connecting, now));
        }
        match event {
            Event::SessionMsg(SessionMsg::Epoch(step)) => {
                self.has_reported_stall = false;
                course.take_step(session, step)?;
            }
            Event::SessionMsg(SessionMsg::Prepare { epoch, params }) => {
                course.prepare(session, epoch, params)?
            }
            Event::SessionMsg(SessionMsg::Accept) => session.status.lock().stage = Stage::Open,
            Event::SessionMsg(SessionMsg::Recovering { cause, planned }) => {
                let cause = printable(&cause);
                course.enter(
                    session,
                    if planned { OutageKind::Planned } else { OutageKind::Fault },
                    &cause,
                    now,
                );
                course.announce(session, &cause)?;
            }
            Event::SessionMsg(SessionMsg::Probe { number, nic, mtu, class, from }) => {
                let is_first = !std::mem::replace(&mut self.has_probed, true) && !course.has_run();
                match self.answer(session, number, nic, (from, mtu, class)) {
                    Err(error) if is_first && error.kind() != Kind::Remote => return Err(error),
                    Err(error) => {
                        session.send(SessionMsg::ProbeReady { number, answer: Err(error.to_string()) })
                    }
                    Ok(probe) => self.probes.push(Answering {
                        number,
                        probe,
                        target: None,
                        expires: None,
                        is_over: false,
                    }),
                }
            }
            Event::SessionMsg(SessionMsg::ProbeReady { number, answer }) => {
                self.probe(number)
                    .for_each(|probe| probe.target = answer.as_ref().ok().map(|&(_, block)| block));
            }
            Event::SessionMsg(SessionMsg::ProbeDone { number }) => {
                self.probe(number).for_each(|probe| (probe.target, probe.is_over) = (None, true));
                self.advance_probes(session, now);
            }
            Event::Drill if course.is_running() => {
                course.enter(session, OutageKind::Planned, crate::monitor::drill::CAUSE, now);
                course.abandon(session, now)?;
                session.send(SessionMsg::Drill { epoch: course.agreement.epoch });
            }
            _ => {}
        }
        Ok(())
    }

    fn answer(
        &self,
        session: &Session,
        number: u32,
        nic: u8,
        (theirs, mtu, class): (QpInfo, u32, TrafficClass),
    ) -> Result<Probe> {
        if self.probes.len() >= MOST_PROBES {
            return Err(error!(ProbeFailed, "{MOST_PROBES} probes are already running"));
        }
        let (probe, _) = Probe::new(session, &session.service.nics.inventory(), nic)?;
        // Its write stands for the credits, which may have a traffic class of their own.
        let class = class.for_credits(&session.service.config);
        probe.connect(session, number, (theirs, mtu, class));
        Ok(probe)
    }

    fn probe(&mut self, number: u32) -> impl Iterator<Item = &mut Answering> {
        self.probes.iter_mut().filter(move |probe| probe.number == number)
    }

    /// Returns when to look again.
    fn advance_probes(&mut self, session: &Session, now: Instant) -> Option<Instant> {
        self.probes.retain_mut(|probe| probe.advance(session, now));
        let running = self.probes.iter().filter(|probe| !probe.is_over);
        running.filter_map(|answering| answering.probe.next_poll(now).or(answering.expires)).min()
    }

    /// Returns when to look again.
    pub fn step(
        &mut self,
        session: &Session,
        course: &mut RecoveryState,
        now: Instant,
    ) -> Result<Option<Instant>> {
        let next_poll = self.advance_probes(session, now);
        if let Some(fault) = course.certain_fault(session)? {
            course.enter(session, OutageKind::Fault, &fault.error.to_string(), now);
            course.announce(session, &fault.error.to_string())?;
            suspect(session, course, fault, true);
            course.abandon(session, now)?;
        } else if course.is_running() {
            match (course.stall(session)?, self.has_reported_stall) {
                (Some(stall), false) => {
                    course.enter(session, OutageKind::Stall, &stall.error.to_string(), now);
                    suspect(session, course, stall, false);
                    self.has_reported_stall = true;
                }
                (None, true) => {
                    course.calm(session, now);
                    session.send(SessionMsg::StallCleared);
                    self.has_reported_stall = false;
                }
                _ => {}
            }
        }
        Ok(hold(session, course, now)?.into_iter().chain(next_poll).min())
    }
}

fn suspect(session: &Session, course: &RecoveryState, LinkFault { rail, error }: LinkFault, certain: bool) {
    let cause = error.to_string();
    session.send(SessionMsg::Suspect { epoch: course.agreement.epoch, rail, cause, certain });
}

/// Fails when the budget is spent. Returns when to look again.
fn hold(session: &Session, course: &mut RecoveryState, now: Instant) -> Result<Option<Instant>> {
    let liveness = course.look_around(session, now);
    let only_waits = course.only_waits_for_stopped_peer(liveness);
    let Some(trouble) = &mut course.trouble else { return Ok(None) };
    let counts = matches!(trouble.nature, OutageKind::Fault | OutageKind::Stall) && !only_waits
        || liveness == Liveness::Unreachable;
    let config = &session.service.config;
    let limit = if config.recovery { config.hold } else { config.stall * 2 };
    if trouble.budget.advance(now, counts) > limit + SENDER_GOES_FIRST {
        return Err(course.held_in_vain(session, liveness, ""));
    }
    Ok(Some(now + SENDER_GOES_FIRST / 4))
}
