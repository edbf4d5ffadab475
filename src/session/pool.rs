//! A few threads for calls that can block. No peer gets all of them, so an unreachable one holds up no other.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::control::ProcessKey;
use crate::error::Result;
use crate::sys::thread;

/// How long a job is expected to block at most: `ibv_modify_qp` takes about this when an address does not resolve.
const MAX_JOB_TIME: Duration = Duration::from_secs(3);

type Job = Box<dyn FnOnce() + Send>;

/// A group of jobs that together get only some of the threads.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Share {
    Peer(ProcessKey),
    /// Probes of addresses that have never resolved.
    UnresolvedProbes,
    /// Destroying the QPs of past epochs.
    RetiredQps,
}

pub struct Pool {
    shared: Arc<Shared>,
    threads: parking_lot::Mutex<Vec<JoinHandle<()>>>,
}

/// What the threads share. The standard primitives are bare futexes; parking_lot keeps sleepers in a process-wide
/// table, which a forked child would inherit with entries for threads that it does not have.
struct Shared {
    queues: Mutex<Queues>,
    changed: Condvar,
    max_per_share: usize,
}

#[derive(Default)]
struct Queues {
    ready: VecDeque<(Share, Job)>,
    shares: HashMap<Share, ShareQueue>,
    /// The timers by time, and by a number that only keeps equal times apart.
    timers: BTreeMap<(Instant, u64), Job>,
    timers_set: u64,
    stopped: bool,
}

#[derive(Default)]
struct ShareQueue {
    /// Its jobs that are ready or running.
    active: usize,
    waiting: VecDeque<Job>,
}

impl Pool {
    pub fn start(name: &str, threads: usize, max_per_share: usize) -> Result<Self> {
        let shared = Arc::new(Shared { queues: Mutex::default(), changed: Condvar::new(), max_per_share });
        let pool = Self { shared, threads: Default::default() };
        for _ in 0..threads {
            let shared = pool.shared.clone();
            pool.threads.lock().push(thread::spawn(name, move || shared.work())?);
        }
        Ok(pool)
    }

    pub fn submit(&self, share: Share, job: impl FnOnce() + Send + 'static) {
        let mut queues = self.shared.queues();
        if queues.stopped {
            return;
        }
        let share_queue = queues.shares.entry(share).or_default();
        if share_queue.active == self.shared.max_per_share {
            return share_queue.waiting.push_back(Box::new(job));
        }
        share_queue.active += 1;
        queues.ready.push_back((share, Box::new(job)));
        drop(queues);
        self.shared.changed.notify_one();
    }

    /// Runs `job` at `time`. It must not block.
    pub fn at(&self, time: Instant, job: impl FnOnce() + Send + 'static) {
        let mut queues = self.shared.queues();
        queues.timers_set += 1;
        let key = (time, queues.timers_set);
        queues.timers.insert(key, Box::new(job));
        if queues.timers.first_key_value().is_some_and(|(first, _)| *first == key) {
            self.shared.changed.notify_one();
        }
    }

    /// Waits for the running jobs, and drops the others.
    pub fn stop(&self) {
        let left =
            std::mem::replace(&mut *self.shared.queues(), Queues { stopped: true, ..Queues::default() });
        self.shared.changed.notify_all();
        std::mem::take(&mut *self.threads.lock()).into_iter().for_each(thread::join);
        drop(left);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    fn queues(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let mut queues = self.queues();
        while !queues.stopped {
            let first_timer = queues.timers.first_key_value();
            let until_timer =
                first_timer.map(|((time, _), _)| time.saturating_duration_since(Instant::now()));
            if let Some((_, job)) =
                until_timer.filter(Duration::is_zero).and_then(|_| queues.timers.pop_first())
            {
                drop(queues);
                run(job);
                queues = self.queues();
            } else if let Some((share, job)) = queues.ready.pop_front() {
                drop(queues);
                // This job may block, and this thread may be the only one that knows when the next timer is due.
                if until_timer.is_some_and(|wait| wait < MAX_JOB_TIME) {
                    self.changed.notify_one();
                }
                run(job);
                queues = self.queues();
                queues.finish(share);
            } else {
                let wait = until_timer.unwrap_or(Duration::MAX);
                queues = self.changed.wait_timeout(queues, wait).unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }
}

impl Queues {
    fn finish(&mut self, share: Share) {
        let Entry::Occupied(mut share_queue) = self.shares.entry(share) else { return };
        match share_queue.get_mut().waiting.pop_front() {
            Some(job) => self.ready.push_back((share, job)),
            None if share_queue.get().active == 1 => drop(share_queue.remove()),
            None => share_queue.get_mut().active -= 1,
        }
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
    fn a_peer_whose_jobs_block_holds_up_neither_another_peer_nor_a_timer() {
        let pool = Pool::start("test", 3, 2).unwrap();
        let blocker = Arc::new(Mutex::new(()));
        let blocked = blocker.lock();
        let (done, finished) = channel();
        for _ in 0..10 {
            let (blocker, done) = (blocker.clone(), done.clone());
            pool.submit(Share::Peer(ProcessKey(1)), move || {
                let _unblocked = blocker.lock();
                done.send("slow").unwrap();
            });
        }
        let timer_done = done.clone();
        pool.submit(Share::Peer(ProcessKey(2)), move || done.send("other").unwrap());
        let next = || finished.recv_timeout(Duration::from_secs(60)).unwrap();
        assert_eq!(next(), "other");
        pool.at(Instant::now() + Duration::from_millis(5), move || timer_done.send("timer").unwrap());
        assert_eq!(next(), "timer");
        drop(blocked);
        assert!((0..10).all(|_| next() == "slow"));
    }
}
