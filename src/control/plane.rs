//! The service thread's side of the control plane: it ties the listener, the dials and the peers' links together.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use mio::{Registry, Token, Waker};

use super::ProcessKey;
use super::acceptor::{Acceptor, Caller, turn_away};
use super::dialer::Dialer;
use super::frame::Frame;
use super::link::{Broken, Sockets};
use super::message::{Identity, Message};
use super::peer::{Liveness, Peer};
use super::peer_table::PeerTable;
use crate::config::Config;
use crate::error::{Error, Result, error};
use crate::observe::origin::Origin;
use crate::path::inventory::Inventory;
use crate::sys::random;

/// Lower tokens are the caller's.
pub const FIRST_TOKEN: usize = 1 << 16;
const BELL: Token = Token(FIRST_TOKEN);
const DOOR: Token = Token(FIRST_TOKEN + 1);

pub enum ControlEvent {
    Message(Message),
    /// Its link is lost, and its first address has begun to refuse dials.
    Refused,
    /// It is off the list, with the error for its sessions if it has any.
    Retired(Option<Error>),
}

pub struct ControlPlane {
    pub peers: Arc<PeerTable>,
    door: Acceptor,
    dialer: Dialer,
    links: HashMap<Token, Arc<Peer>>,
    sockets: Sockets,
    news: Vec<(Arc<Peer>, ControlEvent)>,
}

impl ControlPlane {
    pub fn open(
        registry: &Registry,
        config: &Arc<Config>,
        mut addresses: Vec<SocketAddr>,
        inventory: Inventory,
    ) -> Result<Self> {
        let first = addresses.first().map(|address| address.ip().to_string()).unwrap_or_default();
        let refused = |cause: io::Error| {
            error!(
                System,
                "cannot listen for peers on {first}: {cause}; check `ulimit -n` and NCCL_SOCKET_IFNAME"
            )
        };
        let waker = Waker::new(registry, BELL).map_err(refused)?;
        let registry = registry.try_clone().map_err(refused)?;
        let sockets =
            Sockets { registry, config: config.clone(), next_token: DOOR.0 + 1, cannot_dial: false };
        let door = Acceptor::open(&mut addresses, &sockets, DOOR).map_err(refused)?;
        let Origin { host, pid, rank } = Origin::here();
        let me = Identity { key: ProcessKey(random::secret()?), host, pid, addresses, rank };
        let peers = Arc::new(PeerTable::new(me, waker, inventory));
        Ok(Self { peers, door, dialer: Dialer::default(), links: HashMap::new(), sockets, news: Vec::new() })
    }

    pub fn on_ready(&mut self, token: Token, now: Instant) {
        if token == DOOR || token == BELL && self.door.has_more {
            let callers = self.door.accept(&mut self.sockets, &self.peers, now);
            callers.into_iter().for_each(|caller| self.answer(caller, now));
        } else if let Some(peer) = self.links.get(&token).cloned() {
            self.receive(&peer, Some(token), now);
        } else if let Some(caller) = self.door.listen_to(token, &self.peers) {
            self.answer(caller, now);
        } else if let Some((peer, caller)) = self.dialer.on_ready(token, &self.peers.me) {
            self.adopt(&peer, caller, now);
        }
    }

    /// Follows each batch of events. Returns what the peers have said, in order.
    pub fn advance(&mut self, now: Instant) -> Vec<(Arc<Peer>, ControlEvent)> {
        for key in self.peers.bell.take() {
            match self.peers.addressee(key) {
                Some(me) if key == self.peers.me.key => self.receive(&me, None, now),
                Some(peer) if peer.liveness(now) != Liveness::Responsive => self.dialer.seek(&peer, now),
                _ => {}
            }
        }
        let refusing = self.dialer.advance(&mut self.sockets, now);
        self.news.extend(refusing.into_iter().map(|peer| (peer, ControlEvent::Refused)));
        std::mem::take(&mut self.news)
    }

    pub fn tick(&mut self, now: Instant) {
        let callers = self.door.tick(&mut self.sockets, &self.peers, now);
        callers.into_iter().for_each(|caller| self.answer(caller, now));
        for peer in self.links.values().filter(|peer| !peer.tick(now)) {
            self.dialer.seek(peer, now);
        }
    }

    /// Whether [`Self::advance`] has work sooner than the next tick.
    pub fn is_busy(&self) -> bool {
        self.dialer.is_busy()
    }

    fn answer(&mut self, mut caller: Caller, now: Instant) {
        let me = &self.peers.me;
        let Some(peer) = self.peers.meet(&caller.identity).filter(|peer| peer.key != me.key) else {
            return caller.link.send(&Frame::UnknownPeer.encode());
        };
        // When both dial at once, the lower key's link stands.
        if me.key < peer.key && self.dialer.has_just_greeted(peer.key, now) {
            return;
        }
        if caller.generation < peer.generation() && peer.liveness(now) == Liveness::Responsive {
            // Either a late hello, or our link is dead and we have not noticed. A nudge tells which.
            return peer.ping();
        }
        caller.generation = caller.generation.max(peer.generation()).saturating_add(1);
        caller.link.send(&Frame::Welcome { from: me.clone(), generation: caller.generation }.encode());
        self.adopt(&peer, caller, now);
    }

    fn adopt(&mut self, peer: &Arc<Peer>, caller: Caller, now: Instant) {
        let token = caller.link.token;
        if let Some(replaced) = peer.adopt(caller.link, caller.identity, caller.generation) {
            self.links.remove(&replaced);
        }
        self.links.insert(token, peer.clone());
        self.receive(peer, Some(token), now);
    }

    fn receive(&mut self, peer: &Arc<Peer>, link: Option<Token>, now: Instant) {
        let mut messages = Vec::new();
        let outcome = peer.receive(&mut messages);
        self.news.extend(messages.into_iter().map(|message| (peer.clone(), ControlEvent::Message(message))));
        let Err(broken) = outcome else {
            if peer.liveness(now) == Liveness::Responsive {
                self.dialer.stop(peer.key);
            }
            return;
        };
        link.and_then(|token| self.links.remove(&token));
        match broken {
            // It would only say the same again on a new link.
            Broken::Violation(violation) => {
                turn_away(&self.peers, &peer.name, &violation);
                let remedy = "Check that both ends run the same release of Keel";
                self.retire(
                    peer,
                    Some(error!(ProtocolViolation, "{} was cut off: {violation}. {remedy}", peer.name)),
                    now,
                );
                self.peers.mark_dead(peer.key);
            }
            _ => {
                log::debug!("the link to {} is down ({broken}); dialling it again", peer.name);
                self.dialer.seek(peer, now);
            }
        }
    }

    /// Gives a peer up until it dials, or a new session needs it. Its sessions fail with `death`.
    pub fn retire(&mut self, peer: &Arc<Peer>, death: Option<Error>, now: Instant) {
        self.peers.retire(peer, death.clone(), now).and_then(|token| self.links.remove(&token));
        self.dialer.stop(peer.key);
        self.news.push((peer.clone(), ControlEvent::Retired(death)));
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        for peer in self.peers.peers() {
            peer.retire(Some(error!(Closed, "the plugin was finalized")));
        }
    }
}
