//! What NCCL holds in place of pointers. A handle is never dereferenced, so a stale or made-up one is only an error.
//!
//! From the top: a generation (23 bits), the kind (3), the comm's slot (18), an index within the comm (20).
#![forbid(unsafe_code)]

pub mod slab;
pub mod table;

use crate::sys::random::nonce;

pub const SLOT_BITS: u32 = 18;
pub const INDEX_BITS: u32 = 20;
const KIND_SHIFT: u32 = INDEX_BITS + SLOT_BITS;
const GENERATION_SHIFT: u32 = KIND_SHIFT + 3;
const INDEX_MASK: u64 = (1 << INDEX_BITS) - 1;

/// What a handle stands for. None is 0, so no handle is null, or one of NCCL's small sentinels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Context = 1,
    Listener,
    Comm,
    Memory,
    Send,
    Receive,
    Flush,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Handle(pub u64);

impl Handle {
    pub const NULL: Self = Self(0);

    /// The first handle of this kind in a slot. Its generation is random, so it differs from what the slot's last comm
    /// handed out.
    pub fn first(kind: Kind, slot: usize) -> Self {
        Self(nonce() << GENERATION_SHIFT | (kind as u64) << KIND_SHIFT | (slot as u64) << INDEX_BITS)
    }

    /// A random handle, for things that are looked up in a map.
    pub fn unique(kind: Kind) -> Self {
        Self(Self::first(kind, 0).0 | nonce() >> (64 - KIND_SHIFT))
    }

    #[inline(always)]
    pub fn next_generation(self) -> Self {
        Self(self.0.wrapping_add(1 << GENERATION_SHIFT))
    }

    pub fn is(self, kind: Kind) -> bool {
        self.0 >> KIND_SHIFT & 7 == kind as u64
    }

    #[inline(always)]
    pub fn is_null(self) -> bool {
        self == Self::NULL
    }

    #[inline(always)]
    pub fn slot(self) -> usize {
        (self.0 >> INDEX_BITS) as usize & ((1 << SLOT_BITS) - 1)
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        (self.0 & INDEX_MASK) as usize
    }
}

impl std::fmt::Display for Handle {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:#x}", self.0)
    }
}
