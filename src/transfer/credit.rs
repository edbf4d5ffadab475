//! A credit (NCCL's CTS) advertises one receive buffer.
//!
//! The sender polls for it while the NIC may be writing it in any byte order, so it carries a checksum over its
//! contents, its sequence number and the epoch's seed.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::memory::Keys;
use super::{MAX_GROUP, QpLayout, WINDOW, slot_of};
use crate::sys::barrier;

/// The words of a credit on one rail.
const NARROW: usize = 4;
/// The words of a credit on several rails, with a key for each.
const WIDE: usize = 8;
const SEED_MIX: u64 = 0x9e37_79b9_7f4a_7c15;

/// Where credits land at the sender, and where they are staged at the receiver.
pub type Ring = [AtomicU64; WINDOW * WIDE];

/// The offset at which fetched credits land in the sender's ring. On one rail, written ones fill only its first half.
pub const FETCHED_AT: usize = WINDOW * NARROW * 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credit {
    pub address: u64,
    pub capacity: u32,
    pub tag: i32,
    /// The remote key on rail 0.
    pub first_key: u32,
    /// Buffers in the receive that this one belongs to.
    pub group_len: u8,
}

impl Credit {
    #[inline(always)]
    fn of([address, size_and_tag, header]: [u64; 3]) -> Self {
        let (capacity, tag) = (size_and_tag as u32, (size_and_tag >> 32) as i32);
        Self { address, capacity, tag, first_key: header as u32, group_len: (header >> 56) as u8 }
    }

    #[inline(always)]
    fn has_possible_group(&self) -> bool {
        (1..=MAX_GROUP).contains(&self.group_len.into())
    }
}

/// The words of a credit, before their checksum is known to be right.
#[derive(Clone, Copy)]
pub struct Unverified {
    words: [u64; 3],
    checksum: u64,
    pub sequence: u64,
}

impl Unverified {
    #[inline(always)]
    pub fn seems_to_fit(&self, tag: i32, len: u32) -> bool {
        let credit = Credit::of(self.words);
        credit.tag == tag && len <= credit.capacity
    }
}

/// How one epoch's credits are laid out and checked.
#[derive(Clone, Copy)]
pub struct Format {
    seed: u64,
    wide: bool,
}

impl Format {
    pub fn of(layout: &QpLayout) -> Self {
        Self { seed: layout.seed ^ SEED_MIX, wide: layout.rails > 1 }
    }

    #[inline(always)]
    pub fn is_narrow(self) -> bool {
        !self.wide
    }

    /// The same format, for a caller that knows there is one rail, so that the compiler knows too.
    #[inline(always)]
    pub fn narrow(self) -> Self {
        Self { wide: false, ..self }
    }

    /// The bytes of the ring that hold `count` credits, which must not wrap.
    #[inline(always)]
    pub fn bytes(self, first: u64, count: usize) -> Range<usize> {
        let start = self.word_of(first) * 8;
        start..start + count * 8 * if self.wide { WIDE } else { NARROW }
    }

    #[inline(always)]
    pub fn write(self, ring: &Ring, sequence: u64, credit: &Credit, keys: &Keys) {
        let at = self.word_of(sequence);
        let words = [
            credit.address,
            join(credit.capacity, credit.tag as u32),
            join(credit.first_key, u32::from(credit.group_len) << 24 | u32::from(sequence as u16)),
        ];
        let mut sum = self.checksum(sequence, words);
        // The sender may fetch this before any post's barrier, and must not overtake the buffer's last use.
        barrier::release_to_device();
        if self.wide {
            for (word, pair) in ring[at + NARROW..at + WIDE].iter().zip(keys.chunks_exact(2)) {
                word.store(join(pair[0], pair[1]), Relaxed);
                sum = self.extend(sum, join(pair[0], pair[1]));
            }
        }
        ring[at].store(words[0], Relaxed);
        ring[at + 1].store(words[1], Relaxed);
        ring[at + 2].store(words[2], Relaxed);
        ring[at + 3].store(sum, Relaxed);
    }

    /// False only if the credit has not come. It is quicker than [`Self::read`].
    #[inline(always)]
    pub fn may_have_come(self, ring: &Ring, sequence: u64) -> bool {
        (ring[self.word_of(sequence) + 2].load(Relaxed) >> 32) as u16 == sequence as u16
    }

    /// The credit, once all of it is there. It then stays as it is until its message has arrived.
    #[inline(always)]
    pub fn read(self, ring: &Ring, sequence: u64) -> Option<Credit> {
        self.read_at(ring, self.word_of(sequence), sequence).filter(Credit::has_possible_group)
    }

    /// Like [`Self::read`], among what the sender has fetched.
    pub fn read_fetched(self, ring: &Ring, sequence: u64) -> Option<Credit> {
        let at = (!self.wide).then(|| FETCHED_AT / 8 + self.word_of(sequence))?;
        self.read_at(ring, at, sequence).filter(Credit::has_possible_group)
    }

    /// What seems to be the credit of a receive of one buffer, on one rail. It may be torn.
    #[inline(always)]
    pub fn peek_ungrouped(self, ring: &Ring, sequence: u64) -> Option<Unverified> {
        let at = self.narrow().word_of(sequence);
        let header = ring[at + 2].load(Relaxed);
        if (header >> 32) as u32 != 1 << 24 | u32::from(sequence as u16) {
            return None;
        }
        let words = [ring[at].load(Relaxed), ring[at + 1].load(Relaxed), header];
        Some(Unverified { words, checksum: ring[at + 3].load(Relaxed), sequence })
    }

    /// The credit, if what [`Self::peek_ungrouped`] saw was whole.
    #[inline(always)]
    pub fn verify(self, Unverified { words, checksum, sequence }: Unverified) -> Option<Credit> {
        (checksum == self.checksum(sequence, words)).then(|| Credit::of(words))
    }

    #[inline(always)]
    fn read_at(self, ring: &Ring, at: usize, sequence: u64) -> Option<Credit> {
        let header = ring[at + 2].load(Relaxed);
        if (header >> 32) as u16 != sequence as u16 {
            return None;
        }
        let words = [ring[at].load(Relaxed), ring[at + 1].load(Relaxed), header];
        let mut sum = self.checksum(sequence, words);
        if self.wide {
            sum = ring[at + NARROW..at + WIDE]
                .iter()
                .fold(sum, |sum, word| self.extend(sum, word.load(Relaxed)));
        }
        (sum == ring[at + 3].load(Relaxed)).then(|| Credit::of(words))
    }

    /// The key on `rail` of a credit that [`Self::read`] has returned.
    #[inline(always)]
    pub fn key(self, ring: &Ring, sequence: u64, rail: usize) -> u32 {
        let word = if self.wide { NARROW + rail / 2 } else { 2 };
        (ring[self.word_of(sequence) + word].load(Relaxed) >> (rail % 2 * 32)) as u32
    }

    #[inline(always)]
    fn word_of(self, sequence: u64) -> usize {
        if self.wide { slot_of(sequence) * WIDE } else { slot_of(sequence) * NARROW }
    }

    #[inline(always)]
    fn checksum(self, sequence: u64, words: [u64; 3]) -> u64 {
        self.extend(self.extend(words[0] ^ self.seed.wrapping_add(sequence), words[1]), words[2])
    }

    #[inline(always)]
    fn extend(self, sum: u64, word: u64) -> u64 {
        fold(sum, word ^ self.seed)
    }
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
