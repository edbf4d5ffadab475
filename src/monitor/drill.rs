//! Proves recovery on a live job: holds new work, breaks every path of the process, and times the repair.

use std::sync::Once;
use std::time::{Duration, Instant};

use super::steps::StepCounter;
use crate::config::Config;
use crate::observe::event;
use crate::recovery::Event;
use crate::session::table::SessionTable;
use crate::session::{Handover, Session};

/// The wait for sends in flight. Those that remain are replayed, like any others.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const REPAIR_TIMEOUT: Duration = Duration::from_secs(10);

/// A job that has had connections for this long, and has not called the hook, probably never will.
const HOOK_EXPECTED_WITHIN: Duration = Duration::from_secs(30);

/// Says once that the drill which `NCCL_KEEL_DRILL` asks for has not come.
pub struct HookReminder {
    drill_step: Option<u64>,
    steps: &'static StepCounter,
    began: Instant,
    said: Once,
}

impl HookReminder {
    pub fn new(config: &Config, steps: &'static StepCounter) -> Self {
        Self {
            drill_step: config.drill.then_some(config.drill_step),
            steps,
            began: Instant::now(),
            said: Once::new(),
        }
    }

    pub fn tick(&self, now: Instant) {
        if now >= self.began + HOOK_EXPECTED_WITHIN && self.steps.current().is_none() {
            self.finish();
        }
    }

    /// When the plugin stops, or the process exits.
    pub fn finish(&self) {
        let Some(step) = self.drill_step.filter(|&step| self.steps.current() < Some(step)) else { return };
        self.said.call_once(|| {
            let why = self.steps.current().map_or("has not called minibatch_begin_hook".into(), |reached| {
                format!("has only reached step {reached} (MINIBATCH_HOOK)")
            });
            log::warn!("no drill at step {step} so far: NCCL_KEEL_DRILL=1 is set, but this process {why}. `keel drill` needs no hook");
        });
    }
}

/// Declines a session's new sends until it is dropped, however the drill ends.
struct Pause<'a>(&'a Session);

impl<'a> Pause<'a> {
    fn new(session: &'a Session) -> Self {
        let _ = session.with_comm(|comm| comm.pause_sends(true));
        Self(session)
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        let _ = self.0.with_comm(|comm| comm.pause_sends(false));
    }
}

pub fn run(config: &Config, sessions: &SessionTable, step: u64) {
    if !config.recovery {
        return log::warn!("no drill at step {step}: NCCL_KEEL_RECOVERY=0 forbids a recovery");
    }
    let mut sessions = sessions.all();
    sessions.retain(|session| {
        let status = session.status.lock();
        status.handover == Handover::Done && status.end.is_none()
    });
    let pauses: Vec<_> = sessions.iter().map(|session| Pause::new(session)).collect();
    wait_until(DRAIN_TIMEOUT, || {
        sessions.iter().all(|session| {
            let is_busy = session.with_comm(|comm| {
                comm.progress();
                comm.has_undelivered_sends()
            });
            is_busy != Ok(true)
        })
    });

    let began = Instant::now();
    let mut waiting: Vec<_> =
        pauses.into_iter().map(|pause| (pause.0.status.lock().recoveries, pause)).collect();
    sessions.iter().for_each(|session| session.post(Event::Drill));
    let mut recovered = 0;
    wait_until(REPAIR_TIMEOUT, || {
        // Each sends again as soon as it is back, so that one stopped peer holds up no other.
        waiting.retain(|(before, Pause(session))| {
            let status = session.status.lock();
            recovered += usize::from(status.recoveries > *before);
            status.recoveries == *before && status.end.is_none()
        });
        waiting.is_empty()
    });

    let total = sessions.len();
    let drill = event::Event::lifecycle("drill").count("step", step).lasted(began.elapsed());
    drill.count("sessions", total as u64).count("recovered", recovered as u64).record();
    let took = began.elapsed().as_secs_f64() * 1000.0;
    let rest = match waiting.len() {
        0 => String::new(),
        waiting => {
            format!("; {waiting} still wait for their peers or a path, and go on in the background")
        }
    };
    log::warn!("drill at step {step}: {recovered} of {total} connections recovered in {took:.1} ms{rest}");
}

fn wait_until(limit: Duration, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + limit;
    while !is_done() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}
