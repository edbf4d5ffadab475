//! Anonymous memory for a NIC to write.

use std::io;
use std::sync::atomic::AtomicU64;

use crate::error::{Result, error};

/// Zeroed pages. They share none with the heap, which fork protection would hide from a child.
pub struct Pages {
    address: usize,
    len: usize,
}

impl Pages {
    pub fn new(len: usize) -> Result<Self> {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, protection, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            let cause = io::Error::last_os_error();
            return Err(error!(
                System,
                "cannot map {len} bytes: {cause}. Free memory, or raise vm.max_map_count"
            ));
        }
        Ok(Self { address: start as usize, len })
    }

    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and lives as long as this. Only these atomics and a NIC touch it.
        unsafe { std::slice::from_raw_parts(self.address as *const AtomicU64, self.len / 8) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        unsafe { libc::munmap(self.address as *mut _, self.len) };
    }
}
