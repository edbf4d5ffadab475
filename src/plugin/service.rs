//! The background thread and its workers: handshakes, recovery, reaping and queries.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::Mutex;

use super::connects::Connects;
use super::listeners::Listeners;
use crate::comm::FlushBackoff;
use crate::config::Config;
use crate::control::peer_table::PeerTable;
use crate::device::{Devices, Nic};
use crate::error::{Error, Result, error};
use crate::handle::Handle;
use crate::handle::table::{CommTable, FreeSlots};
use crate::monitor::steps::Journal;
use crate::monitor::tracing::Tracer;
use crate::observe::journal::Record;
use crate::observe::last_error::{LastError, Precedence};
use crate::runtime::event_loop::EventLoop;
use crate::runtime::port_monitor::Nics;
use crate::session::limits::Limits;
use crate::session::log_dedup::LogDedup;
use crate::session::pool::Pool;
use crate::session::semaphore::Semaphore;
use crate::session::table::Table;
use crate::session::{CommSlot, Outcome, Session};
use crate::sys::{exit, thread};

/// Takes the JSON that describes a session's end.
pub type Sink = Arc<dyn Fn(&str) + Send + Sync>;

pub static COMMS: CommTable<CommSlot> = CommTable::empty();

/// What outlives every service of the process.
#[derive(Default)]
pub struct Shared {
    pub free_slots: FreeSlots,
    pub ledger: crate::session::totals::Totals,
    pub on_session_end: Mutex<Option<Sink>>,
    pub steps: crate::monitor::steps::Counter,
    pub last_error: LastError,
}

impl Shared {
    /// Logs, once, an error that NCCL does not get yet.
    pub fn announce_delayed(&self, error: &Error) {
        if let Some(delay) = error.remaining_delay().filter(|_| error.mark_announced()) {
            let note =
                format!(". NCCL gets this error in {} ms (NCCL_KEEL_ERROR_DELAY_MSEC)", delay.as_millis());
            let precedence = if error.is_secondary() { Precedence::Effect } else { Precedence::Cause };
            self.last_error.log(&error.to_string(), &note, precedence);
        }
    }
}

pub struct Service {
    pub config: Arc<Config>,
    pub devices: Arc<Devices>,
    pub shared: &'static Shared,
    pub nics: Nics,
    pub peers: Arc<PeerTable>,
    pub limits: Limits,
    pub handshakes: Arc<Semaphore>,
    pub sessions: Table,
    pub listeners: Listeners,
    pub connects: Connects,
    /// Runs the sessions.
    pub workers: Pool,
    /// Connects probes, which is where an unreachable address blocks.
    pub probers: Pool,
    pub journal: Option<Journal>,
    pub tracer: Tracer,
    /// An empty buffer that goes from one comm's log to the next, so that `test` writes to pages that are mapped.
    pub spare_records: Mutex<Vec<Record>>,
    pub mentions: LogDedup,
    pub flush_backoff: FlushBackoff,
    pub stopping: AtomicBool,
    pub thread: Mutex<Option<JoinHandle<()>>>,
}

impl Service {
    pub fn start(
        config: &Arc<Config>,
        devices: &Arc<Devices>,
        addresses: Vec<SocketAddr>,
        shared: &'static Shared,
    ) -> Result<Arc<Self>> {
        // It reads the environment when it is made, which no thread of ours may do.
        crate::observe::recorder::get();
        let nics = Nics::new(devices);
        let mut event_loop = EventLoop::open(config, devices, addresses, (*nics.inventory()).clone())?;
        let peers = event_loop.peers();
        let service = Arc::new(Self {
            config: config.clone(),
            devices: devices.clone(),
            shared,
            nics,
            journal: Journal::start(config, &peers.me)?,
            peers,
            limits: Limits::new(config),
            handshakes: Semaphore::new(config.max_handshakes as u64),
            sessions: Table::default(),
            listeners: Listeners::default(),
            connects: Connects::default(),
            workers: Pool::start("keel-worker", 4, 2)?,
            probers: Pool::start("keel-probe", 8, 3)?,
            tracer: Tracer::default(),
            spare_records: Mutex::default(),
            mentions: LogDedup::default(),
            flush_backoff: FlushBackoff::default(),
            stopping: AtomicBool::new(false),
            thread: Mutex::default(),
        });
        event_loop.open_queries(&service);
        let leaving = Arc::downgrade(&service);
        exit::before_exit(move || leaving.upgrade().iter().for_each(|service| service.finish_dumps()));
        let served = service.clone();
        *service.thread.lock() = Some(thread::spawn("keel-service", move || event_loop.run(&served))?);
        Ok(service)
    }

    /// Reaps all that a finalized context left behind.
    pub fn reap_context(&self, context: Handle) {
        self.listeners.forget_context(context);
        self.connects.forget_context(context);
        for session in self.sessions.all().into_iter().filter(|session| session.context == context) {
            session.close(Outcome::Finalized);
        }
    }

    /// Fails every session, with no delay. NCCL still closes the comms that it holds.
    pub fn cancel_all(&self) -> usize {
        let cancelled = error!(
            InvalidUsage,
            "the application cancelled it with keel_cancel_all. Look in its log for the reason"
        );
        let cancelled = cancelled.secondary();
        let cancel = |session: &&Arc<Session>| {
            let was_open = session.abort(Outcome::Cancelled, cancelled.clone());
            if let Some((_, error)) = &session.status.lock().end {
                error.cancel_delay();
            }
            was_open
        };
        let sessions = [self.sessions.all(), self.connects.sessions(), self.listeners.sessions()];
        let count = sessions.iter().flatten().filter(cancel).count();
        self.listeners.cancel_delays();
        count
    }

    /// Whether NCCL has yet to close the comm whose error this is.
    pub fn has_comm_that_failed_with(&self, error: &Error) -> bool {
        let has_it = |session: &Arc<Session>| session.with_comm(|comm| comm.failure() == Some(error));
        self.sessions.all().iter().any(|session| has_it(session) == Ok(true))
    }

    /// Runs `job` on a worker, unless the service has stopped by then.
    pub fn run_at(&self, time: Instant, job: impl FnOnce() + Send + 'static) {
        self.workers.at(time, job);
    }

    /// When this returns, no thread, socket or verbs object of the service is left.
    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.peers.bell.wake();
        self.thread.lock().take().into_iter().for_each(thread::join);
        self.reap_context(Handle::NULL);
        self.sessions.all().iter().for_each(|session| session.close(Outcome::Finalized));
        self.finish_dumps();
        self.workers.stop();
        self.probers.stop();
        self.journal.iter().for_each(Journal::stop);
    }

    /// Queries these NICs again, and tells peers and sessions if any has changed.
    pub fn refresh_nics(&self, which: impl Fn(&Nic) -> bool) {
        if self.nics.refresh(which, |inventory| self.peers.publish(inventory)) {
            self.sessions.all().iter().for_each(Session::wake);
        }
    }
}
