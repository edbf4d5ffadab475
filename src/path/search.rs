//! Chooses a session's rails from the probe results, and says which probes are still wanted.

use std::time::{Duration, Instant};

use super::planner::Planner;
use super::ranking::{self, Group, MIN_SAMPLES, Ranking};
use super::table::{Lateness, PathTable, ProbeState};
use super::{NicSet, Pair, Rail, Timing};

/// Probes of lesser pairs that start together, once better ones have failed or are late.
const MAX_BATCH: usize = 4;
const MAX_IN_FLIGHT: usize = 16;
/// The pairs of each faster group that must fail before a slower path is taken. The others are probed from there.
const MIN_FASTER_TRIED: usize = 8;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Decision {
    /// Empty while a better pair may still pass, or none has.
    pub rails: Vec<Rail>,
    pub probe: Vec<Pair>,
    /// When it will stop waiting for a pair, or probe one again.
    pub next_change: Option<Instant>,
    /// Several standbys would do, and [`Planner::width`] is not yet known.
    pub needs_width: bool,
}

pub fn decide(planner: &Planner, table: &PathTable, timing: &Timing, now: Instant) -> Decision {
    let has_marks = || {
        [&planner.sender, &planner.receiver].iter().any(|side| side.inventory.marked() != NicSet::default())
            || !planner.pair_penalties.is_empty()
    };
    if let Some(marked_nics) = planner.marked_nics.stricter().filter(|_| has_marks()) {
        let stricter = Planner { marked_nics, ..planner.clone() };
        let decision = decide(&stricter, table, timing, now);
        if decision.next_change.is_some() || stricter.has_prospect(table) {
            return decision;
        }
    }
    let mut search = Search { planner, table, timing, now, tally: Tally::default() };
    if let Some(rails) = planner.primary_pairs().into_iter().map(|pair| search.passed(pair)).collect() {
        return Decision { rails, ..Decision::default() };
    }
    let ranking = Ranking::new(planner, table);
    let mut rails = search.chosen_devices(&ranking);
    if rails.is_empty() {
        rails = search.standbys(&ranking.standbys);
    }
    search.conclude(rails)
}

/// Why a pair is looked at, which says how soon it is probed and how long a late probe is waited for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Primary,
    /// It is better than any that has passed.
    Better,
    /// The same, but it is unlikely to work.
    Routed,
    /// Only slower ones have passed.
    Faster,
    /// One of its equals has passed.
    Equal,
}

/// One pass over the pairs, best first.
struct Search<'a> {
    planner: &'a Planner,
    table: &'a PathTable,
    timing: &'a Timing,
    now: Instant,
    tally: Tally,
}

#[derive(Default)]
struct Tally {
    decision: Decision,
    /// Some pair is worth waiting for.
    is_undecided: bool,
    has_pass: bool,
    in_flight: usize,
    /// Pairs with no result, whose probes are not late.
    awaited: usize,
    /// Pairs that have failed, are late, or are unlikely to pass.
    passed_over: usize,
    /// One of the best pairs is likely to pass.
    awaits_first_result: bool,
    /// Failed pairs that are due again: whether each can wait, and when it failed.
    retries: Vec<(bool, Instant, Pair)>,
}

impl Search<'_> {
    /// The rails among the members of the devices that NCCL chose.
    fn chosen_devices(&mut self, ranking: &Ranking) -> Vec<Rail> {
        let mut rails: Vec<_> =
            ranking.primary.iter().filter_map(|&pair| self.visit(pair, Purpose::Primary)).collect();
        let planner = self.planner;
        for pair in planner.primary_pairs().into_iter().filter(|&pair| !planner.is_barred_by_mark(pair)) {
            if let Some(since) = self.table.down_since(pair, self.planner.revisions(pair)) {
                self.await_second_try(since + self.timing.second_try);
            }
        }
        for &pair in &ranking.crossed {
            if rails.iter().all(|rail| rail.pair.sender != pair.sender && rail.pair.receiver != pair.receiver)
            {
                rails.extend(self.visit(pair, Purpose::Better));
            }
        }
        rails
    }

    /// The rails of the best group in which a pair has passed.
    fn standbys(&mut self, groups: &[Group]) -> Vec<Rail> {
        let has_pass = |group: &Group| group.pairs.iter().any(|&pair| self.passed(pair).is_some());
        let (better, rest) = groups.split_at(groups.iter().position(has_pass).unwrap_or(groups.len()));
        let chosen = rest.first();
        let is_faster = |group: &Group| chosen.is_some_and(|chosen| group.merit.speed != chosen.merit.speed);
        let depth = |group: &Group| match chosen {
            None => group.pairs.len(),
            Some(_) if is_faster(group) => group.samples.max(MIN_FASTER_TRIED),
            Some(_) => group.samples,
        };
        for (group, pair) in ranking::interleave(better, depth) {
            let purpose = match group.merit.is_routed {
                _ if is_faster(group) => Purpose::Faster,
                true => Purpose::Routed,
                false => Purpose::Better,
            };
            self.visit(pair, purpose);
        }
        chosen.map_or_else(Vec::new, |group| self.spread_over(group))
    }

    /// This session's part of a group in which a pair has passed.
    fn spread_over(&mut self, group: &Group) -> Vec<Rail> {
        self.tally.has_pass = true;
        let planner = self.planner;
        let in_use = group.pairs.iter().filter(|&&pair| planner.is_current(pair)).count();
        let is_intact =
            in_use > 0 && in_use == planner.current.len() && !planner.current_has_failed(self.table);
        let width = match planner.width {
            Some(1) => 1,
            // New QPs would not help a path that is only congested.
            _ if is_intact && !planner.current.iter().any(|rail| self.is_given_up(rail.pair)) => in_use,
            _ if group.pairs.len() == 1 => 1,
            // A better pair may yet pass.
            _ if self.tally.awaited > 0 => return Vec::new(),
            Some(width) => width,
            None if self.tally.is_undecided => return Vec::new(),
            None => {
                (self.tally.decision.needs_width, self.tally.is_undecided) = (true, true);
                return Vec::new();
            }
        };
        let passed: Vec<_> = group.pairs.iter().filter_map(|&pair| self.passed(pair)).collect();
        let has_failed = |pair| planner.failure_reason(self.table, pair).is_some();
        let (failed, others): (Vec<Pair>, Vec<Pair>) =
            group.pairs.iter().partition(|&&pair| has_failed(pair));
        // As where rails do not meet: more probes would only block.
        let is_sparse = failed.len() >= MIN_SAMPLES && failed.len() > passed.len();
        for &pair in others.iter().take(width) {
            if !is_sparse || planner.is_current(pair) {
                self.visit(pair, Purpose::Equal);
            }
        }
        passed.into_iter().take(width).collect()
    }

    /// Gives the pair's rail if it has passed. Otherwise has it probed in its turn, and notes whether to wait for it.
    fn visit(&mut self, pair: Pair, purpose: Purpose) -> Option<Rail> {
        let (planner, running) = (self.planner, self.table.probe(pair, self.planner.priority));
        let is_preferred = purpose == Purpose::Primary || planner.is_current(pair);
        self.tally.in_flight += usize::from(running.is_some());
        if let Some(rail) = self.passed(pair) {
            self.tally.has_pass = true;
            return Some(rail);
        }
        if purpose == Purpose::Primary && planner.is_owed_second_try(self.table, pair, self.timing, self.now)
        {
            self.try_again(pair, running);
        } else if let Some(failed) = planner.result(self.table, pair) {
            // With the preferred NICs down, the best pair that is left is the likeliest way out.
            let is_urgent = is_preferred || self.tally.awaited + self.tally.passed_over == 0;
            let pause = if is_urgent { self.timing.retry_preferred } else { self.timing.retry_other };
            if running.is_none() && self.now >= failed.at + pause {
                self.tally.retries.push((!is_urgent, failed.at, pair));
            }
            self.tally.passed_over += 1;
        } else {
            self.await_result(pair, purpose, is_preferred, running);
        }
        None
    }

    fn await_result(
        &mut self,
        pair: Pair,
        purpose: Purpose,
        is_preferred: bool,
        running: Option<ProbeState>,
    ) {
        let is_new = self.planner.current.is_empty();
        let is_unlikely =
            purpose == Purpose::Routed && !is_preferred || self.planner.has_expired_failure(self.table, pair);
        let head_start = if is_preferred && is_new && !is_unlikely {
            self.timing.primary_head_start
        } else {
            Duration::ZERO
        };
        if let Some(ProbeState::Late(since, lateness)) = running
            && self.now >= since + head_start
        {
            let grace = match purpose {
                _ if is_unlikely => Duration::ZERO,
                Purpose::Primary if is_new => self.timing.late_grace_at_connect,
                // The session would be slower for as long as it is away.
                Purpose::Faster => self.timing.late_grace_preferred,
                Purpose::Equal if !is_preferred && self.planner.width > Some(1) => {
                    self.timing.late_grace_preferred
                }
                _ => self.grace(pair, is_preferred, lateness),
            };
            self.tally.passed_over += 1;
            return self.wait_until(since + grace);
        }
        let tally = &mut self.tally;
        tally.is_undecided = true;
        tally.awaits_first_result |= !tally.has_pass && tally.passed_over < MAX_BATCH;
        let has_room =
            tally.awaited <= tally.passed_over.min(MAX_BATCH - 1) && tally.in_flight < MAX_IN_FLIGHT;
        if running.is_none() && (is_preferred || purpose == Purpose::Equal || has_room) {
            tally.decision.probe.push(pair);
            tally.in_flight += 1;
        }
        tally.awaited += 1;
        tally.passed_over += usize::from(is_unlikely);
    }

    /// Probes a primary pair again, with pauses that double, and has a new connection wait for that.
    fn try_again(&mut self, pair: Pair, running: Option<ProbeState>) {
        let Some(failures) = self.table.failures(pair, self.planner.revisions(pair)) else { return };
        self.tally.passed_over += 1;
        if let Some(ProbeState::Late(since, _)) = running {
            return self.await_second_try(since + self.timing.late_grace_preferred);
        }
        self.tally.is_undecided = true;
        let pause = self.timing.retry_preferred * (1 << (failures.count - 1).min(8));
        let due = (failures.last + pause).min(failures.first + self.timing.second_try);
        if running.is_none() && self.now >= due {
            self.tally.decision.probe.push(pair);
            self.tally.in_flight += 1;
        } else {
            self.wait_until(due);
        }
    }

    fn await_second_try(&mut self, until: Instant) {
        if let Some(limit) = self.planner.second_try_until {
            self.wait_until(until.min(limit));
        }
    }

    fn wait_until(&mut self, time: Instant) {
        if self.now < time {
            let next_change = &mut self.tally.decision.next_change;
            *next_change = Some(next_change.map_or(time, |earlier| earlier.min(time)));
            self.tally.is_undecided = true;
        }
    }

    /// How long a late probe is waited for, once a lesser pair has passed.
    fn grace(&self, pair: Pair, is_preferred: bool, lateness: Lateness) -> Duration {
        let Timing { late_grace, late_grace_preferred, .. } = *self.timing;
        match lateness {
            Lateness::UnacknowledgedWrites if is_preferred => {
                late_grace_preferred.max(4 * self.table.round_trip(pair, self.now))
            }
            // On a starved host, calls look blocked that are not.
            _ => (4 * self.table.pass_time).clamp(late_grace, late_grace_preferred),
        }
    }

    /// Whether the probe of a pair in use has been late for too long.
    fn is_given_up(&self, pair: Pair) -> bool {
        let Some(ProbeState::Late(since, lateness)) = self.table.probe(pair, self.planner.priority) else {
            return false;
        };
        self.passed(pair).is_none() && self.now >= since + self.grace(pair, true, lateness)
    }

    fn passed(&self, pair: Pair) -> Option<Rail> {
        self.planner.result(self.table, pair)?.rail(pair)
    }

    fn conclude(self, rails: Vec<Rail>) -> Decision {
        let Tally { mut decision, mut retries, is_undecided, awaits_first_result, in_flight, .. } =
            self.tally;
        if !is_undecided && !rails.is_empty() {
            return Decision { rails, ..Decision::default() };
        }
        // While a pair has passed or is likely to, those that have failed are left alone.
        retries.retain(|_| self.planner.retries_failures && !awaits_first_result && !decision.needs_width);
        retries.sort();
        let room = MAX_IN_FLIGHT.saturating_sub(in_flight);
        let retries = retries.iter().enumerate().filter(|&(rank, &(can_wait, ..))| !can_wait || rank < room);
        decision.probe.extend(retries.map(|(_, &(.., pair))| pair));
        decision
    }
}
