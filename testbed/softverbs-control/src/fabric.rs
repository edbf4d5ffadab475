//! A running fabric and its link faults, which reach every process on it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use crate::dir::FabricDir;
use crate::instance::{Softverbs, library_dir, library_path};
use crate::links::Way;
use crate::protocol::{Command, Verb};
use crate::reset::{Reset, ResetState, ResetStyle};
use crate::shared::{Costs, Event, GID_TABLE_LEN, PortState, SharedState};
use crate::spine::Spine;
use crate::sysfs::{self, ErrorCounter};
use crate::topology::{Device, FABRIC_VARIABLE, Gid, Topology};

pub const EVENT_DEVICE_FATAL: u16 = 8;
const EVENT_PORT_ACTIVE: u16 = 9;
pub(crate) const EVENT_PORT_ERR: u16 = 10;
const EVENT_GID_CHANGE: u16 = 18;

pub struct Fabric {
    dir: FabricDir,
}

/// A port and its cable.
#[derive(Clone, Copy)]
pub struct Link<'a> {
    fabric: &'a Fabric,
    id: usize,
    device: &'a Device,
    number: u8,
}

/// What silently becomes of work requests in one direction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Loss {
    None = 0,
    /// Nothing lands.
    Data = 1,
    /// Writes land and the receiver gets its completions, but the sender never hears of it.
    Acks = 2,
}

/// What is wrong with one entry of a RoCE port's GID table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GidFault {
    None = 0,
    /// Nothing resolves from it or to it, as on a VLAN that the switch lacks. Its own port still reaches it.
    Unresolved = 1,
    /// It resolves, and RoCE from it or to it is dropped.
    Dropped = 2,
    /// It is another network namespace's: verbs lists it, and sysfs hides it.
    Foreign = 3,
    /// The same, and a move to RTR from it gives `ENODEV`.
    ForeignAndRefused = 4,
}

/// The order in which the bytes of one write land.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    InOrder = 0,
    /// Runs of whole 128-byte lines, shuffled, with a pause among them.
    Lines = 1,
    /// As `Lines`, but writes of up to 1 KiB to host memory are shuffled byte by byte.
    Torn = 2,
    /// All but the last 8 bytes of each line, a pause, and then those. A real GPU may poll for LL128's flags.
    FlagsLast = 3,
}

impl Topology {
    /// Starts a fabric under a new name, which no other test meets.
    pub fn start(mut self) -> Fabric {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        self.name = format!("{}-{}-{time}", std::process::id(), STARTED.fetch_add(1, Relaxed));
        Fabric::join(self)
    }
}

impl Fabric {
    /// Joins the fabric of exactly this topology and name, starting it if need be.
    pub fn join(topology: Topology) -> Self {
        Self { dir: FabricDir::open(topology).expect("cannot open the fabric") }
    }

    /// The variables that put a child on softverbs and on this fabric, for `Command::envs`.
    pub fn environment(&self) -> Vec<(&'static str, OsString)> {
        let mut search_path = library_dir().into_os_string();
        if let Some(inherited) = std::env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty()) {
            search_path.extend([":".into(), inherited]);
        }
        vec![
            (FABRIC_VARIABLE, self.topology().encode().into()),
            ("LD_LIBRARY_PATH", search_path),
            ("NCCL_IBVERBS_LIB", library_path().into()),
        ]
    }

    /// Loads softverbs and makes this process's later device lists come from this fabric.
    pub fn enter(&self) -> Softverbs {
        let softverbs = Softverbs::load();
        softverbs.ask::<()>(&Command::Enter(self.topology().clone()));
        softverbs
    }

    pub fn topology(&self) -> &Topology {
        &self.dir.topology
    }

    /// The folder that stands for `/sys`.
    pub fn sysfs(&self) -> PathBuf {
        self.dir.sysfs()
    }

    pub fn links(&self) -> impl Iterator<Item = Link<'_>> {
        let ports = self.topology().ports().enumerate();
        ports.map(|(id, (device, number, _))| Link { fabric: self, id, device, number })
    }

    /// The first port of a device.
    pub fn link(&self, device: &str) -> Link<'_> {
        self.port(device, 1)
    }

    pub fn port(&self, device: &str, number: u8) -> Link<'_> {
        self.links()
            .find(|link| link.device.name == device && link.number == number)
            .unwrap_or_else(|| panic!("the fabric has no port {device}:{number}"))
    }

    pub fn spines(&self) -> impl Iterator<Item = Spine<'_>> {
        let shared = self.shared();
        shared.spines[..self.topology().spines.into()].iter().map(move |state| Spine { shared, state })
    }

    pub fn spine(&self, index: usize) -> Spine<'_> {
        self.spines().nth(index).unwrap_or_else(|| panic!("the fabric has no spine {index}"))
    }

    /// Limits what the ports with this `pcie_link` send together, and what they receive together.
    pub fn set_pcie_rate(&self, pcie_link: u8, bytes_per_second: Option<u64>) {
        self.shared().pcie[usize::from(pcie_link)].set_rate(bytes_per_second);
        self.shared().changed();
    }

    /// Sets [`Link::set_paused`] on every port.
    pub fn set_paused(&self, is_paused: bool) {
        self.links().for_each(|link| link.state().is_paused.store(is_paused, Relaxed));
        self.shared().changed();
    }

    pub fn set_placement(&self, placement: Placement, seed: u64) {
        self.shared().placement_seed.store(seed, Relaxed);
        self.shared().placement.store(placement as u8, Relaxed);
        self.shared().changed();
    }

    /// Sets [`Link::set_cost`] on every device.
    pub fn set_cost(&self, verb: Verb, cost: Duration) {
        self.links().for_each(|link| link.set_cost(verb, cost));
    }

    /// Sets [`Link::set_registration_cost_per_gib`] on every device.
    pub fn set_registration_cost_per_gib(&self, cost: Duration) {
        self.links().for_each(|link| link.set_registration_cost_per_gib(cost));
    }

    /// Gives the control calls of every device what they are assumed to cost on a NIC, times `scale`.
    /// None of these costs was measured.
    pub fn set_assumed_costs(&self, scale: u32) {
        for (verb, micros) in [
            (Verb::CreateQp, 1000),
            (Verb::DestroyQp, 1000),
            (Verb::CreateCq, 1000),
            (Verb::DestroyCq, 1000),
            (Verb::ModifyQp, 300),
            (Verb::RegMr, 1000),
            (Verb::RegDmabufMr, 1000),
            (Verb::DeregMr, 500),
        ] {
            self.set_cost(verb, Duration::from_micros(micros) * scale);
        }
        self.set_registration_cost_per_gib(Duration::from_millis(20) * scale);
        self.set_resolve_timeout(Duration::from_secs(scale.min(1).into()));
    }

    /// Sets how long a move to RTR blocks for a RoCE address that does not resolve, before it gives `ETIMEDOUT`.
    /// It is 0 at first; Linux takes a second. If the address resolves meanwhile, the move succeeds.
    pub fn set_resolve_timeout(&self, timeout: Duration) {
        self.shared().resolve_timeout.store(timeout);
    }

    /// Brings every port and spine up, makes ports answer ARP, and ends all loss, pauses, delay, rate and MTU limits.
    /// Costs stay.
    pub fn heal(&self) {
        self.set_paused(false);
        self.shared().pcie.iter().for_each(|link| link.set_rate(None));
        for spine in self.spines() {
            spine.set_dead(false);
            spine.set_loss(0.0);
            spine.set_delay(Duration::ZERO);
            spine.set_rate(None);
        }
        for link in self.links() {
            link.lose_sent(Loss::None);
            link.set_loss(0.0);
            link.set_delay(Duration::ZERO);
            link.set_rate(None);
            link.set_switch_mtu(u32::MAX);
            link.set_arp(true);
            link.up();
        }
    }

    fn shared(&self) -> &SharedState {
        self.dir.shared()
    }
}

impl<'a> Link<'a> {
    /// Pulls the cable. Only this port's device gets an event.
    pub fn down(self) {
        self.set_up(false);
    }

    pub fn up(self) {
        self.set_up(true);
    }

    fn set_up(self, up: bool) {
        if self.state().up.swap(up, Relaxed) != up {
            sysfs::set_state(&self.fabric.sysfs(), self.device, self.number, up)
                .expect("cannot update sysfs");
            self.raise_event(if up { EVENT_PORT_ACTIVE } else { EVENT_PORT_ERR });
        }
    }

    /// Sets the fate of the requests that this port sends to one other.
    pub fn lose_towards(self, responder: Link, loss: Loss) {
        self.fabric.shared().loss[self.id][responder.id].store(loss as u8, Relaxed);
        self.fabric.shared().changed();
    }

    /// Sets the fate of all requests that this port sends.
    pub fn lose_sent(self, loss: Loss) {
        self.fabric.links().for_each(|responder| self.lose_towards(responder, loss));
    }

    /// Sets the fate of all requests that are sent to this port.
    pub fn lose_received(self, loss: Loss) {
        self.fabric.links().for_each(|requester| requester.lose_towards(self, loss));
    }

    /// Holds each request that crosses this cable, in either direction, before it lands.
    pub fn set_delay(self, delay: Duration) {
        self.state().delay_ns.store(u64::try_from(delay.as_nanos()).unwrap_or(u64::MAX), Relaxed);
        self.fabric.shared().changed();
    }

    /// Limits each direction of the cable, or of each member of a bond. All QPs of all processes share the rate.
    pub fn set_rate(self, bytes_per_second: Option<u64>) {
        self.state().cables.set_rate(bytes_per_second);
        self.fabric.shared().changed();
    }

    /// Makes the cable drop this fraction of the packets, in both directions.
    pub fn set_loss(self, fraction: f64) {
        self.state().loss.store(fraction);
        self.fabric.shared().changed();
    }

    /// Stops both directions, as pause frames do. Nothing is lost, but the QPs' retry timers run.
    pub fn set_paused(self, is_paused: bool) {
        self.state().is_paused.store(is_paused, Relaxed);
        self.fabric.shared().changed();
    }

    /// Deals a bond's members to later QPs without a flow label in this order, over and over. At first they take turns.
    pub fn set_bond_order(self, members: &[u32]) {
        self.state().bond_order.set(members);
    }

    /// The bytes of requests that a member of the bond, or for 0 a plain port, has sent while it had a rate.
    pub fn bytes_sent(self, member: usize) -> u64 {
        self.state().cables.bytes(member, Way::Out)
    }

    /// Adds to a counter in sysfs. Nothing else does.
    pub fn raise_counter(self, counter: ErrorCounter, by: u64) {
        sysfs::raise_counter(&self.fabric.sysfs(), self.device, self.number, counter, by)
            .expect("cannot update sysfs");
    }

    /// Makes the switch drop packets of more payload than this. The port still reports its own MTU.
    pub fn set_switch_mtu(self, bytes: u32) {
        self.state().switch_mtu.store(bytes, Relaxed);
        self.fabric.shared().changed();
    }

    /// Without ARP no RoCE address resolves between this port and another. The port stays up, and QPs that are
    /// connected carry on.
    pub fn set_arp(self, answers: bool) {
        self.state().ignores_arp.store(!answers, Relaxed);
    }

    /// Makes every call of a verb on this port's device take this long, in all processes. A change also
    /// reaches the calls that are waiting.
    pub fn set_cost(self, verb: Verb, cost: Duration) {
        self.costs().by_verb[verb as usize].store(cost);
    }

    /// Adds a cost by size to each registration on this port's device.
    pub fn set_registration_cost_per_gib(self, cost: Duration) {
        self.costs().per_gib.store(cost);
    }

    pub fn gid(self, index: usize) -> Option<Gid> {
        self.state().gid(index)
    }

    /// Changes an entry, with an event. QPs that used the old entry fall silent.
    pub fn set_gid(self, index: usize, gid: Option<Gid>) {
        sysfs::set_gid(&self.fabric.sysfs(), self.device, self.number, index, gid)
            .expect("cannot update sysfs");
        self.state().set_gid(index, gid);
        self.raise_event(EVENT_GID_CHANGE);
    }

    /// Adds an entry as Linux does, at the first empty index to which no QP still refers. Returns that index.
    pub fn add_gid(self, gid: Gid) -> usize {
        let is_free =
            |&index: &usize| self.gid(index).is_none() && self.state().gid_users(index).load(Relaxed) == 0;
        let index = (0..GID_TABLE_LEN).find(is_free).expect("the GID table is full");
        self.set_gid(index, Some(gid));
        index
    }

    /// It lasts until the entry is next changed.
    pub fn set_gid_fault(self, index: usize, fault: GidFault) {
        let is_hidden = matches!(fault, GidFault::Foreign | GidFault::ForeignAndRefused);
        let shown = self.gid(index).filter(|_| !is_hidden);
        sysfs::set_gid(&self.fabric.sysfs(), self.device, self.number, index, shown)
            .expect("cannot update sysfs");
        self.state().set_gid_fault(index, fault);
        self.fabric.shared().changed();
    }

    /// Gives this port's interface an `arp_ignore` of 0, in the imitation of `/proc` beside that of `/sys`, and has it
    /// answer for `other`. Addresses of `other` then resolve, but what is sent to them is lost. False mends that.
    pub fn answer_arp_for(self, other: Link, answers: bool) {
        sysfs::set_arp_ignore(&self.fabric.sysfs(), self.device, self.number, (!answers).into())
            .expect("cannot update procfs");
        other.state().is_misresolved.store(answers, Relaxed);
        self.fabric.shared().changed();
    }

    /// Kills the whole device for good: an event, all its QPs in error, and `EIO` for new objects.
    pub fn kill_device(self) {
        self.set_fatal(true);
        self.raise_event(EVENT_DEVICE_FATAL);
    }

    /// The steps of a reset of this port's device.
    pub fn reset(self, style: ResetStyle) -> Reset<'a> {
        Reset { link: self, style }
    }

    /// Sends a port event of any number, known or not, and changes nothing else.
    pub fn raise_event(self, kind: u16) {
        self.fabric.shared().announce(Event { port: self.id, kind });
    }

    pub(crate) fn set_fatal(self, is_fatal: bool) {
        for link in self.fabric.links().filter(|link| link.device.name == self.device.name) {
            link.state().fatal.store(is_fatal, Relaxed);
        }
        self.fabric.shared().changed();
    }

    pub(crate) fn fabric(self) -> &'a Fabric {
        self.fabric
    }

    pub(crate) fn device(self) -> &'a Device {
        self.device
    }

    pub(crate) fn reset_state(self) -> &'a ResetState {
        &self.first_port().reset
    }

    fn costs(&self) -> &Costs {
        &self.first_port().costs
    }

    fn first_port(self) -> &'a PortState {
        &self.fabric.shared().ports[self.id + 1 - usize::from(self.number)]
    }

    fn state(&self) -> &PortState {
        &self.fabric.shared().ports[self.id]
    }
}
