//! The sessions that hold anything.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Session;
use crate::session::{ProcessKey, Role};

/// The peer, our role, and the sender's number for the session.
pub type Key = (ProcessKey, bool, u64);

pub fn key(peer: ProcessKey, role: Role, number: u64) -> Key {
    (peer, role == Role::Sender, number)
}

#[derive(Default)]
pub struct Table {
    sessions: Mutex<BTreeMap<Key, Arc<Session>>>,
    last_id: AtomicU64,
}

impl Table {
    pub fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    pub fn insert(&self, session: &Arc<Session>) {
        self.sessions.lock().insert(session.key(), session.clone());
    }

    pub fn remove(&self, key: Key) -> Option<Arc<Session>> {
        self.sessions.lock().remove(&key)
    }

    pub fn get(&self, key: Key) -> Option<Arc<Session>> {
        self.sessions.lock().get(&key).cloned()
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
