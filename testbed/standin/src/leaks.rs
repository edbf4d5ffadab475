//! What a rank may hold once its communicators are gone.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use keel_driver::census::{self, RdmaObjects};
use keel_driver::in_guest;
use softverbs_control::Softverbs;

/// NCCL and Keel each keep some of these after a first communicator, so only their growth is a leak.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    descriptors: usize,
    threads: usize,
}

impl Usage {
    pub fn now() -> Self {
        Self { descriptors: census::fds(), threads: census::threads() }
    }
}

/// NCCL's threads may outlive `ncclCommDestroy` for a moment, so this waits for up to `patience`.
pub fn check(baseline: Option<Usage>, patience: Duration) -> Result<()> {
    let deadline = Instant::now() + patience;
    while Instant::now() < deadline && check_once(baseline).is_err() {
        thread::sleep(Duration::from_millis(50));
    }
    check_once(baseline)
}

fn check_once(baseline: Option<Usage>) -> Result<()> {
    let objects = if in_guest() { census::rdma_objects()? } else { Softverbs::load().live().counts().into() };
    ensure!(objects == RdmaObjects::default(), "leaked: {objects:?}");
    if let Some(baseline) = baseline {
        let now = Usage::now();
        let has_grown = now.descriptors > baseline.descriptors || now.threads > baseline.threads;
        ensure!(!has_grown, "leaked: {baseline:?} grew to {now:?}");
    }
    Ok(())
}
