//! The policy that connects a session and keeps it on a working path: one state machine for each end.
//!
//! It does no I/O and reads no clock. Its owner calls [`Recovery::handle`] for each [`Event`], and then carries out
//! what [`Recovery::poll_action`] returns. Start with `state.rs`, which has a whole recovery.
#![forbid(unsafe_code)]

mod answers;
mod avoidance;
mod comparer;
mod failback;
mod hold;
mod initiator;
mod interface;
mod outage;
mod probe;
mod prober;
pub mod queue;
mod rails;
mod responder;
mod routing;
mod stall;
pub mod state;
mod striping;
#[cfg(test)]
mod tests;
pub mod timers;

use std::sync::Arc;
use std::time::Instant;

pub use self::initiator::ConnectParams;
use self::initiator::Initiator;
pub use self::interface::{Action, Event, Health, Outcome, PeerStatus, QpStatus, Report};
pub use self::outage::OutageKind;
use self::queue::{Rank, Stage};
use self::responder::Responder;
use self::state::{Machine, State};
use crate::config::Config;
use crate::control::message::{EpochMsg, ProbeParams, SessionMsg};
use crate::path::Priority;
use crate::transfer::Role;

/// One end's states, and the policy that chooses their transitions.
pub struct Recovery {
    machine: Machine,
    policy: Policy,
}

enum Policy {
    Initiator(Box<Initiator>),
    Responder(Responder),
}

impl Recovery {
    /// The sender's end. It waits for [`Event::Start`].
    pub fn initiator(config: &Arc<Config>, params: ConnectParams, now: Instant) -> Self {
        let policy = Policy::Initiator(Box::new(Initiator::new(params)));
        Self { machine: Machine::new(Role::Sender, config, now), policy }
    }

    /// The receiver's end.
    pub fn responder(config: &Arc<Config>, now: Instant) -> Self {
        Self {
            machine: Machine::new(Role::Receiver, config, now),
            policy: Policy::Responder(Responder::default()),
        }
    }

    pub fn handle(&mut self, event: Event, now: Instant, health: &mut Health) {
        let machine = &mut self.machine;
        if matches!(machine.state(), State::Ended) {
            return;
        }
        machine.now = now;
        match (event, &mut self.policy) {
            (Event::End(outcome, error), _) => machine.abort(outcome, error),
            (Event::Message(SessionMsg::Close { delivered, failure }), _) => {
                machine.on_peer_close(delivered, failure)
            }
            (Event::Message(SessionMsg::Expedite), _) => {
                if let Some(outage) = machine.outage_mut() {
                    outage.is_urgent = true;
                }
            }
            (event, Policy::Initiator(initiator)) => {
                initiator.handle(machine, event, health).unwrap_or_else(|error| machine.fail(error))
            }
            (event, Policy::Responder(responder)) => {
                responder.handle(machine, event, health).unwrap_or_else(|error| machine.fail(error))
            }
        }
        if let (State::Ended, Policy::Initiator(initiator)) = (machine.state(), &mut self.policy) {
            initiator.release_probes(health.paths);
        }
        if health.paths.take_news() {
            machine.act_first(Action::PollSiblings);
        }
    }

    /// The place in the queue of what it has under way, if anything.
    pub fn rank(&self) -> Option<Rank> {
        let machine = &self.machine;
        let began = machine.outage().map(|outage| outage.began);
        let own = began.or(machine.planned_move().map(|planned| planned.began)).map(|since| Rank {
            priority: machine.priority(),
            stage: Stage::UnderWay,
            since,
        });
        let of_probes = match &self.policy {
            _ if matches!(machine.state(), State::Ended) => None,
            Policy::Initiator(initiator) => initiator.probe_priority(),
            Policy::Responder(responder) => responder.probe_priority(),
        };
        of_probes.map(|priority| Rank { priority, stage: Stage::Probe, since: machine.now }.or(own)).or(own)
    }

    /// The next thing to do. If it has a result, that must be handled before any other action or event.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.machine.poll_action()
    }

    /// Undoes [`Self::poll_action`]. No event but [`Event::End`] may be handled until the action has been carried out.
    pub fn put_back(&mut self, action: Action) {
        self.machine.act_first(action);
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }
}

/// The least place in the queue for a session that has been given this event.
pub fn rank_for(event: &Event, now: Instant) -> Rank {
    use SessionMsg::*;
    let (priority, stage) = match event {
        Event::Message(Probe { params: ProbeParams { priority, .. }, .. } | StripeRequest(priority)) => {
            (*priority, Stage::Probe)
        }
        Event::Message(Epoch { message: EpochMsg::Switch(_), .. }) => (Priority::Failover, Stage::UnderWay),
        Event::Message(Epoch { epoch: 0, message: EpochMsg::Prepare(_) }) => {
            (Priority::Connect, Stage::UnderWay)
        }
        Event::Drill
        | Event::Rebuild(_)
        | Event::Message(
            Recovering { is_urgent: true, .. } | Suspect { is_urgent: true, .. } | Expedite | Rebuild { .. },
        ) => (Priority::Failover, Stage::Beginning),
        Event::Message(Accept) => (Priority::Connect, Stage::UnderWay),
        Event::Start | Event::End(..) | Event::Message(Close { .. }) => (Priority::Connect, Stage::Beginning),
        _ => (Priority::Background, Stage::Beginning),
    };
    Rank { priority, stage, since: now }
}
