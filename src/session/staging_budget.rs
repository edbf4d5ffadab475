//! The process's bound on staging memory, and the queue of connections that wait for some.
//!
//! A posted receive may wait for ever, and its message may depend on another connection's. So while anybody waits, the
//! holders give their memory back, and queue again.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Result, error};
use crate::observe::status::Staging;
use crate::transfer::receiver::staging::MAX_SLOTS;

type Waker = Arc<dyn Fn() + Send + Sync>;

pub struct StagingBudget {
    limit: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    used: u64,
    last_claim: u64,
    holders: BTreeMap<u64, (u64, Waker)>,
    waiters: VecDeque<(u64, Waker)>,
}

/// A connection's place in the queue, and then its memory. Dropping it gives either up.
pub struct Claim {
    budget: Arc<StagingBudget>,
    id: u64,
    waker: Waker,
}

impl StagingBudget {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, state: Mutex::default() })
    }

    /// `wake` is called when it is this connection's turn, and when others begin to wait for its memory.
    pub fn claim(self: &Arc<Self>, wake: impl Fn() + Send + Sync + 'static) -> Claim {
        let mut state = self.state.lock();
        state.last_claim += 1;
        Claim { budget: self.clone(), id: state.last_claim, waker: Arc::new(wake) }
    }

    pub fn usage(&self) -> Staging {
        let state = self.state.lock();
        Staging { bytes: state.used, limit_bytes: self.limit, waiting: state.waiters.len() }
    }

    pub fn is_contended(&self) -> bool {
        !self.state.lock().waiters.is_empty()
    }
}

impl Claim {
    /// Returns the number of slots that it may have, or `None` if it must wait. Only half of the bound goes to deep
    /// pipelines, so that many connections can each have one slot.
    pub fn take(&self, slot_len: u64) -> Result<Option<usize>> {
        let limit = self.budget.limit;
        if slot_len > limit {
            return Err(error!(
                LimitReached,
                "a receive of {slot_len} bytes must be staged, which the limit of {limit} forbids; raise \
                 NCCL_KEEL_MAX_STAGING_BYTES"
            ));
        }
        let mut state = self.budget.state.lock();
        let place = state.waiters.iter().position(|(id, _)| *id == self.id);
        let (slots, woken): (_, Vec<Waker>) =
            if place.unwrap_or(state.waiters.len()) == 0 && state.used + slot_len <= limit {
                state.waiters.pop_front();
                let spare = if state.waiters.is_empty() { (limit / 2).saturating_sub(state.used) } else { 0 };
                let slots = (spare / slot_len).clamp(1, MAX_SLOTS as u64);
                state.used += slots * slot_len;
                state.holders.insert(self.id, (slots * slot_len, self.waker.clone()));
                (Some(slots as usize), state.next_waiter().into_iter().collect())
            } else if place.is_none() {
                state.waiters.push_back((self.id, self.waker.clone()));
                let holders = state.holders.values().filter(|_| state.waiters.len() == 1);
                (None, holders.map(|(_, waker)| waker.clone()).collect())
            } else {
                (None, Vec::new())
            };
        drop(state);
        woken.iter().for_each(|wake| wake());
        Ok(slots)
    }
}

impl State {
    fn next_waiter(&self) -> Option<Waker> {
        self.waiters.front().map(|(_, waker)| waker.clone())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut state = self.budget.state.lock();
        state.used -= state.holders.remove(&self.id).map_or(0, |(bytes, _)| bytes);
        state.waiters.retain(|(id, _)| *id != self.id);
        let next = state.next_waiter();
        drop(state);
        if let Some(wake) = next {
            wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claims<const N: usize>(limit: u64) -> (Arc<StagingBudget>, [Claim; N], Arc<Mutex<Vec<u64>>>) {
        let (budget, woken) = (StagingBudget::new(limit), Arc::new(Mutex::new(Vec::new())));
        let claims = std::array::from_fn(|id| {
            let woken = woken.clone();
            budget.claim(move || woken.lock().push(id as u64))
        });
        (budget, claims, woken)
    }

    #[test]
    fn half_of_the_bound_is_kept_for_single_slots() {
        let (budget, claims, _) = claims::<13>(200);
        let slots = claims.each_ref().map(|claim| claim.take(10).unwrap());
        assert_eq!(slots[..3], [Some(8), Some(2), Some(1)]);
        assert_eq!((slots[11], slots[12], budget.state.lock().used), (Some(1), None, 200));
        drop(claims);
        assert!(budget.state.lock().used == 0 && !budget.is_contended());
    }

    #[test]
    fn waiters_wake_the_holders_and_are_served_in_order() {
        let (_, [holder, large, small], woken) = claims(100);
        assert_eq!(holder.take(60).unwrap(), Some(1));
        assert_eq!([large.take(50).unwrap(), small.take(10).unwrap()], [None, None]);
        drop(holder);
        assert_eq!([small.take(10).unwrap(), large.take(50).unwrap()], [None, Some(1)]);
        assert_eq!((small.take(10).unwrap(), &woken.lock()[..]), (Some(1), &[0, 1, 2][..]));
    }

    #[test]
    fn a_receive_beyond_the_bound_names_the_setting() {
        let (_, [claim], _) = claims(100);
        assert!(claim.take(101).unwrap_err().to_string().ends_with("NCCL_KEEL_MAX_STAGING_BYTES"));
    }
}
