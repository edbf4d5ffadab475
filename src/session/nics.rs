//! This process's NICs, and what its sessions share in using them.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::pool::Pool;
use super::staging_budget::StagingBudget;
use crate::config::Config;
use crate::device::{Devices, Nic};
use crate::path::inventory::{Inventory, Mark};
use crate::path::nic_health::NicHealth;
use crate::path::routes::RouteTable;
use crate::path::spread::StripeBudget;
use crate::rdma::loopback::LoopbackTable;

/// The state of the local ports. `runtime/port_monitor.rs` keeps it.
pub trait Ports: Send + Sync {
    fn inventory(&self) -> Arc<Inventory>;
    /// Takes in the devices' queued events, without blocking. A port that they report down is so in the inventory.
    fn read_events(&self);
    /// Asks for a query of every port, unless some caller has this recently, and returns at once. A change wakes all
    /// sessions.
    fn refresh_if_older_than(&self, age: Duration);
    /// Sets or removes one mark of a NIC, and tells peers and sessions. True if that changed anything. Never blocks.
    fn set_mark(&self, nic: usize, mark: Mark, is_set: bool) -> bool;
}

pub struct Nics {
    pub devices: Arc<Devices>,
    pub ports: Arc<dyn Ports>,
    pub workers: Arc<Pool>,
    pub loopbacks: LoopbackTable,
    pub staging: Arc<StagingBudget>,
    pub routes: Mutex<RouteTable>,
    pub health: Mutex<NicHealth>,
    pub stripes: Mutex<StripeBudget>,
}

impl Nics {
    pub fn new(config: &Config, devices: &Arc<Devices>, ports: Arc<dyn Ports>, workers: &Arc<Pool>) -> Self {
        let (devices, workers) = (devices.clone(), workers.clone());
        let staging = StagingBudget::new(config.max_staging_bytes);
        Self {
            devices,
            ports,
            workers,
            staging,
            loopbacks: Default::default(),
            routes: Mutex::default(),
            health: Mutex::default(),
            stripes: Mutex::default(),
        }
    }

    /// The NIC at a position in this process's inventory.
    pub fn get(&self, nic: u8) -> &Arc<Nic> {
        &self.devices.nics()[usize::from(nic)]
    }
}
