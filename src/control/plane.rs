//! The event loop's side of the control plane: it ties the acceptor, the dialer and the peers' links together.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Registry, Token};

use super::ProcessKey;
use super::acceptor::Acceptor;
use super::dialer::{DialEvent, Dialer};
use super::frame::Frame;
use super::link::{LinkError, NewLink, Sockets};
use super::message::{Identity, Message};
use super::peer::{Liveness, Peer};
use super::peer_table::PeerTable;
use super::waker::Waker;
use crate::config::Config;
use crate::error::{Error, Result, error};
use crate::observe::origin::Origin;
use crate::path::inventory::Inventory;
use crate::sys::random;

/// The control plane's lowest poll token. Those below are the event loop's own.
pub const FIRST_TOKEN: usize = 1 << 16;
const WAKER: Token = Token(FIRST_TOKEN);
const LISTENER: Token = Token(FIRST_TOKEN + 1);

/// What happened with a peer.
pub enum ControlEvent {
    Message(Message),
    /// Its link is lost, and its first address has begun to refuse dials.
    Refused,
    /// It is off the active list, with the error for its sessions if it has any.
    Retired(Option<Error>),
    /// It has left the peer table, and whatever else is kept about it must go too.
    Forgotten,
}

pub struct ControlPlane {
    pub peers: Arc<PeerTable>,
    acceptor: Acceptor,
    dialer: Dialer,
    links: BTreeMap<Token, Arc<Peer>>,
    /// The active peers whose latest link ran apart from the RDMA NICs at both ends.
    apart: BTreeSet<ProcessKey>,
    sockets: Sockets,
    events: Vec<(Arc<Peer>, ControlEvent)>,
}

impl ControlPlane {
    pub fn open(
        registry: &Registry,
        config: &Arc<Config>,
        mut addresses: Vec<SocketAddr>,
        apart: Vec<IpAddr>,
        inventory: Inventory,
    ) -> Result<Self> {
        let first = addresses.first().map(|address| address.ip().to_string()).unwrap_or_default();
        let failed = |cause: io::Error| {
            error!(
                System,
                "cannot listen for peers on {first}: {cause}; check `ulimit -n` and NCCL_SOCKET_IFNAME"
            )
        };
        let waker = Waker::new(mio::Waker::new(registry, WAKER).map_err(failed)?);
        let registry = registry.try_clone().map_err(failed)?;
        let sockets = Sockets {
            registry,
            config: config.clone(),
            apart,
            next_token: LISTENER.0 + 1,
            cannot_dial: false,
        };
        let acceptor = Acceptor::open(&mut addresses, &sockets, LISTENER).map_err(failed)?;
        let Origin { host, pid, rank } = Origin::here();
        let me = Identity { key: ProcessKey(random::secret()?), host, pid, addresses, rank };
        let peers = Arc::new(PeerTable::new(me, waker, inventory));
        Ok(Self {
            peers,
            acceptor,
            dialer: Dialer::default(),
            links: BTreeMap::new(),
            apart: BTreeSet::new(),
            sockets,
            events: Vec::new(),
        })
    }

    pub fn on_ready(&mut self, token: Token, now: Instant) {
        if token == LISTENER || token == WAKER && self.acceptor.has_more {
            for new in self.acceptor.accept(&mut self.sockets, &self.peers, now) {
                self.answer(new, now);
            }
        } else if let Some(peer) = self.links.get(&token).cloned() {
            self.receive(&peer, Some(token), now);
        } else if let Some(new) = self.acceptor.read_hello(token, &self.peers) {
            self.answer(new, now);
        } else if let Some((peer, new)) = self.dialer.on_ready(token, &self.peers.me) {
            self.adopt(&peer, new, now);
        }
    }

    /// Dials, and returns what has happened since the last call, in order. It must follow each batch of poll events.
    pub fn advance(&mut self, now: Instant) -> Vec<(Arc<Peer>, ControlEvent)> {
        for key in self.peers.waker.take_peers() {
            match self.peers.get_for_sending(key) {
                Some(me) if key == self.peers.me.key => self.receive(&me, None, now),
                Some(peer) if peer.liveness(now) != Liveness::Responsive => self.dialer.start(&peer, now),
                _ => {}
            }
        }
        for (peer, event) in self.dialer.advance(&mut self.sockets, now) {
            match event {
                DialEvent::Refused => self.events.push((peer, ControlEvent::Refused)),
                DialEvent::GaveUp => self.retire(&peer, None, now),
            }
        }
        std::mem::take(&mut self.events)
    }

    pub fn tick(&mut self, now: Instant) {
        for new in self.acceptor.tick(&mut self.sockets, &self.peers, now) {
            self.answer(new, now);
        }
        for peer in self.links.values().filter(|peer| !peer.tick(now)) {
            self.dialer.start(peer, now);
        }
        self.events
            .extend(self.peers.forget_retired(now).into_iter().map(|peer| (peer, ControlEvent::Forgotten)));
    }

    /// Whether [`Self::advance`] has work sooner than the next tick.
    pub fn is_busy(&self) -> bool {
        self.dialer.is_busy()
    }

    /// The peers that are being dialled and whose link ran apart from the RDMA NICs, each with the time for which its
    /// host has given no answer.
    pub fn unanswered(&self, now: Instant) -> impl Iterator<Item = (Arc<Peer>, Duration)> {
        self.dialer.unanswered(now).filter(|(peer, _)| self.apart.contains(&peer.key))
    }

    /// Answers a `Hello`.
    fn answer(&mut self, mut new: NewLink, now: Instant) {
        let me = &self.peers.me;
        let Some(peer) = self.peers.get_or_add(&new.header.identity).ok().filter(|peer| peer.key != me.key)
        else {
            return new.link.send(&Frame::UnknownPeer.encode());
        };
        // When both dial at once, the lower key's link stands.
        if me.key < peer.key && self.dialer.has_hello_in_flight(peer.key, now) {
            return;
        }
        if new.header.generation < peer.generation() && peer.liveness(now) == Liveness::Responsive {
            // Either a late `Hello`, or our link is dead and we have not noticed. A ping tells which.
            return peer.ping();
        }
        new.header.generation = new.header.generation.max(peer.generation()).saturating_add(1);
        new.link.send(&Frame::Welcome(peer.header(me, &new.link, new.header.generation)).encode());
        self.adopt(&peer, new, now);
    }

    fn adopt(&mut self, peer: &Arc<Peer>, new: NewLink, now: Instant) {
        if peer.is_stale(&new.header) {
            return;
        }
        let token = new.link.token;
        _ = match new.link.is_apart && new.header.is_apart {
            true => self.apart.insert(peer.key),
            false => self.apart.remove(&peer.key),
        };
        if let Some(replaced) = peer.adopt(new) {
            self.links.remove(&replaced);
        }
        self.links.insert(token, peer.clone());
        self.receive(peer, Some(token), now);
    }

    fn receive(&mut self, peer: &Arc<Peer>, link: Option<Token>, now: Instant) {
        let mut messages = Vec::new();
        let outcome = peer.receive(&mut messages);
        self.events
            .extend(messages.into_iter().map(|message| (peer.clone(), ControlEvent::Message(message))));
        let Err(error) = outcome else {
            if peer.liveness(now) == Liveness::Responsive {
                self.dialer.stop(peer.key);
            }
            return;
        };
        if let Some(token) = link {
            self.links.remove(&token);
        }
        match error {
            // It would only say the same again on a new link.
            LinkError::Violation(violation) => {
                self.peers.note_dropped_link(&peer.name, &violation);
                let remedy = "Check that both ends run the same release of Keel";
                self.retire(
                    peer,
                    Some(error!(ProtocolViolation, "{} was cut off: {violation}. {remedy}", peer.name)),
                    now,
                );
            }
            _ => {
                log::debug!("the control link to {} is down ({error}); dialling it again", peer.name);
                self.dialer.start(peer, now);
            }
        }
    }

    /// Gives a peer up until it dials, or a new session needs it. Its sessions fail with `death`.
    pub fn retire(&mut self, peer: &Arc<Peer>, death: Option<Error>, now: Instant) {
        if let Some(token) = self.peers.retire(peer, death.clone(), now) {
            self.links.remove(&token);
        }
        self.dialer.stop(peer.key);
        self.apart.remove(&peer.key);
        self.events.push((peer.clone(), ControlEvent::Retired(death)));
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        for peer in self.peers.peers() {
            peer.retire(Some(error!(Closed, "the plugin was finalized")));
        }
    }
}
