//! Finding the ports that Keel may use, and putting them in order.

use std::path::PathBuf;
use std::sync::Arc;

use log::warn;

use super::diagnosis::{self, Reason};
use super::gpu::GpuOrdering;
use super::nic::{Candidate, Nic};
use super::sysfs::{self, DeviceDir};
use super::topo_file::TopoFile;
use super::topology::PciLocation;
use super::{Conventions, DataDirect};
use crate::config::Config;
use crate::error::{Result, error};
use crate::verbs::{Context, Library, Listed, Pd};

/// The most ports that NCCL is offered. Further ones only serve failover.
const MAX_PHYSICAL: usize = 32;
/// The most ports that Keel uses. A set of them is one word in a message, so raising it changes the protocol.
pub const MAX_NICS: usize = 64;

pub(super) struct Discovered {
    pub config: Arc<Config>,
    pub nics: Vec<Arc<Nic>>,
    /// How many of the NICs, from the first on, NCCL sees.
    pub physical: usize,
    pub peer_memory: bool,
    pub gpu_ordering: GpuOrdering,
}

/// The devices and ports that verbs and sysfs show, usable or not.
pub struct Survey {
    config: Arc<Config>,
    /// Where sysfs is mounted.
    pub root: PathBuf,
    found: Vec<Candidate>,
    /// Every port, allowed or not.
    seen: Vec<(String, u8)>,
    /// Devices that are allowed but broken, with the reason.
    faults: Vec<Reason>,
    /// Ports that are excluded or of no use, with the reason.
    passed_over: Vec<Reason>,
    /// `config` has NCCL's reading of `NCCL_IB_HCA`, in place of Keel's.
    is_verbatim: bool,
    /// Or the warning of why it is ignored.
    topo_file: Result<TopoFile, String>,
}

const EXCLUDED: &str = "excluded by NCCL_IB_HCA; correct or unset it";

impl Survey {
    /// Lists and opens the devices. Fails only if libibverbs cannot be loaded, or cannot list.
    pub fn take(config: &Arc<Config>) -> Result<Self> {
        let survey = Self::take_once(config)?;
        // Keel makes sense of lists that NCCL does not. Where that leaves nothing, NCCL's reading keeps the job running.
        let hca = config.nccl_hca();
        if survey.has_active_port() || hca == config.hca {
            return Ok(survey);
        }
        let verbatim = Self::take_once(&Arc::new(Config { hca, ..Config::clone(config) }))?;
        Ok(if verbatim.has_active_port() { Self { is_verbatim: true, ..verbatim } } else { survey })
    }

    fn take_once(config: &Arc<Config>) -> Result<Self> {
        require_spare_descriptors()?;
        let listed = Library::open(config.verbs_lib.as_deref())?.devices();
        require_spare_descriptors()?;
        let listed = match listed {
            Ok(listed) => listed,
            // The kernel has no verbs at all, and sysfs tells what is missing.
            Err(cause) if cause.raw_os_error() == Some(libc::ENOSYS) => Vec::new(),
            Err(cause) => {
                return Err(error!(
                    System,
                    "libibverbs cannot list devices: {cause}. Try `ibv_devices` where the job runs"
                ));
            }
        };
        let mut survey = Self {
            config: config.clone(),
            root: listed.first().map_or("/sys".into(), |device| DeviceDir::new(&device.sysfs).root()),
            found: Vec::new(),
            seen: Vec::new(),
            faults: Vec::new(),
            passed_over: Vec::new(),
            is_verbatim: false,
            topo_file: TopoFile::load(config.topo_file.as_deref()),
        };
        for device in &listed {
            survey.add_device(device);
        }
        for name in sysfs::device_names(&survey.root) {
            if listed.iter().all(|device| device.name != name) {
                survey.add_fault(&name, diagnosis::why_unlisted(&survey.root, "/dev".as_ref(), &name));
            }
        }
        Ok(survey)
    }

    /// A sentence for each way in which allowed devices are broken.
    pub fn faults(&self) -> Vec<String> {
        diagnosis::group_by_reason(&self.faults)
    }

    /// A sentence for each reason that ports are left out.
    pub fn passed_over(&self) -> Vec<String> {
        diagnosis::group_by_reason(&self.passed_over)
    }

    /// Why no port is usable, in sentences. `None` if one is.
    pub fn obstacles(&self) -> Option<Vec<String>> {
        if self.has_active_port() {
            return None;
        }
        let down = self.found.iter().map(|down| {
            let reason = format!(
                "no active port ({}); {}",
                down.state.state,
                diagnosis::port_down_advice(down.link_layer)
            );
            Reason { device: format!("{}:{}", down.context.name, down.port), text: reason }
        });
        let reasons: Vec<_> =
            self.faults.iter().cloned().chain(down).chain(self.passed_over.clone()).collect();
        Some(if reasons.is_empty() {
            vec![diagnosis::NO_DEVICE.into()]
        } else {
            diagnosis::group_by_reason(&reasons)
        })
    }

    /// The entries of `NCCL_IB_HCA` that probably do not do what was meant.
    pub fn filter_warnings(&self) -> Vec<String> {
        if let Some(text) = self.config.given.get("NCCL_IB_HCA").filter(|_| self.is_verbatim) {
            return vec![format!(
                "NCCL_IB_HCA={text:?} leaves no port, so it is read as NCCL reads it; correct or unset it"
            )];
        }
        let ports: Vec<_> = self.seen.iter().map(|(name, port)| (name.as_str(), *port)).collect();
        let hca = self.config.hca.as_ref().filter(|_| !ports.is_empty());
        let warnings = hca.into_iter().flat_map(|hca| hca.review(&ports));
        warnings.map(|warning| format!("NCCL_IB_HCA: {warning}")).collect()
    }

    /// Why NCCL's topology file is ignored.
    pub fn topo_file_warning(&self) -> Option<&str> {
        self.topo_file.as_ref().err().map(String::as_str)
    }

    fn has_active_port(&self) -> bool {
        self.found.iter().any(|candidate| candidate.state.active)
    }

    fn allows(&self, name: &str, port: u8) -> bool {
        self.config.hca.as_ref().is_none_or(|hca| hca.matches_port(name, port))
    }

    /// Records a device that cannot be opened. Its ports are unknown, so the filter is asked about port 1.
    fn add_fault(&mut self, name: &str, reason: String) {
        self.seen.push((name.into(), 1));
        match self.allows(name, 1) {
            true => self.faults.push(Reason { device: name.into(), text: reason }),
            false => self.passed_over.push(Reason { device: name.into(), text: EXCLUDED.into() }),
        }
    }

    fn add_device(&mut self, device: &Listed) {
        let context = match &device.context {
            Ok(context) => context,
            Err(cause) => {
                let dir = DeviceDir::new(&device.sysfs);
                let reason = diagnosis::why_unopened(&dir.root(), "/dev".as_ref(), &device.name, cause);
                return self.add_fault(&device.name, reason);
            }
        };
        let (mut dma_buf, mut data_direct) = (None, None);
        for port in 1..=context.ports {
            self.seen.push((device.name.clone(), port));
            let label = format!("{}:{port}", device.name);
            if !self.allows(&device.name, port) {
                self.passed_over.push(Reason { device: label, text: EXCLUDED.into() });
                continue;
            }
            let state = match context.query_port(port) {
                Ok(state) => state,
                Err(cause) => {
                    self.faults.push(Reason {
                        device: label,
                        text: format!("cannot be queried ({cause}); look in dmesg"),
                    });
                    continue;
                }
            };
            let Some(link_layer) = state.link_layer.filter(|_| !device.iwarp) else {
                self.passed_over.push(Reason {
                    device: label,
                    text: "neither InfiniBand nor RoCE; use its vendor's plugin".into(),
                });
                continue;
            };
            let dir = DeviceDir::new(&device.sysfs);
            let dma_buf =
                *dma_buf.get_or_insert_with(|| Pd::new(context).is_ok_and(|pd| pd.supports_dma_buf()));
            let data_direct = data_direct.get_or_insert_with(|| self.data_direct_function(context)).clone();
            let location = self.described(dir.location());
            self.found.push(Candidate {
                context: context.clone(),
                port,
                state,
                link_layer,
                dma_buf,
                dir,
                location,
                data_direct,
            });
        }
    }

    fn described(&self, location: PciLocation) -> PciLocation {
        match &self.topo_file {
            Ok(file) => location.described_by(file, self.config.merge_vfs),
            Err(_) => location,
        }
    }

    fn data_direct_function(&self, context: &Arc<Context>) -> Option<PciLocation> {
        let path = (self.config.data_direct > 0).then(|| context.data_direct_path())??;
        let works = Pd::new(context).is_ok_and(|pd| pd.supports_data_direct());
        works.then(|| self.described(sysfs::function_at(&self.root.join(path))))
    }

    /// Logs the warnings, and numbers the usable ports.
    pub(super) fn finish(self, conventions: Conventions) -> Result<Discovered> {
        let warnings = self.filter_warnings();
        if !warnings.is_empty() {
            crate::config::warn_once("NCCL_IB_HCA", warnings.join(". "));
        }
        if let Some(obstacles) = self.obstacles() {
            return Err(error!(System, "no usable RDMA device. {}", obstacles.join(". ")));
        }
        if let Some(warning) = self.topo_file_warning() {
            crate::config::warn_once("NCCL_TOPO_FILE", warning);
        }
        if !self.faults.is_empty() {
            warn!("some RDMA devices are not usable. {}", self.faults().join(". "));
        }
        let Self { config, root, found, .. } = self;
        let offers = |candidate| with_and_without_data_direct(candidate, &config, conventions.data_direct);
        let mut found: Vec<_> = found.into_iter().flat_map(offers).collect();
        let active = found.iter().filter(|candidate| candidate.state.active).count();
        if active > MAX_PHYSICAL {
            warn!(
                "NCCL is offered only the first {MAX_PHYSICAL} of {active} active ports; choose with NCCL_IB_HCA"
            );
        }
        if config.device_pci_order
            && (!conventions.keeps_verbs_order || config.is_set("NCCL_IB_DEVICE_PCI_ORDER"))
        {
            found.sort_by_cached_key(|candidate| {
                let (id, name) = (candidate.location.pci_id(), &candidate.context.name);
                (id.is_none(), id, name.len(), name.clone())
            });
        }
        found.sort_by_key(|candidate| !candidate.state.active);
        let nics = found
            .into_iter()
            .take(MAX_NICS)
            .enumerate()
            .map(|(index, found)| Nic::new(index, found, &config, conventions));
        let nics = nics.map(Arc::new).collect();
        Ok(Discovered {
            gpu_ordering: GpuOrdering::detect(&config, &root),
            config,
            nics,
            physical: active.min(MAX_PHYSICAL),
            peer_memory: sysfs::has_peer_memory(&root),
        })
    }
}

/// The one or two NICs that a port becomes.
fn with_and_without_data_direct(port: Candidate, config: &Config, convention: DataDirect) -> Vec<Candidate> {
    if port.data_direct.is_none() || convention == DataDirect::AsSet && config.data_direct == 1 {
        return vec![port];
    }
    let (context, dir, location) =
        (port.context.clone(), DeviceDir::new(&port.dir.path()), port.location.clone());
    let without = Candidate { context, dir, location, data_direct: None, ..port };
    if convention == DataDirect::Never { vec![without] } else { vec![without, port] }
}

/// Fails without a few free descriptors. NICs would then seem broken, and the job would start on what was left.
fn require_spare_descriptors() -> Result<()> {
    let four = std::io::pipe().and_then(|_first_two| std::io::pipe());
    four.map(drop).map_err(|cause| error!(System, "cannot open the NICs: {cause}; raise `ulimit -n`"))
}
