//! Limits in total and per peer. A [`Reservation`] is taken before the thing is made, and gives itself back.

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
            sessions: Limit::new("sessions", "SESSIONS", config.max_sessions, config.max_sessions_per_peer),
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
    accounts: Mutex<Accounts>,
}

/// `None` stands for the whole process.
type Scope = Option<ProcessKey>;

#[derive(Default)]
struct Accounts {
    used: FxHashMap<Scope, u64>,
    /// An owner's claims on a thing.
    claims: FxHashMap<(ProcessKey, u64), u64>,
    /// How many owners claim a thing.
    owners: FxHashMap<u64, u64>,
    refusals: u64,
}

impl Limit {
    fn new(noun: &'static str, setting: &'static str, total: u64, per_peer: u64) -> Arc<Self> {
        Arc::new(Self { noun, setting, total, per_peer, accounts: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, owner: ProcessKey, amount: u64) -> Result<Reservation> {
        self.claim(Share { owner, amount, thing: None })
    }

    /// Claims that name the same `thing` count once.
    pub fn take_shared(self: &Arc<Self>, owner: ProcessKey, amount: u64, thing: u64) -> Result<Reservation> {
        self.claim(Share { owner, amount, thing: Some(thing) })
    }

    fn claim(self: &Arc<Self>, share: Share) -> Result<Reservation> {
        let mut accounts = self.accounts.lock();
        if let Some(claims) = share.thing.and_then(|thing| accounts.claims.get_mut(&(share.owner, thing))) {
            *claims += 1;
            return Ok(Reservation { limit: self.clone(), share });
        }
        let is_in_total = share.thing.is_some_and(|thing| accounts.owners.contains_key(&thing));
        let bounds = [
            (None, self.total, "in this process", ""),
            (Some(share.owner), self.per_peer, "per peer", "_PER_PEER"),
        ];
        let bounds = &bounds[usize::from(is_in_total)..];
        for &(scope, limit, whose, suffix) in bounds {
            let used = accounts.used.get(&scope).copied().unwrap_or(0);
            if used.saturating_add(share.amount) > limit {
                accounts.refusals += 1;
                thread_counters::note_refusal();
                let (noun, setting, amount) = (self.noun, self.setting, share.amount);
                let refusal = error!(
                    LimitReached,
                    "the limit of {limit} {noun} {whose} is reached ({used} in use, {amount} more wanted); \
                     raise NCCL_KEEL_MAX_{setting}{suffix}"
                );
                Event::error("refusal", &refusal).record();
                return Err(refusal);
            }
        }
        for &(scope, ..) in bounds {
            add(&mut accounts.used, scope, share.amount);
        }
        if let Some(thing) = share.thing {
            add(&mut accounts.claims, (share.owner, thing), 1);
            add(&mut accounts.owners, thing, 1);
        }
        Ok(Reservation { limit: self.clone(), share })
    }

    pub fn usage(&self) -> Usage {
        let accounts = self.accounts.lock();
        let used = accounts.used.get(&None).copied().unwrap_or(0);
        Usage { used, limit: self.total, limit_per_peer: self.per_peer, refusals: accounts.refusals }
    }
}

impl QpQuota for Limit {
    fn reserve(self: Arc<Self>, owner: ProcessKey, qps: u64) -> Result<Box<dyn Send + Sync>> {
        Ok(Box::new(self.take(owner, qps)?))
    }
}

#[derive(Clone, Copy)]
struct Share {
    owner: ProcessKey,
    amount: u64,
    thing: Option<u64>,
}

#[must_use]
pub struct Reservation {
    limit: Arc<Limit>,
    share: Share,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (mut accounts, Share { owner, amount, thing }) = (self.limit.accounts.lock(), self.share);
        if thing.is_some_and(|thing| subtract(&mut accounts.claims, (owner, thing), 1) > 0) {
            return;
        }
        subtract(&mut accounts.used, Some(owner), amount);
        if thing.is_none_or(|thing| subtract(&mut accounts.owners, thing, 1) == 0) {
            subtract(&mut accounts.used, None, amount);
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

    fn refusal(claim: Result<Reservation>) -> String {
        claim.err().expect("over the limit").to_string()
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
        assert!(limit.accounts.lock().used.is_empty());
    }

    #[test]
    fn a_shared_thing_counts_once_until_its_last_claim_goes() {
        let limit = Limit::new("registered bytes", "REGISTERED_BYTES", 100, 100);
        let mut claims =
            Vec::from([ONE_PEER, ONE_PEER, OTHER_PEER].map(|owner| limit.take_shared(owner, 80, 7).unwrap()));
        assert!(limit.take_shared(OTHER_PEER, 80, 8).is_err());
        while !claims.is_empty() {
            assert_eq!(limit.usage().used, 80);
            drop(claims.remove(0));
        }
        assert_eq!(limit.usage().used, 0);
    }
}
