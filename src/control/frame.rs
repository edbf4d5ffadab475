//! The bytes on a link: a preamble that no version will change, then frames that each begin with their length.

use serde::{Deserialize, Serialize};

use super::PROTOCOL_VERSION;
use super::ProcessKey;
use super::message::{Identity, Message, sanitize};

const MAGIC: [u8; 6] = *b"KEELnk";
const PREAMBLE_LEN: usize = MAGIC.len() + 2;
const LENGTH_LEN: usize = 4;
/// The longest first frame. It bounds what a client without the key can make us hold.
const MAX_FIRST_FRAME: usize = 1024;
const MAX_FRAME: usize = 256 * 1024;

/// What each end says of itself when a link begins.
#[derive(Debug, Serialize, Deserialize)]
pub struct LinkHeader {
    pub identity: Identity,
    /// Counts the links that the two have had, so that a late `Hello` cannot replace a newer link.
    pub generation: u64,
    /// Numbers the sender's end of the channel. A higher one shows that it has forgotten the other end.
    pub incarnation: u64,
    /// The sender's end of this link is on an interface that shares no cable with its RDMA NICs.
    pub is_apart: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    /// The dialler's first frame.
    Hello {
        to: ProcessKey,
        from: LinkHeader,
    },
    /// The answer: this link stands, in place of any earlier one.
    Welcome(LinkHeader),
    /// The process that was asked for is not here.
    UnknownPeer,
    Message {
        sequence: u64,
        message: Message,
    },
    /// Every message before this one has come.
    Ack {
        next: u64,
    },
    /// A message of which only the latest matters: the inventory. It is not acknowledged, and each link begins with it.
    Unnumbered(Message),
}

/// How the other end broke the protocol.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("it does not speak Keel's protocol")]
    NotKeel,
    #[error("it speaks protocol version {0} and this Keel {PROTOCOL_VERSION}")]
    Version(u16),
    #[error("it sent a control message of {0} bytes, and the limit is {1}")]
    TooLong(usize, usize),
    #[error("it sent a malformed control message")]
    Malformed,
}

pub fn preamble() -> Vec<u8> {
    [&MAGIC[..], &PROTOCOL_VERSION.to_le_bytes()].concat()
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = postcard::to_extend(self, vec![0; LENGTH_LEN]).expect("a vector takes any frame");
        if let Self::Hello { from, .. } | Self::Welcome(from) = self {
            bytes.extend(from.identity.rank.into_iter().flat_map(u32::to_le_bytes));
        }
        let len = (bytes.len() - LENGTH_LEN) as u32;
        bytes[..LENGTH_LEN].copy_from_slice(&len.to_le_bytes());
        bytes
    }
}

/// Cuts a link's incoming bytes into frames.
#[derive(Default)]
pub struct Decoder {
    bytes: Vec<u8>,
    past_preamble: bool,
    past_first_frame: bool,
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    pub fn next_frame(&mut self) -> Result<Option<Frame>, Violation> {
        if !self.past_preamble {
            if self.bytes.iter().zip(MAGIC).any(|(&seen, expected)| seen != expected) {
                return Err(Violation::NotKeel);
            }
            let Some(&[.., low, high]) = self.bytes.first_chunk::<PREAMBLE_LEN>() else { return Ok(None) };
            match u16::from_le_bytes([low, high]) {
                PROTOCOL_VERSION => self.bytes.drain(..PREAMBLE_LEN),
                other => return Err(Violation::Version(other)),
            };
            self.past_preamble = true;
        }
        let Some((length, rest)) = self.bytes.split_first_chunk::<LENGTH_LEN>() else { return Ok(None) };
        let len = u32::from_le_bytes(*length) as usize;
        let limit = if self.past_first_frame { MAX_FRAME } else { MAX_FIRST_FRAME };
        if len > limit {
            return Err(Violation::TooLong(len, limit));
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let (mut frame, tail) = postcard::take_from_bytes(body).map_err(|_| Violation::Malformed)?;
        if let Frame::Hello { from, .. } | Frame::Welcome(from) = &mut frame {
            from.identity.rank = tail.first_chunk().copied().map(u32::from_le_bytes);
        }
        if let Frame::Message { message, .. } | Frame::Unnumbered(message) = &mut frame
            && let Message::Inventory(inventory) = message
        {
            sanitize(inventory);
        }
        self.bytes.drain(..LENGTH_LEN + len);
        if self.bytes.is_empty() {
            // Thousands of links are idle for most of their lives.
            self.bytes = Vec::new();
        }
        self.past_first_frame = true;
        Ok(Some(frame))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8]) -> Result<Vec<Frame>, Violation> {
        let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
        for &byte in bytes {
            decoder.feed(&[byte]);
            frames.extend(decoder.next_frame()?);
        }
        Ok(frames)
    }

    #[test]
    fn frames_arrive_whole_however_they_are_cut() {
        let bytes = [preamble(), Frame::UnknownPeer.encode(), Frame::Ack { next: 300 }.encode()].concat();
        assert!(matches!(decode(&bytes).unwrap()[..], [Frame::UnknownPeer, Frame::Ack { next: 300 }]));
    }

    #[test]
    fn a_welcome_may_end_in_a_rank() {
        for rank in [None, Some(70_000)] {
            let identity = Identity { key: ProcessKey(1), host: "a".into(), pid: 2, addresses: vec![], rank };
            let bytes = [
                preamble(),
                Frame::Welcome(LinkHeader { identity, generation: 3, incarnation: 4, is_apart: true })
                    .encode(),
            ]
            .concat();
            let frames = decode(&bytes).unwrap();
            assert!(matches!(&frames[..], [Frame::Welcome(from)] if from.identity.rank == rank));
        }
    }

    #[test]
    fn bad_input_is_refused_as_early_as_it_shows() {
        let after_first_frame = |tail: &[u8]| [&preamble(), &Frame::UnknownPeer.encode(), tail].concat();
        assert_eq!(decode(b"G").unwrap_err(), Violation::NotKeel);
        assert_eq!(decode(b"KEELnk\x07\0").unwrap_err(), Violation::Version(7));
        assert_eq!(
            decode(&[preamble(), vec![0, 8, 0, 0]].concat()).unwrap_err(),
            Violation::TooLong(2048, 1024)
        );
        assert!(matches!(decode(&after_first_frame(&[0, 0, 8, 0])), Err(Violation::TooLong(_, MAX_FRAME))));
        assert_eq!(decode(&after_first_frame(&[1, 0, 0, 0, 99])).unwrap_err(), Violation::Malformed);
    }
}
