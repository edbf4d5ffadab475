//! Training steps: their numbers, and the journal that is swapped at each.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Once};
use std::thread::JoinHandle;

use parking_lot::Mutex;

use crate::config::Config;
use crate::control::message::Identity;
use crate::error::Result;
use crate::observe::journal::Records;
use crate::observe::journal_file::{Entry, JournalFile};
use crate::plugin::service::Service;
use crate::session::Session;
use crate::sys::{exit, thread};

/// Records that wait for a slow disk. Beyond this they are dropped and counted.
const MOST_QUEUED_RECORDS: u64 = 1 << 20;
const MOST_QUEUED_ENTRIES: usize = 1 << 14;

/// Counts the calls of the hook.
#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Returns the number of the step that begins. The first is 0.
    pub fn advance(&self) -> u64 {
        self.0.fetch_add(1, Relaxed)
    }

    pub fn current(&self) -> Option<u64> {
        self.0.load(Relaxed).checked_sub(1)
    }
}

pub struct Journal {
    writer: Mutex<Option<(SyncSender<Entry>, JoinHandle<()>)>>,
    queued: Arc<AtomicU64>,
    watches_exit: Once,
    /// Records that never reached the writer.
    pub dropped: AtomicU64,
}

impl Journal {
    /// `None` if the user set no folder.
    pub fn start(config: &Config, me: &Identity) -> Result<Option<Self>> {
        let Some(folder) = &config.journal_dir else { return Ok(None) };
        let mut file = JournalFile::new(folder, &me.host, me.pid, config.journal_max_bytes);
        let (sender, entries) = sync_channel::<Entry>(MOST_QUEUED_ENTRIES);
        let queued = Arc::new(AtomicU64::new(0));
        let unwritten = queued.clone();
        let writer = thread::spawn("keel-journal", move || {
            let mut is_failing = false;
            for entry in entries {
                unwritten.fetch_sub(entry.records.len() as u64, Relaxed);
                let written = file.append(entry);
                if let (Err(cause), false) = (&written, is_failing) {
                    let path = file.path().display();
                    log::warn!(
                        "cannot write the step journal {path}: {cause}. Check NCCL_KEEL_JOURNAL_DIR; the job goes on"
                    );
                }
                is_failing = written.is_err();
            }
        })?;
        Ok(Some(Self {
            writer: Mutex::new(Some((sender, writer))),
            queued,
            watches_exit: Once::new(),
            dropped: AtomicU64::new(0),
        }))
    }

    fn submit(&self, entry: Entry) {
        let count = entry.records.len() as u64;
        let has_room = self.queued.fetch_add(count, Relaxed) < MOST_QUEUED_RECORDS;
        if !(has_room
            && self.writer.lock().as_ref().is_some_and(|(sender, _)| sender.try_send(entry).is_ok()))
        {
            self.queued.fetch_sub(count, Relaxed);
            self.dropped.fetch_add(count, Relaxed);
        }
    }

    /// Waits until all that was submitted is written.
    pub fn stop(&self) {
        let Some((sender, writer)) = self.writer.lock().take() else { return };
        drop(sender);
        thread::join(writer);
    }
}

impl Service {
    /// Hands the records of the step that is ending to the writer.
    pub fn journal_step(&self) {
        if self.journal.is_some() {
            self.sessions.all().iter().for_each(|session| self.journal_step_of(session));
        }
    }

    fn finish_journal(&self) {
        self.journal_step();
        self.journal.iter().for_each(Journal::stop);
    }

    pub(crate) fn journal_step_of(&self, session: &Session) {
        let Some(journal) = &self.journal else { return };
        journal.watches_exit.call_once(|| {
            let service = Arc::downgrade(&session.service);
            exit::before_exit(move || service.upgrade().iter().for_each(|service| service.finish_journal()));
        });
        if let Some(Records { kept, dropped }) =
            session.drain_log(|comm| comm.observers.step_log.as_deref_mut())
        {
            let role = session.role.name();
            let (step, peer) = (self.shared.steps.current(), session.peer.name.clone());
            journal.submit(Entry { step, session: session.id, role, peer, dropped, records: kept });
        }
    }
}
