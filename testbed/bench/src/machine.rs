//! Describes what a measure ran on.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::options::Options;
use crate::results::Machine;

/// Where a measure runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Softverbs,
    /// Two processes on RDMA devices: the guest's, or real ones.
    Rdma,
}

impl Place {
    pub fn name(self) -> &'static str {
        match self {
            Self::Softverbs => "softverbs",
            Self::Rdma => "rdma",
        }
    }
}

pub fn describe(place: Place, options: &Options) -> Result<Machine> {
    let (verbs, is_emulated) = match place {
        Place::Softverbs => ("softverbs".into(), true),
        Place::Rdma => devices(options),
    };
    let date = Command::new("date").args(["-u", "+%F"]).output().context("cannot run date")?.stdout;
    let mut settings = nccl_variables();
    // These tell of the machine, and change no figure.
    settings.retain(|setting| {
        !["NCCL_SOCKET_IFNAME=", "NCCL_KEEL_QUERY_DIR="].iter().any(|name| setting.starts_with(name))
    });
    Ok(Machine {
        processor: field("/proc/cpuinfo", "model name").unwrap_or_else(|_| env::consts::ARCH.into()),
        // Not `available_parallelism`: some measures pin this process to one core.
        cores: fs::read_to_string("/proc/cpuinfo")?
            .lines()
            .filter(|line| line.starts_with("processor"))
            .count(),
        memory_gib: kibibytes("/proc/meminfo", "MemTotal")?.div_ceil(1 << 20),
        kernel: fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().into(),
        verbs,
        is_emulated,
        date: String::from_utf8(date)?.trim().into(),
        settings,
    })
}

/// What the devices are, and whether they are software.
fn devices(options: &Options) -> (String, bool) {
    let first = options.device.iter().chain(&options.rails).flat_map(|list| list.split([',', ':'])).next();
    let name = first.unwrap_or_default();
    let folder = Path::new("/sys/class/infiniband").join(name);
    // Only a software device sits on a parent network interface.
    let is_software = folder.join("parent").exists();
    let board = fs::read_to_string(folder.join("board_id")).unwrap_or_default();
    let kind = if is_software { "Soft-RoCE".into() } else { format!("{name} {}", board.trim()) };
    let hosts = if options.peer.is_some() { "two hosts" } else { "one host" };
    (format!("{}, {hosts}", kind.trim()), is_software)
}

/// As `NAME=VALUE`.
pub fn nccl_variables() -> Vec<String> {
    let all = env::vars_os().map(|(name, value)| format!("{}={}", name.display(), value.display()));
    let mut variables: Vec<_> = all.filter(|variable| variable.starts_with("NCCL_")).collect();
    variables.sort();
    variables
}

/// The value of a `name: value` line in a file of `/proc`.
fn field(path: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let found = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name);
    Ok(found.with_context(|| format!("{path} has no {name}"))?.1.trim().into())
}

pub fn kibibytes(path: &str, name: &str) -> Result<u64> {
    Ok(field(path, name)?.trim_end_matches(" kB").parse()?)
}
