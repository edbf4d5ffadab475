//! The peers that this process knows.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use mio::Token;
use parking_lot::Mutex;

use super::ProcessKey;
use super::connect_handle::is_same_host;
use super::message::Identity;
use super::peer::Peer;
use super::refusal::AddressOwner;
use super::waker::Waker;
use crate::error::{Cause, Error, Result};
use crate::path::inventory::Inventory;
use crate::sys::interface;

/// How long a retired peer is kept. One that was only behind a firewall then still hears how its sessions ended, and a
/// `connect` to a dead one fails at once.
const FORGET_AFTER: Duration = Duration::from_secs(300);
/// The most retired peers that are kept, besides those that a session holds.
const MAX_RETIRED: usize = 256;

/// Every peer that this process knows, by key. Any thread may use it.
pub struct PeerTable {
    pub me: Identity,
    /// All of this host's addresses. They are listed once, since the event loop must not wait for `getifaddrs`.
    local_addresses: Vec<IpAddr>,
    pub waker: Arc<Waker>,
    /// The number of links that were dropped because they showed no key, or broke the protocol.
    pub links_dropped: AtomicU64,
    entries: Mutex<Entries>,
}

/// The maps are trees, which give their memory back as they shrink.
struct Entries {
    /// Each has a link, or is being dialled.
    active: BTreeMap<ProcessKey, Arc<Peer>>,
    retired: BTreeMap<ProcessKey, Retired>,
    last_incarnation: u64,
    inventory: Arc<Inventory>,
}

/// A peer that is taken for gone.
struct Retired {
    peer: Arc<Peer>,
    since: Instant,
}

impl PeerTable {
    pub(super) fn new(me: Identity, waker: Waker, inventory: Inventory) -> Self {
        let entries = Mutex::new(Entries {
            active: BTreeMap::new(),
            retired: BTreeMap::new(),
            last_incarnation: 0,
            inventory: Arc::new(inventory),
        });
        Self {
            me,
            local_addresses: interface::local_addresses(),
            waker: Arc::new(waker),
            links_dropped: AtomicU64::new(0),
            entries,
        }
    }

    /// The active peer with this identity, which is added or reinstated if need be. Fails if it has been cut off.
    pub fn get_or_add(&self, identity: &Identity) -> Result<Arc<Peer>> {
        let mut entries = self.entries.lock();
        let death = entries.retired.get(&identity.key).and_then(|retired| retired.peer.death());
        if let Some(violation) = death.filter(|death| death.cause() == Cause::ProtocolViolation) {
            return Err(violation);
        }
        entries.reinstate(identity.key);
        let Entries { active, last_incarnation, inventory, .. } = &mut *entries;
        let peer = active.entry(identity.key).or_insert_with(|| {
            *last_incarnation += 1;
            let peer = Peer::new(identity, self.me.key, *last_incarnation, self.waker.clone());
            peer.publish(inventory);
            self.waker.wake_for(peer.key);
            Arc::new(peer)
        });
        Ok(peer.clone())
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

    /// Which host `ip` belongs to, which a peer on `peer_host` gave as its own.
    pub fn owner_of(&self, ip: IpAddr, peer_host: &str) -> AddressOwner {
        match self.local_addresses.contains(&ip) {
            true if is_same_host(&self.me.host, peer_host) => AddressOwner::ThisHostMaybeShared,
            true => AddressOwner::ThisHostOnly,
            false => AddressOwner::OtherHost,
        }
    }

    /// The peer for which the event loop was woken. It is reinstated if a session began just as it was retired.
    pub(super) fn get_for_sending(&self, key: ProcessKey) -> Option<Arc<Peer>> {
        let mut entries = self.entries.lock();
        if entries
            .retired
            .get(&key)
            .is_some_and(|Retired { peer, .. }| peer.death().is_none() && peer.has_unacked_session_messages())
        {
            entries.reinstate(key);
        }
        entries.active.get(&key).cloned()
    }

    /// Takes a peer off the active list. Returns the token of the link that it still had.
    pub(super) fn retire(&self, peer: &Arc<Peer>, death: Option<Error>, now: Instant) -> Option<Token> {
        let mut entries = self.entries.lock();
        entries.active.remove(&peer.key);
        entries.retired.insert(peer.key, Retired { peer: peer.clone(), since: now });
        peer.retire(death)
    }

    /// Removes and returns the retired peers that are too old or too many. Those that are owed no message go first.
    pub(super) fn forget_retired(&self, now: Instant) -> Vec<Arc<Peer>> {
        let retired = &mut self.entries.lock().retired;
        // Only this table hands a peer out, so under its lock one that nobody else holds stays so.
        let unused = retired.values().filter(|retired| Arc::strong_count(&retired.peer) == 1);
        let (mut gone, mut kept): (Vec<_>, Vec<_>) =
            unused.partition(|retired| now >= retired.since + FORGET_AFTER);
        if let Some(excess @ 1..) = kept.len().checked_sub(MAX_RETIRED) {
            kept.sort_by_cached_key(|Retired { peer, since }| (peer.has_unacked_session_messages(), *since));
            gone.extend(&kept[..excess]);
        }
        let gone: Vec<_> = gone.into_iter().map(|retired| retired.peer.clone()).collect();
        for peer in &gone {
            retired.remove(&peer.key);
        }
        gone
    }

    /// Counts and logs a link that was dropped for what it sent, or failed to send.
    pub(super) fn note_dropped_link(&self, from: impl Display, why: impl Display) {
        let count = self.links_dropped.fetch_add(1, Relaxed) + 1;
        // A port scanner must not flood the job's log.
        if count <= 16 || count.is_power_of_two() {
            log::info!("dropped a control link from {from}: {why} ({count} dropped so far)");
        }
    }
}

impl Entries {
    fn reinstate(&mut self, key: ProcessKey) {
        if let Some(Retired { peer, .. }) = self.retired.remove(&key) {
            peer.reinstate();
            // It may have changed meanwhile.
            peer.publish(&self.inventory);
            self.active.insert(key, peer);
        }
    }
}
