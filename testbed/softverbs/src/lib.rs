//! A drop-in libibverbs for tests. `docs/dev/softverbs.md` describes its behaviour.
//!
//! The thread that posts a request carries it out, writing straight into the responder's memory, so
//! the responder need not run. What a requester must know of a responder lies in the responder's
//! [`arena`]. Work that cannot go at once is left to the engine, a thread of each [`node`].

mod arena;
mod control;
mod events;
mod exports;
mod faults;
mod fence;
mod gpu;
mod node;
mod peer;
mod placement;
mod random;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A value, or the errno that the verb reports.
type Result<T> = std::result::Result<T, i32>;

fn require(condition: bool, errno: i32) -> Result<()> {
    if condition { Ok(()) } else { Err(errno) }
}

fn errno_of(error: std::io::Error) -> i32 {
    error.raw_os_error().unwrap_or(libc::EINVAL)
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A C structure that is valid as all zeros.
trait Zeroed: Sized {
    fn zeroed() -> Self {
        // SAFETY: the trait is private, and given only to structures of integers and nullable pointers.
        unsafe { std::mem::zeroed() }
    }
}

impl Zeroed for rdma_sys::ibv_cq {}
impl Zeroed for rdma_sys::ibv_device {}
impl Zeroed for rdma_sys::ibv_device_attr {}
impl Zeroed for rdma_sys::ibv_port_attr {}
impl Zeroed for rdma_sys::ibv_qp {}
impl Zeroed for rdma_sys::ibv_qp_attr {}
impl Zeroed for rdma_sys::ibv_wc {}
impl Zeroed for rdma_sys::verbs_context {}

/// The C struct of an object. It comes first, so the caller's pointer is also the object's.
#[repr(transparent)]
struct CStruct<T>(std::cell::UnsafeCell<T>);

// SAFETY: the struct is filled in before it is shared; later writes are under its object's lock.
unsafe impl<T> Sync for CStruct<T> {}
// SAFETY: its pointers lead to objects that any thread may use.
unsafe impl<T> Send for CStruct<T> {}

impl<T> CStruct<T> {
    fn new(value: T) -> Self {
        Self(value.into())
    }

    fn get(&self) -> *mut T {
        self.0.get()
    }
}
