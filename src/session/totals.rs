//! What all sessions have counted, for the process and for each NIC. It outlives them.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::faults::Faults;
use crate::comm::CounterDelta;
use crate::control::peer::Peer;
use crate::device::Devices;
use crate::observe::counters::Counters;

#[derive(Default)]
pub struct Totals {
    pub process: Mutex<Counters>,
    /// By name, since the NICs are found anew after the last `finalize`.
    pub nics: Mutex<HashMap<String, Counters>>,
    pub faults: Faults,
}

impl Totals {
    /// Adds to the peer's counters too.
    pub(super) fn add(&self, peer: &Peer, devices: &Devices, CounterDelta { all, rails }: &CounterDelta) {
        *peer.counters.lock() += all;
        *self.process.lock() += all;
        for (nic, counters) in rails {
            *self.nics.lock().entry(devices.nics()[*nic].name.clone()).or_default() += counters;
        }
    }
}
