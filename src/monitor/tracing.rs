//! Starts and ends the one trace that a process runs at a time, and writes the events out after a fatal error.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use super::requests;
use super::steps::StepCounter;
use crate::config::Config;
use crate::control::message::Identity;
use crate::observe::clock::now_ns;
use crate::observe::dump::Dump;
use crate::observe::dump_writer::{DumpWriter, write_whole};
use crate::observe::dynolog::{Activity, Status};
use crate::observe::event::Event;
use crate::observe::last_error::ERROR_TARGET;
use crate::observe::own_file::OwnFile;
use crate::observe::recorder;
use crate::observe::trace::{Action, LEASE, Progress, Span};
use crate::session::Session;
use crate::session::table::SessionTable;

pub struct Tracer {
    config: Arc<Config>,
    sessions: Arc<SessionTable>,
    steps: &'static StepCounter,
    /// Where the events go after a fatal error.
    dump_file: OwnFile,
    /// Its name, chosen at the start: a failing call must not wait for a disk.
    dump_path: Arc<OnceLock<PathBuf>>,
    id: String,
    /// The trace that is on or due. Its lock comes before any of a session's.
    trace: Mutex<Option<Trace>>,
    dump_writer: DumpWriter,
    has_dumped: AtomicBool,
}

struct Trace {
    owner: Owner,
    span: Span,
    history: bool,
    stage: Stage,
}

enum Owner {
    Client {
        id: u64,
        last_poll: Instant,
    },
    /// dynolog asked for it.
    File(PathBuf),
}

enum Stage {
    Waiting,
    Running {
        since_ns: u64,
        until: Instant,
    },
    /// It waits for its client.
    Ended(Dump),
}

impl Tracer {
    pub fn new(
        config: &Arc<Config>,
        sessions: &Arc<SessionTable>,
        me: &Identity,
        steps: &'static StepCounter,
    ) -> Self {
        let dir = config.dump_dir.as_ref().unwrap_or(&config.query_dir);
        let dump_file = OwnFile::new(dir, &me.host, me.pid, "events");
        let (dump_path, dump_writer) = (Arc::<OnceLock<_>>::default(), DumpWriter::default());
        let (file, chosen) = (dump_file.clone(), dump_path.clone());
        let choose = move || _ = chosen.set(file.choose().to_owned());
        if config.dump && config.dump_dir.is_none() && config.query {
            // This thread is about to open its socket in the same directory.
            choose();
        } else if config.dump {
            // It may be a mount that hangs, and this is NCCL's thread.
            dump_writer.submit(dir.clone(), log::Level::Info, move |_| {
                choose();
                Ok(())
            });
        }
        Self {
            config: config.clone(),
            sessions: sessions.clone(),
            steps,
            dump_path,
            dump_file,
            id: me.key.public_id(),
            trace: Mutex::default(),
            dump_writer,
            has_dumped: AtomicBool::new(false),
        }
    }

    /// Answers a client of the query socket, which names its trace by a number of its own choice.
    pub fn answer(&self, id: u64, action: Action) -> Progress {
        let (mut slot, now) = (self.trace.lock(), Instant::now());
        if let Action::Start { span, history } = action
            && let Err(refusal) =
                self.schedule(&mut slot, Owner::Client { id, last_poll: now }, span, history)
        {
            return Progress::Refused(refusal.to_owned());
        }
        match slot.as_mut().map(|trace| &mut trace.owner) {
            Some(Owner::Client { id: owner, last_poll }) if *owner == id => *last_poll = now,
            _ => return Progress::Refused("it gave the trace up, as it was not asked for it in time".into()),
        }
        if action == Action::Stop {
            self.end_trace(&mut slot);
        }
        self.check_timers(&mut slot, now);
        match slot.as_mut().map(|trace| &mut trace.stage) {
            Some(Stage::Waiting) => Progress::Waiting,
            Some(Stage::Running { .. }) => Progress::Running,
            Some(Stage::Ended(rest)) => {
                let dump = String::from_utf8(rest.take_piece().into_bytes()).unwrap_or_default();
                let is_last = rest.is_empty();
                slot.take_if(|_| is_last);
                Progress::Piece { dump, is_last }
            }
            None => Progress::Refused("no step began; does the job call minibatch_begin_hook?".into()),
        }
    }

    pub fn trace_to_file(&self, span: Span, path: PathBuf) -> Result<(), &'static str> {
        let mut slot = self.trace.lock();
        self.schedule(&mut slot, Owner::File(path), span, false)?;
        self.check_timers(&mut slot, Instant::now());
        Ok(())
    }

    /// Sets a trace up. One of dynolog's that has not begun gives way, since its time or step may never come.
    fn schedule(
        &self,
        slot: &mut Option<Trace>,
        owner: Owner,
        span: Span,
        history: bool,
    ) -> Result<(), &'static str> {
        match slot {
            None => {}
            Some(Trace { owner: Owner::File(path), stage: Stage::Waiting, .. }) => {
                log::warn!("the trace for {path:?} has not begun, and gives way to a newer request")
            }
            Some(_) => return Err("another trace is on"),
        }
        let span = span.settle(self.steps.current().map_or(0, |step| step + 1));
        log::info!("a trace is asked for: {span:?}");
        *slot = Some(Trace { owner, span, history, stage: Stage::Waiting });
        Ok(())
    }

    pub fn tick(&self, now: Instant) {
        // `mark_step` may hold the lock, and the next tick will do.
        if let Some(mut slot) = self.trace.try_lock() {
            self.check_timers(&mut slot, now);
        }
    }

    fn check_timers(&self, slot: &mut Option<Trace>, now: Instant) {
        let Some(trace) = slot else { return };
        match (&trace.owner, &trace.stage, trace.span) {
            (Owner::Client { last_poll, .. }, ..) if now > *last_poll + LEASE => {
                self.end_trace(slot);
                *slot = None;
            }
            (_, Stage::Waiting, Span::Time { from, .. }) if now_ns() / 1_000_000 >= from => {
                self.begin_trace(trace)
            }
            (_, Stage::Running { until, .. }, _) if now >= *until => self.end_trace(slot),
            _ => {}
        }
    }

    /// Records the step, inside the trace that it begins or ends.
    pub fn mark_step(&self, step: u64) {
        let mut slot = self.trace.lock();
        let steps = slot.as_ref().and_then(|trace| trace.span.steps());
        if let (Some(trace @ Trace { stage: Stage::Waiting, .. }), Some((first, _))) = (&mut *slot, steps)
            && step >= first
        {
            self.begin_trace(trace);
        }
        Event::step(step).record();
        if steps.is_some_and(|(_, end)| step >= end) {
            self.end_trace(&mut slot);
        }
    }

    fn begin_trace(&self, trace: &mut Trace) {
        trace.stage = Stage::Running { since_ns: now_ns(), until: Instant::now() + trace.span.longest() };
        recorder::get().start_trace(self.config.trace_max_bytes, trace.history);
        Event::lifecycle("trace_started").record();
        self.trace_requests(true);
    }

    fn trace_requests(&self, on: bool) {
        let sessions = self.sessions.all();
        sessions.iter().for_each(|session| requests::set_tracing(session, on, sessions.len()));
    }

    fn end_trace(&self, slot: &mut Option<Trace>) {
        let Some(mut trace) = slot.take() else { return };
        let dump = match trace.stage {
            Stage::Waiting => None,
            Stage::Running { since_ns, .. } => recorder::get().stop_trace(|| self.finish_trace(since_ns)),
            Stage::Ended(dump) => Some(dump),
        };
        match (dump, &trace.owner) {
            (None, _) => {}
            (Some(dump), Owner::File(path)) => {
                log::info!("the trace has ended, and goes to {path:?}");
                self.dump_writer.write(path.clone(), log::Level::Warn, || dump);
            }
            (Some(dump), Owner::Client { .. }) => {
                trace.stage = Stage::Ended(dump);
                *slot = Some(trace);
            }
        }
    }

    /// Collects the last requests, and returns an event for each session that was opened before the trace.
    fn finish_trace(&self, since_ns: u64) -> Vec<Event> {
        self.trace_requests(false);
        Event::lifecycle("trace_ended").record();
        let present = |session: &Session| Event {
            time_ns: since_ns,
            ..session.label(Event::lifecycle("session_present")).text("path", &session.status.lock().path)
        };
        let mut older = self.sessions.all();
        older.retain(|session| session.created.elapsed().as_nanos() as u64 >= now_ns() - since_ns);
        older.iter().map(|session| present(session)).collect()
    }

    pub fn status(&self) -> Status {
        let slot = self.trace.lock();
        let activity = match slot.as_ref().map(|trace| &trace.stage) {
            Some(Stage::Waiting) => Activity::Waiting,
            Some(Stage::Running { .. }) => Activity::Running,
            Some(Stage::Ended(_)) | None => Activity::Idle,
        };
        let steps = slot.as_ref().and_then(|trace| trace.span.steps());
        Status { activity, step: self.steps.current(), steps }
    }

    /// Ends a trace that is on, and gives the files that are due a moment to reach the disk.
    pub fn finish(&self) {
        self.end_trace(&mut self.trace.lock());
        self.dump_writer.finish();
    }

    /// Rewrites the process's one dump after a fatal error, and returns its path.
    pub fn dump_events(&self) -> Option<PathBuf> {
        if !self.config.dump {
            return None;
        }
        let path = self.dump_path.get().unwrap_or(&self.dump_file.plain).clone();
        if !self.has_dumped.swap(true, Relaxed) {
            log::warn!(
                target: ERROR_TARGET,
                "the events that led to the next error go to {}; `keel trace` reads that file",
                path.display()
            );
        }
        // A later warning would take the place of the error that NCCL shows the application.
        let (file, id) = (self.dump_file.clone(), self.id.clone());
        self.dump_writer.submit(path.clone(), log::Level::Info, move |path| {
            let mut dump = recorder::get().fatal_dump();
            dump.run.id = Some(id);
            write_whole(path, |out| dump.write_to(out), |finished| file.replace_with(finished))
        });
        Some(path)
    }
}
