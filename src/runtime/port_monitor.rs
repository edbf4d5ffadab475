//! This process's inventory, kept current.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::device::{Devices, Nic};
use crate::error::{Result, error};
use crate::observe::event::Event;
use crate::path::inventory::{BEYOND_SWITCH, Inventory, NicState};
use crate::verbs::{Address, Context};

const MOST_ROUTES: usize = 1 << 16;

/// One of this process's NICs, and a GID that it has tried to reach.
type Route = (u8, [u8; 16]);

pub struct Nics {
    nics: Vec<Arc<Nic>>,
    inventory: Mutex<Arc<Inventory>>,
    /// Which NICs had a fatal event. Held throughout a refresh, so that changes are published in order.
    lost: Mutex<Vec<bool>>,
    last_look: Mutex<Instant>,
    /// Whether each has ever resolved.
    routes: Mutex<HashMap<Route, bool>>,
}

impl Nics {
    pub fn new(devices: &Devices) -> Self {
        let nics = devices.nics().to_vec();
        let state = |nic: &Arc<Nic>| {
            nic.refresh();
            NicState {
                name: nic.name.clone(),
                address: nic.address().map_err(|error| error.to_string()),
                revision: 0,
                bond_members: nic.bond_members.try_into().unwrap_or(u8::MAX),
                distances: nics
                    .iter()
                    .map(|other| {
                        nic.pci_distance(other)
                            + if nic.shares_pcie_switch(other) { 0 } else { BEYOND_SWITCH }
                    })
                    .collect(),
            }
        };
        let inventory = Mutex::new(Arc::new(Inventory(nics.iter().map(state).collect())));
        Self {
            lost: Mutex::new(vec![false; nics.len()]),
            nics,
            inventory,
            last_look: Mutex::new(Instant::now()),
            routes: Mutex::default(),
        }
    }

    pub fn inventory(&self) -> Arc<Inventory> {
        self.inventory.lock().clone()
    }

    /// The NIC at an index that may come from a peer, with its address in `inventory`.
    pub fn usable(&self, inventory: &Inventory, index: u8) -> Result<(Arc<Nic>, Address)> {
        let state = inventory
            .get(index)
            .ok_or_else(|| error!(ProtocolViolation, "this process has no NIC number {index}"))?;
        let address = state.address.clone().map_err(|reason| error!(PortDown, "{reason}"))?;
        Ok((self.nics[usize::from(index)].clone(), address))
    }

    /// It has been tried, and connecting to it will probably block for a second again.
    pub fn has_never_resolved(&self, route: Route) -> bool {
        self.routes.lock().get(&route) == Some(&false)
    }

    pub fn note_resolution(&self, route: Route, has_resolved: bool) {
        let mut routes = self.routes.lock();
        if routes.len() == MOST_ROUTES {
            routes.clear();
        }
        *routes.entry(route).or_default() |= has_resolved;
    }

    /// Takes effect with the next refresh.
    pub fn lose(&self, context: &Arc<Context>) {
        let mut lost = self.lost.lock();
        self.nics
            .iter()
            .filter(|nic| Arc::ptr_eq(&nic.context, context))
            .for_each(|nic| lost[nic.index] = true);
    }

    pub fn is_lost(&self, nic: &Nic) -> bool {
        self.lost.lock()[nic.index]
    }

    pub fn is_time_to_look(&self, now: Instant, interval: Duration) -> bool {
        let mut last_look = self.last_look.lock();
        let is_time = now >= *last_look + interval;
        if is_time {
            *last_look = now;
        }
        is_time
    }

    /// True if anything changed.
    pub fn refresh(&self, which: impl Fn(&Nic) -> bool, publish: impl FnOnce(&Inventory)) -> bool {
        let lost = self.lost.lock();
        let before = self.inventory();
        let mut after = (*before).clone();
        for (nic, state) in self.nics.iter().zip(&mut after.0).filter(|(nic, _)| which(nic)) {
            let address = if lost[nic.index] {
                Err(format!("{nic} had a fatal error; look in dmesg"))
            } else {
                nic.refresh();
                nic.address().map_err(|error| error.to_string())
            };
            if address != state.address {
                match &address {
                    Ok(address) => log::info!("{nic} is now at {address}"),
                    Err(reason) => log::info!("{reason}"),
                }
                let event = match &address {
                    Ok(address) => Event::lifecycle("nic_up").text("address", address),
                    Err(reason) => Event::fault("nic_down", reason),
                };
                event.text("device", nic).record();
                (state.address, state.revision) = (address, state.revision.wrapping_add(1));
            }
        }
        let has_changed = after != *before;
        if has_changed {
            publish(&after);
            *self.inventory.lock() = Arc::new(after);
        }
        has_changed
    }
}
