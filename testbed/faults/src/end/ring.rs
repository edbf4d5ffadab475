//! A stream's registered memory, of any kind.

use std::os::fd::AsRawFd;

use keel_driver::abi::{PTR_CUDA, PTR_HOST};
use keel_driver::{Buffer, Comm, Registration, Result};
use softverbs_control::{GpuBuffer, Softverbs};

use super::protocol::Memory;

pub struct Ring {
    pub registration: Registration,
    /// The same bytes, where the CPU may touch them.
    pub bytes: Buffer,
    /// Last, so that it outlives the other two.
    gpu: Option<GpuBuffer>,
}

impl Ring {
    pub fn new(comm: &Comm, memory: Memory, size: usize) -> Result<Self> {
        if memory == Memory::Host {
            let bytes = Buffer::new(size);
            return Ok(Self { registration: comm.register(&bytes)?, bytes, gpu: None });
        }
        let gpu = Softverbs::load().gpu_buffer_needing_flush(size);
        // SAFETY: the ring drops the allocation after both buffers and the registration.
        let (device, bytes) = unsafe {
            (Buffer::foreign(gpu.as_ptr(), size, PTR_CUDA), Buffer::foreign(gpu.backdoor(), size, PTR_HOST))
        };
        let registration = match memory {
            // The descriptor is closed at once, as NCCL closes it.
            Memory::DmaBuf => comm.register_dma_buf(&device, 0, gpu.export_dma_buf().as_raw_fd())?,
            _ => comm.register(&device)?,
        };
        Ok(Self { registration, bytes, gpu: Some(gpu) })
    }

    pub fn needs_flush(&self) -> bool {
        self.gpu.is_some()
    }
}
