//! One peer process: its TCP link, its channel, and what dials have shown about it.
//!
//! Any thread may send; only the event loop receives.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use mio::Token;
use parking_lot::Mutex;

use super::ProcessKey;
use super::channel::Channel;
use super::frame::{Frame, LinkHeader};
use super::interfaces::MAX_ADDRESSES;
use super::link::{LinkError, NewLink, TcpLink};
use super::message::{Identity, Message};
use super::refusal::{Answer, Refusal};
use super::waker::Waker;
use crate::error::{Error, error};
use crate::observe::counters::Counters;
use crate::path::HostId;
use crate::path::inventory::Inventory;
use crate::path::table::PathTable;
use crate::transfer::Role;

/// How long a message may be unacknowledged before the peer is dialled again. An `Ack` is due within a tenth of it.
const ACK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Liveness {
    Responsive,
    /// The process says nothing, but its kernel takes connections, or no dial has failed yet. Silence alone proves
    /// nothing: it may be this process that was stopped.
    Stopped,
    Unreachable,
}

/// What was known of a peer before its address refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PriorContact {
    /// Nothing, or nothing since a time when no session needed it.
    #[default]
    None,
    /// Its address took a connection.
    Made,
    /// Its sessions were failed, and it has not been heard from since.
    Lost,
}

pub struct Peer {
    pub key: ProcessKey,
    pub host: String,
    /// Host and pid.
    pub name: String,
    pub paths: Mutex<PathTable>,
    pub inventory: Mutex<Option<Arc<Inventory>>>,
    pub counters: Mutex<Counters>,
    host_id: OnceLock<HostId>,
    /// See [`LinkHeader::incarnation`].
    incarnation: u64,
    state: Mutex<State>,
    waker: Arc<Waker>,
}

#[derive(Default)]
struct State {
    link: Option<TcpLink>,
    generation: u64,
    rank: Option<u32>,
    /// The first is the peer's own choice once it has spoken, and until then the one in its handle.
    addresses: Vec<SocketAddr>,
    channel: Channel,
    /// This process's own, with which each link begins.
    own_inventory: Option<Arc<Inventory>>,
    unanswered_since: Option<Instant>,
    /// Since its host last answered.
    last_dial_failure: Option<String>,
    /// The latest at its first address, since the last link.
    refusal: Option<Refusal>,
    contact: PriorContact,
    /// Its last link ended with a FIN.
    has_closed_link: bool,
    /// It is off the active list, and is not dialled.
    is_retired: bool,
    death: Option<Error>,
    /// A process reaches itself without a socket.
    to_self: Option<Vec<Message>>,
}

impl Peer {
    pub(super) fn new(identity: &Identity, me: ProcessKey, incarnation: u64, waker: Arc<Waker>) -> Self {
        let addresses = identity.addresses.iter().copied().take(MAX_ADDRESSES).collect();
        let state =
            Mutex::new(State { addresses, to_self: (identity.key == me).then(Vec::new), ..State::default() });
        let (key, name) = (identity.key, identity.to_string());
        Self {
            key,
            host: identity.host.clone(),
            name,
            paths: Mutex::default(),
            inventory: Mutex::default(),
            counters: Mutex::default(),
            host_id: OnceLock::new(),
            incarnation,
            state,
            waker,
        }
    }

    /// Takes in what the peer says of its NICs.
    pub fn set_inventory(&self, inventory: Inventory) {
        self.host_id.get_or_init(|| inventory.host_id());
        *self.inventory.lock() = Some(Arc::new(inventory));
    }

    /// By its first inventory, so that it never changes once a QP leads there.
    pub fn host_id(&self) -> HostId {
        self.host_id.get().copied().unwrap_or_default()
    }

    /// Sends without blocking. The message arrives once and in order, on this link or a later one, unless the peer dies.
    pub fn send(&self, message: Message) {
        self.post(message, TcpLink::send);
    }

    /// Like [`Self::send`], but it waits for the next message or tick, which saves the peer a wake-up.
    pub fn send_with_next(&self, message: Message) {
        self.post(message, TcpLink::queue);
    }

    fn post(&self, message: Message, write: fn(&mut TcpLink, &[u8])) {
        let state = &mut *self.state.lock();
        if let Some(messages) = &mut state.to_self {
            messages.push(message);
        } else {
            let bytes = state.channel.send(message);
            state.unanswered_since.get_or_insert_with(Instant::now);
            if let Some(link) = &mut state.link {
                write(link, &bytes);
            }
        }
        if state.link.is_none() && state.death.is_none() {
            self.waker.wake_for(self.key);
        }
    }

    /// Tells the peer this process's inventory, now or on the next link. Only the latest is kept for that.
    pub(super) fn publish(&self, inventory: &Arc<Inventory>) {
        let state = &mut *self.state.lock();
        state.own_inventory = Some(inventory.clone());
        if let Some(messages) = &mut state.to_self {
            messages.push(Message::Inventory(Inventory::clone(inventory)));
            self.waker.wake_for(self.key);
        } else if let Some(link) = &mut state.link {
            link.send(&inventory_frame(inventory));
        }
    }

    /// Keeps [`Self::liveness`] current while there is nothing else to say.
    pub fn ping(&self) {
        let state = self.state.lock();
        let is_quiet = !state.channel.has_unacked() && state.to_self.is_none();
        drop(state);
        if is_quiet {
            self.send(Message::Ping);
        }
    }

    /// Pings it in any case. Once it [has acknowledged](Self::has_acknowledged) the result, it has lived since.
    pub fn ask_for_sign_of_life(&self) -> u64 {
        self.send(Message::Ping);
        self.state.lock().channel.next_to_send()
    }

    pub fn has_acknowledged(&self, messages: u64) -> bool {
        self.state.lock().channel.has_acked(messages)
    }

    pub fn liveness(&self, now: Instant) -> Liveness {
        let state = self.state.lock();
        match state.last_dial_failure {
            _ if state.is_healthy(now) => Liveness::Responsive,
            None => Liveness::Stopped,
            Some(_) => Liveness::Unreachable,
        }
    }

    /// Why the last dial failed, for a message about a peer that is not responsive.
    pub fn why_unreachable(&self) -> String {
        let failure = self.state.lock().last_dial_failure.clone();
        failure.unwrap_or_else(|| "it does not answer".to_owned())
    }

    /// The rank that its launcher gave it, once it has had a link.
    pub fn rank(&self) -> Option<u32> {
        self.state.lock().rank
    }

    /// Why the session in which this end has `role` cannot go on: the peer has died, or has forgotten it.
    pub fn failure(&self, role: Role, number: u64) -> Option<Error> {
        let state = self.state.lock();
        if !state.channel.has_lost(role, number) {
            return state.death.clone();
        }
        let forgotten = error!(
            PeerFailed,
            "{} has ended this connection and forgotten it, since it could not reach this process over TCP. Look in \
             its log, and check any firewall",
            self.name
        );
        Some(forgotten.secondary())
    }

    pub(super) fn death(&self) -> Option<Error> {
        self.state.lock().death.clone()
    }

    /// The latest refusal of a dial. None while a link stands, since a dead peer's kernel would have closed that too.
    pub fn refusal(&self) -> Option<Refusal> {
        let state = self.state.lock();
        state.refusal.filter(|_| state.link.is_none())
    }

    pub fn contact(&self) -> PriorContact {
        self.state.lock().contact
    }

    /// Whether its own kernel ended the last link. A firewall sends resets, but no FIN.
    pub fn has_closed_link(&self) -> bool {
        self.state.lock().has_closed_link
    }

    pub fn has_had_link(&self) -> bool {
        self.generation() > 0
    }

    pub fn is_retired(&self) -> bool {
        self.state.lock().is_retired
    }

    pub(super) fn addresses(&self) -> Vec<SocketAddr> {
        self.state.lock().addresses.clone()
    }

    pub(super) fn has_unacked_session_messages(&self) -> bool {
        self.state.lock().channel.has_unacked_session_messages()
    }

    /// 0 if there has never been a link.
    pub(super) fn generation(&self) -> u64 {
        self.state.lock().generation
    }

    /// What this end says of itself on a new link.
    pub(super) fn header(&self, me: &Identity, link: &TcpLink, generation: u64) -> LinkHeader {
        LinkHeader {
            identity: me.clone(),
            generation,
            incarnation: self.incarnation,
            is_apart: link.is_apart,
        }
    }

    /// Whether the peer sent `header` before it last forgot this process.
    pub(super) fn is_stale(&self, header: &LinkHeader) -> bool {
        self.state.lock().channel.is_stale(header.incarnation)
    }

    pub(super) fn note_dials(&self, host_answers: bool, failure: Option<String>) {
        let mut state = self.state.lock();
        state.last_dial_failure = failure.or(state.last_dial_failure.take()).filter(|_| !host_answers);
        if host_answers && state.contact == PriorContact::None {
            state.contact = PriorContact::Made;
        }
    }

    /// Records a refusal. True if it is the first since the link was lost.
    pub(super) fn note_refusal(&self, refusal: Refusal) -> bool {
        let mut state = self.state.lock();
        state.link.is_none() && state.refusal.replace(refusal).is_none()
    }

    /// Forgets a reset, since its first address has accepted a dial. Another process there always does, so that stands.
    pub(super) fn withdraw_reset(&self) {
        self.state.lock().refusal.take_if(|refusal| refusal.answer == Answer::Reset);
    }

    /// Takes `link` in place of any other, whose token it returns, and retransmits what is unacknowledged.
    pub(super) fn adopt(&self, NewLink { mut link, header }: NewLink) -> Option<Token> {
        let LinkHeader { identity, generation, incarnation, .. } = header;
        let mut state = self.state.lock();
        if let Some(inventory) = &state.own_inventory {
            link.queue(&inventory_frame(inventory));
        }
        link.send(&state.channel.resume(incarnation));
        state.addresses = identity.addresses.into_iter().take(MAX_ADDRESSES).collect();
        (state.generation, state.rank) = (generation, identity.rank);
        state.unanswered_since = state.channel.has_unacked().then(Instant::now);
        (state.last_dial_failure, state.refusal, state.contact) = (None, None, PriorContact::Made);
        state.has_closed_link = false;
        state.link.replace(link).map(|old| old.token)
    }

    /// Takes in what has arrived. After an error the link is gone.
    pub(super) fn receive(&self, messages: &mut Vec<Message>) -> Result<(), LinkError> {
        let mut state = self.state.lock();
        messages.extend(state.to_self.iter_mut().flat_map(std::mem::take));
        state.receive(messages).inspect_err(|error| {
            (state.link, state.has_closed_link) = (None, matches!(error, LinkError::Closed));
        })
    }

    /// Acknowledges what has come. False if the peer must be dialled.
    pub(super) fn tick(&self, now: Instant) -> bool {
        let state = &mut *self.state.lock();
        if let Some(link) = &mut state.link {
            link.send(&state.channel.take_ack());
        }
        state.link.is_none() || state.is_healthy(now)
    }

    /// Stops all traffic with it. `death` is for its sessions. Returns the token of the link that it still had.
    ///
    /// The channel stays, so that it can go on if the peer turns out to live.
    pub(super) fn retire(&self, death: Option<Error>) -> Option<Token> {
        let mut state = self.state.lock();
        if death.is_some() {
            state.contact = PriorContact::Lost;
        } else if state.contact == PriorContact::Made {
            state.contact = PriorContact::None;
        }
        (state.is_retired, state.death, state.refusal) = (true, death, None);
        state.link.take().map(|link| link.token)
    }

    pub(super) fn reinstate(&self) {
        let mut state = self.state.lock();
        (state.is_retired, state.death, state.last_dial_failure) = (false, None, None);
        self.waker.wake_for(self.key);
    }
}

fn inventory_frame(inventory: &Inventory) -> Vec<u8> {
    Frame::Unnumbered(Message::Inventory(inventory.clone())).encode()
}

impl State {
    fn is_healthy(&self, now: Instant) -> bool {
        let is_silent =
            self.unanswered_since.is_some_and(|since| now.saturating_duration_since(since) >= ACK_TIMEOUT);
        self.to_self.is_some() || self.link.is_some() && !is_silent
    }

    fn receive(&mut self, messages: &mut Vec<Message>) -> Result<(), LinkError> {
        let Some(link) = &mut self.link else { return Ok(()) };
        link.flush();
        while let Some(frame) = link.receive()? {
            self.last_dial_failure = None;
            let is_ack = matches!(frame, Frame::Ack { .. });
            messages.extend(self.channel.receive(frame)?);
            if is_ack {
                self.unanswered_since = self.channel.has_unacked().then(Instant::now);
            }
        }
        Ok(())
    }
}
