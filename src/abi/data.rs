//! The tables' data path.
//!
//! `isend` and `test` only lock, and answer a caller that spins. For anything else they jump to a function for that
//! case, which is `extern "C"` so that it cannot unwind. Each case thus saves only the registers that it needs.
//!
//! # Safety
//! As NCCL calls them: each pointer that is not a handle or a buffer is null, or valid for `n` entries.
#![allow(improper_ctypes_definitions, reason = "only Rust calls the functions that take a lock")]

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::ptr::{NonNull, null_mut};

use super::guard::{Size, guard, handle, null_argument, pointer, produce, required};
use super::nccl::{ncclResult_t, ncclSuccess};
use super::profiler;
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::plugin::data::{self, Answer, Locked, Profiler, RecvRequest};
use crate::plugin::{BufferDesc, Hint, Lookup, MAX_GROUP, Open, Route};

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
    unsafe { isend_v10(comm, buffer, size, tag, memory, null_mut(), request) }
}

#[inline(always)]
pub unsafe extern "C" fn isend_v10<S: Size>(
    comm: *mut c_void,
    buffer: *mut c_void,
    size: S,
    tag: c_int,
    memory: *mut c_void,
    parent: *mut c_void,
    request: Pointers,
) -> ncclResult_t {
    let Some(request) = NonNull::new(request) else { return refuse_null_request() };
    // SAFETY: the module's promise.
    unsafe {
        // A jump cannot pass a seventh argument.
        request.write(parent);
        let Some(mut locked) = Locked::try_comm(handle(comm)) else {
            return isend_unlocked(comm, buffer, size, tag, memory, request);
        };
        match locked.route(describe(buffer, size, tag, memory)) {
            Some(Route::SingleQp) => isend_on::<S, false, true>(locked, buffer, size, tag, memory, request),
            Some(Route::Ungrouped) => isend_on::<S, false, false>(locked, buffer, size, tag, memory, request),
            Some(Route::Grouped) => isend_on::<S, true, false>(locked, buffer, size, tag, memory, request),
            None => {
                request.write(null_mut());
                ncclSuccess
            }
        }
    }
}

/// `request` holds the profiler's parent event.
#[inline(never)]
unsafe extern "C" fn isend_on<S: Size, const GROUPED: bool, const SINGLE_QP: bool>(
    locked: Locked,
    buffer: *mut c_void,
    size: S,
    tag: c_int,
    memory: *mut c_void,
    request: NonNull<*mut c_void>,
) -> ncclResult_t {
    let route = match (GROUPED, SINGLE_QP) {
        (true, _) => Route::Grouped,
        (false, true) => Route::SingleQp,
        (false, false) => Route::Ungrouped,
    };
    guard(
        #[inline(always)]
        move || {
            // SAFETY: the module's promise.
            let (profiler, accept) =
                unsafe { (send_profiler(request.read(), size.widen()), acceptor(request)) };
            data::isend(locked, route, describe(buffer, size, tag, memory), accept, profiler)
        },
    )
}

/// Like [`isend_on`], but it waits for the comm's lock, or reports that its handle is stale.
#[cold]
#[inline(never)]
unsafe extern "C" fn isend_unlocked<S: Size>(
    comm: *mut c_void,
    buffer: *mut c_void,
    size: S,
    tag: c_int,
    memory: *mut c_void,
    request: NonNull<*mut c_void>,
) -> ncclResult_t {
    guard(|| {
        // SAFETY: the module's promise.
        let (profiler, accept) = unsafe { (send_profiler(request.read(), size.widen()), acceptor(request)) };
        data::isend_any(Locked::comm(handle(comm))?, describe(buffer, size, tag, memory), accept, profiler)
    })
}

#[cold]
#[inline(never)]
extern "C" fn refuse_null_request() -> ncclResult_t {
    guard(|| Err(null_argument("request")))
}

/// # Safety
/// `parent` is null, or the profiler's event that NCCL passed to this call.
#[inline(always)]
unsafe fn send_profiler(parent: *mut c_void, length: usize) -> impl Profiler {
    // SAFETY: the caller's promise.
    unsafe { profiler::Buffers::new(move |at| (at == 0).then_some(profiler::Buffer { parent, length })) }
}

#[inline(always)]
fn describe(buffer: *mut c_void, size: impl Size, tag: c_int, memory: *mut c_void) -> BufferDesc {
    BufferDesc { address: buffer.expose_provenance() as u64, len: size.widen(), tag, memory: handle(memory) }
}

/// Stores NULL, which declines, and returns what stores a request. NCCL reuses these slots without clearing them.
///
/// # Safety
/// `out` is writable for as long as the result lives.
#[inline(always)]
unsafe fn acceptor(out: NonNull<*mut c_void>) -> impl FnOnce(Handle) {
    // SAFETY: the caller's promise.
    let store = move |request| unsafe { out.write(pointer(request)) };
    store(Handle::NULL);
    store
}

/// The last argument of `irecv`, in a table whose sizes are `S`.
struct RequestSlot<S>(NonNull<*mut c_void>, PhantomData<S>);

impl<S> RequestSlot<S> {
    /// # Safety
    /// `request` is null, or readable and writable for as long as the result lives.
    #[inline(always)]
    unsafe fn new(request: Pointers) -> Result<Self> {
        Ok(Self(required(request, "request")?, PhantomData))
    }

    /// Leaves a null request for a call that fails.
    #[inline(always)]
    fn clear_on<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|_| _ = self.take_hint())
    }
}

impl<S> RecvRequest for RequestSlot<S> {
    #[inline(always)]
    fn take_hint(&self) -> Hint {
        /// `NCCL_NET_OPTIONAL_RECV_COMPLETION`.
        const OPTIONAL_COMPLETION: usize = 1;
        // SAFETY: the promise of `new`.
        match unsafe { self.0.replace(null_mut()) }.addr() {
            // The hint came with v9, as did sizes wider than `int`.
            _ if size_of::<S>() == size_of::<c_int>() => Hint::Unknown,
            OPTIONAL_COMPLETION => Hint::NeedsNoCompletion,
            _ => Hint::Absent,
        }
    }

    #[inline(always)]
    fn set(self, request: Handle) {
        // SAFETY: the promise of `new`.
        unsafe { self.0.write(pointer(request)) };
    }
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
        let Self { buffers, sizes, tags, memories } = self;
        let is_missing =
            buffers.is_null() || sizes.is_null() || tags.is_some_and(<*mut _>::is_null) || memories.is_null();
        // A wrong count is the graver mistake, and is left for the comm to report.
        if is_missing && (1..=MAX_GROUP).contains(&n.widen()) {
            return Err(missing_array(buffers, sizes.cast(), memories));
        }
        // SAFETY: the caller's promise and the module's.
        Ok(move |at| unsafe { self.read(at) })
    }
}

/// The error for the arrays of which one is null: the tags, if it is none of these.
#[cold]
#[inline(never)]
fn missing_array(buffers: Pointers, sizes: *mut c_void, memories: Pointers) -> Error {
    let arrays = [(buffers.is_null(), "data"), (sizes.is_null(), "sizes"), (memories.is_null(), "mhandles")];
    null_argument(arrays.into_iter().find_map(|(is_null, name)| is_null.then_some(name)).unwrap_or("tags"))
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

/// `V` gives each caller a copy of its own, which is what makes the compiler inline the guard.
#[inline(always)]
pub unsafe extern "C" fn irecv_v10<S: Size, const V: u8>(
    comm: *mut c_void,
    n: c_int,
    buffers: Pointers,
    sizes: *mut S,
    tags: *mut c_int,
    memories: Pointers,
    parents: Pointers,
    request: Pointers,
) -> ncclResult_t {
    if n != 1 {
        // SAFETY: the same promise.
        return unsafe { irecv_group(comm, n, buffers, sizes, tags, memories, parents, request) };
    }
    guard(
        #[inline(always)]
        move || {
            // SAFETY: the module's promise.
            unsafe {
                let out = RequestSlot::<S>::new(request)?;
                // Read at once, so that the arrays need not be kept at hand.
                let only = out.clear_on(Arrays { buffers, sizes, tags: Some(tags), memories }.reader(1))?(0);
                let length = only.len;
                let buffer = move |at| {
                    (at == 0 && !parents.is_null())
                        .then(|| profiler::Buffer { parent: parents.read(), length })
                };
                data::irecv(handle(comm), 1, move |_| only, out, profiler::Buffers::new(buffer))
            }
        },
    )
}

#[inline(never)]
unsafe extern "C" fn irecv_group<S: Size>(
    comm: *mut c_void,
    n: c_int,
    buffers: Pointers,
    sizes: *mut S,
    tags: *mut c_int,
    memories: Pointers,
    parents: Pointers,
    request: Pointers,
) -> ncclResult_t {
    guard(
        #[inline(always)]
        move || {
            // SAFETY: the module's promise. `irecv` asks only for positions below a valid count, and the profiler is
            // offered only a receive that was accepted, and so has one.
            unsafe {
                let out = RequestSlot::<S>::new(request)?;
                let desc = out.clear_on(Arrays { buffers, sizes, tags: Some(tags), memories }.reader(n))?;
                let buffer = move |at| {
                    (at < n.widen() && !parents.is_null()).then(|| profiler::Buffer {
                        parent: parents.add(at).read(),
                        length: sizes.add(at).read().widen(),
                    })
                };
                data::irecv(handle(comm), n.widen(), desc, out, profiler::Buffers::new(buffer))
            }
        },
    )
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
    let Some(done) = NonNull::new(done) else { return refuse_null_done() };
    let request = handle(request);
    // SAFETY: the module's promise.
    unsafe {
        done.write(0);
        let Some(mut locked) = Locked::try_slot_of(request) else {
            return test_unlocked(request, done, sizes);
        };
        match locked.look_up(request, &Outputs::new(done, sizes)) {
            Lookup::Done => ncclSuccess,
            Lookup::Open(Open::UndeliveredSend) => poll_and_test::<true, false>(request, done, sizes, locked),
            Lookup::Open(Open::UndeliveredReceive) => {
                poll_and_test::<false, false>(request, done, sizes, locked)
            }
            Lookup::Open(Open::DeliveredReceive) => {
                poll_and_test::<false, true>(request, done, sizes, locked)
            }
            Lookup::Other => finish_test(request, done, sizes, locked),
        }
    }
}

#[inline(never)]
unsafe extern "C" fn poll_and_test<const IS_SEND: bool, const IS_DELIVERED: bool>(
    request: Handle,
    done: NonNull<c_int>,
    sizes: *mut c_int,
    locked: Locked,
) -> ncclResult_t {
    let open = match (IS_SEND, IS_DELIVERED) {
        (true, _) => Open::UndeliveredSend,
        (false, false) => Open::UndeliveredReceive,
        (false, true) => Open::DeliveredReceive,
    };
    // SAFETY: the module's promise.
    let answer = unsafe { Outputs::new(done, sizes) };
    guard(
        #[inline(always)]
        move || data::poll_and_test(locked, open, request, answer),
    )
}

#[inline(never)]
unsafe extern "C" fn finish_test(
    request: Handle,
    done: NonNull<c_int>,
    sizes: *mut c_int,
    locked: Locked,
) -> ncclResult_t {
    // SAFETY: the module's promise.
    let answer = unsafe { Outputs::new(done, sizes) };
    guard(move || data::finish_test(locked, request, answer))
}

/// Waits for the comm's lock, or reports that the request is stale.
#[cold]
#[inline(never)]
unsafe extern "C" fn test_unlocked(request: Handle, done: NonNull<c_int>, sizes: *mut c_int) -> ncclResult_t {
    // SAFETY: the module's promise.
    let answer = unsafe { Outputs::new(done, sizes) };
    guard(move || data::test(request, answer))
}

#[cold]
#[inline(never)]
extern "C" fn refuse_null_done() -> ncclResult_t {
    guard(|| Err(null_argument("done")))
}

/// The outputs of `test`.
struct Outputs {
    done: NonNull<c_int>,
    sizes: *mut c_int,
}

impl Outputs {
    /// # Safety
    /// While it lives, `done` is writable, and `sizes` is null or has room for each of the request's buffers.
    #[inline(always)]
    unsafe fn new(done: NonNull<c_int>, sizes: *mut c_int) -> Self {
        Self { done, sizes }
    }
}

impl Answer for Outputs {
    #[inline(always)]
    fn set_size(&self, position: usize, size: u32) {
        if !self.sizes.is_null() {
            // SAFETY: the promise of `new`. Positions are those of the request's own buffers.
            unsafe { self.sizes.add(position).write(size as c_int) };
        }
    }

    #[inline(always)]
    fn set_done(&self) {
        // SAFETY: the promise of `new`.
        unsafe { self.done.write(1) };
    }

    #[inline(always)]
    fn stop(event: usize) {
        profiler::stop(event);
    }
}
