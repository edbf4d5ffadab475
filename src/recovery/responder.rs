//! The receiver's policy: it answers probes, reports what it suspects, and follows the sender from epoch to epoch.

use super::hold;
use super::interface::{Event, Health, QpStatus};
use super::outage::{self, OutageKind};
use super::probes::Answers;
use super::state::Machine;
use crate::control::message::SessionMsg;
use crate::error::Result;
use crate::rdma::fault::PathFault;

#[derive(Default)]
pub struct Responder {
    probes: Answers,
}

impl Responder {
    /// An error ends the session.
    pub fn handle(&mut self, machine: &mut Machine, event: Event, health: &Health) -> Result<()> {
        if let Event::Message(_) = event {
            machine.connect();
        }
        match event {
            Event::Poll(qps) => self.poll(machine, &qps, health)?,
            Event::Message(SessionMsg::Recovering { reason, is_planned }) => {
                let reason = reason.to_error("");
                machine.suspect(if is_planned { OutageKind::Planned } else { OutageKind::Fault }, &reason);
                machine.confirm_fault(&reason, health)?;
            }
            Event::Message(SessionMsg::Epoch { epoch, message }) => {
                if let Err(fault) = machine.on_epoch_msg(epoch, message, &health.local) {
                    ask_for_failover(machine, fault, health)?;
                }
            }
            Event::Drill if machine.qps_are_up() => {
                machine.suspect(OutageKind::Planned, &outage::drill());
                machine.send(SessionMsg::Drill { epoch: machine.epoch() });
                machine.fence();
            }
            Event::Fenced { delivered, made_progress } => {
                machine.on_fenced(delivered, made_progress);
                hold::check_responder(machine, health)?;
            }
            Event::QpsCreated(Ok(ours)) => machine.on_qps_created(ours),
            Event::QpsConnected(Ok(ours)) => machine.on_qps_connected(ours),
            Event::QpsCreated(Err(fault)) | Event::QpsConnected(Err(fault)) => {
                machine.check_retriable(&fault.error)?;
                ask_for_failover(machine, fault, health)?;
            }
            event => self.probes.handle(machine, event, &health.local)?,
        }
        Ok(())
    }

    fn poll(&mut self, machine: &mut Machine, qps: &QpStatus, health: &Health) -> Result<()> {
        self.probes.expire(machine);
        if let Some(fault) = machine.certain_fault(qps, &health.local) {
            return ask_for_failover(machine, fault, health);
        }
        let kind = machine.outage().map(|outage| outage.kind);
        match (machine.stall(qps, &health.local), kind) {
            (Some(stall), None) => {
                machine.suspect(OutageKind::Stall, &stall.error);
                machine.send(suspicion(machine, &stall, false));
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

/// Fences this end, and has the sender begin the next epoch.
fn ask_for_failover(machine: &mut Machine, fault: PathFault, health: &Health) -> Result<()> {
    machine.suspect(OutageKind::Fault, &fault.error);
    machine.confirm_fault(&fault.error, health)?;
    machine.send(suspicion(machine, &fault, true));
    machine.fence();
    Ok(())
}

fn suspicion(machine: &Machine, fault: &PathFault, is_certain: bool) -> SessionMsg {
    SessionMsg::Suspect {
        epoch: machine.epoch(),
        rail: fault.rail,
        reason: (&fault.error).into(),
        is_certain,
    }
}
