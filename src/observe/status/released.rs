//! The status document with the fields of the first release. Callers may build it whole, so it can gain none.

use serde::{Deserialize, Serialize};

use super::{Fault, LeakCounts, Limits, Nic, Objects, Peer, Session};
use crate::observe::counters::Counters;

/// A part of [`super::Status`], which explains the fields.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    pub version: u32,
    pub host: String,
    pub pid: u32,
    pub name: String,
    pub id: String,
    pub rank: Option<u32>,
    pub command: String,
    pub time_ns: u64,
    pub step: Option<u64>,
    pub counters: Counters,
    pub objects: Objects,
    pub leaked: LeakCounts,
    pub sessions: Vec<Session>,
    pub failed_sessions: Vec<Session>,
    pub peers: Vec<Peer>,
    pub dead_peers: Vec<Peer>,
    pub nics: Vec<Nic>,
    pub limits: Option<Limits>,
    pub listeners: usize,
    pub handshakes_waiting: usize,
    pub links_dropped: u64,
    pub journal_records_dropped: u64,
    pub events_dropped: u64,
    pub tracing: bool,
    pub recent_faults: Vec<Fault>,
}

impl Process {
    pub fn all_peers(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().chain(&self.dead_peers)
    }
}
