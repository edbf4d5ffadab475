//! The PCI devices in sysfs, and their attributes.

use std::fs;
use std::path::{Path, PathBuf};

pub fn pci_devices(sysfs: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(sysfs.join("bus/pci/devices")).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The PCI function behind an RDMA device.
pub fn nic_dir(sysfs: &Path, device: &str) -> PathBuf {
    sysfs.join("class/infiniband").join(device).join("device")
}

/// An attribute's text, which is empty if it cannot be read.
pub fn read(dir: &Path, file: &str) -> String {
    fs::read_to_string(dir.join(file)).unwrap_or_default().trim().into()
}
