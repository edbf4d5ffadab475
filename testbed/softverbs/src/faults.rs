//! Call counts, costs, injected faults and the log of work requests.

use std::ffi::CStr;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use softverbs_control::{CallFault, SlowCalls, Verb, WorkFault, WorkRecord};

use crate::{Result, lock};

/// How often a waiting call looks whether it may go on.
const RECHECK_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Faults {
    counts: [Count; Verb::COUNT],
    /// Spares posts the lock while no work fault is set and the log is off.
    watching_work: AtomicBool,
    plan: Mutex<Plan>,
    slow_calls: Mutex<Vec<SlowCalls>>,
}

#[derive(Default)]
#[repr(align(64))]
struct Count {
    calls: AtomicU64,
    has_fault: AtomicBool,
}

#[derive(Default)]
pub struct Plan {
    pub calls: Vec<CallFault>,
    pub work: Vec<WorkFault>,
    pub logging: bool,
    pub log: Vec<WorkRecord>,
}

impl Faults {
    pub fn edit<T>(&self, edit: impl FnOnce(&mut Plan) -> T) -> T {
        let mut plan = lock(&self.plan);
        let result = edit(&mut plan);
        self.watching_work.store(plan.logging || !plan.work.is_empty(), Relaxed);
        for (verb, count) in self.counts.iter().enumerate() {
            count.has_fault.store(plan.calls.iter().any(|fault| fault.verb as usize == verb), Relaxed);
        }
        result
    }

    pub fn calls(&self, verb: Verb) -> u64 {
        self.counts[verb as usize].calls.load(Relaxed)
    }

    pub fn slow_calls(&self) -> Vec<SlowCalls> {
        lock(&self.slow_calls).clone()
    }

    /// Counts a call, waits out its cost, and applies its faults.
    #[inline]
    pub fn call(&self, verb: Verb, device: &str, cost: impl Fn() -> Duration) -> Result<()> {
        let count = &self.counts[verb as usize];
        count.calls.fetch_add(1, Relaxed);
        if count.has_fault.load(Relaxed) || !cost().is_zero() {
            self.apply(verb, device, &cost)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn apply(&self, verb: Verb, device: &str, cost: &dyn Fn() -> Duration) -> Result<()> {
        let (mut delay, mut errno) = (Duration::ZERO, None);
        self.edit(|plan| {
            plan.calls.retain_mut(|fault| {
                if fault.verb == verb && is_for(&fault.device, device) && is_due(&mut fault.nth) {
                    delay += fault.delay;
                    errno = errno.or(fault.errno);
                    fault.times = fault.times.saturating_sub(1);
                }
                fault.times > 0
            })
        });
        let limit = || delay.saturating_add(cost());
        if !limit().is_zero() {
            self.tally(verb, |slow| slow.delayed += 1);
            self.wait(verb, limit, || None::<()>);
        }
        errno.map_or(Ok(()), Err)
    }

    /// Blocks a call until `retry` has an outcome, or for `limit`.
    pub fn block<T>(
        &self,
        verb: Verb,
        limit: impl Fn() -> Duration,
        retry: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        self.tally(verb, |slow| slow.blocked += 1);
        self.wait(verb, limit, retry)
    }

    /// The limit is read anew each time, since a test may change it to let the call go.
    fn wait<T>(
        &self,
        verb: Verb,
        limit: impl Fn() -> Duration,
        mut retry: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let (started, mut outcome) = (Instant::now(), None);
        while outcome.is_none()
            && let Some(left) = limit().checked_sub(started.elapsed())
        {
            std::thread::sleep(
                left.min((started.elapsed() / 4).clamp(RECHECK_INTERVAL, 10 * RECHECK_INTERVAL)),
            );
            outcome = retry();
        }
        self.tally(verb, |slow| slow.time += started.elapsed());
        outcome
    }

    fn tally(&self, verb: Verb, add: impl FnOnce(&mut SlowCalls)) {
        let (thread, mut all) = (thread_name(), lock(&self.slow_calls));
        let index =
            all.iter().position(|slow| slow.verb == verb && slow.thread == thread).unwrap_or_else(|| {
                all.push(SlowCalls { thread, verb, delayed: 0, blocked: 0, time: Duration::ZERO });
                all.len() - 1
            });
        add(&mut all[index]);
    }

    /// Logs a request, and returns the status forced on it, if any.
    #[inline]
    pub fn work(&self, describe: impl FnOnce() -> WorkRecord) -> Option<u32> {
        if self.watching_work.load(Relaxed) { self.log_and_match(describe()) } else { None }
    }

    #[cold]
    fn log_and_match(&self, record: WorkRecord) -> Option<u32> {
        self.edit(|plan| {
            let mut forced = None;
            plan.work.retain_mut(|fault| {
                let strikes = is_for(&fault.device, &record.device)
                    && fault.opcode.is_none_or(|opcode| opcode == record.opcode)
                    && is_due(&mut fault.nth);
                forced = forced.or(strikes.then_some(fault.status));
                !strikes
            });
            plan.log.extend(plan.logging.then_some(record));
            forced
        })
    }
}

/// The kernel's name for this thread. The caller's own runtime, not this library's, named it.
fn thread_name() -> String {
    let mut name = [0u8; 16];
    // SAFETY: the kernel writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}

fn is_for(wanted: &Option<String>, device: &str) -> bool {
    wanted.as_deref().is_none_or(|wanted| wanted == device)
}

fn is_due(nth: &mut u64) -> bool {
    *nth = nth.saturating_sub(1);
    *nth == 0
}
