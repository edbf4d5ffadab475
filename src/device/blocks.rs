//! Small blocks of registered memory for credits and the like, many to a registration.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::error::Result;
use crate::verbs::{Access, Pd, PinnedPages};

/// The size of one registration: a block for each bit of [`Chunk::free`].
const CHUNK_LEN: usize = u32::BITS as usize * ControlBlock::LEN;
const ALL_FREE: u32 = u32::MAX;

/// Who besides this process may touch a block. Blocks share a registration only with their like.
#[derive(Clone, Copy)]
pub enum Exposure {
    /// Only its own NIC, as where a flush's byte lands.
    Private,
    /// The credits that a receiver has prepared, for its sender to fetch.
    PeerReads,
    /// A sender's ring of credits, or a probe's target.
    PeerWrites,
}

impl Exposure {
    fn access(self) -> Access {
        match self {
            Self::Private => Access::LOCAL_WRITE,
            Self::PeerReads => Access::REMOTE_READ,
            Self::PeerWrites => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        }
    }
}

/// A NIC's pools, one for each exposure.
#[derive(Default)]
pub(super) struct Pools([Arc<Pool>; 3]);

impl Pools {
    pub fn take(&self, exposure: Exposure, pd: impl FnOnce() -> Result<Arc<Pd>>) -> Result<ControlBlock> {
        self.0[exposure as usize].take(exposure.access(), pd)
    }
}

/// The chunks that have both free and taken blocks. A full chunk is held by its blocks alone.
#[derive(Default)]
struct Pool(Mutex<Vec<Arc<Chunk>>>);

/// One registration, cut into blocks. The atomics change only under the pool's lock.
struct Chunk {
    pages: PinnedPages,
    free: AtomicU32,
    /// Where the chunk is in the pool, while it is there.
    position: AtomicUsize,
    pool: Arc<Pool>,
}

/// A registered page without relaxed ordering. Drop it only when no QP can reach it any more.
pub struct ControlBlock {
    addr: usize,
    chunk: Arc<Chunk>,
}

impl Pool {
    fn take(self: &Arc<Self>, access: Access, pd: impl FnOnce() -> Result<Arc<Pd>>) -> Result<ControlBlock> {
        if let Some(block) = self.take_free() {
            // SAFETY: the block is mapped while its chunk lives, and has no other holder.
            unsafe { block.as_ptr().write_bytes(0, ControlBlock::LEN) };
            return Ok(block);
        }
        let pages = PinnedPages::new(&pd()?, CHUNK_LEN, access)?;
        let chunk =
            Arc::new(Chunk { pages, free: (ALL_FREE << 1).into(), position: 0.into(), pool: self.clone() });
        add_to_pool(&mut self.0.lock(), &chunk);
        Ok(ControlBlock { addr: chunk.pages.addr(), chunk })
    }

    fn take_free(&self) -> Option<ControlBlock> {
        let mut open = self.0.lock();
        let chunk = open.iter().rfind(|chunk| !chunk.pages.mr().is_lost())?.clone();
        let slot = chunk.free.load(Relaxed).trailing_zeros();
        if chunk.free.fetch_xor(1 << slot, Relaxed) == 1 << slot {
            remove_from_pool(&mut open, &chunk);
        }
        Some(ControlBlock { addr: chunk.pages.addr() + slot as usize * ControlBlock::LEN, chunk })
    }
}

fn add_to_pool(open: &mut Vec<Arc<Chunk>>, chunk: &Arc<Chunk>) {
    chunk.position.store(open.len(), Relaxed);
    open.push(chunk.clone());
}

fn remove_from_pool(open: &mut Vec<Arc<Chunk>>, chunk: &Chunk) {
    let position = chunk.position.load(Relaxed);
    open.swap_remove(position);
    if let Some(moved) = open.get(position) {
        moved.position.store(position, Relaxed);
    }
}

impl ControlBlock {
    pub const LEN: usize = 4096;

    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.addr as *mut u8
    }

    #[inline]
    pub fn addr(&self) -> u64 {
        self.addr as u64
    }

    #[inline]
    pub fn lkey(&self) -> u32 {
        self.chunk.pages.mr().lkey()
    }

    #[inline]
    pub fn rkey(&self) -> u32 {
        self.chunk.pages.mr().rkey()
    }
}

impl Drop for ControlBlock {
    /// The last block's own reference frees the chunk, after the lock is released.
    fn drop(&mut self) {
        let chunk = &self.chunk;
        let bit = 1 << ((self.addr - chunk.pages.addr()) / Self::LEN);
        let mut open = chunk.pool.0.lock();
        let free_before = chunk.free.fetch_or(bit, Relaxed);
        if free_before == 0 {
            add_to_pool(&mut open, chunk);
        } else if free_before | bit == ALL_FREE {
            remove_from_pool(&mut open, chunk);
        }
    }
}
