//! How other threads wake the event loop.

use std::collections::HashSet;

use parking_lot::Mutex;

use super::ProcessKey;

/// Wakes the event loop, and tells it which peers need a TCP link.
pub struct Waker {
    waker: mio::Waker,
    peers: Mutex<HashSet<ProcessKey>>,
}

impl Waker {
    pub(super) fn new(waker: mio::Waker) -> Self {
        Self { waker, peers: Mutex::default() }
    }

    pub fn wake(&self) {
        // Should this fail, the event loop still wakes for its next tick.
        let _ = self.waker.wake();
    }

    pub(super) fn wake_for(&self, peer: ProcessKey) {
        if self.peers.lock().insert(peer) {
            self.wake();
        }
    }

    pub(super) fn take_peers(&self) -> HashSet<ProcessKey> {
        std::mem::take(&mut self.peers.lock())
    }
}
