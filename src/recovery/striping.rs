//! Whether a session may stripe over several standbys. Each end pays for that in QPs and probes, so both must agree.

use super::interface::Health;
use super::state::Machine;
use crate::control::message::SessionMsg;
use crate::path::Priority;
use crate::path::spread::{MANY, Spread};
use crate::transfer::MAX_RAILS;

/// Under a lower limit on QPs, stripes might take those that other connections need.
const MIN_QP_LIMIT: u64 = 1 << 16;

/// The sender's part, for one search.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Striping {
    #[default]
    Unasked,
    Asked,
    Decided(Spread),
}

impl Striping {
    /// The most standbys that the session may use, once that is known.
    pub fn width(self) -> Option<usize> {
        match self {
            Self::Unasked | Self::Asked => None,
            Self::Decided(Spread::Stripe) => Some(MAX_RAILS),
            Self::Decided(Spread::Connection | Spread::Peer) => Some(1),
        }
    }

    pub fn ask(&mut self, machine: &mut Machine, health: &Health) {
        let priority = machine.priority();
        if *self != Self::Unasked {
            return;
        }
        *self = match finest(machine, priority, health) {
            Spread::Stripe => {
                machine.send(SessionMsg::StripeRequest(priority));
                Self::Asked
            }
            coarser => Self::Decided(coarser),
        };
    }

    pub fn on_reply(&mut self, spread: Spread) {
        if *self == Self::Asked {
            *self = Self::Decided(spread);
        }
    }
}

/// The finest spread that this end allows. A stripe takes its share of the process's budget.
pub fn finest(machine: &Machine, priority: Priority, health: &Health) -> Spread {
    let spread = health.stripes.lock().take(priority, health.load, machine.now);
    if has_spare_qps(machine) { spread } else { spread.min(Spread::Connection) }
}

/// Whether this end lets a connection have QPs beyond those that it needs. Many connections take many routes anyway.
pub fn allows_extra_qps(machine: &Machine, health: &Health) -> bool {
    has_spare_qps(machine) && health.load.connections < MANY
}

fn has_spare_qps(machine: &Machine) -> bool {
    machine.config.max_qps.min(machine.config.max_qps_per_peer) >= MIN_QP_LIMIT
}
