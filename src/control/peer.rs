//! The channel to one process. Any thread may send; only the event loop receives.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::Token;
use parking_lot::Mutex;

use super::ProcessKey;
use super::frame::{Frame, Violation};
use super::interfaces::MAX_ADDRESSES;
use super::link::{LinkError, TcpLink};
use super::message::{Identity, Message};
use super::refusal::{Answer, Refusal};
use super::waker::Waker;
use crate::error::Error;
use crate::observe::counters::Counters;
use crate::path::inventory::Inventory;
use crate::path::table::PathTable;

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
    channel: Mutex<Channel>,
    waker: Arc<Waker>,
}

#[derive(Default)]
struct Channel {
    link: Option<TcpLink>,
    generation: u64,
    rank: Option<u32>,
    /// The first is the peer's own choice once it has spoken, and until then the one in its handle.
    addresses: Vec<SocketAddr>,
    /// Sent and not acknowledged. The last has the sequence number `next_to_send - 1`.
    outbox: VecDeque<Vec<u8>>,
    next_to_send: u64,
    /// What `next_to_send` was after the last message about a session.
    session_messages_end: u64,
    next_to_receive: u64,
    owes_ack: bool,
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
    pub(super) fn new(identity: &Identity, is_self: bool, waker: Arc<Waker>) -> Self {
        let addresses = identity.addresses.iter().copied().take(MAX_ADDRESSES).collect();
        let channel =
            Mutex::new(Channel { addresses, to_self: is_self.then(Vec::new), ..Channel::default() });
        let (key, name) = (identity.key, identity.to_string());
        Self {
            key,
            host: identity.host.clone(),
            name,
            paths: Mutex::default(),
            inventory: Mutex::default(),
            counters: Mutex::default(),
            channel,
            waker,
        }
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
        let channel = &mut *self.channel.lock();
        if let Some(messages) = &mut channel.to_self {
            messages.push(message);
        } else {
            if matches!(message, Message::Session { .. }) {
                channel.session_messages_end = channel.next_to_send + 1;
            }
            let bytes = Frame::Message { sequence: channel.next_to_send, message }.encode();
            channel.next_to_send += 1;
            channel.unanswered_since.get_or_insert_with(Instant::now);
            if let Some(link) = &mut channel.link {
                write(link, &bytes);
            }
            channel.outbox.push_back(bytes);
        }
        if channel.link.is_none() && channel.death.is_none() {
            self.waker.wake_for(self.key);
        }
    }

    /// Keeps [`Self::liveness`] current while there is nothing else to say.
    pub fn ping(&self) {
        let channel = self.channel.lock();
        let is_quiet = channel.outbox.is_empty() && channel.to_self.is_none();
        drop(channel);
        if is_quiet {
            self.send(Message::Ping);
        }
    }

    pub fn liveness(&self, now: Instant) -> Liveness {
        let channel = self.channel.lock();
        match channel.last_dial_failure {
            _ if channel.is_healthy(now) => Liveness::Responsive,
            None => Liveness::Stopped,
            Some(_) => Liveness::Unreachable,
        }
    }

    /// Why the last dial failed, for a message about a peer that is not responsive.
    pub fn why_unreachable(&self) -> String {
        let failure = self.channel.lock().last_dial_failure.clone();
        failure.unwrap_or_else(|| "it does not answer".to_owned())
    }

    /// The rank that its launcher gave it, once it has had a link.
    pub fn rank(&self) -> Option<u32> {
        self.channel.lock().rank
    }

    pub fn death(&self) -> Option<Error> {
        self.channel.lock().death.clone()
    }

    /// The latest refusal of a dial. None while a link stands, since a dead peer's kernel would have closed that too.
    pub fn refusal(&self) -> Option<Refusal> {
        let channel = self.channel.lock();
        channel.refusal.filter(|_| channel.link.is_none())
    }

    pub fn contact(&self) -> PriorContact {
        self.channel.lock().contact
    }

    /// Whether its own kernel ended the last link. A firewall sends resets, but no FIN.
    pub fn has_closed_link(&self) -> bool {
        self.channel.lock().has_closed_link
    }

    pub fn has_had_link(&self) -> bool {
        self.generation() > 0
    }

    pub fn is_retired(&self) -> bool {
        self.channel.lock().is_retired
    }

    pub(super) fn addresses(&self) -> Vec<SocketAddr> {
        self.channel.lock().addresses.clone()
    }

    /// Whether it may have yet to hear about a session, such as how one ended.
    pub(super) fn has_unacked_session_messages(&self) -> bool {
        let channel = self.channel.lock();
        channel.next_to_send - (channel.outbox.len() as u64) < channel.session_messages_end
    }

    /// 0 if there has never been a link.
    pub(super) fn generation(&self) -> u64 {
        self.channel.lock().generation
    }

    pub(super) fn note_dials(&self, host_answers: bool, failure: Option<String>) {
        let mut channel = self.channel.lock();
        channel.last_dial_failure = failure.or(channel.last_dial_failure.take()).filter(|_| !host_answers);
        if host_answers && channel.contact == PriorContact::None {
            channel.contact = PriorContact::Made;
        }
    }

    /// Records a refusal. True if it is the first since the link was lost.
    pub(super) fn note_refusal(&self, refusal: Refusal) -> bool {
        let mut channel = self.channel.lock();
        channel.link.is_none() && channel.refusal.replace(refusal).is_none()
    }

    /// Forgets a reset, since its first address has accepted a dial. Another process there always does, so that stands.
    pub(super) fn withdraw_reset(&self) {
        self.channel.lock().refusal.take_if(|refusal| refusal.answer == Answer::Reset);
    }

    /// Takes `link` in place of any other, whose token it returns, and retransmits what is unacknowledged.
    pub(super) fn adopt(&self, mut link: TcpLink, identity: Identity, generation: u64) -> Option<Token> {
        let mut channel = self.channel.lock();
        link.send(&channel.outbox.iter().flatten().copied().collect::<Vec<u8>>());
        channel.addresses = identity.addresses.into_iter().take(MAX_ADDRESSES).collect();
        (channel.generation, channel.rank) = (generation, identity.rank);
        channel.unanswered_since = (!channel.outbox.is_empty()).then(Instant::now);
        (channel.last_dial_failure, channel.refusal, channel.contact) = (None, None, PriorContact::Made);
        channel.has_closed_link = false;
        channel.link.replace(link).map(|old| old.token)
    }

    /// Takes in what has arrived. After an error the link is gone.
    pub(super) fn receive(&self, messages: &mut Vec<Message>) -> Result<(), LinkError> {
        let mut channel = self.channel.lock();
        messages.extend(channel.to_self.iter_mut().flat_map(std::mem::take));
        channel.receive(messages).inspect_err(|error| {
            (channel.link, channel.has_closed_link) = (None, matches!(error, LinkError::Closed));
        })
    }

    /// Acknowledges what has come. False if the peer must be dialled.
    pub(super) fn tick(&self, now: Instant) -> bool {
        let channel = &mut *self.channel.lock();
        if let Some(link) = &mut channel.link {
            if std::mem::take(&mut channel.owes_ack) {
                link.queue(&Frame::Ack { next: channel.next_to_receive }.encode());
            }
            link.flush();
        }
        channel.link.is_none() || channel.is_healthy(now)
    }

    /// Stops all traffic with it. `death` is for its sessions. Returns the token of the link that it still had.
    ///
    /// The sequence numbers and the outbox stay, so that the channel can go on if the peer turns out to live.
    pub(super) fn retire(&self, death: Option<Error>) -> Option<Token> {
        let mut channel = self.channel.lock();
        if death.is_some() {
            channel.contact = PriorContact::Lost;
        } else if channel.contact == PriorContact::Made {
            channel.contact = PriorContact::None;
        }
        (channel.is_retired, channel.death, channel.refusal) = (true, death, None);
        channel.link.take().map(|link| link.token)
    }

    pub(super) fn reinstate(&self) {
        let mut channel = self.channel.lock();
        (channel.is_retired, channel.death, channel.last_dial_failure) = (false, None, None);
    }
}

impl Channel {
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
            match frame {
                Frame::Message { sequence, message } if sequence <= self.next_to_receive => {
                    self.owes_ack = true;
                    if sequence == self.next_to_receive {
                        self.next_to_receive += 1;
                        messages.push(message);
                    }
                }
                Frame::Ack { next } if next <= self.next_to_send => {
                    let unacknowledged = (self.next_to_send - next) as usize;
                    self.outbox.drain(..self.outbox.len().saturating_sub(unacknowledged));
                    self.unanswered_since = (!self.outbox.is_empty()).then(Instant::now);
                }
                _ => return Err(Violation::Malformed.into()),
            }
        }
        Ok(())
    }
}
