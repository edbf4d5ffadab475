//! The receiver's policy: it answers probes, reports what it suspects, and follows the sender from epoch to epoch.

use super::answers::Answers;
use super::hold;
use super::interface::{Event, Health, QpStatus, Report};
use super::outage::{self, OutageKind};
use super::state::Machine;
use super::striping;
use crate::control::message::SessionMsg;
use crate::error::{Error, Result};
use crate::path::spread::Spread;
use crate::path::{Priority, Rail};
use crate::rdma::fault::PathFault;
use crate::transfer::{QpMask, Role};

#[derive(Default)]
pub struct Responder {
    probes: Answers,
    /// It has let the sender stripe over standbys.
    has_granted_stripe: bool,
}

impl Responder {
    /// An error ends the session.
    pub fn handle(&mut self, machine: &mut Machine, event: Event, health: &Health) -> Result<()> {
        if let Event::Message(_) = event {
            machine.connect();
        }
        match event {
            Event::Poll(qps) => self.poll(machine, &qps, health)?,
            Event::Message(SessionMsg::Recovering { reason, is_planned, is_urgent }) => {
                let own = machine.port_fault(health).filter(|_| !is_planned);
                let reason = own.map_or_else(|| reason.to_error(""), |fault| fault.error);
                let kind = if is_planned { OutageKind::Planned } else { OutageKind::Fault };
                let was_urgent = machine.outage().is_some_and(|outage| outage.is_urgent);
                machine.suspect(kind, &reason).is_urgent = was_urgent || is_urgent;
                machine.confirm_fault(&reason, health)?;
            }
            Event::Message(SessionMsg::Epoch { epoch, message }) => {
                if let Err(fault) =
                    machine.on_epoch_msg(epoch, message, &health.local, health.remote.as_deref())
                {
                    on_failed_qps(machine, fault, health)?;
                }
            }
            Event::Message(SessionMsg::StripeRequest(priority)) => {
                let spread = striping::finest(machine, priority, health);
                self.has_granted_stripe = spread == Spread::Stripe;
                machine.send(SessionMsg::StripeReply(spread));
            }
            Event::Message(SessionMsg::Stays(reason)) => machine.report(Report::Stays(reason.to_error(""))),
            Event::Message(SessionMsg::NicQuery { nic, begins_comparison }) => {
                let (mut nics, now) = (health.nics.lock(), machine.now);
                let is_admitted = !begins_comparison
                    || machine.config.balance
                        && machine.config.recovery
                        && nics.admit_comparison(nic, Role::Receiver, machine.config.failback, now);
                machine.send(SessionMsg::NicReport(
                    is_admitted.then(|| nics.read(nic, Role::Receiver, begins_comparison, now)),
                ));
            }
            Event::Message(SessionMsg::Penalty { nic, change }) => {
                health.nics.lock().change_penalty(nic, change, machine.now)
            }
            Event::Drill if machine.qps_are_up() => ask_for_rebuild(machine, &outage::drill()),
            Event::Rebuild(reason) if machine.qps_are_up() => ask_for_rebuild(machine, &reason),
            Event::Fenced { delivered, made_progress, has_next } => {
                machine.on_fenced(delivered, made_progress, has_next);
                hold::check_responder(machine, health)?;
            }
            Event::QpsCreated(Ok(ours)) => machine.on_qps_created(ours),
            Event::QpsConnected(Ok(ours)) => {
                if !machine.has_run() {
                    learn_gids(&ours.params.rails, health);
                }
                machine.on_qps_connected(ours)
            }
            Event::QpsCreated(Err(fault)) | Event::QpsConnected(Err(fault)) => {
                // There may be room for the QPs of one standby.
                if !self.has_granted_stripe || machine.attempted_rails().count() == 1 {
                    machine.check_retriable(&fault.error)?;
                }
                on_failed_qps(machine, fault, health)?;
            }
            event => self.probes.handle(machine, event, health)?,
        }
        Ok(())
    }

    pub fn probe_priority(&self) -> Option<Priority> {
        self.probes.priority()
    }

    fn poll(&mut self, machine: &mut Machine, qps: &QpStatus, health: &Health) -> Result<()> {
        self.probes.expire(machine);
        if let Some(fault) = machine.certain_fault(qps, health) {
            return ask_for_failover(machine, fault, qps, health);
        }
        machine.note_use(qps.is_busy);
        let kind = machine.outage().map(|outage| outage.kind);
        match (machine.stall(qps, &health.local), kind) {
            (Some(stall), None) => {
                machine.suspect(OutageKind::Stall, &stall.error);
                machine.send(suspicion(machine, &stall, qps.silent, false));
            }
            (None, Some(OutageKind::Stall)) if machine.qps_are_up() => {
                machine.clear_stall();
                machine.send(SessionMsg::StallCleared);
            }
            _ => {}
        }
        hold::check_responder(machine, health)
    }
}

/// The addresses that a sender has found will serve this process's own connects too.
fn learn_gids(rails: &[Rail], health: &Health) {
    let Some(remote) = &health.remote else { return };
    for Rail { pair, gids, .. } in rails {
        let (own, theirs) =
            ((&*health.local, pair.receiver, gids.receiver), (&**remote, pair.sender, gids.sender));
        health.routes.lock().working_gids.note_peers_choice(own, theirs);
    }
}

/// The next epoch's QPs could not be made.
fn on_failed_qps(machine: &mut Machine, fault: PathFault, health: &Health) -> Result<()> {
    match machine.cancel_move(Some(&fault)) {
        Some(_) => Ok(()),
        None => ask_for_failover(machine, fault, &QpStatus::default(), health),
    }
}

/// Fences this end, and has the sender begin the next epoch.
fn ask_for_failover(machine: &mut Machine, fault: PathFault, qps: &QpStatus, health: &Health) -> Result<()> {
    machine.suspect(OutageKind::Fault, &fault.error).is_urgent |= qps.is_busy;
    machine.confirm_fault(&fault.error, health)?;
    machine.send(suspicion(machine, &fault, qps.silent, true));
    machine.fence();
    Ok(())
}

/// The same with no fault.
fn ask_for_rebuild(machine: &mut Machine, reason: &Error) {
    machine.suspect(OutageKind::Planned, reason);
    machine.send(SessionMsg::Rebuild { epoch: machine.epoch(), reason: reason.into() });
    machine.fence();
}

fn suspicion(machine: &Machine, fault: &PathFault, silent: QpMask, is_certain: bool) -> SessionMsg {
    SessionMsg::Suspect {
        epoch: machine.epoch(),
        rail: fault.rail,
        reason: (&fault.error).into(),
        silent,
        is_certain,
        is_urgent: machine.priority() != Priority::Background,
    }
}
