//! Counts of what this process holds, and the check for leaks.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use softverbs_control::Softverbs;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VerbsObjects {
    pub qps: usize,
    pub cqs: usize,
    pub mrs: usize,
    pub pds: usize,
}

impl VerbsObjects {
    /// By softverbs' count if this process runs on it, and else by the kernel's.
    pub fn now() -> Result<Self> {
        let [qps, cqs, mrs, pds] = match Softverbs::loaded().map(Softverbs::live) {
            Some(live) => [live.qps, live.cqs, live.mrs, live.pds].map(|count| count as usize),
            None => [in_kernel("qp")?, in_kernel("cq")?, in_kernel("mr")?, in_kernel("pd")?],
        };
        Ok(Self { qps, cqs, mrs, pds })
    }
}

/// The "pid" that the kernel notes for an object is that of the thread that made it, so every thread's counts.
fn in_kernel(kind: &str) -> Result<usize> {
    let owners: Vec<_> =
        entries("task").map(|thread| format!(" pid {} ", thread.file_name().display())).collect();
    let output = Command::new("rdma").args(["resource", "show", kind]).output();
    let output = output.context("cannot run `rdma`, from iproute2")?;
    ensure!(
        output.status.success(),
        "rdma resource show: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    let listing = String::from_utf8_lossy(&output.stdout);
    Ok(listing.lines().filter(|line| owners.iter().any(|owner| line.contains(owner))).count())
}

/// What a process holds of the operating system's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub fds: usize,
    pub sockets: usize,
    pub threads: usize,
    pub resident_kib: usize,
}

/// Keel's threads that end by themselves.
const PASSING_THREADS: [&str; 3] = ["keel-extra", "keel-port", "keel-dump"];

impl Usage {
    /// For a baseline, in which a thread that is about to end would hide one that leaks.
    pub fn at_rest() -> Self {
        let is_passing = |task: fs::DirEntry| {
            fs::read_to_string(task.path().join("comm"))
                .is_ok_and(|name| PASSING_THREADS.contains(&name.trim()))
        };
        let began = Instant::now();
        while entries("task").any(is_passing) && began.elapsed() < Duration::from_secs(10) {
            sleep(Duration::from_millis(1));
        }
        Self::now()
    }

    pub fn now() -> Self {
        let status = fs::read_to_string("/proc/self/status").expect("/proc is not mounted");
        let resident = status.split_whitespace().skip_while(|&word| word != "VmRSS:").nth(1);
        let resident_kib = resident.and_then(|kib| kib.parse().ok()).expect("the status has no VmRSS");
        Self { fds: fds(), sockets: sockets(), threads: threads(), resident_kib }
    }
}

pub fn fds() -> usize {
    // The listing has a descriptor of its own.
    entries("fd").count() - 1
}

/// Open sockets, apart from the standard streams, on which a child takes its orders.
pub fn sockets() -> usize {
    let own = entries("fd").filter(|fd| !matches!(fd.file_name().to_str(), Some("0" | "1" | "2")));
    let targets = own.filter_map(|fd| fs::read_link(fd.path()).ok());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

pub fn threads() -> usize {
    entries("task").count()
}

fn entries(folder: &str) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(format!("/proc/self/{folder}")).expect("/proc is not mounted").flatten()
}

/// The descriptors and threads that a process must come back to.
#[derive(Clone, Copy)]
pub enum Baseline {
    Any,
    AtMost(Usage),
    Exactly(Usage),
}

impl Baseline {
    /// Fails unless the process comes back to it within `timeout`: a thread that was told to end, or a socket that the
    /// peer closed, takes a moment to go.
    pub fn check(self, timeout: Duration) -> Result<()> {
        report_leaks(self.differences(timeout))
    }

    fn differences(self, timeout: Duration) -> Vec<Count> {
        let (Self::AtMost(usage) | Self::Exactly(usage)) = self else { return Vec::new() };
        let began = Instant::now();
        loop {
            let mut counts = vec![("fds", usage.fds, fds()), ("threads", usage.threads, threads())];
            counts
                .retain(|(_, before, now)| now > before || now < before && matches!(self, Self::Exactly(_)));
            if counts.is_empty() || began.elapsed() >= timeout {
                return counts;
            }
            sleep(Duration::from_millis(1));
        }
    }
}

/// What is counted, how many there were, and how many there are.
type Count = (&'static str, usize, usize);

/// As [`Baseline::check`], and the process must hold just these verbs objects, which get no time to go.
pub fn check_leaks(verbs: VerbsObjects, baseline: Baseline, timeout: Duration) -> Result<()> {
    let live = VerbsObjects::now()?;
    let mut counts = vec![
        ("QPs", verbs.qps, live.qps),
        ("CQs", verbs.cqs, live.cqs),
        ("MRs", verbs.mrs, live.mrs),
        ("PDs", verbs.pds, live.pds),
    ];
    counts.retain(|(_, before, now)| before != now);
    report_leaks([counts, baseline.differences(timeout)].concat())
}

fn report_leaks(counts: Vec<Count>) -> Result<()> {
    let leaks: Vec<_> =
        counts.iter().map(|(kind, before, now)| format!("{kind} {before} -> {now}")).collect();
    ensure!(leaks.is_empty(), "leaked: {}", leaks.join(", "));
    Ok(())
}
