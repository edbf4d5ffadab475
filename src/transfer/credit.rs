//! A credit (NCCL's CTS) advertises one receive buffer.
//!
//! The sender polls for it while the NIC may be writing it in any byte order, so it carries a checksum over its
//! contents, its sequence number and the epoch's seed.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::memory::Keys;
use super::{QpLayout, WINDOW, slot_of};
use crate::sys::barrier;

/// The words of a credit on one rail.
const NARROW: usize = 4;
/// The words of a credit on several rails, with a key for each.
const WIDE: usize = 8;
const CHECKSUM: usize = NARROW - 1;
const SEED_MIX: u64 = 0x9e37_79b9_7f4a_7c15;

/// Where credits land at the sender, and where they are prepared at the receiver.
pub type Ring = [AtomicU64; WINDOW * WIDE];

/// The offset at which fetched credits land in the sender's ring. On one rail, written ones fill only its first half.
pub const FETCHED_AT: usize = WINDOW * NARROW * 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credit {
    pub address: u64,
    pub capacity: u32,
    pub tag: i32,
    /// The remote key on rail 0.
    pub first_key: u32,
    /// Buffers in the receive that this one belongs to.
    pub group_len: u32,
}

impl Credit {
    #[inline(always)]
    fn of([address, size_and_tag, header]: [u64; 3]) -> Self {
        let (capacity, tag) = (size_and_tag as u32, (size_and_tag >> 32) as i32);
        Self { address, capacity, tag, first_key: header as u32, group_len: (header >> 32) as u32 }
    }
}

/// How one epoch's credits are laid out and checked.
#[derive(Clone, Copy)]
pub struct Format {
    seed: u64,
    /// The words that hold the rails' keys; 0 on one rail.
    key_words: u8,
}

impl Format {
    pub fn of(layout: &QpLayout) -> Self {
        Self {
            seed: layout.seed ^ SEED_MIX,
            key_words: if layout.rails > 1 { layout.rails.div_ceil(2) } else { 0 },
        }
    }

    #[inline(always)]
    pub fn is_narrow(self) -> bool {
        self.key_words == 0
    }

    /// The same format, for a caller that knows there is one rail, so that the compiler knows too.
    #[inline(always)]
    pub fn narrow(self) -> Self {
        Self { key_words: 0, ..self }
    }

    /// The bytes of the ring that hold `count` credits, which must not wrap.
    #[inline(always)]
    pub fn bytes(self, first: u64, count: usize) -> Range<usize> {
        let len = 8 * if self.is_narrow() { NARROW } else { WIDE };
        slot_of(first) * len..(slot_of(first) + count) * len
    }

    #[inline(always)]
    pub fn write(self, ring: &Ring, sequence: u64, credit: &Credit, keys: &Keys) {
        let words = [
            credit.address,
            join(credit.capacity, credit.tag as u32),
            join(credit.first_key, credit.group_len),
        ];
        // The sender may fetch this before any post's barrier, and must not overtake the buffer's last use.
        barrier::release_to_device();
        let head = self.head(ring, sequence);
        head.iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        let mut sum = self.checksum(sequence, words);
        if !self.is_narrow() {
            sum = self.extend_by_keys(
                sum,
                #[inline(always)]
                |word| {
                    let pair = join(keys[2 * word], keys[2 * word + 1]);
                    wide_slot(ring, sequence)[1][word].store(pair, Relaxed);
                    pair
                },
            );
        }
        head[CHECKSUM].store(sum, Relaxed);
    }

    /// The credit, once all of it is there. It then stays as it is until its message has arrived.
    #[inline(always)]
    pub fn read(self, ring: &Ring, sequence: u64) -> Option<Credit> {
        self.read_if(ring, sequence, |_| true, |_| true)
    }

    /// [`Self::read`], if its group's length and its tag are wanted. Those are asked before they are known to be right.
    #[inline(always)]
    pub fn read_if(
        self,
        ring: &Ring,
        sequence: u64,
        wants_group_len: impl FnOnce(u32) -> bool,
        wants_tag: impl FnOnce(i32) -> bool,
    ) -> Option<Credit> {
        let head = self.head(ring, sequence);
        let header = head[2].load(Relaxed);
        if !wants_group_len((header >> 32) as u32) {
            return None;
        }
        let size_and_tag = head[1].load(Relaxed);
        if !wants_tag((size_and_tag >> 32) as i32) {
            return None;
        }
        let words = [head[0].load(Relaxed), size_and_tag, header];
        let mut sum = self.checksum(sequence, words);
        if !self.is_narrow() {
            let key_words = &wide_slot(ring, sequence)[1];
            sum = self.extend_by_keys(
                sum,
                #[inline(always)]
                |word| key_words[word].load(Relaxed),
            );
        }
        if sum == head[CHECKSUM].load(Relaxed) { Some(Credit::of(words)) } else { None }
    }

    /// Notes how a credit's place looks, unless the credit is there.
    pub fn watch(self, ring: &Ring, sequence: u64) -> Option<Watch> {
        let word = self.bytes(sequence, 1).start / 8 + CHECKSUM;
        let watch = Watch { checksum: ring[word].load(Relaxed), word: word as u16 };
        self.read(ring, sequence).is_none().then_some(watch)
    }

    /// Like [`Self::read`], among what the sender has fetched. A group's credits are never coalesced, and so never count.
    #[cold]
    #[inline(never)]
    pub fn read_fetched(self, ring: &Ring, sequence: u64) -> Option<Credit> {
        let head: &Words = &ring.as_chunks().0[WINDOW + slot_of(sequence)];
        let words = [0, 1, 2].map(|word| head[word].load(Relaxed));
        let is_whole = self.is_narrow() && self.checksum(sequence, words) == head[CHECKSUM].load(Relaxed);
        Some(Credit::of(words)).filter(|credit| is_whole && credit.group_len == 1)
    }

    #[inline(always)]
    fn head(self, ring: &Ring, sequence: u64) -> &Words {
        if self.is_narrow() { &ring.as_chunks().0[slot_of(sequence)] } else { &wide_slot(ring, sequence)[0] }
    }

    /// Adds each word of keys that is in use to a checksum.
    #[inline(always)]
    fn extend_by_keys(self, sum: u64, word: impl Fn(usize) -> u64) -> u64 {
        let mut sum = self.extend(sum, word(0));
        for index in 1..NARROW {
            if index >= self.key_words.into() {
                break;
            }
            sum = self.extend(sum, word(index));
        }
        sum
    }

    #[inline(always)]
    fn checksum(self, sequence: u64, words: [u64; 3]) -> u64 {
        // The number comes in after a fold, where no change of the address can cancel a change of lap.
        self.extend(self.extend(words[0] ^ self.seed, words[1]).wrapping_add(sequence), words[2])
    }

    #[inline(always)]
    fn extend(self, sum: u64, word: u64) -> u64 {
        fold(sum, word ^ self.seed)
    }
}

/// The checksum word of a credit that had not come. A glance at it is quicker than [`Format::read`].
#[derive(Clone, Copy, Default)]
pub struct Watch {
    checksum: u64,
    word: u16,
}

impl Watch {
    /// It misses a credit whose checksum had landed before the rest of it, so it must not be trusted for long.
    #[inline(always)]
    pub fn is_unchanged(&self, ring: &Ring) -> bool {
        ring[usize::from(self.word) % ring.len()].load(Relaxed) == self.checksum
    }
}

/// On several rails, the key on `rail` of a credit that [`Format::read`] has returned.
#[inline(always)]
pub fn key_on(ring: &Ring, sequence: u64, rail: usize) -> u32 {
    (wide_slot(ring, sequence)[1][rail / 2 % NARROW].load(Relaxed) >> (rail % 2 * 32)) as u32
}

type Words = [AtomicU64; NARROW];

/// The words that a narrow credit has too, and those with the keys.
#[inline(always)]
fn wide_slot(ring: &Ring, sequence: u64) -> &[Words; 2] {
    &ring.as_chunks().0.as_chunks().0[slot_of(sequence)]
}

#[inline(always)]
fn join(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline(always)]
fn fold(left: u64, right: u64) -> u64 {
    let product = u128::from(left) * u128::from(right);
    product as u64 ^ (product >> 64) as u64
}
