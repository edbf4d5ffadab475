//! The peers that this process knows.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use mio::Waker;
use parking_lot::Mutex;

use super::message::{Identity, Message};
use super::peer::Peer;
use crate::path::inventory::Inventory;
use crate::session::ProcessKey;

/// Tells the service thread that a peer without a link has mail.
pub struct Bell {
    waker: Waker,
    rung_for: Mutex<HashSet<ProcessKey>>,
}

impl Bell {
    pub(super) fn ring(&self, peer: ProcessKey) {
        if self.rung_for.lock().insert(peer) {
            self.wake();
        }
    }

    pub fn wake(&self) {
        // Should this fail, the thread still wakes for its next tick.
        let _ = self.waker.wake();
    }

    pub(super) fn take(&self) -> HashSet<ProcessKey> {
        std::mem::take(&mut self.rung_for.lock())
    }
}

pub struct Directory {
    pub me: Identity,
    pub bell: Arc<Bell>,
    /// Links that were dropped because they showed no key, or broke the protocol.
    pub strangers_dropped: AtomicU64,
    entries: Mutex<Entries>,
}

struct Entries {
    living: HashMap<ProcessKey, Arc<Peer>>,
    /// Their channels' sequence numbers are forgotten, so they cannot come back.
    buried: HashSet<ProcessKey>,
    inventory: Inventory,
}

impl Directory {
    pub(super) fn new(me: Identity, waker: Waker, inventory: Inventory) -> Self {
        let bell = Arc::new(Bell { waker, rung_for: Mutex::default() });
        let entries = Mutex::new(Entries { living: HashMap::new(), buried: HashSet::new(), inventory });
        Self { me, bell, strangers_dropped: AtomicU64::new(0), entries }
    }

    /// `None` if it is known to have died.
    pub fn meet(&self, identity: &Identity) -> Option<Arc<Peer>> {
        let Entries { living, buried, inventory } = &mut *self.entries.lock();
        if buried.contains(&identity.key) {
            return None;
        }
        let peer = living.entry(identity.key).or_insert_with(|| {
            let peer = Peer::new(identity, identity.key == self.me.key, self.bell.clone());
            peer.send(Message::Inventory(inventory.clone()));
            Arc::new(peer)
        });
        Some(peer.clone())
    }

    pub fn publish(&self, inventory: &Inventory) {
        let mut entries = self.entries.lock();
        entries.inventory = inventory.clone();
        entries.living.values().for_each(|peer| peer.send(Message::Inventory(inventory.clone())));
    }

    pub fn peers(&self) -> Vec<Arc<Peer>> {
        self.entries.lock().living.values().cloned().collect()
    }

    pub(super) fn get(&self, key: ProcessKey) -> Option<Arc<Peer>> {
        self.entries.lock().living.get(&key).cloned()
    }

    pub(super) fn remove(&self, peer: &Peer) {
        let mut entries = self.entries.lock();
        entries.living.remove(&peer.key);
        if peer.generation() > 0 {
            entries.buried.insert(peer.key);
        }
    }
}
