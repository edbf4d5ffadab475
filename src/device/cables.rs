//! Which of the host's interfaces share a cable with an RDMA NIC.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::sysfs::{DeviceDir, names_in, read};

/// `ARPHRD_INFINIBAND`, the type of an IPoIB interface.
const IPOIB: &str = "32";

/// Those of the host's `addresses`, each with its interface, that share no cable with the `devices`. `rdma` has the
/// addresses in their GID tables.
pub(super) fn addresses_apart(
    addresses: &[(String, IpAddr)],
    rdma: &[IpAddr],
    devices: &[&DeviceDir],
) -> Vec<IpAddr> {
    let Some(net) = devices.first().map(|device| device.root().join("class/net")) else { return Vec::new() };
    let with_gids = addresses.iter().filter(|(_, address)| rdma.contains(address));
    let rdma_interfaces: BTreeSet<_> = with_gids.flat_map(|(name, _)| with_lower(&net, name)).collect();
    let functions: Vec<_> = devices.iter().filter_map(|device| physical_function(&device.path())).collect();
    let is_rdma = |name: &String| {
        rdma_interfaces.contains(name)
            || read(net.join(name).join("type")).is_some_and(|kind| kind == IPOIB)
            || physical_function(&net.join(name)).is_some_and(|function| functions.contains(&function))
    };
    let apart = addresses.iter().filter(|(name, _)| !with_lower(&net, name).iter().any(is_rdma));
    apart.map(|&(_, address)| address).collect()
}

/// An interface and all that it is stacked on, as a VLAN, a bond or a bridge is.
fn with_lower(net: &Path, name: &str) -> BTreeSet<String> {
    // A label such as `eth0:1` names an address of `eth0`.
    let (mut found, mut next) = (BTreeSet::new(), Vec::from_iter(name.split(':').next().map(str::to_owned)));
    while let Some(name) = next.pop() {
        let entries = names_in(net.join(&name));
        if found.insert(name) {
            next.extend(entries.iter().filter_map(|entry| Some(entry.strip_prefix("lower_")?.to_owned())));
        }
    }
    found
}

/// The PCI function behind an interface or an RDMA device. A virtual function uses its parent's cable.
fn physical_function(dir: &Path) -> Option<PathBuf> {
    fs::canonicalize(dir.join("device/physfn")).or_else(|_| fs::canonicalize(dir.join("device"))).ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::super::sysfs::tests::write;
    use super::*;

    #[test]
    fn an_interface_is_traced_to_its_cable() {
        let sys = tempfile::tempdir().unwrap();
        let sys = sys.path();
        let link = |from: &str, name: &str, function: &str| {
            [from, function].iter().for_each(|dir| fs::create_dir_all(sys.join(dir)).unwrap());
            symlink(sys.join(function), sys.join(from).join(name)).unwrap();
        };
        link("class/infiniband/mlx5_2", "device", "pci/vf");
        link("pci/vf", "physfn", "pci/pf");
        link("class/net/pf", "device", "pci/pf");
        link("class/net/mgmt", "device", "pci/other");
        for lower in [
            "bond/lower_pf",
            "vlan/lower_bond",
            "mgmt.5/lower_mgmt",
            "roce.7/lower_roce",
            "roce.8/lower_roce",
        ] {
            write(sys, &format!("class/net/{lower}"), "");
        }
        write(sys, "class/net/ib0/type", "32\n");
        write(sys, "class/net/mgmt/type", "1\n");

        let names = ["lo", "mgmt", "mgmt.5", "roce.7", "roce.8", "pf", "pf:1", "vlan", "ib0"];
        let ip = |number: u8| IpAddr::from([10, 0, 0, number]);
        let addresses: Vec<_> =
            names.iter().zip(0..).map(|(&name, number)| (name.to_owned(), ip(number))).collect();
        let device = DeviceDir::new(&sys.join("class/infiniband/mlx5_2"));
        assert_eq!(addresses_apart(&addresses, &[ip(3)], &[&device]), [0, 1, 2].map(ip));
    }
}
