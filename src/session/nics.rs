//! This process's NICs, and what its sessions share in using them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::pool::Pool;
use crate::device::{Devices, Nic};
use crate::error::Result;
use crate::path::inventory::Inventory;
use crate::rdma::loopback::LoopbackTable;

const MAX_ROUTES: usize = 1 << 16;

/// The state of the local ports. `runtime/port_monitor.rs` keeps it.
pub trait Ports: Send + Sync {
    fn inventory(&self) -> Arc<Inventory>;
    /// Takes in the devices' queued events, without blocking. A port that they report down is so in the inventory.
    fn read_events(&self);
    /// Asks for a query of every port, unless some caller has this recently, and returns at once. A change wakes all
    /// sessions.
    fn refresh_if_older_than(&self, age: Duration);
    /// Whether the NIC's device has had a fatal event.
    fn is_lost(&self, nic: &Nic) -> bool;
}

/// One of this process's NICs, and a GID that it has tried to reach.
pub type Route = (u8, [u8; 16]);

pub struct Nics {
    pub devices: Arc<Devices>,
    pub ports: Arc<dyn Ports>,
    /// The threads that connect probe QPs and destroy retired QPs, which is where a dead link blocks.
    pub probers: Pool,
    pub loopbacks: LoopbackTable,
    /// Whether each has ever resolved.
    routes: Mutex<HashMap<Route, bool>>,
}

impl Nics {
    pub fn new(devices: &Arc<Devices>, ports: Arc<dyn Ports>) -> Result<Self> {
        let probers = Pool::start("keel-probe", 8, 3)?;
        Ok(Self {
            devices: devices.clone(),
            ports,
            probers,
            loopbacks: Default::default(),
            routes: Mutex::default(),
        })
    }

    /// The NIC at a position in this process's inventory.
    pub fn get(&self, nic: u8) -> &Arc<Nic> {
        &self.devices.nics()[usize::from(nic)]
    }

    /// It has been tried, and connecting to it will probably block for a second again.
    pub fn has_never_resolved(&self, route: Route) -> bool {
        self.routes.lock().get(&route) == Some(&false)
    }

    pub fn note_resolution(&self, route: Route, has_resolved: bool) {
        let mut routes = self.routes.lock();
        if routes.len() == MAX_ROUTES {
            routes.clear();
        }
        *routes.entry(route).or_default() |= has_resolved;
    }
}
