//! A probe's queue pair, which one of the probing threads connects while its session does other things.
//!
//! Each end sends `ProbeReady` once its queue pair is connected, the receiver first, and `ProbeDone` when its
//! part is done. Both ends write, since data and credits may be lost apart.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::Session;
use super::pool::Share;
use crate::control::message::{QpInfo, RemoteBlock, SessionMsg, TrafficClass};
use crate::error::Result;
use crate::path::inventory::Inventory;
use crate::rdma::aux_qp::AuxQp;
use crate::rdma::factory::QpAttrs;
use crate::rdma::fault::Fault;
use crate::sys::interface::Interface;
use crate::verbs::{Access, Verb};

pub const SMALLEST_MTU: u32 = 256;
/// 134 ms a try, so that a lost path shows in a second. A count of 7 would be for ever on some devices.
const TIMEOUT: u8 = 15;
const RETRY_COUNT: u8 = 6;
/// A little over those retries, for devices that round them up.
const WRITES_LIMIT: Duration = Duration::from_millis(1200);
const PROMPT: Duration = Duration::from_millis(60);
/// One write for each MTU.
const DEPTH: u32 = 5;
const SILENT: &str = "RDMA writes get no acknowledgement, although the address resolves; check that both NICs are on \
    one fabric, and that nothing drops RoCE (UDP 4791)";

pub struct Probe {
    nic: u8,
    state: Arc<Mutex<Option<State>>>,
    writes: Writes,
    /// Its writes had to queue, or to be sent again.
    pub is_sluggish: bool,
}

struct State {
    lone: AuxQp,
    /// `None` until the queue pair has been connected, or has failed to.
    connected: Option<Result<()>>,
}

enum Writes {
    NotPosted,
    PostedAt(Instant),
    Over(Result<u32, String>),
}

impl Probe {
    pub fn new(session: &Session, inventory: &Inventory, nic: u8) -> Result<(Self, QpInfo)> {
        let (device, address) = session.service.nics.usable(inventory, nic)?;
        let lone = AuxQp::new(&session.factory(), &device, &address, DEPTH, Access::REMOTE_WRITE)?;
        let contact = lone.contact.clone();
        let state = Arc::new(Mutex::new(Some(State { lone, connected: None })));
        Ok((Self { nic, state, writes: Writes::NotPosted, is_sluggish: false }, contact))
    }

    /// Connects in the background, tells the peer what came of it, and wakes the session.
    pub fn connect(&self, session: &Session, number: u32, (theirs, mtu, class): (QpInfo, u32, TrafficClass)) {
        let (state, me, route) = (self.state.clone(), session.me.clone(), (self.nic, theirs.address.gid));
        let share = if session.service.nics.has_never_resolved(route) {
            Share::UnresolvedProbes
        } else {
            Share::Peer(session.peer.key)
        };
        session.service.probers.submit(share, move || {
            let Some(session) = me.upgrade() else { return };
            if let Some(State { lone, connected }) = &mut *state.lock() {
                let attrs = QpAttrs { mtu, class, timeout: TIMEOUT, retry_cnt: RETRY_COUNT };
                if let Some((interface, remote)) = lone
                    .contact
                    .address
                    .ip()
                    .and_then(|ip| Interface::with(ip).ok()?)
                    .zip(theirs.address.ip())
                {
                    interface.resolve(remote);
                }
                let outcome = lone.connect(&session.factory(), &theirs, attrs);
                session.service.nics.note_resolution(route, outcome.is_ok());
                let answer = outcome.as_ref().map(|()| (lone.contact.clone(), lone.block()));
                session.send(SessionMsg::ProbeReady { number, answer: answer.map_err(ToString::to_string) });
                *connected = Some(outcome);
            }
            session.wake();
        });
    }

    /// Whether the peer has been told how the connecting went.
    pub fn has_answered(&self) -> bool {
        self.try_state().is_some_and(|state| state.connected.is_some())
    }

    /// Once connected, writes one packet of every MTU up to `mtu`, smallest first. Call it until it gives the
    /// largest that was acknowledged.
    pub fn write(&mut self, target: RemoteBlock, mtu: u32, now: Instant) -> Option<Result<u32, String>> {
        if !matches!(self.writes, Writes::Over(_)) {
            self.writes = self.advance(target, mtu, now)?;
        }
        if let Writes::PostedAt(since) = self.writes {
            self.is_sluggish = now > since + PROMPT;
        }
        if let Writes::Over(outcome) = &self.writes { Some(outcome.clone()) } else { None }
    }

    fn advance(&self, target: RemoteBlock, mtu: u32, now: Instant) -> Option<Writes> {
        let State { lone, connected } = &mut *self.try_state()?;
        if let Err(error) = connected.as_ref()? {
            return Some(Writes::Over(Err(error.to_string())));
        }
        let sizes =
            (0..DEPTH).map(|step| SMALLEST_MTU << step).take_while(|&size| size <= mtu.max(SMALLEST_MTU));
        let since = match self.writes {
            Writes::PostedAt(since) => since,
            _ => match sizes.clone().try_for_each(|size| lone.post(Verb::Write, target, size)) {
                Ok(()) => now,
                Err(fault) => return Some(Writes::Over(Err(fault.into_error().to_string()))),
            },
        };
        let polled = lone.poll();
        if polled.is_ok() && !lone.is_idle() && now < since + WRITES_LIMIT {
            return Some(Writes::PostedAt(since));
        }
        Some(Writes::Over(match (sizes.take(lone.completed() as usize).last(), polled) {
            (_, Err(Fault::Fatal(error))) => Err(error.to_string()),
            (Some(largest), _) => Ok(largest),
            (None, _) => Err(SILENT.to_owned()),
        }))
    }

    /// When to call [`Self::write`] again, if no wake-up will say so.
    pub fn next_poll(&self, now: Instant) -> Option<Instant> {
        let Writes::PostedAt(since) = self.writes else { return None };
        let pause = now.saturating_duration_since(since) / 4;
        Some(now + pause.clamp(Duration::from_micros(200), Duration::from_millis(40)))
    }

    /// `None` while it is being connected.
    fn try_state(&self) -> Option<MappedMutexGuard<'_, State>> {
        MutexGuard::try_map(self.state.try_lock()?, Option::as_mut).ok()
    }

    /// Frees it if that takes no waiting. The session is woken when it would not any more.
    pub fn try_free(&self) -> bool {
        self.state.try_lock().map(|mut state| state.take()).is_some()
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        self.state.lock().take();
    }
}
