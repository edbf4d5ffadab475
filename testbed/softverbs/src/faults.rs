//! Call counts, injected faults and the log of work requests.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use softverbs_control::{CallFault, Verb, WorkFault, WorkRecord};

use crate::{Result, lock};

#[derive(Default)]
pub struct Faults {
    counts: [Count; Verb::COUNT],
    /// Spares posts the lock while no work fault is set and the log is off.
    watching_work: AtomicBool,
    plan: Mutex<Plan>,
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

    /// Counts a call and applies its faults.
    #[inline]
    pub fn call(&self, verb: Verb, device: &str) -> Result<()> {
        let count = &self.counts[verb as usize];
        count.calls.fetch_add(1, Relaxed);
        if count.has_fault.load(Relaxed) { self.disturb(verb, device) } else { Ok(()) }
    }

    #[cold]
    fn disturb(&self, verb: Verb, device: &str) -> Result<()> {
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
        std::thread::sleep(delay);
        errno.map_or(Ok(()), Err)
    }

    /// Logs a request, and returns the status forced on it, if any.
    #[inline]
    pub fn work(&self, describe: impl FnOnce() -> WorkRecord) -> Option<u32> {
        if self.watching_work.load(Relaxed) { self.watch(describe()) } else { None }
    }

    #[cold]
    fn watch(&self, record: WorkRecord) -> Option<u32> {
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

fn is_for(wanted: &Option<String>, device: &str) -> bool {
    wanted.as_deref().is_none_or(|wanted| wanted == device)
}

fn is_due(nth: &mut u64) -> bool {
    *nth = nth.saturating_sub(1);
    *nth == 0
}
