//! Keel's own threads, and catching panics.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::error::{Result, error};

/// Starts a thread that takes no signals, so that the program's handlers run where it expects them.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let previous = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
    let spawned = Builder::new().name(name.to_owned()).spawn(body);
    if let Ok(mask) = previous {
        let _ = mask.thread_set_mask();
    }
    spawned.map_err(|cause| error!(System, "cannot start thread {name}: {cause}; check `ulimit -u`"))
}

/// Waits for a thread to end, unless it is the caller's own.
pub fn join(thread: JoinHandle<()>) {
    if thread.thread().id() != std::thread::current().id() {
        let _ = thread.join();
    }
}

/// Turns a panic into an error.
#[inline(always)]
pub fn contain<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(describe(panic)))
}

#[cold]
fn describe(panic: Box<dyn Any + Send>) -> crate::error::Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    error!(Internal, "a bug in Keel, please report it: {}", text.unwrap_or("a panic without a message"))
}
