//! A verified transfer from each NIC to itself. Its child is allowed that port alone, so no other can stand in.

use std::path::Path;
use std::thread;

use anyhow::{Result, ensure};
use keel::error::Cause;
use keel_driver::Plan;
use serde::{Deserialize, Serialize};

use super::Task;
use super::devices::Port;
use super::finding::{Check, Finding, Level};
use crate::child::{ChildRunner, EnvChange};
use crate::logger::Warnings;
use crate::nccl::Environment;
use crate::units::bytes;
use crate::{legacy, plugin};

const MAX_PARALLEL: usize = 8;
const OWN_VERSION: &str = env!("CARGO_PKG_VERSION");
const TEST_IT: &str = "look in dmesg, and test the NIC with `ib_write_bw`";

#[derive(Serialize, Deserialize)]
pub struct TransferResult {
    /// The bytes that were verified.
    outcome: Result<u64, String>,
    warnings: Vec<String>,
    /// What the plugin's file says that it is.
    version: Option<String>,
}

pub fn check(
    nics: &[Port],
    plugin: Option<&str>,
    environment: &Environment,
    runner: &ChildRunner,
    findings: &mut Vec<Finding>,
) {
    let runner = runner.with(isolated_settings(environment));
    let run = |nic: &Port| -> Result<TransferResult> {
        let task = Task::Loopback { plugin: plugin.map(String::from), nic: nic.name.clone() };
        runner.with([("NCCL_IB_HCA".into(), Some(nic.hca_filter.clone()))]).run(task)
    };
    let answers = nics.chunks(MAX_PARALLEL).flat_map(|batch| {
        thread::scope(|scope| {
            let asking: Vec<_> = batch.iter().map(|nic| scope.spawn(|| run(nic))).collect();
            asking.into_iter().map(|thread| thread.join().expect("asking does not panic")).collect::<Vec<_>>()
        })
    });
    let through = if plugin.is_some() { "the plugin's file" } else { "the copy of Keel in this tool" };
    let mut file_version = None;
    for (Port { name, .. }, answer) in nics.iter().zip(answers) {
        let TransferResult { outcome, warnings, version } = answer.unwrap_or_else(|cause| TransferResult {
            outcome: Err(cause.to_string()),
            warnings: Vec::new(),
            version: None,
        });
        file_version = file_version.or(version);
        findings.push(match outcome {
            Ok(count) => Check::Loopback.ok(format!("{name}: {} verified, through {through}", bytes(count))),
            Err(cause) => failure(name, through, &cause),
        });
        findings.extend(
            warnings.iter().map(|warning| Check::Loopback.split_message(Level::Warning, warning, TEST_IT)),
        );
    }
    if let Some((file, version)) = plugin.zip(file_version.filter(|version| version != OWN_VERSION)) {
        findings.push(Check::Plugin.warn(
            format!("{file} is Keel {version}, but this tool is {OWN_VERSION}, so its findings may not hold for the job"),
            "remove the stale copy, or put the right one first in LD_LIBRARY_PATH; run the same version on every host",
        ));
    }
}

fn failure(nic: &str, through: &str, cause: &str) -> Finding {
    let message = format!("{nic} moves no data through {through}: {cause}");
    let mut finding = Check::Loopback.split_message(Level::Failure, &message, TEST_IT);
    finding.remedy = finding.remedy.map(|remedy| format!("{remedy}; or leave {nic} out with NCCL_IB_HCA"));
    finding
}

/// The child's settings: the job's for verbs, limits and sockets. The rest could write files, reach a daemon, or hide a
/// fault.
fn isolated_settings(environment: &Environment) -> Vec<EnvChange> {
    let is_kept = |name: &str| name.starts_with("NCCL_KEEL_MAX_");
    let names = environment.variables().map(|variable| variable.name.as_str());
    let own = names.filter(|name| name.starts_with("NCCL_KEEL_") && !is_kept(name));
    let removed = own.chain(["NCCL_SOCKET_FAMILY", "NCCL_COMM_ID"]).map(|name| (name.into(), None));
    let set = [
        ("NCCL_SOCKET_IFNAME", "=lo"),
        ("NCCL_KEEL_RECOVERY", "0"),
        ("NCCL_KEEL_QUERY", "0"),
        // Where it finds no drain, and can leave no file.
        ("NCCL_KEEL_QUERY_DIR", "/dev/null"),
        ("NCCL_KEEL_DUMP", "0"),
        ("NCCL_KEEL_PROBE_DEADLINE_MSEC", "3000"),
    ];
    removed.chain(set.map(|(name, value)| (name.into(), Some(value.into())))).collect()
}

/// In a child: runs the transfer on one NIC.
pub fn transfer(file: Option<&str>, nic: &str) -> TransferResult {
    let warnings = Warnings::collect();
    let file = file.map(Path::new);
    let outcome = stream(file, nic, &warnings).map_err(|error| {
        // The error lists every pair of NICs that was tried. Why this one failed says more.
        let fault =
            plugin::status(file).recent_faults.into_iter().rfind(|it| it.cause == Some(Cause::ProbeFailed));
        fault.map_or_else(
            || legacy::reason_of_pair(&format!("{error:#}"), nic).into(),
            |fault| fault.inner.text,
        )
    });
    let warnings = Some(warnings.take()).filter(|_| outcome.is_ok()).unwrap_or_default();
    TransferResult { outcome, warnings, version: file.and_then(plugin::version) }
}

fn stream(file: Option<&Path>, nic: &str, warnings: &Warnings) -> Result<u64> {
    let explain = |error| warnings.explain(error);
    let net = plugin::open(file)?;
    // The other checks have reported its warnings at start-up.
    warnings.take();
    let count = net.devices().map_err(explain)?;
    ensure!(count == 1, "the plugin does not keep to the one port that it is allowed");
    let device = net.device_named(nic).map_err(explain)?;
    let pair = net.pair(device, device).map_err(explain)?;
    let report = pair.stream(Plan { depth: 4, ..Plan::mixed(16, 128 << 10) }).map_err(explain)?;
    pair.close().and_then(|()| net.finalize()).map_err(explain)?;
    Ok(report.bytes)
}
