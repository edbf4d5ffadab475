//! Limits in total and per peer. A [`Reservation`] is taken before the object is made, and gives itself back.

use std::collections::hash_map::Entry;
use std::hash::Hash;
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::config::Config;
use crate::control::ProcessKey;
use crate::error::{Result, error};
use crate::observe::event::Event;
use crate::observe::status::Usage;
use crate::observe::thread_counters;
use crate::rdma::factory::QpQuota;

pub struct Limits {
    pub sessions: Arc<Limit>,
    pub queue_pairs: Arc<Limit>,
    pub registered_bytes: Arc<Limit>,
}

impl Limits {
    pub fn new(config: &Config) -> Self {
        Self {
            sessions: Limit::new(
                "connections",
                "SESSIONS",
                config.max_sessions,
                config.max_sessions_per_peer,
            ),
            queue_pairs: Limit::new("queue pairs", "QPS", config.max_qps, config.max_qps_per_peer),
            registered_bytes: Limit::new(
                "registered bytes",
                "REGISTERED_BYTES",
                config.max_registered_bytes,
                config.max_registered_bytes_per_peer,
            ),
        }
    }
}

pub struct Limit {
    noun: &'static str,
    setting: &'static str,
    total: u64,
    per_peer: u64,
    counts: Mutex<Counts>,
}

/// A peer, or `None` for the whole process.
type Scope = Option<ProcessKey>;

#[derive(Default)]
struct Counts {
    used: FxHashMap<Scope, u64>,
    /// The number of each peer's reservations of each shared object.
    reservations: FxHashMap<(ProcessKey, u64), u64>,
    /// The number of peers that reserve each shared object.
    owners: FxHashMap<u64, u64>,
    refusals: u64,
}

impl Limit {
    fn new(noun: &'static str, setting: &'static str, total: u64, per_peer: u64) -> Arc<Self> {
        Arc::new(Self { noun, setting, total, per_peer, counts: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, owner: ProcessKey, amount: u64) -> Result<Reservation> {
        self.charge(Charge { owner, amount, object: None })
    }

    /// Reserves an object, such as a region, that counts once however many reserve it.
    pub fn take_shared(self: &Arc<Self>, owner: ProcessKey, amount: u64, object: u64) -> Result<Reservation> {
        self.charge(Charge { owner, amount, object: Some(object) })
    }

    fn charge(self: &Arc<Self>, charge: Charge) -> Result<Reservation> {
        let mut counts = self.counts.lock();
        if let Some(reservations) =
            charge.object.and_then(|object| counts.reservations.get_mut(&(charge.owner, object)))
        {
            *reservations += 1;
            return Ok(Reservation { limit: self.clone(), charge });
        }
        let is_counted_in_total = charge.object.is_some_and(|object| counts.owners.contains_key(&object));
        let bounds = [
            (None, self.total, "in this process", ""),
            (Some(charge.owner), self.per_peer, "per peer", "_PER_PEER"),
        ];
        let bounds = &bounds[usize::from(is_counted_in_total)..];
        for &(scope, limit, scope_text, suffix) in bounds {
            let used = counts.used.get(&scope).copied().unwrap_or(0);
            if used.saturating_add(charge.amount) > limit {
                counts.refusals += 1;
                thread_counters::note_refusal();
                let (noun, setting, amount) = (self.noun, self.setting, charge.amount);
                let refusal = error!(
                    LimitReached,
                    "the limit of {limit} {noun} {scope_text} is reached ({used} in use, {amount} more wanted); \
                     raise NCCL_KEEL_MAX_{setting}{suffix}"
                );
                Event::error("refusal", &refusal).record();
                return Err(refusal);
            }
        }
        for &(scope, ..) in bounds {
            add(&mut counts.used, scope, charge.amount);
        }
        if let Some(object) = charge.object {
            add(&mut counts.reservations, (charge.owner, object), 1);
            add(&mut counts.owners, object, 1);
        }
        Ok(Reservation { limit: self.clone(), charge })
    }

    pub fn usage(&self) -> Usage {
        let counts = self.counts.lock();
        let used = counts.used.get(&None).copied().unwrap_or(0);
        Usage { used, limit: self.total, limit_per_peer: self.per_peer, refusals: counts.refusals }
    }
}

impl QpQuota for Limit {
    fn reserve(self: Arc<Self>, owner: ProcessKey, qps: u64) -> Result<Box<dyn Send + Sync>> {
        Ok(Box::new(self.take(owner, qps)?))
    }
}

#[derive(Clone, Copy)]
struct Charge {
    owner: ProcessKey,
    amount: u64,
    object: Option<u64>,
}

#[must_use]
pub struct Reservation {
    limit: Arc<Limit>,
    charge: Charge,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (mut counts, Charge { owner, amount, object }) = (self.limit.counts.lock(), self.charge);
        if object.is_some_and(|object| subtract(&mut counts.reservations, (owner, object), 1) > 0) {
            return;
        }
        subtract(&mut counts.used, Some(owner), amount);
        if object.is_none_or(|object| subtract(&mut counts.owners, object, 1) == 0) {
            subtract(&mut counts.used, None, amount);
        }
    }
}

fn add<K: Eq + Hash>(counts: &mut FxHashMap<K, u64>, key: K, amount: u64) {
    *counts.entry(key).or_default() += amount;
}

fn subtract<K: Eq + Hash>(counts: &mut FxHashMap<K, u64>, key: K, amount: u64) -> u64 {
    let Entry::Occupied(mut count) = counts.entry(key) else { return 0 };
    let left = count.get().saturating_sub(amount);
    match left {
        0 => count.remove(),
        _ => count.insert(left),
    };
    left
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE_PEER: ProcessKey = ProcessKey(1);
    const OTHER_PEER: ProcessKey = ProcessKey(2);

    fn refusal(reservation: Result<Reservation>) -> String {
        reservation.err().expect("over the limit").to_string()
    }

    #[test]
    fn a_refusal_names_the_limit_that_was_hit_and_takes_nothing() {
        let limit = Limit::new("sessions", "SESSIONS", 3, 2);
        let first = limit.take(ONE_PEER, 2).unwrap();
        assert!(refusal(limit.take(ONE_PEER, 1)).ends_with("NCCL_KEEL_MAX_SESSIONS_PER_PEER"));
        assert!(refusal(limit.take(OTHER_PEER, 2)).ends_with("NCCL_KEEL_MAX_SESSIONS"));
        assert_eq!((limit.usage().used, limit.usage().refusals), (2, 2));
        drop(first);
        assert!(limit.take(OTHER_PEER, 2).is_ok());
        assert!(limit.counts.lock().used.is_empty());
    }

    #[test]
    fn a_shared_object_counts_once_until_its_last_reservation_goes() {
        let limit = Limit::new("registered bytes", "REGISTERED_BYTES", 100, 100);
        let mut reservations =
            Vec::from([ONE_PEER, ONE_PEER, OTHER_PEER].map(|owner| limit.take_shared(owner, 80, 7).unwrap()));
        assert!(limit.take_shared(OTHER_PEER, 80, 8).is_err());
        while !reservations.is_empty() {
            assert_eq!(limit.usage().used, 80);
            drop(reservations.remove(0));
        }
        assert_eq!(limit.usage().used, 0);
    }
}
