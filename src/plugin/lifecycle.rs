//! `init`, `finalize` and the device list.

use std::collections::HashMap;
use std::env;
use std::net::SocketAddr;
use std::sync::Arc;

use super::instance::Instance;
use super::process;
use crate::config::{Config, MAX_SESSIONS};
use crate::control::interfaces::allowed_addresses;
use crate::device::{AcrossNuma, Conventions, Device, Devices, MixedCards, Survey};
use crate::error::{Result, error};
use crate::handle::{Handle, Kind, SLOT_BITS};

const _: () = assert!(MAX_SESSIONS == 1 << SLOT_BITS);

#[derive(Default)]
pub(super) struct Lifecycle {
    setup: Option<Setup>,
    /// The contexts, each with its traffic class. Tables before v11 have no `finalize`, and share the null one for
    /// good.
    contexts: HashMap<Handle, Option<u8>>,
}

/// What lives from the first `init` to the last `finalize`. Fused devices must go with it: NCCL counts whatever it
/// finds after that as physical.
struct Setup {
    config: Arc<Config>,
    devices: Arc<Devices>,
    addresses: Vec<SocketAddr>,
    /// The threads and sockets. They start on first use, since NCCL also initialises plugins that it then does not use.
    instance: Option<Arc<Instance>>,
}

/// `init` for the tables without contexts. It may be repeated.
pub fn init(conventions: Conventions) -> Result<()> {
    process().lifecycle.lock().open(Handle::NULL, None, conventions)
}

pub fn init_context(traffic_class: Option<u8>, conventions: Conventions) -> Result<Handle> {
    let context = Handle::unique(Kind::Context);
    process().lifecycle.lock().open(context, traffic_class, conventions).map(|()| context)
}

/// Ends a context, and with the last one the plugin. Some releases of NCCL pass null after a failed `init`.
pub fn finalize(context: Handle) -> Result<()> {
    if context.is_null() {
        return Ok(());
    }
    let mut lifecycle = process().lifecycle.lock();
    lifecycle.contexts.remove(&context).ok_or_else(|| stale_context(context))?;
    let instance = lifecycle.instance();
    let last = if lifecycle.contexts.is_empty() { lifecycle.setup.take() } else { None };
    // Sessions tell the application that they have ended, and it may call back.
    drop(lifecycle);
    if let Some(instance) = instance {
        instance.reap_context(context);
        if last.is_some() {
            instance.stop();
        }
    }
    Ok(())
}

pub fn device_count() -> Result<usize> {
    Ok(devices()?.count())
}

pub fn device(dev: i32) -> Result<Arc<Device>> {
    devices()?.get(dev)
}

pub fn fuse(members: &[i32], across_numa: AcrossNuma) -> Result<usize> {
    let devices = devices()?;
    let across_numa = match across_numa {
        AcrossNuma::Never => false,
        AcrossNuma::IfForced => is_forced(&devices, members),
        AcrossNuma::IfForcedOrNicsRemain => is_forced(&devices, members) || devices.has_nics_besides(members),
        AcrossNuma::Always => true,
    };
    devices.fuse_spanning(members, across_numa)
}

fn is_forced(devices: &Devices, members: &[i32]) -> bool {
    let forced = env::var("NCCL_NET_FORCE_MERGE").unwrap_or_default();
    let is_named =
        |device: Arc<Device>| forced.split([';', ',', ':']).any(|word| word == device.members[0].name);
    members.iter().all(|&member| devices.get(member).is_ok_and(is_named))
}

/// Declines a fusion that would leave NCCL without a path, so that it goes on unfused. A forced one is only warned of:
/// declining it would end the job, and `NCCL_TOPO_FILE` may give its members a place.
pub fn check_fusion_on_pci(members: &[i32]) -> Result<()> {
    let devices = devices()?;
    let Err(error) = devices.require_pci(members) else { return Ok(()) };
    if !is_forced(&devices, members) {
        return Err(error);
    }
    log::warn!(
        "NCCL_NET_FORCE_MERGE names NICs that are not on PCI: unless NCCL_TOPO_FILE places them, unset it"
    );
    Ok(())
}

/// How many devices there are with each card's two ports fused.
pub fn card_count(mixed: MixedCards) -> Result<usize> {
    Ok(devices()?.cards(mixed).len())
}

/// The number of the device that stands for one of those cards.
pub fn device_of_card(card: i32, mixed: MixedCards) -> Result<i32> {
    let devices = devices()?;
    let cards = devices.cards(mixed);
    let device = usize::try_from(card).ok().and_then(|card| cards.get(card)).copied();
    device
        .ok_or_else(|| error!(InvalidArgument, "device {card} is out of range: use 0 to {}", cards.len() - 1))
}

fn devices() -> Result<Arc<Devices>> {
    Ok(process().lifecycle.lock().setup()?.devices.clone())
}

/// The instance if it has been started.
pub(super) fn running_instance() -> Option<Arc<Instance>> {
    process().lifecycle.lock().instance()
}

pub(super) fn config() -> Option<Arc<Config>> {
    Some(process().lifecycle.lock().setup.as_ref()?.config.clone())
}

pub(super) struct Resolved {
    pub instance: Arc<Instance>,
    pub device: Arc<Device>,
    /// The context's traffic class.
    pub traffic_class: Option<u8>,
}

/// Looks up what a `listen` or `connect` needs. The first call starts the instance.
pub(super) fn resolve(context: Handle, dev: i32) -> Result<Resolved> {
    let mut lifecycle = process().lifecycle.lock();
    let traffic_class = lifecycle.contexts.get(&context).copied();
    let Setup { config, devices, addresses, instance } = lifecycle.setup()?;
    let traffic_class =
        traffic_class.or(context.is_null().then_some(None)).ok_or_else(|| stale_context(context))?;
    let device = devices.get(dev)?;
    let instance = match instance {
        Some(instance) => instance,
        None => instance.insert(Instance::start(config, devices, addresses.clone(), &process().globals)?),
    };
    Ok(Resolved { instance: instance.clone(), device, traffic_class })
}

impl Lifecycle {
    fn open(&mut self, context: Handle, traffic_class: Option<u8>, conventions: Conventions) -> Result<()> {
        if self.setup.is_none() {
            self.setup = Some(
                Setup::new(conventions)
                    .map_err(|error| error.context("Keel cannot be used in this process"))?,
            );
        }
        self.contexts.insert(context, traffic_class);
        Ok(())
    }

    fn setup(&mut self) -> Result<&mut Setup> {
        let missing = || {
            error!(InvalidUsage, "the plugin is not initialised: init failed, was not called, or was undone")
        };
        self.setup.as_mut().ok_or_else(missing)
    }

    fn instance(&self) -> Option<Arc<Instance>> {
        self.setup.as_ref()?.instance.clone()
    }
}

impl Setup {
    fn new(conventions: Conventions) -> Result<Self> {
        let config = Arc::new(Config::from_env()?);
        process().globals.monitor.totals.faults.begin();
        let devices = Arc::new(Devices::following(Survey::take(&config)?, conventions)?);
        let addresses = allowed_addresses(&config)?;
        let nics = devices.nics().iter().take(devices.count());
        let nics: Vec<_> = nics.map(|nic| format!("[{}]{nic}/{}", nic.index, nic.link_layer)).collect();
        log::info!(
            "version {}, using {}; control on {}",
            env!("CARGO_PKG_VERSION"),
            nics.join(" "),
            addresses[0].ip()
        );
        Ok(Self { config, devices, addresses, instance: None })
    }
}

fn stale_context(context: Handle) -> crate::error::Error {
    error!(InvalidArgument, "context {context} is stale: it was already finalized, or never made")
}
