//! A thread that runs one job on request, and exists only while it has work.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use crate::sys::thread;

/// The requests that come during a run are all met by one more run.
pub struct OnDemandThread(Arc<Shared>);

struct Shared {
    name: &'static str,
    job: Box<dyn Fn() + Send + Sync>,
    state: Mutex<State>,
    finished: Condvar,
}

#[derive(Default)]
struct State {
    is_requested: bool,
    is_running: bool,
    is_cancelled: bool,
    /// The last try to start it failed, and the log has been told.
    cannot_start: bool,
    /// Those that may not have exited yet.
    threads: Vec<JoinHandle<()>>,
}

impl OnDemandThread {
    pub fn new(name: &'static str, job: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Arc::new(Shared { name, job: Box::new(job), state: Mutex::default(), finished: Condvar::new() }))
    }

    /// Has the job run, beginning after this call. Never blocks.
    pub fn request(&self) {
        self.0.state.lock().is_requested = true;
        self.retry();
    }

    /// Starts the thread if a request has none, as when the process was out of threads.
    pub fn retry(&self) {
        let mut state = self.0.state.lock();
        if !state.is_requested || state.is_running || state.is_cancelled {
            return;
        }
        state.threads.retain(|thread| !thread.is_finished());
        let shared = self.0.clone();
        let started = thread::spawn(self.0.name, move || shared.run());
        let could_start = !std::mem::replace(&mut state.cannot_start, started.is_err());
        match started {
            Ok(thread) => {
                state.is_running = true;
                state.threads.push(thread);
            }
            Err(error) if could_start => log::warn!("{error}"),
            Err(_) => {}
        }
    }

    /// Lets no further run begin.
    pub fn cancel(&self) {
        self.0.state.lock().is_cancelled = true;
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.state.lock().is_cancelled
    }

    /// Waits for the thread to end. False if it still runs at `deadline`.
    pub fn join(&self, deadline: Instant) -> bool {
        let mut state = self.0.state.lock();
        self.0.finished.wait_while_until(&mut state, |state| state.is_running, deadline);
        if state.is_running {
            return false;
        }
        let threads = std::mem::take(&mut state.threads);
        drop(state);
        threads.into_iter().for_each(thread::join);
        true
    }
}

impl Shared {
    fn run(&self) {
        while self.take_request() {
            let job = || {
                (self.job)();
                Ok(())
            };
            if let Err(error) = thread::contain(job) {
                error.log_once();
            }
        }
    }

    fn take_request(&self) -> bool {
        let mut state = self.state.lock();
        state.is_running = std::mem::take(&mut state.is_requested) && !state.is_cancelled;
        self.finished.notify_all();
        state.is_running
    }
}
