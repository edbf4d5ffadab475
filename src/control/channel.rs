//! Sequence numbers, acknowledgements and retransmission: what makes messages arrive once and in order. No I/O.

use std::collections::VecDeque;

use super::frame::{Frame, Violation};
use super::message::Message;

/// One end of the channel between two processes. It outlives the TCP links that carry it.
#[derive(Default)]
pub struct Channel {
    /// Sent and not acknowledged. The first has the sequence number `first_unacked`.
    outbox: VecDeque<Message>,
    first_unacked: u64,
    next_to_receive: u64,
    owes_ack: bool,
}

impl Channel {
    /// Queues `message`, and returns the bytes for the present link.
    pub fn send(&mut self, message: Message) -> Vec<u8> {
        let sequence = self.next_to_send();
        self.outbox.push_back(message.clone());
        Frame::Message { sequence, message }.encode()
    }

    /// The bytes with which a new link begins.
    pub fn retransmit(&self) -> Vec<u8> {
        let numbered = (self.first_unacked..).zip(self.outbox.iter().cloned());
        numbered.flat_map(|(sequence, message)| Frame::Message { sequence, message }.encode()).collect()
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
                Ok(Some(message))
            }
            Frame::Unnumbered(message) => Ok(Some(message)),
            Frame::Ack { next } if next <= self.next_to_send() => {
                self.outbox.drain(..next.saturating_sub(self.first_unacked) as usize);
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

    pub fn has_unacked(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Whether the peer may have yet to hear about a session, such as how one ended.
    pub fn has_unacked_session_messages(&self) -> bool {
        self.outbox.iter().any(|message| matches!(message, Message::Session { .. }))
    }

    fn next_to_send(&self) -> u64 {
        self.first_unacked + self.outbox.len() as u64
    }
}
