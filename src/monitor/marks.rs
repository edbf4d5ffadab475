//! Marks NICs as `keel drain` and `keel drill` ask, and tells them how far the connections have moved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use nix::unistd::geteuid;
use parking_lot::Mutex;

use crate::config::Config;
use crate::observe::drains::{DEFAULT_PARENT, Drain, ROOT, port_name};
use crate::observe::event::Event;
use crate::observe::origin::at_this_host;
use crate::observe::query::{NicAction, NicRequest, NicUse};
use crate::observe::trace::LEASE;
use crate::path::inventory::Mark;
use crate::session::nics::Nics;
use crate::session::table::SessionTable;

pub struct Marks {
    config: Arc<Config>,
    nics: Arc<Nics>,
    sessions: Arc<SessionTable>,
    /// A NIC, and a user who has drained it: root, or this process's.
    drains: Mutex<BTreeSet<(usize, u32)>>,
    /// By NIC, when its drill ends unless the tool asks again.
    drills: Mutex<BTreeMap<usize, Instant>>,
}

impl Marks {
    pub fn new(config: &Arc<Config>, nics: &Arc<Nics>, sessions: &Arc<SessionTable>) -> Self {
        let (config, nics, sessions) = (config.clone(), nics.clone(), sessions.clone());
        Self { config, nics, sessions, drains: Mutex::default(), drills: Mutex::default() }
    }

    /// Takes up the host's drains. The tool writes its file and then looks for sockets, so this must follow the opening
    /// of the socket. It runs on NCCL's thread, so it lists no directory, and looks only in the socket's and `/var/tmp`.
    pub fn read_drains(&self) {
        let own = self.config.query_dir.as_path();
        for nic in self.nics.devices.nics() {
            for (parent, uid) in [(Path::new(DEFAULT_PARENT), ROOT), (own, ROOT), (own, geteuid().as_raw())] {
                if Drain::find(parent, uid, &nic.name).is_some() {
                    self.set_drained(nic.index, uid, true);
                }
            }
        }
    }

    /// `uid` is the asker's: root, or this process's user.
    pub fn answer(&self, NicRequest { nic, action }: NicRequest, uid: u32, now: Instant) -> Vec<NicUse> {
        let is_named = |name: &str| nic.as_deref().is_some_and(|nic| port_name(nic) == port_name(name));
        for nic in self.nics.devices.nics().iter().filter(|nic| is_named(&nic.name)) {
            match action {
                NicAction::Look => {}
                NicAction::Drain | NicAction::Undrain => {
                    self.set_drained(nic.index, uid, action == NicAction::Drain)
                }
                NicAction::Drill if self.config.recovery => self.set_drill(nic.index, Some(now + LEASE)),
                NicAction::Drill | NicAction::EndDrill => self.set_drill(nic.index, None),
            }
        }
        self.describe()
    }

    /// Ends the drills whose tool has gone.
    pub fn tick(&self, now: Instant) {
        let expired = self.drills.lock().iter().find(|&(_, &until)| now >= until).map(|(&nic, _)| nic);
        if let Some(nic) = expired {
            self.set_drill(nic, None);
        }
    }

    /// Root ends anybody's drain, and a user only that user's.
    fn set_drained(&self, nic: usize, uid: u32, is_drained: bool) {
        let mut drains = self.drains.lock();
        if is_drained {
            drains.insert((nic, uid));
        } else {
            drains.retain(|&(at, by)| at != nic || ![ROOT, by].contains(&uid));
        }
        self.set_mark(nic, Mark::Drained, has_drain(&drains, nic));
    }

    fn set_drill(&self, nic: usize, until: Option<Instant>) {
        let mut drills = self.drills.lock();
        _ = match until {
            Some(until) => drills.insert(nic, until),
            None => drills.remove(&nic),
        };
        self.set_mark(nic, Mark::Drill, until.is_some());
    }

    fn set_mark(&self, nic: usize, mark: Mark, is_set: bool) {
        if !self.nics.ports.set_mark(nic, mark, is_set) {
            return;
        }
        let name = &self.nics.devices.nics()[nic].name;
        let (kind, tense) = if is_set { ("nic_marked", "is") } else { ("nic_unmarked", "is no longer") };
        let text = format!("{} {tense} {}", at_this_host(name), mark.adjective());
        Event::lifecycle(kind).text("device", name).text("text", &text).record();
        match (mark, is_set) {
            (Mark::Drained, true) => {
                log::warn!("{text}: connections avoid it until `keel undrain {}`", port_name(name))
            }
            _ => log::info!("{text}"),
        }
    }

    fn describe(&self) -> Vec<NicUse> {
        let (inventory, nics, drains) =
            (self.nics.ports.inventory(), self.nics.devices.nics(), self.drains.lock());
        let is_free = |nic: usize| !inventory.is_down(nic as u8) && !has_drain(&drains, nic);
        let mut uses = Vec::<NicUse>::new();
        let mut place_of = Vec::new();
        for nic in nics {
            let name = port_name(&nic.name);
            place_of.push(uses.iter().position(|known| known.name == name).unwrap_or(uses.len()));
            if place_of[nic.index] == uses.len() {
                let mut others = nics.iter().filter(|other| port_name(&other.name) != name);
                uses.push(NicUse {
                    name: name.into(),
                    is_up: !inventory.is_down(nic.index as u8),
                    is_drained: has_drain(&drains, nic.index),
                    has_standby: others
                        .any(|other| other.link_layer == nic.link_layer && is_free(other.index)),
                    may_move: self.config.recovery,
                    ..NicUse::default()
                });
            }
        }
        for session in self.sessions.all() {
            let used: BTreeSet<_> = session.nics().into_iter().map(|nic| place_of[nic]).collect();
            let chosen: BTreeSet<_> = session.device.members.iter().map(|nic| place_of[nic.index]).collect();
            let bytes = session.with_comm(|comm| comm.stats.bytes_done()).unwrap_or(0);
            let status = session.status.lock();
            if let Some((outcome, _)) = &status.end {
                used.union(&chosen).for_each(|&nic| uses[nic].failed += usize::from(outcome.is_failure()));
            } else if !status.path.is_empty() {
                for &nic in &used {
                    let nic = &mut uses[nic];
                    nic.connections += 1;
                    if let Some(reason) = &status.stays {
                        nic.staying += 1;
                        nic.why_staying
                            .get_or_insert_with(|| format!("with {}: {reason}", session.peer.name));
                    }
                }
                for &nic in chosen.difference(&used) {
                    let nic = &mut uses[nic];
                    nic.away += 1;
                    nic.recovering += usize::from(status.outage.is_some());
                    nic.bytes_away += bytes;
                    nic.longest_pause_ns = nic.longest_pause_ns.max(status.last_pause.as_nanos() as u64);
                }
            }
        }
        uses
    }
}

fn has_drain(drains: &BTreeSet<(usize, u32)>, nic: usize) -> bool {
    drains.iter().any(|&(at, _)| at == nic)
}
