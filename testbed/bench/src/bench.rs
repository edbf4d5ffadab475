//! What a measure is given: the contenders, and clusters to start their workers on.

use std::env;

use anyhow::{Context, Result, bail};
use keel_rig::fabric::{Fabric, Fault, Nic};
use keel_rig::process::Process;
use keel_rig::{Cluster, RemoteHost, Side};
use softverbs_control::Topology;

use crate::contender::Transport;
use crate::machine;
use crate::options::Options;

pub struct Bench<'a> {
    pub options: &'a Options,
    pub transports: Vec<Transport>,
    pub has_perftest: bool,
}

/// The sender's and the receiver's device, or a list to fuse. They may be real, so they take no faults.
struct Devices {
    names: [String; 2],
    softverbs: Option<softverbs_control::Fabric>,
}

impl Fabric for Devices {
    fn name(&self, nic: Nic) -> String {
        self.names[nic.side as usize].clone()
    }

    fn softverbs(&self) -> Option<&softverbs_control::Fabric> {
        self.softverbs.as_ref()
    }

    fn set(&self, _: &[(Nic, Fault)], _: bool) -> Result<()> {
        bail!("the benchmark leaves its devices as they are")
    }
}

/// A new softverbs fabric of one device.
pub fn softverbs() -> Cluster {
    softverbs_of(1)
}

/// A new softverbs fabric of this many devices, which a worker fuses.
pub fn softverbs_of(devices: usize) -> Cluster {
    let softverbs = Some(Topology::infiniband(devices).start());
    let list = (0..devices).map(|index| format!("soft{index}")).collect::<Vec<_>>().join(",");
    Cluster::on(Box::new(Devices { names: [list.clone(), list], softverbs }), None)
}

impl Bench<'_> {
    /// The devices of `--device` and `--peer-device`.
    pub fn single_rail(&self) -> Result<Cluster> {
        self.on_devices(&self.options.device, &self.options.peer_device).context("it needs --device")
    }

    /// The devices of `--rails` and `--peer-rails`.
    pub fn fused_rails(&self) -> Result<Cluster> {
        self.on_devices(&self.options.rails, &self.options.peer_rails).context("it needs --rails")
    }

    fn on_devices(&self, near: &Option<String>, far: &Option<String>) -> Option<Cluster> {
        let names = [near.clone()?, far.clone().or(near.clone())?];
        let remote = self
            .options
            .peer
            .clone()
            .map(|name| RemoteHost { shell: self.options.remote_shell.clone(), name });
        Some(Cluster::on(Box::new(Devices { names, softverbs: None }), remote))
    }
}

/// A worker, under `wrapper` if that is not empty. The sender is side A.
pub fn start_worker(
    cluster: &Cluster,
    side: Side,
    transport: &Transport,
    wrapper: &[&str],
) -> Result<Process> {
    let inherited = machine::nccl_variables();
    let mut own = if cluster.softverbs().is_some() { cluster.environment() } else { Vec::new() };
    own.push(("NCCL_IB_HCA", format!("={}", cluster.name(Nic { side, rail: 0 }))));
    own.extend(transport.predates_fusion().then(|| ("NCCL_IB_MERGE_NICS", "0".into())));
    let mut variables: Vec<_> = inherited.iter().filter_map(|variable| variable.split_once('=')).collect();
    variables.extend(own.iter().map(|(name, value)| (*name, value.as_str())));
    let [program, library] =
        [&env::current_exe()?, &transport.library].map(|path| path.display().to_string());
    Process::start(
        cluster.command(side, &variables, &[wrapper, &[&program, "worker", &library]].concat()),
        None,
    )
}
