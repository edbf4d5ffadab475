//! The peers that this process knows.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use mio::{Token, Waker};
use parking_lot::Mutex;

use super::ProcessKey;
use super::message::{Identity, Message};
use super::peer::Peer;
use crate::error::Error;
use crate::path::inventory::Inventory;
use crate::sys::interface;

/// Beyond this, the peer that was retired first is forgotten for good.
const MAX_RETIRED: usize = 16_384;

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

pub struct PeerTable {
    pub me: Identity,
    /// All of this host's, listed once at the start, since the service thread must not wait for that.
    pub(super) local_addresses: Vec<IpAddr>,
    pub bell: Arc<Bell>,
    /// Links that were dropped because they showed no key, or broke the protocol.
    pub links_dropped: AtomicU64,
    entries: Mutex<Entries>,
}

struct Entries {
    living: HashMap<ProcessKey, Arc<Peer>>,
    /// Taken for gone, and since when. One that was only behind a firewall comes back.
    retired: HashMap<ProcessKey, (Arc<Peer>, Instant)>,
    /// Their channels' sequence numbers are forgotten, so they cannot come back.
    buried: HashSet<ProcessKey>,
    inventory: Inventory,
}

impl PeerTable {
    pub(super) fn new(me: Identity, waker: Waker, inventory: Inventory) -> Self {
        let bell = Arc::new(Bell { waker, rung_for: Mutex::default() });
        let entries = Mutex::new(Entries {
            living: HashMap::new(),
            retired: HashMap::new(),
            buried: HashSet::new(),
            inventory,
        });
        Self {
            me,
            local_addresses: interface::local_addresses(),
            bell,
            links_dropped: AtomicU64::new(0),
            entries,
        }
    }

    /// `None` if it has been forgotten for good.
    pub fn meet(&self, identity: &Identity) -> Option<Arc<Peer>> {
        let mut entries = self.entries.lock();
        entries.reinstate(identity.key);
        let Entries { living, buried, inventory, .. } = &mut *entries;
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

    pub fn get(&self, key: ProcessKey) -> Option<Arc<Peer>> {
        self.entries.lock().living.get(&key).cloned()
    }

    /// The peer that has mail. A session may have been made just as it was retired for having none.
    pub(super) fn addressee(&self, key: ProcessKey) -> Option<Arc<Peer>> {
        let mut entries = self.entries.lock();
        if entries
            .retired
            .get(&key)
            .is_some_and(|(peer, _)| peer.death().is_none() && peer.has_session_mail())
        {
            entries.reinstate(key);
        }
        entries.living.get(&key).cloned()
    }

    /// Takes a peer off the list until it is met again. Returns the token of the link that it still had.
    pub(super) fn retire(&self, peer: &Arc<Peer>, death: Option<Error>, now: Instant) -> Option<Token> {
        let mut entries = self.entries.lock();
        if entries.retired.len() == MAX_RETIRED
            && let Some(&oldest) =
                entries.retired.iter().min_by_key(|(_, (_, since))| *since).map(|(key, _)| key)
        {
            entries.mark_dead(oldest);
        }
        entries.living.remove(&peer.key);
        entries.retired.insert(peer.key, (peer.clone(), now));
        peer.retire(death)
    }

    pub(super) fn mark_dead(&self, peer: ProcessKey) {
        self.entries.lock().mark_dead(peer);
    }
}

impl Entries {
    fn reinstate(&mut self, key: ProcessKey) {
        if let Some((peer, _)) = self.retired.remove(&key) {
            peer.reinstate();
            // It may have changed meanwhile.
            peer.send(Message::Inventory(self.inventory.clone()));
            self.living.insert(key, peer);
        }
    }

    fn mark_dead(&mut self, key: ProcessKey) {
        if self.retired.remove(&key).is_some_and(|(peer, _)| peer.has_had_link()) {
            self.buried.insert(key);
        }
    }
}
