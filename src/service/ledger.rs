//! Adds what sessions count to their peers, their NICs and the process, so that it outlives them.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::{Service, Session};
use crate::comm::{Comm, Reading};
use crate::control::peer::Peer;
use crate::device::Device;
use crate::observe::counters::Counters;
use crate::observe::incidents;

#[derive(Default)]
pub struct Ledger {
    pub total: Mutex<Counters>,
    /// By name, since the NICs are found anew after the last `finalize`.
    pub nics: Mutex<HashMap<String, Counters>>,
}

impl Service {
    fn book(&self, peer: &Peer, Reading { all, rails }: &Reading) {
        let ledger = &self.shared.ledger;
        *peer.counters.lock() += all;
        *ledger.total.lock() += all;
        for (nic, counters) in rails {
            *ledger.nics.lock().entry(self.devices.nics()[*nic].name.clone()).or_default() += counters;
        }
    }

    /// For a refusal that leaves no session to count it.
    pub(super) fn charging<T>(&self, peer: &Peer, device: &Device, work: impl FnOnce() -> T) -> T {
        incidents::during(work, |counters| {
            self.book(peer, &on_each(device.members.iter().map(|nic| nic.index), counters))
        })
    }
}

impl Session {
    fn book(&self, reading: &Reading) {
        *self.counters.lock() += &reading.all;
        self.service.book(&self.peer, reading);
    }

    /// Takes over what the comm has counted. It must be done before the comm changes its NICs, or goes.
    pub(super) fn book_comm(&self) {
        self.with_comm(Comm::drain_counters).iter().for_each(|reading| self.book(reading));
    }

    /// The indices of the NICs that it is on, or else of those that NCCL chose.
    pub(super) fn nics(&self) -> Vec<usize> {
        let used = self.with_comm(|comm| comm.meter.rails.iter().map(|rail| rail.nic).collect::<Vec<_>>());
        let chosen = || self.device.members.iter().map(|nic| nic.index).collect();
        used.ok().filter(|nics| !nics.is_empty()).unwrap_or_else(chosen)
    }

    pub(super) fn count(&self, counters: &Counters) {
        self.count_on(self.nics(), counters);
    }

    pub(super) fn count_on(&self, nics: Vec<usize>, counters: &Counters) {
        self.book(&on_each(nics.into_iter(), counters));
    }

    /// Counts the refusals and leaks that `work` meets.
    pub(super) fn charging<T>(&self, work: impl FnOnce() -> T) -> T {
        incidents::during(work, |counters| self.count(counters))
    }
}

fn on_each(nics: impl Iterator<Item = usize>, counters: &Counters) -> Reading {
    Reading { all: counters.clone(), rails: nics.map(|nic| (nic, counters.clone())).collect() }
}
