//! Sessions: one end of a connection, with all that it holds. Users read "connection".
//!
//! `recovery/` decides what a session does, and `task.rs` carries that out on a worker. Locks are taken in this
//! order: task, registrations, comm, then the small ones.
#![forbid(unsafe_code)]

mod blame;
pub mod displacement;
mod epoch;
pub mod factory;
pub mod faults;
mod flush;
mod incidents;
pub mod limits;
pub mod loads;
pub mod log;
pub mod memory;
pub mod nics;
pub mod pool;
mod probe;
mod reach;
mod reaper;
mod registrations;
pub mod semaphore;
mod staging;
mod staging_budget;
pub mod table;
mod task;
pub mod totals;

use std::collections::VecDeque;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::memory::Memory;
use self::pool::Pool;
use self::semaphore::Permit;
use self::task::SessionTask;
use self::totals::Totals;
use crate::comm::{Comm, CounterDelta, poison_on_panic};
use crate::control::message::{Displacement, Message, SessionMsg};
use crate::control::peer::Peer;
use crate::control::peer_table::PeerTable;
use crate::device::{Device, Devices};
use crate::error::{Error, Result, error};
use crate::handle::Handle;
use crate::handle::table::{CommTable, Lease};
use crate::observe::counters::Counters;
use crate::observe::event::Event;
use crate::observe::status::RouteChanges;
use crate::observe::thread_counters;
use crate::path::Priority;
use crate::recovery::queue::{Rank, Stage};
use crate::recovery::timers::PERMIT_TIMEOUT;
use crate::recovery::{self, Outcome};
use crate::transfer::Role;

pub static COMMS: CommTable<CommSlot> = CommTable::empty();

/// What a comm's handle leads to.
#[repr(C, align(64))]
pub struct CommSlot {
    pub comm: Comm,
    /// Changed when a close begins.
    pub handle: Handle,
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

/// Hears of each session's life. `monitor/` implements it.
pub trait SessionObserver: Send + Sync {
    /// Whether comms are to record their requests for the step journal.
    fn keeps_step_logs(&self) -> bool;
    fn on_open(&self, session: &Session);
    /// Returns what is to be done once no lock is held.
    fn on_end(&self, session: &Session, outcome: Outcome, error: &Error) -> Notification;
    /// Its comm is about to go.
    fn on_reap(&self, session: &Session);
    /// It has its final status, and leaves the table or has just left it.
    fn on_remove(&self, session: &Session);
}

pub type Notification = Box<dyn FnOnce() + Send>;

pub struct Session {
    pub id: u64,
    /// The sender's id, which both ends use in messages.
    pub number: u64,
    pub role: Role,
    pub handle: Handle,
    /// NCCL's context, whose `finalize` reaps it.
    pub context: Handle,
    pub peer: Arc<Peer>,
    /// The one that NCCL chose.
    pub device: Arc<Device>,
    pub devices: Arc<Devices>,
    pub created: Instant,
    pub status: Mutex<Status>,
    pub counters: Mutex<Counters>,
    /// What it had carried at its last tick.
    bytes_at_tick: AtomicU64,
    peers: Arc<PeerTable>,
    memory: Memory,
    totals: &'static Totals,
    lease: Lease<CommSlot>,
    task: Mutex<SessionTask>,
    inbox: Mutex<VecDeque<recovery::Event>>,
    /// The place in the workers' queue of what it has under way.
    rank: Mutex<Option<Rank>>,
    permit: Mutex<Option<Permit>>,
    workers: Arc<Pool>,
    me: Weak<Self>,
}

/// What other threads may know of a session without waiting for its task.
#[derive(Clone, Default)]
pub struct Status {
    pub handover: Handover,
    pub end: Option<(Outcome, Error)>,
    /// Not for an end that this process meant.
    pub ended_ns: Option<u64>,
    pub epoch: u32,
    pub path: String,
    /// By rail.
    pub peer_nics: Vec<String>,
    pub displaced: Vec<Displacement>,
    pub recoveries: u32,
    pub routes: RouteChanges,
    /// Why a QP could be neither stopped nor destroyed.
    pub failed_fence: Option<Error>,
    /// How long its last move took, since a NIC was last marked.
    pub last_pause: Duration,
    /// Why it has not left a marked NIC, once a search has failed.
    pub stays: Option<Error>,
    /// What it is recovering from, and since when.
    pub outage: Option<(Error, Instant)>,
}

impl Status {
    /// Whether the epoch is being replaced only to tune a connection that works. That counts as no recovery.
    pub fn is_tuning(&self) -> bool {
        self.outage.as_ref().is_some_and(|(reason, _)| reason.cause().is_tuning())
    }
}

/// Whether NCCL has been given the session's comm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Handover {
    #[default]
    NotYet,
    /// The next `connect` returns it.
    Ready,
    /// NCCL has the sender's comm, and may have the receiver's.
    Done,
    /// It ended before that, or has been closed. It holds nothing.
    Reaped,
}

impl Session {
    pub fn send(&self, message: SessionMsg) {
        self.peer.send(self.address(message));
    }

    fn address(&self, message: SessionMsg) -> Message {
        Message::Session { id: self.number, to: self.role.opposite(), message }
    }

    /// Fails once the session has been reaped.
    pub fn with_comm<T>(&self, action: impl FnOnce(&mut Comm) -> T) -> Result<T> {
        let closed = || error!(InvalidArgument, "{self}: it was closed during this call");
        Ok(poison_on_panic(&mut self.lease.slot.lock().as_mut().ok_or_else(closed)?.comm, action))
    }

    /// Advances a backlog. Returns whether anything moved, or `None` when there is no backlog any more.
    pub fn drive_backlog(&self) -> Option<bool> {
        let Some(mut slot) = self.lease.slot.try_lock() else { return Some(false) };
        let comm = &mut slot.as_mut()?.comm;
        let before = comm.progress_mark();
        poison_on_panic(comm, Comm::progress);
        comm.has_backlog().then(|| comm.progress_mark() != before)
    }

    /// Lets a new session begin its handshake. Gives the permit back if it has ended meanwhile.
    pub fn start(self: &Arc<Self>, permit: Permit) -> Option<Permit> {
        if self.status.lock().handover != Handover::NotYet {
            return Some(permit);
        }
        *self.permit.lock() = Some(permit);
        self.at(Instant::now() + PERMIT_TIMEOUT, |session| session.release_permit());
        self.post(recovery::Event::Start);
        None
    }

    fn release_permit(&self) {
        // Not under the lock, since the drop starts the next session.
        let permit = self.permit.lock().take();
        drop(permit);
    }

    /// Hands a ready sender over to NCCL, and lets the peer's `accept` return. A null handle means not yet.
    pub fn hand_over(&self) -> Result<Handle> {
        let mut status = self.status.lock();
        match (&status.end, status.handover) {
            (Some((_, error)), _) => return Err(error.clone()),
            (None, Handover::Ready) => status.handover = Handover::Done,
            _ => return Ok(Handle::NULL),
        }
        drop(status);
        self.send(SessionMsg::Accept);
        Ok(self.handle)
    }

    /// Gives the session's task an event. Never blocks.
    pub fn post(self: &Arc<Self>, event: recovery::Event) {
        let rank = recovery::rank_for(&event, Instant::now());
        self.inbox.lock().push_back(event);
        self.submit(rank);
    }

    fn take_event(&self) -> Option<recovery::Event> {
        // An idle session keeps no buffer.
        let mut inbox = self.inbox.lock();
        let event = inbox.pop_front();
        if inbox.is_empty() {
            *inbox = VecDeque::new();
        }
        event
    }

    /// Has a worker run the session's task, for something that its comm has met. Never blocks.
    pub fn wake(self: &Arc<Self>) {
        self.wake_as(Priority::Failover);
    }

    /// The same for a change of a port or of the peer, which every session hears of: the busy ones go first.
    pub fn wake_for_change(self: &Arc<Self>) {
        let is_idle = self
            .lease
            .slot
            .try_lock()
            .is_some_and(|slot| slot.as_ref().is_none_or(|slot| !slot.comm.is_busy()));
        self.wake_as(if is_idle { Priority::Background } else { Priority::Failover });
    }

    /// What the session has under way may raise the priority.
    pub fn wake_as(self: &Arc<Self>, priority: Priority) {
        self.submit(Rank { priority, stage: Stage::Beginning, since: Instant::now() });
    }

    fn submit(self: &Arc<Self>, rank: Rank) {
        let (rank, session) = (rank.or(*self.rank.lock()), self.clone());
        self.workers.wake(self.id, rank, move || _ = session.with_task(|task| task.run(&session)));
    }

    /// `action` must not block.
    fn at(&self, time: Instant, action: fn(&Arc<Self>)) {
        let me = self.me.clone();
        self.workers.at(time, move || {
            if let Some(session) = me.upgrade() {
                action(&session);
            }
        });
    }

    /// Tells the application, with no lock held, if `action` ended the session. True if it did.
    fn with_task(&self, action: impl FnOnce(&mut SessionTask)) -> bool {
        let mut task = self.task.lock();
        self.count_incidents(|| action(&mut task));
        let notification = task.take_notification();
        drop(task);
        notification.map(|notify| notify()).is_some()
    }

    /// Fences the session and fails its open requests. False if it had ended before.
    pub fn abort(&self, outcome: Outcome, error: Error) -> bool {
        self.with_task(|task| task.end(self, outcome, error))
    }

    /// When this returns, the session holds nothing.
    pub fn close(&self, outcome: Outcome) {
        if outcome == Outcome::Closed {
            memory::linger(self, Comm::has_undelivered_sends);
        }
        self.with_task(|task| {
            task.end(self, outcome, error!(Closed, "it was closed"));
            task.reap(self);
        });
    }

    /// Adds what names this session, so that each event can be understood without the others.
    pub fn label(&self, event: Event) -> Event {
        let event = event.session(self.id).count("number", self.number).text("role", self.role.name());
        event.text("peer", &self.peer.name).text("device", self.device.name.to_string_lossy())
    }

    /// The thread that first registered memory on it, or 0.
    pub fn proxy_thread(&self) -> u32 {
        self.memory.first_thread.get().copied().unwrap_or(0)
    }

    /// Takes over what the comm has counted. It must be done before the comm changes its NICs, or goes.
    pub fn collect_counters(&self) {
        // Under the comm's lock, so that whoever drains it next finds the session's own count complete.
        let drained = self.with_comm(|comm| {
            let delta = comm.drain_counters();
            *self.counters.lock() += &delta.all;
            delta
        });
        if let Ok(delta) = drained {
            self.totals.add(&self.peer, &self.devices, &delta);
        }
    }

    /// The indices of the NICs that it is on, or else of those that NCCL chose.
    pub fn nics(&self) -> Vec<usize> {
        let used = self.with_comm(|comm| comm.stats.rails.iter().map(|rail| rail.nic).collect::<Vec<_>>());
        let chosen = || self.device.members.iter().map(|nic| nic.index).collect();
        used.ok().filter(|nics| !nics.is_empty()).unwrap_or_else(chosen)
    }

    fn count(&self, nics: Vec<usize>, counters: &Counters) {
        *self.counters.lock() += counters;
        self.totals.add(&self.peer, &self.devices, &on_each(nics, counters));
    }

    /// Counts the refusals and leaks that `work` meets.
    fn count_incidents<T>(&self, work: impl FnOnce() -> T) -> T {
        thread_counters::during(work, |counters| self.count(self.nics(), counters))
    }
}

impl fmt::Display for Session {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (me, device) = (&self.peers.me, self.device.name.to_string_lossy());
        let direction = if self.role == Role::Sender { "to" } else { "from" };
        write!(formatter, "connection {} on {device} of {me} {direction} {}", self.id, self.peer.name)
    }
}

fn on_each(nics: impl IntoIterator<Item = usize>, counters: &Counters) -> CounterDelta {
    CounterDelta {
        all: counters.clone(),
        rails: nics.into_iter().map(|nic| (nic, counters.clone())).collect(),
    }
}
