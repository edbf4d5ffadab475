//! This host's RDMA ports as sysfs has them, which needs no job and opens no device.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use keel::config::Config;
use keel::device::Survey;

use crate::doctor::sysfs::read;

const CLASS: &str = "class/infiniband";
/// The port's data counters count words of this many bytes.
const WORD_BYTES: u64 = 4;

#[derive(Default)]
pub struct Port {
    pub is_up: bool,
    pub speed_mbps: Option<u64>,
    /// Sent and received, by all users of the port.
    pub bytes: Option<[u64; 2]>,
}

/// Where sysfs is. If the kernel has no RDMA, an emulated libibverbs may have a tree of its own.
pub fn sysfs_root() -> PathBuf {
    let kernel = PathBuf::from("/sys");
    let emulated = || Some(Survey::take(&Arc::new(Config::from_env_quietly().ok()?)).ok()?.root);
    if kernel.join(CLASS).exists() { kernel } else { emulated().unwrap_or(kernel) }
}

/// By the names that the plugin gives them. Of virtual functions, which may be hundreds, only those `is_in_use`.
pub fn list(root: &Path, is_in_use: impl Fn(&str) -> bool) -> Vec<(String, Port)> {
    let entries = |dir: PathBuf| {
        let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
        fs::read_dir(dir).into_iter().flatten().flatten().map(named)
    };
    let mut ports = Vec::new();
    for (device, dir) in entries(root.join(CLASS)) {
        let is_virtual = dir.join("device/physfn").exists();
        for (number, port) in entries(dir.join("ports")) {
            let name = if number == "1" { device.clone() } else { format!("{device}_p{number}") };
            if !is_virtual || is_in_use(&name) {
                ports.push((name, describe(&port)));
            }
        }
    }
    ports
}

fn describe(dir: &Path) -> Port {
    let bytes = |counter| Some(read(dir, counter).parse::<u64>().ok()?.saturating_mul(WORD_BYTES));
    // As in `400 Gb/sec (4X NDR)`.
    let gbps = read(dir, "rate").split(' ').next().and_then(|gbps| gbps.parse::<f64>().ok());
    Port {
        is_up: read(dir, "state").contains("ACTIVE"),
        speed_mbps: gbps.map(|gbps| (gbps * 1e3) as u64),
        bytes: bytes("counters/port_xmit_data").zip(bytes("counters/port_rcv_data")).map(Into::into),
    }
}
