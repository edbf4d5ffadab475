//! The analysis, on made-up jobs.

mod endings;
mod rails;
mod waits;

use keel::error::{Cause, End};
use keel::observe::status::{Nic, Peer, Rail, Session, Status};

use super::process_index::NS_PER_MS;
use super::root::{Kind, Root};
use super::verdict::{Thresholds, Verdict, judge};
use crate::document::{Connection, Document, Silent};

const NOW_NS: u64 = 1_000_000 * NS_PER_MS;
const LONG_MS: u64 = 30_000;
const FAST: u64 = 40_000_000_000;

/// A job with one rank on each host.
#[derive(Clone)]
struct Job(Vec<Document>);

fn name(rank: usize) -> String {
    format!("host{rank} pid 1")
}

fn id(rank: usize) -> String {
    format!("id{rank}")
}

impl Job {
    fn of(ranks: usize) -> Self {
        let nic = |name: &str| Nic { name: name.into(), is_up: true, speed_mbps: 400_000, ..Nic::default() };
        let document = |rank| {
            let status = Status {
                name: name(rank),
                id: id(rank),
                rank: Some(rank as u32),
                time_ns: NOW_NS,
                nics: vec![nic("nic0").into(), nic("nic1").into()],
                ..Status::default()
            };
            Document { host: format!("host{rank}"), time_ns: NOW_NS, ..Document::of(status) }
        };
        Self((0..ranks).map(document).collect())
    }

    fn ring(ranks: usize) -> Self {
        let mut job = Self::of(ranks);
        (0..ranks).for_each(|rank| job.connect(rank, (rank + 1) % ranks));
        job
    }

    /// A ring in which all but the `idle` ranks wait for the one before.
    fn waiting_ring(ranks: usize, idle: &[usize]) -> Self {
        let mut job = Self::ring(ranks);
        (0..ranks)
            .filter(|rank| !idle.contains(rank))
            .for_each(|rank| job.wait_for_data(rank, (rank + ranks - 1) % ranks));
        job
    }

    fn connect(&mut self, from: usize, to: usize) {
        let number = self.process(from).sessions.len() as u64;
        for (own, peer, role) in [(from, to, "sender"), (to, from, "receiver")] {
            let inner = Session {
                number,
                role: role.into(),
                peer: name(peer),
                peer_id: id(peer),
                peer_rank: Some(peer as u32),
                state: "running".into(),
                rails: vec![Rail { nic: "nic0".into(), peer_nic: "nic0".into(), ..Rail::default() }],
                ..Session::default()
            };
            self.process(own).sessions.push(Connection { inner, ..Connection::default() });
        }
    }

    fn process(&mut self, rank: usize) -> &mut Status {
        &mut self.0[rank].processes[0].status
    }

    fn end(&mut self, rank: usize, role: &str, peer: usize) -> &mut Connection {
        let mut sessions = self.process(rank).sessions.iter_mut();
        sessions.find(|session| session.role == role && session.peer_id == id(peer)).unwrap()
    }

    fn wait(&mut self, rank: usize, role: &str, peer: usize, what: &str) -> &mut Connection {
        let session = self.end(rank, role, peer);
        (session.waiting_for, session.waiting_ms) = (Some(what.into()), LONG_MS);
        session
    }

    fn wait_for_data(&mut self, rank: usize, sender: usize) {
        self.wait(rank, "receiver", sender, "data");
    }

    fn reports_peer(&mut self, rank: usize, peer: usize, standing: &str) {
        let peer = Peer { name: name(peer), id: id(peer), standing: standing.into(), ..Peer::default() };
        self.process(rank).peers.push(peer);
    }

    fn remove(&mut self, rank: usize) {
        self.0[rank] = Document::default();
    }

    fn stop(&mut self, rank: usize) {
        let Document { processes, stopped, .. } = &mut self.0[rank];
        let Status { name, id, rank, .. } = processes.remove(0).status;
        stopped.push(Silent { state: "stopped".into(), name, id, rank, ..Silent::default() });
    }

    fn shift(&mut self, rank: usize, ms: i64) {
        self.process(rank).time_ns = NOW_NS.saturating_add_signed(ms * NS_PER_MS as i64);
    }

    /// Ends a connection. With no error, the peer has closed it.
    fn fail(
        &mut self,
        rank: usize,
        role: &str,
        peer: usize,
        error: Option<(Cause, End)>,
        ago_ms: u64,
    ) -> &mut Connection {
        let session = self.end(rank, role, peer);
        (session.cause, session.end) = error.unzip();
        (session.error, session.ended_ns) =
            (error.map(|_| "any words".into()), Some(NOW_NS - ago_ms * NS_PER_MS));
        (session.waiting_for, session.has_failed_a_call) = (None, true);
        session
    }

    fn cut(&mut self, from: usize, to: usize) {
        self.wait(from, "sender", to, "path");
        self.wait(to, "receiver", from, "path");
    }

    fn set_rate(&mut self, from: usize, to: usize, bytes_per_s: u64, share: f32) -> &mut Connection {
        let session = self.end(from, "sender", to);
        (session.counters.messages, session.counters.bytes) = (1000, 1000 << 20);
        (session.rails[0].busy_bytes_per_s, session.rails[0].busy_share) = (Some(bytes_per_s), share);
        session
    }

    fn busy_ring(ranks: usize, share: f32) -> Self {
        let mut job = Self::ring(ranks);
        for rank in 0..ranks {
            job.set_rate(rank, (rank + 1) % ranks, FAST, share);
        }
        job
    }

    fn verdict(&self) -> Verdict {
        judge(&self.0, Thresholds { stuck_ms: 2000, slow_factor: 3.0 })
    }

    fn roots(&self) -> Vec<(Kind, Vec<u32>)> {
        let ranks = |root: &Root| root.processes.iter().map(|who| who.rank.unwrap()).collect();
        self.verdict().roots.iter().map(|root| (root.kind, ranks(root))).collect()
    }

    #[track_caller]
    fn only_root(&self, kind: Kind, ranks: &[u32]) -> Root {
        assert_eq!(self.roots(), [(kind, ranks.to_vec())]);
        self.verdict().roots.remove(0)
    }
}

fn held_up(root: &Root) -> Vec<u32> {
    root.held_up.iter().map(|held| held.who.rank.unwrap()).collect()
}
