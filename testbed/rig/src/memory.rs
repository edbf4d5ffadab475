//! The kinds of memory that NCCL registers. softverbs supplies a GPU's.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use keel_driver::{Buffer, Comm, Registration, Result};
use serde::{Deserialize, Serialize};
use softverbs_control::{GpuBuffer, Softverbs};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Memory {
    Host,
    /// GPU memory, registered through peer memory.
    Gpu,
    /// GPU memory, registered through a descriptor that is closed at once, as NCCL closes it.
    DmaBuf,
}

impl Memory {
    pub const ALL: [Self; 3] = [Self::Host, Self::Gpu, Self::DmaBuf];

    /// Registers new, zeroed memory. With `needs_flush`, what arrives in a GPU's shows only after a flush.
    pub fn allocate(self, comm: &Comm, size: usize, needs_flush: bool) -> Result<Registration> {
        Allocation::new(self, size, needs_flush).register(comm)
    }
}

struct Allocation {
    buffer: Buffer,
    dma_buf: Option<OwnedFd>,
}

impl Allocation {
    fn new(memory: Memory, size: usize, needs_flush: bool) -> Self {
        if memory == Memory::Host {
            return Self { buffer: Buffer::new(size), dma_buf: None };
        }
        let allocate = if needs_flush { Softverbs::gpu_buffer_needing_flush } else { Softverbs::gpu_buffer };
        let gpu = allocate(Softverbs::load(), size);
        Self { dma_buf: (memory == Memory::DmaBuf).then(|| gpu.export_dma_buf()), buffer: gpu_buffer(gpu) }
    }

    fn register(&self, comm: &Comm) -> Result<Registration> {
        match &self.dma_buf {
            Some(fd) => comm.register_dma_buf(&self.buffer, 0, fd.as_raw_fd()),
            None => comm.register(&self.buffer),
        }
    }
}

/// One buffer of each kind of memory, which comms register whole and use a part of.
#[derive(Default)]
pub(crate) struct Pool {
    allocations: [Option<Allocation>; Memory::ALL.len()],
    used: usize,
}

impl Pool {
    const SIZE: usize = 64 << 20;

    pub fn allocate(&mut self, memory: Memory, comm: &Comm, size: usize) -> Result<Registration> {
        let whole = self.allocations[memory as usize]
            .get_or_insert_with(|| Allocation::new(memory, Self::SIZE, false));
        self.used += size;
        Ok(whole.register(comm)?.into_part(self.used - size..self.used))
    }
}

/// softverbs' GPU memory as a buffer, which owns it.
pub fn gpu_buffer(gpu: GpuBuffer) -> Buffer {
    // SAFETY: the backdoor is a second mapping of the same bytes, and both last until the drop.
    unsafe { Buffer::gpu(gpu.as_ptr(), gpu.backdoor(), gpu.size(), Arc::new(gpu)) }
}
