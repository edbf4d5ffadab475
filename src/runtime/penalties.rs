//! Has the inventory follow the NICs' penalties, and reports each change.

use std::time::Instant;

use crate::error::{Cause, error};
use crate::observe::event::Event;
use crate::path::inventory::Mark;
use crate::path::nic_health::PenaltyUpdate;
use crate::path::penalty::Flaw;
use crate::session::faults::Faults;
use crate::session::nics::Nics;

pub fn publish(nics: &Nics, faults: &Faults, now: Instant) {
    let inventory = nics.ports.inventory();
    let updates = nics.health.lock().tick(&inventory, now);
    for PenaltyUpdate { nic, before, after } in updates {
        let (name, device) = (inventory.name_at_host(nic), inventory.name(nic));
        match (before, after) {
            (None, Some(penalty)) => {
                let reason = error!(Penalised, "{name} is penalised: {}", penalty.flaw);
                log::warn!(
                    "{reason}. The trouble is this NIC's, not one route's: check its cable, optics and switch port. \
                     Connections leave it if another path works, until it proves healthy under load"
                );
                Event::error("nic_penalised", &reason).text("device", device).record_cause();
                // Each flap has been counted.
                if penalty.flaw != Flaw::FLAPPING {
                    faults.nic_fault(device, Cause::Penalised);
                }
            }
            (Some(_), None) => {
                log::info!("{name} is no longer penalised");
                Event::lifecycle("nic_restored").text("device", device).record();
            }
            _ => {}
        }
        // The new one first, so that no connection returns in between.
        for (penalty, is_set) in [(after, true), (before, false)] {
            if let Some(penalty) = penalty {
                nics.ports.set_mark(nic.into(), Mark::Penalised(penalty), is_set);
            }
        }
    }
}
