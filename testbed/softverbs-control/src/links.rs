//! The links that QPs share, as they lie in the shared state: cables, the spines' links, and PCIe links.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crate::shared::AtomicDuration;

pub const MAX_SPINES: usize = 32;
pub const MAX_LEAVES: usize = 16;
pub const MAX_BOND_MEMBERS: usize = 8;
pub const MAX_PCIE_LINKS: usize = 16;
const MAX_BOND_ORDER: usize = 16;

/// `N` full-duplex links of one rate.
#[repr(C)]
pub struct Links<const N: usize> {
    /// 0 for no limit.
    bytes_per_second: AtomicU64,
    queues: [[Queue; 2]; N],
}

/// One direction of a link, which serves its bursts in the order of their booking.
#[repr(C)]
struct Queue {
    free_at_ns: AtomicU64,
    bytes: AtomicU64,
}

/// Seen from the host or the leaf.
#[derive(Clone, Copy)]
pub enum Way {
    Out,
    In,
}

/// A queue on some route, with its rate.
#[derive(Clone, Copy)]
pub struct Hop<'a> {
    queue: &'a Queue,
    bytes_per_second: u64,
}

#[repr(C)]
pub struct SpineState {
    pub is_dead: AtomicBool,
    pub loss: AtomicFraction,
    pub delay: AtomicDuration,
    /// By leaf.
    pub links: Links<MAX_LEAVES>,
}

#[repr(transparent)]
pub struct AtomicFraction(AtomicU64);

/// How a bond's driver deals its members to QPs that have no flow label.
#[repr(C)]
pub struct BondOrder {
    dealt: AtomicU32,
    /// 0 for the members in turn.
    len: AtomicU32,
    members: [AtomicU32; MAX_BOND_ORDER],
}

impl<const N: usize> Links<N> {
    /// `None` if there is no limit.
    pub fn hop(&self, link: usize, way: Way) -> Option<Hop<'_>> {
        let bytes_per_second = self.bytes_per_second.load(Relaxed);
        (bytes_per_second != 0).then(|| Hop { queue: &self.queues[link][way as usize], bytes_per_second })
    }

    /// A new rate empties the queues, since the QPs then book their bursts again.
    pub(crate) fn set_rate(&self, bytes_per_second: Option<u64>) {
        let rate = bytes_per_second.unwrap_or(0);
        if self.bytes_per_second.swap(rate, Relaxed) != rate {
            self.queues.iter().flatten().for_each(|queue| queue.free_at_ns.store(0, Relaxed));
        }
    }

    pub(crate) fn bytes(&self, link: usize, way: Way) -> u64 {
        self.queues[link][way as usize].bytes.load(Relaxed)
    }
}

impl Hop<'_> {
    /// Queues a burst that is ready at that time, and returns when it has left.
    pub fn book(self, ready_ns: u64, len: u64) -> u64 {
        let duration = len * 1_000_000_000 / self.bytes_per_second;
        self.queue.bytes.fetch_add(len, Relaxed);
        self.queue.free_at_ns.fetch_max(ready_ns, Relaxed);
        self.queue.free_at_ns.fetch_add(duration, Relaxed) + duration
    }
}

impl PartialEq for Hop<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.queue, other.queue) && self.bytes_per_second == other.bytes_per_second
    }
}

impl AtomicFraction {
    pub fn load(&self) -> f64 {
        f64::from_bits(self.0.load(Relaxed))
    }

    pub(crate) fn store(&self, fraction: f64) {
        assert!((0.0..=1.0).contains(&fraction), "{fraction} is no fraction");
        self.0.store(fraction.to_bits(), Relaxed);
    }
}

impl BondOrder {
    /// The member for the next QP.
    pub fn deal(&self, members: usize) -> usize {
        let turn = self.dealt.fetch_add(1, Relaxed);
        let member = turn.checked_rem(self.len.load(Relaxed));
        member.map_or(turn, |place| self.members[place as usize].load(Relaxed)) as usize % members
    }

    pub(crate) fn set(&self, order: &[u32]) {
        assert!(order.len() <= MAX_BOND_ORDER, "an order has at most {MAX_BOND_ORDER} places");
        self.members.iter().zip(order).for_each(|(place, &member)| place.store(member, Relaxed));
        self.len.store(order.len() as u32, Relaxed);
        self.dealt.store(0, Relaxed);
    }
}
