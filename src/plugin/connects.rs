//! `connect`: the sessions that NCCL is still polling for.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use crate::control::ProcessKey;
use crate::control::connect_handle::ConnectHandle;
use crate::control::message::{Identity, TrafficClass};
use crate::device::Device;
use crate::error::{Error, Result, error};
use crate::handle::Handle;
use crate::recovery::{ConnectParams, Event, Outcome};
use crate::session::Session;
use crate::session::factory::{Origin, SessionFactory};
use crate::session::semaphore::Semaphore;
use crate::sys::random;

pub struct ConnectArgs {
    pub context: Handle,
    pub dev: i32,
    pub device: Arc<Device>,
    /// The communicator's, if it has one.
    pub traffic_class: Option<u8>,
    pub handle: ConnectHandle,
}

/// A retry is known by its arguments, so nothing is kept in the handle's memory, and nothing there is trusted.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    context: Handle,
    dev: i32,
    peer: ProcessKey,
    token: u128,
}

pub struct Connects {
    factory: Arc<SessionFactory>,
    /// Bounds how many handshakes run at once.
    handshakes: Arc<Semaphore>,
    /// Each with the time of its last poll.
    pending: Mutex<HashMap<Key, (Arc<Session>, Instant)>>,
}

impl Connects {
    pub fn new(factory: &Arc<SessionFactory>, handshakes: Arc<Semaphore>) -> Self {
        Self { factory: factory.clone(), handshakes, pending: Mutex::default() }
    }

    /// A null handle means not yet.
    pub fn connect(&self, args: &ConnectArgs) -> Result<Handle> {
        let key =
            Key { context: args.context, dev: args.dev, peer: args.handle.key, token: args.handle.token };
        let mut pending = self.pending.lock();
        let (session, polled) = match pending.entry(key) {
            Entry::Vacant(vacant) => vacant.insert((self.begin(args)?, Instant::now())),
            Entry::Occupied(pending) => pending.into_mut(),
        };
        *polled = Instant::now();
        let outcome = session.hand_over();
        let is_pending = match &outcome {
            Ok(comm) => comm.is_null(),
            Err(error) => error.remaining_delay().is_some(),
        };
        if !is_pending {
            pending.remove(&key);
        }
        outcome
    }

    fn begin(
        &self,
        ConnectArgs { context, device, traffic_class, handle, .. }: &ConnectArgs,
    ) -> Result<Arc<Session>> {
        let SessionFactory { config, peers, last_error, .. } = &*self.factory;
        let ConnectHandle { key, host, pid, address, .. } = handle;
        let identity =
            Identity { key: *key, host: host.clone(), pid: *pid, addresses: vec![*address], rank: None };
        let me = &peers.me;
        let cannot_connect = |error: Error| error.context(format_args!("{me} cannot connect to {identity}"));
        let peer = peers.get_or_add(&identity).map_err(cannot_connect)?;
        let params = ConnectParams {
            token: handle.token,
            local_nics: device.members.iter().map(|nic| nic.index as u8).collect(),
            remote_nics: handle.nics.clone(),
            class: TrafficClass {
                // Verbs has 16 service levels.
                sl: config.sl.or(*traffic_class).unwrap_or(0) % 16,
                tc: config.tc.or(*traffic_class).unwrap_or(0),
            },
            seed: random::nonce(),
            peer_seed: BuildHasherDefault::<DefaultHasher>::new()
                .hash_one((self.factory.peers.me.key, peer.key)),
        };
        let session =
            self.factory.create(Origin::Connect(params), &peer, *context, device).map_err(cannot_connect)?;
        // A connect shows that this process has gone on. A peer's does not.
        last_error.clear();
        let waiter = Arc::downgrade(&session);
        self.handshakes.acquire(peer.key, move |permit| match waiter.upgrade() {
            Some(session) => session.start(permit),
            None => Some(permit),
        });
        Ok(session)
    }

    /// Ends those that NCCL has stopped polling. Should it poll one again after all, that begins anew.
    pub fn expire(&self, now: Instant) {
        let is_idle =
            |polled: Instant| now.saturating_duration_since(polled) > self.factory.config.connect_idle;
        for (_, (session, _)) in self.pending.lock().extract_if(|_, (_, polled)| is_idle(*polled)) {
            session.post(Event::End(Outcome::Expired, error!(Closed, "it was abandoned")));
        }
    }

    /// Also those that have failed, and so left the table.
    pub fn sessions(&self) -> Vec<Arc<Session>> {
        self.pending.lock().values().map(|(session, _)| session.clone()).collect()
    }

    pub fn forget_context(&self, context: Handle) {
        self.pending.lock().retain(|key, _| key.context != context);
    }
}
