//! Why a device cannot be used, and what to do about it.

use std::fs::File;
use std::io;
use std::path::Path;

use super::sysfs;
use crate::verbs::LinkLayer;

pub(super) const NO_DEVICE: &str = "The kernel has none (/sys/class/infiniband is empty): load the NIC's RDMA driver, \
                                    such as mlx5_ib, or give the container an RDMA device";
const NO_NODE: &str = "no device node in /dev/infiniband; pass that directory into the container (Docker: --device \
                       /dev/infiniband; Kubernetes: an RDMA device plugin), or start udev";

/// Why libibverbs does not list a device that the kernel has.
pub(super) fn why_unlisted(sys: &Path, dev: &Path, name: &str) -> String {
    match sysfs::verbs_node(sys, name) {
        None => "the kernel has no verbs interface for it, so no node in /dev/infiniband; run `modprobe ib_uverbs`",
        Some(node) if !dev.join("infiniband").join(&node).exists() => NO_NODE,
        Some(_) => {
            "libibverbs has no provider for it; install ibverbs-providers (rdma-core) or the vendor's library, in the \
             container if the job runs in one"
        }
    }
    .into()
}

/// Why libibverbs cannot open a device that it lists.
pub(super) fn why_unopened(sys: &Path, dev: &Path, name: &str, cause: &io::Error) -> String {
    // When it is denied the node, libibverbs tries other paths, and reports that the last of them is missing.
    let node = sysfs::verbs_node(sys, name).map(|node| dev.join("infiniband").join(node));
    let denial = node.and_then(|node| File::options().read(true).write(true).open(node).err());
    let cause = denial.as_ref().filter(|_| cause.kind() == io::ErrorKind::NotFound).unwrap_or(cause);
    match cause.kind() {
        io::ErrorKind::PermissionDenied => format!(
            "no permission to open it ({cause}); give this user read and write access to /dev/infiniband/uverbs*, \
             and in a container pass them with --device"
        ),
        io::ErrorKind::NotFound => NO_NODE.into(),
        _ => format!("cannot be opened ({cause}); try `ibv_devinfo`, and look in dmesg"),
    }
}

pub(super) fn port_down_advice(link_layer: LinkLayer) -> &'static str {
    match link_layer {
        LinkLayer::InfiniBand => "check the cable, and that a subnet manager runs (`ibstat`)",
        LinkLayer::Ethernet => "check the cable, and that the interface is up (`rdma link`, `ip link`)",
    }
}

/// Why a device or a port is not used.
#[derive(Clone)]
pub(super) struct Reason {
    pub device: String,
    pub text: String,
}

/// Gives each reason once, after the devices that it applies to.
pub(super) fn group_by_reason(reasons: &[Reason]) -> Vec<String> {
    let mut groups: Vec<(Vec<&str>, &str)> = Vec::new();
    for Reason { device, text: reason } in reasons {
        match groups.iter_mut().find(|(_, known)| known == reason) {
            Some((devices, _)) => devices.push(device),
            None => groups.push((vec![device], reason)),
        }
    }
    groups.iter().map(|(devices, reason)| format!("{}: {reason}", devices.join(", "))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::sysfs::tests::write;

    #[test]
    fn each_missing_piece_is_named() {
        let host = tempfile::tempdir().unwrap();
        let reason = || why_unlisted(&host.path().join("sys"), &host.path().join("dev"), "mlx5_0");
        assert!(reason().contains("ib_uverbs"));
        write(host.path(), "sys/class/infiniband_verbs/uverbs3/ibdev", "mlx5_0\n");
        assert_eq!(reason(), NO_NODE);
        write(host.path(), "dev/infiniband/uverbs3", "");
        assert!(reason().contains("no provider"));
        let why_unopened = |errno| {
            let cause = io::Error::from_raw_os_error(errno);
            why_unopened(&host.path().join("sys"), &host.path().join("dev"), "mlx5_0", &cause)
        };
        assert!(why_unopened(libc::EPERM).contains("no permission"));
        // Not even root can write to a directory, so the node's own error must show.
        let node = host.path().join("dev/infiniband/uverbs3");
        std::fs::remove_file(&node).unwrap();
        assert_eq!(why_unopened(libc::ENOENT), NO_NODE);
        std::fs::create_dir(&node).unwrap();
        assert!(why_unopened(libc::ENOENT).contains("Is a directory"));
    }
}
