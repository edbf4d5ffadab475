//! The GPU's end of a connection: a ring of steps that it shares with a proxy or with another GPU.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicI64, AtomicU64};

use super::layout;
use super::protocol::{Protocol, Reader};
use super::view::View;

pub const STEPS: usize = 8;
/// In `ncclConnInfo::flags`: the NIC can work on the user's buffer.
const DIRECT_NIC: i32 = 4;
/// In `ncclConnFifo::mode`: the buffer is shared, and the proxy says where each step is.
const MODE_OFFSET: i32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Send,
    Receive,
}

/// How a thread group uses its connections.
#[derive(Clone, Copy)]
pub struct Usage {
    pub protocol: Protocol,
    pub steps_per_slice: usize,
    pub slices_per_chunk: usize,
    /// Which of a peer's connections. Collectives use 0.
    pub index: usize,
    /// The user's buffers are registered with the network.
    pub registered: bool,
}

pub struct Connection {
    usage: Usage,
    buffer: View,
    step_size: usize,
    /// The steps that the receiver has consumed, and those that the sender has filled.
    head: &'static AtomicU64,
    tail: &'static AtomicU64,
    /// Only a connection to a proxy has one.
    fifo: Option<Fifo>,
    saved_step: &'static AtomicU64,
    step: u64,
    reader: Option<Reader>,
    /// The NIC works on the user's buffer, and not on this connection's.
    pub zero_copy: bool,
}

/// Where the GPU tells the proxy each step's size, and learns its offset.
#[derive(Clone, Copy)]
enum Fifo {
    Entries { entries: View, entry_size: usize },
    Arrays { sizes: Option<View>, offsets: Option<View> },
}

impl Connection {
    /// `peers` is the channel's, and `step_size` the communicator's for this protocol.
    pub fn new(
        layout: layout::Connection,
        peers: View,
        peer: usize,
        direction: Direction,
        usage: Usage,
        step_size: usize,
    ) -> Self {
        let is_simple = usage.protocol == Protocol::Simple;
        let side = usize::from(direction == Direction::Receive);
        let (info, [tail, head, step]) = match layout {
            layout::Connection::Nccl { .. } => {
                (peers.follow(8 * peer).at(152 * (2 * side + usage.index)), [48, 56, 104])
            }
            layout::Connection::Rccl => (peers.at(112 * (6 * peer + 3 * side + usage.index)), [24, 32, 80]),
        };
        let mut connection = Self {
            usage,
            buffer: info.follow(8 * usage.protocol as usize),
            step_size,
            head: info.follow_optional(head).expect("the connection is not set up").atomic(0),
            tail: info.follow(tail).atomic(0),
            fifo: None,
            saved_step: info.atomic(step),
            step: 0,
            reader: None,
            zero_copy: false,
        };
        if let layout::Connection::Nccl { fifo_entry: entry_size } = layout {
            connection.fifo = info.follow_optional(96).map(|entries| Fifo::Entries { entries, entry_size });
            if is_simple {
                connection.step_size = info.get::<u32>(72) as usize;
                connection.zero_copy = usage.registered && info.get::<i32>(64) & DIRECT_NIC != 0;
            }
        } else {
            let (sizes, offsets) = (info.follow_optional(64), info.follow_optional(72));
            connection.fifo = sizes.or(offsets).map(|_| Fifo::Arrays { sizes, offsets });
        }
        connection
    }

    /// Carries on from where the last operation stopped, at a whole chunk.
    pub fn open(&mut self, direction: Direction) {
        let steps_per_chunk = self.usage.steps_per_slice * self.usage.slices_per_chunk;
        self.step = self.saved_step.load(Relaxed).next_multiple_of(steps_per_chunk as u64);
        if direction == Direction::Receive && self.usage.protocol == Protocol::Simple {
            self.head.store(self.step, Release);
            if self.zero_copy {
                // This lets the proxy receive into the user's buffer.
                self.set_size(0);
            }
        }
    }

    pub fn close(&self) {
        self.saved_step.store(self.step, Relaxed);
    }

    pub fn has_room(&self) -> bool {
        self.head.load(Acquire) + STEPS as u64 >= self.next_step()
    }

    pub fn write(&self, data: &[u8]) {
        if !self.zero_copy {
            self.usage.protocol.write(self.slot(), data, self.step + 1);
        }
    }

    /// Hands the slice to the receiver, or to the proxy.
    pub fn post_send(&mut self, len: usize) {
        self.set_size(self.usage.protocol.wire_size(len));
        self.step = self.next_step();
        let needs_tail = match self.usage.protocol {
            Protocol::Ll => false,
            Protocol::Ll128 => self.fifo.is_some(),
            Protocol::Simple => true,
        };
        if needs_tail {
            self.tail.store(self.step, Release);
        }
    }

    /// Whether the NIC may still read the user's buffer. The proxy sets a step's size to -1 once it is sent.
    pub fn is_sending_user_buffer(&self) -> bool {
        let Some(Fifo::Entries { entries, entry_size }) = self.fifo.filter(|_| self.zero_copy) else {
            return false;
        };
        let last = (self.step as usize - self.usage.steps_per_slice) % STEPS;
        size_field(entries, entry_size, last).load(Acquire) != -1
    }

    /// Whether the next slice has arrived.
    pub fn poll(&mut self, len: usize) -> bool {
        let protocol = self.usage.protocol;
        if protocol == Protocol::Simple {
            return self.tail.load(Acquire) >= self.next_step();
        }
        let slot = self.slot();
        self.reader.get_or_insert_with(|| Reader::new(protocol, len)).poll(slot, self.step + 1)
    }

    /// The slice that has arrived. `user_buffer` is where a zero-copy receive left it.
    pub fn read(&mut self, len: usize, user_buffer: View) -> Vec<u8> {
        match self.reader.take() {
            Some(reader) => reader.into_data(len),
            None if self.zero_copy => user_buffer.to_vec(len),
            None => self.slot().to_vec(len),
        }
    }

    /// Gives the slice's steps back to the sender.
    pub fn post_receive(&mut self) {
        self.step = self.next_step();
        self.head.store(self.step, Release);
    }

    fn next_step(&self) -> u64 {
        self.step + self.usage.steps_per_slice as u64
    }

    fn slot(&self) -> View {
        let index = self.step as usize % STEPS;
        let shared_offset = match self.fifo.filter(|_| self.usage.protocol == Protocol::Simple) {
            Some(Fifo::Entries { entries, entry_size }) if entries.get::<i32>(0) == MODE_OFFSET => {
                // The offset follows the mode, and has 4 or 8 bytes.
                Some(entries.at(index * entry_size + (entry_size - 16) / 2))
            }
            Some(Fifo::Arrays { offsets, .. }) => offsets.map(|offsets| offsets.at(4 * index)),
            _ => None,
        };
        let offset = shared_offset.map(|field| field.atomic::<AtomicI32>(0).load(Acquire) as usize);
        self.buffer.at(offset.unwrap_or(index * self.step_size))
    }

    fn set_size(&self, size: usize) {
        let index = self.step as usize % STEPS;
        match self.fifo {
            Some(Fifo::Entries { entries, entry_size }) => {
                size_field(entries, entry_size, index).store(size as i64, Release)
            }
            Some(Fifo::Arrays { sizes: Some(sizes), .. }) => {
                sizes.atomic::<AtomicI32>(4 * index).store(size as i32, Release)
            }
            _ => {}
        }
    }
}

/// An entry ends with the size and a pointer.
fn size_field(entries: View, entry_size: usize, index: usize) -> &'static AtomicI64 {
    entries.atomic((index + 1) * entry_size - 16)
}
