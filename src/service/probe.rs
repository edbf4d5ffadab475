//! A probe's queue pair, which one of the probing threads connects while its session does other things.

use std::sync::Arc;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::Session;
use crate::comm::lone::Lone;
use crate::comm::supplies::Manner;
use crate::control::message::{Contact, TrafficClass};
use crate::error::Result;
use crate::path::inventory::Inventory;
use crate::verbs::Access;

/// 134 ms a try, so that a lost path shows in a second. A count of 7 would be for ever on some devices.
const TIMEOUT: u8 = 15;
const RETRY_COUNT: u8 = 6;
/// One write for each MTU.
const DEPTH: u32 = 5;

pub struct Probe(Arc<Mutex<Option<State>>>);

pub struct State {
    pub lone: Lone,
    /// `None` until the queue pair has been connected, or has failed to.
    pub connected: Option<Result<()>>,
}

impl Probe {
    pub fn new(session: &Session, inventory: &Inventory, nic: u8) -> Result<(Self, Contact)> {
        let (nic, address) = session.service.nics.usable(inventory, nic)?;
        let lone = Lone::new(&session.supplies(), &nic, &address, DEPTH, Access::REMOTE_WRITE)?;
        let contact = lone.contact.clone();
        Ok((Self(Arc::new(Mutex::new(Some(State { lone, connected: None })))), contact))
    }

    /// Connects in the background, runs `then` on what came of it, and wakes the session.
    pub fn connect(
        &self,
        session: &Session,
        (theirs, mtu, class): (Contact, u32, TrafficClass),
        then: impl FnOnce(&Session, &mut Lone, Result<()>) -> Result<()> + Send + 'static,
    ) {
        let (state, me) = (self.0.clone(), session.me.clone());
        session.service.probers.submit(session.peer.key, move || {
            let Some(session) = me.upgrade() else { return };
            if let Some(State { lone, connected }) = &mut *state.lock() {
                let manner = Manner { mtu, class, timeout: TIMEOUT, retry_cnt: RETRY_COUNT };
                let outcome = lone.connect(&session.supplies(), &theirs, manner);
                *connected = Some(then(&session, lone, outcome));
            }
            session.wake();
        });
    }

    /// `None` while it is being connected.
    pub fn try_state(&self) -> Option<MappedMutexGuard<'_, State>> {
        MutexGuard::try_map(self.0.try_lock()?, Option::as_mut).ok()
    }

    /// Frees it if that takes no waiting. The session is woken when it would not any more.
    pub fn try_free(&self) -> bool {
        self.0.try_lock().map(|mut state| state.take()).is_some()
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.0.lock().take();
    }
}
