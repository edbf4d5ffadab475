//! Sequence numbers, acknowledgements and retransmission: what makes messages arrive once and in order. No I/O.
//!
//! A process may forget a peer with which it has no session, and its end of the channel with it. If the peer lives
//! after all, it sees a higher incarnation on their next link, and restarts its own end. The sessions that the old
//! incarnation had taken part in are lost then. Any other goes on, since an acknowledgement always precedes a reply: a
//! session that has had none has heard nothing from the old incarnation.

use std::collections::VecDeque;

use super::frame::{Frame, Violation};
use super::message::Message;
use crate::transfer::Role;

/// One end of the channel between two processes. It outlives the TCP links that carry it.
#[derive(Default)]
pub struct Channel {
    /// Sent and not acknowledged. The first has the sequence number `first_unacked`.
    outbox: VecDeque<Message>,
    first_unacked: u64,
    next_to_receive: u64,
    owes_ack: bool,
    /// `None` before the first link.
    peer_incarnation: Option<u64>,
    /// The newest sessions that both ends have known.
    shared: SessionNumbers,
    /// What `shared` was at the last restart. These sessions and all older ones are lost.
    lost: SessionNumbers,
}

/// A session's number for each of this end's roles. Senders give them out in rising order.
#[derive(Clone, Copy, Default)]
struct SessionNumbers {
    sending: Option<u64>,
    receiving: Option<u64>,
}

impl Channel {
    /// Queues `message`, and returns the bytes for the present link.
    pub fn send(&mut self, message: Message) -> Vec<u8> {
        let sequence = self.next_to_send();
        self.outbox.push_back(message.clone());
        [self.take_ack(), Frame::Message { sequence, message }.encode()].concat()
    }

    /// Whether a later incarnation of the peer's end has been seen.
    pub fn is_stale(&self, peer_incarnation: u64) -> bool {
        Some(peer_incarnation) < self.peer_incarnation
    }

    /// Moves to a new link, and returns its first bytes: an `Ack`, and all that is unacknowledged.
    pub fn resume(&mut self, peer_incarnation: u64) -> Vec<u8> {
        if self.peer_incarnation.replace(peer_incarnation) != Some(peer_incarnation) {
            (self.first_unacked, self.next_to_receive, self.lost) = (0, 0, self.shared);
        }
        self.owes_ack = true;
        let mut bytes = self.take_ack();
        for (sequence, message) in (self.first_unacked..).zip(self.outbox.iter().cloned()) {
            bytes.extend(Frame::Message { sequence, message }.encode());
        }
        bytes
    }

    /// An `Ack` if one is owed, or else no bytes.
    pub fn take_ack(&mut self) -> Vec<u8> {
        match std::mem::take(&mut self.owes_ack) {
            true => Frame::Ack { next: self.next_to_receive }.encode(),
            false => Vec::new(),
        }
    }

    /// Takes a frame in, and returns its message unless that is a duplicate.
    pub fn receive(&mut self, frame: Frame) -> Result<Option<Message>, Violation> {
        match frame {
            Frame::Message { sequence, message } if sequence <= self.next_to_receive => {
                self.owes_ack = true;
                if sequence < self.next_to_receive {
                    return Ok(None);
                }
                self.next_to_receive += 1;
                self.shared.receiving = self.shared.receiving.max(senders_number(&message));
                Ok(Some(message))
            }
            Frame::Unnumbered(message) => Ok(Some(message)),
            Frame::Ack { next } if next <= self.next_to_send() => {
                for acked in self.outbox.drain(..next.saturating_sub(self.first_unacked) as usize) {
                    self.shared.sending = self.shared.sending.max(senders_number(&acked));
                }
                self.first_unacked = self.first_unacked.max(next);
                if self.outbox.is_empty() {
                    // Thousands of channels are idle for most of their lives.
                    self.outbox = VecDeque::new();
                }
                Ok(None)
            }
            _ => Err(Violation::Malformed),
        }
    }

    /// Whether the peer has forgotten the session in which this end has `role`.
    pub fn has_lost(&self, role: Role, number: u64) -> bool {
        Some(number) <= if role == Role::Sender { self.lost.sending } else { self.lost.receiving }
    }

    pub fn has_unacked(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Whether the peer may have yet to hear about a session, such as how one ended.
    pub fn has_unacked_session_messages(&self) -> bool {
        self.outbox.iter().any(|message| matches!(message, Message::Session { .. }))
    }

    /// Whether so many messages have been acknowledged.
    pub fn has_acked(&self, count: u64) -> bool {
        self.first_unacked >= count.min(self.next_to_send())
    }

    pub fn next_to_send(&self) -> u64 {
        self.first_unacked + self.outbox.len() as u64
    }
}

/// The number of the session, if `message` comes from its sender.
fn senders_number(message: &Message) -> Option<u64> {
    match message {
        Message::Session { id, to: Role::Receiver, .. } => Some(*id),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::frame::{Decoder, preamble};
    use crate::control::message::SessionMsg;

    fn message(to: Role) -> Message {
        Message::Session { id: 1, to, message: SessionMsg::Accept }
    }

    /// Returns the number of messages that came out.
    fn deliver(bytes: &[u8], to: &mut Channel) -> usize {
        let mut decoder = Decoder::default();
        decoder.feed(&[&preamble(), bytes].concat());
        std::iter::from_fn(|| decoder.next_frame().unwrap())
            .filter_map(|frame| to.receive(frame).unwrap())
            .count()
    }

    #[test]
    fn a_session_that_has_had_a_reply_is_never_opened_at_the_next_incarnation() {
        for reply_is_retransmitted in [false, true] {
            let [mut sender, mut receiver] = [(); 2].map(|()| Channel::default());
            let _ = (sender.resume(1), receiver.resume(1));
            assert_eq!(deliver(&sender.send(message(Role::Receiver)), &mut receiver), 1);
            let reply = receiver.send(message(Role::Sender));
            let reply = if reply_is_retransmitted { receiver.resume(1) } else { reply };
            assert_eq!(deliver(&reply, &mut sender), 1);

            assert_eq!(deliver(&sender.resume(2), &mut Channel::default()), 0);
            assert!(sender.has_lost(Role::Sender, 1) && !sender.has_lost(Role::Receiver, 1));
            assert!(sender.is_stale(1) && !sender.is_stale(2));
        }
    }
}
