//! Last work at a normal exit. Tables before v11 have no `finalize`, and many programs never reach it.

use std::any::TypeId;
use std::sync::mpsc::channel;
use std::sync::{Mutex, Once};
use std::time::Duration;

use super::thread;

const LONGEST_WAIT: Duration = Duration::from_secs(2);

struct Task {
    /// Each closure has a type of its own.
    call_site: TypeId,
    /// A forked child inherits the handler, and must not act for its parent.
    pid: u32,
    work: Box<dyn FnOnce() + Send>,
}

// Never waited for long, since a child may inherit it locked.
static TASKS: Mutex<Vec<Task>> = Mutex::new(Vec::new());

/// Has `work` run when this process calls `exit`, in place of earlier work from the same call site.
pub fn before_exit<F: FnOnce() + Send + 'static>(work: F) {
    static INSTALL: Once = Once::new();
    let attempt = |_| TASKS.try_lock().inspect_err(|_| std::thread::sleep(Duration::from_millis(1))).ok();
    if let Some(mut tasks) = (0..100).find_map(attempt) {
        let call_site = TypeId::of::<F>();
        tasks.retain(|task| task.call_site != call_site);
        tasks.push(Task { call_site, pid: std::process::id(), work: Box::new(work) });
    }
    // SAFETY: the handler stays mapped, as the library is linked with nodelete.
    INSTALL.call_once(|| _ = unsafe { libc::atexit(run_tasks) });
}

/// On threads of their own, so that neither a hung disk nor a lock that the exiting thread holds blocks the exit.
extern "C" fn run_tasks() {
    let _ = thread::contain(|| {
        let Ok(mut tasks) = TASKS.try_lock() else { return Ok(()) };
        let (working, finished) = channel::<()>();
        for task in tasks.extract_if(.., |task| task.pid == std::process::id()) {
            let working = working.clone();
            let _ = thread::spawn("keel-exit", move || {
                (task.work)();
                drop(working);
            });
        }
        drop(working);
        let _ = finished.recv_timeout(LONGEST_WAIT);
        Ok(())
    });
}
