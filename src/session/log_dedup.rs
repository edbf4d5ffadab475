//! A fault hits every session with a peer. The log needs to hear it from one of them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use log::Level;
use parking_lot::Mutex;

use super::Session;
use crate::control::ProcessKey;

const SAME_EVENT_WITHIN: Duration = Duration::from_secs(2);
/// Topics hold addresses and reasons, which a failing fabric can vary without end.
const MOST_TOPICS_PER_PEER: usize = 256;

/// For each topic, the session that last spoke of it, and when.
type Topics = HashMap<String, (u64, Instant)>;

#[derive(Default)]
pub struct LogDedup(Mutex<HashMap<ProcessKey, Topics>>);

impl LogDedup {
    pub fn is_first(&self, peer: ProcessKey, topic: &str) -> bool {
        self.mention(peer, 0, topic).is_none()
    }

    fn mention(&self, peer: ProcessKey, session: u64, topic: &str) -> Option<(u64, Instant)> {
        let mut peers = self.0.lock();
        let topics = peers.entry(peer).or_default();
        if topics.len() == MOST_TOPICS_PER_PEER {
            topics.clear();
        }
        topics.insert(topic.to_owned(), (session, Instant::now()))
    }

    pub fn forget(&self, peer: ProcessKey) {
        self.0.lock().remove(&peer);
    }
}

impl Session {
    /// A warning, unless another session has just said the same.
    pub(crate) fn level_of(&self, topic: &str) -> Level {
        match self.service.mentions.mention(self.peer.key, self.id, topic) {
            Some((other, at)) if other != self.id && at.elapsed() < SAME_EVENT_WITHIN => Level::Info,
            _ => Level::Warn,
        }
    }
}
