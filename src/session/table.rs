//! The sessions that hold anything.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::{Outcome, Session};
use crate::control::ProcessKey;
use crate::monitor::snapshot;
use crate::observe::status;
use crate::transfer::Role;

const MOST_FAILED: usize = 32;

/// The peer, our role, and the sender's number for the session.
pub type Key = (ProcessKey, bool, u64);

pub fn key(peer: ProcessKey, role: Role, number: u64) -> Key {
    (peer, role == Role::Sender, number)
}

#[derive(Default)]
pub struct Table {
    sessions: Mutex<BTreeMap<Key, Arc<Session>>>,
    /// An abort closes every comm, and would take the first cause with it.
    failed: Mutex<Vec<status::Session>>,
    last_id: AtomicU64,
}

impl Table {
    pub fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    pub fn insert(&self, session: &Arc<Session>) {
        self.sessions.lock().insert(session.key(), session.clone());
        self.failed.lock().clear();
    }

    /// For a session that leaves the table.
    pub fn remember_if_failed(&self, session: &Session) {
        let has_failed = match &session.status.lock().end {
            Some((Outcome::PeerClosed, error)) => error.is_logged(),
            end => matches!(end, Some((Outcome::Failed, _))),
        };
        if has_failed {
            let (described, mut failed) = (snapshot::of_session(session), self.failed.lock());
            failed.push(described);
            failed.sort_by_key(|session| session.ended_ns);
            let mut peers = HashSet::new();
            failed.retain(|session| peers.len() < MOST_FAILED && peers.insert(session.peer_id.clone()));
        }
    }

    pub fn failed(&self) -> Vec<status::Session> {
        self.failed.lock().clone()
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
