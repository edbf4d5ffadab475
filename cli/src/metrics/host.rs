//! The series of a host and its NICs. They name no process, so they outlast jobs, and their number is bounded.
//!
//! Counters come from the fault history and from sysfs, and gauges from the processes that run now.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result};
use keel::error::End;
use keel::observe::drains::Drain;
use keel::observe::faults::{FaultCounts, NIC_CAUSES, NicFaults, port_name};
use keel::observe::history::{self, History};
use keel::observe::name_of;
use keel::observe::status::{Degradation, NicStatus};

use super::catalogue::STATES;
use super::exposition::{Families, Labels, seconds};
use super::ports::{self, Port};
use crate::document::Document;

/// Those with the longest waits, so that a stuck one is among them.
const MAX_JOBS: usize = 6;
/// The NICs that only a process or the history names, which any user can make up: beside those that sysfs lists, as
/// when one has left the PCI bus, and where it lists none.
const MAX_VANISHED_NICS: usize = 2;
const MAX_NICS_WITHOUT_SYSFS: usize = 12;
const MAX_ABSENT_FILES: usize = 64;

pub struct Host {
    sysfs: PathBuf,
    query_dirs: Vec<PathBuf>,
    history_dirs: Vec<PathBuf>,
    /// The totals of each file that has been seen, so that no counter falls when one is removed or damaged.
    files: BTreeMap<PathBuf, FaultCounts>,
    forgotten: FaultCounts,
    /// What was last served, so that no counter falls when a process without a history exits.
    served: FaultCounts,
}

impl Host {
    pub fn new(sysfs: PathBuf, query_dirs: Vec<PathBuf>, history_dirs: Vec<PathBuf>) -> Self {
        let (files, forgotten, served) = Default::default();
        Self { sysfs, query_dirs, history_dirs, files, forgotten, served }
    }

    pub fn add_series(&mut self, all: &mut Families, document: &Document) -> Result<()> {
        let (present, mut counts) = (self.read_history()?, self.forgotten.clone());
        self.files.values().for_each(|more| counts += more);
        // A process that cannot write the history still knows its own.
        for process in document.processes.iter().filter(|process| !process.writes_history) {
            counts.combine(&process.faults, u64::max);
        }
        counts.combine(&self.served, u64::max);
        let mut live = BTreeMap::<_, Vec<_>>::new();
        for nic in document.processes.iter().flat_map(|process| &process.nics) {
            live.entry(port_name(&nic.name)).or_default().push(nic);
        }
        let is_in_use = |name: &str| live.contains_key(name) || counts.nics.contains_key(name);
        let mut ports = BTreeMap::from_iter(ports::list(&self.sysfs, is_in_use));
        let max = if ports.is_empty() { MAX_NICS_WITHOUT_SYSFS } else { ports.len() + MAX_VANISHED_NICS };
        for name in live.keys().copied().chain(counts.nics.keys().map(String::as_str)) {
            if ports.len() < max {
                let is_up = live.get(name).is_some_and(|nics| nics.iter().all(|nic| nic.is_up));
                ports.entry(name.into()).or_insert(Port { is_up, ..Port::default() });
            }
        }
        let drains: Vec<_> = self.query_dirs.iter().flat_map(|dir| Drain::all_binding(dir)).collect();
        let mut paused_ns = 0u64;
        for (name, port) in &ports {
            let faults = counts.nics.get(name).cloned().unwrap_or_default();
            let (labels, live) = (Labels::default().with("nic", name), live.get(name.as_str()));
            // A drain outlasts the jobs. Another user's is not the host's, and must not silence its alerts.
            let drained = drains.iter().any(|drain| drain.nic == *name).then_some(Degradation::Drained);
            let mut live = live.cloned().unwrap_or_default();
            live.retain(|nic| drained.is_some() || nic.degraded != Some(Degradation::Drained));
            let degraded = drained.or(live.iter().filter_map(|nic| nic.degraded).min());
            nic(all, &labels, port, &faults, degraded, &live);
            paused_ns = paused_ns.saturating_add(faults.paused_ns);
        }
        host(all, document, [paused_ns, counts.peer_paused_ns, counts.path_paused_ns]);
        jobs(all, document);
        self.forget_files(&present, &ports);
        keep_only_series(&mut counts, &ports);
        self.served = counts;
        Ok(())
    }

    /// Returns the files that are there now.
    fn read_history(&mut self) -> Result<Vec<PathBuf>> {
        let mut present = Vec::new();
        for dir in &self.history_dirs {
            match dir.canonicalize().and_then(|dir| history::files_of_this_boot(&dir)) {
                // The first fault makes it.
                Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                paths => present.extend(paths.with_context(|| format!("cannot look in {}", dir.display()))?),
            }
        }
        self.files
            .extend(present.iter().filter_map(|path| Some((path.clone(), History::read_totals(path).ok()?))));
        Ok(present)
    }

    /// Bounds the memory for files that have gone. A few are kept apart, since they may only be out of reach.
    fn forget_files(&mut self, present: &[PathBuf], ports: &BTreeMap<String, Port>) {
        if self.files.len() <= present.len() + MAX_ABSENT_FILES {
            return;
        }
        self.files.retain(|path, counts| {
            if !present.contains(path) {
                self.forgotten += &*counts;
            }
            present.contains(path)
        });
        keep_only_series(&mut self.forgotten, ports);
    }
}

/// Drops the NICs and causes that have no series, of which any user can make up more.
fn keep_only_series(counts: &mut FaultCounts, ports: &BTreeMap<String, Port>) {
    let causes = NIC_CAUSES.map(name_of);
    counts.nics.retain(|name, nic| {
        nic.faults.retain(|cause, _| causes.contains(cause));
        ports.contains_key(name)
    });
}

/// `live` has the NIC as each process sees it.
fn nic(
    all: &mut Families,
    labels: &Labels,
    port: &Port,
    faults: &NicFaults,
    degraded: Option<Degradation>,
    live: &[&NicStatus],
) {
    all.gauge("port_up", "Whether the port is active.", labels, u8::from(port.is_up));
    // Many hosts have ports with no cable.
    if !port.is_up && *faults == NicFaults::default() && degraded.is_none() {
        return;
    }
    if let Some(speed_mbps) = port.speed_mbps.or(live.first().map(|nic| nic.speed_mbps)) {
        all.gauge(
            "port_speed_bytes_per_second",
            "The port's speed.",
            labels,
            speed_mbps.saturating_mul(125_000),
        );
    }
    for (direction, bytes) in ["sent", "received"].into_iter().zip(port.bytes.into_iter().flatten()) {
        all.counter(
            "port_bytes",
            "Bytes through the port, of any program.",
            &labels.with("direction", direction),
            bytes,
        );
    }
    for cause in NIC_CAUSES.map(name_of) {
        let count = faults.faults.get(&cause).copied().unwrap_or(0);
        all.counter(
            "nic_faults",
            "Faults of this NIC's own, each once.",
            &labels.with("cause", cause),
            count,
        );
    }
    let help = "Faults between this NIC and a peer's, which may be either's or the fabric's.";
    all.counter("nic_path_faults", help, labels, faults.path_faults);
    let help = "Time for which this NIC's own faults paused some connection.";
    all.counter("nic_paused_seconds", help, labels, seconds(faults.paused_ns, 1e9));
    let displaced = live.iter().fold(0usize, |sum, nic| sum.saturating_add(nic.displaced));
    all.gauge(
        "nic_displaced_connections",
        "Connections that are away from this NIC for its own trouble.",
        labels,
        displaced,
    );
    if let Some(reason) = degraded {
        all.gauge(
            "nic_degraded",
            "Present while the NIC is degraded.",
            &labels.with("reason", reason.name()),
            1,
        );
    }
}

/// `paused_ns` is by end: local, peer and path.
fn host(all: &mut Families, document: &Document, paused_ns: [u64; 3]) {
    let (host, processes) = (Labels::default(), || document.processes.iter());
    let sessions = || processes().flat_map(|process| &process.sessions);
    all.gauge("build_info", "The version of this tool.", &host.with("version", env!("CARGO_PKG_VERSION")), 1);
    for (end, paused_ns) in [End::Local, End::Peer, End::Path].into_iter().zip(paused_ns) {
        let labels = &host.with("end", name_of(end));
        let help = "Time for which some connection was paused, by the end at fault.";
        all.counter("paused_seconds", help, labels, seconds(paused_ns, 1e9));
        let count = sessions().filter(|it| it.degraded.iter().any(|it| it.end == end)).count();
        all.gauge(
            "degraded_connections",
            "Connections away from the NICs that NCCL chose, by the end at fault.",
            labels,
            count,
        );
    }
    for state in STATES {
        let count = sessions().filter(|session| session.state == state).count();
        all.gauge(
            "host_sessions",
            "Connections in each state, of all processes.",
            &host.with("state", state),
            count,
        );
    }
    let staging = processes().fold(0u64, |sum, process| sum.saturating_add(process.staging.bytes));
    all.gauge("host_staging_bytes", "Staging memory of all processes.", &host, staging);
    let count = processes().filter(|process| !process.writes_history).count();
    all.gauge("processes_without_history", "Processes whose faults the history does not get.", &host, count);
}

fn jobs(all: &mut Families, document: &Document) {
    let answering = document.processes.iter().map(|process| {
        let waits = process.sessions.iter().filter(|it| it.waiting_for.is_some()).map(|it| it.waiting_ms);
        (&process.job, &process.keel_version, waits.max().unwrap_or(0))
    });
    let silent = document.stopped.iter().map(|silent| (&silent.job, &silent.keel_version, 0));
    let mut jobs = BTreeMap::<_, (usize, u64)>::new();
    for (job, version, waiting_ms) in answering.chain(silent) {
        let (count, longest_ms) = jobs.entry((job.as_deref().unwrap_or_default(), version)).or_default();
        (*count, *longest_ms) = (*count + 1, waiting_ms.max(*longest_ms));
    }
    let mut jobs = Vec::from_iter(jobs);
    jobs.sort_by_key(|&(_, (_, longest_ms))| Reverse(longest_ms));
    for ((job, version), (count, longest_ms)) in jobs.into_iter().take(MAX_JOBS) {
        let labels = &Labels::default().with("job_id", job).with("version", version);
        all.gauge("job_processes", "The job's processes on this host.", labels, count);
        let help = "The longest that any of the job's connections here has now waited without progress.";
        all.gauge("job_longest_wait_seconds", help, labels, seconds(longest_ms, 1e3));
    }
}

#[cfg(test)]
pub mod tests {
    use std::fs;

    use keel::observe::status::{Nic, Status};
    use serde_json::json;

    use super::*;
    use crate::document::Answered;
    use crate::metrics::catalogue;

    /// The series of a host with nine ports, eight with no cable and many virtual functions, and a process for each of `jobs`.
    pub fn series(jobs: usize) -> String {
        let sysfs = tempfile::tempdir().unwrap();
        for number in 0..100 {
            let dir = sysfs.path().join(format!("class/infiniband/mlx5_{number}"));
            fs::create_dir_all(dir.join("ports/1/counters")).unwrap();
            fs::create_dir_all(dir.join(if number < 17 { "device" } else { "device/physfn" })).unwrap();
            for (file, text) in [
                ("state", if number < 9 { "4: ACTIVE\n" } else { "1: DOWN\n" }),
                ("rate", "400 Gb/sec (4X NDR)\n"),
                ("counters/port_xmit_data", "5\n"),
                ("counters/port_rcv_data", "6\n"),
            ] {
                fs::write(dir.join("ports/1").join(file), text).unwrap();
            }
        }
        let nic = |number| NicStatus {
            degraded: Some(Degradation::PortDown),
            displaced: 2,
            ..Nic { name: format!("mlx5_{number}_dma"), ..Nic::default() }.into()
        };
        let status = |job: usize| Status {
            job: Some(job.to_string()),
            nics: (0..8).map(nic).collect(),
            ..Status::default()
        };
        let processes =
            (0..jobs).map(|job| Answered { status: status(job), ..Answered::default() }).collect();
        let document = Document { processes, ..Document::default() };
        let mut all = catalogue::census(&document);
        Host::new(sysfs.path().into(), Vec::new(), Vec::new()).add_series(&mut all, &document).unwrap();
        all.to_string()
    }

    #[test]
    fn made_up_nics_and_files_that_come_and_go_bound_the_series_and_the_memory_and_lower_no_counter() {
        let dir = tempfile::tempdir().unwrap();
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().replace('-', "");
        let mut host = Host::new(dir.path().into(), Vec::new(), vec![dir.path().into()]);
        for round in 1..=200 {
            let path = dir.path().join(format!("keel-0-{}-{round}.history", &boot[..12]));
            let nics = json!({ "a": { "faults": { "port_down": 1 } }, format!("made_up_{round}"): { "path_faults": 1 } });
            let header = json!({ "format": history::FORMAT, "version": 1, "totals": { "nics": nics } });
            fs::write(&path, header.to_string()).unwrap();
            let mut all = Families::default();
            host.add_series(&mut all, &Document::default()).unwrap();
            let text = all.to_string();
            assert!(text.contains(&format!("{{cause=\"port_down\",nic=\"a\"}} {round}\n")), "{text}");
            assert!(text.matches("keel_port_up{").count() <= MAX_NICS_WITHOUT_SYSFS);
            fs::remove_file(path).unwrap();
        }
        assert!(
            host.files.len() <= MAX_ABSENT_FILES + 1 && host.forgotten.nics.len() <= MAX_NICS_WITHOUT_SYSFS
        );
    }

    fn scrape(host: &mut Host, status: Option<Status>) -> String {
        let processes = Vec::from_iter(status.map(|status| Answered { status, ..Answered::default() }));
        let mut all = Families::default();
        host.add_series(&mut all, &Document { processes, ..Document::default() }).unwrap();
        all.to_string()
    }

    #[test]
    fn a_counter_does_not_fall_when_a_process_without_a_history_exits() {
        let dir = tempfile::tempdir().unwrap();
        let mut host = Host::new(dir.path().into(), Vec::new(), Vec::new());
        let faults = serde_json::from_value(json!({ "nics": { "a": { "faults": { "port_down": 3 } } } }));
        for status in [Some(Status { faults: faults.unwrap(), ..Status::default() }), None] {
            let text = scrape(&mut host, status);
            assert!(text.contains("{cause=\"port_down\",nic=\"a\"} 3\n"), "{text}");
        }
    }

    #[test]
    fn another_users_drain_is_not_the_hosts() {
        let dir = tempfile::tempdir().unwrap();
        let mut host = Host::new(dir.path().into(), vec![dir.path().into()], Vec::new());
        let mut is_drained = |degraded| {
            let nic = NicStatus { degraded, ..Nic { name: "a".into(), ..Nic::default() }.into() };
            scrape(&mut host, Some(Status { nics: vec![nic], ..Status::default() })).contains("\"drained\"")
        };
        assert!(!is_drained(Some(Degradation::Drained)));
        Drain::add(dir.path(), "a").unwrap();
        assert!(is_drained(None) && is_drained(Some(Degradation::PortDown)));

        let own = fs::read_dir(dir.path()).unwrap().next().unwrap().unwrap();
        let others =
            dir.path().join(own.file_name().to_str().unwrap().replace("drained-0-", "drained-61001-"));
        fs::rename(own.path(), &others).unwrap();
        match std::os::unix::fs::chown(others, Some(61001), None) {
            Ok(()) => assert!(!is_drained(None)),
            Err(_) => eprintln!("skipped: only root can make another user's file"),
        }
    }

    #[test]
    fn a_host_of_eight_nics_and_a_front_end_has_under_150_series_with_any_number_of_jobs() {
        for (jobs, displaced) in [(0, 0), (64, 128)] {
            let text = series(jobs);
            assert!(text.lines().filter(|line| !line.starts_with('#')).count() < 150, "{text}");
            for line in [
                r#"keel_port_speed_bytes_per_second{nic="mlx5_8"} 50000000000"#,
                r#"keel_port_bytes_total{direction="sent",nic="mlx5_0"} 20"#,
                r#"keel_nic_faults_total{cause="port_down",nic="mlx5_7"} 0"#,
                &format!(r#"keel_nic_displaced_connections{{nic="mlx5_0"}} {displaced}"#),
            ] {
                assert!(text.lines().any(|it| it == line), "{line} in {text}");
            }
        }
    }
}
