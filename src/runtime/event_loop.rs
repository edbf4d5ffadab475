//! The event loop: control links, device events, and a tick for comms that get no calls. It never waits for a peer or
//! a NIC.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use mio::{Events, Poll, Registry, Token};

use super::dead_peers::{DeadPeerDetector, Verdict};
use super::penalties;
use super::port_monitor::{PortMonitor, watch_events};
use super::silent_hosts::SilentHostDetector;
use crate::comm::poison_on_panic;
use crate::config::Config;
use crate::control::message::{Message, SessionMsg};
use crate::control::peer::Peer;
use crate::control::plane::{ControlEvent, ControlPlane, FIRST_TOKEN};
use crate::device::{Devices, MAX_NICS};
use crate::error::{Result, error};
use crate::observe::event::Event;
use crate::path::Priority;
use crate::recovery;
use crate::session::faults::Faults;
use crate::session::loads::Census;
use crate::session::log::LogDedup;
use crate::session::nics::{Nics, Ports};
use crate::session::table::SessionTable;
use crate::session::{COMMS, CommSlot, Session};
use crate::sys::thread::contain;
use crate::transfer::Role;

/// For the [`Handler`]'s sockets. Lower tokens are the devices', and higher ones the control plane's.
pub const HANDLER_TOKEN: Token = Token(FIRST_TOKEN - 1);

const TICK: Duration = Duration::from_millis(100);
/// After a longer one this process was stopped, which is no wait to count.
const MAX_TICK: Duration = Duration::from_secs(1);
const TICK_WHILE_DIALLING: Duration = Duration::from_millis(10);
/// For comms whose backlog nobody else advances.
const TICK_WITH_BACKLOG: Duration = Duration::from_millis(1);

/// What the layers above do on the event loop's thread. None of it may block.
pub trait Handler {
    /// A peer opens a session for the listener with this token.
    fn on_open(&mut self, peer: &Arc<Peer>, number: u64, token: u128);
    /// A peer has waited long for this process.
    fn on_long_wait(&mut self);
    /// A session's comm has recorded requests for a trace.
    fn on_trace_records(&mut self, session: &Session);
    /// A socket with [`HANDLER_TOKEN`] is ready.
    fn on_ready(&mut self);
    fn tick(&mut self, now: Instant);
    /// When [`Self::advance`] next has work, if that is known.
    fn due_at(&self) -> Option<Instant>;
    /// Follows each batch of events.
    fn advance(&mut self, registry: &Registry, now: Instant);
}

pub struct EventLoop {
    pub config: Arc<Config>,
    pub devices: Arc<Devices>,
    pub poll: Poll,
    pub control: ControlPlane,
    pub ports: Arc<PortMonitor>,
    pub nics: Arc<Nics>,
    pub faults: &'static Faults,
    pub sessions: Arc<SessionTable>,
    pub log_dedup: Arc<LogDedup>,
    pub dead_peers: DeadPeerDetector,
    pub silent_hosts: SilentHostDetector,
    pub handler: Box<dyn Handler + Send>,
}

/// The sessions whose backlog the loop drives, each with the time at which it last moved.
type Backlogs = HashMap<u64, (Arc<Session>, Instant)>;

/// A poller that watches the devices' asynchronous events.
pub fn open_poll(devices: &Devices) -> Result<Poll> {
    let refused = |cause: io::Error| error!(System, "cannot watch for events: {cause}; check `ulimit -n`");
    let poll = Poll::new().map_err(refused)?;
    for (index, context) in devices.contexts().iter().enumerate() {
        watch_events(poll.registry(), index, &context.association()).map_err(refused)?;
    }
    Ok(poll)
}

impl EventLoop {
    pub fn run(mut self, stopping: &AtomicBool) {
        let (mut events, mut backlogs) = (Events::with_capacity(256), Backlogs::new());
        let mut next_tick = Instant::now() + TICK;
        while !stopping.load(Ordering::Acquire) {
            if let Err(error) = contain(|| self.run_once(&mut events, &mut backlogs, &mut next_tick)) {
                error.log_once();
                std::thread::sleep(TICK);
            }
        }
        self.log_dedup.log_final_summaries();
    }

    fn run_once(
        &mut self,
        events: &mut Events,
        backlogs: &mut Backlogs,
        next_tick: &mut Instant,
    ) -> Result<()> {
        let max_sleep = match backlogs.is_empty() {
            false => TICK_WITH_BACKLOG,
            true if self.control.is_busy() => TICK_WHILE_DIALLING,
            true => TICK,
        };
        let due = [self.handler.due_at(), self.dead_peers.due_at()]
            .into_iter()
            .flatten()
            .fold(*next_tick, Instant::min);
        match self.poll.poll(events, Some(max_sleep.min(due.saturating_duration_since(Instant::now())))) {
            // This process was stopped and continued. What came meanwhile is read before any deadline is judged.
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => return Ok(()),
            polled => polled.map_err(|cause| error!(System, "cannot wait for events: {cause}"))?,
        }
        let now = Instant::now();
        for token in events.iter().map(|event| event.token()) {
            match token {
                Token(device) if device < self.devices.contexts().len() => self.ports.on_events(device),
                HANDLER_TOKEN => self.handler.on_ready(),
                _ => self.control.on_ready(token, now),
            }
        }
        if now >= *next_tick {
            let elapsed = (TICK + (now - *next_tick)).min(MAX_TICK);
            *next_tick = now + TICK;
            self.tick(backlogs, now, elapsed);
        }
        for (peer, verdict) in self.dead_peers.advance(now) {
            let death = match verdict {
                Verdict::Unused => None,
                Verdict::Lost(error) => Some(error),
            };
            self.control.retire(&peer, death, now);
        }
        for (peer, event) in self.control.advance(now) {
            self.on_control_event(&peer, event, now);
        }
        backlogs.retain(|_, (session, moved_at)| {
            let Some(has_moved) = session.drive_backlog() else { return false };
            *moved_at = if has_moved { now } else { *moved_at };
            now < *moved_at + TICK
        });
        self.handler.advance(self.poll.registry(), now);
        Ok(())
    }

    fn tick(&mut self, backlogs: &mut Backlogs, now: Instant, elapsed: Duration) {
        self.control.tick(now);
        self.ports.tick(self.poll.registry(), now);
        for (peer, death) in
            self.silent_hosts.tick(self.control.unanswered(now), &self.ports.inventory(), elapsed)
        {
            self.control.retire(&peer, Some(death), now);
        }
        self.log_dedup.log_due_summaries(now);
        self.handler.tick(now);
        let (mut traced, mut census, mut carried) = (Vec::new(), Census::default(), [[0; 2]; MAX_NICS]);
        COMMS.visit_active(|CommSlot { comm, session, .. }| {
            let result = poison_on_panic(comm, |comm| comm.tick(now, elapsed, &self.config));
            if comm.observers.trace_log.as_ref().is_some_and(|log| !log.records.kept.is_empty()) {
                traced.push(session.clone());
            }
            census.add(session, &result, comm.stats.bytes_done());
            for rail in &comm.stats.rails {
                carried[rail.nic][session.role as usize] += rail.new_bytes;
            }
            if result.wake {
                session.wake();
            } else if result.has_period {
                session.wake_as(Priority::Background);
            }
            if result.drive_backlog {
                backlogs.entry(session.id).or_insert_with(|| (session.clone(), now));
            }
            result.is_at_rest
        });
        self.sessions.loads.update(census, now);
        if self.config.balance && self.config.recovery {
            self.nics.health.lock().add_bytes(&carried[..self.devices.nics().len()], now);
            penalties::publish(&self.nics, self.faults, now);
        }
        for session in traced {
            self.handler.on_trace_records(&session);
        }
    }

    fn on_control_event(&mut self, peer: &Arc<Peer>, event: ControlEvent, now: Instant) {
        let wake_all = || self.sessions.with_peer(peer.key).iter().for_each(Session::wake_for_change);
        match event {
            ControlEvent::Message(Message::Ping) => {}
            ControlEvent::Message(Message::LongWait) => self.handler.on_long_wait(),
            ControlEvent::Message(Message::Inventory(inventory)) => {
                peer.set_inventory(inventory);
                wake_all();
            }
            ControlEvent::Message(Message::Session { id, to, message }) => {
                match (self.sessions.get(peer.key, to, id), message) {
                    (Some(session), message) => session.post(recovery::Event::Message(message)),
                    (None, SessionMsg::Open { token }) if to == Role::Receiver => {
                        self.handler.on_open(peer, id, token)
                    }
                    // The session has ended here, and the peer will hear of it.
                    (None, _) => {}
                }
            }
            // Its sessions may have logged their ends after it was retired.
            ControlEvent::Forgotten => self.log_dedup.forget(peer.key),
            ControlEvent::Refused => self.dead_peers.suspect(peer.key, now),
            ControlEvent::Retired(death) => {
                let is_missed = !self.sessions.with_peer(peer.key).is_empty();
                match death.filter(|_| is_missed) {
                    Some(death) => {
                        Event::error("peer_died", &death).text("peer", &peer.name).record_first_as_cause()
                    }
                    None => Event::lifecycle("peer_left").text("peer", &peer.name).record(),
                }
                self.log_dedup.forget(peer.key);
                wake_all();
            }
        }
    }
}
