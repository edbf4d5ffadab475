//! The peers that this process knows.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use mio::Token;
use parking_lot::Mutex;

use super::ProcessKey;
use super::message::Identity;
use super::peer::Peer;
use super::waker::Waker;
use crate::error::Error;
use crate::path::inventory::Inventory;
use crate::sys::interface;

/// Beyond this, the peer that was retired first is forgotten for good.
const MAX_RETIRED: usize = 16_384;

/// Every peer that this process knows, by key. Any thread may use it.
pub struct PeerTable {
    pub me: Identity,
    /// All of this host's addresses. They are listed once, since the event loop must not wait for `getifaddrs`.
    pub(super) local_addresses: Vec<IpAddr>,
    pub bell: Arc<Waker>,
    /// The number of links that were dropped because they showed no key, or broke the protocol.
    pub links_dropped: AtomicU64,
    entries: Mutex<Entries>,
}

struct Entries {
    active: HashMap<ProcessKey, Arc<Peer>>,
    /// Taken for gone, and since when. One that was only behind a firewall comes back.
    retired: HashMap<ProcessKey, (Arc<Peer>, Instant)>,
    /// Their channels' sequence numbers are forgotten, so they cannot come back.
    dead: HashSet<ProcessKey>,
    inventory: Arc<Inventory>,
}

impl PeerTable {
    pub(super) fn new(me: Identity, waker: Waker, inventory: Inventory) -> Self {
        let entries = Mutex::new(Entries {
            active: HashMap::new(),
            retired: HashMap::new(),
            dead: HashSet::new(),
            inventory: Arc::new(inventory),
        });
        Self {
            me,
            local_addresses: interface::local_addresses(),
            bell: Arc::new(waker),
            links_dropped: AtomicU64::new(0),
            entries,
        }
    }

    /// The active peer with this identity, which is added or reinstated if need be. `None` if it is dead for good.
    pub fn meet(&self, identity: &Identity) -> Option<Arc<Peer>> {
        let mut entries = self.entries.lock();
        entries.reinstate(identity.key);
        let Entries { active, dead, inventory, .. } = &mut *entries;
        if dead.contains(&identity.key) {
            return None;
        }
        let peer = active.entry(identity.key).or_insert_with(|| {
            let peer = Peer::new(identity, identity.key == self.me.key, self.bell.clone());
            peer.publish(inventory);
            self.bell.wake_for(peer.key);
            Arc::new(peer)
        });
        Some(peer.clone())
    }

    /// Tells every peer that the NICs have changed.
    pub fn publish(&self, inventory: &Inventory) {
        let mut entries = self.entries.lock();
        entries.inventory = Arc::new(inventory.clone());
        for peer in entries.active.values() {
            peer.publish(&entries.inventory);
        }
    }

    pub fn peers(&self) -> Vec<Arc<Peer>> {
        self.entries.lock().active.values().cloned().collect()
    }

    pub fn get(&self, key: ProcessKey) -> Option<Arc<Peer>> {
        self.entries.lock().active.get(&key).cloned()
    }

    /// The peer for which the event loop was woken. It is reinstated if a session began just as it was retired.
    pub(super) fn get_for_sending(&self, key: ProcessKey) -> Option<Arc<Peer>> {
        let mut entries = self.entries.lock();
        if entries
            .retired
            .get(&key)
            .is_some_and(|(peer, _)| peer.death().is_none() && peer.has_unacked_session_messages())
        {
            entries.reinstate(key);
        }
        entries.active.get(&key).cloned()
    }

    /// Takes a peer off the active list. Returns the token of the link that it still had.
    pub(super) fn retire(&self, peer: &Arc<Peer>, death: Option<Error>, now: Instant) -> Option<Token> {
        let mut entries = self.entries.lock();
        if entries.retired.len() == MAX_RETIRED
            && let Some(&oldest) =
                entries.retired.iter().min_by_key(|(_, (_, since))| *since).map(|(key, _)| key)
        {
            entries.mark_dead(oldest);
        }
        entries.active.remove(&peer.key);
        entries.retired.insert(peer.key, (peer.clone(), now));
        peer.retire(death)
    }

    /// Counts and logs a link that was dropped for what it sent, or failed to send.
    pub(super) fn note_dropped_link(&self, from: impl Display, why: impl Display) {
        let count = self.links_dropped.fetch_add(1, Relaxed) + 1;
        // A port scanner must not flood the job's log.
        if count <= 16 || count.is_power_of_two() {
            log::info!("dropped a control link from {from}: {why} ({count} dropped so far)");
        }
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
            peer.publish(&self.inventory);
            self.active.insert(key, peer);
        }
    }

    fn mark_dead(&mut self, key: ProcessKey) {
        if self.retired.remove(&key).is_some_and(|(peer, _)| peer.has_had_link()) {
            self.dead.insert(key);
        }
    }
}
