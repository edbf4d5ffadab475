//! The sessions that hold anything.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Session;
use super::loads::Loads;
use crate::control::ProcessKey;
use crate::transfer::Role;

/// The peer, whether this end sends, and the sender's number for the session.
type Key = (ProcessKey, bool, u64);

fn key(peer: ProcessKey, role: Role, number: u64) -> Key {
    (peer, role == Role::Sender, number)
}

#[derive(Default)]
pub struct SessionTable {
    sessions: Mutex<BTreeMap<Key, Arc<Session>>>,
    last_id: AtomicU64,
    pub loads: Loads,
}

impl SessionTable {
    pub(super) fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    pub(super) fn insert(&self, session: &Arc<Session>) {
        self.sessions.lock().insert(key(session.peer.key, session.role, session.number), session.clone());
    }

    pub(super) fn remove(&self, session: &Session) -> Option<Arc<Session>> {
        self.loads.forget(session);
        self.sessions.lock().remove(&key(session.peer.key, session.role, session.number))
    }

    pub fn get(&self, peer: ProcessKey, role: Role, number: u64) -> Option<Arc<Session>> {
        self.sessions.lock().get(&key(peer, role, number)).cloned()
    }

    pub fn count(&self) -> usize {
        self.sessions.lock().len()
    }

    pub fn all(&self) -> Vec<Arc<Session>> {
        self.sessions.lock().values().cloned().collect()
    }

    pub fn with_peer(&self, peer: ProcessKey) -> Vec<Arc<Session>> {
        let sessions = self.sessions.lock();
        sessions
            .range((peer, false, 0)..=(peer, true, u64::MAX))
            .map(|(_, session)| session.clone())
            .collect()
    }
}
