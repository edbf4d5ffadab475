//! One open receive, its buffers, and their credits.

use super::staging::Landing;
use super::window::Window;
use crate::handle::Handle;
use crate::transfer::MAX_GROUP;
use crate::transfer::credit::{Credit, Format, Ring};
use crate::transfer::memory::{Buffer, Keys, Regions};

/// One buffer of a receive.
#[derive(Clone, Copy, Default)]
pub struct Target {
    pub buffer: Buffer,
    pub tag: i32,
    /// The size of its message, once that has arrived.
    pub size: u32,
}

impl Target {
    #[inline(always)]
    pub(super) fn prepare(&self, format: Format, ring: &Ring, sequence: u64, keys: &Keys, group_len: u8) {
        let Buffer { address, len: capacity, .. } = self.buffer;
        format.write(
            ring,
            sequence,
            &Credit { address, capacity, tag: self.tag, first_key: keys[0], group_len: group_len.into() },
            keys,
        );
    }
}

/// An open receive. With one buffer it uses only its first cache line.
#[derive(Default)]
#[repr(C)]
pub struct Receive {
    pub(super) count: u8,
    /// The targets whose message has not arrived.
    pub(super) unfilled: u8,
    pub first_sequence: u64,
    /// The flush that must finish before this is reported done, if Keel started one.
    pub flush: Handle,
    pub(super) targets: [Target; MAX_GROUP],
}

impl Receive {
    #[inline(always)]
    pub fn targets(&self) -> &[Target] {
        &self.targets[..usize::from(self.count).min(MAX_GROUP)]
    }

    #[inline(always)]
    pub fn target(&self, position: usize) -> &Target {
        &self.targets[position]
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.count.into()
    }

    #[inline(always)]
    pub fn is_delivered(&self) -> bool {
        self.unfilled == 0
    }

    pub(super) fn has_arrived(&self, position: usize, window: &Window) -> bool {
        window.has_arrived(self.first_sequence + position as u64)
    }

    /// Writes the credit of one of its buffers.
    pub(super) fn prepare(
        &self,
        position: usize,
        landing: &Landing,
        format: Format,
        ring: &Ring,
        regions: &Regions,
    ) {
        let mut target = self.targets[position];
        let keys = match landing.addresses[position] {
            Some(address) => {
                target.buffer.address = address;
                &landing.keys
            }
            None => &regions.of(&target.buffer).keys,
        };
        target.prepare(format, ring, self.first_sequence + position as u64, keys, self.count);
    }

    #[inline(always)]
    pub(super) fn open(&mut self, count: u8, first_sequence: u64) {
        (self.count, self.unfilled) = (count, count);
        (self.first_sequence, self.flush) = (first_sequence, Handle::NULL);
    }
}
