//! The JSON and the metrics of a running job. The job meets one fault after another, so that each field gets a value.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use keel_driver::Code;
use keel_rig::fabric::{B0, Fault};
use keel_rig::{ENDLESS, Order, Rank, Stream, wait_for, wait_until};
use nix::sys::signal::Signal::{SIGKILL, SIGSTOP};
use serde_json::{Value, json};

use super::{items, json_lines, list};
use crate::harness::{Job, Run, ring};

/// Labels whose values are data. Those of the others are part of the list.
const FREE_LABELS: [&str; 7] = ["pid", "id", "rank", "nic", "peer", "peer_id", "le"];

/// All that the job and the tool have written.
struct Output<'a> {
    job: &'a Job,
    /// By source. Where two give the same document, each must have all its fields: `top` is `status/top`.
    documents: BTreeMap<&'static str, Vec<Value>>,
    series_in_text: BTreeSet<String>,
    series_in_json: BTreeSet<String>,
}

impl Output<'_> {
    fn add(&mut self, source: &'static str, document: Value) {
        self.documents.entry(source).or_default().push(document);
    }

    /// Asks a rank, its socket, and each command that looks at live processes.
    fn sample(&mut self, rank: &Rank) {
        self.add("snapshot", rank.snapshot());
        let status = self.job.keel(&["status", "--json"]).json();
        let process = items(&status["processes"]).iter().find(|process| process["pid"] == rank.pid).unwrap();
        for question in ["status", "unknown"] {
            let mut reply = query(process["socket"].as_str().unwrap(), question);
            if let Some(answer) = reply.as_object_mut().unwrap().remove("answer") {
                self.add("snapshot/query", answer);
            }
            self.add("query", reply);
        }
        self.add("status", status);
        for mut line in json_lines(&self.job.keel(&["top", "--json", "-n", "2", "-i", "0.1"]).out) {
            self.add("top", json!({ "rates": line.as_object_mut().unwrap().remove("rates") }));
            self.add("status/top", line);
        }
        let metrics = self.job.keel(&["metrics", "--json"]).json();
        self.series_in_json.extend(series_in_json(&metrics));
        self.series_in_text.extend(series_in_text(&self.job.keel(&["metrics"]).out));
        self.add("metrics", metrics);
    }

    fn wait_for_root(&mut self, kind: &str) {
        let verdict = wait_for(kind, || {
            let verdict = self.job.keel(&["why", "--json", "--after", "0.2"]).json();
            items(&verdict["roots"]).iter().any(|root| root["kind"] == kind).then_some(verdict)
        });
        self.add("why", verdict);
    }

    /// Each type of event has fields of its own.
    fn add_dump(&mut self, text: &str) {
        for line in json_lines(text) {
            let other = if line["format"].is_null() { "requests" } else { "header" };
            self.add("dump", json!({ line["type"].as_str().unwrap_or(other): line }));
        }
    }

    /// Records one training step, and returns the dump.
    fn trace_a_step(&mut self, ranks: &[Rank], stream: Stream) -> PathBuf {
        let dump = self.job.cluster.path("trace.events");
        let mut trace = self.job.command(&["trace", "--steps", "1", "--history", "--dump", "-o"]);
        let mut trace = trace.arg(&dump).stdout(Stdio::null()).spawn().unwrap();
        wait_until("the request", || {
            ranks.iter().all(|rank| rank.log().concat().contains("a trace is asked for"))
        });
        ranks.iter().for_each(|rank| rank.order(Order::BeginStep));
        ranks[0].order(Order::RecordEvent("checkpoint".into()));
        stream.ends().into_iter().for_each(|end| end.set_limit(6));
        stream.await_messages(6);
        ranks.iter().for_each(|rank| rank.order(Order::BeginStep));
        assert!(trace.wait().unwrap().success());
        self.add_dump(&fs::read_to_string(&dump).unwrap());
        dump
    }

    fn merge(&mut self, files: &[&Path]) {
        let timeline = self.job.cluster.path("timeline.json");
        let summary = Run::of(self.job.command(&["trace", "--json", "-o"]).arg(&timeline).args(files));
        self.add("trace", summary.json());
        self.add("timeline", serde_json::from_slice(&fs::read(timeline).unwrap()).unwrap());
    }
}

fn query(socket: &str, question: &str) -> Value {
    let (mut socket, mut reply) = (UnixStream::connect(socket).unwrap(), String::new());
    socket.write_all(format!("{}\n", json!({ "version": 1, "ask": question })).as_bytes()).unwrap();
    BufReader::new(socket).read_line(&mut reply).unwrap();
    serde_json::from_str(&reply).unwrap()
}

/// As in `keel_bytes_total counter direction=sent id pid rank`.
fn series<'a>(name: &str, kind: &str, labels: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let label =
        |(key, value)| if FREE_LABELS.contains(&key) { format!(" {key}") } else { format!(" {key}={value}") };
    format!("{name} {kind}{}", String::from_iter(labels.map(label).collect::<BTreeSet<_>>()))
}

fn series_in_json(document: &Value) -> Vec<String> {
    let mut found = Vec::new();
    for family in document["metrics"].as_object().unwrap().values() {
        for sample in items(&family["samples"]) {
            let labels = sample["labels"].as_object().unwrap().iter();
            let labels = labels.map(|(key, value)| (key.as_str(), value.as_str().unwrap()));
            found.push(series(sample["name"].as_str().unwrap(), family["type"].as_str().unwrap(), labels));
        }
    }
    found
}

fn series_in_text(text: &str) -> Vec<String> {
    let (mut found, mut kind) = (Vec::new(), "");
    for line in text.lines() {
        let Some((head, last)) = line.rsplit_once(' ') else { continue };
        if head.starts_with("# TYPE") {
            kind = last;
        } else if !head.starts_with('#') {
            let (name, labels) = head.trim_end_matches('}').split_once('{').unwrap_or((head, ""));
            let labels = labels.split(',').filter_map(|label| label.split_once('='));
            found.push(series(name, kind, labels.map(|(key, value)| (key, value.trim_matches('"')))));
        }
    }
    found
}

/// Waits for a rank's `keel-HOST-PID.EXTENSION` to hold `part`, and only whole lines.
fn file_of(rank: &Rank, dir: &Path, extension: &str, part: &str) -> (PathBuf, String) {
    let path = dir.join(format!("keel-{}.{extension}", rank.name().replace(" pid ", "-")));
    let is_written = |text: &String| text.contains(part) && text.ends_with('\n');
    let text = wait_for(extension, || fs::read_to_string(&path).ok().filter(is_written));
    (path, text)
}

#[test]
fn each_document_keeps_its_fields_and_each_metric_its_type_and_labels() {
    let job = Job::new();
    let mut output = Output {
        job: &job,
        documents: BTreeMap::new(),
        series_in_text: BTreeSet::new(),
        series_in_json: BTreeSet::new(),
    };
    let dir = job.cluster.path("");
    let files = dir.to_str().unwrap();
    let ranks = job.ranks::<3>(&[
        ("NCCL_KEEL_JOURNAL_DIR", files),
        ("NCCL_KEEL_DUMP_DIR", files),
        ("NCCL_KEEL_DRILL", "1"),
        ("MINIBATCH_HOOK", "2"),
    ]);
    let streams = ring(&ranks, 2);

    // Three steps, the last with a drill.
    let trace = output.trace_a_step(&ranks, streams[0]);
    ranks[0].order(Order::BeginStep);
    let (journal, text) = file_of(&ranks[0], &dir, "journal", r#""step":0"#);
    json_lines(&text).into_iter().for_each(|line| output.add("journal", line));

    // Rank 0 never sends what rank 1 waits for.
    streams[0].recv.set_limit(ENDLESS);
    output.wait_for_root("never_posted");

    // A rail has a rate only once it has been busy for a while.
    job.inject(B0, Fault::Slow { bytes_per_second: 1_000_000 });
    streams[0].send.set_limit(ENDLESS);
    wait_until("a rate", || {
        ranks[0].each("sessions", "rails").iter().any(|it| it[0]["busy_bytes_per_s"].is_u64())
    });
    output.sample(&ranks[0]);

    job.inject(B0, Fault::Cable);
    wait_until("a hold", || ranks[0].each("sessions", "state").contains(&json!("recovering")));
    output.wait_for_root("path_down");
    output.sample(&ranks[0]);
    job.repair(B0, Fault::Cable);
    streams[0].await_progress();
    output.add_dump(&ranks[1].ask::<String>(Order::DrainEvents));

    // Rank 1 dies, and rank 2 is stopped.
    ranks[1].signal(SIGKILL);
    assert_eq!(streams[0].send.await_error(), Code::REMOTE_ERROR);
    let (dump, text) = file_of(&ranks[0], &dir, "events", r#""type":"error""#);
    output.add_dump(&text);
    ranks[2].signal(SIGSTOP);
    output.wait_for_root("dead");
    output.sample(&ranks[0]);
    ranks[0].order(Order::CloseAll);
    wait_until("the failed session", || !ranks[0].each("failed_sessions", "id").is_empty());
    output.sample(&ranks[0]);
    output.add_dump(&ranks[0].ask::<String>(Order::DrainEvents));
    output.merge(&[&trace, &journal, &dump]);

    for (source, documents) in &output.documents {
        println!("checking {source}");
        list::assert_superset(
            &format!("json/{}", source.split('/').next().unwrap()),
            &list::fields(documents),
        );
    }
    list::assert_superset("metrics", &output.series_in_text);
    list::assert_superset("metrics", &output.series_in_json);
}
