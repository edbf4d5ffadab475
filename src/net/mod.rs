//! The plugin, free of NCCL's table versions and of pointers.
#![forbid(unsafe_code)]

pub mod connections;
pub mod data;
pub mod extras;
pub mod lifecycle;

use parking_lot::Mutex;

use self::lifecycle::Lifecycle;
use crate::service::{SEATS, Shared};
use crate::sys::fork::{self, PerProcess};

pub use crate::comm::{Posted, Posting, ProfilerEvents, Tested};
pub use crate::control::invitation::HANDLE_LEN;
pub use crate::service::Registering;
pub use crate::transfer::{MAX_GROUP, MAX_MESSAGE};

#[derive(Default)]
struct Process {
    shared: Shared,
    lifecycle: Mutex<Lifecycle>,
}

/// A forked child starts from nothing: the parent's handles are stale there, and it tears nothing down.
static PROCESS: PerProcess<Process> = PerProcess::empty();

fn process() -> &'static Process {
    PROCESS.get_or_init(|| {
        fork::watch(|child| {
            PROCESS.forget();
            SEATS.forget_all(child);
        });
        Process::default()
    })
}
