//! `listen`, `accept` and `closeListen`. A listener is a token and a device: all share the process's one socket.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::control::connect_handle::ConnectHandle;
use crate::control::message::{Message, SessionMsg};
use crate::control::peer::Peer;
use crate::device::Device;
use crate::error::{Error, Result, error};
use crate::handle::{Handle, Kind};
use crate::recovery::Outcome;
use crate::session::factory::{Origin, SessionFactory};
use crate::session::{Handover, Session, Status};
use crate::sys::random;
use crate::transfer::{Delivered, Role};

pub struct Listeners {
    factory: Arc<SessionFactory>,
    open: Mutex<Open>,
    /// How many are open, for the status.
    count: Arc<AtomicUsize>,
}

#[derive(Default)]
struct Open {
    by_handle: HashMap<Handle, Listener>,
    by_token: HashMap<u128, Handle>,
}

struct Listener {
    token: u128,
    context: Handle,
    device: Arc<Device>,
    /// Not yet accepted. There may be several: NCCL abandons connects.
    sessions: Vec<Arc<Session>>,
    /// Why the last one failed, or could not be admitted.
    failure: Option<Error>,
}

impl Listeners {
    pub fn new(factory: &Arc<SessionFactory>, count: Arc<AtomicUsize>) -> Self {
        Self { factory: factory.clone(), open: Mutex::default(), count }
    }

    pub fn listen(&self, context: Handle, device: Arc<Device>) -> Result<(Handle, ConnectHandle)> {
        let (handle, token, me) = (Handle::unique(Kind::Listener), random::secret()?, &self.factory.peers.me);
        let nics = device.members.iter().map(|nic| nic.index as u8).collect();
        let mut open = self.open.lock();
        open.by_token.insert(token, handle);
        open.by_handle
            .insert(handle, Listener { token, context, device, sessions: Vec::new(), failure: None });
        self.count.store(open.by_handle.len(), Relaxed);
        Ok((
            handle,
            ConnectHandle {
                key: me.key,
                token,
                address: me.addresses[0],
                host: me.host.clone(),
                pid: me.pid,
                nics,
            },
        ))
    }

    /// A peer opens session `number`. A wrong token touches no listener.
    pub fn admit(&self, peer: &Arc<Peer>, number: u64, token: u128) {
        let (Open { by_handle, by_token }, me) = (&mut *self.open.lock(), &self.factory.peers.me);
        let error = match by_token.get(&token).and_then(|handle| by_handle.get_mut(handle)) {
            None => error!(
                InvalidArgument,
                "{me} has no listener with the handle's token: it is wrong, or the listener was closed. Look in that \
                 process's log"
            ),
            Some(listener) => {
                match self.factory.create(Origin::Accept(number), peer, listener.context, &listener.device) {
                    Ok(session) => {
                        listener
                            .sessions
                            .retain(|earlier| earlier.status.lock().handover != Handover::Reaped);
                        listener.sessions.push(session);
                        listener.failure = None;
                        return;
                    }
                    Err(error) => {
                        let error =
                            error.context(format_args!("{me} refused a connection from {}", peer.name));
                        listener.failure.insert(error).clone()
                    }
                }
            }
        };
        let message = SessionMsg::Close { delivered: Delivered::default(), failure: Some((&error).into()) };
        peer.send(Message::Session { id: number, to: Role::Sender, message });
    }

    /// A null handle means not yet.
    pub fn accept(&self, listener: Handle) -> Result<Handle> {
        let mut open = self.open.lock();
        let Listener { sessions, failure, .. } =
            open.by_handle.get_mut(&listener).ok_or_else(|| stale(listener))?;
        if let Some(position) =
            sessions.iter().position(|session| session.status.lock().handover == Handover::Done)
        {
            return Ok(sessions.remove(position).handle);
        }
        sessions.retain(|session| match &*session.status.lock() {
            Status { handover: Handover::Reaped, end: Some((outcome, error)), .. } => {
                // An abandoned connect may be followed by another.
                if *outcome != Outcome::PeerClosed {
                    *failure = Some(error.clone());
                }
                false
            }
            _ => true,
        });
        failure.clone().filter(|_| sessions.is_empty()).map_or(Ok(Handle::NULL), Err)
    }

    pub fn close(&self, handle: Handle) -> Result<()> {
        let mut open = self.open.lock();
        let listener = open.by_handle.remove(&handle).ok_or_else(|| stale(handle))?;
        open.by_token.remove(&listener.token);
        self.count.store(open.by_handle.len(), Relaxed);
        drop(open);
        for session in listener.sessions {
            let error =
                error!(Cancelled, "its listener was closed without accepting it. Look in that process's log");
            session.abort(Outcome::Cancelled, error);
            session.close(Outcome::Cancelled);
        }
        Ok(())
    }

    /// Those not yet accepted, also if they have failed, and so left the table.
    pub fn sessions(&self) -> Vec<Arc<Session>> {
        self.open.lock().by_handle.values().flat_map(|listener| &listener.sessions).cloned().collect()
    }

    /// Ends the delay of each error that `accept` holds back.
    pub fn cancel_delays(&self) {
        self.open
            .lock()
            .by_handle
            .values()
            .filter_map(|listener| listener.failure.as_ref())
            .for_each(Error::cancel_delay);
    }

    /// Their sessions have the same context, and are reaped with it.
    pub fn forget_context(&self, context: Handle) {
        let Open { by_handle, by_token } = &mut *self.open.lock();
        by_handle.retain(|_, listener| listener.context != context);
        by_token.retain(|_, handle| by_handle.contains_key(handle));
        self.count.store(by_handle.len(), Relaxed);
    }
}

fn stale(listener: Handle) -> Error {
    error!(InvalidArgument, "listen comm {listener} is stale: it was already closed, or never made")
}
