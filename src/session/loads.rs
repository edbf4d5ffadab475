//! For each NIC that NCCL chose: how many connections and peers have lately been busy, and what all have carried.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Session;
use crate::comm::TickResult;
use crate::control::ProcessKey;
use crate::path::spread::{Load, MANY};

/// A count stands for this long, unless a higher one comes. A tick sees only what has a request open just then.
const LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Loads(Mutex<FxHashMap<usize, NicLoad>>);

/// Counts are by role.
#[derive(Default)]
struct NicLoad {
    /// The most connections and their peers, and when they were counted.
    peak: Option<(usize, usize, Instant)>,
    bulk_senders: Option<(usize, Instant)>,
    /// The sum of its sessions' `bytes_at_tick`.
    bytes: [u64; 2],
}

/// One tick's count.
#[derive(Default)]
pub struct Census(FxHashMap<usize, Count>);

#[derive(Default)]
struct Count {
    connections: [usize; 2],
    peers: FxHashSet<ProcessKey>,
    bulk_senders: usize,
    new_bytes: [u64; 2],
}

fn chosen_nic(session: &Session) -> usize {
    session.device.members[0].index
}

impl Census {
    /// `bytes` is all that the session has carried.
    pub fn add(&mut self, session: &Session, tick: &TickResult, bytes: u64) {
        let is_busy = !tick.is_at_rest;
        let (count, role) = (self.0.entry(chosen_nic(session)).or_default(), session.role as usize);
        count.new_bytes[role] += bytes - session.bytes_at_tick.swap(bytes, Relaxed);
        count.connections[role] += usize::from(is_busy);
        count.bulk_senders += usize::from(tick.sends_bulk);
        if is_busy && count.peers.len() < MANY {
            count.peers.insert(session.peer.key);
        }
    }
}

impl Loads {
    pub fn update(&self, census: Census, now: Instant) {
        let mut loads = self.0.lock();
        for load in loads.values_mut() {
            load.peak.take_if(|(.., counted)| now >= *counted + LIFETIME);
            load.bulk_senders.take_if(|(_, counted)| now >= *counted + LIFETIME);
        }
        for (nic, Count { connections: by_role, peers, bulk_senders, new_bytes }) in census.0 {
            let (load, connections) = (loads.entry(nic).or_default(), by_role[0].max(by_role[1]));
            load.bytes.iter_mut().zip(new_bytes).for_each(|(sum, new)| *sum = sum.wrapping_add(new));
            load.bulk_senders = load.bulk_senders.max(Some((bulk_senders, now)));
            if load.peak.is_none_or(|(peak, ..)| peak <= connections) {
                load.peak = Some((connections, peers.len(), now));
            }
        }
    }

    /// Takes a session that is reaped out of the sums.
    pub fn forget(&self, session: &Session) {
        let mut loads = self.0.lock();
        let sum = &mut loads.entry(chosen_nic(session)).or_default().bytes[session.role as usize];
        // Its last bytes may be in a census that is still to be added.
        *sum = sum.wrapping_sub(session.bytes_at_tick.load(Relaxed));
    }

    /// That of the NIC which NCCL chose for the session.
    pub fn beside(&self, session: &Session) -> Load {
        let loads = self.0.lock();
        let Some(load) = loads.get(&chosen_nic(session)) else { return Load::default() };
        let (connections, peers) = load.peak.map_or((0, 0), |(connections, peers, _)| (connections, peers));
        let is_minor = session.bytes_at_tick.load(Relaxed) < load.bytes[session.role as usize] / MANY as u64;
        Load { connections, peers, bulk_senders: load.bulk_senders.map_or(0, |(count, _)| count), is_minor }
    }
}
