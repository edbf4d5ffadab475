//! `listen`, `accept` and `closeListen`. A listener is a token and a device: all share the process's one socket.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::service::Service;
use crate::control::connect_handle::ConnectHandle;
use crate::control::message::{Message, SessionMsg};
use crate::control::peer::Peer;
use crate::device::Device;
use crate::error::{Error, Result, error};
use crate::handle::{Handle, Kind};
use crate::recovery::responder::Responder;
use crate::session::Stage;
use crate::session::task::Duty;
use crate::session::{Outcome, Session};
use crate::sys::random;
use crate::transfer::Delivered;
use crate::transfer::Role;

#[derive(Default)]
pub struct Listeners(Mutex<Open>);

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
    /// Why the last one could not be admitted.
    refusal: Option<Error>,
}

impl Listeners {
    pub fn count(&self) -> usize {
        self.0.lock().by_handle.len()
    }

    /// Those not yet accepted, also if they have failed, and so left the table.
    pub fn sessions(&self) -> Vec<Arc<Session>> {
        self.0.lock().by_handle.values().flat_map(|listener| &listener.sessions).cloned().collect()
    }

    /// Ends the delay of each error that `accept` holds back.
    pub fn cancel_delays(&self) {
        let open = self.0.lock();
        open.by_handle
            .values()
            .filter_map(|listener| listener.refusal.as_ref())
            .for_each(Error::cancel_delay);
    }

    /// Their sessions have the same context, and are reaped with it.
    pub fn forget_context(&self, context: Handle) {
        let Open { by_handle, by_token } = &mut *self.0.lock();
        by_handle.retain(|_, listener| listener.context != context);
        by_token.retain(|_, handle| by_handle.contains_key(handle));
    }
}

impl Service {
    pub fn listen(&self, context: Handle, device: Arc<Device>) -> Result<(Handle, ConnectHandle)> {
        let (handle, token, me) = (Handle::unique(Kind::Listener), random::secret()?, &self.peers.me);
        let nics = device.members.iter().map(|nic| nic.index as u8).collect();
        let invitation = ConnectHandle {
            key: me.key,
            token,
            address: me.addresses[0],
            host: me.host.clone(),
            pid: me.pid,
            nics,
        };
        let mut open = self.listeners.0.lock();
        open.by_token.insert(token, handle);
        open.by_handle
            .insert(handle, Listener { token, context, device, sessions: Vec::new(), refusal: None });
        Ok((handle, invitation))
    }

    /// A null handle means not yet.
    pub fn accept(&self, listener: Handle) -> Result<Handle> {
        let mut open = self.listeners.0.lock();
        let Listener { sessions, refusal, .. } =
            open.by_handle.get_mut(&listener).ok_or_else(|| stale(listener))?;
        let is_open = |session: &Arc<Session>| session.status.lock().stage == Stage::Open;
        if let Some(position) = sessions.iter().position(is_open) {
            return Ok(sessions.remove(position).handle);
        }
        sessions.retain(|session| match &*session.status.lock() {
            crate::session::Status { stage: Stage::Over, end: Some((outcome, error)), .. } => {
                // An abandoned connect may be followed by another.
                if *outcome != Outcome::PeerClosed {
                    *refusal = Some(error.clone());
                }
                false
            }
            _ => true,
        });
        refusal.clone().filter(|_| sessions.is_empty()).map_or(Ok(Handle::NULL), Err)
    }

    pub fn close_listener(&self, handle: Handle) -> Result<()> {
        let mut open = self.listeners.0.lock();
        let listener = open.by_handle.remove(&handle).ok_or_else(|| stale(handle))?;
        open.by_token.remove(&listener.token);
        drop(open);
        for session in listener.sessions {
            session.abort(
                Outcome::Cancelled,
                error!(
                    InvalidUsage,
                    "its listener was closed without accepting it. Look in that process's log"
                ),
            );
            session.close(Outcome::Cancelled);
        }
        Ok(())
    }

    /// A peer opens session `number`. A wrong token touches no listener.
    pub(crate) fn admit(self: &Arc<Self>, peer: &Arc<Peer>, number: u64, token: u128) {
        let Open { by_handle, by_token } = &mut *self.listeners.0.lock();
        let refusal = match by_token.get(&token).and_then(|handle| by_handle.get_mut(handle)) {
            None => format!(
                "{} has no listener with the handle's token: it is wrong, or the listener was closed. Look in that process's log",
                self.peers.me
            ),
            Some(listener) => {
                let place = (listener.context, &listener.device);
                match Session::create(
                    self,
                    (peer, Some(number)),
                    place,
                    Duty::Responder(Responder::default()),
                ) {
                    Ok(session) => {
                        listener.sessions.retain(|earlier| earlier.status.lock().stage != Stage::Over);
                        listener.sessions.push(session);
                        listener.refusal = None;
                        return;
                    }
                    Err(error) => {
                        let error = error.context(format_args!(
                            "{} refused a connection from {}",
                            self.peers.me, peer.name
                        ));
                        listener.refusal.insert(error).to_string()
                    }
                }
            }
        };
        let signal = SessionMsg::Close { delivered: Delivered::default(), failure: Some(refusal) };
        peer.send(Message::Session { id: number, to: Role::Sender, signal });
    }
}

fn stale(listener: Handle) -> Error {
    error!(InvalidArgument, "listen comm {listener} is stale: it was already closed, or never made")
}
