//! Whether a session may stripe over several standbys. Each end pays for that in QPs and probes, so both must agree.

use super::interface::Health;
use super::state::Machine;
use crate::control::message::SessionMsg;
use crate::path::Priority;
use crate::transfer::MAX_RAILS;

/// Under a lower limit on QPs, stripes might take those that other connections need.
const MIN_QP_LIMIT: u64 = 1 << 16;

/// The sender's part, for one search.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Striping {
    #[default]
    Unasked,
    Asked,
    Granted,
    Refused,
}

impl Striping {
    /// The most standbys that the session may use, once that is known.
    pub fn width(self) -> Option<usize> {
        match self {
            Self::Unasked | Self::Asked => None,
            Self::Granted => Some(MAX_RAILS),
            Self::Refused => Some(1),
        }
    }

    pub fn ask(&mut self, machine: &mut Machine, health: &Health) {
        let priority = machine.priority();
        if *self != Self::Unasked {
            return;
        }
        *self = if has_room(machine, priority, health) { Self::Asked } else { Self::Refused };
        if *self == Self::Asked {
            machine.send(SessionMsg::StripeRequest(priority));
        }
    }

    pub fn on_reply(&mut self, is_granted: bool) {
        if *self == Self::Asked {
            *self = if is_granted { Self::Granted } else { Self::Refused };
        }
    }
}

/// Takes this end's share of the process's budget.
pub fn has_room(machine: &Machine, priority: Priority, health: &Health) -> bool {
    machine.config.max_qps.min(machine.config.max_qps_per_peer) >= MIN_QP_LIMIT
        && health.stripes.lock().take(priority, machine.now)
}
