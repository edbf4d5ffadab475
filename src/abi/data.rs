//! The tables' data path.
//!
//! # Safety
//! As NCCL calls them: each pointer that is not a handle or a buffer is null, or valid for `n` entries.

use std::ffi::{c_int, c_void};

use super::guard::{Size, guard, handle, produce, required};
use super::nccl::ncclResult_t;
use crate::error::Result;
use crate::net::{MAX_GROUP, Posting, data};

type Pointers = *mut *mut c_void;

#[inline(always)]
pub unsafe extern "C" fn isend_v6<S: Size>(
    comm: *mut c_void,
    buffer: *mut c_void,
    size: S,
    tag: c_int,
    memory: *mut c_void,
    request: Pointers,
) -> ncclResult_t {
    let posting = Posting {
        address: buffer.expose_provenance() as u64,
        len: size.widen(),
        tag,
        memory: handle(memory),
    };
    // SAFETY: the module's promise.
    unsafe { produce(request, "request", || data::send(handle(comm), posting)) }
}

pub unsafe extern "C" fn isend_v10(
    comm: *mut c_void,
    buffer: *mut c_void,
    size: usize,
    tag: c_int,
    memory: *mut c_void,
    _profiler_event: *mut c_void,
    request: Pointers,
) -> ncclResult_t {
    // SAFETY: the same promise.
    unsafe { isend_v6(comm, buffer, size, tag, memory, request) }
}

/// Reads the parallel arrays. The result may only be called with a position below `n`; tags may be null.
#[inline(always)]
unsafe fn postings<S: Size>(
    n: c_int,
    buffers: Pointers,
    sizes: *mut S,
    tags: Option<*mut c_int>,
    memories: Pointers,
) -> Result<impl Fn(usize) -> Posting> {
    let is_missing =
        buffers.is_null() || sizes.is_null() || memories.is_null() || tags.is_some_and(|tags| tags.is_null());
    // A wrong count is the graver mistake, and is reported by the caller.
    if is_missing && (1..=MAX_GROUP).contains(&n.widen()) {
        required(buffers, "data")?;
        required(sizes, "sizes")?;
        required(memories, "mhandles")?;
        tags.map(|tags| required(tags, "tags")).transpose()?;
    }
    // SAFETY: the module's promise, and no array is null if there is any valid position.
    Ok(move |at| unsafe {
        Posting {
            address: buffers.add(at).read().expose_provenance() as u64,
            len: sizes.add(at).read().widen(),
            tag: tags.map_or(0, |tags| tags.add(at).read()),
            memory: handle(memories.add(at).read()),
        }
    })
}

/// `*request` may hold NCCL's hint that no completion is needed. Ignoring it is always safe.
#[inline(always)]
pub unsafe extern "C" fn irecv_v6<S: Size>(
    comm: *mut c_void,
    n: c_int,
    buffers: Pointers,
    sizes: *mut S,
    tags: *mut c_int,
    memories: Pointers,
    request: Pointers,
) -> ncclResult_t {
    // SAFETY: the module's promise. `receive` asks only for positions below a valid count.
    unsafe {
        produce(request, "request", || {
            data::receive(handle(comm), n.widen(), postings(n, buffers, sizes, Some(tags), memories)?)
        })
    }
}

pub unsafe extern "C" fn irecv_v10(
    comm: *mut c_void,
    n: c_int,
    buffers: Pointers,
    sizes: *mut usize,
    tags: *mut c_int,
    memories: Pointers,
    _profiler_events: Pointers,
    request: Pointers,
) -> ncclResult_t {
    // SAFETY: the same promise.
    unsafe { irecv_v6(comm, n, buffers, sizes, tags, memories, request) }
}

pub unsafe extern "C" fn iflush(
    comm: *mut c_void,
    n: c_int,
    buffers: Pointers,
    sizes: *mut c_int,
    memories: Pointers,
    request: Pointers,
) -> ncclResult_t {
    // SAFETY: the module's promise. `flush` asks only for positions below a valid count.
    unsafe {
        produce(request, "request", || {
            data::flush(handle(comm), n.widen(), postings(n, buffers, sizes, None, memories)?)
        })
    }
}

pub unsafe extern "C" fn test(request: *mut c_void, done: *mut c_int, sizes: *mut c_int) -> ncclResult_t {
    guard(|| {
        let done = required(done, "done")?;
        // SAFETY: the module's promise. Positions are those of the request's own buffers.
        unsafe {
            done.write(0);
            let is_done = data::test(handle(request), |at, size| {
                if !sizes.is_null() {
                    sizes.add(at).write(size as c_int);
                }
            })?;
            done.write(is_done.into());
        }
        Ok(())
    })
}
