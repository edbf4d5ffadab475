//! Sets up the emulated machine, starts the ranks, and ends the job when the first one fails.

use std::os::unix::fs::symlink;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ValueEnum;
use keel_driver::build_dir;
use keel_rig::in_guest;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use softverbs_control::{FABRIC_VARIABLE, Fabric, PeerMemory, Placement, Topology};

use crate::options::{Memory, Options};
use crate::step::Step;
use crate::{nccl, rendezvous};

/// The names under which NCCL and RCCL open what the stand-in replaces.
const STANDIN_NAMES: [&str; 4] =
    [nccl::STANDIN, "libamdhip64.so.5", "librocm_smi64.so.1", "libhsa-runtime64.so"];
/// NCCL's variables, unless they are set.
const DEFAULTS: [(&str, &str); 4] = [
    ("NCCL_DEBUG", "WARN"),
    // It listens on a fixed port.
    ("NCCL_RAS_ENABLE", "0"),
    // The stand-in implements neither.
    ("NCCL_CUMEM_HOST_ENABLE", "0"),
    ("NCCL_PAT_ENABLE", "0"),
];
const POLL: Duration = Duration::from_millis(10);

/// The ranks that have not ended, each with its number. Dropping it kills them.
struct Ranks(Vec<(usize, Child)>);

pub fn run(options: &Options) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the stand-in for CUDA runs only on x86-64");
    if let Some(rank) =
        options.steps.iter().filter_map(|step| step.rank).find(|&rank| rank >= options.ranks())
    {
        bail!("a step is for rank {rank}, but the job has {} ranks", options.ranks());
    }
    let library = library(options)?;
    let fabric = fabric(options)?;
    let gpus = fabric.topology().gpus.len();
    ensure!(usize::from(options.gpus) <= gpus, "this machine has {gpus} GPUs");
    let folder = tempfile::tempdir()?;
    let standin = build_dir().join("libkeel_standin.so");
    ensure!(standin.exists(), "{} is missing: run `make test-programs`", standin.display());
    for name in STANDIN_NAMES {
        symlink(&standin, folder.path().join(name))?;
    }
    // Each allocation has a descriptor.
    let (_, max_descriptors) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, max_descriptors, max_descriptors)?;

    let mut ranks = Ranks(Vec::new());
    for rank in 0..options.ranks() {
        ranks.0.push((rank, command(options, &library, &fabric, folder.path(), rank)?.spawn()?));
    }
    ranks.wait(options, folder.path())
}

fn library(options: &Options) -> Result<PathBuf> {
    if let Some(library) = &options.library {
        return library.canonicalize().with_context(|| library.display().to_string());
    }
    let (script, release) =
        if options.rccl { ("fetch-rccl", None) } else { ("fetch-nccl", Some(&options.nccl)) };
    let script = build_dir().join("../../testbed").join(script);
    let output = Command::new(&script).args(release).stderr(Stdio::inherit()).output();
    let output = output.with_context(|| script.display().to_string())?;
    ensure!(output.status.success(), "{} failed", script.display());
    Ok(String::from_utf8(output.stdout)?.trim_end().into())
}

/// In the guest it only describes the GPUs and their PCI tree.
fn fabric(options: &Options) -> Result<Fabric> {
    if options.machine.is_none() && env::var_os(FABRIC_VARIABLE).is_some() {
        return Topology::from_environment().map(Fabric::join).map_err(|error| anyhow!(error));
    }
    let topology = match options.machine.as_deref().unwrap_or("hgx") {
        "default" => Topology::default(),
        name => Topology::named(name).with_context(|| {
            format!("{name} is none of softverbs' machines: default, or {}", Topology::MACHINES.join(", "))
        })?,
    };
    let fabric =
        topology.peer_memory(if options.rccl { PeerMemory::Amd } else { PeerMemory::Nvidia }).start();
    // A CPU's copy may store a line's flag before its data, which LL128 forbids. Keeping the order is slow.
    let is_without_ll128 =
        ["Simple", "LL", "^LL128"].contains(&env::var("NCCL_PROTO").as_deref().unwrap_or(""));
    if !is_without_ll128 && !options.rccl {
        fabric.set_placement(Placement::FlagsLast, 0);
    }
    Ok(fabric)
}

fn command(
    options: &Options,
    library: &Path,
    fabric: &Fabric,
    folder: &Path,
    rank: usize,
) -> Result<Command> {
    let selects_net = options.net != "environment";
    let mut search_path = vec![folder.to_owned()];
    search_path.extend(selects_net.then(build_dir));
    search_path.extend((!in_guest()).then(softverbs_control::library_dir));
    search_path.extend(env::var_os("LD_LIBRARY_PATH").iter().flat_map(env::split_paths));

    let mut command = Command::new(env::current_exe()?);
    if options.rccl {
        // RCCL needs the newer C library that lies beside it, and its loader. A rank's children must not see them.
        let runtime = library.parent().context("the library has no folder")?;
        let search_path = env::join_paths([&runtime.to_owned()].into_iter().chain(&search_path))?;
        command = Command::new(runtime.join("ld-linux-x86-64.so.2"));
        command.arg("--library-path").arg(search_path).arg(env::current_exe()?);
    }
    let memory = if in_guest() { Memory::Plain } else { options.memory };
    let gpus: Vec<_> = fabric.topology().gpus.iter().map(|gpu| gpu.bus_id()).collect();
    command
        .args(env::args_os().skip(1))
        .envs(DEFAULTS.into_iter().filter(|(name, _)| env::var_os(name).is_none()))
        .envs(rendezvous::variables(folder, rank))
        .env("LD_LIBRARY_PATH", env::join_paths(search_path)?)
        .env(FABRIC_VARIABLE, fabric.topology().encode())
        .env(nccl::LIBRARY_VARIABLE, library)
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("NCCL_HOSTID", format!("host{}", rank / usize::from(options.gpus)))
        .env("NCCL_KEEL_QUERY_DIR", env::var_os("NCCL_KEEL_QUERY_DIR").unwrap_or(folder.into()))
        .env("STANDIN_GPUS", gpus.join(","))
        .env("STANDIN_SYSFS", fabric.sysfs())
        .env("STANDIN_SOFTVERBS", (!in_guest()).to_string())
        .env("STANDIN_MEMORY", memory.to_possible_value().expect("no kind is hidden").get_name())
        .env("STANDIN_SM", options.sm.to_string())
        .env("STANDIN_GDR", (!options.no_gdr).to_string())
        .env("STANDIN_DMABUF", options.dma_buf.to_string());
    if selects_net {
        let plugin = if options.net == "keel" { "keel" } else { "none" };
        command.env("NCCL_NET", &options.net).env("NCCL_NET_PLUGIN", plugin);
    }
    for step in steps_of(options, rank) {
        if let Step::Env { assignment } = step {
            let assignment = assignment.join(",");
            let (name, value) = assignment.split_once('=').context("the step env needs NAME=VALUE")?;
            command.env(name, value);
        }
    }
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
    Ok(command)
}

fn steps_of(options: &Options, rank: usize) -> impl Iterator<Item = &Step> {
    options.steps.iter().filter(move |scheduled| scheduled.is_for(rank)).map(|scheduled| &scheduled.step)
}

impl Ranks {
    fn wait(&mut self, options: &Options, folder: &Path) -> Result<()> {
        let deadline = Instant::now() + Duration::from_secs(options.timeout);
        while !self.0.is_empty() {
            ensure!(Instant::now() < deadline, "it still ran after {} s", options.timeout);
            thread::sleep(POLL);
            for index in (0..self.0.len()).rev() {
                let Some(status) = self.0[index].1.try_wait()? else { continue };
                let (rank, _) = self.0.remove(index);
                let was_meant_to_die = steps_of(options, rank).any(|step| matches!(step, Step::Kill { .. }));
                if !(status.success() || was_meant_to_die && status.signal() == Some(libc::SIGKILL)) {
                    bail!("rank {rank} ended with {status}");
                }
                rendezvous::mark_ended(folder, rank)?;
            }
        }
        Ok(())
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for (_, child) in &mut self.0 {
            child.kill().and_then(|()| child.wait()).ok();
        }
    }
}
