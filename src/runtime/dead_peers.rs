//! Decides whether a peer whose address refuses TCP is dead, or lives behind a firewall. A host that only goes
//! silent is left to `silent_hosts.rs`, or to the hold.
//!
//! One that also closed its TCP link is dead. Otherwise its sessions send keepalives over RDMA while the refusals last,
//! and it lives for as long as one is acknowledged. `docs/dev/protocol.md` has the table.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::keepalives::Keepalives;
use crate::config::Config;
use crate::control::ProcessKey;
use crate::control::peer::{Liveness, Peer, PriorContact};
use crate::control::peer_table::PeerTable;
use crate::control::refusal::{AddressOwner, Answer, Refusal};
use crate::error::{Error, error};
use crate::session::log::LogDedup;
use crate::session::table::SessionTable;
use crate::session::{Handover, Session};

/// The time between rounds. The timeouts below are counted in rounds, so time in which this process was stopped does
/// not count.
const KEEPALIVE_INTERVAL: Duration = Duration::from_millis(100);
/// The time for a living peer to answer at another address, or to dial us.
const REDIAL_TIMEOUT: Duration = Duration::from_millis(200);
/// The time for a keepalive to be acknowledged, while nothing points to a firewall.
const KEEPALIVE_TIMEOUT: Duration = Duration::from_millis(400);
/// How long RDMA must outlast TCP to show a firewall. A dying process loses its sockets and its QPs at nearly the same
/// time.
const FIREWALL_PROVEN_AFTER: Duration = Duration::from_secs(1);
/// The keepalive timeout behind a firewall, in units of `NCCL_KEEL_STALL_MSEC`. There a refusal says nothing, and
/// silence may be congestion.
const FIREWALL_TIMEOUT_STALLS: u32 = 3;
/// The timeout for a handshake, which has no QP for keepalives, when all else points to a peer that will never answer.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a peer is to be retired.
pub enum Verdict {
    /// No session needs it, so whether it lives does not matter.
    Unused,
    /// Its sessions fail with this error.
    Lost(Error),
}

/// Watches the peers that refuse TCP.
pub struct DeadPeerDetector {
    tables: Tables,
    suspects: HashMap<ProcessKey, Suspect>,
    next_round: Option<Instant>,
}

/// What a verdict is drawn from.
struct Tables {
    stall: Duration,
    peers: Arc<PeerTable>,
    sessions: Arc<SessionTable>,
    log_dedup: Arc<LogDedup>,
}

#[derive(Default)]
struct Suspect {
    keepalives: Keepalives,
    /// The time since the first refusal or the last acknowledgement.
    silence: Duration,
    /// For how long RDMA has been acknowledged in spite of refusals.
    acknowledged: Duration,
    /// At the first refusal a connection was already failing to get acknowledgements, so their lack proves little.
    had_outage: bool,
}

impl DeadPeerDetector {
    pub fn new(
        config: &Config,
        peers: &Arc<PeerTable>,
        sessions: &Arc<SessionTable>,
        log_dedup: &Arc<LogDedup>,
    ) -> Self {
        let tables = Tables {
            stall: config.stall,
            peers: peers.clone(),
            sessions: sessions.clone(),
            log_dedup: log_dedup.clone(),
        };
        Self { tables, suspects: HashMap::new(), next_round: None }
    }

    /// Begins to watch a peer whose first address has refused a dial.
    pub fn suspect(&mut self, peer: ProcessKey, now: Instant) {
        let had_outage = self.tables.sessions.with_peer(peer).iter().any(|session| has_outage(session));
        self.suspects.insert(peer, Suspect { had_outage, ..Suspect::default() });
        self.next_round.get_or_insert(now);
    }

    pub fn due_at(&self) -> Option<Instant> {
        self.next_round
    }

    /// Runs a round if one is due.
    pub fn advance(&mut self, now: Instant) -> Vec<(Arc<Peer>, Verdict)> {
        let tables = &self.tables;
        let mut verdicts = Vec::new();
        if self.next_round.is_none_or(|due| now < due) {
            return verdicts;
        }
        self.suspects.retain(|&key, suspect| {
            let Some(peer) = tables.peers.get(key) else { return false };
            let Some(refusal) = peer.refusal() else { return false };
            let Some(verdict) = suspect.check(tables, &peer, refusal, now) else { return true };
            verdicts.push((peer, verdict));
            false
        });
        self.next_round = (!self.suspects.is_empty()).then(|| now + KEEPALIVE_INTERVAL);
        verdicts
    }
}

impl Suspect {
    fn check(&mut self, tables: &Tables, peer: &Peer, refusal: Refusal, now: Instant) -> Option<Verdict> {
        let mut sessions = tables.sessions.with_peer(peer.key);
        sessions.retain(|session| session.status.lock().end.is_none());
        let is_connected = sessions.iter().any(|session| session.status.lock().handover != Handover::NotYet);
        // After a FIN its NIC's acknowledgements prove nothing: a child that ran no fork handler keeps a dead process's queue pairs alive.
        let has_closed_link = peer.has_closed_link();
        if !has_closed_link && self.keepalives.send(&sessions) {
            self.note_acknowledgement(tables, peer, refusal);
        } else if !is_connected && peer.liveness(now) != Liveness::Unreachable {
            // Its kernel takes connections again.
            self.silence = Duration::ZERO;
        }
        let silence = self.silence;
        self.silence += KEEPALIVE_INTERVAL;

        if sessions.is_empty() {
            return (silence >= REDIAL_TIMEOUT).then_some(Verdict::Unused);
        }
        let (timeout, error) = match is_connected {
            _ if has_closed_link => (REDIAL_TIMEOUT, death_error(peer, refusal, "")),
            true => self.timeout_with_connection(tables, peer, refusal),
            false => Self::timeout_with_handshakes(tables, peer, refusal)?,
        };
        (silence >= timeout).then_some(Verdict::Lost(error))
    }

    fn note_acknowledgement(&mut self, tables: &Tables, peer: &Peer, refusal: Refusal) {
        let had_firewall = self.has_firewall();
        self.acknowledged += std::mem::take(&mut self.silence);
        if self.has_firewall() && !had_firewall && tables.log_dedup.is_first(peer.key, "firewall") {
            log::warn!(
                "{} acknowledges RDMA, but {refusal}. A firewall is likely: traffic goes on, but new connections and \
                 failovers wait for TCP, so open the ephemeral ports between the hosts. If that process has died, a \
                 child of it still holds its queue pairs: end the child",
                peer.name
            );
        }
    }

    fn has_firewall(&self) -> bool {
        self.acknowledged >= FIREWALL_PROVEN_AFTER
    }

    /// How long a peer with an open connection may be silent, and the error after that.
    fn timeout_with_connection(&self, tables: &Tables, peer: &Peer, refusal: Refusal) -> (Duration, Error) {
        if !self.has_firewall() && !self.had_outage {
            return (KEEPALIVE_TIMEOUT, death_error(peer, refusal, ""));
        }
        let timeout = tables.stall.saturating_mul(FIREWALL_TIMEOUT_STALLS).max(KEEPALIVE_TIMEOUT);
        let caveat = ". If it still runs, its RDMA path failed while a firewall rejected the TCP that a failover needs: \
                     open the ephemeral ports between the hosts";
        (timeout, death_error(peer, refusal, caveat))
    }

    /// The same with nothing but handshakes. `None` leaves each connect to its own deadline, which is NCCL's.
    fn timeout_with_handshakes(tables: &Tables, peer: &Peer, refusal: Refusal) -> Option<(Duration, Error)> {
        let caveat = ". If it still runs, a firewall rejects TCP: open the ephemeral ports between the hosts";
        let owner = tables.peers.owner_of(refusal.address.ip(), &peer.host);
        match (peer.contact(), refusal.answer) {
            (PriorContact::Lost, _) if peer.has_had_link() => {
                Some((REDIAL_TIMEOUT, death_error(peer, refusal, caveat)))
            }
            (_, Answer::OtherProcess | Answer::OtherVersion(_)) => {
                Some((REDIAL_TIMEOUT, refusal.connect_error(owner)))
            }
            (PriorContact::Made, Answer::Reset) => {
                Some((HANDSHAKE_TIMEOUT, death_error(peer, refusal, caveat)))
            }
            (PriorContact::None | PriorContact::Lost, Answer::Reset) => (owner == AddressOwner::ThisHostOnly)
                .then(|| (HANDSHAKE_TIMEOUT, refusal.connect_error(AddressOwner::ThisHostOnly))),
        }
    }
}

/// Whether a session is in a stall, a recovery or a move. It always is between epochs, when it can send no keepalive.
fn has_outage(session: &Session) -> bool {
    let status = session.status.lock();
    status.outage.is_some() && status.handover != Handover::NotYet
}

fn death_error(peer: &Peer, refusal: Refusal, caveat: &str) -> Error {
    error!(PeerDied, "{} has exited or was killed: {refusal}. Look in its log{caveat}", peer.name)
}
