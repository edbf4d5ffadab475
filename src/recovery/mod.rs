//! The policy that connects a session and keeps it on a working path: one state machine for each end.
//!
//! It does no I/O and reads no clock. Its owner calls [`Recovery::handle`] for each [`Event`], and then carries out
//! what [`Recovery::poll_action`] returns. Start with `state.rs`, which has a whole recovery.
#![forbid(unsafe_code)]

mod failback;
mod hold;
mod initiator;
mod interface;
mod outage;
mod probes;
mod responder;
mod stall;
pub mod state;
#[cfg(test)]
mod tests;
pub mod timers;

use std::sync::Arc;
use std::time::Instant;

pub use self::initiator::ConnectParams;
use self::initiator::Initiator;
pub use self::interface::{Action, Event, Health, Outcome, PeerStatus, QpStatus, Report};
pub use self::outage::OutageKind;
use self::responder::Responder;
use self::state::{Machine, State};
use crate::config::Config;
use crate::control::message::SessionMsg;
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
    }

    /// The next thing to do. If it has a result, that must be handled before any other action or event.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.machine.poll_action()
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }
}
