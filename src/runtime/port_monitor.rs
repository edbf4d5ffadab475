//! Keeps this process's inventory current, and tells peers and sessions when a port changes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::control::peer_table::PeerTable;
use crate::device::{Devices, Nic};
use crate::error::error;
use crate::observe::event::Event;
use crate::observe::origin::{Origin, at_this_host};
use crate::path::inventory::{BEYOND_SWITCH, Inventory, NicState};
use crate::session::Session;
use crate::session::nics::Ports;
use crate::session::table::SessionTable;
use crate::verbs::{self, Context};

pub struct PortMonitor {
    nics: Vec<Arc<Nic>>,
    peers: Arc<PeerTable>,
    sessions: Arc<SessionTable>,
    inventory: Mutex<Arc<Inventory>>,
    /// Which NICs had a fatal event. Held throughout a refresh, so that changes are published in order.
    lost: Mutex<Vec<bool>>,
    last_refresh: Mutex<Instant>,
}

/// Queries every port.
pub fn first_inventory(devices: &Devices) -> Inventory {
    let distance = |nic: &Nic, other: &Nic| {
        nic.pci_distance(other) + if nic.shares_pcie_switch(other) { 0 } else { BEYOND_SWITCH }
    };
    let state = |nic: &Arc<Nic>| NicState {
        name: nic.name.clone(),
        address: query(nic),
        revision: 0,
        bond_members: nic.bond_members.try_into().unwrap_or(u8::MAX),
        distances: devices.nics().iter().map(|other| distance(nic, other)).collect(),
    };
    Inventory { host: Origin::here().host, nics: devices.nics().iter().map(state).collect() }
}

impl PortMonitor {
    pub fn new(
        devices: &Devices,
        inventory: Inventory,
        peers: &Arc<PeerTable>,
        sessions: &Arc<SessionTable>,
    ) -> Self {
        Self {
            nics: devices.nics().to_vec(),
            peers: peers.clone(),
            sessions: sessions.clone(),
            inventory: Mutex::new(Arc::new(inventory)),
            lost: Mutex::new(vec![false; devices.nics().len()]),
            last_refresh: Mutex::new(Instant::now()),
        }
    }

    /// Reads a device's asynchronous events. A fatal one takes its NICs out of use if `heeds_fatal`.
    pub fn on_events(&self, context: &Arc<Context>, heeds_fatal: bool) {
        let is_on_device = |nic: &Nic| Arc::ptr_eq(&nic.context, context);
        let mut has_changed = false;
        while let Some(event) = context.next_event() {
            let name = at_this_host(&context.name);
            has_changed |= event.port().is_some();
            record(&context.name, &event);
            match event {
                verbs::Event::DeviceFatal if heeds_fatal => {
                    log::warn!("{name} had a fatal error and is not used any more; look in dmesg");
                    let mut lost = self.lost.lock();
                    self.nics.iter().filter(|nic| is_on_device(nic)).for_each(|nic| lost[nic.index] = true);
                    has_changed = true;
                }
                verbs::Event::DeviceFatal | verbs::Event::CqError => {
                    log::warn!("{name} reports {event:?}; look in dmesg")
                }
                // Its completions carry the error to the session.
                verbs::Event::QpError { qp_num, what } => log::warn!("{name} reports on QP {qp_num}: {what}"),
                _ => log::debug!("{name} reports {event:?}"),
            }
        }
        if has_changed {
            self.refresh(is_on_device);
        }
    }

    fn refresh(&self, which: impl Fn(&Nic) -> bool) {
        let lost = self.lost.lock();
        let before = self.inventory();
        let mut after = (*before).clone();
        for (nic, state) in self.nics.iter().zip(&mut after.nics).filter(|(nic, _)| which(nic)) {
            let name = at_this_host(&nic.name);
            let address = if lost[nic.index] {
                Err(format!("{name} had a fatal error; look in dmesg"))
            } else {
                query(nic)
            };
            if address == state.address {
                continue;
            }
            let event = match &address {
                Ok(address) => {
                    log::info!("{name} is now at {address}");
                    Event::lifecycle("nic_up").text("address", address)
                }
                Err(reason) => {
                    log::info!("{reason}");
                    Event::error("nic_down", &error!(PortDown, "{reason}"))
                }
            };
            event.text("device", nic).record();
            (state.address, state.revision) = (address, state.revision.wrapping_add(1));
        }
        if after != *before {
            // Peers first, so that they have it before any message that follows from it.
            self.peers.publish(&after);
            *self.inventory.lock() = Arc::new(after);
            drop(lost);
            self.sessions.all().iter().for_each(Session::wake);
        }
    }
}

impl Ports for PortMonitor {
    fn inventory(&self) -> Arc<Inventory> {
        self.inventory.lock().clone()
    }

    fn refresh_if_older_than(&self, age: Duration) {
        let mut last_refresh = self.last_refresh.lock();
        if last_refresh.elapsed() >= age {
            *last_refresh = Instant::now();
            drop(last_refresh);
            self.refresh(|_| true);
        }
    }

    fn is_lost(&self, nic: &Nic) -> bool {
        self.lost.lock()[nic.index]
    }
}

/// The port's address now, or why it has none.
fn query(nic: &Nic) -> Result<verbs::Address, String> {
    nic.refresh();
    nic.address_or_reason().map_err(|reason| format!("{} is not usable: {reason}", at_this_host(&nic.name)))
}

fn record(device: &str, event: &verbs::Event) {
    let text = format!("{} reports {event:?}", at_this_host(device));
    let record = match event {
        verbs::Event::DeviceFatal | verbs::Event::CqError | verbs::Event::QpError { .. } => {
            Event::error("device_error", &error!(DeviceError, "{text}"))
        }
        _ if event.port().is_some() => Event::lifecycle("port_event").text("text", text),
        _ => return,
    };
    record.text("device", device).record();
}
