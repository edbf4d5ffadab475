//! Initialisation and the device list.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use keel_driver::abi::{CommConfig, JUNK_INT, PTR_HOST};

use crate::job::{Job, expect_eq};

/// Without a logger, as RCCL's tests do it.
pub fn initialize(job: &Job) -> Result<()> {
    let net = job.table.open_with(CommConfig::default(), None)?;
    ensure!(job.table.version() < 11 || !net.context().is_null(), "init gave no context");
    Ok(net.finalize()?)
}

pub fn count(job: &Job) -> Result<()> {
    job.with_net(|net| {
        let count = net.devices()?;
        ensure!((1..JUNK_INT).contains(&count), "the device count is {count}");
        expect_eq("the count when asked again", net.devices()?, count)
    })
}

pub fn properties(job: &Job) -> Result<()> {
    job.with_net(|net| {
        let mut names = HashSet::new();
        for device in 0..net.devices()? {
            let found = net.properties(device)?;
            ensure!(!found.name.is_empty(), "no name: {found:?}");
            ensure!((1..JUNK_INT).contains(&found.speed), "no speed: {found:?}");
            // NVIDIA's transport has no path for a device that is not PCI.
            ensure!(found.pci_path.is_some() || job.is_nvidia, "no pciPath: {found:?}");
            ensure!(found.ptr_support & PTR_HOST != 0, "no host memory: {found:?}");
            expect_eq("maxRecvs", found.max_recvs, 8)?;
            // Fused devices outlive a case where there is no finalize, and may then repeat.
            ensure!(found.name.contains('+') || names.insert(found.name.clone()), "a second {}", found.name);
        }
        Ok(())
    })
}

pub fn properties_out_of_range(job: &Job) -> Result<()> {
    job.with_net(|net| {
        let count = net.devices()?;
        for device in [count, count + 100] {
            ensure!(net.properties(device).is_err(), "device {device} of {count} has properties");
        }
        Ok(())
    })
}
