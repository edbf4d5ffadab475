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

/// What the kernel holds for process `pid`, by `rdma resource show`. It sees no device of softverbs.
pub fn rdma_objects(pid: u32) -> Result<RdmaObjects> {
    let count = |kind| {
        let output = Command::new("rdma")
            .args(["resource", "show", kind, "pid", &pid.to_string()])
            .output()
            .map_err(|cause| Error::setup("cannot run `rdma`, from iproute2", cause))?;
        if !output.status.success() {
            return Err(Error::setup("rdma resource show", String::from_utf8_lossy(&output.stderr).trim()));
        }
        let owner = format!(" pid {pid} ");
        Ok(String::from_utf8_lossy(&output.stdout).lines().filter(|line| line.contains(&owner)).count())
    };
    Ok(RdmaObjects { qps: count("qp")?, cqs: count("cq")?, mrs: count("mr")?, pds: count("pd")? })
}

/// This process's open file descriptors.
pub fn fds() -> usize {
    // The listing has a descriptor of its own.
    entries("/proc/self/fd") - 1
}

/// This process's threads.
pub fn threads() -> usize {
    entries("/proc/self/task")
}

fn entries(folder: &str) -> usize {
    fs::read_dir(folder).expect("/proc is not mounted").count()
}
