//! Looks for a peer whose link is missing or silent, at all of its addresses.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::Token;

use super::ProcessKey;
use super::acceptor::Caller;
use super::frame::{Frame, Violation};
use super::interfaces::MAX_ADDRESSES;
use super::link::{Broken, Link, Sockets};
use super::message::Identity;
use super::peer::Peer;
use super::refusal::{Answer, Refusal};

/// A fresh SYN is quicker than TCP's growing pauses. A dial that the peer's kernel took has no limit: it is stopped.
const CONNECT_LIMIT: Duration = Duration::from_millis(1500);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(400);
/// Enough to learn that a peer which nobody needs has died, and to forget it.
const LEAST_SEARCH: Duration = Duration::from_secs(2);
/// No round begins beyond this, or losing the control network would cost a socket for each address of each peer.
const MOST_UNANSWERED_DIALS: usize = 256;

#[derive(Default)]
pub struct Dialer {
    searches: HashMap<ProcessKey, Search>,
    owners: HashMap<Token, ProcessKey>,
}

struct Search {
    peer: Arc<Peer>,
    began: Instant,
    next_round: Instant,
    pause: Duration,
    dials: Vec<Dial>,
    /// The first address has begun to refuse, and [`Dialer::advance`] has not said so yet.
    is_newly_refused: bool,
}

struct Dial {
    link: Link,
    address: SocketAddr,
    began: Instant,
    greeted: bool,
}

impl Dialer {
    pub fn seek(&mut self, peer: &Arc<Peer>, now: Instant) {
        self.searches.entry(peer.key).or_insert_with(|| Search {
            peer: peer.clone(),
            began: now,
            next_round: now,
            pause: FIRST_PAUSE,
            dials: Vec::new(),
            is_newly_refused: false,
        });
    }

    pub fn stop(&mut self, peer: ProcessKey) {
        for dial in self.searches.remove(&peer).into_iter().flat_map(|search| search.dials) {
            self.owners.remove(&dial.link.token);
        }
    }

    pub fn is_busy(&self) -> bool {
        self.searches.values().any(|search| search.pause < LONGEST_PAUSE)
    }

    /// Whether a hello of ours may be crossing one of the peer's right now.
    pub fn has_just_greeted(&self, peer: ProcessKey, now: Instant) -> bool {
        let mut dials = self.searches.get(&peer).into_iter().flat_map(|search| &search.dials);
        dials.any(|dial| dial.greeted && now < dial.began + CONNECT_LIMIT)
    }

    /// Starts the dials that are due. Returns the peers that have begun to refuse them.
    pub fn advance(&mut self, sockets: &mut Sockets, now: Instant) -> Vec<Arc<Peer>> {
        let (mut refusing, mut over) = (Vec::new(), Vec::new());
        for search in self.searches.values_mut() {
            search.drop_late_dials(&mut self.owners, now);
            if std::mem::take(&mut search.is_newly_refused) {
                refusing.push(search.peer.clone());
            } else if search.is_pointless(sockets.config.hold, now) {
                over.push(search.peer.key);
            }
        }
        over.into_iter().for_each(|peer| self.stop(peer));

        let mut unanswered: usize = self.searches.values().map(Search::unanswered).sum();
        let mut due: Vec<_> = self.searches.values_mut().filter(|search| now >= search.next_round).collect();
        due.sort_by_cached_key(|search| (!search.is_wanted(), search.next_round));
        for search in due {
            // One socket, in place of the link that was lost, proves a death or finds a new peer in time.
            let addresses = match unanswered < MOST_UNANSWERED_DIALS {
                true => MAX_ADDRESSES,
                false if search.pause == FIRST_PAUSE => 1,
                false => continue,
            };
            unanswered -= search.unanswered();
            search.dial_round(sockets, &mut self.owners, addresses, now);
            unanswered += search.unanswered();
        }
        refusing
    }

    /// Returns the link once the peer has welcomed it.
    pub fn on_ready(&mut self, token: Token, me: &Identity) -> Option<(Arc<Peer>, Caller)> {
        let search = self.searches.get_mut(self.owners.get(&token)?)?;
        let position = search.dials.iter().position(|dial| dial.link.token == token)?;
        let Some(answer) = search.dials[position].advance(me, &search.peer).transpose() else {
            let dial = &search.dials[position];
            if dial.greeted && search.is_first(dial.address) {
                search.peer.withdraw_reset();
            }
            search.report(None);
            return None;
        };
        let Dial { link, address, .. } = search.dials.swap_remove(position);
        self.owners.remove(&token);
        match answer {
            Ok(Frame::Welcome { from, generation }) if from.key == search.peer.key => {
                return Some((search.peer.clone(), Caller { link, identity: from, generation }));
            }
            Ok(_) | Err(Broken::Violation(Violation::Junk)) => search.refused(address, Answer::OtherProcess),
            Err(broken) => search.failed(address, broken),
        }
        None
    }
}

impl Search {
    /// Only a session or a link holds the peer besides the directory and this search.
    fn is_wanted(&self) -> bool {
        Arc::strong_count(&self.peer) > 2
    }

    fn is_pointless(&self, hold: Duration, now: Instant) -> bool {
        !self.is_wanted()
            && now > self.began + LEAST_SEARCH
            && (now > self.began + hold || !self.peer.has_session_mail())
    }

    fn unanswered(&self) -> usize {
        self.dials.iter().filter(|dial| !dial.greeted).count()
    }

    fn drop_late_dials(&mut self, owners: &mut HashMap<Token, ProcessKey>, now: Instant) {
        let is_late = |dial: &mut Dial| !dial.greeted && now >= dial.began + CONNECT_LIMIT;
        for late in self.dials.extract_if(.., is_late).collect::<Vec<_>>() {
            owners.remove(&late.link.token);
            self.report(Some(format!("no answer at {}", late.address)));
        }
    }

    fn dial_round(
        &mut self,
        sockets: &mut Sockets,
        owners: &mut HashMap<Token, ProcessKey>,
        most: usize,
        now: Instant,
    ) {
        for address in self.peer.addresses().into_iter().take(most) {
            if self.dials.iter().any(|dial| dial.address == address) {
                continue;
            }
            match sockets.dial(address) {
                Ok(link) => {
                    owners.insert(link.token, self.peer.key);
                    self.dials.push(Dial { link, address, began: now, greeted: false });
                }
                Err(error) => self.failed(address, error.into()),
            }
        }
        self.next_round = now + self.pause;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
    }

    fn failed(&mut self, address: SocketAddr, broken: Broken) {
        match broken {
            Broken::Io(error) if error.kind() == ErrorKind::ConnectionRefused => {
                self.refused(address, Answer::Reset);
            }
            Broken::Violation(Violation::Version(version)) => {
                self.refused(address, Answer::OtherVersion(version))
            }
            _ => self.report(Some(format!("dialling {address}: {broken}"))),
        }
    }

    /// Only the first address counts. The others may be private ones that lead to some other host from here.
    fn is_first(&self, address: SocketAddr) -> bool {
        self.peer.addresses().first() == Some(&address)
    }

    fn refused(&mut self, address: SocketAddr, answer: Answer) {
        let refusal = Refusal { address, answer };
        if self.is_first(address) {
            self.is_newly_refused |= self.peer.note_refusal(refusal);
        }
        self.report(Some(refusal.to_string()));
    }

    fn report(&self, failure: Option<String>) {
        self.peer.note_dials(self.dials.iter().any(|dial| dial.greeted), failure);
    }
}

impl Dial {
    fn advance(&mut self, me: &Identity, peer: &Peer) -> Result<Option<Frame>, Broken> {
        if !self.greeted {
            if !self.link.is_connected()? {
                return Ok(None);
            }
            self.greeted = true;
            self.link.send(
                &Frame::Hello { to: peer.key, from: me.clone(), generation: peer.generation() }.encode(),
            );
        }
        self.link.flush();
        self.link.receive()
    }
}
