//! Probes: a QP at each end, over which both write, since data and credits may be lost apart.
//!
//! The sender sends `Probe`. Each end sends `ProbeReady` once its QP is connected, the receiver first, and then
//! writes. The receiver sends `ProbeDone` when its write is acknowledged, and the sender when it has a result. A pair
//! passes with the largest of the sender's packets that was acknowledged.
//!
//! No probe has a deadline, since it may be waiting for a thread. It is *late* once an end has seen one of its calls
//! block, or its writes go unacknowledged.

use std::time::Instant;

use super::interface::{Action, Event, Health, Report};
use super::state::Machine;
use super::timers::{PATHS, PROBE_LIFETIME, SHARED_PASS_LIFETIME};
use crate::control::message::{QpInfo, RemoteBlock, SessionMsg, TrafficClass, printable};
use crate::error::{Error, Result, error};
use crate::path::inventory::Inventory;
use crate::path::planner::Planner;
use crate::path::routes::Route;
use crate::path::table::{PathTable, ProbeState, Revisions};
use crate::path::{MIN_MTU, Pair, Priority};

/// For one session, at the receiver.
pub const MAX_ANSWERED_PROBES: usize = 64;

/// The sender's probes.
pub struct Prober {
    class: TrafficClass,
    running: Vec<Probe>,
    /// Pairs that passed only smaller packets, once. A fault in the middle of a probe looks the same.
    unconfirmed: Vec<(Pair, u32)>,
    last_number: u32,
    has_created_qp: bool,
}

struct Probe {
    number: u32,
    pair: Pair,
    revisions: Revisions,
    /// The smaller of the two ports'.
    mtu: u32,
    route: Route,
    began: Instant,
    priority: Priority,
    /// The pair's last probe failed.
    is_retry: bool,
    is_late: bool,
    /// Where to write, once the receiver has answered.
    target: Option<RemoteBlock>,
    /// The largest packet that was acknowledged, once the writes are done.
    passed: Option<u32>,
    was_slow: bool,
    return_path_works: bool,
}

impl Probe {
    /// A call has returned, so it is no longer late.
    fn resume(&mut self, paths: &mut PathTable) {
        self.is_late = false;
        paths.set_probe(self.pair, self.priority, Some(ProbeState::Running));
    }
}

impl Prober {
    pub fn new(class: TrafficClass) -> Self {
        Self { class, running: Vec::new(), unconfirmed: Vec::new(), last_number: 0, has_created_qp: false }
    }

    /// A probe from before a NIC changed would take a second to fail, and keep a new one from starting.
    pub fn cancel_stale(&mut self, machine: &mut Machine, planner: &Planner, health: &mut Health) {
        while let Some(index) =
            self.running.iter().position(|probe| probe.revisions != planner.revisions(probe.pair))
        {
            self.finish(machine, index, None, health);
        }
    }

    pub fn start(&mut self, machine: &mut Machine, pairs: Vec<Pair>, planner: &Planner, health: &mut Health) {
        let priority = planner.priority;
        for pair in pairs {
            let Ok((ours, theirs)) = planner.addresses(pair) else { continue };
            let (route, mtu) = (Route::new(pair.sender, theirs), ours.mtu.min(theirs.mtu));
            if let Some(at) = shared_pass(pair, (route, mtu), planner, health, machine.now) {
                health.paths.record(pair, planner.revisions(pair), Ok(mtu), at);
                machine.act(Action::PollAt(machine.now));
                continue;
            }
            self.last_number += 1;
            let number = self.last_number;
            health.paths.set_probe(pair, priority, Some(ProbeState::Running));
            machine.act(Action::CreateProbeQp { number, nic: pair.sender, address: ours.clone(), priority });
            self.running.push(Probe {
                number,
                pair,
                revisions: planner.revisions(pair),
                mtu,
                route,
                began: machine.now,
                priority,
                is_retry: planner.failure_reason(health.paths, pair).is_some(),
                is_late: false,
                target: None,
                passed: None,
                was_slow: false,
                return_path_works: false,
            });
        }
    }

    /// That of its most urgent probe.
    pub fn priority(&self) -> Option<Priority> {
        self.running.iter().map(|probe| probe.priority).min()
    }

    /// Ignores an event that is about none of its probes.
    pub fn handle(&mut self, machine: &mut Machine, event: Event, health: &mut Health) -> Result<()> {
        let number = number_in(&event);
        let Some(index) = self.running.iter().position(|probe| Some(probe.number) == number) else {
            return Ok(());
        };
        let (probe, class) = (&mut self.running[index], self.class);
        let Probe { number, pair, mtu, priority, .. } = *probe;
        let mut failure = None;
        match event {
            Event::ProbeQpCreated { qp: Ok(from), .. } => {
                self.has_created_qp = true;
                machine.send(SessionMsg::Probe { number, nic: pair.receiver, mtu, class, from, priority });
            }
            Event::ProbeQpCreated { qp: Err(error), .. } => {
                // If a session cannot make its very first QP, the fault is this host's and not the path's.
                if !self.has_created_qp {
                    machine.check_retriable(&error)?;
                }
                failure = Some(error.to_string());
            }
            Event::Message(SessionMsg::ProbeReady { answer: Ok((remote, target)), .. })
                if probe.target.is_none() =>
            {
                probe.target = Some(target);
                probe.resume(health.paths);
                machine.act(Action::ConnectProbeQp { number, remote, mtu, class });
            }
            Event::Message(SessionMsg::ProbeReady { answer: Err(reason), .. }) => {
                failure = Some(format!("at the peer, {}", printable(&reason)));
            }
            Event::ProbeQpConnected { answer, .. } => {
                failure = answer.err();
                if let (None, Some(target)) = (&failure, probe.target) {
                    probe.resume(health.paths);
                    machine.act(Action::WriteProbe { number, target, mtu });
                }
            }
            Event::ProbeWritten { mtu, was_slow, .. } => {
                (probe.passed, probe.was_slow, failure) = (mtu.clone().ok(), was_slow, mtu.err());
            }
            Event::Message(SessionMsg::ProbeDone { .. }) => probe.return_path_works = true,
            Event::ProbeLate { lateness, .. } | Event::Message(SessionMsg::ProbeLate { lateness, .. })
                if !probe.is_late =>
            {
                probe.is_late = true;
                health.paths.set_probe(pair, priority, Some(ProbeState::Late(machine.now, lateness)));
                if !probe.is_retry {
                    health.paths.announce();
                }
            }
            // Without a result, the planner asks for the probe again.
            Event::Message(SessionMsg::ProbeExpired { .. }) => {
                self.finish(machine, index, None, health);
                return Ok(());
            }
            _ => {}
        }
        if let Some(result) = failure.map(Err).or(probe.passed.filter(|_| probe.return_path_works).map(Ok)) {
            let result = self.confirm(index, result);
            self.finish(machine, index, result, health);
        }
        Ok(())
    }

    /// `None` the first time that a pair passes only packets under its ports' MTU.
    fn confirm(&mut self, index: usize, result: Result<u32, String>) -> Option<Result<u32, String>> {
        let Probe { pair, mtu, .. } = self.running[index];
        let earlier = self.unconfirmed.extract_if(.., |(other, _)| *other == pair).next();
        match result {
            Ok(passed) if passed < mtu && earlier != Some((pair, passed)) => {
                self.unconfirmed.push((pair, passed));
                None
            }
            result => Some(result),
        }
    }

    /// A path has been found. Probes that are late count as failed, so that later connections do not wait for them.
    pub fn cancel_for_path(&mut self, machine: &mut Machine, health: &mut Health) {
        while let Some(probe) = self.running.first() {
            let result = probe.is_late.then(|| Err("its probe was slower than another pair's".to_owned()));
            self.finish(machine, 0, result, health);
        }
    }

    pub fn cancel(&mut self, machine: &mut Machine, health: &mut Health) {
        while !self.running.is_empty() {
            self.finish(machine, 0, None, health);
        }
    }

    /// Leaves its pairs to other sessions, when this one has ended.
    pub fn release(&mut self, paths: &mut PathTable) {
        for probe in self.running.drain(..) {
            paths.set_probe(probe.pair, probe.priority, None);
            paths.announce();
        }
    }

    fn finish(
        &mut self,
        machine: &mut Machine,
        index: usize,
        result: Option<Result<u32, String>>,
        health: &mut Health,
    ) {
        let Probe { number, pair, revisions, route, began, priority, is_retry, was_slow, .. } =
            self.running.swap_remove(index);
        machine.report(Report::Probed { pair, result: result.clone() });
        machine.send(SessionMsg::ProbeDone { number });
        machine.act(Action::DestroyProbeQp { number });
        health.paths.set_probe(pair, priority, None);
        let has_failed = matches!(result, Some(Err(_)));
        if has_failed {
            machine.act(Action::PollAt(machine.now + PATHS.retry_preferred));
        }
        if let Some(Ok(_)) = result {
            health.paths.pass_time = machine.now.saturating_duration_since(began);
        }
        if !(has_failed && is_retry) {
            health.paths.announce();
        }
        if let Some(result) = result {
            health.routes.lock().note_probe(route, result.clone().ok(), machine.now);
            health.paths.record(pair, revisions, result, machine.now).was_slow = was_slow;
        }
    }
}

/// The time to record for a pair whose NICs have just passed a probe with another rank, if that is proof enough.
fn shared_pass(
    pair: Pair,
    (route, mtu): (Route, u32),
    planner: &Planner,
    health: &Health,
    now: Instant,
) -> Option<Instant> {
    let (at, passed) = health.routes.lock().last_pass(route)?;
    let is_new = health.paths.last_probed_at(pair) < Some(at) && now < at + SHARED_PASS_LIFETIME;
    let is_enough = planner.priority == Priority::Background && !planner.is_current(pair) && passed == mtu;
    (is_new && is_enough).then(|| planner.ignore_probes_before.map_or(at, |from| from.max(at)))
}

/// The receiver's side of the sender's probes.
#[derive(Default)]
pub struct Answers {
    running: Vec<Answer>,
    /// How many the sender has asked for.
    requests: u64,
}

struct Answer {
    number: u32,
    remote: QpInfo,
    mtu: u32,
    class: TrafficClass,
    priority: Priority,
    /// `None` while its QP is being connected.
    expires: Option<Instant>,
}

impl Answers {
    /// Ignores an event that is about none of its probes.
    pub fn handle(&mut self, machine: &mut Machine, event: Event, local: &Inventory) -> Result<()> {
        let Some(number) = number_in(&event) else { return Ok(()) };
        let refuse = |machine: &mut Machine, error: Error| {
            machine.send(SessionMsg::ProbeReady { number, answer: Err(error.to_string()) })
        };
        match (self.running.iter().position(|answer| answer.number == number), event) {
            (None, Event::Message(SessionMsg::Probe { nic, mtu, class, from, priority, .. })) => {
                self.requests += 1;
                match local.address(nic) {
                    _ if self.running.len() == MAX_ANSWERED_PROBES => refuse(
                        machine,
                        error!(ProbeFailed, "{MAX_ANSWERED_PROBES} probes are already running"),
                    ),
                    Err(error) => refuse(machine, error),
                    Ok(address) => {
                        // Its write stands for the credits, which may have a traffic class of their own.
                        let class = class.for_credits(&machine.config);
                        self.running.push(Answer {
                            number,
                            remote: from,
                            mtu,
                            class,
                            priority,
                            expires: None,
                        });
                        machine.act(Action::CreateProbeQp { number, nic, address, priority });
                    }
                }
            }
            (Some(index), Event::ProbeQpCreated { qp: Ok(_), .. }) => {
                let Answer { ref remote, mtu, class, .. } = self.running[index];
                machine.act(Action::ConnectProbeQp { number, remote: remote.clone(), mtu, class });
            }
            (Some(index), Event::ProbeQpCreated { qp: Err(error), .. }) => {
                if self.requests == 1 {
                    machine.check_retriable(&error)?;
                }
                self.running.swap_remove(index);
                refuse(machine, error);
            }
            (Some(index), Event::ProbeQpConnected { .. }) => {
                self.running[index].expires = Some(machine.now + PROBE_LIFETIME);
            }
            (Some(index), Event::Message(SessionMsg::ProbeReady { answer: Ok((_, target)), .. }))
                if self.running[index].expires.is_some() =>
            {
                machine.act(Action::WriteProbe { number, target, mtu: MIN_MTU });
            }
            (Some(_), Event::ProbeLate { lateness, .. }) => {
                machine.send(SessionMsg::ProbeLate { number, lateness })
            }
            (Some(_), Event::ProbeWritten { mtu, .. }) => machine.send(match mtu {
                Ok(_) => SessionMsg::ProbeDone { number },
                Err(reason) => SessionMsg::ProbeReady { number, answer: Err(reason) },
            }),
            (Some(index), Event::Message(SessionMsg::ProbeDone { .. })) => {
                self.running.swap_remove(index);
                machine.act(Action::DestroyProbeQp { number });
            }
            _ => {}
        }
        Ok(())
    }

    /// That of its most urgent probe.
    pub fn priority(&self) -> Option<Priority> {
        self.running.iter().map(|answer| answer.priority).min()
    }

    /// Frees the probes that the sender has not finished in time, and asks for a poll when the next is due.
    pub fn expire(&mut self, machine: &mut Machine) {
        let now = machine.now;
        let has_expired = |answer: &mut Answer| answer.expires.is_some_and(|expires| now >= expires);
        for Answer { number, .. } in self.running.extract_if(.., has_expired) {
            machine.send(SessionMsg::ProbeExpired { number });
            machine.act(Action::DestroyProbeQp { number });
        }
        if let Some(next) = self.running.iter().filter_map(|answer| answer.expires).min() {
            machine.act(Action::PollAt(next));
        }
    }
}

/// The number of the probe that an event is about.
fn number_in(event: &Event) -> Option<u32> {
    match event {
        Event::ProbeQpCreated { number, .. }
        | Event::ProbeQpConnected { number, .. }
        | Event::ProbeWritten { number, .. }
        | Event::ProbeLate { number, .. }
        | Event::Message(
            SessionMsg::Probe { number, .. }
            | SessionMsg::ProbeReady { number, .. }
            | SessionMsg::ProbeLate { number, .. }
            | SessionMsg::ProbeDone { number }
            | SessionMsg::ProbeExpired { number },
        ) => Some(*number),
        _ => None,
    }
}
