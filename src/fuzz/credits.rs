//! Each transfer machine with an honest caller, and a peer that sends any credits, notices and reports.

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
use crate::transfer::receiver::{Receiver, RecvQueues, Target};
use crate::transfer::sender::{ChunkLimits, SendCookie, SendQueues, Sender, Write};
use crate::transfer::{Delivered, MAX_GROUP, QpLayout, WINDOW};

const MEMORY: Range<u64> = 1 << 32..(1 << 32) + (1 << 18);
const CUTS: ChunkLimits = ChunkLimits { longest_write: 1 << 15, longest_with_notice: 8192 };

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
    Notices {
        first: u32,
        len: u32,
        count: u8,
    },
    Test,
    Epoch {
        theirs: Delivered,
        layout: QpLayout,
        window: u8,
    },
    Fetch,
    /// The short way of `test`, which polls this notice.
    TestOldest {
        notice: u32,
        len: u32,
    },
}

struct Wire {
    ring: Ring,
    unacknowledged: VecDeque<(usize, Option<SendCookie>)>,
}

impl SendQueues for Wire {
    fn ring(&self) -> &Ring {
        &self.ring
    }

    fn has_room(&self, _: usize) -> bool {
        self.unacknowledged.len() < WINDOW
    }

    fn write(&mut self, lane: usize, write: &Write) {
        let is_inside = write.source >= MEMORY.start && write.source + u64::from(write.len) <= MEMORY.end;
        assert!(write.len == 0 || is_inside, "a write from outside the send's memory");
        self.unacknowledged.push_back((lane, write.receipt));
    }

    fn fetch_credits(&mut self, _: Range<usize>) {
        let (sent, fetched) = self.ring.split_at(FETCHED_AT / 8);
        sent.iter().zip(fetched).for_each(|(word, copy)| copy.store(word.load(Relaxed), Relaxed));
    }
}

impl RecvQueues for Wire {
    fn staging(&self) -> &Ring {
        &self.ring
    }

    fn has_room(&self) -> bool {
        true
    }

    fn expect_notices(&mut self, expected: usize) {
        assert!(expected <= WINDOW);
    }

    fn send_credits(&mut self, bytes: Range<usize>, expected: usize) {
        self.expect_notices(expected);
        assert!(bytes.end <= size_of::<Ring>());
    }
}

struct Ends {
    regions: Regions,
    memory: Handle,
    layout: QpLayout,
    sender: Sender,
    outward: Wire,
    sends: Vec<Handle>,
    /// The numbers that sends have taken.
    numbers: Vec<u64>,
    receiver: Receiver,
    inward: Wire,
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
        let wire =
            || Wire { ring: std::array::from_fn(|_| AtomicU64::new(0)), unacknowledged: VecDeque::new() };
        let (mut regions, mut sender) = (Regions::new(0), Sender::new(0));
        let region = Region { address: MEMORY.start, len: MEMORY.end - MEMORY.start, ..Region::default() };
        sender.resume(QpLayout::SINGLE_LANE, CUTS);
        Self {
            memory: regions.insert(region).unwrap(),
            regions,
            layout: QpLayout::SINGLE_LANE,
            sender,
            outward: wire(),
            sends: Vec::new(),
            numbers: Vec::new(),
            receiver: Receiver::new(0),
            inward: wire(),
            receives: Vec::new(),
        }
    }

    fn perform(&mut self, act: Act) -> crate::error::Result<()> {
        match act {
            Act::Credits { sequence, count, group_len, tag, capacity, address } => {
                let credit = Credit { address, capacity, tag, first_key: 0, group_len };
                for sequence in (u64::from(sequence)..).take(count.into()) {
                    Format::of(&self.layout).write(&self.outward.ring, sequence, &credit, &Keys::default());
                }
            }
            Act::Scribble { word, value } => {
                self.outward
                    .ring
                    .get(usize::from(word))
                    .into_iter()
                    .for_each(|word| word.store(value, Relaxed));
            }
            Act::Send { tag, len, count } => drop((0..count).try_for_each(|_| self.send(tag, len))),
            Act::Acknowledge { count } => {
                for (lane, receipt) in (0..count).map_while(|_| self.outward.unacknowledged.pop_front()) {
                    receipt.into_iter().for_each(|receipt| self.sender.on_acknowledged(lane, receipt));
                }
                self.sender.advance(&mut self.outward, &self.regions);
            }
            Act::Receive { group_len, len, count } => {
                (0..count).try_for_each(|_| self.receive(usize::from(group_len) % MAX_GROUP + 1, len))?
            }
            Act::Notices { first, len, count } => {
                let mut notices = (0..count).map(|later| ImmData(first.wrapping_add(later.into())));
                notices.try_for_each(|notice| self.receiver.on_notice(notice, len))?;
                self.receiver.advance_if_due(&mut self.inward, &self.regions);
            }
            Act::Test => self.test(),
            Act::Epoch { theirs, layout, window } if layout.is_valid() => {
                self.outward.unacknowledged.clear();
                self.layout = layout;
                self.sender.settle(&theirs);
                self.sender.resume(layout, CUTS);
                self.receiver.settle(&theirs)?;
                self.receiver.resume(layout, window.into());
                self.receiver.advance(&mut self.inward, &self.regions);
            }
            Act::Epoch { .. } => {}
            Act::TestOldest { notice, len } => {
                let Some(&oldest) = self.receives.first() else { return Ok(()) };
                let capacity = self.receiver.request(oldest).unwrap().targets()[0].buffer.len;
                if let Some(size) =
                    self.receiver.finish_plain(oldest, || Some((ImmData(notice), len))).flatten()
                {
                    assert!(size <= capacity);
                    self.receives.remove(0);
                }
            }
            Act::Fetch => self.outward.fetch_credits(0..FETCHED_AT),
        }
        Ok(())
    }

    /// It ends where the memory does, so that one byte too many shows.
    fn buffer(&self, len: u32) -> Buffer {
        let len = len.min((MEMORY.end - MEMORY.start) as u32);
        self.regions.check(self.memory, MEMORY.end - u64::from(len), len).unwrap()
    }

    fn send(&mut self, tag: i32, len: u32) -> Option<()> {
        let buffer = self.buffer(len);
        let (handle, sent) = self.sender.send(&mut self.outward, &self.regions, buffer, tag)?;
        let number = self.sender.request(handle).unwrap().sequence;
        assert!(sent <= buffer.len);
        assert!(!self.numbers.contains(&number), "two sends took one credit");
        self.numbers.push(number);
        self.sends.push(handle);
        Some(())
    }

    fn receive(&mut self, group_len: usize, len: u32) -> crate::error::Result<()> {
        let target = Target { buffer: self.buffer(len), tag: 0, size: 0 };
        let is_plain = group_len == 1 && self.layout.qps() == 1;
        let plain = is_plain
            .then(|| self.receiver.receive_plain(&mut self.inward, &self.regions, &Keys::default(), target));
        if let Some(handle) = plain.flatten() {
            self.receives.push(handle);
        } else {
            self.receives.push(self.receiver.receive(group_len, |_| Ok(target))?);
            self.receiver.advance(&mut self.inward, &self.regions);
        }
        Ok(())
    }

    fn test(&mut self) {
        self.sends.retain(|&handle| self.sender.finish(handle).unwrap().is_none());
        self.receives.retain(|&handle| {
            let receive = self.receiver.request(handle).unwrap();
            if !receive.is_delivered() {
                return true;
            }
            assert!(receive.targets().iter().all(|target| target.size <= target.buffer.len));
            if self.receiver.finish_plain(handle, || None).is_none() {
                self.receiver.release(handle);
            }
            false
        });
    }
}
