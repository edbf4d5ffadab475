//! Keeps this process's inventory current, and tells peers and sessions when a port changes.
//!
//! A port query can block for a minute, so each device has a thread for its own, and nobody waits for the answer. That
//! thread also opens the device anew after a reset.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use log::Level;
use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use parking_lot::Mutex;

use super::on_demand::OnDemandThread;
use crate::config::Config;
use crate::control::peer_table::PeerTable;
use crate::device::{self, Devices, Nic};
use crate::error::{Cause, error};
use crate::observe::event::Event;
use crate::observe::origin::{Origin, at_this_host};
use crate::observe::recorder::BURST_GAP;
use crate::path::inventory::{Inventory, Mark, address_of, other_addresses_of};
use crate::session::Session;
use crate::session::faults::Faults;
use crate::session::nics::Ports;
use crate::session::table::SessionTable;
use crate::verbs::{self, Association, Context};

/// How long `finalize` waits for the queries that are running.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);
/// A lost device is looked for at every tick at first, and then less and less often, down to this.
const MAX_REOPEN_INTERVAL: Duration = Duration::from_secs(2);

pub struct PortMonitor {
    /// In the order of [`Devices::contexts`].
    devices: Vec<WatchedDevice>,
    /// A fatal event takes a device's NICs out of use.
    heeds_fatal: bool,
    peers: Arc<PeerTable>,
    sessions: Arc<SessionTable>,
    faults: &'static Faults,
    inventory: Mutex<Arc<Inventory>>,
    /// Held while a change is published, so that peers get the changes in order. It has every mark, by NIC.
    publishing: Mutex<BTreeSet<(usize, Mark)>>,
    last_refresh: Mutex<Instant>,
}

struct WatchedDevice {
    context: Arc<Context>,
    nics: Vec<Arc<Nic>>,
    /// It has had a fatal event or refuses all calls, and has not been opened anew. It changes under `reading`.
    is_lost: AtomicBool,
    /// Held from reading events until they are published, so that whoever finds none queued finds them in the inventory.
    reading: Mutex<EventHistory>,
    queries: OnDemandThread,
}

#[derive(Default)]
struct EventHistory {
    last_queue_error: Option<Instant>,
    /// The one whose events the event loop waits for.
    watched: Weak<Association>,
    /// When a lost device was lost, and when it was last looked for.
    search: Option<(Instant, Instant)>,
}

impl EventHistory {
    fn is_search_due(&mut self, now: Instant) -> bool {
        let Some((began, last)) = &mut self.search else { return false };
        let is_due = now >= *last + ((*last - *began) / 8).min(MAX_REOPEN_INTERVAL);
        *last = if is_due { now } else { *last };
        is_due
    }

    /// A sick device may report on each of its QPs and CQs, and only the first of a burst is a warning.
    fn queue_error_level(&mut self) -> Level {
        let last = self.last_queue_error.replace(Instant::now());
        if last.is_some_and(|last| last.elapsed() < BURST_GAP) { Level::Info } else { Level::Warn }
    }
}

/// Has the event loop woken by the events of the device at this position in [`Devices::contexts`].
pub fn watch_events(registry: &Registry, device: usize, association: &Association) -> io::Result<()> {
    registry.register(&mut SourceFd(&association.async_fd()), Token(device), Interest::READABLE)
}

/// The ports as `init` found them. The events of later changes are queued.
pub fn first_inventory(devices: &Devices) -> Inventory {
    let mut inventory = Inventory::of(devices, Origin::here().host);
    for (state, arp_flux) in inventory.nics.iter_mut().zip(devices.arp_flux()) {
        state.arp_flux = arp_flux.as_ref().filter(|flux| !flux.is_filtered).map(ToString::to_string);
    }
    inventory
}

impl PortMonitor {
    pub fn new(
        config: &Config,
        devices: &Devices,
        inventory: Inventory,
        peers: &Arc<PeerTable>,
        sessions: &Arc<SessionTable>,
        faults: &'static Faults,
    ) -> Arc<Self> {
        faults.set_first_inventory(&inventory);
        let watch = |me: Weak<Self>, index: usize, context: &Arc<Context>| WatchedDevice {
            context: context.clone(),
            nics: devices.nics().iter().filter(|nic| Arc::ptr_eq(&nic.context, context)).cloned().collect(),
            is_lost: AtomicBool::new(false),
            reading: Mutex::new(EventHistory {
                watched: Arc::downgrade(&context.association()),
                ..Default::default()
            }),
            queries: OnDemandThread::new("keel-port", move || {
                if let Some(monitor) = me.upgrade() {
                    monitor.query(&monitor.devices[index]);
                }
            }),
        };
        let contexts = devices.contexts().iter().enumerate();
        Arc::new_cyclic(|me| Self {
            devices: contexts.map(|(index, context)| watch(me.clone(), index, context)).collect(),
            heeds_fatal: config.return_async_events,
            peers: peers.clone(),
            sessions: sessions.clone(),
            faults,
            inventory: Mutex::new(Arc::new(inventory)),
            publishing: Mutex::default(),
            last_refresh: Mutex::new(Instant::now()),
        })
    }

    /// Reads the asynchronous events of the device at this position in [`Devices::contexts`].
    pub fn on_events(&self, device: usize) {
        let device = &self.devices[device];
        let mut reading = device.reading.lock();
        let (mut down_ports, mut has_changed) = (Vec::new(), false);
        let association = device.context.association();
        while let Some(event) = association.next_event() {
            let name = at_this_host(&device.context.name);
            has_changed |= event.port().is_some();
            record(&device.context.name, &event);
            // From the events, since the inventory misses a flap that is over before they are read.
            for nic in device.nics.iter().filter(|nic| event.port() == Some(nic.port)) {
                match event {
                    verbs::Event::PortError(_) => self.faults.port_down(&nic.name, Cause::PortDown),
                    verbs::Event::PortActive(_) => self.faults.port_up(&nic.name),
                    _ => {}
                }
            }
            match event {
                verbs::Event::DeviceFatal if self.heeds_fatal => association.mark_lost(),
                verbs::Event::DeviceFatal => log::warn!("{name} reports {event:?}; look in dmesg"),
                verbs::Event::CqError => {
                    log::log!(reading.queue_error_level(), "{name} reports {event:?}; look in dmesg")
                }
                // Its completions carry the error to the session.
                verbs::Event::QpError { qp_num, what } => {
                    log::log!(reading.queue_error_level(), "{name} reports on QP {qp_num}: {what}")
                }
                _ => log::debug!("{name} reports {event:?}"),
            }
            match event {
                verbs::Event::PortError(port) => down_ports.push(port),
                // A flap that is over before it is read need not move anything.
                verbs::Event::PortActive(port) => down_ports.retain(|&down| down != port),
                _ => {}
            }
        }
        let is_newly_lost = association.is_lost() && !device.is_lost.swap(true, Relaxed);
        if is_newly_lost {
            let name = at_this_host(&device.context.name);
            log::warn!(
                "{name} had a fatal error and is not used any more, unless its driver brings it back; look in dmesg"
            );
            reading.search = Some((Instant::now(), Instant::now()));
        } else if !has_changed {
            return;
        }
        for nic in device.nics.iter().filter(|nic| down_ports.contains(&nic.port)) {
            nic.note_port_error();
        }
        let is_published = self.publish(device);
        drop(reading);
        device.queries.request();
        if is_published || is_newly_lost {
            self.wake_sessions();
        }
    }

    /// Follows devices through their resets, and starts the queries for which there was no thread.
    pub fn tick(&self, registry: &Registry, now: Instant) {
        for (index, device) in self.devices.iter().enumerate() {
            let (association, mut reading) = (device.context.association(), device.reading.lock());
            // A failure is tried again at the next tick.
            let is_watched = std::ptr::eq(reading.watched.as_ptr(), &*association)
                || watch_events(registry, index, &association).is_ok();
            if is_watched {
                reading.watched = Arc::downgrade(&association);
            }
            if reading.is_search_due(now) {
                device.queries.request();
            }
            drop(reading);
            device.queries.retry();
            // A thread whose call has failed may have been the first to learn of a loss, and to read the events.
            if association.has_queued_events() || association.is_lost() && !device.is_lost.load(Relaxed) {
                self.on_events(index);
            }
        }
    }

    /// Lets no query begin. One that stays blocked is left behind, and keeps the devices open until it returns.
    pub fn stop(&self) {
        self.devices.iter().for_each(|device| device.queries.cancel());
        let deadline = Instant::now() + STOP_TIMEOUT;
        for device in self.devices.iter().filter(|device| !device.queries.join(deadline)) {
            log::info!(
                "a port query of {} has not returned; look in dmesg",
                at_this_host(&device.context.name)
            );
        }
    }

    /// Runs on the device's own thread.
    fn query(&self, device: &WatchedDevice) {
        if device.is_lost.load(Relaxed) {
            return self.reopen(device);
        }
        for nic in &device.nics {
            if device.is_lost.load(Relaxed) || device.queries.is_cancelled() {
                return;
            }
            // Whatever this finds, since a worker's query may have been the first to see a change.
            nic.refresh();
            if !device.queries.is_cancelled() && self.publish(device) {
                self.wake_sessions();
            }
        }
    }

    /// Puts a lost device back in use, if it has returned.
    fn reopen(&self, device: &WatchedDevice) {
        if !device::reopen(&device.nics) {
            return;
        }
        for nic in &device.nics {
            nic.refresh();
        }
        if device.queries.is_cancelled() {
            return;
        }
        let (name, now_named) = (&device.context.name, &device.context.association().name);
        let renamed = if name == now_named { String::new() } else { format!(", as {now_named}") };
        log::info!("{} is back after its reset{renamed}", at_this_host(name));
        let mut reading = device.reading.lock();
        reading.search = None;
        device.is_lost.store(false, Relaxed);
        let is_published = self.publish(device);
        drop(reading);
        if is_published {
            self.wake_sessions();
        }
    }

    /// Brings the inventory up to what is known of a device's NICs. True if that changed it.
    fn publish(&self, device: &WatchedDevice) -> bool {
        let _in_order = self.publishing.lock();
        let before = self.inventory();
        let mut after = (*before).clone();
        for nic in &device.nics {
            let (name, state) = (at_this_host(&nic.name), &mut after.nics[nic.index]);
            let address = match device.is_lost.load(Relaxed) {
                true => Err(format!("{name} had a fatal error or was reset; look in dmesg")),
                false => address_of(nic, &before.host),
            };
            state.other_addresses.set(other_addresses_of(nic));
            state.speed = nic.current_speed();
            if address == state.address {
                continue;
            }
            match (&state.address, &address) {
                (Ok(_), Err(_)) if device.is_lost.load(Relaxed) => {
                    self.faults.port_down(&nic.name, Cause::DeviceError)
                }
                (Ok(_), Err(_)) => self.faults.port_down(&nic.name, Cause::PortDown),
                (Err(_), Ok(_)) => self.faults.port_up(&nic.name),
                // A port that comes up gains its addresses one by one.
                (Ok(old), Ok(_)) if !state.other_addresses.list.contains(old) => {
                    self.faults.nic_fault(&nic.name, Cause::AddressChanged)
                }
                _ => {}
            }
            let event = match &address {
                Ok(address) => {
                    log::info!("{name} is now at {address}");
                    Event::lifecycle("nic_up").text("address", address)
                }
                Err(reason) => {
                    log::info!("{reason}");
                    Event::error("nic_down", &error!(PortDown, "{reason}"))
                }
            };
            event.text("device", nic).record_cause();
            // A better reason for the same outage voids nothing.
            state.revision = state.revision.wrapping_add((address.is_ok() || state.address.is_ok()).into());
            state.address = address;
        }
        self.replace_inventory(after)
    }

    /// Under `publishing`. True if it differs.
    fn replace_inventory(&self, after: Inventory) -> bool {
        let has_changed = after != *self.inventory();
        if has_changed {
            // Peers first, so that they have it before any message that follows from it.
            self.peers.publish(&after);
            *self.inventory.lock() = Arc::new(after);
        }
        has_changed
    }

    fn wake_sessions(&self) {
        self.sessions.all().iter().for_each(Session::wake_for_change);
    }
}

impl Ports for PortMonitor {
    fn inventory(&self) -> Arc<Inventory> {
        self.inventory.lock().clone()
    }

    fn read_events(&self) {
        (0..self.devices.len()).for_each(|device| self.on_events(device));
    }

    fn set_mark(&self, nic: usize, mark: Mark, is_set: bool) -> bool {
        let mut marks = self.publishing.lock();
        let has_changed = if is_set { marks.insert((nic, mark)) } else { marks.remove(&(nic, mark)) };
        let mut after = (*self.inventory()).clone();
        after.nics[nic].mark = marks.iter().filter(|&&(at, _)| at == nic).map(|&(_, mark)| mark).max();
        let is_published = self.replace_inventory(after);
        drop(marks);
        if is_published {
            for session in self.sessions.all() {
                // It searches anew.
                let mut status = session.status.lock();
                (status.stays, status.last_pause) = (None, Duration::ZERO);
            }
            self.wake_sessions();
        }
        has_changed
    }

    fn refresh_if_older_than(&self, age: Duration) {
        let mut last_refresh = self.last_refresh.lock();
        if last_refresh.elapsed() >= age {
            *last_refresh = Instant::now();
            drop(last_refresh);
            self.devices.iter().for_each(|device| device.queries.request());
        }
    }
}

fn record(device: &str, event: &verbs::Event) {
    let text = format!("{} reports {event:?}", at_this_host(device));
    let error = || Event::error("device_error", &error!(DeviceError, "{text}")).text("device", device);
    match event {
        verbs::Event::DeviceFatal => error().record_cause(),
        verbs::Event::CqError | verbs::Event::QpError { .. } => error().record_first_as_cause(),
        _ if event.port().is_some() => {
            Event::lifecycle("port_event").text("text", &text).text("device", device).record_cause()
        }
        _ => {}
    }
}
