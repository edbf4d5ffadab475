//! What sysfs tells about the host and its RDMA devices.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};

use parking_lot::RwLock;

use super::topology::PciLocation;

const PEER_MEMORY_MODULES: [&str; 6] = [
    "module/nvidia_peermem",
    "kernel/mm/memory_peers/nv_mem",
    "kernel/mm/memory_peers/nv_mem_nc",
    "kernel/mm/memory_peers/amdkfd",
    "kernel/memory_peers/amdkfd",
    "memory_peers/amdkfd",
];
const LINK_ERROR_COUNTERS: [&str; 3] = ["symbol_error", "port_rcv_errors", "link_error_recovery"];
const AMD_GPU_DRIVER: &str = "class/kfd/kfd";

/// `ROOT/class/infiniband/NAME`. The name may change at a reset.
pub(super) struct DeviceDir(RwLock<PathBuf>);

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Bond {
    /// The links that carry traffic at the same time.
    pub members: usize,
    /// Their sum in Mbit/s, or 0 if they do not tell.
    pub speed: u32,
    /// Its transmit hash takes the UDP ports in.
    pub hashes_ports: bool,
}

impl DeviceDir {
    pub fn new(path: &Path) -> Self {
        Self(RwLock::new(path.into()))
    }

    pub fn move_to(&self, path: &Path) {
        *self.0.write() = path.into();
    }

    pub fn root(&self) -> PathBuf {
        self.path().ancestors().nth(3).unwrap_or("/sys".as_ref()).into()
    }

    pub fn path(&self) -> PathBuf {
        self.0.read().clone()
    }

    pub fn location(&self) -> PciLocation {
        let dir = self.path();
        let resolved = fs::canonicalize(dir.join("device")).or_else(|_| fs::canonicalize(&dir));
        let numa_node = read(dir.join("device/numa_node")).and_then(|node| node.parse().ok());
        PciLocation::new(&resolved.unwrap_or(dir).to_string_lossy(), numa_node)
    }

    pub fn is_roce_v2(&self, port: u8, gid_index: u8) -> bool {
        self.gid_attribute(port, "types", gid_index).is_some_and(|kind| kind.ends_with("v2"))
    }

    /// The name of a GID's interface. `None` if sysfs hides the entry, as it may another network namespace's.
    pub fn gid_interface(&self, port: u8, gid_index: u8) -> io::Result<Option<String>> {
        match fs::read_to_string(self.path().join(format!("ports/{port}/gid_attrs/ndevs/{gid_index}"))) {
            Ok(name) => Ok(Some(name.trim().to_owned())),
            Err(cause)
                if matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) =>
            {
                Err(cause)
            }
            Err(_) => Ok(None),
        }
    }

    /// The bond that this GID's interface is, if the RDMA device spreads its traffic over it.
    pub fn bond(&self, port: u8, gid_index: u8) -> Option<Bond> {
        let net = self.root().join("class/net");
        let bonding = net.join(self.gid_attribute(port, "ndevs", gid_index)?).join("bonding");
        let slaves = read(bonding.join("slaves"))?;
        if read(bonding.join("mode")).is_some_and(|mode| mode.starts_with("active-backup")) {
            return None;
        }
        // Without hardware aggregation each slave keeps an RDMA device of its own, which counts for itself.
        let is_ours = |slave: &PathBuf| {
            let devices = names_in(slave.join("device/infiniband"));
            devices.is_empty() || devices.iter().any(|device| self.path().ends_with(device))
        };
        let members: Vec<_> =
            slaves.split_whitespace().map(|slave| net.join(slave)).filter(is_ours).collect();
        let speeds = members.iter().filter_map(|member| read(member.join("speed"))?.parse::<i32>().ok());
        let speed = speeds.filter_map(|speed| speed.try_into().ok()).fold(0, u32::saturating_add);
        let hashes_ports =
            read(bonding.join("xmit_hash_policy")).is_some_and(|policy| policy.contains("3+4"));
        (members.len() > 1).then_some(Bond { members: members.len(), speed, hashes_ports })
    }

    /// The sum of the counters that a bad cable raises, if the port has any. On mlx5 each read is a firmware command.
    pub fn link_errors(&self, port: u8) -> Option<u64> {
        let counters = self.path().join(format!("ports/{port}/counters"));
        let counts = LINK_ERROR_COUNTERS.iter().filter_map(|name| read(counters.join(name))?.parse().ok());
        counts.reduce(u64::saturating_add)
    }

    fn gid_attribute(&self, port: u8, attribute: &str, gid_index: u8) -> Option<String> {
        read(self.path().join(format!("ports/{port}/gid_attrs/{attribute}/{gid_index}")))
    }
}

/// The place of the PCI function with this directory.
pub(super) fn function_at(dir: &Path) -> PciLocation {
    let numa_node = read(dir.join("numa_node")).and_then(|node| node.parse().ok());
    PciLocation::new(&fs::canonicalize(dir).unwrap_or_else(|_| dir.into()).to_string_lossy(), numa_node)
}

pub(super) fn device_names(root: &Path) -> Vec<String> {
    names_in(root.join("class/infiniband"))
}

/// The name of a device's node, such as `uverbs0`.
pub(super) fn verbs_node(root: &Path, device: &str) -> Option<String> {
    let class = root.join("class/infiniband_verbs");
    names_in(&class)
        .into_iter()
        .find(|node| read(class.join(node).join("ibdev")).is_some_and(|name| name == device))
}

/// Whether `ibv_reg_mr` takes GPU memory.
pub(super) fn has_peer_memory(root: &Path) -> bool {
    // Newer AMD drivers leave no mark in sysfs. They register whenever the kernel offers the interface.
    let kernel_offers_it = || {
        fs::File::open("/proc/kallsyms").is_ok_and(|symbols| {
            let mut lines = BufReader::new(symbols).lines().map_while(Result::ok);
            lines.any(|line| line.contains("ib_register_peer_memory_client"))
        })
    };
    PEER_MEMORY_MODULES.iter().any(|module| root.join(module).join("version").exists())
        || root.join(AMD_GPU_DRIVER).exists() && kernel_offers_it()
}

/// Whether the kernel has ROCm's driver.
pub(super) fn has_amd_gpu_driver(root: &Path) -> bool {
    let marks = PEER_MEMORY_MODULES.into_iter().filter(|module| module.ends_with("amdkfd"));
    marks.chain([AMD_GPU_DRIVER]).any(|mark| root.join(mark).exists())
}

pub(super) fn read(path: PathBuf) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

pub(super) fn names_in(dir: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn write(root: &Path, path: &str, text: &str) {
        let path = root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    #[test]
    fn a_bond_counts_only_the_links_that_this_device_drives() {
        let sys = tempfile::tempdir().unwrap();
        let sys = sys.path();
        let bond = || DeviceDir::new(&sys.join("class/infiniband/mlx5_0")).bond(1, 0);
        write(sys, "class/infiniband/mlx5_0/ports/1/gid_attrs/ndevs/0", "bond0\n");
        assert_eq!(bond(), None);

        write(sys, "class/net/bond0/bonding/slaves", "eth0 eth1\n");
        write(sys, "class/net/eth0/device/infiniband/mlx5_0/node_type", "");
        write(sys, "class/net/eth0/speed", "200000\n");
        write(sys, "class/net/eth1/speed", "200000\n");
        assert_eq!(bond(), Some(Bond { members: 2, speed: 400_000, hashes_ports: false }));
        write(sys, "class/net/bond0/bonding/xmit_hash_policy", "layer3+4 1\n");
        write(sys, "class/net/eth1/speed", "-1\n");
        assert_eq!(bond(), Some(Bond { members: 2, speed: 200_000, hashes_ports: true }));

        write(sys, "class/net/bond0/bonding/mode", "active-backup 1\n");
        assert_eq!(bond(), None);
        write(sys, "class/net/bond0/bonding/mode", "802.3ad 4\n");
        write(sys, "class/net/eth1/device/infiniband/mlx5_1/node_type", "");
        assert_eq!(bond(), None);
    }

    #[test]
    fn peer_memory_is_claimed_only_with_a_module() {
        for module in ["module/nvidia_peermem/version", "kernel/mm/memory_peers/amdkfd/version"] {
            let sys = tempfile::tempdir().unwrap();
            assert!(!has_peer_memory(sys.path()));
            write(sys.path(), module, "1\n");
            assert!(has_peer_memory(sys.path()));
        }
    }
}
