//! `connect`: the sessions that NCCL is still polling for.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::service::Service;
use crate::control::ProcessKey;
use crate::control::connect_handle::ConnectHandle;
use crate::control::message::{Identity, SessionMsg, TrafficClass};
use crate::device::Device;
use crate::error::{Result, error};
use crate::handle::Handle;
use crate::recovery::initiator::Initiator;
use crate::session::Session;
use crate::session::Stage;
use crate::session::task::{Duty, Event};

pub struct ConnectArgs {
    pub context: Handle,
    pub dev: i32,
    pub device: Arc<Device>,
    /// The communicator's, if it has one.
    pub traffic_class: Option<u8>,
    pub invitation: ConnectHandle,
}

/// A retry is known by its arguments, so nothing is kept in the handle's memory, and nothing there is trusted.
type Key = (Handle, i32, ProcessKey, u128);

/// Each with the time of its last poll.
#[derive(Default)]
pub struct Connects(Mutex<HashMap<Key, (Arc<Session>, Instant)>>);

impl Connects {
    /// Should NCCL poll one of these again after all, it begins anew.
    pub fn expire(&self, idle: Duration, now: Instant) {
        for (_, (session, _)) in
            self.0.lock().extract_if(|_, (_, polled)| now.saturating_duration_since(*polled) > idle)
        {
            session.post(Event::Abandoned);
        }
    }

    /// Also those that have failed, and so left the table.
    pub fn sessions(&self) -> Vec<Arc<Session>> {
        self.0.lock().values().map(|(session, _)| session.clone()).collect()
    }

    pub fn forget_context(&self, context: Handle) {
        self.0.lock().retain(|key, _| key.0 != context);
    }
}

impl Service {
    /// A null handle means not yet.
    pub fn connect(self: &Arc<Self>, dialling: &ConnectArgs) -> Result<Handle> {
        let key = (dialling.context, dialling.dev, dialling.invitation.key, dialling.invitation.token);
        let mut connects = self.connects.0.lock();
        let (session, polled) = match connects.entry(key) {
            Entry::Vacant(vacant) => vacant.insert((self.begin_connect(dialling)?, Instant::now())),
            Entry::Occupied(pending) => pending.into_mut(),
        };
        *polled = Instant::now();
        let outcome = session.claim();
        let is_pending = match &outcome {
            Ok(comm) => comm.is_null(),
            Err(error) => error.remaining_delay().is_some(),
        };
        if !is_pending {
            connects.remove(&key);
        }
        outcome
    }

    fn begin_connect(self: &Arc<Self>, dialling: &ConnectArgs) -> Result<Arc<Session>> {
        let ConnectArgs { context, device, traffic_class, invitation, .. } = dialling;
        let ConnectHandle { key, host, pid, address, .. } = invitation;
        let identity =
            Identity { key: *key, host: host.clone(), pid: *pid, addresses: vec![*address], rank: None };
        let me = &self.peers.me;
        let dead = || {
            error!(
                PeerDied,
                "{me} cannot connect to {identity}: it has exited or was killed. Look in its log"
            )
        };
        let peer = self.peers.meet(&identity).ok_or_else(dead)?;
        let class = TrafficClass {
            // Verbs has 16 service levels.
            sl: self.config.sl.or(*traffic_class).unwrap_or(0) % 16,
            tc: self.config.tc.or(*traffic_class).unwrap_or(0),
        };
        let duty = Duty::Initiator(Box::new(Initiator::new(&peer, invitation, class)));
        let session = Session::create(self, (&peer, None), (*context, device), duty)
            .map_err(|error| error.context(format_args!("{me} cannot connect to {identity}")))?;
        let waiter = session.me.clone();
        self.handshakes.enter(move |turn| match waiter.upgrade() {
            Some(session) if session.status.lock().stage == Stage::Connecting => {
                session.post(Event::Permit(turn));
                None
            }
            _ => Some(turn),
        });
        Ok(session)
    }
}

impl Session {
    /// Hands a ready session over to NCCL, and lets the peer's `accept` return.
    fn claim(&self) -> Result<Handle> {
        let mut status = self.status.lock();
        match (&status.end, status.stage) {
            (Some((_, error)), _) => return Err(error.clone()),
            (None, Stage::Ready) => status.stage = Stage::Open,
            _ => return Ok(Handle::NULL),
        }
        drop(status);
        self.send(SessionMsg::Accept);
        Ok(self.handle)
    }
}
