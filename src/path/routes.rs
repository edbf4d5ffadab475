//! What this process has learned of its own NICs and of remote ones, whichever peer it learned it with.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::HostId;
use super::gids::WorkingGids;
use crate::error::{Cause, Error, Result};
use crate::verbs::Address;

const MAX_ROUTES: usize = 1 << 16;
/// A local NIC is at fault once it has lost this many hosts, and reached none in between.
const MIN_LOST_HOSTS: usize = 3;
/// Probes that begin within this time of the last loss fail with it. Later ones try the NIC again.
const NIC_FAULT_LIFETIME: Duration = Duration::from_secs(1);

/// An address of a local NIC and one of a remote NIC, which the ranks of its host share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub nic: u8,
    gid_index: u8,
    gid: [u8; 16],
    lid: u16,
}

impl Route {
    pub fn new(nic: u8, local: &Address, remote: &Address) -> Self {
        Self { nic, gid_index: local.gid_index, gid: remote.gid, lid: remote.lid }
    }

    /// The remote address.
    pub fn destination(self) -> ([u8; 16], u16) {
        (self.gid, self.lid)
    }

    /// A VLAN can fail while its NIC's other addresses work.
    fn source(self) -> (u8, u8) {
        (self.nic, self.gid_index)
    }
}

#[derive(Default)]
pub struct RouteTable {
    routes: HashMap<Route, Record>,
    nics: HashMap<(u8, u8), LostHosts>,
    pub working_gids: WorkingGids,
    /// When a session first found each local NIC down, and at which revision.
    down: HashMap<u8, (u32, Instant)>,
}

enum Record {
    /// With the time and the MTU of the last probe, if that passed.
    Resolved(Option<(Instant, u32)>),
    Unresolved(Instant, Error),
}

/// The hosts whose addresses have stopped resolving on a local NIC since any last did, and the latest failure.
struct LostHosts {
    hosts: HashSet<HostId>,
    at: Instant,
    error: Error,
}

impl RouteTable {
    /// Records how a move of a QP to RTR went, which is where an address is resolved.
    pub fn note_connect(&mut self, route: Route, host: HostId, outcome: Result<(), &Error>, now: Instant) {
        if self.routes.len() == MAX_ROUTES {
            self.routes.clear();
        }
        match outcome {
            Ok(()) => {
                self.nics.remove(&route.source());
                if !matches!(self.routes.get(&route), Some(Record::Resolved(_))) {
                    self.routes.insert(route, Record::Resolved(None));
                }
            }
            Err(error) if error.cause() == Cause::AddressUnresolved => {
                // One that has never resolved says nothing of the NIC: it may be on another rail.
                let before = self.routes.insert(route, Record::Unresolved(now, error.clone()));
                if let Some(Record::Resolved(_)) = before {
                    let mut hosts =
                        self.nics.remove(&route.source()).map(|lost| lost.hosts).unwrap_or_default();
                    hosts.insert(host);
                    self.nics.insert(route.source(), LostHosts { hosts, at: now, error: error.clone() });
                }
            }
            Err(_) => {}
        }
    }

    /// Since when a local NIC that is down now has been known to be so.
    pub fn down_since(&mut self, nic: u8, revision: u32, now: Instant) -> Instant {
        let known = self.down.entry(nic).or_insert((revision, now));
        if known.0 != revision {
            *known = (revision, now);
        }
        known.1
    }

    /// Connecting a QP to it will probably block for a second.
    pub fn is_unresolved(&self, route: Route) -> bool {
        matches!(self.routes.get(&route), Some(Record::Unresolved(..)))
    }

    /// Why the route has failed to resolve since that time, if it has.
    pub fn failure_since(&self, route: Route, since: Instant) -> Option<Error> {
        let Record::Unresolved(at, error) = self.routes.get(&route)? else { return None };
        (*at >= since).then(|| error.clone())
    }

    /// Why a probe that has waited since that time need not wait for the route: that has failed meanwhile, or its NIC has.
    pub fn failure_while_waiting(&self, route: Route, since: Instant) -> Option<Error> {
        if let Some(error) = self.failure_since(route, since) {
            return Some(error);
        }
        let lost = self.nics.get(&route.source())?;
        let context = format!("its NIC has just lost {} hosts, the last with this", lost.hosts.len());
        (lost.hosts.len() >= MIN_LOST_HOSTS && lost.at + NIC_FAULT_LIFETIME >= since)
            .then(|| lost.error.context(context))
    }

    /// `mtu` is `None` unless the probe passed.
    pub fn note_probe(&mut self, route: Route, mtu: Option<u32>, now: Instant) {
        if let Some(Record::Resolved(passed)) = self.routes.get_mut(&route) {
            *passed = mtu.map(|mtu| (now, mtu));
        }
    }

    /// When its last probe passed, and with which MTU.
    pub fn last_pass(&self, route: Route) -> Option<(Instant, u32)> {
        if let Record::Resolved(passed) = self.routes.get(&route)? { *passed } else { None }
    }
}
