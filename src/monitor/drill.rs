//! Proves recovery on a live job: holds new work, breaks every path of the process, and times the repair.

use std::time::{Duration, Instant};

use crate::config::Config;
use crate::observe::event;
use crate::recovery::Event;
use crate::session::table::SessionTable;
use crate::session::{Handover, Session};

/// The wait for sends in flight. Those that remain are replayed, like any others.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
const REPAIR_TIMEOUT: Duration = Duration::from_secs(10);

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
