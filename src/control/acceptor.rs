//! The process's one TCP listener, and the inbound links whose `Hello` has not come yet.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use mio::net::TcpListener;
use mio::{Interest, Token};
use socket2::{Domain, Socket, Type};

use super::frame::{Frame, Violation};
use super::link::{NewLink, Sockets, TcpLink};
use super::peer_table::PeerTable;
use crate::sys::descriptors::lacks_descriptors;
use crate::sys::fork::ParentOnly;

/// The most links accepted in one turn, so that a flood cannot keep the event loop from its peers.
const MAX_ACCEPTS_PER_TURN: usize = 64;
/// The time in which a real peer sends its `Hello`. With no descriptor left, a slower link makes room for the next.
const SHORT_HELLO_TIMEOUT: Duration = Duration::from_millis(100);

pub struct Acceptor {
    listener: ParentOnly<TcpListener>,
    /// The links that owe a `Hello`. Tokens only grow, so the first is the oldest.
    pending: BTreeMap<Token, PendingConn>,
    /// `accept` failed, and no event will say when it can work again.
    is_failing: bool,
    /// Links were left in the kernel's queue, and the event loop has been woken for them.
    pub has_more: bool,
}

struct PendingConn {
    link: TcpLink,
    from: SocketAddr,
    accepted: Instant,
}

impl Acceptor {
    /// Listens on an ephemeral port, and writes it into `addresses`.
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
        Ok(Self { listener, pending: BTreeMap::new(), is_failing: false, has_more: false })
    }

    pub fn accept(&mut self, sockets: &mut Sockets, peers: &PeerTable, now: Instant) -> Vec<NewLink> {
        let mut links = Vec::new();
        self.has_more = false;
        for _ in 0..MAX_ACCEPTS_PER_TURN {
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
                Err(error)
                    if lacks_descriptors(&error) && self.oldest_has_waited(SHORT_HELLO_TIMEOUT, now) =>
                {
                    links.extend(self.drop_oldest(peers, "it was silent, and descriptors ran out"));
                    continue;
                }
                Err(error) => {
                    let is_failing = error.kind() != ErrorKind::WouldBlock;
                    if !std::mem::replace(&mut self.is_failing, is_failing) && is_failing {
                        log::warn!(
                            "cannot accept control links: {error}. Peers wait meanwhile; raise `ulimit -n`"
                        );
                    }
                    return links;
                }
            };
            let Ok(to) = stream.local_addr() else { continue };
            if !peers.me.addresses.iter().any(|allowed| allowed.ip() == to.ip()) {
                peers
                    .note_dropped_link(from, "it came in on an interface that NCCL_SOCKET_IFNAME leaves out");
                continue;
            }
            let Ok(link) = sockets.register(stream) else { continue };
            let token = link.token;
            self.pending.insert(token, PendingConn { link, from, accepted: now });
            links.extend(self.read_hello(token, peers));
            if self.pending.len() > sockets.config.max_pending_links {
                links.extend(self.drop_oldest(peers, "NCCL_KEEL_MAX_PENDING_LINKS newer links are waiting"));
            }
        }
        self.has_more = true;
        peers.waker.wake();
        links
    }

    /// Reads from a pending link, and returns it if its `Hello` has the right key.
    pub fn read_hello(&mut self, token: Token, peers: &PeerTable) -> Option<NewLink> {
        let first_frame = self.pending.get_mut(&token)?.link.receive().transpose()?;
        let PendingConn { mut link, from, .. } = self.pending.remove(&token)?;
        match first_frame {
            Ok(Frame::Hello { to, from: header }) if to == peers.me.key => {
                return Some(NewLink { link, header });
            }
            Ok(Frame::Hello { .. }) => {
                link.send(&Frame::UnknownPeer.encode());
                peers.note_dropped_link(from, "it showed a wrong token");
            }
            Ok(_) => peers.note_dropped_link(from, Violation::Malformed),
            Err(error) => {
                // Our preamble tells another version of Keel which this one is.
                link.flush();
                peers.note_dropped_link(from, error);
            }
        }
        None
    }

    pub fn tick(&mut self, sockets: &mut Sockets, peers: &PeerTable, now: Instant) -> Vec<NewLink> {
        let mut links = if self.is_failing { self.accept(sockets, peers, now) } else { Vec::new() };
        while self.oldest_has_waited(sockets.config.link_deadline, now) {
            links.extend(self.drop_oldest(peers, "it showed no token within NCCL_KEEL_LINK_DEADLINE_MSEC"));
        }
        links
    }

    fn oldest_has_waited(&self, time: Duration, now: Instant) -> bool {
        self.pending.first_key_value().is_some_and(|(_, pending)| now >= pending.accepted + time)
    }

    /// Drops the oldest pending link, unless a last read finds its `Hello`.
    fn drop_oldest(&mut self, peers: &PeerTable, why: &str) -> Option<NewLink> {
        let token = *self.pending.first_key_value()?.0;
        let link = self.read_hello(token, peers);
        if let Some(pending) = self.pending.remove(&token) {
            peers.note_dropped_link(pending.from, why);
        }
        link
    }
}
