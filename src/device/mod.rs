//! The host's NICs, the devices that NCCL sees, and the memory registered with them.

mod arp;
mod blocks;
mod cables;
mod cache;
mod conventions;
mod diagnosis;
mod discovery;
mod gid;
mod gpu;
mod intern;
mod netns;
mod nic;
mod offer;
mod ranges;
mod reopen;
mod sysfs;
mod topo_file;
mod topology;

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;

pub use self::arp::ArpFlux;
pub use self::blocks::{ControlBlock, Exposure};
use self::cache::Cache;
pub use self::cache::{MemoryKind, Registration, Request, Rights};
pub(crate) use self::conventions::{AcrossNuma, Conventions, DataDirect, LineSize, MixedCards};
pub use self::discovery::{MAX_NICS, Survey};
pub(crate) use self::gid::MAX_ADDRESSES;
pub use self::nic::Nic;
pub use self::offer::{Device, MAX_MEMBERS};
pub(crate) use self::reopen::reopen;
use crate::config::Config;
use crate::error::{Result, error};
use crate::sys::interface;
use crate::verbs::Context;

/// The process's NICs, and the devices that NCCL makes of them.
pub struct Devices {
    config: Arc<Config>,
    nics: Vec<Arc<Nic>>,
    contexts: Vec<Arc<Context>>,
    /// One device for each of the first `physical` NICs, then the fused ones.
    offered: RwLock<Vec<Arc<Device>>>,
    physical: usize,
    /// What [`Devices::cards`] returns.
    cards: OnceLock<Vec<i32>>,
    cache: Arc<Cache>,
    pub(crate) ll128_lines: LineSize,
}

impl Devices {
    /// Finds the NICs. Fails if there is no usable device, and says why.
    pub fn discover(config: &Arc<Config>) -> Result<Self> {
        Self::of(Survey::take(config)?)
    }

    pub fn of(survey: Survey) -> Result<Self> {
        Self::following(survey, Conventions::default())
    }

    pub(crate) fn following(survey: Survey, conventions: Conventions) -> Result<Self> {
        let discovery::Discovered { config, nics, physical, peer_memory, gpu_ordering } =
            survey.finish(conventions)?;
        let offered = offer::physical(&nics[..physical], &config, peer_memory);
        let mut contexts: Vec<Arc<Context>> = Vec::new();
        for nic in &nics {
            if !contexts.iter().any(|context| Arc::ptr_eq(context, &nic.context)) {
                contexts.push(nic.context.clone());
            }
        }
        let cache = Cache::new(peer_memory, nics.iter().any(|nic| nic.dma_buf), gpu_ordering);
        Ok(Self {
            config,
            nics,
            contexts,
            offered: RwLock::new(offered),
            physical,
            cards: OnceLock::new(),
            cache,
            ll128_lines: conventions.ll128_lines,
        })
    }

    /// Every allowed port: first those behind the physical devices, then those that only stand by.
    pub fn nics(&self) -> &[Arc<Nic>] {
        &self.nics
    }

    /// This host's addresses whose interfaces share no cable with any of [`Self::nics`].
    pub(crate) fn addresses_apart(&self) -> Vec<IpAddr> {
        let rdma: Vec<_> = self.nics.iter().flat_map(|nic| nic.gid_addresses()).collect();
        let dirs: Vec<_> = self.nics.iter().map(|nic| &nic.dir).collect();
        cables::addresses_apart(&interface::named_addresses(), &rdma, &dirs)
    }

    /// For each of [`Self::nics`], another interface that may answer ARP for it.
    pub fn arp_flux(&self) -> Vec<Option<ArpFlux>> {
        arp::survey(&self.nics)
    }

    /// Why NCCL is told no plane ids, although `NCCL_IB_HCA` has some.
    pub fn plane_warning(&self) -> Option<String> {
        offer::plane_warning(&self.nics[..self.physical], &self.config)
    }

    /// The open devices, each once, for polling their events.
    pub fn contexts(&self) -> &[Arc<Context>] {
        &self.contexts
    }

    /// How many devices NCCL sees, fused ones included.
    pub fn count(&self) -> usize {
        self.offered.read().len()
    }

    pub fn get(&self, dev: i32) -> Result<Arc<Device>> {
        let offered = self.offered.read();
        let device = usize::try_from(dev).ok().and_then(|dev| offered.get(dev)).cloned();
        device.ok_or_else(|| {
            error!(InvalidArgument, "device {dev} is out of range: use 0 to {}", offered.len() - 1)
        })
    }

    /// Appends a device made of these physical ones, and returns its number.
    pub fn fuse(&self, members: &[i32]) -> Result<usize> {
        self.fuse_spanning(members, false)
    }

    /// As [`Devices::fuse`], but they may be on different NUMA nodes if `across_numa`.
    pub(crate) fn fuse_spanning(&self, members: &[i32], across_numa: bool) -> Result<usize> {
        let mut offered = self.offered.write();
        let fused = offer::fuse(&offered[..self.physical], members, self.config.merge_nics, across_numa)?;
        offered.push(Arc::new(fused));
        Ok(offered.len() - 1)
    }

    /// Whether a physical device is neither one of these nor in a fusion across NUMA nodes.
    pub(crate) fn has_nics_besides(&self, members: &[i32]) -> bool {
        let offered = self.offered.read();
        let spanning =
            offered.iter().filter(|device| offer::spans_numa(device.members.iter().map(|nic| nic.numa_node)));
        let taken: Vec<_> = spanning.flat_map(|device| &device.members).map(|nic| nic.index as i32).collect();
        (0..self.physical as i32).any(|number| !members.contains(&number) && !taken.contains(&number))
    }

    /// Fails if NCCL, from 2.27, would find no path to a fusion of these physical devices.
    pub(crate) fn require_pci(&self, members: &[i32]) -> Result<()> {
        offer::require_pci(&self.offered.read()[..self.physical], members)
    }

    /// The devices' numbers for a caller that wants one device for each dual-port card. The first call fuses the ports.
    pub(crate) fn cards(&self, mixed: MixedCards) -> &[i32] {
        self.cards.get_or_init(|| {
            let groups = offer::port_pairs(&self.offered.read()[..self.physical]);
            let is_mixed = groups.iter().any(|group| group.len() == 1);
            if !self.config.merge_nics || is_mixed && mixed == MixedCards::KeepPortsApart {
                return (0..self.physical as i32).collect();
            }
            let fuse = |group: Vec<i32>| match group.len() {
                1 => group,
                _ => self.fuse(&group).map_or(group, |fused| vec![fused as i32]),
            };
            groups.into_iter().flat_map(fuse).collect()
        })
    }

    /// Finds or makes the region for a buffer. No NIC sees it until [`Registration::on`].
    #[inline]
    pub fn register(&self, request: Request) -> Result<Registration> {
        self.cache.register(request)
    }
}
