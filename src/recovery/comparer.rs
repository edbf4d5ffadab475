//! The sender's comparisons: when one begins, its load probes, and the penalties that follow from its verdict.
//!
//! `path/comparison.rs` decides which probes are made, and `path/pair_health.rs` how often. The receiver must agree to
//! each comparison, and says what its NIC carries meanwhile.

use std::time::{Duration, Instant};

use super::interface::{Action, Event, Health, Report};
use super::probe::{self, Probe, ProbeSource, Progress, Target};
use super::routing::Routing;
use super::state::Machine;
use super::timers::{self, LOAD_PROBE_TIME, RETEST_PROBE_TIME};
use crate::comm::BulkPeriod;
use crate::control::message::{ProbeKind, SessionMsg};
use crate::control::peer::Liveness;
use crate::error::End;
use crate::observe::status::Degradation;
use crate::path::comparison::{Comparison, Next, NicUse, Question, Step, Verdict};
use crate::path::nic_health::NicReading;
use crate::path::penalty::{Flaw, PenaltyChange};
use crate::path::planner::Planner;
use crate::path::table::{Lateness, PathTable, Revisions};
use crate::path::{Pair, Priority};
use crate::transfer::{QpMask, Role};

/// The bytes a second in one Mbit/s.
const BYTES_PER_MBIT: u64 = 125_000;

#[derive(Default)]
pub struct Comparer {
    run: Option<Box<Run>>,
    /// The epoch of the latest period of bulk traffic, and what each rail's NICs carried in it.
    rate: Option<(u32, u64)>,
}

struct Run {
    comparison: Comparison,
    is_retest: bool,
    doubted_since: Option<Instant>,
    revisions: Revisions,
    /// That of [`Step::Own`].
    flow_label: u16,
    /// The sender's and the receiver's NIC, once the receiver has agreed.
    first_readings: Option<(Instant, [NicReading; 2])>,
    /// `None` while it waits for the receiver's reading.
    probe: Option<(Step, Probe)>,
    /// That of the latest [`Step::OtherRoute`].
    other_flow_label: u16,
    /// Some load probe of the pair has had an acknowledgement.
    is_alive: bool,
}

/// What a comparison uses of its session.
pub struct Context<'a> {
    pub planner: &'a Planner,
    pub routing: &'a mut Routing,
    pub source: &'a mut ProbeSource,
}

impl Comparer {
    /// Begins a comparison if one is due. The QPs are up.
    pub fn poll(
        &mut self,
        machine: &mut Machine,
        period: Option<&BulkPeriod>,
        with: Context,
        health: &mut Health,
    ) {
        let Context { planner, routing, source } = with;
        if let Some(period) = period {
            self.rate =
                Some((machine.epoch(), nic_rate(period, health) / planner.current.len().max(1) as u64));
        }
        let slow = period.and_then(|period| slow_pair(machine, period, planner, health));
        let due = due_retest(machine, planner, health.paths)
            .or(slow)
            .or_else(|| doubted_pair(planner, health.paths));
        let Some((pair, question)) = due else { return };
        let is_retest = matches!(question, Question::HasRecovered { .. });
        let measured_by = machine.trusted_since() + timers::MAX_WAIT_FOR_RATE;
        if !is_retest
            && !planner.is_current(pair)
            && self.rate_in(machine).is_none()
            && machine.now < measured_by
        {
            return machine.act(Action::PollAt(measured_by));
        }
        if self.run.is_some()
            || health.paths.health(pair).is_compared
            || health.peer.liveness != Liveness::Responsive
        {
            return machine.act(Action::PollAt(
                machine.now + machine.config.failback.max(timers::FAILBACK_POLL_INTERVAL),
            ));
        }
        let rail = planner.current.iter().find(|rail| rail.pair == pair);
        let in_use = rail.and_then(|rail| routing.label_among(rail, QpMask::ALL));
        // With several QPs, their weights find a slow route.
        let itself = rail.filter(|rail| in_use.is_some() && routing.qp_count_on(rail) == 1).map(|_| pair);
        let standby = match planner.best_standby_for(health.paths, pair, source.draws.number()) {
            None if is_retest => planner.current.first().map(|rail| rail.pair),
            standby => standby.or(itself),
        };
        let (failback, now) = (machine.config.failback, machine.now);
        let pair_health = health.paths.health(pair);
        // A pair that the session has left stays in doubt until it has been compared.
        let doubted_since = pair_health.doubted_since.take().filter(|_| rail.is_none() && standby.is_some());
        let Some(standby) =
            standby.filter(|_| health.nics.lock().admit_comparison(pair.sender, Role::Sender, failback, now))
        else {
            pair_health.doubted_since = doubted_since;
            pair_health.end_comparison(standby.is_none().then_some(&Verdict::NoWorse), failback, now);
            return machine.act(Action::PollAt(now + failback.max(timers::FAILBACK_POLL_INTERVAL)));
        };
        pair_health.is_compared = true;
        let addresses = probe::candidates(pair, planner, health);
        let flow_label = in_use.or_else(|| Some(source.flow_label(machine, addresses.first()?))).unwrap_or(0);
        machine.send(SessionMsg::NicQuery { nic: pair.receiver, begins_comparison: true });
        let mut comparison = Comparison::new(pair, standby, question, flow_label != 0);
        comparison.rate_away = self.rate_in(machine).filter(|_| rail.is_none()).unwrap_or(0);
        self.run = Some(Box::new(Run {
            comparison,
            is_retest,
            doubted_since,
            revisions: planner.revisions(pair),
            flow_label,
            first_readings: None,
            probe: None,
            other_flow_label: 0,
            is_alive: false,
        }));
    }

    fn rate_in(&self, machine: &Machine) -> Option<u64> {
        self.rate.filter(|&(epoch, _)| epoch == machine.epoch()).map(|(_, rate)| rate)
    }

    pub fn has_probe(&self, number: u32) -> bool {
        self.run.as_ref().and_then(|run| run.probe.as_ref()).is_some_and(|(_, probe)| probe.number == number)
    }

    /// Takes the receiver's reading, or an event of the probe.
    pub fn handle(&mut self, machine: &mut Machine, event: Event, with: Context, health: &mut Health) {
        let Some(run) = &mut self.run else { return };
        match (event, &mut run.probe) {
            (Event::Message(SessionMsg::NicReport(None)), None) => {
                let pair_health = health.paths.health(run.comparison.pair);
                pair_health.doubted_since = pair_health.doubted_since.or(run.doubted_since);
                return self.finish(machine, None, with, health);
            }
            (Event::Message(SessionMsg::NicReport(Some(theirs))), None) => {
                run.read(theirs, health, machine.now)
            }
            (event, Some((step, probe))) => {
                let rate = match probe.handle(machine, event, health.paths) {
                    Progress::Loaded(rate) => rate,
                    Progress::Failed(_) => 0,
                    // The addresses do not resolve, as across rails. The pair and its standby get their full time.
                    Progress::Late(Lateness::BlockedCall)
                        if !probe.is_connected()
                            && matches!(step, Step::OtherSender | Step::OtherReceiver) =>
                    {
                        0
                    }
                    Progress::NotCreated(_) | Progress::Expired => {
                        return self.finish(machine, None, with, health);
                    }
                    _ => return,
                };
                machine.report(Report::Loaded { pair: probe.pair, step: *step, bytes_per_s: rate });
                run.is_alive |= rate > 0 && probe.pair == run.comparison.pair;
                run.comparison.record(*step, rate);
            }
            _ => return,
        }
        self.advance(machine, with, health);
    }

    fn advance(&mut self, machine: &mut Machine, with: Context, health: &mut Health) {
        let Some(run) = &mut self.run else { return };
        if let Some((_, probe)) = run.probe.take() {
            probe.free(machine);
        }
        run.comparison.is_lossy = health.paths.health(run.comparison.pair).has_lost_packets(machine.now);
        let step = match run.comparison.next() {
            Next::Probe(step) => step,
            Next::ReadNics => {
                return machine.send(SessionMsg::NicQuery {
                    nic: run.comparison.pair.receiver,
                    begins_comparison: false,
                });
            }
            Next::Done(verdict) => return self.finish(machine, Some(verdict), with, health),
        };
        let pair = run.comparison.pair_of(step);
        let addresses = probe::candidates(pair, with.planner, health);
        let Some(addresses) = addresses.first() else {
            run.comparison.record(step, 0);
            return self.advance(machine, with, health);
        };
        let is_own = matches!(step, Step::Own | Step::OwnAgain);
        let flow_label = if is_own { run.flow_label } else { with.source.flow_label(machine, addresses) };
        if matches!(step, Step::OtherRoute(_)) {
            run.other_flow_label = flow_label;
        }
        // What no probe has passed takes the MTU of the path in use.
        let known = with.planner.known_rail(health.paths, pair).or(with.planner.current.first().copied());
        let mtu = known.map_or(u32::MAX, |rail| rail.mtu).min(addresses.mtu());
        let time = timers::load_probe_time(
            if run.is_retest { RETEST_PROBE_TIME } else { LOAD_PROBE_TIME },
            health.paths,
        );
        let kind = ProbeKind::Load { milliseconds: time.as_millis() as u16 };
        let target = Target { pair, addresses, mtu, flow_label };
        run.probe =
            Some((step, with.source.start(machine, target, (kind, Priority::Background), health.paths)));
    }

    fn finish(
        &mut self,
        machine: &mut Machine,
        verdict: Option<Verdict>,
        with: Context,
        health: &mut Health,
    ) {
        let (Some(run), Context { planner, routing, .. }) = (self.run.take(), with) else { return };
        let (pair, now) = (run.comparison.pair, machine.now);
        if let Some((_, probe)) = run.probe {
            probe.free(machine);
        }
        // What carries nothing at all is the failover's business.
        let is_dead = !run.is_alive && planner.failure_reason(health.paths, pair).is_some();
        let verdict = verdict
            .filter(|_| run.revisions == planner.revisions(pair))
            .filter(|verdict| !(is_dead && matches!(verdict, Verdict::Flawed { .. })));
        health.paths.health(pair).end_comparison(verdict.as_ref(), machine.config.failback, now);
        let (ends, change): (&[End], _) = match verdict {
            Some(Verdict::Flawed { ref end, rate, standby_rate, has_link_errors }) => {
                let is_lossy = has_link_errors || health.paths.health(pair).has_lost_packets(now);
                let reason = if is_lossy { Degradation::Lossy } else { Degradation::Slow };
                (
                    std::slice::from_ref(end),
                    PenaltyChange::Impose(Flaw { reason, rate, standby_rate, has_link_errors }),
                )
            }
            Some(Verdict::Recovered) => (&[End::Local, End::Peer, End::Path], PenaltyChange::Lift),
            Some(Verdict::NotRecovered) => (&[End::Local, End::Peer, End::Path], PenaltyChange::Uphold),
            Some(Verdict::BadRoute) if machine.outage().is_none() && machine.planned_move().is_none() => {
                return routing.replace((run.flow_label, run.other_flow_label), planner, now);
            }
            _ => return,
        };
        if let ([End::Path], PenaltyChange::Impose(flaw)) = (ends, change) {
            let name = planner.name(pair);
            let text = format!(
                "{name} is penalised: {flaw}. The trouble is at one of these two NICs or between them, not one route's: \
                 check both cables. Connections leave it if another path works, until it proves healthy under load"
            );
            machine.report(Report::PathWarning { topic: format!("the penalty of {name}"), text });
        }
        for end in ends {
            match end {
                End::Local => health.nics.lock().change_penalty(pair.sender, change, now),
                End::Peer => machine.send(SessionMsg::Penalty { nic: pair.receiver, change }),
                End::Path => {
                    health.paths.health(pair).penalty.change(change, now);
                    machine.act(Action::PollAllSiblings);
                }
            }
        }
    }

    /// Leaves its pair to other sessions, when this one has ended.
    pub fn release(&mut self, paths: &mut PathTable) {
        if let Some(run) = self.run.take() {
            paths.health(run.comparison.pair).is_compared = false;
        }
    }
}

impl Run {
    fn read(&mut self, theirs: NicReading, health: &Health, now: Instant) {
        let is_first = self.first_readings.is_none();
        let ours = health.nics.lock().read(self.comparison.pair.sender, Role::Sender, is_first, now);
        let readings = [ours, theirs];
        let Some((since, first)) = self.first_readings else {
            return self.first_readings = Some((now, readings));
        };
        let age = |reading: NicReading| Duration::from_millis(reading.age_ms.into());
        self.comparison.record_use([0, 1].map(|end| {
            let time =
                (now.saturating_duration_since(since) + age(first[end])).saturating_sub(age(readings[end]));
            let bytes = readings[end].bytes.saturating_sub(first[end].bytes);
            let rate = bytes as f64 / time.max(timers::MIN_READING_INTERVAL).as_secs_f64();
            NicUse { rate: rate as u64, has_link_errors: readings[end].has_link_errors }
        }));
    }
}

/// A penalised primary pair that the session is away from, if its next test is due.
fn due_retest(machine: &mut Machine, planner: &Planner, paths: &mut PathTable) -> Option<(Pair, Question)> {
    let mut due = None;
    for pair in planner.primary_pairs() {
        let penalty = planner.penalty(pair).filter(|_| planner.addresses(pair).is_ok());
        let Some(penalty) = penalty else {
            if let Some(health) = paths.known_health(pair) {
                health.cancel_retest();
            }
            continue;
        };
        match paths.health(pair).retest_at(penalty, machine.config.failback, machine.now) {
            _ if planner.is_current(pair) => {}
            time if time > machine.now => machine.act(Action::PollAt(time)),
            _ => {
                // A NIC that the session uses has proved itself, and is full.
                let is_used =
                    |nic: fn(Pair) -> u8| planner.current.iter().any(|rail| nic(rail.pair) == nic(pair));
                let is_marked = [
                    planner.sender.inventory.mark(pair.sender),
                    planner.receiver.inventory.mark(pair.receiver),
                ]
                .map(|mark| mark.is_some());
                let end = match (is_marked, [is_used(|pair| pair.sender), is_used(|pair| pair.receiver)]) {
                    ([true, false], _) | ([false, false], [false, true]) => End::Local,
                    ([false, true], _) | ([false, false], [true, false]) => End::Peer,
                    _ => End::Path,
                };
                due = due.or(Some((pair, Question::HasRecovered { end, flaw: penalty.flaw })));
            }
        }
    }
    due
}

/// The pair in use, or the slowest of several, if its rate calls for a comparison.
fn slow_pair(
    machine: &Machine,
    period: &BulkPeriod,
    planner: &Planner,
    health: &mut Health,
) -> Option<(Pair, Question)> {
    let pair = planner
        .current
        .get(period.slowest_rail)
        .map(|rail| rail.pair)
        .filter(|&pair| planner.mark(pair).is_none())?;
    if planner.current.len() > 1 && planner.is_standby(pair) {
        // The weights of a stripe's rails make up for a slow one.
        return None;
    }
    let rate = nic_rate(period, health);
    let link_rate = u64::from(planner.speed([pair])) * BYTES_PER_MBIT;
    health
        .paths
        .health(pair)
        .note_rate(rate, link_rate, machine.now)
        .then_some((pair, Question::WhySlow { rate }))
}

/// As if the NIC's other bulk senders fared the same.
fn nic_rate(period: &BulkPeriod, health: &Health) -> u64 {
    period.throughput.bytes_per_s.saturating_mul(health.load.bulk_senders.max(1) as u64)
}

/// A pair in use, or a primary one, that has passed a probe since it came under doubt.
fn doubted_pair(planner: &Planner, paths: &mut PathTable) -> Option<(Pair, Question)> {
    let mut pairs = planner.current.iter().map(|rail| rail.pair).chain(planner.primary_pairs());
    let is_due = |&pair: &Pair| {
        let since = paths.known_health(pair).and_then(|health| health.doubted_since);
        let result = paths.result(pair, planner.revisions(pair));
        let has_passed = result.is_some_and(|result| result.outcome.is_ok() && Some(result.at) >= since);
        since.is_some() && planner.mark(pair).is_none() && (has_passed || planner.is_current(pair))
    };
    pairs.find(is_due).map(|pair| (pair, Question::WhySlow { rate: 0 }))
}
