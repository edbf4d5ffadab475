//! The kinds of memory that NCCL registers. softverbs supplies a GPU's.

use std::os::fd::AsRawFd;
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
        if self == Self::Host {
            return comm.register(&Buffer::new(size));
        }
        let allocate = if needs_flush { Softverbs::gpu_buffer_needing_flush } else { Softverbs::gpu_buffer };
        let gpu = allocate(Softverbs::load(), size);
        let dma_buf = (self == Self::DmaBuf).then(|| gpu.export_dma_buf());
        match dma_buf {
            Some(fd) => comm.register_dma_buf(&gpu_buffer(gpu), 0, fd.as_raw_fd()),
            None => comm.register(&gpu_buffer(gpu)),
        }
    }
}

/// softverbs' GPU memory as a buffer, which owns it.
pub fn gpu_buffer(gpu: GpuBuffer) -> Buffer {
    // SAFETY: the backdoor is a second mapping of the same bytes, and both last until the drop.
    unsafe { Buffer::gpu(gpu.as_ptr(), gpu.backdoor(), gpu.size(), Arc::new(gpu)) }
}
