//! Imitation GPU memory.
//!
//! Memory that needs a flush, if only from far devices, has three planes of equal size: the visible bytes, the bytes written,
//! and for each written byte the port that wrote it. A flush moves its ports' bytes into view.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::{Arc, Mutex, Weak};

use memmap2::MmapRaw;
use softverbs_control::GpuAllocation;
use softverbs_control::shared::map_file;

use crate::arena::{MrSlot, anonymous_file};
use crate::{Result, errno_of, lock, require};

pub const PAGE: u64 = 4096;

#[derive(Default)]
pub struct GpuHeap {
    allocations: Mutex<BTreeMap<u64, (File, Arc<GpuMemory>)>>,
    selected: Mutex<Option<usize>>,
    /// The allocations that were freed under an MR, by address.
    freed: Mutex<Vec<(u64, Weak<GpuMemory>)>>,
}

pub struct GpuMemory {
    _view: MmapRaw,
    planes: MmapRaw,
    inode: (u64, u64),
    pub len: u64,
    pub needs_flush: bool,
    /// Its position among the topology's GPUs.
    pub gpu: Option<usize>,
}

/// The part of an allocation that a dma-buf covers.
pub struct DmaBuf {
    pub memory: Arc<GpuMemory>,
    pub start: u64,
    pub len: u64,
}

/// The contents of a partial dma-buf's file: the allocation's device and inode, then the start and the length.
/// The file says it all, so duplicates of its descriptor work and closing the last one leaves nothing behind.
type DmaBufRecord = [[u8; 8]; 4];

impl GpuHeap {
    pub fn select(&self, gpu: usize) {
        *lock(&self.selected) = Some(gpu);
    }

    pub fn allocate(&self, len: usize, needs_flush: bool) -> io::Result<GpuAllocation> {
        let len = len.max(1).next_multiple_of(PAGE as usize);
        let gpu = *lock(&self.selected);
        let size = if needs_flush || gpu.is_some() { 3 * len } else { len };
        let file = anonymous_file(c"softverbs-gpu", size)?;
        // The extra page keeps neighbours apart.
        let (view, planes) = (map_file(&file, len + PAGE as usize)?, map_file(&file, size)?);
        // SAFETY: nothing reads or writes through the view, which only lends its addresses.
        if unsafe { libc::mprotect(view.as_mut_ptr().cast(), view.len(), libc::PROT_NONE) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let (address, backdoor, fd) = (view.as_ptr() as usize, planes.as_ptr() as usize, file.as_raw_fd());
        let inode = inode_of(fd).map_err(io::Error::from_raw_os_error)?;
        let memory = GpuMemory { _view: view, planes, inode, len: len as u64, needs_flush, gpu };
        lock(&self.allocations).insert(address as u64, (file, Arc::new(memory)));
        Ok(GpuAllocation { address, backdoor, fd })
    }

    /// The memory itself lasts until its MRs are gone.
    pub fn free(&self, address: u64) {
        let memory = lock(&self.allocations).remove(&address).map(|(_, memory)| Arc::downgrade(&memory));
        let mut freed = lock(&self.freed);
        freed.extend(memory.map(|memory| (address, memory)));
        freed.retain(|(_, memory)| memory.strong_count() > 0);
    }

    /// Whether an address is in an allocation that only its MRs still keep.
    pub fn was_freed(&self, address: u64) -> bool {
        let holds = |(start, memory): &(u64, Weak<GpuMemory>)| {
            memory.upgrade().is_some_and(|memory| address.wrapping_sub(*start) < memory.len)
        };
        lock(&self.freed).iter().any(holds)
    }

    /// The allocation that holds an address, and the offset in it.
    pub fn find(&self, address: u64) -> Option<(Arc<GpuMemory>, u64)> {
        let heap = lock(&self.allocations);
        let (start, (_, memory)) = heap.range(..=address).next_back()?;
        (address - start < memory.len + PAGE).then(|| (memory.clone(), address - start))
    }

    pub fn export_dma_buf(&self, address: u64, len: u64) -> io::Result<File> {
        let (memory, start) = self
            .find(address)
            .filter(|(memory, start)| is_within(*start, len, memory.len))
            .ok_or_else(|| io::Error::other("the range is not within one GPU allocation"))?;
        let record: DmaBufRecord = [memory.inode.0, memory.inode.1, start, len].map(u64::to_ne_bytes);
        let file = anonymous_file(c"softverbs-dma-buf", 0)?;
        file.write_all_at(record.as_flattened(), 0)?;
        Ok(file)
    }

    /// An allocation's own file is a dma-buf of all of it.
    pub fn find_dma_buf(&self, fd: i32) -> Result<DmaBuf> {
        if let Some(memory) = self.find_inode(inode_of(fd)?) {
            return Ok(DmaBuf { start: 0, len: memory.len, memory });
        }
        let (mut record, size) = (DmaBufRecord::default(), size_of::<DmaBufRecord>());
        // SAFETY: pread accepts any descriptor, and the record has that size.
        let read = unsafe { libc::pread(fd, record.as_mut_ptr().cast(), size, 0) };
        require(read == size as isize, libc::EINVAL)?;
        let [device, inode, start, len] = record.map(u64::from_ne_bytes);
        let memory = self.find_inode((device, inode)).filter(|memory| is_within(start, len, memory.len));
        Ok(DmaBuf { memory: memory.ok_or(libc::EINVAL)?, start, len })
    }

    fn find_inode(&self, inode: (u64, u64)) -> Option<Arc<GpuMemory>> {
        lock(&self.allocations)
            .values()
            .map(|(_, memory)| memory)
            .find(|memory| memory.inode == inode)
            .cloned()
    }
}

/// Whether a range is not empty, and ends by `size`.
pub fn is_within(offset: u64, len: u64, size: u64) -> bool {
    len > 0 && offset.checked_add(len).is_some_and(|end| end <= size)
}

impl GpuMemory {
    pub fn base(&self) -> u64 {
        self.planes.as_ptr() as u64
    }
}

fn inode_of(fd: i32) -> Result<(u64, u64)> {
    // SAFETY: fstat accepts any descriptor, and all zeros is a valid result.
    unsafe {
        let mut status: libc::stat = std::mem::zeroed();
        require(libc::fstat(fd, &mut status) == 0, errno_of(io::Error::last_os_error()))?;
        Ok((status.st_dev, status.st_ino))
    }
}

/// The mark that a port leaves in the third plane.
pub fn mark_of(port: usize) -> u8 {
    port as u8 + 1
}

/// Widens the MR's range of unflushed pages: the first in the low half, the end in the high half.
pub fn note_unflushed(mr: &MrSlot, offset: u64, len: u64) {
    let (first, end) = (offset / PAGE, (offset + len).div_ceil(PAGE));
    let widen = |old: u64| match old {
        0 => Some(end << 32 | first),
        _ => Some(end.max(old >> 32) << 32 | first.min(old & 0xffff_ffff)),
    };
    mr.unflushed.fetch_update(SeqCst, SeqCst, widen).ok();
}

/// Makes visible what `ports` wrote through an MR.
///
/// # Safety
/// The slot must describe GPU memory of this process that needs a flush and is still mapped.
pub unsafe fn flush(mr: &MrSlot, ports: &Range<usize>) {
    let pages = mr.unflushed.swap(0, SeqCst);
    let (base, stride) = (mr.base.load(Relaxed), mr.plane_stride.load(Relaxed));
    let marks = mark_of(ports.start)..mark_of(ports.end);
    for offset in (pages & 0xffff_ffff) * PAGE..((pages >> 32) * PAGE).min(mr.len.load(Relaxed)) {
        // SAFETY: the offset is inside the MR, which is inside each plane.
        let [visible, written, mark] =
            [0, 1, 2].map(|plane| unsafe { AtomicU8::from_ptr((base + plane * stride + offset) as *mut u8) });
        if marks.contains(&mark.load(Acquire)) {
            mark.store(0, Relaxed);
            visible.store(written.load(Relaxed), Relaxed);
        }
    }
}
