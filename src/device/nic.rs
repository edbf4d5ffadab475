//! One port of an RDMA device.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::blocks::{ControlBlock, Exposure, Pools};
use super::gid::{GidTable, Pin};
use super::sysfs::{Bond, DeviceDir};
use super::topology::PciLocation;
use super::{Conventions, diagnosis, gid, netns};
use crate::config::{Config, warn_once};
use crate::error::{Cause, Error, Kind, Result, error};
use crate::sys::descriptors::has_spare_descriptor;
use crate::sys::interface::Interfaces;
use crate::verbs::{Access, Address, Caps, Context, Gid, LinkLayer, Pd, PinnedPages, Port};

/// The longest message of a port that reports no limit. Every known NIC takes this much.
const DEFAULT_MAX_MESSAGE: u32 = 1 << 30;

/// An allowed port, before the NICs are numbered.
pub(super) struct Candidate {
    pub context: Arc<Context>,
    pub port: u8,
    pub state: Port,
    pub link_layer: LinkLayer,
    pub dma_buf: bool,
    pub dir: DeviceDir,
    pub location: PciLocation,
    /// Its data-direct function, if it has one and is to use it.
    pub data_direct: Option<PciLocation>,
}

pub struct Nic {
    /// The position in [`super::Devices::nics`].
    pub index: usize,
    /// The device's name, with `_p2` and so on for ports after the first, and `_dma` for data-direct.
    pub name: String,
    pub context: Arc<Context>,
    pub port: u8,
    pub link_layer: LinkLayer,
    pub caps: Caps,
    pub max_message: u32,
    /// The links of its bond, or 1 if the port is not one.
    pub bond_members: usize,
    /// Mbit/s at discovery, over all the members of a bond.
    pub speed: u32,
    pub numa_node: Option<u32>,
    pub adaptive_routing: bool,
    pub dma_buf: bool,
    /// It reaches dma-bufs through an mlx5 data-direct function.
    pub data_direct: bool,
    /// The PCI function through which it reaches GPU memory.
    pub(super) location: PciLocation,
    /// The PCI function that the verbs device belongs to.
    pub(super) function: PciLocation,
    /// `IBV_ACCESS_RELAXED_ORDERING` or nothing, which is added to a user buffer's access flags.
    pub(crate) ordering: Access,
    pub(super) dir: DeviceDir,
    takes_flow_labels: bool,
    config: Arc<Config>,
    conventions: Conventions,
    /// A warning for each variable whose value the port could not follow.
    fallbacks: Mutex<BTreeMap<&'static str, String>>,
    cache: Mutex<PortCache>,
    pkey_index: AtomicU16,
    pd: Mutex<Weak<Pd>>,
    control: Pools,
    empty_write_target: Mutex<Weak<PinnedPages>>,
}

/// What queries and events have shown of a port. No query runs under its lock.
struct PortCache {
    /// Those that the settings allow, best first. There is at least one.
    addresses: Result<Vec<Address>>,
    /// The last GID that was the best.
    last_gid: Option<[u8; 16]>,
    /// The last LID that was not 0.
    lid: u16,
    /// The link's speed at discovery, and when the port was last active. One that is down reports any speed.
    first_speed: u32,
    active_speed: u32,
    /// The GID table, also of a port that is down.
    gids: GidTable,
    /// Numbers the queries as they begin, and the events.
    last_number: u64,
    /// The number of the one that `addresses` come from, so that an older answer cannot overwrite it.
    source: u64,
}

impl PortCache {
    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }
}

impl Nic {
    pub(super) fn new(
        index: usize,
        candidate: Candidate,
        config: &Arc<Config>,
        conventions: Conventions,
    ) -> Self {
        let Candidate { context, port, state, link_layer, dma_buf, dir, location, data_direct } = candidate;
        let name = if port == 1 { context.name.clone() } else { format!("{}_p{port}", context.name) };
        let name = if data_direct.is_some() { name + "_dma" } else { name };
        let gids = context.gids(port, &state, |index| dir.is_roce_v2(port, index));
        let bond = gids.iter().find_map(|gid| dir.bond(port, gid.index));
        let effective = config.query_port_speed.then(|| context.effective_speed(port)).flatten();
        let nic = Self {
            index,
            cache: Mutex::new(PortCache {
                addresses: Err(error!(Internal, "it has not been queried")),
                last_gid: None,
                lid: state.lid,
                first_speed: state.speed,
                active_speed: state.speed,
                gids: GidTable::of_port(&name, config),
                last_number: 0,
                source: 0,
            }),
            name,
            port,
            link_layer,
            caps: context.caps,
            max_message: if state.max_message == 0 { DEFAULT_MAX_MESSAGE } else { state.max_message },
            bond_members: bond.as_ref().map_or(1, |bond| bond.members),
            takes_flow_labels: bond.as_ref().is_none_or(|bond| bond.hashes_ports),
            speed: speed(state.speed, effective, bond),
            numa_node: location.numa_node,
            adaptive_routing: config.adaptive_routing.unwrap_or(link_layer == LinkLayer::InfiniBand),
            dma_buf,
            context,
            data_direct: data_direct.is_some(),
            location: data_direct.unwrap_or_else(|| location.clone()),
            function: location,
            ordering: if config.pci_relaxed_ordering { Access::RELAXED_ORDERING } else { Access::LOCAL_READ },
            dir,
            config: config.clone(),
            conventions,
            fallbacks: Mutex::default(),
            pkey_index: config.pkey.into(),
            pd: Mutex::default(),
            empty_write_target: Mutex::default(),
            control: Pools::default(),
        };
        nic.refresh();
        if let Err(error) = nic.address() {
            log::log!(if state.active { log::Level::Warn } else { log::Level::Info }, "{error}");
        }
        nic
    }

    /// The best address as of the last refresh or event, or why the NIC cannot be used now.
    pub fn address(&self) -> Result<Address> {
        let best = self.addresses().map(|mut all| all.swap_remove(0));
        best.map_err(|error| error.context(format_args!("{self} is not usable")))
    }

    /// Every address that the settings allow, best first, and at least one. The error does not name the NIC.
    pub fn addresses(&self) -> Result<Vec<Address>> {
        self.cache.lock().addresses.clone()
    }

    /// The network interface that has one of its RoCE addresses, if sysfs tells.
    pub fn interface_of(&self, address: &Address) -> Option<String> {
        self.dir.gid_interface(self.port, address.gid_index).ok()?
    }

    /// What its QPs take for this flow label. With one, the bond's hash picks a QP's member, and a hash that ignores ports
    /// would pick the same for all. With 0 the driver deals the members out in turn.
    pub(crate) fn flow_label(&self, label: u16) -> u16 {
        if self.takes_flow_labels { label } else { 0 }
    }

    /// It can block.
    pub(crate) fn link_errors(&self) -> Option<u64> {
        self.dir.link_errors(self.port)
    }

    /// The entry of the partition table for new QPs, as of the last refresh.
    pub fn pkey_index(&self) -> u16 {
        self.pkey_index.load(Relaxed)
    }

    /// A warning for each setting that the port has not followed, and what it took instead.
    pub fn fallbacks(&self) -> Vec<String> {
        self.fallbacks.lock().values().cloned().collect()
    }

    fn note_fallback(&self, variable: &'static str, warning: fmt::Arguments) {
        let warning = format!("{self}: {warning}");
        let is_new = self.fallbacks.lock().insert(variable, warning.clone()).is_none();
        if is_new {
            warn_once(variable, warning);
        }
    }

    fn note_empty_entry(&self, variable: &'static str) {
        let text = self.config.ignored_by_nccl(variable).unwrap_or_default();
        self.note_fallback(
            variable,
            format_args!("{variable}={text:?} names an empty entry, so it is ignored, as NCCL ignores it; correct or unset it"),
        );
    }

    /// The IP addresses in its GID table.
    pub(super) fn gid_addresses(&self) -> Vec<IpAddr> {
        let is_roce = self.link_layer == LinkLayer::Ethernet;
        self.cache.lock().gids.all().filter(|_| is_roce).map(|entry| gid::ip(&entry)).collect()
    }

    /// Why the GID in use may not reach the peers.
    pub fn gid_warning(&self) -> Option<String> {
        let address = self.address().ok().filter(|_| self.link_layer == LinkLayer::Ethernet)?;
        let table = self.cache.lock().gids.clone();
        let chosen = table.all().find(|gid| gid.index == address.gid_index)?;
        table.routing_warning(&chosen, &self.config).map(|warning| format!("{self}: {warning}"))
    }

    /// Queries the port and its tables again, which can block for a minute. True if [`Nic::addresses`] have changed.
    pub fn refresh(&self) -> bool {
        let mut cache = self.cache.lock();
        let (number, last_gid, mut table) = (cache.next_number(), cache.last_gid, cache.gids.clone());
        drop(cache);
        let state = self.context.query_port(self.port);
        let gids = state.as_ref().ok().and_then(|state| self.query_gids(state));
        let is_roce = self.link_layer == LinkLayer::Ethernet;
        let (is_fresh, interfaces) = (gids.is_some(), is_roce.then(|| Interfaces::list().ok()).flatten());
        if let Some(gids) = gids {
            table.update(gids, &self.config, |entry| {
                netns::ownership(&self.dir, self.port, entry, interfaces.as_ref()?)
            });
        }
        let addresses = match &state {
            Err(cause) => Err(error!(PortDown, "its port cannot be queried ({cause}); look in dmesg")),
            Ok(state) if !state.active => Err(self.inactive(state.state)),
            Ok(state) => self.choose_addresses(state, (&table, is_fresh), interfaces.as_ref(), last_gid),
        };
        let addresses = addresses.map_err(|error| {
            // To NCCL a port of this host is no remote error.
            let kind = if error.cause() == Cause::PortDown { Kind::System } else { error.kind() };
            error.with_kind(kind)
        });

        let mut cache = self.cache.lock();
        if number < cache.source {
            return false;
        }
        cache.source = number;
        if let Ok(Port { lid: lid @ 1.., .. }) = state {
            cache.lid = lid;
        }
        if let Ok(Port { active: true, speed, .. }) = state {
            cache.active_speed = speed;
        }
        if is_fresh {
            table.save_pin(&self.name);
            cache.gids = table;
        }
        if let Ok(addresses) = &addresses {
            cache.last_gid = Some(addresses[0].gid);
        }
        std::mem::replace(&mut cache.addresses, addresses.clone()) != addresses
    }

    /// Takes the port for down, as an event has said, until a refresh that begins later finds otherwise.
    pub(crate) fn note_port_error(&self) {
        let mut cache = self.cache.lock();
        cache.source = cache.next_number();
        if cache.addresses.is_ok() {
            cache.addresses = Err(self.inactive("down"));
        }
    }

    fn inactive(&self, state: &str) -> Error {
        error!(System, "its port is {state}; {}", diagnosis::port_down_advice(self.link_layer))
    }

    /// The GID table, or `None` if it cannot be read for lack of a descriptor.
    fn query_gids(&self, state: &Port) -> Option<Vec<Gid>> {
        (has_spare_descriptor() || !self.context.reads_gids_from_files(self.port, state))
            .then(|| self.context.gids(self.port, state, |index| self.dir.is_roce_v2(self.port, index)))
    }

    /// The addresses of an active port.
    fn choose_addresses(
        &self,
        state: &Port,
        (table, is_fresh): (&GidTable, bool),
        interfaces: Option<&Interfaces>,
        last_gid: Option<[u8; 16]>,
    ) -> Result<Vec<Address>> {
        let link_layer = self.link_layer;
        // What cannot be read for lack of a descriptor has not changed, as far as anyone can tell.
        let before = self.addresses().unwrap_or_default();
        if before.is_empty() || self.config.pkey_value.is_some() && has_spare_descriptor() {
            self.find_pkey(state)?;
        }
        if !is_fresh && !before.is_empty() {
            return Ok(before);
        }
        let chosen = table.choose(link_layer, &self.config, last_gid)?;
        let roce = link_layer == LinkLayer::Ethernet;
        if roce {
            self.warn_of_gid(table, &chosen[0], last_gid);
        }
        let prefix_len = |entry: &Gid| match interfaces {
            Some(interfaces) => interfaces.with(gid::ip(entry))?.prefix_len(),
            None => before.iter().find(|before| before.gid == entry.raw)?.prefix_len,
        };
        let address = |entry: &Gid| Address {
            link_layer,
            lid: state.lid,
            gid: entry.raw,
            gid_index: entry.index,
            roce_v2: roce && entry.roce_v2,
            needs_grh: state.needs_grh,
            mtu: state.mtu,
            prefix_len: prefix_len(entry),
        };
        Ok(chosen.iter().map(address).collect())
    }

    /// Warns of a setting that the best RoCE GID does not follow, or follows to its harm.
    fn warn_of_gid(&self, table: &GidTable, best: &Gid, last_gid: Option<[u8; 16]>) {
        const PIN: &str = "NCCL_IB_GID_INDEX";
        match table.pin() {
            Pin::Nothing if self.config.gid_index.is_some() => self.note_empty_entry(PIN),
            Pin::Foreign(entry) => self.note_fallback(
                PIN,
                format_args!(
                    "{PIN} picks {}, which belongs to another network namespace, so it uses {}; unset it",
                    gid::describe(&entry),
                    gid::describe(best)
                ),
            ),
            Pin::Nothing | Pin::Follows(_) => {}
        }
        if last_gid != Some(best.raw)
            && let Some(warning) = table.routing_warning(best, &self.config)
        {
            let variable = if let Pin::Follows(_) = table.pin() { PIN } else { "NCCL_IB_ADDR_RANGE" };
            match last_gid {
                None => warn_once(variable, format_args!("{self}: {warning}")),
                Some(_) => log::warn!("{self}: {warning}"),
            }
        }
    }

    /// Looks up the P_Key index. The subnet manager gives each port its own table, and may change it.
    fn find_pkey(&self, state: &Port) -> Result<()> {
        let index = self.pkey_by_value(state)?.unwrap_or_else(|| self.pkey_by_index());
        self.pkey_index.store(index, Relaxed);
        Ok(())
    }

    fn pkey_by_index(&self) -> u16 {
        const VARIABLE: &str = "NCCL_IB_PKEY";
        let index = self.config.pkey;
        if index == 0
            || self.config.ignored_by_nccl(VARIABLE).is_none()
            || self.context.has_pkey_at(self.port, index)
        {
            return index;
        }
        self.note_empty_entry(VARIABLE);
        0
    }

    /// The entry that `NCCL_IB_PKEY_VALUE` names, or `None` where `NCCL_IB_PKEY` applies.
    fn pkey_by_value(&self, state: &Port) -> Result<Option<u16>> {
        const VARIABLE: &str = "NCCL_IB_PKEY_VALUE";
        let Some(pkey) = self.config.pkey_value else { return Ok(None) };
        if !self.conventions.reads_pkey_value && self.config.is_set("NCCL_IB_PKEY") {
            self.note_fallback(
                VARIABLE,
                format_args!("{VARIABLE} gives way to NCCL_IB_PKEY, except under NCCL 2.32 and later; unset one of them"),
            );
            return Ok(None);
        }
        let is_binding = self.conventions.reads_pkey_value && self.config.ignored_by_nccl(VARIABLE).is_none();
        match self.context.pkey_index(self.port, state, pkey) {
            Ok(Some(index)) => Ok(Some(index)),
            Ok(None) | Err(_) if !is_binding => {
                self.note_fallback(
                    VARIABLE,
                    format_args!(
                        "{VARIABLE}={pkey:#06x} is not in its partition table, so NCCL_IB_PKEY applies, as in an NCCL \
                         that ignores the value; unset it, or check the subnet manager's partitions"
                    ),
                );
                Ok(None)
            }
            Ok(None) => Err(error!(
                InvalidUsage,
                "NCCL_IB_PKEY_VALUE={pkey:#06x} is not in its partition table; check the subnet manager's \
                 partitions, or leave the port out with NCCL_IB_HCA"
            )),
            Err(cause) => {
                Err(error!(PortDown, "its partition table cannot be read ({cause}); look in dmesg"))
            }
        }
    }

    /// An address at which the NIC can reach itself as of the last refresh, even if its port is down or `before` is gone.
    pub fn loopback_address(&self, before: &Address) -> Address {
        let cache = self.cache.lock();
        let similarity =
            |gid: &Gid| (gid.raw == before.gid, gid.roce_v2 == before.roce_v2, gid.index == before.gid_index);
        cache.gids.usable().max_by_key(similarity).map_or(before.clone(), |gid| Address {
            lid: if cache.lid == 0 { before.lid } else { cache.lid },
            gid: gid.raw,
            gid_index: gid.index,
            ..before.clone()
        })
    }

    /// The NIC's protection domain. Only its users keep it alive, so an idle process holds none.
    pub fn pd(&self) -> Result<Arc<Pd>> {
        let mut shared = self.pd.lock();
        if let Some(pd) = shared.upgrade().filter(|pd| !pd.is_lost()) {
            return Ok(pd);
        }
        Pd::new(&self.context).inspect(|pd| *shared = Arc::downgrade(pd))
    }

    pub fn control_block(&self, exposure: Exposure) -> Result<ControlBlock> {
        self.control.take(exposure, || self.pd())
    }

    /// The page at which peers aim their empty writes, as some adapters check the key even of those. Every peer gets
    /// that key, so it opens nothing else. Connections share the page, and it goes with the last of them.
    pub(crate) fn empty_write_target(&self) -> Result<Arc<PinnedPages>> {
        let shared = self.empty_write_target.lock().upgrade();
        if let Some(shared) = shared.filter(|page| !page.mr().is_lost()) {
            return Ok(shared);
        }
        // Registering can block, so the lock is not held. A race only makes a second page.
        let page = Arc::new(PinnedPages::new(
            &self.pd()?,
            ControlBlock::LEN,
            Access::LOCAL_WRITE | Access::REMOTE_WRITE,
        )?);
        *self.empty_write_target.lock() = Arc::downgrade(&page);
        Ok(page)
    }

    /// [`Nic::speed`], unless the link has since come up at another rate.
    pub(crate) fn current_speed(&self) -> u32 {
        let PortCache { first_speed, active_speed, .. } = *self.cache.lock();
        if active_speed == first_speed {
            self.speed
        } else {
            active_speed.saturating_mul(self.bond_members as u32)
        }
    }

    /// Orders the NICs of a host in the same way whichever of them are up.
    pub(crate) fn pci_order(&self) -> impl Ord {
        let (id, name) = (self.location.pci_id(), &self.context.name);
        (id.is_none(), id, name.len(), name, self.port)
    }

    /// A distance for ranking only: 0 for a port of the same device, and more the farther apart.
    pub fn pci_distance(&self, other: &Self) -> u32 {
        self.location.distance(&other.location)
    }

    /// Whether a GPU reaches `other` as directly as it reaches this NIC.
    pub fn shares_pcie_switch(&self, other: &Self) -> bool {
        let is_one_function =
            Arc::ptr_eq(&self.context, &other.context) && self.data_direct == other.data_direct;
        // Data-direct needs a flush, for which NCCL asks only if its own choice has it.
        is_one_function
            || self.location.shares_switch(&other.location) && (self.data_direct || !other.data_direct)
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.name)
    }
}

/// A port's speed. On a bond some drivers report one member's and some the sum, so the members' own figures come first.
fn speed(link: u32, effective: Option<u32>, bond: Option<Bond>) -> u32 {
    match bond {
        Some(Bond { speed: sum @ 1.., .. }) => sum,
        Some(Bond { members, .. }) => effective.unwrap_or(link.saturating_mul(members as u32)),
        None => effective.unwrap_or(link),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bond_is_summed_once() {
        let bond = |speed| Some(Bond { members: 2, speed, hashes_ports: true });
        assert_eq!(speed(100, None, None), 100);
        assert_eq!(speed(100, Some(80), None), 80);
        assert_eq!(speed(100, None, bond(200)), 200);
        assert_eq!(speed(200, None, bond(200)), 200);
        assert_eq!(speed(100, None, bond(0)), 200);
        assert_eq!(speed(100, Some(200), bond(0)), 200);
    }
}
