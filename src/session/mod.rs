//! One connection: who is at each end, where it stands, and the locks around its parts.
//!
//! Locks are taken in this order: driver, registry, comm, then the small ones. `docs/dev/architecture.md` lists them.
#![forbid(unsafe_code)]

pub mod allowed_nics;
pub mod epoch;
pub mod limits;
pub mod log_dedup;
pub mod memory;
pub mod pool;
pub mod probe;
pub mod registrations;
pub mod schedule;
pub mod semaphore;
pub mod table;
pub mod task;
pub mod totals;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use serde::Serialize;

use self::pool::Share;
use self::registrations::Registrations;
use self::schedule::Schedule;
use self::task::{Duty, Event, SessionTask};
use crate::comm::{Comm, poison_on_panic};
use crate::control::message::{Message, SessionMsg};
use crate::control::peer::Peer;
use crate::device::Device;
use crate::error::{Error, Result, error};
use crate::handle::table::Lease;
use crate::handle::{Handle, Kind};
use crate::monitor::snapshot;
use crate::observe::counters::Counters;
use crate::observe::event;
use crate::observe::recorder;
use crate::plugin::service::{COMMS, Service};
use crate::rdma::factory::QpFactory;
use crate::transfer::Role;
use crate::verbs::Mr;

/// What a comm's handle leads to.
pub struct CommSlot {
    /// Changed when a close begins.
    pub handle: Handle,
    pub comm: Comm,
    pub session: Arc<Session>,
}

impl CommSlot {
    #[inline(always)]
    pub fn comm_of(&mut self, handle: Handle) -> Option<&mut Comm> {
        (self.handle == handle).then_some(&mut self.comm)
    }
}

impl AsMut<Comm> for CommSlot {
    #[inline(always)]
    fn as_mut(&mut self) -> &mut Comm {
        &mut self.comm
    }
}

pub struct Session {
    pub id: u64,
    /// The sender's id, which both ends use in messages.
    pub(crate) number: u64,
    pub role: Role,
    pub(crate) handle: Handle,
    pub(crate) context: Handle,
    pub(crate) peer: Arc<Peer>,
    pub(crate) device: Arc<Device>,
    pub(crate) service: Arc<Service>,
    pub(crate) created: Instant,
    pub(crate) registry: Mutex<Registrations>,
    pub(crate) has_gpu_memory: AtomicBool,
    pub(crate) status: Mutex<Status>,
    pub(crate) counters: Mutex<Counters>,
    lease: Lease<CommSlot>,
    driver: Mutex<SessionTask>,
    inbox: Mutex<Vec<Event>>,
    schedule: Schedule,
    pub(crate) me: Weak<Self>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    #[default]
    Connecting,
    /// The next `connect` returns it.
    Ready,
    /// NCCL has the sender's comm, and may have the receiver's.
    Open,
    /// It ended before it was open, or has been closed.
    Over,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Closed,
    PeerClosed,
    Failed,
    /// NCCL stopped polling its `connect`.
    Expired,
    Cancelled,
    Finalized,
}

impl Outcome {
    pub(crate) fn event(self, cause: &Error) -> event::Event {
        let event = match self {
            Self::Failed | Self::Cancelled => event::Event::fault("session_failed", cause),
            _ => event::Event::lifecycle("session_ended"),
        };
        event.text("outcome", snapshot::to_json(&self).trim_matches('"'))
    }
}

#[derive(Clone, Default)]
pub struct Status {
    pub stage: Stage,
    pub end: Option<(Outcome, Error)>,
    /// Not for an end that this process meant.
    pub ended_ns: Option<u64>,
    pub epoch: u32,
    pub path: String,
    /// By rail.
    pub peer_nics: Vec<String>,
    pub recoveries: u32,
    /// Why a queue pair could be neither stopped nor destroyed.
    pub failed_fence: Option<Error>,
    /// What it is recovering from, and since when.
    pub trouble: Option<(String, Instant)>,
}

impl Session {
    /// Takes the limits, enters the table, and creates no verbs object yet.
    pub(crate) fn create(
        service: &Arc<Service>,
        (peer, number): (&Arc<Peer>, Option<u64>),
        (context, device): (Handle, &Arc<Device>),
        duty: Duty,
    ) -> Result<Arc<Self>> {
        let claim = service.charging(peer, device, || service.limits.sessions.take(peer.key, 1))?;
        let lease = COMMS.lease(&service.shared.free_slots)?;
        let (id, role) = (service.sessions.next_id(), duty.role());
        let session = Arc::new_cyclic(|me| Self {
            id,
            number: number.unwrap_or(id),
            role,
            handle: Handle::first(Kind::Comm, lease.number),
            context,
            peer: peer.clone(),
            device: device.clone(),
            service: service.clone(),
            created: Instant::now(),
            registry: Mutex::new(Registrations::new(if role == Role::Sender { Mr::lkey } else { Mr::rkey })),
            has_gpu_memory: AtomicBool::new(false),
            status: Mutex::default(),
            counters: Mutex::default(),
            lease,
            driver: Mutex::new(SessionTask::new(duty, claim)),
            inbox: Mutex::default(),
            schedule: Schedule::default(),
            me: me.clone(),
        });
        let (label, error_delay) = (session.to_string(), service.config.error_delay);
        let comm = Comm::new(role, session.lease.number, label, service.journal.is_some(), error_delay);
        *session.lease.slot.lock() =
            Some(Box::new(CommSlot { handle: session.handle, comm, session: session.clone() }));
        session.label(event::Event::lifecycle("session_opened")).record();
        service.sessions.insert(&session);
        // A connect shows that this process has gone on. A peer's does not.
        if role == Role::Sender {
            service.shared.last_error.clear();
        }
        // A trace that starts or ends at this moment may miss the session.
        let mut is_traced = false;
        while recorder::get().is_tracing() != is_traced {
            is_traced = !is_traced;
            session.trace_requests(is_traced);
        }
        Ok(session)
    }

    pub(crate) fn key(&self) -> table::Key {
        table::key(self.peer.key, self.role, self.number)
    }

    pub(crate) fn factory(&self) -> QpFactory {
        let Service { config, limits, .. } = &*self.service;
        QpFactory { config: config.clone(), queue_pairs: limits.queue_pairs.clone(), owner: self.peer.key }
    }

    /// Adds what names this session, so that each event can be understood without the others.
    pub(crate) fn label(&self, event: event::Event) -> event::Event {
        let event = event.session(self.id).count("number", self.number).text("role", self.role.name());
        event.text("peer", &self.peer.name).text("device", self.device.name.to_string_lossy())
    }

    pub fn send(&self, signal: SessionMsg) {
        self.peer.send(Message::Session { id: self.number, to: self.role.opposite(), signal });
    }

    pub(crate) fn send_with_next(&self, signal: SessionMsg) {
        self.peer.send_with_next(Message::Session { id: self.number, to: self.role.opposite(), signal });
    }

    /// Fails once the session has been reaped.
    pub(crate) fn with_comm<T>(&self, action: impl FnOnce(&mut Comm) -> T) -> Result<T> {
        let closed = || error!(InvalidArgument, "{self}: it was closed during this call");
        Ok(poison_on_panic(&mut self.lease.slot.lock().as_mut().ok_or_else(closed)?.comm, action))
    }

    pub(crate) fn take_seat(&self) -> Option<Box<CommSlot>> {
        self.lease.slot.lock().take()
    }

    pub(crate) fn post(self: &Arc<Self>, event: Event) {
        self.inbox.lock().push(event);
        self.wake();
    }

    pub(crate) fn take_events(&self) -> Vec<Event> {
        std::mem::take(&mut self.inbox.lock())
    }

    /// Has a worker look at the session. Never blocks.
    pub fn wake(self: &Arc<Self>) {
        if self.schedule.wake() {
            self.submit();
        }
    }

    fn submit(self: &Arc<Self>) {
        let session = self.clone();
        self.service.workers.submit(Share::Peer(self.peer.key), move || {
            if session.schedule.run(|| _ = session.drive(|driver| driver.step(&session))) {
                session.submit();
            }
        });
    }

    pub(crate) fn wake_at(&self, time: Instant) {
        let me = self.me.clone();
        self.service.workers.at(time, move || me.upgrade().iter().for_each(Self::wake));
    }

    /// Tells the application, with no lock held, if `action` ended the session. True if it did.
    fn drive(&self, action: impl FnOnce(&mut SessionTask)) -> bool {
        let mut driver = self.driver.lock();
        self.charging(|| action(&mut driver));
        let report = driver.take_report();
        drop(driver);
        let sink = report.as_ref().and_then(|_| self.service.shared.on_session_end.lock().clone());
        sink.zip(report.as_ref()).into_iter().for_each(|(sink, report)| sink(&snapshot::to_json(report)));
        report.is_some()
    }

    /// Fences the session and fails its open requests. False if it had ended before.
    pub(crate) fn abort(&self, outcome: Outcome, cause: Error) -> bool {
        self.drive(|driver| driver.end(self, outcome, cause))
    }

    /// When this returns, the session holds nothing.
    pub fn close(&self, outcome: Outcome) {
        if outcome == Outcome::Closed {
            self.linger(Comm::has_undelivered_sends);
        }
        self.drive(|driver| {
            driver.end(self, outcome, error!(InvalidUsage, "it was closed"));
            driver.reap(self);
        });
    }

    /// Advances a backlog. Returns whether anything moved, or `None` when there is no backlog any more.
    pub(crate) fn drive_backlog(&self) -> Option<bool> {
        let Some(mut seat) = self.lease.slot.try_lock() else { return Some(false) };
        let comm = &mut seat.as_mut()?.comm;
        let before = comm.progress_mark();
        poison_on_panic(comm, Comm::progress);
        comm.has_backlog().then(|| comm.progress_mark() != before)
    }
}

impl std::fmt::Display for Session {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (me, device) = (&self.service.peers.me, self.device.name.to_string_lossy());
        let direction = if self.role == Role::Sender { "to" } else { "from" };
        write!(formatter, "connection {} on {device} of {me} {direction} {}", self.id, self.peer.name)
    }
}
