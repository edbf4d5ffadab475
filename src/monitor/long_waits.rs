//! Saves the process's status during a long wait, so that `keel why` can explain a hang after the job is killed.
//!
//! The rank at fault often waits for nothing. So a process also saves when a peer says that it waits for it, and when
//! it is idle beside a process of its host that has saved.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::{Monitor, snapshot};
use crate::config::Config;
use crate::control::message::{Identity, Message};
use crate::observe::clock::now_ns;
use crate::observe::dump_writer::DumpWriter;
use crate::observe::history;
use crate::observe::saved_status::StatusFile;

/// How often the connections are looked at, in the time after which a wait is long.
const CHECKS: u32 = 8;
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(5);
const MAX_SAVE_INTERVAL: Duration = Duration::from_secs(600);

pub struct LongWaits {
    /// A wait of this length is long.
    threshold: Duration,
    state: Mutex<State>,
    disk: Arc<Mutex<Disk>>,
    writer: DumpWriter,
}

struct State {
    checked_at: Instant,
    /// The process's total, and when it was seen to change.
    messages: u64,
    moved_at: Instant,
    is_awaited: bool,
    /// The last save since messages moved.
    saved_at: Option<Instant>,
    /// When an idle process last looked for its host's files.
    looked_at: Option<Instant>,
}

/// What only the writer's thread uses.
struct Disk {
    file: StatusFile,
    has_warned: bool,
}

impl LongWaits {
    /// `None` if it is turned off.
    pub fn new(config: &Config, me: &Identity) -> Option<Self> {
        let (now, file) = (Instant::now(), StatusFile::new(history::dir(config), &me.host, me.pid));
        let state = State {
            checked_at: now,
            messages: 0,
            moved_at: now,
            is_awaited: false,
            saved_at: None,
            looked_at: None,
        };
        (!config.save_status.is_zero()).then(|| Self {
            threshold: config.save_status,
            state: Mutex::new(state),
            disk: Arc::new(Mutex::new(Disk { file, has_warned: false })),
            writer: DumpWriter::default(),
        })
    }

    /// A peer has waited long for this process.
    pub fn on_awaited(&self) {
        self.state.lock().is_awaited = true;
    }

    pub fn tick(&self, monitor: &Monitor, now: Instant) {
        let state = &mut *self.state.lock();
        if !state.is_awaited && now < state.checked_at + (self.threshold / CHECKS).min(MAX_CHECK_INTERVAL) {
            return;
        }
        let (sessions, is_awaited) = (monitor.sources.sessions.all(), std::mem::take(&mut state.is_awaited));
        let waits = sessions.iter().filter_map(|session| Some((&session.peer, snapshot::wait_of(session)?)));
        let waits: Vec<_> = waits.filter(|&(_, time)| time >= self.threshold).collect();
        let longest = waits.iter().map(|&(_, time)| time).max();
        if self.has_moved(state, monitor, now) && longest.is_none() {
            self.note_resumed(state);
        }
        let (lasted, monitor) = (longest.unwrap_or(now - state.moved_at), monitor.me.clone());
        let is_due = |last: Option<Instant>, interval: Duration| {
            last.is_none_or(|last| now - last >= interval.min(MAX_SAVE_INTERVAL))
        };
        let saves = match longest {
            // So the intervals double.
            Some(longest) => is_due(state.saved_at, longest / 2),
            None => is_awaited && is_due(state.saved_at, self.threshold),
        };
        if saves {
            let peers: HashMap<_, _> = waits.iter().map(|&(peer, _)| (peer.key, peer)).collect();
            peers.values().for_each(|peer| peer.send(Message::LongWait));
            state.saved_at = Some(now);
            self.submit("save", move |file| save(file, &monitor, lasted));
        } else if let (None, Some(overdue)) = (state.saved_at, lasted.checked_sub(self.threshold))
            && !sessions.is_empty()
            && is_due(state.looked_at, overdue / 2)
        {
            state.looked_at = Some(now);
            let idle_since = SystemTime::now() - lasted;
            self.submit("look", move |file| match file.is_behind_host(idle_since) {
                true => save(file, &monitor, lasted),
                false => Ok(()),
            });
        }
    }

    /// Notes a wait that has just ended, and gives the file a moment to reach the disk.
    pub fn finish(&self, monitor: &Monitor) {
        let mut state = self.state.lock();
        if self.has_moved(&mut state, monitor, Instant::now()) {
            let waits = monitor.sources.sessions.all().into_iter().filter_map(|it| snapshot::wait_of(&it));
            if waits.max().is_none_or(|longest| longest < self.threshold) {
                self.note_resumed(&mut state);
            }
        }
        drop(state);
        self.writer.finish();
    }

    fn has_moved(&self, state: &mut State, monitor: &Monitor, now: Instant) -> bool {
        monitor.sources.sessions.all().iter().for_each(|session| session.collect_counters());
        let messages = monitor.globals.totals.process.lock().messages;
        let has_moved = std::mem::replace(&mut state.messages, messages) != messages;
        (state.checked_at, state.moved_at) = (now, if has_moved { now } else { state.moved_at });
        has_moved
    }

    fn note_resumed(&self, state: &mut State) {
        if state.saved_at.take().or(state.looked_at.take()).is_some() {
            let time_ns = now_ns();
            self.submit("resume", move |file| file.mark_resumed(time_ns));
        }
    }

    /// A job takes the place of one of the same `kind` that still waits.
    fn submit(&self, kind: &str, job: impl FnOnce(&mut StatusFile) -> io::Result<()> + Send + 'static) {
        let disk = self.disk.clone();
        self.writer.submit(kind.into(), log::Level::Debug, move |_| {
            let Disk { file, has_warned } = &mut *disk.lock();
            if let Err(cause) = job(file)
                && !std::mem::replace(has_warned, true)
            {
                log::warn!(
                    "cannot save the status for `keel why` in {:?}: {cause}. Check NCCL_KEEL_HISTORY_DIR; the job goes on",
                    file.path
                );
            }
            Ok(())
        });
    }
}

fn save(file: &mut StatusFile, monitor: &Weak<Monitor>, lasted: Duration) -> io::Result<()> {
    let Some(status) = monitor.upgrade().map(|monitor| monitor.status()) else { return Ok(()) };
    let since_ns = status.time_ns.saturating_sub(lasted.as_nanos() as u64);
    file.save(status, since_ns)?;
    log::info!("after a long wait, the status is saved for `keel why` in {:?}", file.path);
    Ok(())
}
