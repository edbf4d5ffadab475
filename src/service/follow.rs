//! The receiver's part: it answers probes, reports what it suspects, and follows the sender from epoch to epoch.

use std::time::{Duration, Instant};

use super::Session;
use super::course::Course;
use super::driver::Event;
use super::probe::Probe;
use super::session::Stage;
use super::trouble::{Nature, Trouble};
use crate::comm::fault::LinkFault;
use crate::control::message::{Contact, Signal, TrafficClass, printable};
use crate::control::peer::Standing;
use crate::error::{Kind, Result, error};

const PROBE_LIFETIME: Duration = Duration::from_secs(10);
const MOST_PROBES: usize = 64;
/// The sender knows more about what was tried, so its error should come first.
const SENDER_GOES_FIRST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Follow {
    /// Each with its number and the time at which it is dropped.
    probes: Vec<(u32, Instant, Probe)>,
    has_probed: bool,
    has_reported_stall: bool,
}

impl Follow {
    pub fn handle(&mut self, session: &Session, course: &mut Course, event: Event) -> Result<()> {
        let now = Instant::now();
        if !course.has_run() {
            course.trouble.get_or_insert_with(|| Trouble::new(Nature::Connecting, now));
        }
        match event {
            Event::Signal(Signal::Step(step)) => {
                self.has_reported_stall = false;
                course.take_step(session, step)?;
            }
            Event::Signal(Signal::Claim) => session.status.lock().stage = Stage::Open,
            Event::Signal(Signal::Recovering { cause, planned }) => {
                let cause = printable(&cause);
                course.enter(session, if planned { Nature::Planned } else { Nature::Fault }, &cause, now);
                course.announce(session, &cause)?;
            }
            Event::Signal(Signal::Probe { number, nic, mtu, class, from }) => {
                let is_first = !std::mem::replace(&mut self.has_probed, true) && !course.has_run();
                match self.answer(session, number, nic, (from, mtu, class)) {
                    Err(error) if is_first && error.kind() != Kind::Remote => return Err(error),
                    Err(error) => session.send(Signal::ProbeReady { number, answer: Err(error.to_string()) }),
                    Ok(probe) => self.probes.push((number, now + PROBE_LIFETIME, probe)),
                }
            }
            Event::Signal(Signal::ProbeOver { number }) => {
                self.probes
                    .iter_mut()
                    .filter(|(known, ..)| *known == number)
                    .for_each(|(_, end, _)| *end = now);
                self.sweep(now);
            }
            Event::Drill if course.is_running() => {
                course.enter(session, Nature::Planned, super::drill::CAUSE, now);
                course.abandon(session, now)?;
                session.send(Signal::Drill { epoch: course.agreement.epoch });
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
        theirs: (Contact, u32, TrafficClass),
    ) -> Result<Probe> {
        if self.probes.len() >= MOST_PROBES {
            return Err(error!(Remote, "{MOST_PROBES} probes are already running"));
        }
        let (probe, ours) = Probe::new(session, &session.service.nics.inventory(), nic)?;
        probe.connect(session, theirs, move |session, lone, connected| {
            let answer = connected.map(|()| (ours, lone.block())).map_err(|error| error.to_string());
            session.send(Signal::ProbeReady { number, answer });
            Ok(())
        });
        Ok(probe)
    }

    fn sweep(&mut self, now: Instant) {
        self.probes.retain(|(_, end, probe)| now < *end || !probe.try_free());
    }

    /// Returns when to look again.
    pub fn step(&mut self, session: &Session, course: &mut Course, now: Instant) -> Result<Option<Instant>> {
        self.sweep(now);
        if let Some(fault) = course.certain_fault(session)? {
            course.enter(session, Nature::Fault, &fault.cause, now);
            course.announce(session, &fault.cause)?;
            suspect(session, course, fault, true);
            course.abandon(session, now)?;
        } else if course.is_running() {
            match (course.stall(session)?, self.has_reported_stall) {
                (Some(stall), false) => {
                    course.enter(session, Nature::Stall, &stall.cause, now);
                    suspect(session, course, stall, false);
                    self.has_reported_stall = true;
                }
                (None, true) => {
                    course.calm(session, now);
                    session.send(Signal::Calm);
                    self.has_reported_stall = false;
                }
                _ => {}
            }
        }
        let next_sweep = self.probes.iter().map(|&(_, end, _)| end).filter(|&end| end > now).min();
        Ok(hold(session, course, now)?.into_iter().chain(next_sweep).min())
    }
}

fn suspect(session: &Session, course: &Course, LinkFault { rail, cause }: LinkFault, certain: bool) {
    session.send(Signal::Suspect { epoch: course.agreement.epoch, rail, cause, certain });
}

/// Fails when the budget is spent. Returns when to look again.
fn hold(session: &Session, course: &mut Course, now: Instant) -> Result<Option<Instant>> {
    let standing = course.look_around(session, now);
    let Some(trouble) = &mut course.trouble else { return Ok(None) };
    let counts = matches!(trouble.nature, Nature::Fault | Nature::Stall) || standing == Standing::Unreachable;
    let config = &session.service.config;
    let limit = if config.recovery { config.hold } else { config.stall * 2 };
    if trouble.budget.advance(now, counts) > limit + SENDER_GOES_FIRST {
        return Err(course.held_in_vain(session, standing, ""));
    }
    Ok(Some(now + SENDER_GOES_FIRST / 4))
}
