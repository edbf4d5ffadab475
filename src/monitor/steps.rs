//! Training steps: their numbers, and the step journal, which gets each step's requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use parking_lot::Mutex;

use crate::config::Config;
use crate::control::message::Identity;
use crate::error::Result;
use crate::observe::journal_file::{Entry, JournalFile};
use crate::observe::request_log::Records;
use crate::session::Session;
use crate::sys::thread;

/// The most records that wait for a slow disk. Further ones are dropped and counted.
const MAX_QUEUED_RECORDS: u64 = 1 << 20;
const MAX_QUEUED_ENTRIES: usize = 1 << 14;

/// Counts the calls of `minibatch_begin_hook`.
#[derive(Default)]
pub struct StepCounter(AtomicU64);

impl StepCounter {
    /// Returns the number of the step that begins. The first is 0.
    pub fn advance(&self) -> u64 {
        self.0.fetch_add(1, Relaxed)
    }

    pub fn current(&self) -> Option<u64> {
        self.0.load(Relaxed).checked_sub(1)
    }
}

/// The step journal: a bounded queue, and a thread that writes it to a file.
pub struct Journal {
    writer: Mutex<Option<Writer>>,
    queued: Arc<AtomicU64>,
    /// Records that never reached the writer.
    dropped: AtomicU64,
}

struct Writer {
    sender: SyncSender<Entry>,
    thread: JoinHandle<()>,
}

impl Journal {
    /// Starts the writer. `None` unless `NCCL_KEEL_JOURNAL_DIR` is set.
    pub fn start(config: &Config, me: &Identity) -> Result<Option<Self>> {
        let Some(dir) = &config.journal_dir else { return Ok(None) };
        let mut file = JournalFile::new(dir, &me.host, me.pid, config.journal_max_bytes);
        let (sender, entries) = sync_channel::<Entry>(MAX_QUEUED_ENTRIES);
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
            writer: Mutex::new(Some(Writer { sender, thread: writer })),
            queued,
            dropped: AtomicU64::new(0),
        }))
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }

    /// Queues what a session has recorded during `step`.
    pub fn submit(&self, session: &Session, step: Option<u64>, Records { kept, dropped }: Records) {
        let (role, peer) = (session.role.name(), session.peer.name.clone());
        let entry = Entry { step, session: session.id, role, peer, dropped, records: kept };
        let count = entry.records.len() as u64;
        let has_room = self.queued.fetch_add(count, Relaxed) < MAX_QUEUED_RECORDS;
        if !(has_room
            && self.writer.lock().as_ref().is_some_and(|writer| writer.sender.try_send(entry).is_ok()))
        {
            self.queued.fetch_sub(count, Relaxed);
            self.dropped.fetch_add(count, Relaxed);
        }
    }

    /// Waits until all that was submitted is written.
    pub fn stop(&self) {
        let Some(Writer { sender, thread: writer }) = self.writer.lock().take() else { return };
        drop(sender);
        thread::join(writer);
    }
}
