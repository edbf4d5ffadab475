//! Tells a host that has crashed from a pulled cable, so that it need not be given the whole hold.
//!
//! One cable cannot take both RDMA and a control link that runs apart from the RDMA NICs. So a peer that answers on
//! neither, while this host's ports are up, is taken for gone with its host. A stopped process is not: its kernel
//! answers TCP, and its NIC acknowledges RDMA.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::keepalives::Keepalives;
use crate::config::Config;
use crate::control::ProcessKey;
use crate::control::peer::{Liveness, Peer};
use crate::error::{Cause, End, Error, error};
use crate::observe::event::Event;
use crate::path::inventory::Inventory;
use crate::session::log::LogDedup;
use crate::session::table::SessionTable;
use crate::session::{Handover, Session};

/// How long dials must go unanswered before keepalives begin.
const WATCH_AFTER: Duration = Duration::from_millis(700);
/// How long those must then go unacknowledged. By that time TCP has also sent its SYN a second time.
const WARN_AFTER: Duration = Duration::from_millis(500);
/// The most that one tick adds to that. After a longer one this process was stopped, and has had no chance to hear.
const MAX_STEP: Duration = Duration::from_millis(150);
/// The pause after an acknowledgement, so that losing the control network of thousands of peers costs little.
const KEEPALIVE_PAUSE: Duration = Duration::from_secs(1);

pub struct SilentHostDetector {
    /// `None` leaves every peer to the hold.
    timeout: Option<Duration>,
    hold: Duration,
    sessions: Arc<SessionTable>,
    log_dedup: Arc<LogDedup>,
    watches: HashMap<ProcessKey, Watch>,
}

/// A peer whose host does not answer dials. Times are sums of ticks, so that a stop of this process does not count.
struct Watch {
    peer: Arc<Peer>,
    keepalives: Keepalives,
    /// For how long RDMA has been gone too.
    silence: Duration,
    /// What is left of [`KEEPALIVE_PAUSE`].
    pause: Duration,
    is_reported: bool,
}

impl SilentHostDetector {
    pub fn new(config: &Config, sessions: &Arc<SessionTable>, log_dedup: &Arc<LogDedup>) -> Self {
        let applies = config.is_set("NCCL_KEEL_HOST_TIMEOUT_MSEC") || !config.is_set("NCCL_KEEL_HOLD_MSEC");
        Self {
            timeout: Some(config.host_timeout).filter(|timeout| applies && !timeout.is_zero()),
            hold: config.hold,
            sessions: sessions.clone(),
            log_dedup: log_dedup.clone(),
            watches: HashMap::new(),
        }
    }

    /// Returns the peers that are lost, each with the error for its sessions. `unanswered` has those whose control link
    /// ran apart from the RDMA NICs, each with the time for which its host has answered no dial.
    pub fn tick(
        &mut self,
        unanswered: impl Iterator<Item = (Arc<Peer>, Duration)>,
        local: &Inventory,
        elapsed: Duration,
    ) -> Vec<(Arc<Peer>, Error)> {
        let hosts_before = self.reported_hosts();
        let (mut before, mut lost) = (std::mem::take(&mut self.watches), Vec::new());
        for (peer, _) in unanswered.filter(|&(_, time)| time >= WATCH_AFTER) {
            let mut watch = before.remove(&peer.key).unwrap_or_else(|| Watch::new(&peer));
            let sessions = self.connected_sessions(peer.key);
            watch.advance(&sessions, local, elapsed);
            let is_silent = watch.silence >= WARN_AFTER;
            if std::mem::replace(&mut watch.is_reported, is_silent) != is_silent {
                self.log_dedup.set_silent(peer.key, is_silent);
            }
            if let Some(timeout) = self.timeout.filter(|&timeout| is_silent && watch.silence >= timeout) {
                lost.push((peer.clone(), host_error(&peer, timeout)));
            }
            // Holding a peer that no session needs would keep it dialled for ever.
            if !sessions.is_empty() {
                self.watches.insert(peer.key, watch);
            }
        }
        for watch in before.into_values().filter(|watch| watch.is_reported) {
            self.log_dedup.set_silent(watch.peer.key, false);
        }
        self.report_changes(hosts_before);
        lost
    }

    fn connected_sessions(&self, peer: ProcessKey) -> Vec<Arc<Session>> {
        let mut sessions = self.sessions.with_peer(peer);
        sessions.retain(|session| {
            let status = session.status.lock();
            status.end.is_none() && status.handover != Handover::NotYet
        });
        sessions
    }

    fn reported(&self) -> impl Iterator<Item = &Arc<Peer>> {
        self.watches.values().filter(|watch| watch.is_reported).map(|watch| &watch.peer)
    }

    /// One reported peer of each host.
    fn reported_hosts(&self) -> HashMap<String, Arc<Peer>> {
        self.reported().map(|peer| (peer.host.clone(), peer.clone())).collect()
    }

    /// Warns once for each host, however many of its ranks are peers.
    fn report_changes(&self, before: HashMap<String, Arc<Peer>>) {
        let mut hosts = HashSet::new();
        for peer in
            self.reported().filter(|peer| hosts.insert(&peer.host) && !before.contains_key(&peer.host))
        {
            let text = format!("{} answers neither RDMA nor TCP: {LIKELY_CAUSE}", peer.name);
            Event::error("host_silent", &error!(PeerDied, "{text}"))
                .text("peer", &peer.name)
                .record_first_as_cause();
            let (limit, variable) = match self.timeout.filter(|&timeout| timeout < self.hold) {
                Some(timeout) => (timeout, "NCCL_KEEL_HOST_TIMEOUT_MSEC"),
                None => (self.hold, "NCCL_KEEL_HOLD_MSEC"),
            };
            log::warn!(
                "{text}. Connections with that host wait for up to {} s ({variable})",
                limit.as_secs_f32()
            );
        }
        let is_back = |peer: &Peer| match self.watches.get(&peer.key) {
            Some(watch) => !watch.pause.is_zero(),
            None => !peer.is_retired() && peer.liveness(Instant::now()) != Liveness::Unreachable,
        };
        for peer in before.values().filter(|peer| !hosts.contains(&peer.host) && is_back(peer)) {
            log::warn!("{} answers again", peer.name);
        }
    }
}

impl Watch {
    fn new(peer: &Arc<Peer>) -> Self {
        let (keepalives, silence, pause) = Default::default();
        Self { peer: peer.clone(), keepalives, silence, pause, is_reported: false }
    }

    fn advance(&mut self, sessions: &[Arc<Session>], local: &Inventory, elapsed: Duration) {
        self.pause = self.pause.saturating_sub(elapsed);
        if !self.pause.is_zero() {
            return;
        }
        if self.keepalives.send(sessions) {
            (self.keepalives, self.silence, self.pause) =
                (Keepalives::default(), Duration::ZERO, KEEPALIVE_PAUSE);
        } else if sessions.iter().any(|session| blames_peer(session, local)) {
            self.silence += elapsed.min(MAX_STEP);
        } else {
            self.silence = Duration::ZERO;
        }
    }
}

/// Whether a session's lack of progress points away from this host: its ports are up, and it has not stopped its QPs
/// for a reason of its own.
fn blames_peer(session: &Session, local: &Inventory) -> bool {
    let is_own_doing = |(reason, _): &(Error, _)| match reason.cause() {
        Cause::PortDown | Cause::AddressChanged => reason.end() == End::Local,
        cause => {
            cause.is_tuning()
                || matches!(
                    cause,
                    Cause::Penalised | Cause::Drain | Cause::Drill | Cause::Failback | Cause::StagingLimit
                )
        }
    };
    let is_up = |nic: usize| local.nics[nic].address.is_ok();
    session.nics().into_iter().all(is_up) && !session.status.lock().outage.as_ref().is_some_and(is_own_doing)
}

const LIKELY_CAUSE: &str =
    "its host has probably crashed or lost power, since the two run apart and this host's ports are up";

fn host_error(peer: &Peer, timeout: Duration) -> Error {
    error!(
        PeerDied,
        "{} has answered neither RDMA nor TCP for {} s (NCCL_KEEL_HOST_TIMEOUT_MSEC): {LIKELY_CAUSE}. Check that host's \
         console and power",
        peer.name,
        timeout.as_secs_f32()
    )
}
