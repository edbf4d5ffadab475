//! Proves recovery on a live job: holds new work, breaks every path of the process, and times the repair.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::driver::Event;
use super::session::Stage;
use super::{Service, Session};

pub const CAUSE: &str = "a drill (NCCL_KEEL_DRILL)";
/// Sends that are still in flight after this are replayed, like any others.
const LONGEST_DRAIN: Duration = Duration::from_secs(1);
const LONGEST_REPAIR: Duration = Duration::from_secs(10);

/// Declines new sends until it is dropped, however the drill ends.
struct Pause<'a>(&'a [Arc<Session>]);

impl<'a> Pause<'a> {
    fn new(sessions: &'a [Arc<Session>]) -> Self {
        let pause = Self(sessions);
        pause.set(true);
        pause
    }

    fn set(&self, paused: bool) {
        self.0.iter().for_each(|session| drop(session.with_comm(|comm| comm.paused = paused)));
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.set(false);
    }
}

impl Service {
    pub fn drill(&self, step: u64) {
        if !self.config.recovery {
            return log::warn!("no drill at step {step}: NCCL_KEEL_RECOVERY=0 forbids a recovery");
        }
        let mut sessions = self.sessions.all();
        sessions.retain(|session| matches!(&*session.status.lock(), status if status.stage == Stage::Open && status.end.is_none()));
        let _pause = Pause::new(&sessions);
        wait_until(LONGEST_DRAIN, || {
            sessions.iter().all(|session| {
                let is_busy = session.with_comm(|comm| {
                    comm.progress();
                    comm.has_undelivered_sends()
                });
                is_busy != Ok(true)
            })
        });

        let began = Instant::now();
        let before: Vec<u32> = sessions.iter().map(|session| session.status.lock().recoveries).collect();
        sessions.iter().for_each(|session| session.post(Event::Drill));
        let count = |test: fn(&super::session::Status, u32) -> bool| {
            sessions
                .iter()
                .zip(&before)
                .filter(|(session, before)| test(&session.status.lock(), **before))
                .count()
        };
        let waiting = || count(|status, before| status.recoveries == before && status.end.is_none());
        wait_until(LONGEST_REPAIR, || waiting() == 0);

        let (recovered, total) = (count(|status, before| status.recoveries > before), sessions.len());
        let took = began.elapsed().as_secs_f64() * 1000.0;
        let rest = match waiting() {
            0 => String::new(),
            waiting => {
                format!("; {waiting} still wait for their peers or a path, and go on in the background")
            }
        };
        log::warn!(
            "drill at step {step}: {recovered} of {total} connections recovered in {took:.1} ms{rest}"
        );
    }
}

fn wait_until(limit: Duration, is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + limit;
    while !is_done() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
}
