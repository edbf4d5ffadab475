//! Counts of what a process holds, for leak checks.

use std::fs;
use std::process::Command;

use crate::{Error, Result};

/// Verbs objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RdmaObjects {
    pub qps: usize,
    pub cqs: usize,
    pub mrs: usize,
    pub pds: usize,
}

impl From<[usize; 4]> for RdmaObjects {
    fn from([qps, cqs, mrs, pds]: [usize; 4]) -> Self {
        Self { qps, cqs, mrs, pds }
    }
}

/// What the kernel holds for this process, by `rdma resource show`. It sees no device of softverbs.
///
/// The "pid" that the kernel notes for an object is that of the thread that made it, so every thread's counts.
pub fn rdma_objects() -> Result<RdmaObjects> {
    let threads = fs::read_dir("/proc/self/task").expect("/proc is not mounted").flatten();
    let owners: Vec<_> = threads.map(|thread| format!(" pid {} ", thread.file_name().display())).collect();
    let count = |kind| {
        let output = Command::new("rdma")
            .args(["resource", "show", kind])
            .output()
            .map_err(|cause| Error::setup("cannot run `rdma`, from iproute2", cause))?;
        if !output.status.success() {
            return Err(Error::setup("rdma resource show", String::from_utf8_lossy(&output.stderr).trim()));
        }
        let listing = String::from_utf8_lossy(&output.stdout);
        Ok(listing.lines().filter(|line| owners.iter().any(|owner| line.contains(owner))).count())
    };
    Ok(RdmaObjects { qps: count("qp")?, cqs: count("cq")?, mrs: count("mr")?, pds: count("pd")? })
}

/// This process's open file descriptors.
pub fn fds() -> usize {
    // The listing has a descriptor of its own.
    entries("/proc/self/fd") - 1
}

/// This process's open sockets.
pub fn sockets() -> usize {
    let descriptors = fs::read_dir("/proc/self/fd").expect("/proc is not mounted").flatten();
    let targets = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

/// This process's threads.
pub fn threads() -> usize {
    entries("/proc/self/task")
}

fn entries(folder: &str) -> usize {
    fs::read_dir(folder).expect("/proc is not mounted").count()
}
