//! The sender's probing of pairs of NICs. `probe.rs` has the steps of one probe.
//!
//! NICs with several addresses may take several probes. `path/gid_search.rs` says which, and gives the pair one result.
//! A probe may be lost on one dead route, so a pair that matters is then probed with other flow labels too.

use std::sync::Arc;
use std::time::Instant;

use super::interface::{Action, Event, Health, Report};
use super::probe::{self, Probe, ProbeSource, Progress, Target, candidates};
use super::state::Machine;
use super::timers::{PATHS, SHARED_PASS_LIFETIME};
use crate::control::message::ProbeKind;
use crate::error::Result;
use crate::path::gid_search::{Failure, GidSearch, Pace, Pass};
use crate::path::gids::Candidate;
use crate::path::inventory::Inventory;
use crate::path::planner::Planner;
use crate::path::routes::Route;
use crate::path::table::{Lateness, PathTable, ProbeState, Revisions};
use crate::path::{Pair, Priority, warnings};

/// With this many probes running, a pair's further addresses wait. The rest is for first probes, which do not.
const MAX_PROBES_WITH_OTHER_GIDS: usize = 32;
/// With one spine of eight dead, these and the first are all lost once in 300 times.
const OTHER_ROUTES: usize = 3;

pub struct Prober {
    /// For all of the session's probes.
    pub source: ProbeSource,
    searches: Vec<Search>,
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
    /// The probes with other flow labels that it may still make, and how many of them are due.
    other_routes: usize,
    routes_due: usize,
    probes: Vec<TrialProbe>,
}

struct TrialProbe {
    probe: Probe,
    /// Its place in the [`GidSearch`].
    trial: usize,
    /// It counts only if it passes.
    is_other_route: bool,
}

/// A trial that has passed, or why none has.
type Outcome = Result<(usize, Pass), String>;

impl Prober {
    pub fn new(source: ProbeSource) -> Self {
        Self { source, searches: Vec::new(), has_created_qp: false }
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
            let is_retry = planner.failure_reason(health.paths, pair).is_some()
                && !planner.is_owed_second_try(health.paths, pair, &PATHS, machine.now);
            // At connect a late probe is more often a starved host's, so only the second try takes other routes.
            let matters = match priority {
                Priority::Connect => health.paths.failure_count(pair) > 0 && !planner.is_standby(pair),
                _ => planner.is_current(pair),
            };
            self.searches.push(Search {
                pair,
                inventories: [planner.sender.inventory.clone(), planner.receiver.inventory.clone()],
                revisions,
                priority,
                is_retry,
                other_routes: if matters && !is_retry { OTHER_ROUTES } else { 0 },
                routes_due: 0,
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
        let Some(number) = probe::number_in(&event) else { return Ok(()) };
        let find = |(index, search): (usize, &Search)| {
            Some((index, search.probes.iter().position(|running| running.probe.number == number)?))
        };
        let Some((index, at)) = self.searches.iter().enumerate().find_map(find) else { return Ok(()) };
        let search = &mut self.searches[index];
        let TrialProbe { ref mut probe, trial, is_other_route } = search.probes[at];
        let result = match probe.handle(machine, event, health.paths) {
            Progress::Passed(pass) => {
                health.paths.pass_time = machine.now.saturating_duration_since(probe.began);
                Some(Ok(pass))
            }
            Progress::Failed(_) | Progress::NotCreated(_) | Progress::Expired if is_other_route => {
                search.probes.swap_remove(at).probe.free(machine);
                None
            }
            _ if is_other_route => None,
            Progress::Created => {
                self.has_created_qp = true;
                None
            }
            Progress::NotCreated(error) => {
                // If a session cannot make its very first QP, the fault is this host's and not the path's.
                if !self.has_created_qp {
                    machine.check_retriable(&error)?;
                }
                Some(Err(Failure { reason: error.to_string(), was_in_writes: false }))
            }
            Progress::Failed(failure) => Some(Err(failure)),
            Progress::Advanced => {
                search.gids.set_lateness(trial, None);
                None
            }
            Progress::Late(lateness) => {
                if lateness == Lateness::UnacknowledgedWrites && trial == 0 && probe.params.flow_label != 0 {
                    search.routes_due += std::mem::take(&mut search.other_routes);
                }
                search.gids.set_lateness(trial, Some(lateness));
                None
            }
            // Without a result, the planner asks for the probe again.
            Progress::Expired => {
                self.finish(machine, index, None, health);
                return Ok(());
            }
            Progress::None | Progress::Loaded(_) => None,
        };
        if let Some(result) = result {
            let of_trial = search.probes.extract_if(.., |running| running.trial == trial);
            of_trial.for_each(|running| running.probe.free(machine));
            let route = route(search.pair, search.gids.candidate(trial));
            health.routes.lock().note_probe(route, result.as_ref().ok().map(|pass| pass.mtu), machine.now);
            search.gids.record(trial, result);
            if let Some(outcome) = search.gids.outcome() {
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
            loop {
                let has_room = running < MAX_PROBES_WITH_OTHER_GIDS;
                let is_other_route = search.routes_due > 0 && has_room;
                search.routes_due = if is_other_route { search.routes_due - 1 } else { 0 };
                let Some(trial) = is_other_route.then_some(0).or_else(|| search.gids.next_probe(has_room))
                else {
                    break;
                };
                let addresses = search.gids.candidate(trial);
                let flow_label = self.source.flow_label(machine, addresses);
                let target = Target { pair, addresses, mtu: addresses.mtu(), flow_label };
                let probe = self.source.start(machine, target, (ProbeKind::Plain, priority), paths);
                search.probes.push(TrialProbe { probe, trial, is_other_route });
                running += 1;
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
        search.probes.drain(..).for_each(|running| running.probe.free(machine));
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
            recorded.flow_label = pass.flow_label;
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

fn route(pair: Pair, candidate: &Candidate) -> Route {
    Route::new(pair.sender, &candidate.ours, &candidate.theirs)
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
