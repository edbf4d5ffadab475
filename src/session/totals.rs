//! Adds what sessions count to their peers, their NICs and the process, so that it outlives them.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::Session;
use crate::comm::CounterDelta;
use crate::control::peer::Peer;
use crate::device::Device;
use crate::observe::counters::Counters;
use crate::observe::incidents;
use crate::plugin::service::Service;

#[derive(Default)]
pub struct Totals {
    pub total: Mutex<Counters>,
    /// By name, since the NICs are found anew after the last `finalize`.
    pub nics: Mutex<HashMap<String, Counters>>,
}

impl Service {
    fn book(&self, peer: &Peer, CounterDelta { all, rails }: &CounterDelta) {
        let ledger = &self.shared.ledger;
        *peer.counters.lock() += all;
        *ledger.total.lock() += all;
        for (nic, counters) in rails {
            *ledger.nics.lock().entry(self.devices.nics()[*nic].name.clone()).or_default() += counters;
        }
    }

    /// For a refusal that leaves no session to count it.
    pub(crate) fn charging<T>(&self, peer: &Peer, device: &Device, work: impl FnOnce() -> T) -> T {
        incidents::during(work, |counters| {
            self.book(peer, &on_each(device.members.iter().map(|nic| nic.index), counters))
        })
    }
}

impl Session {
    /// Takes over what the comm has counted. It must be done before the comm changes its NICs, or goes.
    pub(crate) fn book_comm(&self) {
        // Under the comm's lock, so that whoever drains it next finds the session's own count complete.
        let drained = self.with_comm(|comm| {
            let reading = comm.drain_counters();
            *self.counters.lock() += &reading.all;
            reading
        });
        drained.iter().for_each(|reading| self.service.book(&self.peer, reading));
    }

    /// The indices of the NICs that it is on, or else of those that NCCL chose.
    pub(crate) fn nics(&self) -> Vec<usize> {
        let used = self.with_comm(|comm| comm.stats.rails.iter().map(|rail| rail.nic).collect::<Vec<_>>());
        let chosen = || self.device.members.iter().map(|nic| nic.index).collect();
        used.ok().filter(|nics| !nics.is_empty()).unwrap_or_else(chosen)
    }

    pub(crate) fn count(&self, counters: &Counters) {
        self.count_on(self.nics(), counters);
    }

    pub(crate) fn count_on(&self, nics: Vec<usize>, counters: &Counters) {
        *self.counters.lock() += counters;
        self.service.book(&self.peer, &on_each(nics.into_iter(), counters));
    }

    /// Counts the refusals and leaks that `work` meets.
    pub(crate) fn charging<T>(&self, work: impl FnOnce() -> T) -> T {
        incidents::during(work, |counters| self.count(counters))
    }
}

fn on_each(nics: impl Iterator<Item = usize>, counters: &Counters) -> CounterDelta {
    CounterDelta { all: counters.clone(), rails: nics.map(|nic| (nic, counters.clone())).collect() }
}
