//! The threads that run sessions' tasks, calls that can block, and timers. `recovery/queue.rs` decides the order.
//!
//! One thread is always free for the timers, so the pool grows while jobs block, and shrinks again when it is idle.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::path::Priority;
use crate::recovery::queue::{JobId, Queue, Rank, Share, Shares, Stage};
use crate::sys::thread;

/// Enough that only a fault or a burst of connects needs more. Those that are never woken cost next to nothing.
const MIN_THREADS: usize = 12;
/// A thread beyond those ends when it has had no work for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() + Send>;

pub struct Pool(Arc<Shared>);

/// What the threads share. The standard primitives are bare futexes; parking_lot keeps sleepers in a process-wide
/// table, which a forked child would inherit with entries for threads that it does not have.
#[derive(Default)]
struct Shared {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    queue: Queue<Job>,
    /// By time, and by a number that only keeps equal times apart.
    timers: BTreeMap<(Instant, u64), Job>,
    last_number: u64,
    /// The earliest time at which a sleeping thread wakes by itself to look for work.
    next_wake: Option<Instant>,
    /// Those that have ended too, until they are joined.
    threads: Vec<JoinHandle<()>>,
    /// The last is woken first, so that few threads do all the work while there is little.
    sleepers: Vec<Arc<Condvar>>,
    /// The threads that run no job.
    free: usize,
    stopped: bool,
}

impl Pool {
    pub fn start() -> Result<Self> {
        let pool = Self(Arc::default());
        for _ in 0..MIN_THREADS {
            pool.0.state().free += 1;
            pool.0.spawn("keel-worker", Duration::MAX)?;
        }
        Ok(pool)
    }

    /// Has a session's task run after this call, and never twice at once.
    pub fn wake(&self, session: u64, rank: Rank, task: impl FnOnce() + Send + 'static) {
        self.submit(self.0.state(), JobId::Session(session), rank, Shares::new(), Box::new(task));
    }

    /// Lets a session's running task make a call that can block. If not, the task must wake itself and return.
    pub fn acquire(&self, session: u64, shares: Shares, priority: Priority) -> bool {
        let (mut state, now) = (self.0.state(), Instant::now());
        let is_granted = state.queue.acquire(JobId::Session(session), shares, priority, now);
        self.0.notify(state, now);
        is_granted
    }

    /// Makes a call that can block, apart from any task.
    pub fn call(&self, rank: Rank, shares: Shares, call: impl FnOnce() + Send + 'static) -> JobId {
        let mut state = self.0.state();
        state.last_number += 1;
        let id = JobId::Call(state.last_number);
        self.submit(state, id, rank, shares, Box::new(call));
        id
    }

    /// Frees something on a NIC, when nothing more urgent is to be done.
    pub fn clean_up(&self, nic: u8, call: impl FnOnce() + Send + 'static) {
        let rank = Rank { priority: Priority::Background, stage: Stage::Cleanup, since: Instant::now() };
        self.call(rank, Shares::from_slice(&[Share::Cleanup(nic)]), call);
    }

    /// See [`Queue::is_blocked`].
    pub fn is_blocked(&self, id: JobId, limit: Duration) -> bool {
        self.0.state().queue.is_blocked(id, limit, Instant::now())
    }

    /// Runs `job` at `time`. It must not block.
    pub fn at(&self, time: Instant, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.state();
        state.last_number += 1;
        let key = (time, state.last_number);
        state.timers.insert(key, Box::new(job));
        self.0.notify(state, Instant::now());
    }

    /// Waits for the running jobs, and drops the others.
    pub fn stop(&self) {
        let mut state = self.0.state();
        state.stopped = true;
        let left = (std::mem::take(&mut state.queue), std::mem::take(&mut state.timers));
        state.sleepers.drain(..).for_each(|sleeper| sleeper.notify_one());
        drop(state);
        // A thread may add another until it is joined.
        while let Some(thread) = { self.0.state().threads.pop() } {
            thread::join(thread);
        }
        drop(left);
    }

    fn submit(&self, mut state: MutexGuard<State>, id: JobId, rank: Rank, shares: Shares, job: Job) {
        if state.stopped {
            // Before the job, whose drop may come back here.
            return drop(state);
        }
        state.queue.submit(id, rank, shares, job);
        self.0.notify(state, Instant::now());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Wakes a thread if there is work, now or at a time for which none will wake.
    fn notify(&self, mut state: MutexGuard<State>, now: Instant) {
        let is_needed = state.queue.may_start(now) || state.unwatched_deadline(now).is_some();
        let sleeper = state.sleepers.pop_if(|_| is_needed);
        drop(state);
        if let Some(sleeper) = sleeper {
            sleeper.notify_one();
        }
    }

    /// Adds a thread that has been counted as free.
    fn spawn(self: &Arc<Self>, name: &str, idle_timeout: Duration) -> Result<()> {
        let shared = self.clone();
        let spawned = thread::spawn(name, move || shared.work(idle_timeout));
        let mut state = self.state();
        state.free -= usize::from(spawned.is_err());
        let ended: Vec<_> = state.threads.extract_if(.., |thread| thread.is_finished()).collect();
        let spawned = spawned.map(|thread| state.threads.push(thread));
        drop(state);
        ended.into_iter().for_each(thread::join);
        spawned
    }

    fn work(self: &Arc<Self>, idle_timeout: Duration) {
        let (mut state, mut idle_since, woken) = (self.state(), Instant::now(), Arc::new(Condvar::new()));
        while !state.stopped {
            let now = Instant::now();
            let idle_left = idle_timeout.saturating_sub(now - idle_since);
            if let Some(timer) = state.timers.first_entry().filter(|timer| timer.key().0 <= now) {
                let job = timer.remove();
                drop(state);
                run(job);
                state = self.state();
            } else if let Some((id, job)) = state.queue.pop(now) {
                let is_last = state.free == 1;
                state.free -= usize::from(!is_last);
                self.notify(state, now);
                if is_last && let Err(error) = self.spawn("keel-extra", IDLE_TIMEOUT) {
                    log::debug!("{error}");
                }
                run(job);
                (state, idle_since) = (self.state(), Instant::now());
                state.queue.finish(id);
                state.free += 1;
            } else if idle_left.is_zero() && state.free > 1 {
                state.free -= 1;
                return self.notify(state, now);
            } else {
                let deadline = state.unwatched_deadline(now);
                state.next_wake = deadline.or(state.next_wake);
                let sleep = if idle_left.is_zero() { idle_timeout } else { idle_left };
                let sleep = deadline.map_or(sleep, |time| sleep.min(time.saturating_duration_since(now)));
                // One that watches a deadline lets another go first, or it would have to hand that over.
                let position = state.sleepers.len().saturating_sub(deadline.is_some().into());
                state.sleepers.insert(position, woken.clone());
                state = woken.wait_timeout(state, sleep).unwrap_or_else(PoisonError::into_inner).0;
                state.sleepers.retain(|sleeper| !Arc::ptr_eq(sleeper, &woken));
                state.next_wake.take_if(|time| Some(*time) == deadline);
            }
        }
    }
}

impl State {
    /// The next time at which there will be work, unless a thread wakes by then.
    fn unwatched_deadline(&self, now: Instant) -> Option<Instant> {
        let timer = self.timers.first_key_value().map(|((time, _), _)| *time);
        let deadline = timer.into_iter().chain(self.queue.next_start(now)).min()?;
        self.next_wake.is_none_or(|wake| deadline < wake).then_some(deadline)
    }
}

fn run(job: Job) {
    let outcome = thread::contain(|| {
        job();
        Ok(())
    });
    outcome.unwrap_or_else(|panic| panic.log_once());
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn blocked_calls_hold_up_neither_another_nic_nor_a_timer_and_their_threads_end() {
        let pool = Pool::start().unwrap();
        let blocker = Arc::new(Mutex::new(()));
        let blocked = blocker.lock();
        let (done, finished) = channel();
        let rank = || Rank { priority: Priority::Failover, stage: Stage::UnderWay, since: Instant::now() };
        for _ in 0..200 {
            let (blocker, done) = (blocker.clone(), done.clone());
            pool.call(rank(), Shares::from_slice(&[Share::Nic(0)]), move || {
                let _unblocked = blocker.lock();
                done.send("slow").unwrap();
            });
        }
        let timer_done = done.clone();
        pool.call(rank(), Shares::from_slice(&[Share::Nic(1)]), move || done.send("other").unwrap());
        let next = || finished.recv_timeout(Duration::from_secs(60)).unwrap();
        assert_eq!(next(), "other");
        pool.at(Instant::now() + Duration::from_millis(5), move || timer_done.send("timer").unwrap());
        assert_eq!(next(), "timer");
        drop(blocked);
        assert!((0..200).all(|_| next() == "slow"));
        let alive = || pool.0.state().threads.iter().filter(|thread| !thread.is_finished()).count();
        assert!((0..600).any(|_| {
            std::thread::sleep(Duration::from_millis(100));
            alive() == MIN_THREADS
        }));
    }
}
