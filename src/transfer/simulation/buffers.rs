//! The caller's memory at one end. A buffer is used again as soon as its request is done.

use std::ops::Range;

use crate::handle::Handle;
use crate::transfer::LINE;
use crate::transfer::memory::{Buffer, Region, Regions};

const STRIDE: u64 = 1 << 32;
/// Lines count from the start of a buffer, wherever that is.
const FIRST: u64 = STRIDE + 24;
const FLAG: usize = 8;

#[derive(Default)]
struct Slot {
    message: Option<usize>,
    bytes: Vec<u8>,
}

/// Slots belong to a host and a GPU registration in turn.
pub struct Buffers {
    pub regions: Regions,
    handles: [Handle; 2],
    slots: Vec<Slot>,
    free: Vec<usize>,
    epoch: u32,
}

impl Buffers {
    pub fn new() -> Self {
        let mut regions = Regions::new(0);
        let region = |on_gpu| Region { address: FIRST, len: STRIDE << 16, on_gpu, ..Region::default() };
        let handles = [false, true].map(|on_gpu| regions.insert(region(on_gpu)).unwrap());
        Self { regions, handles, slots: Vec::new(), free: Vec::new(), epoch: 0 }
    }

    /// Each epoch has keys of its own, as after a move to other NICs.
    pub fn register(&mut self, epoch: u32) {
        self.epoch = epoch;
        for (slot, handle) in self.handles.into_iter().enumerate() {
            self.regions.set_keys(handle, std::array::from_fn(|rail| key(epoch, slot, rail)));
        }
    }

    pub fn open(&mut self, message: usize, len: u32) -> (usize, Buffer) {
        let slot = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() - 1
        });
        self.slots[slot].message = Some(message);
        (slot, self.regions.check(self.handles[slot % 2], FIRST + slot as u64 * STRIDE, len).unwrap().0)
    }

    pub fn clear(&mut self, slot: usize, capacity: u32) {
        self.slots[slot].bytes.clear();
        self.slots[slot].bytes.resize(capacity as usize, 0);
    }

    pub fn close(&mut self, slot: usize) -> &[u8] {
        self.slots[slot].message = None;
        self.free.push(slot);
        &self.slots[slot].bytes
    }

    /// The message whose buffer the NIC is about to touch.
    pub fn access(&self, address: u64, given_key: u32, rail: usize) -> usize {
        assert_eq!(
            given_key,
            key(self.epoch, slot_of(address), rail),
            "a key of another epoch, region or rail"
        );
        self.slots[slot_of(address)].message.expect("the NIC touched a buffer that was reported done")
    }

    pub fn is_on_gpu(address: u64) -> bool {
        slot_of(address) % 2 == 1
    }

    /// Writes part of one line, and then reads that line as a GPU does: a set flag vouches for all of it.
    pub fn land(&mut self, address: u64, bytes: &[u8], expected: &[u8]) {
        let (memory, start) = (&mut self.slots[slot_of(address)].bytes, offset_of(address));
        assert!(start + bytes.len() <= memory.len(), "a write beyond the end of its receive");
        memory[start..start + bytes.len()].copy_from_slice(bytes);
        let first = start - start % LINE as usize;
        let line = first..first + LINE as usize;
        if let Some(seen) = memory.get(line.clone())
            && let Some(expected) = expected.get(line)
        {
            let flag = |line: &[u8]| *line.last_chunk::<FLAG>().unwrap();
            if flag(seen) != [0; FLAG] {
                assert!(flag(seen) == flag(expected), "the reader saw a stale flag");
                assert!(seen == expected, "the reader saw a torn line");
            }
        }
    }
}

fn key(epoch: u32, slot: usize, rail: usize) -> u32 {
    (epoch + 1) << 8 | (slot as u32 % 2) << 4 | rail as u32
}

fn slot_of(address: u64) -> usize {
    ((address - FIRST) / STRIDE) as usize
}

pub fn offset_of(address: u64) -> usize {
    ((address - FIRST) % STRIDE) as usize
}

/// The bytes of a write that fall on each line of its target.
pub fn pieces(target: u64, len: u32) -> Vec<Range<usize>> {
    if len == 0 {
        return Vec::new();
    }
    let (line, skew) = (LINE as usize, offset_of(target) % LINE as usize);
    let end = skew + len as usize;
    (0..end).step_by(line).map(|start| start.max(skew) - skew..end.min(start + line) - skew).collect()
}
