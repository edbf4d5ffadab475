//! Host and GPU memory to register, and the means to fill and check it.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{ptr, slice};

use memmap2::MmapMut;

use crate::abi::{PTR_CUDA, PTR_HOST, Raw};
use crate::{Result, pattern};

/// Memory to register. Clones are the same memory, which lives until the last of them and of its registrations.
///
/// A NIC writes here behind the compiler's back, so no reference to the bytes is handed out. Use a range only
/// while no open request covers it.
#[derive(Clone)]
pub struct Buffer {
    data: Raw,
    /// Where the CPU reaches the same bytes.
    host_view: Raw,
    size: usize,
    kind: c_int,
    _owner: Arc<dyn Send + Sync>,
}

impl Buffer {
    /// Zeroed, page-aligned host memory. It is unmapped when dropped, so a late access by the CPU faults.
    pub fn new(size: usize) -> Self {
        let mut mapping =
            MmapMut::map_anon(size.max(1)).unwrap_or_else(|error| panic!("cannot map {size} bytes: {error}"));
        let data = Raw(mapping.as_mut_ptr().cast());
        Self { data, host_view: data, size, kind: PTR_HOST, _owner: Arc::new(mapping) }
    }

    /// As [`Self::new`], for a test that will [`Self::unmap`] it. It lies where no later mapping comes by chance, and a
    /// drop leaves it alone.
    pub fn secluded(size: usize) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(0x3a_0000_0000);
        let wanted = NEXT.fetch_add(size.next_multiple_of(1 << 20), Ordering::Relaxed) as *mut _;
        let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: without `MAP_FIXED` the mapping replaces nothing.
        let data = Raw(unsafe { libc::mmap(wanted, size, rights, flags, -1, 0) });
        assert_ne!(data.0, libc::MAP_FAILED, "cannot map {size} bytes");
        Self { data, host_view: data, size, kind: PTR_HOST, _owner: Arc::new(()) }
    }

    /// # Safety
    /// It is whole pages of a [`Self::secluded`] buffer, whose bytes are not used afterwards.
    pub unsafe fn unmap(&self) {
        // SAFETY: by the caller's promise.
        assert_eq!(unsafe { libc::munmap(self.data.0, self.size) }, 0);
    }

    /// GPU memory at `data`, which the CPU reaches at `host_view`.
    ///
    /// # Safety
    /// Both addresses must lead to the same `size` bytes, for as long as `owner` lives.
    pub unsafe fn gpu(data: *mut u8, host_view: *mut u8, size: usize, owner: Arc<dyn Send + Sync>) -> Self {
        Self { data: Raw(data.cast()), host_view: Raw(host_view.cast()), size, kind: PTR_CUDA, _owner: owner }
    }

    /// A range of this buffer, as a buffer.
    pub fn part(&self, range: Range<usize>) -> Self {
        let (data, host_view) = (Raw(self.start_of(&range).cast()), Raw(self.view_of(&range).cast()));
        Self { data, host_view, size: range.len(), ..self.clone() }
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.data.0.cast()
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn kind(&self) -> c_int {
        self.kind
    }

    /// Writes the pattern of `seed`, which begins at the start of `range`.
    pub fn fill(&self, range: Range<usize>, seed: u64) {
        // SAFETY: the range is inside the buffer, and the caller keeps requests off it.
        pattern::fill(unsafe { slice::from_raw_parts_mut(self.view_of(&range), range.len()) }, seed);
    }

    pub fn verify(&self, range: Range<usize>, seed: u64) -> Result<()> {
        self.inspect(range, |bytes| pattern::verify(bytes, seed))
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let start = self.view_of(&(offset..offset + bytes.len()));
        // SAFETY: the range is inside the buffer, and the caller keeps requests off it.
        unsafe { ptr::copy(bytes.as_ptr(), start, bytes.len()) };
    }

    pub fn read(&self, range: Range<usize>) -> Vec<u8> {
        self.inspect(range, <[u8]>::to_vec)
    }

    fn inspect<T>(&self, range: Range<usize>, look: impl FnOnce(&[u8]) -> T) -> T {
        // SAFETY: the range is inside the buffer, and the caller keeps requests off it.
        look(unsafe { slice::from_raw_parts(self.view_of(&range), range.len()) })
    }

    fn view_of(&self, range: &Range<usize>) -> *mut u8 {
        self.host_view.0.cast::<u8>().wrapping_add(self.start_of(range).addr() - self.data.0.addr())
    }

    #[inline]
    pub(crate) fn start_of(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.size, "the range is outside the buffer");
        self.as_ptr().wrapping_add(range.start)
    }
}
