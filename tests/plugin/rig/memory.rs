//! Registered memory of each kind, which the test can read and write all the same.

use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;

use keel_driver::{Comm, Registration};
use softverbs_control::GpuBuffer;

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Host,
    /// Through peer memory. What arrives shows only after a flush.
    Gpu,
    /// As `Gpu`, through a descriptor that is closed at once, as NCCL does.
    DmaBuf,
}

impl Memory {
    pub const ALL: [Self; 3] = [Self::Host, Self::Gpu, Self::DmaBuf];
}

/// Fields drop in NCCL's order: deregister, then free.
pub struct Held {
    registration: Registration,
    /// The bytes as a GPU kernel would see them.
    pub view: Buffer,
    _gpu: Option<GpuBuffer>,
}

impl Rig {
    pub fn allocate(&self, comm: &Comm, memory: Memory, size: usize) -> Result<Held> {
        self.hold_on_gpu_from(comm, memory, size, Softverbs::gpu_buffer_needing_flush)
    }

    /// A source on the sending comm, and a target on the receiving one.
    pub fn allocate_both(&self, pair: &Pair, memory: Memory, size: usize) -> Result<(Held, Held)> {
        let source = self.hold_on_gpu_from(&pair.send, memory, size, Softverbs::gpu_buffer)?;
        Ok((source, self.allocate(&pair.recv, memory, size)?))
    }

    fn hold_on_gpu_from(
        &self,
        comm: &Comm,
        memory: Memory,
        size: usize,
        allocate: fn(Softverbs, usize) -> GpuBuffer,
    ) -> Result<Held> {
        if memory == Memory::Host {
            let view = Buffer::new(size);
            return Ok(Held { registration: comm.register(&view)?, view, _gpu: None });
        }
        let gpu = allocate(self.verbs, size);
        // SAFETY: the result keeps the memory, and drops it last.
        let (buffer, view) = unsafe {
            (Buffer::foreign(gpu.as_ptr(), size, PTR_CUDA), Buffer::foreign(gpu.backdoor(), size, PTR_HOST))
        };
        let registration = match memory {
            Memory::DmaBuf => comm.register_dma_buf(&buffer, 0, gpu.export_dma_buf().as_raw_fd())?,
            _ => comm.register(&buffer)?,
        };
        Ok(Held { registration, view, _gpu: Some(gpu) })
    }
}

impl Held {
    pub fn is_blank(&self, range: Range<usize>) -> bool {
        self.view.read(range).iter().all(|&byte| byte == 0)
    }

    /// The writes among `work` that land in this memory, each with its offset.
    pub fn writes_in<'a>(&self, work: &'a [WorkRecord]) -> Vec<(u64, &'a WorkRecord)> {
        let placed = work.iter().map(|work| (work.remote_address.wrapping_sub(self.as_ptr() as u64), work));
        placed.filter(|(offset, work)| *offset <= self.size() as u64 && work.opcode != Opcode::Read).collect()
    }
}

impl Deref for Held {
    type Target = Registration;

    fn deref(&self) -> &Registration {
        &self.registration
    }
}
