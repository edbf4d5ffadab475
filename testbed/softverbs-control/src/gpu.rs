//! Memory that, like a GPU's, a NIC can reach and the CPU cannot.

use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use crate::instance::Softverbs;
use crate::protocol::{Command, GpuAllocation};

/// Zeroed, page-aligned memory whose address faults when the CPU touches it.
pub struct GpuBuffer {
    softverbs: Softverbs,
    allocation: GpuAllocation,
    len: usize,
}

impl Softverbs {
    /// Puts this process's later buffers on that GPU of the topology. Before this, every device is near to them.
    ///
    /// What a device beyond the GPU's PCIe switch writes shows only after a flush through it, but for some lines' flags.
    pub fn use_gpu(self, gpu: usize) {
        self.ask(&Command::UseGpu(gpu))
    }

    pub fn gpu_buffer(self, len: usize) -> GpuBuffer {
        GpuBuffer::new(self, len, false)
    }

    /// Writes to this buffer show only once this process has made an RDMA read of GPU memory, of at
    /// least a byte, through the device that received them; or once their MR is deregistered.
    pub fn gpu_buffer_needing_flush(self, len: usize) -> GpuBuffer {
        GpuBuffer::new(self, len, true)
    }
}

impl GpuBuffer {
    fn new(softverbs: Softverbs, len: usize, needs_flush: bool) -> Self {
        Self { softverbs, allocation: softverbs.ask(&Command::AllocateGpu { len, needs_flush }), len }
    }

    /// The address to register and to send from or receive into.
    pub fn as_ptr(&self) -> *mut u8 {
        self.allocation.address as *mut u8
    }

    pub fn size(&self) -> usize {
        self.len
    }

    /// The same bytes at an address that the test may touch, as a GPU kernel would.
    pub fn backdoor(&self) -> *mut u8 {
        self.allocation.backdoor as *mut u8
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the range, and the backdoor is writable.
        unsafe { ptr::copy(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len()) }
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: `at` checks the range, and the vector has that length.
        unsafe { ptr::copy(self.at(offset, len), bytes.as_mut_ptr(), len) };
        bytes
    }

    /// A new dma-buf descriptor of the whole buffer: offset `n` is the byte at `as_ptr() + n`.
    pub fn export_dma_buf(&self) -> OwnedFd {
        // SAFETY: the library keeps the descriptor open until this buffer is dropped.
        let fd = unsafe { BorrowedFd::borrow_raw(self.allocation.fd) };
        fd.try_clone_to_owned().expect("cannot duplicate the dma-buf")
    }

    /// A new dma-buf descriptor of a part of the buffer: offset `n` is the byte at `as_ptr() + offset + n`.
    pub fn export_dma_buf_range(&self, offset: usize, len: usize) -> OwnedFd {
        let fd =
            self.softverbs.ask(&Command::ExportDmaBuf { address: self.allocation.address + offset, len });
        // SAFETY: the library made the descriptor for this answer, and has given it up.
        unsafe { OwnedFd::from_raw_fd(fd) }
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "range outside the GPU buffer");
        self.backdoor().wrapping_add(offset)
    }
}

impl Drop for GpuBuffer {
    fn drop(&mut self) {
        self.softverbs.ask(&Command::FreeGpu(self.allocation.address))
    }
}
