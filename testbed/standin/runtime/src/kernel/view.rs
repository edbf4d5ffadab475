//! Reading NCCL's device structs by offset.

use std::sync::atomic::{AtomicI32, AtomicI64, AtomicU32, AtomicU64};
use std::{ptr, slice};

use crate::memory;

/// A place in the memory that a kernel works on. Offsets and lengths are taken on trust, as a GPU takes them.
#[derive(Clone, Copy)]
pub struct View(*mut u8);

/// The types that any bytes are a value of.
pub trait Plain {}
macro_rules! plain {
    ($($type:ty),+) => { $(impl Plain for $type {})+ };
}
plain!(u8, u16, u32, u64, usize, i32, AtomicI32, AtomicI64, AtomicU32, AtomicU64);

impl View {
    /// # Safety
    /// Everything that is reached from the view must be valid, and in the layout that its users assume.
    pub unsafe fn new(address: usize) -> Self {
        Self(memory::reach(address))
    }

    pub fn at(self, offset: usize) -> Self {
        Self(self.0.wrapping_add(offset))
    }

    /// What the pointer at an offset points to.
    pub fn follow(self, offset: usize) -> Self {
        self.resolve(self.get(offset))
    }

    pub fn follow_optional(self, offset: usize) -> Option<Self> {
        Some(self.follow(offset)).filter(|view| !view.0.is_null())
    }

    /// The place at an address that was read from this view.
    pub fn resolve(self, address: usize) -> Self {
        Self(memory::reach(address))
    }

    pub fn get<T: Plain + Copy>(self, offset: usize) -> T {
        // SAFETY: by `new`.
        unsafe { self.at(offset).0.cast::<T>().read_unaligned() }
    }

    /// A field that the proxy, a NIC or another GPU uses at the same time.
    pub fn atomic<T: Plain + Sync>(self, offset: usize) -> &'static T {
        // SAFETY: by `new`. No reference is kept beyond the kernel's run.
        unsafe { &*self.at(offset).0.cast::<T>() }
    }

    pub fn read(self, into: &mut [u8]) {
        if !into.is_empty() {
            // SAFETY: by `new`.
            unsafe { ptr::copy_nonoverlapping(self.0, into.as_mut_ptr(), into.len()) }
        }
    }

    pub fn to_vec(self, len: usize) -> Vec<u8> {
        // SAFETY: by `new`.
        if len == 0 { Vec::new() } else { unsafe { slice::from_raw_parts(self.0, len) }.to_vec() }
    }

    pub fn write(self, bytes: &[u8]) {
        if !bytes.is_empty() {
            // SAFETY: by `new`.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.0, bytes.len()) }
        }
    }
}

/// A bit field.
pub fn bits(word: impl Into<u64>, first: u32, count: u32) -> usize {
    (word.into() >> first & ((1 << count) - 1)) as usize
}
