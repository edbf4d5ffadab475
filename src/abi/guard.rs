//! The one panic guard, the one error map, and the conversions that every call shares.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;

use super::nccl::{self, ncclResult_t};
use crate::error::{Error, Kind, Result, error};
use crate::handle::Handle;
use crate::plugin::report::report;
use crate::sys::thread::contain;

/// Runs `body`, and turns an error or a panic into NCCL's result code.
#[inline(always)]
pub fn guard(body: impl FnOnce() -> Result<()>) -> ncclResult_t {
    contain(body).map_or_else(report_and_map, |()| nccl::ncclSuccess)
}

#[cold]
#[inline(never)]
fn report_and_map(error: Error) -> ncclResult_t {
    let _ = contain(|| {
        report(&error);
        Ok(())
    });
    match error.kind() {
        Kind::System => nccl::ncclSystemError,
        Kind::Internal => nccl::ncclInternalError,
        Kind::InvalidArgument => nccl::ncclInvalidArgument,
        Kind::InvalidUsage => nccl::ncclInvalidUsage,
        Kind::Remote => nccl::ncclRemoteError,
    }
}

#[inline(always)]
pub fn handle(pointer: *mut c_void) -> Handle {
    Handle(pointer.addr() as u64)
}

#[inline(always)]
pub fn required<T>(pointer: *mut T, name: &str) -> Result<NonNull<T>> {
    NonNull::new(pointer).ok_or_else(|| null_argument(name))
}

#[cold]
pub fn null_argument(name: &str) -> Error {
    error!(InvalidArgument, "the argument `{name}` is NULL")
}

/// Stores the handle that `make` returns, and NULL if it fails: NCCL reuses these slots without clearing them.
///
/// # Safety
/// `out` is null or writable.
#[inline(always)]
pub unsafe fn produce(
    out: *mut *mut c_void,
    name: &str,
    make: impl FnOnce() -> Result<Handle>,
) -> ncclResult_t {
    // SAFETY: the same contract.
    guard(|| unsafe { produce_unguarded(out, name, make) })
}

/// # Safety
/// As for [`produce`].
#[inline(always)]
pub unsafe fn produce_unguarded(
    out: *mut *mut c_void,
    name: &str,
    make: impl FnOnce() -> Result<Handle>,
) -> Result<()> {
    let out = required(out, name)?;
    // SAFETY: the function's contract.
    let store = |handle| unsafe { out.write(pointer(handle)) };
    store(Handle::NULL);
    make().map(store)
}

#[inline(always)]
pub fn pointer(handle: Handle) -> *mut c_void {
    std::ptr::without_provenance_mut(handle.0 as usize)
}

/// A size in either of the widths that the tables use.
pub trait Size: Copy {
    /// The size as a `usize`. A negative one becomes huge, which every check refuses.
    fn widen(self) -> usize;
}

impl Size for c_int {
    #[inline(always)]
    fn widen(self) -> usize {
        self as usize
    }
}

impl Size for usize {
    #[inline(always)]
    fn widen(self) -> usize {
        self
    }
}
