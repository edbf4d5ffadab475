//! The series of each process. `docs/metrics.md` lists them.
//!
//! No label names a connection. Nothing is summed over processes or over the peers left out, as such a sum would fall
//! when one of them ends.

use keel::observe::counters::Counters;
use keel::observe::status::{Objects, Status};

use super::exposition::{Families, Labels, seconds};
use crate::describe;
use crate::document::{Document, Origin};

pub const STATES: [&str; 5] = ["connecting", "running", "recovering", "peer_closed", "failed"];
const WAITS: [&str; 5] = ["credit", "wire", "data", "path", "connect"];
const STANDINGS: [&str; 4] = ["responsive", "stopped", "unreachable", "dead"];
const UP: &str = "Whether the process answered.";
const LATENCY: &str = "From isend to the test that reports it done, for a sample of the sends.";

/// Only how many processes there are.
pub fn census(document: &Document) -> Families {
    let (mut all, host) = (Families::default(), Labels::default());
    let silent = |state| (state, document.stopped.iter().filter(|silent| silent.state == state).count());
    let states = ["stopped", "silent", "unreadable"].map(silent);
    for (state, count) in states.into_iter().chain([("answering", document.processes.len())]) {
        all.gauge("processes", "Keel processes on this host.", &host.with("state", state), count);
    }
    let help = "Other users' directories and sockets that could not be asked.";
    all.gauge("forbidden", help, &host, document.forbidden.len());
    all
}

pub fn of(document: &Document, max_peers: usize) -> Families {
    let mut all = census(document);
    for silent in &document.stopped {
        let labels = identity(&silent.origin, silent.pid, silent.rank, &silent.id);
        all.gauge("up", UP, &labels, 0);
        info(&mut all, &labels, &silent.job, &silent.keel_version);
    }
    for answered in &document.processes {
        let labels = identity(&answered.origin, answered.pid, answered.rank, &answered.id);
        process(&mut all, &labels, answered);
        sessions(&mut all, &labels, answered);
        nics(&mut all, &labels, answered);
        peers(&mut all, &labels, answered, max_peers);
    }
    all
}

/// A process's labels. The id tells apart containers with one pid, and counts from before and after a `finalize`.
fn identity(origin: &Origin, pid: u32, rank: Option<u32>, id: &str) -> Labels {
    let labels = Labels::default().with("pid", origin.host_pid.unwrap_or(pid)).with("id", id);
    rank.map(|rank| labels.with("rank", rank)).unwrap_or(labels)
}

fn info(all: &mut Families, labels: &Labels, job: &Option<String>, version: &str) {
    // Prometheus keeps the label `job` for itself.
    let labels = labels.with("job_id", job.as_deref().unwrap_or_default()).with("version", version);
    all.gauge("process_info", "The process's job, and its version of Keel.", &labels, 1);
}

fn process(all: &mut Families, labels: &Labels, process: &Status) {
    all.gauge("up", UP, labels, 1);
    info(all, labels, &process.job, &process.keel_version);
    all.gauge(
        "staging_bytes",
        "Host memory through which receives on far NICs pass.",
        labels,
        process.staging.bytes,
    );
    common_metrics(all, "", labels, &process.counters, &process.objects);
    all.histogram("send_latency_seconds", LATENCY, labels, &process.counters.latency);
    if let Some(step) = process.step {
        all.gauge("step", "The current training step.", labels, step);
    }
    for (limit, usage) in process.limits.iter().flat_map(describe::limits) {
        let labels = &labels.with("limit", limit);
        all.gauge("limit_used", "How much of a limit is in use.", labels, usage.used);
        all.gauge("limit_allowed", "How much a limit allows the whole process.", labels, usage.limit);
    }
    for (what, count) in [
        ("links", process.links_dropped),
        ("events", process.events_dropped),
        ("journal_records", process.journal_records_dropped),
        ("history_records", process.history_records_dropped),
    ] {
        let help = "Control links from unknown peers, and records with no room.";
        all.counter("dropped", help, &labels.with("what", what), count);
    }
}

/// The metrics that a process, a NIC and a peer all have.
fn common_metrics(all: &mut Families, scope: &str, labels: &Labels, counters: &Counters, objects: &Objects) {
    let name = |name: &str| format!("{scope}{name}");
    for (what, help, both, sent) in [
        ("messages", "Messages reported done.", counters.messages, counters.messages_sent),
        ("bytes", "Bytes reported done.", counters.bytes, counters.bytes_sent),
    ] {
        all.counter(&name(what), help, &labels.with("direction", "sent"), sent);
        all.counter(&name(what), help, &labels.with("direction", "received"), both.saturating_sub(sent));
    }
    let waits = [counters.credit_wait_ms, counters.wire_wait_ms, counters.data_wait_ms];
    for (what, millis) in WAITS.into_iter().zip(waits) {
        let help = "Time spent waiting, summed over connections.";
        all.counter(&name("wait_seconds"), help, &labels.with("for", what), seconds(millis, 1e3));
    }
    let help = "Finished recoveries, drills and failbacks.";
    all.counter(&name("recoveries"), help, labels, counters.recoveries);
    all.counter(&name("refusals"), "Requests that a limit refused.", labels, counters.refusals);
    all.counter(&name("leaked_objects"), "Objects leaked on purpose.", labels, counters.leaked_objects);
    for (kind, count) in [("qp", objects.qps), ("cq", objects.cqs), ("mr", objects.mrs)] {
        all.gauge(&name("objects"), "Verbs objects held.", &labels.with("kind", kind), count);
    }
}

fn sessions(all: &mut Families, labels: &Labels, Status { sessions, .. }: &Status) {
    for state in STATES {
        let count = sessions.iter().filter(|session| session.state == state).count();
        all.gauge("sessions", "Connections in each state.", &labels.with("state", state), count);
    }
    for what in WAITS {
        let waiting = sessions.iter().filter(|session| session.waiting_for.as_deref() == Some(what));
        let longest = seconds(waiting.map(|session| session.waiting_ms).max().unwrap_or(0), 1e3);
        let help = "The longest that any connection has now waited without progress.";
        all.gauge("longest_wait_seconds", help, &labels.with("for", what), longest);
    }
}

fn nics(all: &mut Families, labels: &Labels, process: &Status) {
    for nic in &process.nics {
        let labels = &labels.with("nic", &nic.name);
        all.gauge("nic_up", "Whether the port is up.", labels, u8::from(nic.is_up));
        let help = "The port's rated speed.";
        all.gauge("nic_speed_bytes_per_second", help, labels, nic.speed_mbps.saturating_mul(125_000));
        common_metrics(all, "nic_", labels, &nic.counters, &nic.objects);
        all.histogram("nic_send_latency_seconds", LATENCY, labels, &nic.counters.latency);
    }
}

fn peers(all: &mut Families, labels: &Labels, process: &Status, max: usize) {
    for standing in STANDINGS {
        let count = process.all_peers().filter(|peer| peer.standing == standing).count();
        let help = "Peer processes in each state of liveness.";
        all.gauge("peers", help, &labels.with("standing", standing), count);
    }
    // By name, so that the same ones are chosen each time.
    let mut peers: Vec<_> = process.all_peers().collect();
    peers.sort_by_key(|peer| (&peer.name, &peer.id));
    all.gauge("peers_omitted", "Peers without series of their own.", labels, peers.len().saturating_sub(max));
    for peer in peers.into_iter().take(max) {
        let labels = &labels.with("peer", &peer.name).with("peer_id", &peer.id);
        common_metrics(all, "peer_", labels, &peer.counters, &peer.objects);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use keel::observe::status::{Limits, Nic, Peer};

    use super::*;

    fn text(status: Status) -> String {
        of(&Document::of(status), 16).to_string()
    }

    fn process(size: usize) -> Status {
        Status {
            sessions: vec![Default::default(); size],
            peers: (0..size).map(|n| Peer { name: n.to_string(), ..Peer::default() }).collect(),
            nics: vec![Nic::default().into()],
            limits: Some(Limits::default()),
            step: Some(1),
            ..Status::default()
        }
    }

    #[test]
    fn the_number_of_series_does_not_grow_with_sessions_or_peers() {
        let [small, large] = [16, 5000].map(|size| text(process(size)));
        assert_eq!(small.lines().count(), large.lines().count());
        assert!(large.contains("keel_peers_omitted{id=\"\",pid=\"0\"} 4984\n"));
    }

    #[test]
    fn the_histogram_is_cumulative_and_in_seconds() {
        let mut status = Status::default();
        [1, 3, 3, 60_000_000]
            .into_iter()
            .for_each(|micros| status.counters.latency.record(Duration::from_micros(micros)));
        let text = text(status).replace("id=\"\",", "").replace("pid=\"0\"", "");
        for line in [
            r#"_bucket{le="0.000002",} 1"#,
            r#"_bucket{le="0.000004",} 3"#,
            r#"_bucket{le="4.194304",} 3"#,
            r#"_bucket{le="+Inf",} 4"#,
            "_sum{} 60.000007",
            "_count{} 4",
        ] {
            assert!(text.contains(&format!("keel_send_latency_seconds{line}\n")), "{line} in {text}");
        }
    }

    #[test]
    fn the_manual_names_every_metric() {
        let manual = include_str!("../../../docs/metrics.md");
        let text = text(process(1)) + &crate::metrics::host::tests::series(1);
        for name in text.lines().filter_map(|line| line.strip_prefix("# TYPE keel_")?.split(' ').next()) {
            let plain = name.trim_start_matches("nic_").trim_start_matches("peer_");
            assert!([name, plain].iter().any(|name| manual.contains(&format!("`keel_{name}`"))), "{name}");
        }
    }
}
