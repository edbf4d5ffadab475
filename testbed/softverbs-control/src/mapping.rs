//! Shared mappings of files.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::{io, ptr};

/// A mapping of the start of a file, removed on drop.
pub struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    pub fn read_write(file: &File, len: usize) -> io::Result<Self> {
        Self::new(file, len, libc::PROT_READ | libc::PROT_WRITE)
    }

    /// Addresses that fault on any access.
    pub fn untouchable(file: &File, len: usize) -> io::Result<Self> {
        Self::new(file, len, libc::PROT_NONE)
    }

    fn new(file: &File, len: usize, protection: i32) -> io::Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let address =
            unsafe { libc::mmap(ptr::null_mut(), len, protection, libc::MAP_SHARED, file.as_raw_fd(), 0) };
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // A core dump would allocate every page of these sparse files.
        // SAFETY: the range was just mapped, and the advice leaves its contents alone.
        unsafe { libc::madvise(address, len, libc::MADV_DONTDUMP) };
        Ok(Self { address: address as usize, len })
    }

    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this value's own, and borrows of it have ended.
        unsafe { libc::munmap(self.address as *mut _, self.len) };
    }
}
