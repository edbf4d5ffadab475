//! Bounds how many handshakes run at once. The rest are queued by peer, and the peers take turns.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::control::ProcessKey;

/// Takes a permit, or returns it if it is no longer wanted.
type Waiter = Box<dyn FnOnce(Permit) -> Option<Permit> + Send>;

pub struct Semaphore(Mutex<State>);

#[derive(Default)]
struct State {
    free: u64,
    waiting: HashMap<ProcessKey, VecDeque<Waiter>>,
    /// The keys of `waiting`, next first.
    turns: VecDeque<ProcessKey>,
}

impl Semaphore {
    pub fn new(permits: u64) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { free: permits, ..State::default() })))
    }

    /// Calls `waiter` with a permit, at once or when one is free. Never blocks.
    pub fn acquire(
        self: &Arc<Self>,
        peer: ProcessKey,
        waiter: impl FnOnce(Permit) -> Option<Permit> + Send + 'static,
    ) {
        let mut state = self.0.lock();
        if state.free == 0 {
            if !state.waiting.contains_key(&peer) {
                state.turns.push_back(peer);
            }
            return state.waiting.entry(peer).or_default().push_back(Box::new(waiter));
        }
        state.free -= 1;
        drop(state);
        waiter(Permit(Some(self.clone())));
    }

    pub fn waiting(&self) -> usize {
        self.0.lock().waiting.values().map(VecDeque::len).sum()
    }

    fn next_waiter(&self) -> Option<Waiter> {
        let mut state = self.0.lock();
        let Some(peer) = state.turns.pop_front() else {
            *state = State { free: state.free + 1, ..State::default() };
            return None;
        };
        let waiters = state.waiting.get_mut(&peer)?;
        let waiter = waiters.pop_front();
        if waiters.is_empty() {
            state.waiting.remove(&peer);
        } else {
            state.turns.push_back(peer);
        }
        waiter
    }
}

/// Goes to the next waiter when it is dropped.
pub struct Permit(Option<Arc<Semaphore>>);

impl Drop for Permit {
    fn drop(&mut self) {
        // A loop, as thousands of waiters may have been cancelled together.
        while let Some(semaphore) = self.0.take() {
            let Some(waiter) = semaphore.next_waiter() else { return };
            self.0 = waiter(Permit(Some(semaphore))).and_then(|mut unwanted| unwanted.0.take());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn permits_go_in_order_and_skip_cancelled_waiters() {
        let semaphore = Semaphore::new(1);
        let (grant, granted) = std::sync::mpsc::channel();
        for number in 0..100_000 {
            let grant = grant.clone();
            semaphore.acquire(ProcessKey(1), move |permit| match number {
                0 | 99_999 => grant.send((number, permit)).err().map(|unsent| unsent.0.1),
                _ => Some(permit),
            });
        }
        let (first, permit) = granted.try_recv().unwrap();
        assert!(first == 0 && granted.try_recv().is_err());
        drop(permit);
        assert_eq!(granted.try_recv().unwrap().0, 99_999);
        assert_eq!((semaphore.waiting(), semaphore.0.lock().free), (0, 1));
    }

    #[test]
    fn peers_take_turns() {
        let semaphore = Semaphore::new(1);
        let (grant, granted) = std::sync::mpsc::channel();
        for peer in [1, 1, 1, 1, 2, 2, 3] {
            let grant = grant.clone();
            semaphore.acquire(ProcessKey(peer), move |permit| {
                grant.send((peer, permit)).err().map(|unsent| unsent.0.1)
            });
        }
        assert_eq!(granted.try_iter().map(|(peer, _)| peer).collect::<Vec<_>>(), [1, 1, 2, 3, 1, 2, 1]);
    }
}
