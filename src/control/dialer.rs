//! Dials each peer whose link is missing or silent, at all of its addresses, in rounds with a growing pause.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::Token;

use super::ProcessKey;
use super::frame::{Frame, Violation};
use super::interfaces::MAX_ADDRESSES;
use super::link::{LinkError, NewLink, Sockets, TcpLink};
use super::message::Identity;
use super::peer::Peer;
use super::refusal::{Answer, Refusal};

/// The time for TCP's handshake: a fresh SYN is quicker than TCP's back-off. There is none for the `Welcome` after it,
/// since the peer may be stopped.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_millis(400);
/// How long a peer that no session needs is dialled: enough to learn whether it has died.
const MIN_DIAL_TIME: Duration = Duration::from_secs(2);
/// The sockets in `SYN_SENT` beyond which no round begins. Otherwise losing the control network would cost one for each
/// address of each peer.
const MAX_UNANSWERED_DIALS: usize = 256;

#[derive(PartialEq)]
pub enum DialEvent {
    /// The peer's first address has begun to refuse dials.
    Refused,
    /// It does not answer, and no session needs it.
    GaveUp,
}

#[derive(Default)]
pub struct Dialer {
    targets: BTreeMap<ProcessKey, Target>,
    peer_of_dial: BTreeMap<Token, ProcessKey>,
}

/// A peer that is being dialled.
struct Target {
    peer: Arc<Peer>,
    began: Instant,
    /// Since then no dial has been taken, and those to the first address have shown only that its host is absent.
    unanswered_since: Instant,
    next_round: Instant,
    pause: Duration,
    dials: Vec<Dial>,
    /// The first address has begun to refuse, and [`Dialer::advance`] has not said so yet.
    is_newly_refused: bool,
}

/// An outbound link that has had no `Welcome` yet.
struct Dial {
    link: TcpLink,
    address: SocketAddr,
    began: Instant,
    is_connected: bool,
}

impl Dialer {
    /// Begins to dial `peer`, unless that is under way.
    pub fn start(&mut self, peer: &Arc<Peer>, now: Instant) {
        self.targets.entry(peer.key).or_insert_with(|| Target {
            peer: peer.clone(),
            began: now,
            unanswered_since: now,
            next_round: now,
            pause: FIRST_PAUSE,
            dials: Vec::new(),
            is_newly_refused: false,
        });
    }

    pub fn stop(&mut self, peer: ProcessKey) {
        for dial in self.targets.remove(&peer).into_iter().flat_map(|target| target.dials) {
            self.peer_of_dial.remove(&dial.link.token);
        }
    }

    pub fn is_busy(&self) -> bool {
        self.targets.values().any(|target| target.pause < MAX_PAUSE)
    }

    /// Each peer that is being dialled, with the time for which its host has given no answer.
    pub fn unanswered(&self, now: Instant) -> impl Iterator<Item = (Arc<Peer>, Duration)> {
        self.targets
            .values()
            .map(move |target| (target.peer.clone(), now.saturating_duration_since(target.unanswered_since)))
    }

    /// Whether a `Hello` of ours may be crossing one of the peer's right now.
    pub fn has_hello_in_flight(&self, peer: ProcessKey, now: Instant) -> bool {
        let mut dials = self.targets.get(&peer).into_iter().flat_map(|target| &target.dials);
        dials.any(|dial| dial.is_connected && now < dial.began + CONNECT_TIMEOUT)
    }

    /// Starts the dials that are due, and returns what has become of the targets.
    pub fn advance(&mut self, sockets: &mut Sockets, now: Instant) -> Vec<(Arc<Peer>, DialEvent)> {
        let mut events = Vec::new();
        for target in self.targets.values_mut() {
            target.expire_dials(&mut self.peer_of_dial, now);
            if target.host_answers() {
                target.unanswered_since = now;
            }
            if std::mem::take(&mut target.is_newly_refused) {
                events.push((target.peer.clone(), DialEvent::Refused));
            } else if target.should_give_up(sockets.config.hold, now) {
                events.push((target.peer.clone(), DialEvent::GaveUp));
            }
        }
        for (peer, _) in events.iter().filter(|(_, event)| *event == DialEvent::GaveUp) {
            self.stop(peer.key);
        }

        let mut unanswered: usize = self.targets.values().map(Target::unanswered).sum();
        let mut due: Vec<_> = self.targets.values_mut().filter(|target| now >= target.next_round).collect();
        due.sort_by_cached_key(|target| (!target.is_in_use(), target.next_round));
        for target in due {
            // One socket, in place of the link that was lost, proves a death or finds a new peer in time.
            let addresses = match unanswered < MAX_UNANSWERED_DIALS {
                true => MAX_ADDRESSES,
                false if target.pause == FIRST_PAUSE => 1,
                false => continue,
            };
            unanswered -= target.unanswered();
            target.dial_round(sockets, &mut self.peer_of_dial, addresses, now);
            unanswered += target.unanswered();
        }
        events
    }

    /// Advances a dial, and returns its link once the `Welcome` has come.
    pub fn on_ready(&mut self, token: Token, me: &Identity) -> Option<(Arc<Peer>, NewLink)> {
        let target = self.targets.get_mut(self.peer_of_dial.get(&token)?)?;
        let position = target.dials.iter().position(|dial| dial.link.token == token)?;
        let Some(answer) = target.dials[position].advance(me, &target.peer).transpose() else {
            let dial = &target.dials[position];
            if dial.is_connected && target.is_first(dial.address) {
                target.peer.withdraw_reset();
            }
            target.report(None);
            return None;
        };
        let Dial { link, address, .. } = target.dials.swap_remove(position);
        self.peer_of_dial.remove(&token);
        match answer {
            Ok(Frame::Welcome(header)) if header.identity.key == target.peer.key => {
                return Some((target.peer.clone(), NewLink { link, header }));
            }
            Ok(_) | Err(LinkError::Violation(Violation::NotKeel)) => {
                target.refused(address, Answer::OtherProcess)
            }
            Err(error) => target.failed(address, error),
        }
        None
    }
}

impl Target {
    /// Whether a session or a link holds the peer, besides the peer table and this target.
    fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.peer) > 2
    }

    /// A peer that is owed a session's end gets `hold` to answer, and has no limit while it is only stopped.
    fn should_give_up(&self, hold: Duration, now: Instant) -> bool {
        if self.is_in_use() || now <= self.began + MIN_DIAL_TIME {
            return false;
        }
        !self.peer.has_unacked_session_messages() || now > self.began + hold && !self.host_answers()
    }

    fn host_answers(&self) -> bool {
        self.dials.iter().any(|dial| dial.is_connected)
    }

    fn unanswered(&self) -> usize {
        self.dials.iter().filter(|dial| !dial.is_connected).count()
    }

    fn expire_dials(&mut self, peer_of_dial: &mut BTreeMap<Token, ProcessKey>, now: Instant) {
        let is_late = |dial: &mut Dial| !dial.is_connected && now >= dial.began + CONNECT_TIMEOUT;
        for late in self.dials.extract_if(.., is_late).collect::<Vec<_>>() {
            peer_of_dial.remove(&late.link.token);
            self.report(Some(format!("no answer at {}", late.address)));
        }
    }

    fn dial_round(
        &mut self,
        sockets: &mut Sockets,
        peer_of_dial: &mut BTreeMap<Token, ProcessKey>,
        max_addresses: usize,
        now: Instant,
    ) {
        for address in self.peer.addresses().into_iter().take(max_addresses) {
            if self.dials.iter().any(|dial| dial.address == address) {
                continue;
            }
            match sockets.dial(address) {
                Ok(link) => {
                    peer_of_dial.insert(link.token, self.peer.key);
                    self.dials.push(Dial { link, address, began: now, is_connected: false });
                }
                Err(error) => self.failed(address, error.into()),
            }
        }
        self.next_round = now + self.pause;
        self.pause = MAX_PAUSE.min(self.pause * 2);
    }

    fn failed(&mut self, address: SocketAddr, error: LinkError) {
        // Any other failure is an answer, or this host's own.
        let is_absent = matches!(&error, LinkError::Io(error) if matches!(error.kind(), ErrorKind::HostUnreachable | ErrorKind::TimedOut));
        if self.is_first(address) && !is_absent {
            self.unanswered_since = Instant::now();
        }
        match error {
            LinkError::Io(error) if error.kind() == ErrorKind::ConnectionRefused => {
                self.refused(address, Answer::Reset);
            }
            LinkError::Violation(Violation::Version(version)) => {
                self.refused(address, Answer::OtherVersion(version))
            }
            _ => self.report(Some(format!("dialling {address}: {error}"))),
        }
    }

    /// Whether a refusal at `address` counts. Any but the first may be private, and lead to another host from here.
    fn is_first(&self, address: SocketAddr) -> bool {
        self.peer.addresses().first() == Some(&address)
    }

    fn refused(&mut self, address: SocketAddr, answer: Answer) {
        let refusal = Refusal { address, answer };
        if self.is_first(address) {
            self.is_newly_refused |= self.peer.note_refusal(refusal);
            self.unanswered_since = Instant::now();
        }
        self.report(Some(refusal.to_string()));
    }

    fn report(&self, failure: Option<String>) {
        self.peer.note_dials(self.host_answers(), failure);
    }
}

impl Dial {
    fn advance(&mut self, me: &Identity, peer: &Peer) -> Result<Option<Frame>, LinkError> {
        if !self.is_connected {
            if !self.link.is_connected()? {
                return Ok(None);
            }
            self.is_connected = true;
            let from = peer.header(me, &self.link, peer.generation());
            self.link.send(&Frame::Hello { to: peer.key, from }.encode());
        }
        self.link.flush();
        self.link.receive()
    }
}
