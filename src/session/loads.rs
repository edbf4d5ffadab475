//! How many connections and peers have lately been busy, for each NIC that NCCL chose.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Session;
use crate::control::ProcessKey;
use crate::path::spread::{Load, MANY};

/// A count stands for this long, unless a higher one comes. A tick sees only what has a request open just then.
const LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Loads(Mutex<FxHashMap<usize, (Load, Instant)>>);

/// One tick's count.
#[derive(Default)]
pub struct Census(FxHashMap<usize, (usize, FxHashSet<ProcessKey>)>);

fn chosen_nic(session: &Session) -> usize {
    session.device.members[0].index
}

impl Census {
    pub fn add_busy(&mut self, session: &Session) {
        let (connections, peers) = self.0.entry(chosen_nic(session)).or_default();
        *connections += 1;
        if peers.len() < MANY {
            peers.insert(session.peer.key);
        }
    }
}

impl Loads {
    pub fn update(&self, census: Census, now: Instant) {
        let mut loads = self.0.lock();
        loads.retain(|_, (_, counted)| now < *counted + LIFETIME);
        for (nic, (connections, peers)) in census.0 {
            if loads.get(&nic).is_none_or(|(load, _)| load.connections <= connections) {
                loads.insert(nic, (Load { connections, peers: peers.len() }, now));
            }
        }
    }

    /// That of the NIC which NCCL chose for the session.
    pub fn beside(&self, session: &Session) -> Load {
        self.0.lock().get(&chosen_nic(session)).map_or_else(Load::default, |&(load, _)| load)
    }
}
