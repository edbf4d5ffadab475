//! Hands this process's faults to the host's history, on a thread that lives only while it writes.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::config::Config;
use crate::observe::history::{self, writer::Writer};
use crate::observe::origin;
use crate::runtime::on_demand::OnDemandThread;
use crate::session::faults::Faults;
use crate::sys::exit;

/// The least time between two writes, and after one that has failed.
const WRITE_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);
/// After so many in a row, the lock's holder is taken to be stopped.
const MAX_LOCK_TIMEOUTS: u32 = 3;

pub struct HistoryThread {
    faults: &'static Faults,
    thread: OnDemandThread,
    is_failing: Arc<AtomicBool>,
    due: Mutex<Instant>,
}

impl HistoryThread {
    /// `None` if the history is turned off. No file is touched before the first fault.
    pub fn new(config: &Config, faults: &'static Faults) -> Option<Arc<Self>> {
        // The program may change its working directory.
        let dir = std::path::absolute(history::dir(config)).ok().filter(|_| config.history)?;
        let (writer, is_failing) =
            (Mutex::new(Writer::new(dir.clone(), origin::node())), Arc::<AtomicBool>::default());
        let (has_failed, failures) = (is_failing.clone(), AtomicU32::new(0));
        let write = move || {
            let entries = faults.take_untold();
            if entries.is_empty() {
                return;
            }
            let Err(cause) = writer.lock().write(&entries) else {
                failures.store(0, Relaxed);
                return has_failed.store(false, Relaxed);
            };
            faults.put_back(entries);
            let is_locked = cause.kind() == ErrorKind::WouldBlock;
            let is_lasting = failures.fetch_add(1, Relaxed) >= MAX_LOCK_TIMEOUTS - 1 || !is_locked;
            if is_lasting && !has_failed.swap(true, Relaxed) {
                let cause =
                    if is_locked { "another process keeps it locked".into() } else { cause.to_string() };
                log::warn!(
                    "cannot write the fault history in {dir:?}: {cause}. The job goes on; set NCCL_KEEL_HISTORY_DIR to a \
                     writable directory, or NCCL_KEEL_HISTORY=0"
                );
            }
        };
        let thread = OnDemandThread::new("keel-history", write);
        let history = Arc::new(Self { faults, thread, is_failing, due: Mutex::new(Instant::now()) });
        let weak = Arc::downgrade(&history);
        exit::before_exit(move || {
            if let Some(history) = weak.upgrade() {
                history.finish();
            }
        });
        Some(history)
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }

    /// There is something to write. Never blocks.
    pub fn request(&self, now: Instant) {
        let mut due = self.due.lock();
        if now >= *due {
            *due = now + if self.is_failing() { RETRY_INTERVAL } else { WRITE_INTERVAL };
            self.thread.request();
        }
    }

    /// Writes what is left, but does not wait for a disk that hangs.
    pub fn finish(&self) {
        if self.faults.finish() {
            self.thread.request();
        }
        self.thread.join(Instant::now() + FINISH_TIMEOUT);
    }
}
