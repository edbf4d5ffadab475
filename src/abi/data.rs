//! The tables' data path.
//!
//! # Safety
//! As NCCL calls them: each pointer that is not a handle or a buffer is null, or valid for `n` entries.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::guard::{Size, guard, handle, null_argument, pointer, produce, required};
use super::nccl::ncclResult_t;
use super::profiler;
use crate::error::Result;
use crate::handle::Handle;
use crate::plugin::{BufferDesc, MAX_GROUP, data};

type Pointers = *mut *mut c_void;

pub unsafe extern "C" fn isend_v6<S: Size>(
    comm: *mut c_void,
    buffer: *mut c_void,
    size: S,
    tag: c_int,
    memory: *mut c_void,
    request: Pointers,
) -> ncclResult_t {
    // SAFETY: the same promise.
    unsafe { isend_v10::<S, 6>(comm, buffer, size, tag, memory, null_mut(), request) }
}

/// `V` gives each caller a copy of its own, which is what makes the compiler inline the guard.
#[inline(always)]
pub unsafe extern "C" fn isend_v10<S: Size, const V: u8>(
    comm: *mut c_void,
    buffer: *mut c_void,
    size: S,
    tag: c_int,
    memory: *mut c_void,
    parent_event: *mut c_void,
    request: Pointers,
) -> ncclResult_t {
    let desc = BufferDesc {
        address: buffer.expose_provenance() as u64,
        len: size.widen(),
        tag,
        memory: handle(memory),
    };
    // SAFETY: the module's promise.
    let profile =
        move |request, qp| unsafe { profiler::start(request, qp, 1, |_| (parent_event, size.widen())) };
    // SAFETY: the module's promise.
    guard(
        #[inline(always)]
        move || data::isend(handle(comm), desc, unsafe { acceptor(request) }?, profile),
    )
}

/// Stores NULL, which declines, and returns what stores a request. NCCL reuses these slots without clearing them.
///
/// # Safety
/// `out` is null, or writable for as long as the result lives.
#[inline(always)]
unsafe fn acceptor(out: Pointers) -> Result<impl FnOnce(Handle)> {
    let out = required(out, "request")?;
    // SAFETY: the caller's promise.
    let store = move |request| unsafe { out.write(pointer(request)) };
    store(Handle::NULL);
    Ok(store)
}

/// The parallel arrays of `irecv` and `iflush`. A flush has no tags.
#[derive(Clone, Copy)]
struct Arrays<S> {
    buffers: Pointers,
    sizes: *mut S,
    tags: Option<*mut c_int>,
    memories: Pointers,
}

impl<S: Size> Arrays<S> {
    /// # Safety
    /// No array is missing, and each reaches `at`.
    #[inline(always)]
    unsafe fn read(self, at: usize) -> BufferDesc {
        // SAFETY: the caller's promise.
        unsafe {
            BufferDesc {
                address: self.buffers.add(at).read().expose_provenance() as u64,
                len: self.sizes.add(at).read().widen(),
                tag: self.tags.map_or(0, |tags| tags.add(at).read()),
                memory: handle(self.memories.add(at).read()),
            }
        }
    }

    /// # Safety
    /// The result is called only with positions below `n`, and only if `n` is a valid count.
    #[inline(always)]
    unsafe fn reader(self, n: c_int) -> Result<impl Fn(usize) -> BufferDesc + Copy> {
        let missing = match self {
            _ if self.buffers.is_null() => Some("data"),
            _ if self.sizes.is_null() => Some("sizes"),
            _ if self.tags.is_some_and(<*mut _>::is_null) => Some("tags"),
            _ => self.memories.is_null().then_some("mhandles"),
        };
        // A wrong count is the graver mistake, and is left for the comm to report.
        if let Some(name) = missing
            && (1..=MAX_GROUP).contains(&n.widen())
        {
            return Err(null_argument(name));
        }
        // SAFETY: the caller's promise and the module's.
        Ok(move |at| unsafe { self.read(at) })
    }
}

pub unsafe extern "C" fn irecv_v6<S: Size>(
    comm: *mut c_void,
    n: c_int,
    buffers: Pointers,
    sizes: *mut S,
    tags: *mut c_int,
    memories: Pointers,
    request: Pointers,
) -> ncclResult_t {
    // SAFETY: the same promise.
    unsafe { irecv_v10::<S, 6>(comm, n, buffers, sizes, tags, memories, null_mut(), request) }
}

/// `*request` may hold NCCL's hint that no completion is needed. Ignoring it is always safe.
#[inline(always)]
pub unsafe extern "C" fn irecv_v10<S: Size, const V: u8>(
    comm: *mut c_void,
    n: c_int,
    buffers: Pointers,
    sizes: *mut S,
    tags: *mut c_int,
    memories: Pointers,
    parent_events: Pointers,
    request: Pointers,
) -> ncclResult_t {
    let arrays = Arrays { buffers, sizes, tags: Some(tags), memories };
    guard(
        #[inline(always)]
        move || {
            // SAFETY: the module's promise. `post_receive` asks only for positions below a valid count.
            unsafe {
                let (accept, desc) = (acceptor(request)?, arrays.reader(n)?);
                if n != 1 {
                    return post_receive(
                        handle(comm),
                        n.widen(),
                        desc,
                        move |at| desc(at).len,
                        parent_events,
                        accept,
                    );
                }
                // Read at once, so that the arrays need not be kept at hand.
                let only = desc(0);
                post_receive(handle(comm), 1, move |_| only, move |_| only.len, parent_events, accept)
            }
        },
    )
}

/// The profiler gets `len`, so that no more of `desc` has to outlast the post.
///
/// # Safety
/// `parent_events` is null, or has `count` entries if that is valid.
#[inline(always)]
unsafe fn post_receive(
    comm: Handle,
    count: usize,
    desc: impl Fn(usize) -> BufferDesc,
    len: impl Fn(usize) -> usize,
    parent_events: Pointers,
    accept: impl FnOnce(Handle),
) -> Result<()> {
    // SAFETY: the caller's promise. It is called only for a receive that was accepted, and so has a valid count.
    let profile = move |request, qp| unsafe {
        let buffer = |at| (parent_events.add(at).read(), len(at));
        profiler::start(request, qp, if parent_events.is_null() { 0 } else { count }, buffer);
    };
    data::irecv(comm, count, desc, accept, profile)
}

pub unsafe extern "C" fn iflush(
    comm: *mut c_void,
    n: c_int,
    buffers: Pointers,
    sizes: *mut c_int,
    memories: Pointers,
    request: Pointers,
) -> ncclResult_t {
    let arrays = Arrays { buffers, sizes, tags: None, memories };
    // SAFETY: the module's promise. `iflush` asks only for positions below a valid count.
    unsafe { produce(request, "request", || data::iflush(handle(comm), n.widen(), arrays.reader(n)?)) }
}

pub unsafe extern "C" fn test(request: *mut c_void, done: *mut c_int, sizes: *mut c_int) -> ncclResult_t {
    // SAFETY: the module's promise. Positions are those of the request's own buffers.
    let set_size = move |at: usize, size: u32| unsafe {
        if !sizes.is_null() {
            sizes.add(at).write(size as c_int);
        }
    };
    guard(|| {
        let done = required(done, "done")?;
        // SAFETY: the module's promise.
        let set_done = move |is_done: bool| unsafe { done.write(is_done.into()) };
        set_done(false);
        data::test(handle(request), set_size, move || set_done(true), profiler::stop)
    })
}
