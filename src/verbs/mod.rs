//! Owned wrappers over libibverbs, which is opened at run time.
//!
//! Each object holds its parents, so teardown runs in the right order. An object that verbs refuses to destroy is
//! logged, counted and leaked together with them. Verbs objects may be used from any thread.

mod address;
mod association;
mod context;
mod cq;
mod event;
mod library;
mod memory;
mod mlx5;
mod port;
mod qp;
mod qp_attrs;
mod wc;
mod work;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

pub use self::address::{Address, LinkLayer};
pub(crate) use self::association::Association;
pub use self::context::{Caps, Context, Listed};
pub(crate) use self::cq::CqPoller;
pub use self::cq::{Completion, Cq, opcode, status};
pub use self::event::Event;
pub use self::library::{Ece, Library};
pub use self::memory::{Access, DmaBuf, Mr, Pd, PinnedPages};
pub use self::port::{Gid, Port};
pub use self::qp::{Qp, QpSpec};
pub use self::qp_attrs::{RetryPolicy, Route};
pub(crate) use self::wc::Wc;
pub use self::work::{Operation, ReceiveBatch, SendRequest, Verb};
pub(crate) use self::work::{SendChain, WriteList};
use crate::error::{Result, error};
use crate::observe::leaks;

/// A verbs object, valid until its owner destroys it.
struct Handle<T>(NonNull<T>);

// SAFETY: libibverbs is thread-safe, and the fields read through a handle never change after creation.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// Takes the result of a call that reports failure as null and `errno`.
    fn new(created: *mut T) -> io::Result<Self> {
        NonNull::new(created).map(Self).ok_or_else(io::Error::last_os_error)
    }

    #[inline]
    fn as_ptr(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Converts a return code. Providers differ: most return the error number, some its negative, and some -1 with `errno`.
fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Converts the outcome of a destroy call. After a failure the object still exists, so its parents are leaked too.
fn destroyed(outcome: io::Result<()>, kind: leaks::Kind, device: &str, parents: impl Sized) -> Result<()> {
    outcome.map_err(|cause| {
        std::mem::forget(parents);
        leaks::record(kind);
        let error = error!(
            System,
            "{device} refused to destroy a verbs object ({kind:?}): {cause}. It stays allocated until the process \
             exits; look in dmesg for a driver fault"
        );
        log::warn!("{error}");
        error
    })
}

fn memlock_limit() -> String {
    match getrlimit(Resource::RLIMIT_MEMLOCK) {
        Ok((RLIM_INFINITY, _)) => "unlimited".into(),
        Ok((bytes, _)) => format!("{bytes} bytes"),
        Err(_) => "unknown".into(),
    }
}
