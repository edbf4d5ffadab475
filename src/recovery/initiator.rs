//! The sender's policy: it finds the path, decides when to leave one, and begins every epoch.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::interface::{Action, Event, Health, QpStatus, Report};
use super::outage::{self, OutageKind};
use super::probes::Prober;
use super::stall::StallPolicy;
use super::state::{Machine, State};
use super::timers::{PATHS, PERMIT_TIMEOUT};
use super::{failback, hold};
use crate::control::message::{EpochParams, QpSetInfo, SessionMsg, TrafficClass};
use crate::control::peer::Liveness;
use crate::error::{End, Error, Result, error};
use crate::path::planner::{Planner, Side};
use crate::path::table::PathTable;
use crate::path::{NicSet, Rail, warnings};
use crate::rdma::fault::PathFault;
use crate::transfer::{Delivered, MAX_QPS, QpLayout};

/// What `connect` was asked for.
pub struct ConnectParams {
    /// The listener's.
    pub token: u128,
    /// The members of the device that NCCL chose at each end.
    pub local_nics: Vec<u8>,
    pub remote_nics: Vec<u8>,
    pub class: TrafficClass,
    /// Random. Each epoch's seed is derived from it.
    pub seed: u64,
}

pub struct Initiator {
    params: ConnectParams,
    /// The NICs that the receiver's GPU memory lets it use.
    remote_allowed: NicSet,
    holds_permit: bool,
    prober: Prober,
    stalls: StallPolicy,
    /// A stall that the receiver has reported in this epoch, and not taken back.
    remote_stall: Option<PathFault>,
    /// The fault for which this end is fencing, until the fence shows whether the epoch moved anything.
    fencing_for: Option<(PathFault, Evidence)>,
}

/// How a fault showed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Evidence {
    FailedQps,
    Stall,
    FailedRebuild,
}

impl Initiator {
    pub fn new(params: ConnectParams) -> Self {
        Self {
            prober: Prober::new(params.class),
            params,
            remote_allowed: NicSet::ALL,
            holds_permit: false,
            stalls: StallPolicy::default(),
            remote_stall: None,
            fencing_for: None,
        }
    }

    /// An error ends the session.
    pub fn handle(&mut self, machine: &mut Machine, event: Event, health: &mut Health) -> Result<()> {
        match event {
            Event::Start => {
                self.holds_permit = true;
                machine.connect();
                machine.send(SessionMsg::Open { token: self.params.token });
            }
            _ if matches!(machine.state(), State::Connecting) => {}
            Event::Poll(qps) => self.poll(machine, &qps, health)?,
            Event::Message(SessionMsg::Suspect { epoch, rail, reason, is_certain })
                if epoch == machine.epoch() =>
            {
                let fault = PathFault { rail, error: reason.to_error("at the receiver, ") };
                if is_certain {
                    self.fail_over(machine, fault, health)?;
                } else {
                    self.remote_stall = Some(fault);
                }
            }
            Event::Message(SessionMsg::StallCleared) => self.remote_stall = None,
            Event::Message(SessionMsg::AllowedNics(allowed)) => self.remote_allowed = allowed,
            Event::Message(SessionMsg::Epoch { epoch, message }) => {
                machine.on_epoch_msg(epoch, message, &health.local).map_err(|fault| fault.error)?;
            }
            Event::Message(SessionMsg::Drill { epoch }) if epoch == machine.epoch() => {
                self.drill(machine, End::Peer)
            }
            Event::Drill if machine.qps_are_up() => self.drill(machine, End::Local),
            Event::Fenced { delivered, made_progress } => {
                self.on_fenced(machine, delivered, made_progress, health)?
            }
            Event::QpsCreated(Ok(ours)) => machine.on_qps_created(ours),
            Event::QpsConnected(Ok(ours)) => self.resume(machine, ours, health),
            Event::QpsCreated(Err(fault)) | Event::QpsConnected(Err(fault)) => {
                machine.check_retriable(&fault.error)?;
                self.fail_over(machine, fault, health)?;
            }
            event => self.prober.handle(machine, event, health.paths)?,
        }
        Ok(())
    }

    /// When the session has ended.
    pub fn release_probes(&mut self, paths: &mut PathTable) {
        self.prober.release(paths);
    }

    fn poll(&mut self, machine: &mut Machine, qps: &QpStatus, health: &mut Health) -> Result<()> {
        let is_connecting = machine.outage().is_some_and(|outage| outage.age(machine.now) <= PERMIT_TIMEOUT);
        if !is_connecting && std::mem::take(&mut self.holds_permit) {
            machine.act(Action::ReleasePermit);
        }
        if let Some(fault) = machine.certain_fault(qps, &health.local) {
            return self.fail_over(machine, fault, health);
        }
        if !machine.qps_are_up() {
            self.search(machine, health)?;
        } else if let Some(stall) = machine.stall(qps, &health.local).or_else(|| self.remote_stall.clone()) {
            self.on_stall(machine, stall, health)?;
        } else {
            if machine.outage().is_some() {
                self.prober.cancel(machine, health.paths);
                machine.clear_stall();
            }
            self.check_failback(machine, health);
        }
        self.check_hold(machine, health)
    }

    /// Probes while the QPs stay up, and gives them up only for a path that works.
    fn on_stall(&mut self, machine: &mut Machine, stall: PathFault, health: &mut Health) -> Result<()> {
        let (config, now) = (machine.config.clone(), machine.now);
        if machine.outage().is_none() {
            machine.suspect(OutageKind::Stall, &stall.error).ignore_probes_before = Some(now);
        }
        let Some(planner) = self.planner(machine, health) else { return Ok(()) };
        let best = self.best_path(machine, &planner, health.paths);
        let has_failed = planner.current_has_failed(health.paths);
        if has_failed {
            let reason = error!(Stall, "{}, and a probe of that path fails", stall.error);
            machine.confirm_fault(&reason, health)?;
        }
        let Some(outage) = machine.outage_mut() else { return Ok(()) };
        outage.path_has_failed |= has_failed;
        if self.stalls.calls_for_rebuild(&best, (&planner, health.paths), outage, &config, now) {
            outage.kind = OutageKind::Fault;
            machine.confirm_fault(&stall.error, health)?;
            self.abandon_epoch(machine, &stall.error);
            self.fencing_for = Some((stall, Evidence::Stall));
        }
        Ok(())
    }

    /// The QPs have failed, or could not be made.
    fn fail_over(&mut self, machine: &mut Machine, fault: PathFault, health: &Health) -> Result<()> {
        let (was_up, now) = (machine.qps_are_up(), machine.now);
        let outage = machine.suspect(OutageKind::Fault, &fault.error);
        if was_up {
            outage.ignore_probes_before = Some(now);
        }
        machine.confirm_fault(&fault.error, health)?;
        self.abandon_epoch(machine, &fault.error);
        self.fencing_for = Some((fault, if was_up { Evidence::FailedQps } else { Evidence::FailedRebuild }));
        Ok(())
    }

    /// All is well. If the session is away from a primary pair, it probes that, and goes back once it is repaired.
    fn check_failback(&mut self, machine: &mut Machine, health: &mut Health) {
        let Some(planner) = self.planner(machine, health).filter(|_| machine.config.recovery) else { return };
        self.prober.cancel_stale(machine, &planner, health.paths);
        let plan = failback::plan(&planner, health.paths, machine.config.failback, machine.now);
        self.prober.start(machine, plan.probe, &planner, health.paths);
        if let Some(time) = plan.next_poll {
            machine.act(Action::PollAt(time));
        }
        if let (Some(pair), Liveness::Responsive) = (plan.repaired, health.peer.liveness) {
            let reason = error!(Failback, "{} works again", planner.name(pair));
            machine.suspect(OutageKind::Planned, &reason);
            self.abandon_epoch(machine, &reason);
            if let Some(outage) = machine.outage_mut() {
                outage.failback_to = Some(pair);
            }
        }
    }

    fn drill(&mut self, machine: &mut Machine, started_at: End) {
        let (reason, now) = (outage::drill().at(started_at), machine.now);
        machine.suspect(OutageKind::Planned, &reason).ignore_probes_before = Some(now);
        self.abandon_epoch(machine, &reason);
    }

    /// Tells the receiver why, and fences.
    fn abandon_epoch(&mut self, machine: &mut Machine, reason: &Error) {
        let Some(outage) = machine.outage_mut() else { return };
        (outage.failback_to, self.remote_stall) = (None, None);
        let is_planned = outage.kind == OutageKind::Planned;
        machine.send(SessionMsg::Recovering { reason: reason.into(), is_planned });
        machine.fence();
    }

    /// Holds the fault against the path if its probe cannot be believed, and begins the search.
    fn on_fenced(
        &mut self,
        machine: &mut Machine,
        delivered: Delivered,
        made_progress: bool,
        health: &mut Health,
    ) -> Result<()> {
        let (is_relapse, now) = (machine.on_fenced(delivered, made_progress), machine.now);
        self.stalls.no_progress_since.take_if(|_| made_progress);
        if let (Some((fault, evidence)), Some(planner)) =
            (self.fencing_for.take(), self.planner(machine, health))
            && (is_relapse || evidence == Evidence::FailedRebuild)
        {
            // Its probe passed, so without this the search would choose the same pair again and again.
            blame(machine, &fault, &planner, health.paths);
            // The hold does not run during a stall whose probes pass, so a row of them has a limit of its own.
            if evidence == Evidence::Stall
                && now > *self.stalls.no_progress_since.get_or_insert(now) + machine.config.hold
            {
                return Err(hold::timeout_error(machine, Some(&planner), health));
            }
        }
        self.search(machine, health)?;
        self.check_hold(machine, health)
    }

    /// Probes for a path, from the fence on, and rebuilds on it once the receiver has fenced too.
    fn search(&mut self, machine: &mut Machine, health: &mut Health) -> Result<()> {
        let (State::Fencing(..) | State::Probing(_), Some(planner)) =
            (machine.state(), self.planner(machine, health))
        else {
            return Ok(());
        };
        let rails = self.best_path(machine, &planner, health.paths);
        check_failed_failback(machine, &planner, health)?;
        if rails.is_empty() || !matches!(machine.state(), State::Probing(_)) {
            return Ok(());
        }
        self.prober.cancel_for_path(machine, health.paths);
        match machine.rebuild(self.epoch_params(machine, &planner, rails), &health.local) {
            Ok(()) => Ok(()),
            Err(fault) => self.fail_over(machine, fault, health),
        }
    }

    /// Starts the probes that are wanted. Returns no rails while a better pair may still pass, or none has.
    fn best_path(&mut self, machine: &mut Machine, planner: &Planner, paths: &mut PathTable) -> Vec<Rail> {
        self.prober.cancel_stale(machine, planner, paths);
        let decision = planner.decide(paths, &PATHS, machine.now);
        self.prober.start(machine, decision.probe, planner, paths);
        decision.rails
    }

    fn epoch_params(&self, machine: &Machine, planner: &Planner, rails: Vec<Rail>) -> EpochParams {
        // A bond hashes each QP onto one member.
        let bond_members = rails.iter().map(|rail| planner.bond_members(rail.pair));
        let qps_per_rail =
            bond_members.fold(machine.config.qps_per_connection, usize::max).min(MAX_QPS / rails.len());
        let layout = QpLayout {
            rails: rails.len() as u8,
            qps_per_rail: qps_per_rail as u8,
            split_on_every_qp: machine.config.split_data_on_qps,
            seed: BuildHasherDefault::<DefaultHasher>::new().hash_one((self.params.seed, machine.epoch())),
        };
        EpochParams { rails, layout, class: self.params.class }
    }

    /// Begins the epoch. Notes the pairs that a fault has made it leave, and warns of what is amiss with the new ones.
    fn resume(&mut self, machine: &mut Machine, ours: QpSetInfo, health: &mut Health) {
        let Some((kind, began)) = machine.outage().map(|outage| (outage.kind, outage.began)) else { return };
        let before = machine.rails().to_vec();
        machine.on_qps_connected(ours);
        let Some(planner) = self.planner(machine, health) else { return };
        for rail in before.iter().filter(|rail| kind == OutageKind::Fault && !planner.is_current(rail.pair)) {
            health.paths.note_fault(rail.pair, began, &PATHS, machine.now);
        }
        let mut found =
            if kind == OutageKind::Connect { warnings::detours(&planner, health.paths) } else { Vec::new() };
        found.extend(warnings::of_rails(&planner, machine.config.warn_rail_local));
        for warnings::Warning { topic, text } in found {
            machine.report(Report::PathWarning { topic, text });
        }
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
            machine.report(Report::OnlyFarNicsWork);
        }
        hold::check_initiator(machine, planner.as_ref(), health)
    }

    /// `None` until the peer has sent its inventory.
    fn planner(&self, machine: &Machine, health: &Health) -> Option<Planner> {
        let (ConnectParams { local_nics, remote_nics, .. }, config) = (&self.params, &machine.config);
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
            subnet_prefix: config.subnet_aware_routing.then_some(config.subnet_prefix_len),
        })
    }
}

/// Records a fault as a failed probe of the rail that it names, or of all, in the latest rebuild.
fn blame(machine: &Machine, fault: &PathFault, planner: &Planner, paths: &mut PathTable) {
    let began = machine.outage().map_or(machine.now, |outage| outage.began);
    for (index, Rail { pair, .. }) in machine.attempted_rails().enumerate() {
        if fault.rail.is_none_or(|rail| index == usize::from(rail)) {
            paths.record(pair, planner.revisions(pair), Err(fault.error.to_string()), machine.now);
            paths.note_fault(pair, began, &PATHS, machine.now);
        }
    }
}

/// A pair that fails while the session is on its way back to it has flapped again, and the move becomes a failover.
fn check_failed_failback(machine: &mut Machine, planner: &Planner, health: &mut Health) -> Result<()> {
    let now = machine.now;
    let Some(outage) = machine.outage_mut() else { return Ok(()) };
    let Some(pair) = outage.failback_to else { return Ok(()) };
    let Some(reason) = failback::failure(pair, planner, health.paths) else { return Ok(()) };
    outage.failback_to = None;
    health.paths.note_fault(pair, outage.began, &PATHS, now);
    machine.suspect(OutageKind::Fault, &reason);
    machine.confirm_fault(&reason, health)?;
    machine.send(SessionMsg::Recovering { reason: (&reason).into(), is_planned: false });
    Ok(())
}
