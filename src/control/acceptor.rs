//! The process's one listener, and the links on it that have not yet shown the key.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Interest, Token};
use socket2::{Domain, Socket, Type};

use super::frame::{Frame, Violation};
use super::link::{Link, Sockets};
use super::message::Identity;
use super::peer_table::PeerTable;
use crate::sys::descriptors::lacks_descriptors;
use crate::sys::fork::ParentOnly;

/// Links that come faster than they are taken must not keep the thread from its peers.
const MOST_AT_ONCE: usize = 64;
/// A real peer has greeted by then. With no descriptor left, one that has not makes room for the next.
const TIME_TO_GREET: Duration = Duration::from_millis(100);

pub struct Acceptor {
    listener: ParentOnly<TcpListener>,
    /// Tokens only grow, so the first has waited longest.
    waiting: BTreeMap<Token, PendingConn>,
    /// Accepting failed, and no event will say when it can work again.
    jammed: bool,
    /// Links were left in the kernel's queue, and the bell has been rung for them.
    pub has_more: bool,
}

struct PendingConn {
    link: Link,
    from: SocketAddr,
    came: Instant,
}

/// A link that has shown the key.
pub struct Caller {
    pub link: Link,
    pub identity: Identity,
    pub generation: u64,
}

impl Acceptor {
    /// Fills the port into `addresses`.
    pub fn open(addresses: &mut [SocketAddr], sockets: &Sockets, token: Token) -> io::Result<Self> {
        let bound = match *addresses {
            [only] => only,
            [SocketAddr::V6(_), ..] => (Ipv6Addr::UNSPECIFIED, 0).into(),
            _ => (Ipv4Addr::UNSPECIFIED, 0).into(),
        };
        let mut listener = ParentOnly::open(|| {
            let socket = Socket::new(Domain::for_address(bound), Type::STREAM.nonblocking(), None)?;
            socket.bind(&bound.into())?;
            socket.listen(i32::MAX)?;
            Ok(TcpListener::from_std(socket.into()))
        })?;
        sockets.registry.register(&mut *listener, token, Interest::READABLE)?;
        let port = listener.local_addr()?.port();
        addresses.iter_mut().for_each(|address| address.set_port(port));
        Ok(Self { listener, waiting: BTreeMap::new(), jammed: false, has_more: false })
    }

    pub fn accept(&mut self, sockets: &mut Sockets, peers: &PeerTable, now: Instant) -> Vec<Caller> {
        let mut callers = Vec::new();
        self.has_more = false;
        for _ in 0..MOST_AT_ONCE {
            // Asking the socket later would fail for a link that has been reset.
            let mut from = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
            let accept = || {
                let stream;
                (stream, from) = self.listener.accept()?;
                Ok(stream)
            };
            let stream = match ParentOnly::open(accept) {
                Ok(stream) => stream,
                Err(error)
                    if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::Interrupted) =>
                {
                    continue;
                }
                Err(error) if lacks_descriptors(&error) && self.first_has_waited(TIME_TO_GREET, now) => {
                    callers.extend(self.dismiss_first(peers, "it was silent, and descriptors ran out"));
                    continue;
                }
                Err(error) => {
                    let jammed = error.kind() != ErrorKind::WouldBlock;
                    if !std::mem::replace(&mut self.jammed, jammed) && jammed {
                        log::warn!(
                            "cannot accept control links: {error}. Peers wait meanwhile; raise `ulimit -n`"
                        );
                    }
                    return callers;
                }
            };
            let Ok(to) = stream.local_addr() else { continue };
            if !peers.me.addresses.iter().any(|allowed| allowed.ip() == to.ip()) {
                turn_away(peers, from, "it came in on an interface that NCCL_SOCKET_IFNAME leaves out");
                continue;
            }
            let Ok(link) = sockets.adopt(stream) else { continue };
            let token = link.token;
            self.waiting.insert(token, PendingConn { link, from, came: now });
            callers.extend(self.listen_to(token, peers));
            if self.waiting.len() > sockets.config.max_pending_links {
                callers
                    .extend(self.dismiss_first(peers, "NCCL_KEEL_MAX_PENDING_LINKS newer links are waiting"));
            }
        }
        self.has_more = true;
        peers.bell.wake();
        callers
    }

    pub fn listen_to(&mut self, token: Token, peers: &PeerTable) -> Option<Caller> {
        let greeting = self.waiting.get_mut(&token)?.link.receive().transpose()?;
        let PendingConn { mut link, from, .. } = self.waiting.remove(&token)?;
        match greeting {
            Ok(Frame::Hello { to, from: identity, generation }) if to == peers.me.key => {
                return Some(Caller { link, identity, generation });
            }
            Ok(Frame::Hello { .. }) => {
                link.send(&Frame::UnknownPeer.encode());
                turn_away(peers, from, "it showed a wrong token");
            }
            Ok(_) => turn_away(peers, from, Violation::Malformed),
            Err(broken) => {
                // Our preamble tells another version of Keel which this one is.
                link.flush();
                turn_away(peers, from, broken);
            }
        }
        None
    }

    pub fn tick(&mut self, sockets: &mut Sockets, peers: &PeerTable, now: Instant) -> Vec<Caller> {
        let mut callers = if self.jammed { self.accept(sockets, peers, now) } else { Vec::new() };
        while self.first_has_waited(sockets.config.link_deadline, now) {
            callers
                .extend(self.dismiss_first(peers, "it showed no token within NCCL_KEEL_LINK_DEADLINE_MSEC"));
        }
        callers
    }

    fn first_has_waited(&self, time: Duration, now: Instant) -> bool {
        self.waiting.first_key_value().is_some_and(|(_, visitor)| now >= visitor.came + time)
    }

    /// Gives the longest waiter a last chance to have spoken.
    fn dismiss_first(&mut self, peers: &PeerTable, why: &str) -> Option<Caller> {
        let token = *self.waiting.first_key_value()?.0;
        let caller = self.listen_to(token, peers);
        if let Some(visitor) = self.waiting.remove(&token) {
            turn_away(peers, visitor.from, why);
        }
        caller
    }
}

pub fn turn_away(peers: &PeerTable, from: impl Display, why: impl Display) {
    let count = peers.links_dropped.fetch_add(1, Relaxed) + 1;
    // A scanner must not flood the job's log.
    if count <= 16 || count.is_power_of_two() {
        log::info!("dropped a link from {from}: {why} ({count} dropped so far)");
    }
}
