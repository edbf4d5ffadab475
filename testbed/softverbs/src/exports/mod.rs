//! The C interface. As with libibverbs, the caller promises live objects and valid pointers.

mod devices;
mod mlx5;
mod objects;
mod work;

use std::ffi::c_int;
use std::sync::Arc;

use rdma_sys::{ibv_context, verbs_context};

use crate::Result;
use crate::node::device::Context;

pub fn install_operations(raw: &mut verbs_context, extended: bool) {
    raw.context.ops.post_send = Some(work::post_send);
    raw.context.ops.post_recv = Some(work::post_recv);
    raw.context.ops.poll_cq = Some(work::poll_cq);
    if extended {
        raw.context.abi_compat = usize::MAX as *mut _;
        raw.query_port = Some(devices::query_port_extended);
    }
}

/// A new reference to the live object, held in an `Arc`, that begins at `raw`.
unsafe fn share<T, F>(raw: *mut F) -> Arc<T> {
    // SAFETY: by the caller's promise.
    unsafe {
        Arc::increment_strong_count(raw.cast::<T>());
        Arc::from_raw(raw.cast::<T>())
    }
}

unsafe fn context_of(context: *mut ibv_context) -> Arc<Context> {
    // SAFETY: a live context lies at this offset in its `Context`.
    unsafe { share(context.byte_sub(std::mem::offset_of!(verbs_context, context))) }
}

fn set_errno(errno: c_int) -> c_int {
    // SAFETY: the location is this thread's errno.
    unsafe { *libc::__errno_location() = errno };
    errno
}

/// For verbs that return the errno.
fn code(body: impl FnOnce() -> Result<()>) -> c_int {
    body().map_or_else(set_errno, |()| 0)
}

/// For verbs that return -1.
fn minus_one(body: impl FnOnce() -> Result<()>) -> c_int {
    -c_int::from(code(body) != 0)
}

/// For verbs that return NULL.
fn pointer<T>(body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    body().map_err(set_errno).unwrap_or(std::ptr::null_mut())
}
