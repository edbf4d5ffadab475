//! Work that runs at exit, and ending the process. Tables before v11 have no `finalize`, and many programs never reach it.

use std::any::TypeId;
use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::mpsc::channel;
use std::sync::{Mutex, Once};
use std::time::Duration;

use super::thread;

const TASK_TIMEOUT: Duration = Duration::from_secs(2);
const FAILURE_STATUS: i32 = 1;

struct Task {
    /// The closure's type, which is unique to its call site.
    call_site: TypeId,
    /// The process that registered it. A forked child inherits the handler, and must not act for its parent.
    pid: u32,
    work: Box<dyn FnOnce() + Send>,
}

// Never waited for long, since a child may inherit it locked.
static TASKS: Mutex<Vec<Task>> = Mutex::new(Vec::new());
/// The process that has begun to exit. A forked child finds its parent here.
static EXITING: AtomicU32 = AtomicU32::new(0);
/// The same, if [`terminate`] began it.
static TERMINATING: AtomicU32 = AtomicU32::new(0);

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
    INSTALL.call_once(|| _ = unsafe { libc::atexit(at_exit) });
}

/// Writes `message` to standard error, runs Keel's own exit tasks, and ends the process. No exit handler runs: CUDA's
/// and Python's wait for the very work that has failed. Returns only if the program is exiting already.
pub fn terminate(message: &str) {
    let pid = std::process::id();
    if EXITING.swap(pid, Relaxed) == pid {
        return wait_for_termination();
    }
    TERMINATING.store(pid, Relaxed);
    let _ = std::io::stderr().write_all(message.as_bytes());
    // SAFETY: null means every stream. NCCL's log may be waiting in one.
    before_exit(|| _ = unsafe { libc::fflush(std::ptr::null_mut()) });
    run_tasks();
    // SAFETY: it takes only a status.
    unsafe { libc::_exit(FAILURE_STATUS) }
}

/// Keeps another thread from ending the process before the dump is written.
fn wait_for_termination() {
    if TERMINATING.load(Relaxed) == std::process::id() {
        std::thread::sleep(2 * TASK_TIMEOUT);
    }
}

extern "C" fn at_exit() {
    EXITING.store(std::process::id(), Relaxed);
    wait_for_termination();
    run_tasks();
}

/// Runs the tasks, on threads of their own, so that neither a hung disk nor a lock that the exiting thread holds blocks
/// the exit.
fn run_tasks() {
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
        let _ = finished.recv_timeout(TASK_TIMEOUT);
        Ok(())
    });
}
