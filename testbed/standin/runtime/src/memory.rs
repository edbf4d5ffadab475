//! Device memory and pinned host memory, and the table of what is mapped.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::{io, process, ptr};

use memmap2::{MmapOptions, MmapRaw};
use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::RwLock;
use softverbs_control::{GpuBuffer, Softverbs};

use crate::api::CURRENT_GPU;
use crate::settings::{MemoryKind, SETTINGS};

const PAGE: usize = 4096;

static MAPPED: RwLock<BTreeMap<usize, Arc<Allocation>>> = RwLock::new(BTreeMap::new());

pub struct Allocation {
    pages: Pages,
    /// What another process maps to share device memory. Host memory has none.
    file: Option<File>,
}

enum Pages {
    Plain(MmapRaw),
    Gpu(GpuBuffer),
}

/// Names an allocation to another process of the host. It has the size of `cudaIpcMemHandle_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle {
    pid: u32,
    fd: i32,
    size: usize,
    unused: [u8; 48],
}

impl Allocation {
    pub fn device(size: usize) -> io::Result<Self> {
        let size = size.max(1).next_multiple_of(PAGE);
        if SETTINGS.memory != MemoryKind::Plain {
            Softverbs::load().use_gpu(CURRENT_GPU.get() as usize);
        }
        let buffer = match SETTINGS.memory {
            MemoryKind::Plain => {
                let file = File::from(memfd_create("stand-in", MFdFlags::MFD_CLOEXEC)?);
                file.set_len(size as u64)?;
                return Self::import(file, size);
            }
            MemoryKind::Device => Softverbs::load().gpu_buffer(size),
            MemoryKind::NeedsFlush => Softverbs::load().gpu_buffer_needing_flush(size),
        };
        Ok(Self { file: Some(buffer.export_dma_buf().into()), pages: Pages::Gpu(buffer) })
    }

    pub fn host(size: usize) -> io::Result<Self> {
        Ok(Self { pages: Pages::Plain(MmapOptions::new().len(size.max(1)).map_anon()?.into()), file: None })
    }

    /// Maps device memory that was exported. The CPU can touch this mapping, whatever the kind of memory.
    pub fn import(file: File, size: usize) -> io::Result<Self> {
        Ok(Self { pages: Pages::Plain(MmapOptions::new().len(size).map_raw(&file)?), file: Some(file) })
    }

    pub fn open(handle: IpcHandle) -> io::Result<Self> {
        let path = format!("/proc/{}/fd/{}", handle.pid, handle.fd);
        Self::import(File::options().read(true).write(true).open(path)?, handle.size)
    }

    /// The address that the application and the NIC use.
    pub fn address(&self) -> usize {
        match &self.pages {
            Pages::Plain(map) => map.as_ptr() as usize,
            Pages::Gpu(buffer) => buffer.as_ptr() as usize,
        }
    }

    pub fn size(&self) -> usize {
        match &self.pages {
            Pages::Plain(map) => map.len(),
            Pages::Gpu(buffer) => buffer.size(),
        }
    }

    pub fn file(&self) -> Option<&File> {
        self.file.as_ref()
    }

    pub fn ipc_handle(&self) -> Option<IpcHandle> {
        let fd = self.file()?.as_raw_fd();
        Some(IpcHandle { pid: process::id(), fd, size: self.size(), unused: [0; 48] })
    }

    pub fn export_dma_buf(&self, address: usize, len: usize) -> Option<OwnedFd> {
        match &self.pages {
            Pages::Plain(_) => None,
            Pages::Gpu(buffer) => Some(buffer.export_dma_buf_range(address - self.address(), len)),
        }
    }
}

/// Enters an allocation in the table, and returns its address.
pub fn map(allocation: impl Into<Arc<Allocation>>) -> usize {
    let allocation = allocation.into();
    let address = allocation.address();
    MAPPED.write().insert(address, allocation);
    address
}

pub fn unmap(address: usize) -> Option<Arc<Allocation>> {
    MAPPED.write().remove(&address)
}

/// The mapped allocation that holds an address.
pub fn find(address: usize) -> Option<Arc<Allocation>> {
    let mapped = MAPPED.read();
    let (start, allocation) = mapped.range(..=address).next_back()?;
    (address - start < allocation.size()).then(|| allocation.clone())
}

/// Where the emulated GPU reaches an address. Only softverbs' GPU memory is somewhere else.
pub fn reach(address: usize) -> *mut u8 {
    match find(address).as_deref() {
        Some(Allocation { pages: Pages::Gpu(buffer), .. }) => {
            buffer.backdoor().wrapping_add(address - buffer.as_ptr() as usize)
        }
        _ => address as *mut u8,
    }
}

/// # Safety
/// Both ranges must be valid, on the host or the device.
pub unsafe fn copy(to: usize, from: usize, len: usize) {
    if len > 0 {
        // SAFETY: the caller's.
        unsafe { ptr::copy(reach(from), reach(to), len) }
    }
}

/// # Safety
/// The range must be valid, on the host or the device.
pub unsafe fn fill(to: usize, byte: u8, len: usize) {
    let start = reach(to);
    // NCCL zeroes gigabytes that it never uses. Punching a hole does that without taking the pages.
    let whole_pages = if byte == 0 && to.is_multiple_of(PAGE) { len / PAGE * PAGE } else { 0 };
    // SAFETY: the caller's. The advice fails, with no effect, on pages that are not shared.
    unsafe {
        let zeroed =
            if libc::madvise(start.cast(), whole_pages, libc::MADV_REMOVE) == 0 { whole_pages } else { 0 };
        start.add(zeroed).write_bytes(byte, len - zeroed);
    }
}
