//! Counts the faults of this process's NICs and paths, each once, and the time for which they paused it.
//!
//! A NIC's own faults come from the port monitor, whether or not a connection is on it. Sessions add only what no port
//! explains, and their pauses.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::{Cause, End};
use crate::observe::clock::now_ns;
use crate::observe::faults::{FaultCounts, FaultLog, Kind, MAX_RECORDS, Record, port_name};
use crate::observe::history::writer::Entry;
use crate::observe::origin;
use crate::path::inventory::Inventory;

const SECOND_NS: u64 = 1_000_000_000;
/// A port may lose its addresses one by one as it goes down.
const SAME_FLAP_NS: u64 = SECOND_NS;
/// How far apart two processes may see one change of a port.
const PORT_SKEW_NS: u64 = 5 * SECOND_NS;
/// How far apart two connections may meet one fault of a path.
const PATH_SKEW_NS: u64 = 10 * SECOND_NS;
/// The peer NICs with which one silent NIC counts a fault at a time. That is enough to rank it above each of them.
const MAX_PATH_FAULTS: usize = 16;
/// After a longer gap between ticks this process was stopped, and sees events late.
const MAX_TICK_GAP_NS: u64 = SECOND_NS;
/// How often open pauses are counted. None is before it is this old, by when its blame has settled.
const PAUSE_INTERVAL_NS: u64 = 2 * SECOND_NS;

/// Where an outage is, by the names of its NICs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blame {
    pub end: End,
    pub cause: Cause,
    pub nic: String,
    /// As `mlx5_0@host`.
    pub peer: String,
}

#[derive(Default)]
pub struct Faults(Mutex<State>);

#[derive(Default)]
struct State {
    host: String,
    job: Option<String>,
    log: FaultLog,
    ports: HashMap<String, Port>,
    /// By session: its blame, and the time up to which it is counted.
    pauses: HashMap<u64, (Blame, u64)>,
    pauses_counted_ns: u64,
    /// What the history has yet to get.
    untold: Vec<Entry>,
    dropped: u64,
    watching_since_ns: u64,
    last_tick_ns: u64,
    /// The latest time in which no event was read.
    gap_ns: (u64, u64),
}

#[derive(Default)]
struct Port {
    is_down: bool,
    /// When its last fault was, and whether that was only a change of address.
    last_fault: Option<(u64, bool)>,
    path_faults: Vec<PathFault>,
}

struct PathFault {
    peer: String,
    began_ns: u64,
    until_ns: u64,
}

impl Faults {
    /// At `init`, from when the devices queue their events. It reads the environment.
    pub fn begin(&self) {
        let mut state = self.0.lock();
        (state.host, state.job) = (origin::node(), origin::job());
        (state.watching_since_ns, state.last_tick_ns) = (now_ns(), now_ns());
    }

    /// A port that was down before this process began is no fault of its time.
    pub fn set_first_inventory(&self, inventory: &Inventory) {
        let mut state = self.0.lock();
        inventory.nics.iter().for_each(|nic| state.port(&nic.name).is_down = nic.address.is_err());
    }

    /// An event or a query says so. Whichever comes second is not counted.
    pub fn port_down(&self, nic: &str, cause: Cause) {
        let mut state = self.0.lock();
        if !std::mem::replace(&mut state.port(nic).is_down, true) {
            state.nic_fault(nic, cause);
        }
    }

    pub fn port_up(&self, nic: &str) {
        let mut state = self.0.lock();
        if std::mem::take(&mut state.port(nic).is_down) {
            state.tell(Entry::PortBack { nic: port_name(nic).into(), time_ns: now_ns() });
        }
    }

    /// A fault of a NIC that stays up. Its cause is one of [`crate::observe::faults::NIC_CAUSES`].
    pub fn nic_fault(&self, nic: &str, cause: Cause) {
        self.0.lock().nic_fault(nic, cause);
    }

    /// For ordering NICs by how lately they have had a fault.
    pub fn last_fault_ns(&self, nic: &str) -> Option<u64> {
        self.0.lock().port(nic).last_fault.map(|(time_ns, _)| time_ns)
    }

    /// An outage that no port explains has ended. Connections that were on the path before it began share it.
    pub fn path_fault(&self, blame: &Blame, began: Instant, on_path_since: Instant) {
        let (mut state, now_ns) = (self.0.lock(), now_ns());
        let [began_ns, on_path_ns] = [began, on_path_since].map(wall_time);
        let recent = &mut state.port(&blame.nic).path_faults;
        recent.retain(|fault| began_ns < fault.until_ns + PATH_SKEW_NS);
        if let Some(same) = recent.iter_mut().find(|it| it.peer == blame.peer && on_path_ns < it.began_ns) {
            same.until_ns = now_ns;
            return;
        }
        recent.retain(|fault| fault.peer != blame.peer);
        if recent.len() < MAX_PATH_FAULTS {
            recent.push(PathFault { peer: blame.peer.clone(), began_ns, until_ns: now_ns });
            let record = state.record(Kind::Fault, blame, began_ns, Some(now_ns));
            state.add_fault(record, on_path_ns.max(began_ns.saturating_sub(PATH_SKEW_NS)), now_ns);
        }
    }

    /// A session that is in use has had no working path since then. A later call changes only the blame.
    pub fn pause(&self, session: u64, blame: &Blame, since: Instant) {
        let mut state = self.0.lock();
        state.pauses.entry(session).or_insert_with(|| (blame.clone(), wall_time(since))).0.clone_from(blame);
    }

    /// Ends a session's pause. What is not yet counted of it is only if it `counts`.
    pub fn resume(&self, session: u64, counts: bool) {
        let mut state = self.0.lock();
        if let Some((blame, from_ns)) = state.pauses.remove(&session).filter(|_| counts) {
            state.add_pause(&blame, from_ns, now_ns());
        }
    }

    /// On the event loop. Returns whether the history has something to get.
    pub fn tick(&self) -> bool {
        let (mut state, now_ns) = (self.0.lock(), now_ns());
        let last_ns = std::mem::replace(&mut state.last_tick_ns, now_ns);
        if now_ns > last_ns + MAX_TICK_GAP_NS {
            state.gap_ns = (last_ns, now_ns);
        }
        if now_ns >= state.pauses_counted_ns + PAUSE_INTERVAL_NS {
            state.count_pauses(now_ns, Duration::from_nanos(PAUSE_INTERVAL_NS));
        }
        !state.untold.is_empty()
    }

    /// The process ends. Returns whether the history has something to get.
    pub fn finish(&self) -> bool {
        let mut state = self.0.lock();
        state.count_pauses(now_ns(), Duration::ZERO);
        !state.untold.is_empty()
    }

    /// The totals, and the entries for which the history's queue had no room.
    pub fn counts(&self) -> (FaultCounts, u64) {
        let state = self.0.lock();
        (state.log.totals.clone(), state.dropped)
    }

    pub fn take_untold(&self) -> Vec<Entry> {
        std::mem::take(&mut self.0.lock().untold)
    }

    /// Takes back what could not be written.
    pub fn put_back(&self, entries: Vec<Entry>) {
        let mut state = self.0.lock();
        let newer = std::mem::replace(&mut state.untold, entries);
        newer.into_iter().for_each(|entry| state.tell(entry));
    }
}

impl State {
    fn port(&mut self, nic: &str) -> &mut Port {
        self.ports.entry(port_name(nic).into()).or_default()
    }

    fn nic_fault(&mut self, nic: &str, cause: Cause) {
        let now_ns = now_ns();
        let last = self.port(nic).last_fault.replace((now_ns, cause == Cause::AddressChanged));
        if last.is_some_and(|(last_ns, was_address)| was_address && now_ns < last_ns + SAME_FLAP_NS) {
            return;
        }
        let (gap_began_ns, gap_ended_ns) = self.gap_ns;
        let earliest_ns =
            if now_ns < gap_ended_ns + MAX_TICK_GAP_NS { gap_began_ns } else { self.last_tick_ns };
        let blame = Blame { end: End::Local, cause, nic: nic.into(), peer: String::new() };
        let record = self.record(Kind::Fault, &blame, now_ns, None);
        self.add_fault(record, earliest_ns.saturating_sub(PORT_SKEW_NS), now_ns + PORT_SKEW_NS);
    }

    fn add_fault(&mut self, record: Record, from_ns: u64, to_ns: u64) {
        self.log.totals.count(&record, 0);
        self.tell(Entry::Fault { record, from_ns: from_ns.max(self.watching_since_ns), to_ns });
    }

    /// Counts the open pauses that are at least this old, with one record for each NIC and end.
    fn count_pauses(&mut self, now_ns: u64, min_age: Duration) {
        let last_ns = std::mem::replace(&mut self.pauses_counted_ns, now_ns);
        let mut longest: Vec<(Blame, u64)> = Vec::new();
        for (blame, from_ns) in self.pauses.values_mut() {
            if *from_ns != last_ns && now_ns < *from_ns + min_age.as_nanos() as u64 {
                continue;
            }
            let from_ns = std::mem::replace(from_ns, now_ns);
            match longest.iter_mut().find(|(other, _)| (other.end, &other.nic) == (blame.end, &blame.nic)) {
                Some((_, earliest_ns)) => *earliest_ns = from_ns.min(*earliest_ns),
                None => longest.push((blame.clone(), from_ns)),
            }
        }
        longest.iter().for_each(|(blame, from_ns)| self.add_pause(blame, *from_ns, now_ns));
    }

    fn add_pause(&mut self, blame: &Blame, from_ns: u64, until_ns: u64) {
        let record = self.record(Kind::Pause, blame, from_ns, Some(until_ns));
        self.log.add(record.clone(), &[]);
        self.tell(Entry::Pause(record));
    }

    fn record(&self, kind: Kind, blame: &Blame, time_ns: u64, until_ns: Option<u64>) -> Record {
        let &Blame { end, cause, .. } = blame;
        let (nic, peer) = (port_name(&blame.nic).into(), (end != End::Local).then(|| blame.peer.clone()));
        Record {
            time_ns,
            until_ns,
            kind,
            host: self.host.clone(),
            nic,
            end,
            cause,
            peer,
            job: self.job.clone(),
        }
    }

    fn tell(&mut self, entry: Entry) {
        let absorbs = |queued: &mut Entry| match (queued, &entry) {
            (Entry::Pause(queued), Entry::Pause(record)) => queued.absorb(record),
            _ => false,
        };
        if self.untold.iter_mut().rev().any(absorbs) {
            return;
        }
        if self.untold.len() < 2 * MAX_RECORDS {
            self.untold.push(entry);
        } else {
            self.dropped += 1;
        }
    }
}

/// In nanoseconds since 1970.
fn wall_time(instant: Instant) -> u64 {
    now_ns().saturating_sub(instant.elapsed().as_nanos() as u64)
}
