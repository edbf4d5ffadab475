//! What this process holds, for the leak check.

use std::time::Duration;

use anyhow::{Result, ensure};
use keel_driver::census::{self, RdmaObjects};
use keel_driver::poll_until;
use keel_mpi_tests::softverbs;

/// A thread that was told to end, or a socket that the peer closed, takes a moment to go.
const SETTLING_TIME: Duration = Duration::from_secs(3);

pub struct Holdings {
    pub rdma: RdmaObjects,
    pub fds: usize,
    pub threads: usize,
}

impl Holdings {
    /// Fails, naming each difference, unless the process holds just this again.
    pub fn expect_restored(&self) -> Result<()> {
        // Verbs objects get no time to settle: they must be gone when the last close returns.
        let (before, now) = (self.rdma, rdma_objects()?);
        let os_objects = || (census::fds(), census::threads());
        let settled = || Ok(Some(os_objects()).filter(|&counts| counts == (self.fds, self.threads)));
        let (fds, threads) = poll_until("settling", SETTLING_TIME, settled).unwrap_or_else(|_| os_objects());
        let differences: Vec<_> = [
            ("QPs", before.qps, now.qps),
            ("CQs", before.cqs, now.cqs),
            ("MRs", before.mrs, now.mrs),
            ("PDs", before.pds, now.pds),
            ("fds", self.fds, fds),
            ("threads", self.threads, threads),
        ]
        .iter()
        .filter(|(_, before, now)| before != now)
        .map(|(kind, before, now)| format!("{kind} {before} -> {now}"))
        .collect();
        ensure!(differences.is_empty(), "leaked: {}", differences.join(", "));
        Ok(())
    }
}

/// By the kernel's count, or by that of softverbs, which the kernel knows nothing of.
pub fn rdma_objects() -> Result<RdmaObjects> {
    Ok(softverbs().map_or_else(census::rdma_objects, |softverbs| Ok(softverbs.live().counts().into()))?)
}
