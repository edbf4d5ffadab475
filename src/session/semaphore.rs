//! Bounds how many handshakes run at once. The rest wait in line, and are woken when their turn comes.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

/// Hands over the turn, or hands it back if the waiter no longer wants it.
type Waiter = Box<dyn FnOnce(Permit) -> Option<Permit> + Send>;

pub struct Semaphore(Mutex<Line>);

struct Line {
    free: u64,
    waiting: VecDeque<Waiter>,
}

impl Semaphore {
    pub fn new(turns: u64) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Line { free: turns, waiting: VecDeque::new() })))
    }

    pub fn enter(self: &Arc<Self>, waiter: impl FnOnce(Permit) -> Option<Permit> + Send + 'static) {
        let mut line = self.0.lock();
        if line.free == 0 {
            line.waiting.push_back(Box::new(waiter));
            return;
        }
        line.free -= 1;
        drop(line);
        waiter(Permit(Some(self.clone())));
    }

    pub fn waiting(&self) -> usize {
        self.0.lock().waiting.len()
    }

    fn next_waiter(&self) -> Option<Waiter> {
        let mut line = self.0.lock();
        let waiter = line.waiting.pop_front();
        line.free += u64::from(waiter.is_none());
        waiter
    }
}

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
    fn turns_go_in_order_and_past_those_who_left() {
        let semaphore = Semaphore::new(1);
        let (grant, granted) = std::sync::mpsc::channel();
        for number in 0..100_000 {
            let grant = grant.clone();
            semaphore.enter(move |turn| match number {
                0 | 99_999 => grant.send((number, turn)).err().map(|unsent| unsent.0.1),
                _ => Some(turn),
            });
        }
        let (first, turn) = granted.try_recv().unwrap();
        assert!(first == 0 && granted.try_recv().is_err());
        drop(turn);
        assert_eq!(granted.try_recv().unwrap().0, 99_999);
        assert_eq!((semaphore.waiting(), semaphore.0.lock().free), (0, 1));
    }
}
