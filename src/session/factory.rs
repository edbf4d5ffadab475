//! Makes sessions, and gives each of their parts the shared things that it needs.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::displacement::Primary;
use super::epoch::EpochResources;
use super::limits::Limits;
use super::log::{LogDedup, SessionLog};
use super::memory::Memory;
use super::nics::Nics;
use super::probe::ProbeQps;
use super::reaper::Reaper;
use super::table::SessionTable;
use super::task::SessionTask;
use super::totals::Totals;
use super::{COMMS, CommSlot, Session, SessionObserver, on_each};
use crate::comm::Comm;
use crate::config::Config;
use crate::control::peer::Peer;
use crate::control::peer_table::PeerTable;
use crate::device::Device;
use crate::error::Result;
use crate::handle::table::FreeSlots;
use crate::handle::{Handle, Kind};
use crate::observe::event::Event;
use crate::observe::last_error::LastError;
use crate::observe::thread_counters;
use crate::rdma::factory::QpFactory;
use crate::recovery::{ConnectParams, Recovery};

pub struct SessionFactory {
    pub config: Arc<Config>,
    pub nics: Arc<Nics>,
    pub peers: Arc<PeerTable>,
    pub sessions: Arc<SessionTable>,
    pub limits: Arc<Limits>,
    pub log_dedup: Arc<LogDedup>,
    pub observer: Arc<dyn SessionObserver>,
    pub free_slots: &'static FreeSlots,
    pub totals: &'static Totals,
    pub last_error: &'static LastError,
}

/// Which end a new session is.
pub enum Origin {
    Connect(ConnectParams),
    /// The peer has opened the session that it knows by this number.
    Accept(u64),
}

impl SessionFactory {
    /// Takes the limits, enters the table, and creates no verbs object yet.
    pub fn create(
        &self,
        origin: Origin,
        peer: &Arc<Peer>,
        context: Handle,
        device: &Arc<Device>,
    ) -> Result<Arc<Session>> {
        let Self { config, nics, limits, observer, .. } = self;
        let count = |counters: &_| {
            self.totals.add(
                peer,
                &nics.devices,
                &on_each(device.members.iter().map(|nic| nic.index), counters),
            )
        };
        let reservation = thread_counters::during(|| limits.sessions.take(peer.key, 1), count)?;
        let lease = COMMS.lease(self.free_slots)?;
        let (id, now) = (self.sessions.next_id(), Instant::now());
        let primary = match &origin {
            Origin::Connect(params) => Some(Primary::new(config, params)),
            Origin::Accept(_) => None,
        };
        let (recovery, number) = match origin {
            Origin::Connect(params) => (Recovery::initiator(config, params, now), id),
            Origin::Accept(number) => (Recovery::responder(config, now), number),
        };
        let role = recovery.machine().role;
        let qp_factory =
            QpFactory { config: config.clone(), quota: limits.queue_pairs.clone(), owner: peer.key };
        let task = SessionTask {
            recovery,
            epoch: EpochResources::new(qp_factory.clone(), nics),
            probes: ProbeQps::new(qp_factory, nics),
            log: SessionLog::new(config, &self.log_dedup, self.last_error, primary),
            reaper: Reaper::new(reservation, &self.sessions, observer),
            nics: nics.clone(),
            sessions: self.sessions.clone(),
            pending: Default::default(),
        };
        let session = Arc::new_cyclic(|me| Session {
            id,
            number,
            role,
            handle: Handle::first(Kind::Comm, lease.number),
            context,
            peer: peer.clone(),
            device: device.clone(),
            devices: nics.devices.clone(),
            created: now,
            status: Mutex::default(),
            counters: Mutex::default(),
            bytes_at_tick: 0.into(),
            peers: self.peers.clone(),
            memory: Memory::new(role, device, &limits.registered_bytes, peer.key == self.peers.me.key),
            totals: self.totals,
            lease,
            task: Mutex::new(task),
            inbox: Mutex::default(),
            rank: Mutex::default(),
            permit: Mutex::default(),
            workers: nics.workers.clone(),
            me: me.clone(),
        });
        let (slot, label) = (session.lease.number, session.to_string());
        let comm = Comm::new(role, slot, label, observer.keeps_step_logs(), config.error_delay);
        *session.lease.slot.lock() =
            Some(Box::new(CommSlot { handle: session.handle, comm, session: session.clone() }));
        session.label(Event::lifecycle("session_opened")).record();
        self.sessions.insert(&session);
        observer.on_open(&session);
        Ok(session)
    }
}
