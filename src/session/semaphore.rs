//! Bounds how many handshakes run at once. The rest are queued, and are called back with a permit in order.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

/// Takes a permit, or returns it if it is no longer wanted.
type Waiter = Box<dyn FnOnce(Permit) -> Option<Permit> + Send>;

pub struct Semaphore(Mutex<State>);

struct State {
    free: u64,
    waiting: VecDeque<Waiter>,
}

impl Semaphore {
    pub fn new(permits: u64) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { free: permits, waiting: VecDeque::new() })))
    }

    /// Calls `waiter` with a permit, at once or when one is free. Never blocks.
    pub fn acquire(self: &Arc<Self>, waiter: impl FnOnce(Permit) -> Option<Permit> + Send + 'static) {
        let mut state = self.0.lock();
        if state.free == 0 {
            state.waiting.push_back(Box::new(waiter));
            return;
        }
        state.free -= 1;
        drop(state);
        waiter(Permit(Some(self.clone())));
    }

    pub fn waiting(&self) -> usize {
        self.0.lock().waiting.len()
    }

    fn next_waiter(&self) -> Option<Waiter> {
        let mut state = self.0.lock();
        let waiter = state.waiting.pop_front();
        state.free += u64::from(waiter.is_none());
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
            semaphore.acquire(move |permit| match number {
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
}
