//! Takes a file's mappings out of a forked child. It is async-signal-safe: system calls, and no heap.

use std::ffi::c_void;

/// The longest line of `/proc/self/maps` that is read. No device has so long a path.
const MAX_LINE: usize = 512;

/// Puts private zero pages in place of each mapping of a file whose path `is_chosen`. Unlike a hole, they neither
/// crash a library that cleans up at exit nor are given out again.
///
/// # Safety
/// The process must have one thread, and no further use for the contents of those mappings.
pub(super) unsafe fn replace_with_zeros(is_chosen: impl Fn(&[u8]) -> bool) {
    for_each_line(|line| {
        if let Some((start, end, path)) = parse(line)
            && is_chosen(path)
        {
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let access = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: the range is exactly one mapping, which the caller gives up and no other thread can change.
            unsafe { libc::mmap(start as *mut c_void, end - start, access, flags, -1, 0) };
        }
    });
}

/// Visits each line of `/proc/self/maps`. The kernel goes on from the last address that it listed, so `visit` may
/// change the mapping that it is shown.
fn for_each_line(mut visit: impl FnMut(&[u8])) {
    // SAFETY: the path ends in NUL.
    let maps = unsafe { libc::open(c"/proc/self/maps".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC) };
    if maps < 0 {
        return;
    }
    let (mut chunk, mut line, mut len) = ([0u8; 4096], [0u8; MAX_LINE], 0);
    // SAFETY: the buffer has that length.
    while let count @ 1.. = unsafe { libc::read(maps, chunk.as_mut_ptr().cast(), chunk.len()) } {
        for &byte in &chunk[..count.unsigned_abs()] {
            if byte == b'\n' {
                visit(line.get(..std::mem::take(&mut len)).unwrap_or_default());
                continue;
            }
            if let Some(place) = line.get_mut(len) {
                *place = byte;
            }
            len += 1;
        }
    }
    // SAFETY: it was opened above.
    unsafe { libc::close(maps) };
}

/// Reads `START-END ACCESS OFFSET DEVICE INODE PATH`. `None` if no file is mapped.
pub fn parse(line: &[u8]) -> Option<(usize, usize, &[u8])> {
    let (fields, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
    let (start, end) = str::from_utf8(fields).ok()?.split(' ').next()?.split_once('-')?;
    let address = |digits| usize::from_str_radix(digits, 16).ok();
    let (start, end) = (address(start)?, address(end)?);
    (start < end).then(|| (start, end, path.strip_suffix(b" (deleted)").unwrap_or(path)))
}
