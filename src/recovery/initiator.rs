//! The sender's policy: it finds the path, decides when to leave one, and begins every epoch.

use std::time::{Duration, Instant};

use super::avoidance::Avoidance;
use super::comparer::{Comparer, Context};
use super::interface::{Action, Event, Health, QpStatus, Report};
use super::outage::{self, OutageKind};
use super::probe::{self, ProbeSource};
use super::prober::Prober;
use super::routing::Routing;
use super::stall::{Finding, StallPolicy};
use super::state::{Machine, State};
use super::striping::Striping;
use super::timers::{FAILURE_LIFETIME, MAX_SECOND_TRY_WAIT, PATHS};
use super::{failback, hold};
use crate::comm::BulkPeriod;
use crate::control::message::{EpochParams, QpSetInfo, SessionMsg, TrafficClass};
use crate::control::peer::Liveness;
use crate::error::{Cause, Error, Result, error};
use crate::path::planner::{MarkedNics, Planner, Side};
use crate::path::spread::Spread;
use crate::path::table::PathTable;
use crate::path::{NicSet, Priority, Rail, search, warnings};
use crate::rdma::fault::PathFault;
use crate::transfer::QpLayout;

/// After this many, probes that pass no longer keep a session off a marked NIC.
const MAX_RELAPSES: u32 = 3;
/// After this many in a row, with no progress in between, the pair is to blame and not its routes.
const MAX_DEAD_ROUTES: u32 = 3;

/// What `connect` was asked for.
pub struct ConnectParams {
    /// The listener's.
    pub token: u128,
    /// The members of the device that NCCL chose at each end.
    pub local_nics: Vec<u8>,
    pub remote_nics: Vec<u8>,
    pub class: TrafficClass,
    /// Random. Each epoch's seed and flow labels are derived from it, and so is the choice among equal standbys.
    pub seed: u64,
    /// Random too, but the same for all of this process's connections to the peer.
    pub peer_seed: u64,
}

pub struct Initiator {
    params: ConnectParams,
    /// The NICs that the receiver's GPU memory lets it use.
    remote_allowed: NicSet,
    /// The receiver's hold, once that has run out.
    remote_hold: Duration,
    /// How many sets of QPs it has begun.
    builds: u32,
    /// How many sets in a row have failed although their probes passed.
    relapses: u32,
    dead_routes: u32,
    prober: Prober,
    stalls: StallPolicy,
    striping: Striping,
    avoidance: Avoidance,
    routing: Routing,
    comparer: Comparer,
    /// It has carried bulk traffic.
    is_bulk: bool,
    /// The newest message that was known to be delivered at the last fence.
    last_delivered: Option<u64>,
    /// A stall that the receiver has reported in this epoch, and not taken back.
    remote_stall: Option<PathFault>,
    /// The fault for which this end is fencing, until the fence shows whether the epoch moved anything.
    fencing_for: Option<(PathFault, Evidence)>,
}

/// How a fault showed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Evidence {
    PortChange,
    FailedQps,
    Stall(Finding),
    FailedRebuild,
}

impl Initiator {
    pub fn new(params: ConnectParams) -> Self {
        Self {
            prober: Prober::new(ProbeSource::new(params.class, params.seed)),
            params,
            remote_allowed: NicSet::ALL,
            remote_hold: Duration::MAX,
            builds: 0,
            relapses: 0,
            dead_routes: 0,
            stalls: StallPolicy::default(),
            striping: Striping::default(),
            avoidance: Avoidance::default(),
            routing: Routing::default(),
            comparer: Comparer::default(),
            is_bulk: false,
            last_delivered: None,
            remote_stall: None,
            fencing_for: None,
        }
    }

    /// An error ends the session.
    pub fn handle(&mut self, machine: &mut Machine, event: Event, health: &mut Health) -> Result<()> {
        match event {
            Event::Start => {
                machine.connect();
                machine.send(SessionMsg::Open { token: self.params.token });
            }
            _ if matches!(machine.state(), State::Connecting) => {}
            Event::Poll(qps) => self.poll(machine, &qps, health)?,
            Event::Message(SessionMsg::Suspect { epoch, rail, reason, silent, is_certain, is_urgent })
                if epoch == machine.epoch() =>
            {
                let fault = PathFault { rail, error: reason.to_error("at the receiver, ") };
                if machine.qps_are_up() {
                    self.routing.note_silent(silent);
                }
                if is_certain {
                    self.fail_over(machine, machine.port_fault(health).unwrap_or(fault), is_urgent, health)?;
                } else {
                    self.remote_stall = Some(fault);
                }
            }
            Event::Message(SessionMsg::Hold(hold)) => self.remote_hold = hold,
            Event::Message(SessionMsg::StallCleared) => self.remote_stall = None,
            Event::Message(SessionMsg::AllowedNics(allowed)) => self.remote_allowed = allowed,
            Event::Message(SessionMsg::StripeReply(spread)) => self.striping.on_reply(spread),
            Event::Message(SessionMsg::Epoch { epoch, message }) => {
                if let Err(fault) =
                    machine.on_epoch_msg(epoch, message, &health.local, health.remote.as_deref())
                {
                    self.on_failed_qps(machine, fault, health)?;
                }
            }
            Event::Message(SessionMsg::Rebuild { epoch, reason }) if epoch == machine.epoch() => {
                self.rebuild(machine, &reason.to_error(""))
            }
            Event::Drill if machine.qps_are_up() => self.rebuild(machine, &outage::drill()),
            Event::Fenced { delivered, made_progress, has_next } => {
                let newest = delivered.also.iter().map(|&(sequence, _)| sequence).max();
                if std::mem::replace(&mut self.last_delivered, newest) != newest
                    && self.routing.is_partly_silent()
                {
                    self.stalls.forget_rebuilds();
                }
                let is_relapse = machine.on_fenced(delivered, made_progress, has_next);
                self.on_fenced(machine, is_relapse, made_progress, health)?
            }
            Event::QpsCreated(Ok(ours)) => machine.on_qps_created(ours),
            Event::QpsConnected(Ok(ours)) => self.resume(machine, ours, health),
            Event::QpsCreated(Err(fault)) | Event::QpsConnected(Err(fault)) => {
                if !self.has_tried_stripe(machine, health) {
                    machine.check_retriable(&fault.error)?;
                }
                self.on_failed_qps(machine, fault, health)?;
            }
            event => self.on_probe_event(machine, event, health)?,
        }
        Ok(())
    }

    /// Hands an event to whichever part has begun its probe.
    fn on_probe_event(&mut self, machine: &mut Machine, event: Event, health: &mut Health) -> Result<()> {
        let number = probe::number_in(&event);
        let is_comparers = matches!(event, Event::Message(SessionMsg::NicReport(_)))
            || number.is_some_and(|number| self.comparer.has_probe(number));
        if number.is_some_and(|number| self.stalls.has_probe(number)) {
            self.stalls.handle(machine, event, health.paths);
        } else if !is_comparers && !number.is_some_and(|number| self.routing.has_probe(number)) {
            self.prober.handle(machine, event, health)?;
        } else if let Some(planner) = &self.planner(machine, health) {
            let (routing, source) = (&mut self.routing, &mut self.prober.source);
            match is_comparers {
                true => self.comparer.handle(machine, event, Context { planner, routing, source }, health),
                false => routing.handle(machine, (event, planner), source, health),
            }
        }
        Ok(())
    }

    /// When the session has ended.
    pub fn release_probes(&mut self, paths: &mut PathTable) {
        self.prober.release(paths);
        self.comparer.release(paths);
    }

    pub fn probe_priority(&self) -> Option<Priority> {
        self.stalls.is_probing().then_some(Priority::Failover).or(self.prober.priority())
    }

    fn poll(&mut self, machine: &mut Machine, qps: &QpStatus, health: &mut Health) -> Result<()> {
        self.routing.note_silent(qps.silent);
        self.stalls.note(qps);
        self.is_bulk |= qps.period.is_some();
        if let Some(fault) = machine.certain_fault(qps, health) {
            return self.fail_over(machine, fault, qps.is_busy, health);
        }
        machine.note_use(qps.is_busy);
        if machine.qps_are_up()
            && machine.config.balance
            && machine.config.recovery
            && let Some(planner) = &self.planner(machine, health)
        {
            let with = Context { planner, routing: &mut self.routing, source: &mut self.prober.source };
            self.comparer.poll(machine, qps.period.as_ref(), with, health);
        }
        if !machine.qps_are_up() {
            self.search(machine, health)?;
        } else if let Some(stall) = machine.stall(qps, &health.local).or_else(|| self.remote_stall.clone()) {
            self.on_stall(machine, stall, health)?;
        } else {
            if machine.outage().is_some() {
                self.prober.cancel(machine, health);
                self.stalls.end_stall(machine);
                self.routing.clear_stall();
                machine.clear_stall();
                self.striping = Striping::default();
            }
            self.check_moves(machine, qps.period.as_ref(), health)?;
        }
        self.check_hold(machine, health)
    }

    /// Probes while the QPs stay up, and gives them up only for a path that works.
    fn on_stall(&mut self, machine: &mut Machine, stall: PathFault, health: &mut Health) -> Result<()> {
        let now = machine.now;
        if machine.outage().is_none() {
            let first_met = first_met(machine, &stall, health.paths);
            let outage = machine.suspect(OutageKind::Stall, &stall.error);
            (outage.ignore_probes_before, outage.doubts_current_since) = (Some(first_met), Some(now));
        }
        let Some(planner) = self.planner(machine, health) else { return Ok(()) };
        let best = self.best_path(machine, &planner, health);
        let has_failed = planner.current_has_failed(health.paths);
        if has_failed {
            let reason = error!(Stall, "{}, and a probe of that path fails", stall.error);
            machine.confirm_fault(&reason, health)?;
        }
        let Some(outage) = machine.outage_mut() else { return Ok(()) };
        outage.path_has_failed |= has_failed;
        let Some(finding) =
            self.stalls.judge(machine, (&best, &planner), &self.routing, &mut self.prober.source, health)
        else {
            return Ok(());
        };
        let of_route = finding.as_route_fault(&self.routing, &planner);
        match (&of_route, machine.outage_mut()) {
            (Some(reason), _) => _ = machine.suspect(OutageKind::Fault, reason),
            (None, Some(outage)) => outage.kind = OutageKind::Fault,
            (None, None) => {}
        }
        let reason = of_route.unwrap_or_else(|| stall.error.clone());
        if finding == Finding::LostPackets {
            self.routing.clear_common_silence();
        }
        machine.confirm_fault(&reason, health)?;
        self.abandon_epoch(machine, &reason);
        self.fencing_for = Some((stall, Evidence::Stall(finding)));
        Ok(())
    }

    /// The QPs have failed, or could not be made.
    fn fail_over(
        &mut self,
        machine: &mut Machine,
        fault: PathFault,
        is_urgent: bool,
        health: &mut Health,
    ) -> Result<()> {
        let first_met = machine.qps_are_up().then(|| first_met(machine, &fault, health.paths));
        let outage = machine.suspect(OutageKind::Fault, &fault.error);
        outage.is_urgent |= is_urgent;
        outage.ignore_probes_before = outage.ignore_probes_before.max(first_met);
        machine.confirm_fault(&fault.error, health)?;
        self.abandon_epoch(machine, &fault.error);
        let evidence = match fault.error.cause() {
            _ if first_met.is_none() => Evidence::FailedRebuild,
            Cause::PortDown | Cause::AddressChanged => Evidence::PortChange,
            _ => Evidence::FailedQps,
        };
        self.fencing_for = Some((fault, evidence));
        Ok(())
    }

    /// The next epoch's QPs could not be made, at either end.
    fn on_failed_qps(&mut self, machine: &mut Machine, fault: PathFault, health: &mut Health) -> Result<()> {
        self.routing.shrink();
        let Some(planned) = machine.cancel_move(None) else {
            return self.fail_over(machine, fault, false, health);
        };
        if planned.reason.cause().is_tuning() {
            // The connection works as it is.
        } else if matches!(fault.error.cause(), Cause::LimitReached | Cause::System) {
            // There may be no room for two sets of QPs, so the old ones go first.
            machine.suspect(OutageKind::Planned, &planned.reason);
            self.abandon_epoch(machine, &planned.reason);
        } else if let Some(planner) = self.planner(machine, health) {
            blame(
                planned.params.rails.into_iter(),
                &fault,
                (planned.began, machine.now),
                &planner,
                health.paths,
            );
        }
        Ok(())
    }

    /// All is well. A session that is on a marked NIC, away from a primary pair, or on a slow standby, probes better
    /// pairs and moves once one works. Any other may be rebuilt for its routes.
    fn check_moves(
        &mut self,
        machine: &mut Machine,
        period: Option<&BulkPeriod>,
        health: &mut Health,
    ) -> Result<()> {
        let Some(planner) = self.planner(machine, health).filter(|_| machine.config.recovery) else {
            return Ok(());
        };
        self.prober.cancel_stale(machine, &planner, health);
        if let Some(planned) = machine.planned_move() {
            let has_failed = |rail: &&Rail| {
                !planner.is_current(rail.pair)
                    && planner.result(health.paths, rail.pair).is_none_or(|result| result.outcome.is_err())
            };
            let Some(rail) = planned.params.rails.iter().find(has_failed) else { return Ok(()) };
            // It has flapped again.
            health.paths.note_fault(rail.pair, planned.began, &PATHS, machine.now);
            machine.cancel_move(None);
        }
        let planner = Planner { marked_nics: MarkedNics::Barred, ..planner };
        if let Some((reason, planner)) = self.avoidance.poll(machine, &planner, health.paths) {
            return self.search_while_running(machine, &planner, reason, health);
        }
        let plan = failback::plan(&planner, health.paths, machine.config.failback, machine.now);
        self.prober.start(machine, plan.probe, &planner, health);
        if let Some(time) = plan.next_poll {
            machine.act(Action::PollAt(time));
        }
        if health.peer.liveness != Liveness::Responsive {
            return Ok(());
        }
        if let Some(pair) = plan.repaired {
            let rails = self.best_path(machine, &planner, health);
            if !rails.is_empty() && rails != planner.current {
                let news = if planner.is_standby(pair) { "is faster, and works" } else { "works again" };
                let reason = error!(Failback, "{} {news}", planner.name(pair));
                return self.begin_move(machine, &planner, rails, reason, health);
            }
        }
        if let Some(period) = period {
            self.routing.judge(machine, (period, &planner), &mut self.prober.source, health);
        }
        let Some((flow_labels, reason)) = self.routing.take_draft() else { return Ok(()) };
        let params = self.params_with(machine, planner.current, flow_labels);
        self.prepare_move(machine, params, reason, health)
    }

    /// A step of a search that [`Avoidance`] has called for.
    fn search_while_running(
        &mut self,
        machine: &mut Machine,
        planner: &Planner,
        reason: Error,
        health: &mut Health,
    ) -> Result<()> {
        let is_responsive = health.peer.liveness == Liveness::Responsive;
        if reason.cause() == Cause::Drill && self.avoidance.is_first_search() {
            if is_responsive {
                // As after a fault, it is urgent once an end is in use.
                machine.suspect(OutageKind::Planned, &reason).is_urgent = false;
                self.rebuild(machine, &reason);
                machine.act(Action::PollAt(machine.now));
            }
            return Ok(());
        }
        let rails = self.best_path(machine, planner, health);
        if rails == planner.current || planner.all_have_failed(health.paths) {
            self.avoidance.end_search(machine, planner, health.paths);
        } else if !rails.is_empty() {
            if is_responsive {
                return self.begin_move(machine, planner, rails, reason, health);
            }
            self.avoidance.restart_search();
        }
        Ok(())
    }

    fn begin_move(
        &mut self,
        machine: &mut Machine,
        planner: &Planner,
        rails: Vec<Rail>,
        reason: Error,
        health: &mut Health,
    ) -> Result<()> {
        self.prober.cancel_for_path(machine, health);
        warn(machine, warnings::of_rails(planner, &rails, machine.config.warn_rail_local));
        self.routing.cancel(machine);
        let params = self.epoch_params(machine, planner, rails, health);
        self.prepare_move(machine, params, reason, health)
    }

    fn prepare_move(
        &mut self,
        machine: &mut Machine,
        params: EpochParams,
        reason: Error,
        health: &mut Health,
    ) -> Result<()> {
        let prepared = machine.prepare_move(params, reason, &health.local, health.remote.as_deref());
        prepared.or_else(|fault| self.on_failed_qps(machine, fault, health))
    }

    /// Gives the epoch up with no fault. A drill probes anew, as a failover does.
    fn rebuild(&mut self, machine: &mut Machine, reason: &Error) {
        let probed_since = Some(machine.now).filter(|_| reason.cause() == Cause::Drill);
        let outage = machine.suspect(OutageKind::Planned, reason);
        outage.ignore_probes_before = outage.ignore_probes_before.max(probed_since);
        self.abandon_epoch(machine, reason);
    }

    /// Tells the receiver why, and fences.
    fn abandon_epoch(&mut self, machine: &mut Machine, reason: &Error) {
        let Some(outage) = machine.outage_mut() else { return };
        self.remote_stall = None;
        let (is_planned, is_urgent) = (outage.kind == OutageKind::Planned, outage.is_urgent);
        machine.send(SessionMsg::Recovering { reason: reason.into(), is_planned, is_urgent });
        machine.fence();
        self.stalls.end_stall(machine);
        self.routing.cancel(machine);
    }

    /// Holds the fault against the path if its probe cannot be believed, and begins the search.
    fn on_fenced(
        &mut self,
        machine: &mut Machine,
        is_relapse: bool,
        made_progress: bool,
        health: &mut Health,
    ) -> Result<()> {
        let now = machine.now;
        self.stalls.no_progress_since.take_if(|_| made_progress);
        self.relapses = if made_progress { 0 } else { self.relapses };
        if let Some((PathFault { rail: None, .. }, Evidence::FailedRebuild)) = self.fencing_for
            && self.has_tried_stripe(machine, health)
        {
            // No rail is to blame. There may be room for the QPs of one.
            (self.striping, self.fencing_for) = (Striping::Decided(Spread::Connection), None);
        }
        if let Some((fault, evidence)) = &self.fencing_for {
            self.doubt(machine, fault, *evidence, health.paths);
        }
        // Another flow label may do, however little the epoch has moved.
        let has_other_routes = matches!(self.fencing_for, Some((_, Evidence::Stall(Finding::DeadRoute))))
            && self.dead_routes < MAX_DEAD_ROUTES;
        self.dead_routes = if made_progress { 0 } else { self.dead_routes + u32::from(has_other_routes) };
        if let (Some((fault, evidence)), Some(planner)) =
            (self.fencing_for.take(), self.planner(machine, health))
            && !has_other_routes
            && (is_relapse && evidence != Evidence::PortChange || evidence == Evidence::FailedRebuild)
            && let Some(outage) = machine.outage_mut()
        {
            // Its probe passed, so without this the search would choose the same pair again and again.
            outage.distrusts_probes = true;
            self.relapses = self.relapses.saturating_add(1);
            let began = outage.began;
            blame(machine.attempted_rails(), &fault, (began, now), &planner, health.paths);
            // The hold does not run during a stall whose probes pass, so a row of them has a limit of its own.
            if matches!(evidence, Evidence::Stall(_))
                && now > *self.stalls.no_progress_since.get_or_insert(now) + machine.config.hold
            {
                return Err(hold::timeout_error(machine, machine.config.hold, Some(&planner), health));
            }
        }
        self.search(machine, health)?;
        self.check_hold(machine, health)
    }

    /// A pair that fails its traffic may pass probes all the same, so only load can clear it.
    fn doubt(&self, machine: &Machine, fault: &PathFault, evidence: Evidence, paths: &mut PathTable) {
        let Some(rail) = machine.rails().get(usize::from(fault.rail.unwrap_or(0))) else { return };
        match evidence {
            Evidence::FailedQps => paths.health(rail.pair).note_loss(machine.trusted_since(), machine.now),
            Evidence::Stall(Finding::BetterPath | Finding::LostPackets) => {}
            _ => return,
        }
        if self.is_bulk && machine.config.balance {
            paths.health(rail.pair).doubted_since = Some(machine.now);
        }
    }

    /// Probes for a path, from the fence on, and rebuilds on it once the receiver has fenced too.
    fn search(&mut self, machine: &mut Machine, health: &mut Health) -> Result<()> {
        if !matches!(machine.state(), State::Fencing(..) | State::Probing(_)) {
            return Ok(());
        }
        let Some(planner) = self.planner(machine, health) else { return Ok(()) };
        let rails = self.best_path(machine, &planner, health);
        if rails.is_empty() || !matches!(machine.state(), State::Probing(_)) {
            return Ok(());
        }
        self.prober.cancel_for_path(machine, health);
        let params = self.epoch_params(machine, &planner, rails, health);
        let rebuilt = machine.rebuild(params, &health.local, health.remote.as_deref());
        rebuilt.or_else(|fault| self.fail_over(machine, fault, false, health))
    }

    /// Starts the probes that are wanted. Returns no rails while a better pair may still pass, or none has.
    fn best_path(&mut self, machine: &mut Machine, planner: &Planner, health: &mut Health) -> Vec<Rail> {
        self.prober.cancel_stale(machine, planner, health);
        note_down_ports(planner, health, machine.now);
        let decision = search::decide(planner, health.paths, &PATHS, machine.now);
        self.prober.start(machine, decision.probe, planner, health);
        if let Some(time) = decision.next_change {
            machine.act(Action::PollAt(time));
        }
        if decision.needs_width {
            self.striping.ask(machine, health);
            if let Some(width) = self.striping.width() {
                let planner = Planner { width: Some(width), seed: self.standby_seed(), ..planner.clone() };
                return self.best_path(machine, &planner, health);
            }
        }
        decision.rails
    }

    /// Until it is to have a standby of its own, it looks where its siblings do, and so shares their probes.
    fn standby_seed(&self) -> u64 {
        if self.striping == Striping::Decided(Spread::Connection) {
            self.params.seed
        } else {
            self.params.peer_seed
        }
    }

    /// Whether the latest QPs were for several standbys.
    fn has_tried_stripe(&self, machine: &Machine, health: &Health) -> bool {
        let second = machine.attempted_rails().nth(1);
        second.zip(self.planner(machine, health)).is_some_and(|(rail, planner)| planner.is_standby(rail.pair))
    }

    fn epoch_params(
        &mut self,
        machine: &Machine,
        planner: &Planner,
        rails: Vec<Rail>,
        health: &mut Health,
    ) -> EpochParams {
        let flow_labels =
            self.routing.labels_for(machine, (&rails, planner), &mut self.prober.source, health);
        self.params_with(machine, rails, flow_labels)
    }

    fn params_with(&mut self, machine: &Machine, rails: Vec<Rail>, flow_labels: Vec<u16>) -> EpochParams {
        self.builds += 1;
        let layout = QpLayout {
            rails: rails.len() as u8,
            qps_per_rail: (flow_labels.len() / rails.len()) as u8,
            split_on_every_qp: machine.config.split_data_on_qps,
            seed: self.prober.source.draws.number(),
        };
        EpochParams { rails, layout, class: self.params.class, flow_labels }
    }

    /// Begins the epoch. Notes the pairs that a fault has made it leave, and warns of what is amiss with the new ones.
    fn resume(&mut self, machine: &mut Machine, ours: QpSetInfo, health: &mut Health) {
        let (kind, trusted_since) = (machine.outage().map(|outage| outage.kind), machine.trusted_since());
        let before = machine.rails().to_vec();
        self.routing.begin_epoch(&ours.params);
        machine.on_qps_connected(ours);
        self.striping = Striping::default();
        let (Some(kind), Some(planner)) = (kind, self.planner(machine, health)) else { return };
        for rail in before.iter().filter(|rail| kind == OutageKind::Fault && !planner.is_current(rail.pair)) {
            health.paths.note_fault(rail.pair, trusted_since, &PATHS, machine.now);
        }
        if kind == OutageKind::Connect {
            warn(machine, warnings::detours(&planner, health.paths));
        }
        warn(machine, warnings::of_rails(&planner, &planner.current, machine.config.warn_rail_local));
    }

    fn check_hold(&self, machine: &mut Machine, health: &Health) -> Result<()> {
        if machine.outage().is_none() {
            return Ok(());
        }
        let planner = self.planner(machine, health);
        if let (Some(planner), Some(outage)) = (&planner, machine.outage_mut())
            && outage.is_reported
            && !outage.has_reported_gpu_limit
            && planner.bars_a_usable_nic()
            && planner.best_have_failed(health.paths)
        {
            outage.has_reported_gpu_limit = true;
            machine.report(Report::OnlyBarredNicsWork);
        }
        hold::check_initiator(machine, machine.config.hold.min(self.remote_hold), planner.as_ref(), health)
    }

    /// `None` until the peer has sent its inventory.
    fn planner(&self, machine: &Machine, health: &Health) -> Option<Planner> {
        let (ConnectParams { local_nics, remote_nics, .. }, config) = (&self.params, &machine.config);
        let connecting_since = machine.outage().filter(|_| !machine.has_run()).map(|outage| outage.began);
        Some(Planner {
            sender: Side {
                inventory: health.local.clone(),
                primary: local_nics.clone(),
                allowed: health.allowed_nics,
            },
            receiver: Side {
                inventory: health.remote.clone()?,
                primary: remote_nics.clone(),
                allowed: self.remote_allowed,
            },
            current: machine.rails().to_vec(),
            ignore_probes_before: machine.outage().and_then(|outage| outage.ignore_probes_before),
            doubts_current_since: machine.outage().and_then(|outage| outage.doubts_current_since),
            ignore_failures_before: connecting_since.and_then(|since| since.checked_sub(FAILURE_LIFETIME)),
            // Data QPs that fail twice have had their second try, whatever the probes say.
            second_try_until: connecting_since
                .filter(|_| self.builds < 2)
                .map(|since| since + MAX_SECOND_TRY_WAIT),
            retries_failures: true,
            // A session that may not move only wants to know whether its own path works.
            marked_nics: match (config.recovery || !machine.has_run()) && self.relapses < MAX_RELAPSES {
                true => MarkedNics::LastResort,
                false => MarkedNics::Allowed,
            },
            pair_penalties: health.paths.penalties(machine.now),
            width: self.striping.width(),
            seed: self.standby_seed(),
            priority: machine.priority(),
            subnet_prefix: config.subnet_aware_routing.then_some(config.subnet_prefix_len),
        })
    }
}

fn warn(machine: &mut Machine, found: Vec<warnings::Warning>) {
    for warnings::Warning { topic, text } in found {
        machine.report(Report::PathWarning { topic, text });
    }
}

/// Records since when the primary pairs' ports have been down, so that only the first connections wait for them.
fn note_down_ports(planner: &Planner, health: &mut Health, now: Instant) {
    for pair in planner.primary_pairs() {
        let revisions = planner.revisions(pair);
        if planner.sender.inventory.is_down(pair.sender) {
            let since = health.routes.lock().down_since(pair.sender, revisions.0, now);
            health.paths.note_port_down(pair, revisions, since);
        } else if planner.receiver.inventory.is_down(pair.receiver) {
            health.paths.note_port_down(pair, revisions, now);
        }
    }
}

/// When the first session with this peer met the fault. Probes since then hold for this session too.
fn first_met(machine: &Machine, fault: &PathFault, paths: &mut PathTable) -> Instant {
    let rail = machine.rails().get(usize::from(fault.rail.unwrap_or(0)));
    rail.map_or(machine.now, |rail| paths.suspect(rail.pair, machine.trusted_since(), &PATHS, machine.now))
}

/// Records a fault as a failed probe of the rail that it names, or of all.
fn blame(
    rails: impl Iterator<Item = Rail>,
    fault: &PathFault,
    (began, now): (Instant, Instant),
    planner: &Planner,
    paths: &mut PathTable,
) {
    for (index, Rail { pair, .. }) in rails.enumerate() {
        if fault.rail.is_none_or(|rail| index == usize::from(rail)) {
            paths.record(pair, planner.revisions(pair), Err(fault.error.to_string()), now);
            paths.note_fault(pair, began, &PATHS, now);
        }
    }
}
