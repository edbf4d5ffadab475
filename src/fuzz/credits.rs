//! A sender and a receiver with an honest caller, and a peer that sends any credits, immediates and reports.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::Deserialize;

use super::script;
use crate::handle::Handle;
use crate::transfer::credit::{Credit, FETCHED_AT, Format, Ring};
use crate::transfer::imm_data::ImmData;
use crate::transfer::memory::{Buffer, Keys, Region, Regions};
use crate::transfer::receiver::{Receiver, RecvQueues};
use crate::transfer::sender::{Extent, SendCookie, SendQueues, Sender, Write};
use crate::transfer::{Delivered, MAX_GROUP, QpLayout, WINDOW};

const MEMORY: Range<u64> = 1 << 32..(1 << 32) + (1 << 18);
const MAX_WRITE: u32 = 1 << 15;

#[derive(Deserialize)]
enum Act {
    /// With a right checksum, for `count` messages from `sequence` on.
    Credits {
        sequence: u8,
        count: u8,
        group_len: u8,
        tag: i32,
        capacity: u32,
        address: u64,
    },
    Scribble {
        word: u16,
        value: u64,
    },
    Send {
        tag: i32,
        len: u32,
        count: u8,
    },
    Acknowledge {
        count: u8,
    },
    Receive {
        group_len: u8,
        len: u32,
        count: u8,
    },
    Immediates {
        first: u32,
        /// The distance from each to the next.
        step: u32,
        count: u8,
    },
    Test,
    Epoch {
        theirs: Delivered,
        layout: QpLayout,
        window: u8,
    },
    Fetch,
}

struct Queues {
    ring: Ring,
    unacknowledged: VecDeque<(usize, SendCookie)>,
}

impl SendQueues for Queues {
    fn ring(&self) -> &Ring {
        &self.ring
    }

    fn outstanding(&self, _: usize) -> usize {
        self.unacknowledged.len()
    }

    fn room(&self, _: usize) -> usize {
        WINDOW - self.unacknowledged.len()
    }

    fn post(&mut self, qp: usize, writes: impl IntoIterator<Item = Write>) {
        for write in writes {
            check_source(write.extent);
            self.unacknowledged.push_back((qp, write.cookie()));
        }
    }

    fn gather(&mut self, _: usize, extent: Extent) {
        check_source(extent);
    }

    fn try_post_gathered(&mut self, qp: usize, count: u8, _: ImmData, send: u8) -> bool {
        let has_room = self.room(qp) > 0;
        self.unacknowledged.extend(has_room.then_some((qp, SendCookie { send, ended: count, len: 0 })));
        has_room
    }

    fn fetch_credits(&mut self, _: Range<usize>) {
        let (sent, fetched) = self.ring.split_at(FETCHED_AT / 8);
        sent.iter().zip(fetched).for_each(|(word, copy)| copy.store(word.load(Relaxed), Relaxed));
    }
}

fn check_source(Extent { source, len, .. }: Extent) {
    let is_inside = source >= MEMORY.start && source + u64::from(len) <= MEMORY.end;
    assert!(len == 0 || is_inside, "a write from outside the send's memory");
}

impl RecvQueues for Queues {
    fn own_ring(&self) -> &Ring {
        &self.ring
    }

    fn replenish_recvs(&mut self) {}

    fn try_send_credits(&mut self, bytes: Range<usize>) -> bool {
        assert!(bytes.end <= size_of::<Ring>());
        true
    }
}

struct Ends {
    regions: Regions,
    memory: Handle,
    layout: QpLayout,
    sender: Sender,
    outward: Queues,
    sends: Vec<Handle>,
    /// The numbers that sends have taken.
    numbers: Vec<u64>,
    receiver: Receiver,
    inward: Queues,
    receives: Vec<Handle>,
}

pub fn credits(input: &[u8]) {
    let mut ends = Ends::new();
    // A violation ends the session, which then only reports.
    let _ = script(input).try_for_each(|act| ends.perform(act));
    let Ends { sender, sends, numbers, receiver, .. } = ends;
    assert_eq!(sender.reported(), (numbers.len() - sends.len()) as u64);
    assert!(receiver.reported() <= receiver.arrived());
    assert!(sender.delivered().also.len() <= WINDOW && receiver.delivered().also.len() <= WINDOW);
}

impl Ends {
    fn new() -> Self {
        let queues =
            || Queues { ring: std::array::from_fn(|_| AtomicU64::new(0)), unacknowledged: VecDeque::new() };
        let (mut regions, mut sender) = (Regions::new(0), Sender::new(0));
        let region = Region { address: MEMORY.start, len: MEMORY.end - MEMORY.start, ..Region::default() };
        sender.resume(QpLayout::SINGLE_QP, MAX_WRITE);
        let mut receiver = Receiver::new(0);
        receiver.resume(QpLayout::SINGLE_QP, WINDOW);
        Self {
            memory: regions.insert(region).unwrap(),
            regions,
            layout: QpLayout::SINGLE_QP,
            sender,
            outward: queues(),
            sends: Vec::new(),
            numbers: Vec::new(),
            receiver,
            inward: queues(),
            receives: Vec::new(),
        }
    }

    fn perform(&mut self, act: Act) -> crate::error::Result<()> {
        match act {
            Act::Credits { sequence, count, group_len, tag, capacity, address } => {
                let credit = Credit { address, capacity, tag, first_key: 0, group_len: group_len.into() };
                for sequence in (u64::from(sequence)..).take(count.into()) {
                    Format::of(&self.layout).write(&self.outward.ring, sequence, &credit, &Keys::default());
                }
            }
            Act::Scribble { word, value } => {
                if let Some(word) = self.outward.ring.get(usize::from(word)) {
                    word.store(value, Relaxed);
                }
            }
            Act::Send { tag, len, count } => drop((0..count).try_for_each(|_| self.send(tag, len))),
            Act::Acknowledge { count } => {
                self.sender.begin_poll();
                for (qp, cookie) in (0..count).map_while(|_| self.outward.unacknowledged.pop_front()) {
                    if self.layout.rails > 1 {
                        self.sender.on_acknowledged_by(qp % usize::from(self.layout.rails), cookie);
                    } else {
                        self.sender.on_acknowledged(cookie);
                    }
                }
                self.sender.advance(&mut self.outward, &self.regions);
            }
            Act::Receive { group_len, len, count } => {
                (0..count).try_for_each(|_| self.receive(usize::from(group_len) % MAX_GROUP + 1, len))?
            }
            Act::Immediates { first, step, count } => {
                let mut immediates =
                    (0..count).map(|later| ImmData(first.wrapping_add(step.wrapping_mul(later.into()))));
                immediates.try_for_each(|imm| self.receiver.on_imm(imm))?;
                self.receiver.advance_if_due(&mut self.inward, &self.regions);
            }
            Act::Test => self.test(),
            Act::Epoch { theirs, layout, window } if layout.is_valid() => {
                self.outward.unacknowledged.clear();
                self.layout = layout;
                self.sender.settle(&theirs);
                self.sender.resume(layout, MAX_WRITE);
                self.receiver.settle(&theirs)?;
                self.receiver.resume(layout, window.into());
                self.receiver.advance(&mut self.inward, &self.regions);
            }
            Act::Epoch { .. } => {}
            Act::Fetch => self.outward.fetch_credits(0..FETCHED_AT),
        }
        Ok(())
    }

    /// It ends where the memory does, so that one byte too many shows.
    fn buffer(&self, len: u32) -> Buffer {
        let len = len.min((MEMORY.end - MEMORY.start) as u32);
        self.regions.check(self.memory, MEMORY.end - u64::from(len), len).unwrap().0
    }

    fn send(&mut self, tag: i32, len: u32) -> Option<()> {
        let buffer = self.buffer(len);
        let checked = (buffer, self.regions.of(&buffer));
        let (qps, route) = (&mut self.outward, self.sender.route(buffer.len as usize));
        let handle = self
            .sender
            .try_send(route, qps, &self.regions, || Some(checked), tag)
            .unwrap_or_else(|| self.sender.send(qps, &self.regions, checked, tag, |_, _| {}))?;
        let send = self.sender.request(handle).unwrap();
        let number = send.sequence;
        assert!(send.buffer.len <= buffer.len);
        assert!(!self.numbers.contains(&number), "two sends took one credit");
        self.numbers.push(number);
        self.sends.push(handle);
        Some(())
    }

    fn receive(&mut self, group_len: usize, len: u32) -> crate::error::Result<()> {
        let (buffer, qps) = (self.buffer(len), &mut self.inward);
        let checked = (buffer, self.regions.of(&buffer));
        let handle = match self.receiver.try_receive::<false>(qps, group_len, |_| Some((checked, 0))) {
            Some(handle) => handle,
            None => {
                self.receiver
                    .receive(Some(qps), &self.regions, (group_len, Default::default()), |_| Ok((buffer, 0)))?
            }
        };
        self.receives.push(handle);
        Ok(())
    }

    fn test(&mut self) {
        self.sends.retain(|&handle| self.sender.finish(handle).is_none());
        self.receives.retain(|&handle| {
            let capacities: Vec<_> = self
                .receiver
                .request(handle)
                .unwrap()
                .targets()
                .iter()
                .map(|target| target.buffer.len)
                .collect();
            !self.receiver.finish(handle, |position, size| assert!(size <= capacities[position]))
        });
    }
}
