//! The service thread. It never blocks on a peer or in a slow verbs call: those go to the workers.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use super::dead_peers::{DeadPeerDetector, Verdict};
use crate::comm::poison_on_panic;
use crate::config::Config;
use crate::control::message::{Message, SessionMsg};
use crate::control::peer::Peer;
use crate::control::peer_table::PeerTable;
use crate::control::plane::{ControlEvent, ControlPlane};
use crate::device::Devices;
use crate::error::{Result, error};
use crate::monitor::dynolog::Dynolog;
use crate::monitor::queries::{self, Queries};
use crate::observe::event::Event;
use crate::path::inventory::Inventory;
use crate::plugin::service::{COMMS, Service};
use crate::session::{CommSlot, Session, table, task};
use crate::sys::thread::contain;
use crate::transfer::Role;
use crate::verbs::{self, Context};

const TICK: Duration = Duration::from_millis(100);
/// After a longer one this process was stopped, which is no wait to count.
const LONGEST_TICK: Duration = Duration::from_secs(1);
const DIALLING_TICK: Duration = Duration::from_millis(10);
/// For comms whose backlog nobody else advances.
const HELPING_TICK: Duration = Duration::from_millis(1);

pub struct EventLoop {
    poll: Poll,
    control: ControlPlane,
    dead_peers: DeadPeerDetector,
    queries: Option<Queries>,
    dynolog: Option<Dynolog>,
    /// Each with the time at which it last moved.
    helped: HashMap<u64, (Arc<Session>, Instant)>,
    next_tick: Instant,
}

impl EventLoop {
    pub fn open(
        config: &Arc<Config>,
        devices: &Devices,
        addresses: Vec<SocketAddr>,
        inventory: Inventory,
    ) -> Result<Self> {
        let refused =
            |cause: io::Error| error!(System, "cannot watch for events: {cause}; check `ulimit -n`");
        let poll = Poll::new().map_err(refused)?;
        for (index, context) in devices.contexts().iter().enumerate() {
            poll.registry()
                .register(&mut SourceFd(&context.async_fd()), Token(index), Interest::READABLE)
                .map_err(refused)?;
        }
        let control = ControlPlane::open(poll.registry(), config, addresses, inventory)?;
        Ok(Self {
            poll,
            control,
            dead_peers: DeadPeerDetector::default(),
            queries: None,
            dynolog: Dynolog::new(config),
            helped: HashMap::new(),
            next_tick: Instant::now() + TICK,
        })
    }

    pub fn open_queries(&mut self, service: &Service) {
        self.queries = Queries::open(service, self.poll.registry());
    }

    pub fn peers(&self) -> Arc<PeerTable> {
        self.control.peers.clone()
    }

    pub fn run(mut self, service: &Arc<Service>) {
        let mut events = Events::with_capacity(256);
        while !service.stopping.load(Ordering::Acquire) {
            if let Err(error) = contain(|| self.turn(service, &mut events)) {
                error.log_once();
                std::thread::sleep(TICK);
            }
        }
    }

    fn turn(&mut self, service: &Arc<Service>, events: &mut Events) -> Result<()> {
        let longest_sleep = match self.helped.is_empty() {
            false => HELPING_TICK,
            true if self.control.is_busy() => DIALLING_TICK,
            true => TICK,
        };
        let timers = [self.queries.as_ref().and_then(Queries::due_at), self.dead_peers.due_at()];
        let due = timers.into_iter().flatten().fold(self.next_tick, Instant::min);
        let sleep = longest_sleep.min(due.saturating_duration_since(Instant::now()));
        match self.poll.poll(events, Some(sleep)) {
            // This process was stopped and continued. What came meanwhile is read before any deadline is judged.
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => return Ok(()),
            polled => polled.map_err(|cause| error!(System, "cannot wait for events: {cause}"))?,
        }
        let now = Instant::now();
        for token in events.iter().map(|event| event.token()) {
            match service.devices.contexts().get(token.0) {
                Some(context) => take_device_events(service, context),
                None if token == queries::TOKEN => self.queries.iter_mut().for_each(Queries::on_ready),
                None => self.control.on_ready(token, now),
            }
        }
        if now >= self.next_tick {
            let elapsed = (TICK + (now - self.next_tick)).min(LONGEST_TICK);
            self.next_tick = now + TICK;
            self.tick(service, now, elapsed);
        }
        for (peer, verdict) in self.dead_peers.advance(service, now) {
            let death = match verdict {
                Verdict::Unneeded => None,
                Verdict::Lost(error) => Some(error),
            };
            self.control.retire(&peer, death, now);
        }
        for (peer, news) in self.control.advance(now) {
            route(service, &mut self.dead_peers, &peer, news, now);
        }
        self.helped.retain(|_, (session, moved_at)| {
            let Some(has_moved) = session.drive_backlog() else { return false };
            *moved_at = if has_moved { now } else { *moved_at };
            now < *moved_at + TICK
        });
        if let Some(queries) = &mut self.queries {
            queries.advance(service, self.poll.registry(), now);
        }
        Ok(())
    }

    fn tick(&mut self, service: &Service, now: Instant, elapsed: Duration) {
        self.control.tick(now);
        self.queries.iter_mut().for_each(Queries::tick);
        service.tick_trace(now);
        self.dynolog.iter_mut().for_each(|dynolog| dynolog.tick(service, now));
        service.connects.expire(service.config.connect_idle, now);
        let mut traced = Vec::new();
        COMMS.visit_active(|CommSlot { comm, session, .. }| {
            let attention = poison_on_panic(comm, |comm| comm.tick(now, elapsed, service.config.stall));
            if comm.observers.trace_log.as_ref().is_some_and(|log| !log.records.kept.is_empty()) {
                traced.push(session.clone());
            }
            if attention.wake {
                session.wake();
            }
            if attention.drive_backlog {
                self.helped.entry(session.id).or_insert_with(|| (session.clone(), now));
            }
            attention.is_at_rest
        });
        for session in traced {
            if let Some(records) = session.drain_log(|comm| comm.observers.trace_log.as_deref_mut()) {
                session.record_requests(&records);
            }
        }
    }
}

fn route(
    service: &Arc<Service>,
    dead_peers: &mut DeadPeerDetector,
    peer: &Arc<Peer>,
    news: ControlEvent,
    now: Instant,
) {
    let wake_all = || service.sessions.with_peer(peer.key).iter().for_each(Session::wake);
    match news {
        ControlEvent::Message(Message::Ping) => {}
        ControlEvent::Message(Message::Inventory(inventory)) => {
            *peer.inventory.lock() = Some(Arc::new(inventory));
            wake_all();
        }
        ControlEvent::Message(Message::Session { id, to, signal }) => {
            match (service.sessions.get(table::key(peer.key, to, id)), signal) {
                (Some(session), signal) => session.post(task::Event::SessionMsg(signal)),
                (None, SessionMsg::Open { token }) if to == Role::Receiver => service.admit(peer, id, token),
                // The session has ended here, and the peer will hear of it.
                (None, _) => {}
            }
        }
        ControlEvent::Refused => dead_peers.suspect(service, peer.key, now),
        ControlEvent::Retired(death) => {
            let is_missed = !service.sessions.with_peer(peer.key).is_empty();
            let event = match death.filter(|_| is_missed) {
                Some(death) => Event::fault("peer_died", death),
                None => Event::lifecycle("peer_left"),
            };
            event.text("peer", &peer.name).record();
            service.mentions.forget(peer.key);
            wake_all();
        }
    }
}

fn take_device_events(service: &Service, context: &Arc<Context>) {
    let mut has_changed = false;
    while let Some(event) = context.next_event() {
        let name = &context.name;
        has_changed |= event.port().is_some();
        record_device_event(name, &event);
        match event {
            verbs::Event::DeviceFatal if service.config.return_async_events => {
                log::warn!("{name} had a fatal error and is not used any more; look in dmesg");
                service.nics.lose(context);
                has_changed = true;
            }
            verbs::Event::DeviceFatal | verbs::Event::CqError => {
                log::warn!("{name} reports {event:?}; look in dmesg")
            }
            // Its completions carry the error to the session.
            verbs::Event::QpError { qp_num, what } => log::warn!("{name} reports on QP {qp_num}: {what}"),
            _ => log::debug!("{name} reports {event:?}"),
        }
    }
    if has_changed {
        service.refresh_nics(|nic| Arc::ptr_eq(&nic.context, context));
    }
}

fn record_device_event(device: &str, event: &verbs::Event) {
    let text = format!("{device} reports {event:?}");
    let record = match event {
        verbs::Event::DeviceFatal | verbs::Event::CqError | verbs::Event::QpError { .. } => {
            Event::fault("device_error", text)
        }
        _ if event.port().is_some() => Event::lifecycle("port_event").text("text", text),
        _ => return,
    };
    record.text("device", device).record();
}
