//! What watches the sessions from outside: status queries, traces, the step journal, drains and drills.
#![forbid(unsafe_code)]

pub mod drill;
pub mod dynolog;
mod history;
mod long_waits;
mod marks;
pub mod queries;
pub mod requests;
pub mod snapshot;
mod steps;
mod tracing;

use std::sync::{Arc, Once, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use self::drill::HookReminder;
use self::history::HistoryThread;
use self::long_waits::LongWaits;
use self::marks::Marks;
use self::requests::SpareRecords;
use self::snapshot::{FailedSessions, SessionEnd, Sources};
use self::steps::{Journal, StepCounter};
use self::tracing::Tracer;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::observe::status::Status;
use crate::observe::{origin, recorder};
use crate::recovery::Outcome;
use crate::session::totals::Totals;
use crate::session::{Notification, Session, SessionObserver};
use crate::sys::exit;

/// The application's callback, which takes the JSON that describes a session's end.
pub type SessionEndCallback = Arc<dyn Fn(&str) + Send + Sync>;

/// What is kept for the life of the process.
#[derive(Default)]
pub struct Globals {
    pub totals: Totals,
    pub steps: StepCounter,
    pub on_session_end: Mutex<Option<SessionEndCallback>>,
}

pub struct Monitor {
    pub tracer: Tracer,
    pub marks: Marks,
    pub hook_reminder: HookReminder,
    pub spare_records: SpareRecords,
    long_waits: Option<LongWaits>,
    journal: Option<Journal>,
    journal_at_exit: Once,
    history: Option<Arc<HistoryThread>>,
    job: Option<String>,
    host_id: String,
    sources: Sources,
    failed: FailedSessions,
    globals: &'static Globals,
    me: Weak<Self>,
}

impl Globals {
    /// The status of a process whose plugin is not running.
    pub fn status(&self) -> Status {
        snapshot::of_process(
            Status { job: origin::job(), ..Status::default() },
            &self.totals,
            self.steps.current(),
        )
    }
}

impl Monitor {
    pub fn start(config: &Arc<Config>, sources: Sources, globals: &'static Globals) -> Result<Arc<Self>> {
        let journal = Journal::start(config, &sources.peers.me)?;
        let monitor = Arc::new_cyclic(|me| Self {
            tracer: Tracer::new(config, &sources.sessions, &sources.peers.me, &globals.steps),
            marks: Marks::new(config, &sources.nics, &sources.sessions),
            hook_reminder: HookReminder::new(config, &globals.steps),
            spare_records: SpareRecords::default(),
            long_waits: LongWaits::new(config, &sources.peers.me),
            journal,
            journal_at_exit: Once::new(),
            history: HistoryThread::new(config, &globals.totals.faults),
            job: origin::job(),
            host_id: origin::host_id(),
            sources,
            failed: FailedSessions::default(),
            globals,
            me: me.clone(),
        });
        monitor.before_exit(Self::finish);
        if config.drill {
            monitor.before_exit(|monitor| monitor.hook_reminder.finish());
        }
        Ok(monitor)
    }

    pub fn status(&self) -> Status {
        // First, since it brings the totals up to date.
        let mut status = snapshot::of_instance(&self.sources, &self.globals.totals);
        (status.job, status.host_id) = (self.job.clone(), self.host_id.clone());
        status.writes_history = self.history.as_ref().is_some_and(|history| !history.is_failing());
        status.failed_sessions = self.failed.list();
        status.journal_records_dropped = self.journal.as_ref().map_or(0, Journal::dropped);
        snapshot::of_process(status, &self.globals.totals, self.globals.steps.current())
    }

    /// At every tick of the event loop.
    pub fn count_faults(&self, now: Instant) {
        let faults = &self.globals.totals.faults;
        match (faults.tick(), &self.history) {
            (true, Some(history)) => history.request(now),
            (true, None) => drop(faults.take_untold()),
            (false, _) => {}
        }
    }

    pub fn finish_history(&self) {
        if let Some(history) = &self.history {
            history.finish();
        }
    }

    pub fn tick(&self, now: Instant) {
        self.tracer.tick(now);
        if let Some(long_waits) = &self.long_waits {
            long_waits.tick(self, now);
        }
    }

    /// A peer has waited long for this process.
    pub fn on_long_wait(&self) {
        if let Some(long_waits) = &self.long_waits {
            long_waits.on_awaited();
        }
    }

    /// Gives the trace, the dump and the saved status a moment to reach the disk.
    pub fn finish(&self) {
        self.tracer.finish();
        if let Some(long_waits) = &self.long_waits {
            long_waits.finish(self);
        }
    }

    /// Hands the records of the step that is ending to the journal.
    pub fn journal_step(&self) {
        if self.journal.is_some() {
            self.sources.sessions.all().iter().for_each(|session| self.journal_step_of(session));
        }
    }

    /// Waits until all that the journal was handed is written.
    pub fn stop_journal(&self) {
        if let Some(journal) = &self.journal {
            journal.stop();
        }
    }

    fn journal_step_of(&self, session: &Session) {
        let Some(journal) = &self.journal else { return };
        self.journal_at_exit.call_once(|| {
            self.before_exit(|monitor| {
                monitor.journal_step();
                monitor.stop_journal();
            })
        });
        if let Some(records) = requests::take_step_records(session, &self.spare_records) {
            journal.submit(session, self.globals.steps.current(), records);
        }
    }

    /// Generic, so that each caller is a call site of its own, and none replaces the work of another.
    fn before_exit(&self, action: impl FnOnce(&Self) + Send + 'static) {
        let me = self.me.clone();
        exit::before_exit(move || {
            if let Some(monitor) = me.upgrade() {
                action(&monitor);
            }
        });
    }
}

impl SessionObserver for Monitor {
    fn keeps_step_logs(&self) -> bool {
        self.journal.is_some()
    }

    fn on_open(&self, session: &Session) {
        self.failed.clear();
        // A trace that starts or ends at this moment may miss the session.
        let mut is_traced = false;
        while recorder::get().is_tracing() != is_traced {
            is_traced = !is_traced;
            requests::set_tracing(session, is_traced, self.sources.sessions.count());
        }
    }

    fn on_end(&self, session: &Session, outcome: Outcome, error: &Error) -> Notification {
        let (end, globals) = (SessionEnd::of(session, outcome, error), self.globals);
        Box::new(move || {
            let callback = globals.on_session_end.lock().clone();
            if let Some(callback) = callback {
                callback(&snapshot::to_json(&end));
            }
        })
    }

    fn on_reap(&self, session: &Session) {
        self.journal_step_of(session);
        requests::set_tracing(session, false, 1);
    }

    fn on_remove(&self, session: &Session) {
        self.failed.add_if_failed(session);
    }
}
