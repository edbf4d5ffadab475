//! Asks a peer's NICs whether it lives, while TCP cannot tell.

use std::collections::HashMap;
use std::sync::Arc;

use crate::comm::{Comm, ProgressMark};
use crate::session::Session;

/// The sessions that sent a keepalive in the last round, each with its progress at that time.
#[derive(Default)]
pub struct Keepalives(HashMap<u64, ProgressMark>);

impl Keepalives {
    /// Sends a round, and returns whether a session has made progress since the last. One is enough, so the rest are
    /// left idle.
    pub fn send(&mut self, sessions: &[Arc<Session>]) -> bool {
        let before = std::mem::take(&mut self.0);
        sessions.iter().any(|session| {
            let Ok(Some(progress)) = session.with_comm(Comm::send_keepalive) else { return false };
            self.0.insert(session.id, progress);
            before.get(&session.id).is_some_and(|&before| before != progress)
        })
    }
}
