//! The running plugin: it starts the threads, joins the layers to each other, and stops them again.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use mio::Registry;
use parking_lot::Mutex;

use super::connects::Connects;
use super::listeners::Listeners;
use crate::config::Config;
use crate::control::peer::Peer;
use crate::control::peer_table::PeerTable;
use crate::control::plane::ControlPlane;
use crate::device::Devices;
use crate::error::{Error, Result, error};
use crate::handle::Handle;
use crate::handle::table::FreeSlots;
use crate::monitor::dynolog::Dynolog;
use crate::monitor::queries::Queries;
use crate::monitor::snapshot::Sources;
use crate::monitor::{self, Monitor, requests};
use crate::observe::last_error::LastError;
use crate::recovery::Outcome;
use crate::runtime::dead_peers::DeadPeerDetector;
use crate::runtime::event_loop::{self, EventLoop, Handler};
use crate::runtime::port_monitor::{self, PortMonitor};
use crate::runtime::silent_hosts::SilentHostDetector;
use crate::session::Session;
use crate::session::factory::SessionFactory;
use crate::session::limits::Limits;
use crate::session::log::LogDedup;
use crate::session::nics::Nics;
use crate::session::pool::Pool;
use crate::session::semaphore::Semaphore;
use crate::session::table::SessionTable;
use crate::sys::thread;

/// What outlives every instance of the process.
#[derive(Default)]
pub struct Globals {
    free_slots: FreeSlots,
    pub monitor: monitor::Globals,
    pub last_error: LastError,
}

/// Lives from the first `listen` or `connect` to the last `finalize`.
pub struct Instance {
    pub connects: Arc<Connects>,
    pub listeners: Arc<Listeners>,
    pub sessions: Arc<SessionTable>,
    pub monitor: Arc<Monitor>,
    pub workers: Arc<Pool>,
    ports: Arc<PortMonitor>,
    peers: Arc<PeerTable>,
    stopping: Arc<AtomicBool>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Instance {
    pub fn start(
        config: &Arc<Config>,
        devices: &Arc<Devices>,
        addresses: Vec<SocketAddr>,
        globals: &'static Globals,
    ) -> Result<Arc<Self>> {
        // It reads the environment when it is made, which no thread of ours may do.
        crate::observe::recorder::get();
        let inventory = port_monitor::first_inventory(devices);
        let poll = event_loop::open_poll(devices)?;
        let apart = devices.addresses_apart();
        let control = ControlPlane::open(poll.registry(), config, addresses, apart, inventory.clone())?;
        let (peers, sessions) = (control.peers.clone(), Arc::new(SessionTable::default()));
        let ports =
            PortMonitor::new(config, devices, inventory, &peers, &sessions, &globals.monitor.totals.faults);
        let workers = Arc::new(Pool::start()?);
        let nics = Arc::new(Nics::new(config, devices, ports.clone(), &workers));
        let (limits, log_dedup) = (Arc::new(Limits::new(config)), Arc::new(LogDedup::default()));
        let (handshakes, listener_count) = (Semaphore::new(config.max_handshakes as u64), Arc::default());

        let sources = Sources {
            sessions: sessions.clone(),
            peers: peers.clone(),
            nics: nics.clone(),
            limits: limits.clone(),
            handshakes: handshakes.clone(),
            listeners: Arc::clone(&listener_count),
        };
        let monitor = Monitor::start(config, sources, &globals.monitor)?;
        let factory = Arc::new(SessionFactory {
            config: config.clone(),
            nics: nics.clone(),
            peers: peers.clone(),
            sessions: sessions.clone(),
            limits,
            log_dedup: log_dedup.clone(),
            observer: monitor.clone(),
            free_slots: &globals.free_slots,
            totals: &globals.monitor.totals,
            last_error: &globals.last_error,
        });
        let connects = Arc::new(Connects::new(&factory, handshakes));
        let listeners = Arc::new(Listeners::new(&factory, listener_count));

        let handler = Box::new(LoopHandler {
            connects: connects.clone(),
            listeners: listeners.clone(),
            monitor: monitor.clone(),
            queries: Queries::open(config, &monitor, poll.registry()),
            dynolog: Dynolog::new(config),
        });
        monitor.marks.read_drains();
        let event_loop = EventLoop {
            config: config.clone(),
            devices: devices.clone(),
            poll,
            control,
            ports: ports.clone(),
            nics: nics.clone(),
            faults: &globals.monitor.totals.faults,
            sessions: sessions.clone(),
            dead_peers: DeadPeerDetector::new(config, &peers, &sessions, &log_dedup),
            silent_hosts: SilentHostDetector::new(config, &sessions, &log_dedup),
            log_dedup,
            handler,
        };
        let stopping = Arc::new(AtomicBool::new(false));
        let stop = stopping.clone();
        let thread = Mutex::new(Some(thread::spawn("keel-service", move || event_loop.run(&stop))?));
        Ok(Arc::new(Self { connects, listeners, sessions, monitor, workers, ports, peers, stopping, thread }))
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
            Cancelled,
            "the application cancelled it with keel_cancel_all. Look in its log for the reason"
        )
        .secondary();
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

    /// When this returns, no thread, socket or verbs object of the instance is left, unless a port query blocks.
    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.peers.waker.wake();
        if let Some(thread) = self.thread.lock().take() {
            thread::join(thread);
        }
        self.reap_context(Handle::NULL);
        self.sessions.all().iter().for_each(|session| session.close(Outcome::Finalized));
        self.monitor.finish();
        self.monitor.hook_reminder.finish();
        self.workers.stop();
        self.monitor.stop_journal();
        self.ports.stop();
        self.monitor.finish_history();
    }
}

/// The work of the plugin and the monitor on the event loop.
struct LoopHandler {
    connects: Arc<Connects>,
    listeners: Arc<Listeners>,
    monitor: Arc<Monitor>,
    queries: Option<Queries>,
    dynolog: Option<Dynolog>,
}

impl Handler for LoopHandler {
    fn on_open(&mut self, peer: &Arc<Peer>, number: u64, token: u128) {
        self.listeners.admit(peer, number, token);
    }

    fn on_long_wait(&mut self) {
        self.monitor.on_long_wait();
    }

    fn on_trace_records(&mut self, session: &Session) {
        requests::trace_records(session, &self.monitor.spare_records);
    }

    fn on_ready(&mut self) {
        if let Some(queries) = &mut self.queries {
            queries.on_ready();
        }
    }

    fn tick(&mut self, now: Instant) {
        if let Some(queries) = &mut self.queries {
            queries.tick();
        }
        self.monitor.tick(now);
        self.monitor.marks.tick(now);
        self.monitor.hook_reminder.tick(now);
        if let Some(dynolog) = &mut self.dynolog {
            dynolog.tick(&self.monitor.tracer, now);
        }
        self.monitor.count_faults(now);
        self.connects.expire(now);
    }

    fn due_at(&self) -> Option<Instant> {
        self.queries.as_ref()?.due_at()
    }

    fn advance(&mut self, registry: &Registry, now: Instant) {
        if let Some(queries) = &mut self.queries {
            queries.advance(&self.monitor, registry, now);
        }
    }
}
