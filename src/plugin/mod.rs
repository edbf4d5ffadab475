//! The plugin, free of NCCL's table versions and of pointers.
#![forbid(unsafe_code)]

pub mod connections;
pub mod connects;
pub mod data;
pub mod extras;
pub mod instance;
pub mod lifecycle;
pub mod listeners;
pub mod report;

use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;

use self::instance::Globals;
use self::lifecycle::Lifecycle;
use crate::session::COMMS;
use crate::sys::fork::{self, PerProcess};

pub use crate::comm::{BufferDesc, Lookup, Open, ProfiledQp};
pub use crate::control::connect_handle::HANDLE_LEN;
pub use crate::observe::last_error::{ERROR_TARGET, MAX_LINE};
pub use crate::session::memory::RegMrArgs;
pub use crate::transfer::receiver::staging::Hint;
pub use crate::transfer::sender::Route;
pub use crate::transfer::{MAX_GROUP, MAX_MESSAGE};

#[derive(Default)]
struct Process {
    globals: Globals,
    lifecycle: Mutex<Lifecycle>,
    /// This NCCL ignores the errors of the data path.
    drops_errors: AtomicBool,
}

/// A forked child starts from nothing: the parent's handles are stale there, and it tears nothing down.
static PROCESS: PerProcess<Process> = PerProcess::empty();

fn process() -> &'static Process {
    PROCESS.get_or_init(|| {
        fork::watch(|child| {
            PROCESS.forget();
            COMMS.forget_all(child);
        });
        Process::default()
    })
}
