//! Last work at a normal exit. Tables before v11 have no `finalize`, and many programs never reach it.

use std::sync::mpsc::channel;
use std::sync::{Mutex, Once};
use std::time::Duration;

use super::thread;

const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// With the pid that asked for it: a forked child inherits the handler, and must not act for its parent.
type Task = (u32, Box<dyn FnOnce() + Send>);

// Never waited for, since a child may inherit it locked.
static TASK: Mutex<Option<Task>> = Mutex::new(None);

/// Has `task` run when this process calls `exit`, in place of any earlier one.
pub fn before_exit(task: impl FnOnce() + Send + 'static) {
    static INSTALL: Once = Once::new();
    if let Ok(mut slot) = TASK.try_lock() {
        *slot = Some((std::process::id(), Box::new(task)));
    }
    // SAFETY: the handler stays mapped, as the library is linked with nodelete.
    INSTALL.call_once(|| _ = unsafe { libc::atexit(run_task) });
}

/// On a thread of its own, so that neither a hung disk nor a lock that the exiting thread holds blocks the exit.
extern "C" fn run_task() {
    let _ = thread::contain(|| {
        let task =
            TASK.try_lock().ok().and_then(|mut slot| slot.take_if(|(pid, _)| *pid == std::process::id()));
        let Some((_, task)) = task else { return Ok(()) };
        let (done, finished) = channel();
        thread::spawn("keel-exit", move || {
            task();
            let _ = done.send(());
        })?;
        let _ = finished.recv_timeout(LONGEST_WAIT);
        Ok(())
    });
}
