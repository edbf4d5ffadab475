//! Probes: a QP at each end, over which both write, since data and credits may be lost apart.
//!
//! The sender sends `Probe`. Each end sends `ProbeReady` once its QP is connected, the receiver first, and then
//! writes. The receiver sends `ProbeDone` when its write is acknowledged, and the sender when it has a result. A pair
//! passes with the largest of the sender's packets that was acknowledged.
//!
//! NICs with several addresses may take several probes. `path/gid_search.rs` says which, and gives the pair one result.
//!
//! No probe has a deadline, since it may be waiting for a thread. It is *late* once an end has seen one of its calls
//! block, or its writes go unacknowledged.

use std::sync::Arc;
use std::time::Instant;

use super::interface::{Action, Event, Health, Report};
use super::state::Machine;
use super::timers::{PATHS, SHARED_PASS_LIFETIME};
use crate::control::message::{RemoteBlock, SessionMsg, TrafficClass, printable};
use crate::error::Result;
use crate::path::gid_search::{Failure, GidSearch, Pace, Pass};
use crate::path::gids::Candidate;
use crate::path::inventory::Inventory;
use crate::path::planner::Planner;
use crate::path::routes::Route;
use crate::path::table::{PathTable, ProbeState, Revisions};
use crate::path::{Pair, Priority, warnings};

/// For one session, at the receiver.
pub const MAX_ANSWERED_PROBES: usize = 64;
/// With this many probes running, a pair's further addresses wait. The rest is for first probes, which do not.
const MAX_PROBES_WITH_OTHER_GIDS: usize = 32;

/// The sender's probes.
pub struct Prober {
    class: TrafficClass,
    searches: Vec<Search>,
    last_number: u32,
    has_created_qp: bool,
}

/// The probing of one pair of NICs.
struct Search {
    pair: Pair,
    /// The sender's and the receiver's, as it began.
    inventories: [Arc<Inventory>; 2],
    revisions: Revisions,
    priority: Priority,
    /// The pair's last probe failed, and no session waits for this one.
    is_retry: bool,
    is_late: bool,
    gids: GidSearch,
    probes: Vec<Probe>,
}

struct Probe {
    number: u32,
    /// Its place in the [`GidSearch`].
    trial: usize,
    began: Instant,
    /// Where to write, once the receiver has answered.
    target: Option<RemoteBlock>,
    is_connected: bool,
    /// Once the writes are done.
    pass: Option<Pass>,
    return_path_works: bool,
}

/// A trial that has passed, or why none has.
type Outcome = Result<(usize, Pass), String>;

impl Prober {
    pub fn new(class: TrafficClass) -> Self {
        Self { class, searches: Vec::new(), last_number: 0, has_created_qp: false }
    }

    /// A probe from before a NIC changed would take a second to fail, and keep a new one from starting. So would one
    /// from before another session found the addresses that work.
    pub fn cancel_stale(&mut self, machine: &mut Machine, planner: &Planner, health: &mut Health) {
        let is_stale = |search: &Search, health: &Health| {
            search.revisions != planner.revisions(search.pair)
                || search.gids.has_others()
                    && candidates(search.pair, planner, health).first() != Some(search.gids.leader())
        };
        while let Some(index) = self.searches.iter().position(|search| is_stale(search, health)) {
            self.finish(machine, index, None, health);
        }
    }

    pub fn start(&mut self, machine: &mut Machine, pairs: Vec<Pair>, planner: &Planner, health: &mut Health) {
        let priority = planner.priority;
        for pair in pairs.into_iter().filter(|&pair| planner.addresses(pair).is_ok()) {
            let pace = match priority {
                Priority::Connect => Pace::Exhaustive,
                Priority::Failover if !planner.is_current(pair) => Pace::Urgent,
                _ => Pace::Usual,
            };
            let Some(gids) = GidSearch::new(candidates(pair, planner, health), pace) else { continue };
            let (leader, revisions) = (gids.leader(), planner.revisions(pair));
            if let Some(at) =
                shared_pass(pair, (route(pair, leader), leader.mtu()), planner, health, machine.now)
            {
                health.paths.record(pair, revisions, Ok(leader.mtu()), at).gids = leader.gids();
                machine.act(Action::PollAt(machine.now));
                continue;
            }
            health.paths.set_probe(pair, priority, Some(ProbeState::Running));
            self.searches.push(Search {
                pair,
                inventories: [planner.sender.inventory.clone(), planner.receiver.inventory.clone()],
                revisions,
                priority,
                is_retry: planner.failure_reason(health.paths, pair).is_some()
                    && !planner.is_owed_second_try(health.paths, pair, &PATHS, machine.now),
                is_late: false,
                gids,
                probes: Vec::new(),
            });
        }
        self.advance(machine, health.paths);
    }

    /// That of its most urgent probe.
    pub fn priority(&self) -> Option<Priority> {
        self.searches.iter().map(|search| search.priority).min()
    }

    /// Ignores an event that is about none of its probes.
    pub fn handle(&mut self, machine: &mut Machine, event: Event, health: &mut Health) -> Result<()> {
        let Some(number) = number_in(&event) else { return Ok(()) };
        let find = |(index, search): (usize, &Search)| {
            Some((index, search.probes.iter().position(|probe| probe.number == number)?))
        };
        let Some((index, at)) = self.searches.iter().enumerate().find_map(find) else { return Ok(()) };
        let Search { pair, priority, ref mut gids, ref mut probes, .. } = self.searches[index];
        let (probe, class) = (&mut probes[at], self.class);
        let (trial, candidate) = (probe.trial, gids.candidate(probe.trial));
        let (route, mtu, gid_index) = (route(pair, candidate), candidate.mtu(), candidate.theirs.gid_index);
        let mut failure = None;
        match event {
            Event::ProbeQpCreated { qp: Ok(from), .. } => {
                self.has_created_qp = true;
                machine.send(SessionMsg::Probe {
                    number,
                    nic: pair.receiver,
                    gid_index,
                    mtu,
                    class,
                    from,
                    priority,
                });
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
                gids.set_lateness(trial, None);
                machine.act(Action::ConnectProbeQp { number, remote, mtu, class });
            }
            Event::Message(SessionMsg::ProbeReady { answer: Err(reason), .. }) => {
                failure = Some(format!("at the peer, {}", printable(&reason)));
            }
            Event::ProbeQpConnected { answer, .. } => {
                failure = answer.err();
                if let (None, Some(target)) = (&failure, probe.target) {
                    probe.is_connected = true;
                    gids.set_lateness(trial, None);
                    machine.act(Action::WriteProbe { number, target, mtu });
                }
            }
            Event::ProbeWritten { mtu: Ok(mtu), was_slow, .. } => probe.pass = Some(Pass { mtu, was_slow }),
            Event::ProbeWritten { mtu: Err(reason), .. } => failure = Some(reason),
            Event::Message(SessionMsg::ProbeDone { .. }) => probe.return_path_works = true,
            Event::ProbeLate { lateness, .. } | Event::Message(SessionMsg::ProbeLate { lateness, .. }) => {
                gids.set_lateness(trial, Some(lateness))
            }
            // Without a result, the planner asks for the probe again.
            Event::Message(SessionMsg::ProbeExpired { .. }) => {
                self.finish(machine, index, None, health);
                return Ok(());
            }
            _ => {}
        }
        let failure = failure.map(|reason| Failure { reason, was_in_writes: probe.is_connected });
        if let Some(result) = failure.map(Err).or(probe.pass.filter(|_| probe.return_path_works).map(Ok)) {
            if result.is_ok() {
                health.paths.pass_time = machine.now.saturating_duration_since(probe.began);
            }
            free(machine, probes.swap_remove(at));
            health.routes.lock().note_probe(route, result.as_ref().ok().map(|pass| pass.mtu), machine.now);
            gids.record(trial, result);
            if let Some(outcome) = gids.outcome() {
                self.finish(machine, index, Some(outcome), health);
            }
        }
        self.advance(machine, health.paths);
        Ok(())
    }

    /// Starts the probes that the searches want, and tells the table which pairs are late.
    fn advance(&mut self, machine: &mut Machine, paths: &mut PathTable) {
        let mut running: usize = self.searches.iter().map(|search| search.probes.len()).sum();
        for search in &mut self.searches {
            let Search { pair, priority, .. } = *search;
            while let Some(trial) = search.gids.next_probe(running < MAX_PROBES_WITH_OTHER_GIDS) {
                (self.last_number, running) = (self.last_number + 1, running + 1);
                let (number, address) = (self.last_number, search.gids.candidate(trial).ours.clone());
                machine.act(Action::CreateProbeQp { number, nic: pair.sender, address, priority });
                search.probes.push(Probe {
                    number,
                    trial,
                    began: machine.now,
                    target: None,
                    is_connected: false,
                    pass: None,
                    return_path_works: false,
                });
            }
            let lateness = search.gids.lateness();
            if std::mem::replace(&mut search.is_late, lateness.is_some()) != lateness.is_some() {
                let state =
                    lateness.map_or(ProbeState::Running, |lateness| ProbeState::Late(machine.now, lateness));
                paths.set_probe(pair, priority, Some(state));
                if search.is_late && !search.is_retry {
                    paths.announce();
                }
            }
        }
    }

    /// A path has been found. Probes that are late count as failed, so that later connections do not wait for them.
    pub fn cancel_for_path(&mut self, machine: &mut Machine, health: &mut Health) {
        while let Some(search) = self.searches.first() {
            let outcome = search.is_late.then(|| Err("its probe was slower than another pair's".to_owned()));
            if search.is_late {
                health.routes.lock().note_probe(route(search.pair, search.gids.leader()), None, machine.now);
            }
            self.finish(machine, 0, outcome, health);
        }
    }

    pub fn cancel(&mut self, machine: &mut Machine, health: &mut Health) {
        while !self.searches.is_empty() {
            self.finish(machine, 0, None, health);
        }
    }

    /// Leaves its pairs to other sessions, when this one has ended.
    pub fn release(&mut self, paths: &mut PathTable) {
        for search in self.searches.drain(..) {
            paths.set_probe(search.pair, search.priority, None);
            paths.announce();
        }
    }

    fn finish(&mut self, machine: &mut Machine, index: usize, outcome: Option<Outcome>, health: &mut Health) {
        let mut search = self.searches.swap_remove(index);
        let Search { pair, revisions, priority, is_retry, .. } = search;
        let outcome = outcome.map(|outcome| outcome.map_err(|reason| search.explain(machine, reason)));
        let result = outcome.clone().map(|outcome| outcome.map(|(_, pass)| pass.mtu));
        machine.report(Report::Probed { pair, result: result.clone() });
        search.probes.drain(..).for_each(|probe| free(machine, probe));
        health.paths.set_probe(pair, priority, None);
        let has_failed = matches!(result, Some(Err(_)));
        if has_failed {
            machine.act(Action::PollAt(machine.now + PATHS.retry_preferred));
        }
        if !(has_failed && is_retry) {
            health.paths.announce();
        }
        let recorded = result.map(|result| health.paths.record(pair, revisions, result, machine.now));
        if let (Some(recorded), Some(Ok((trial, pass)))) = (recorded, outcome) {
            (recorded.gids, recorded.was_slow) = (search.gids.candidate(trial).gids(), pass.was_slow);
            if trial != 0 {
                search.note_other_gids(machine, trial, health);
            }
        }
    }
}

impl Search {
    /// Names ARP in the reason for a failure, where that is the likely cause.
    fn explain(&self, machine: &mut Machine, reason: String) -> String {
        let [sender, receiver] = &self.inventories;
        let arp = warnings::arp_flux(sender, receiver, self.pair).filter(|_| self.gids.has_lost_writes());
        let Some(arp) = arp else { return reason };
        // A new connection gives the reason in the warning of its detour, or in its error.
        if machine.has_run() && !self.is_retry {
            let name = self.pair.name_with_hosts(sender, receiver);
            let text = format!("{name} loses its packets. {arp}");
            machine.report(Report::PathWarning { topic: format!("ARP of {name}"), text });
        }
        format!("{arp}. Otherwise: {reason}")
    }

    /// A trial other than the leader is to be used.
    fn note_other_gids(&self, machine: &mut Machine, trial: usize, health: &Health) {
        let ([sender, receiver], pair, chosen) = (&self.inventories, self.pair, self.gids.candidate(trial));
        let failure = self.gids.leaders_failure();
        if failure.is_some() {
            let gids = chosen.gids();
            let (own, remote) =
                ((&**sender, pair.sender, gids.sender), (&**receiver, pair.receiver, gids.receiver));
            health.routes.lock().working_gids.note(own, remote);
        }
        let warnings::Warning { topic, text } =
            warnings::other_gids([sender, receiver], pair, self.gids.leader(), failure, chosen);
        machine.report(Report::PathWarning { topic, text });
    }
}

fn free(machine: &mut Machine, Probe { number, .. }: Probe) {
    machine.send(SessionMsg::ProbeDone { number });
    machine.act(Action::DestroyProbeQp { number });
}

fn route(pair: Pair, candidate: &Candidate) -> Route {
    Route::new(pair.sender, &candidate.ours, &candidate.theirs)
}

/// A pair's addresses in the order of probing. Those in use lead, or else those that last passed with this peer.
fn candidates(pair: Pair, planner: &Planner, health: &Health) -> Vec<Candidate> {
    let passed = health.paths.result(pair, planner.revisions(pair)).and_then(|result| result.rail(pair));
    let known =
        planner.current.iter().find(|rail| rail.pair == pair).or(passed.as_ref()).map(|rail| rail.gids);
    let (sender, receiver) = (&planner.sender.inventory, &planner.receiver.inventory);
    health.routes.lock().working_gids.candidates(sender, receiver, pair, known)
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

/// The number of the probe that an event is about.
pub fn number_in(event: &Event) -> Option<u32> {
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
