//! Files that a release wrote open whole.

use std::fs;

use serde_json::{Value, json};

use super::{items, json_lines, list};
use crate::harness::{Run, keel};

fn open(arguments: &[&str], file: &str) -> Run {
    Run::of(keel(arguments).arg(list::path(file)))
}

fn stored(file: &str) -> Value {
    serde_json::from_str(&list::read(file)).unwrap()
}

#[test]
fn status_gives_back_every_value_and_shows_every_session() {
    for name in ["path-down", "dead", "closed", "forbidden"] {
        let file = format!("files/status-{name}.json");
        let stored = stored(&file);
        list::assert_contains(&open(&["status", "--json"], &file).json(), &stored, &file);
        let text = open(&["status", "--all"], &file);
        assert_eq!(text.status, Some(0), "{text:?}");
        for session in items(&stored["processes"]).iter().flat_map(|process| items(&process["sessions"])) {
            let cells = ["role", "peer", "state", "path"].map(|key| session[key].as_str().unwrap());
            let has_row = text.out.lines().any(|row| cells.iter().all(|cell| row.contains(cell)));
            assert!(has_row, "no {cells:?} in\n{}", text.out);
        }
    }
}

/// The stored verdicts are the release's own, without their prose.
#[test]
fn why_finds_in_a_status_file_what_the_release_found() {
    for name in ["path-down", "dead", "closed"] {
        let run = open(&["why", "--json", "--after", "0.2"], &format!("files/status-{name}.json"));
        assert_eq!(run.status, Some(3), "{run:?}");
        list::assert_contains(&run.json(), &stored(&format!("files/why-{name}.json")), name);
    }
}

/// The summary, and the timeline's entries with their `start_ns` and `end_ns`.
fn trace(file: &str) -> (Value, Vec<Value>) {
    let output = tempfile::NamedTempFile::new().unwrap();
    let summary = open(&["trace", "--json", "-o", output.path().to_str().unwrap()], file).json();
    let timeline: Value = serde_json::from_slice(&fs::read(output).unwrap()).unwrap();
    let base: u64 = timeline["otherData"]["base_ns"].as_str().unwrap().parse().unwrap();
    let mut entries = items(&timeline["traceEvents"]).to_vec();
    for entry in &mut entries {
        let [start, length] =
            ["ts", "dur"].map(|key| (entry[key].as_f64().unwrap_or(0.0) * 1e3).round() as u64);
        (entry["start_ns"], entry["end_ns"]) = (json!(base + start), json!(base + start + length));
    }
    (summary, entries)
}

/// The entries that a line of a dump or a journal must cause.
fn expected_entries(line: &Value) -> Vec<Value> {
    let request = |record: &Value| {
        let mut args =
            json!({ "sequence": record["sequence"], "size": record["size"], "tag": record["tag"] });
        if line["step"].is_u64() {
            args["step"] = line["step"].clone();
        }
        let name = if line["role"] == "sender" { "send" } else { "receive" };
        json!({ "name": name, "start_ns": record["posted_ns"], "end_ns": record["done_ns"], "args": args })
    };
    match line["class"].as_str() {
        Some("step") => vec![json!({ "cat": "step", "start_ns": line["time_ns"], "args": line["fields"] })],
        Some(class) => {
            vec![
                json!({ "name": line["type"], "cat": class, "end_ns": line["time_ns"], "args": line["fields"] }),
            ]
        }
        None => line["records"].as_array().into_iter().flatten().map(request).collect(),
    }
}

fn has_fields(today: &Value, expected: &Value) -> bool {
    match expected.as_object() {
        Some(fields) => fields.iter().all(|(key, value)| has_fields(&today[key], value)),
        None => today == expected,
    }
}

#[test]
fn trace_shows_every_event_and_request_of_a_dump_and_a_journal() {
    for file in ["files/trace.events", "files/fatal-error.events", "files/steps.journal"] {
        let (lines, (summary, entries)) = (json_lines(&list::read(file)), trace(file));
        assert_eq!(summary["notes"], json!([]), "{file}");
        for header in lines.iter().filter(|line| line["format"].is_string()) {
            let origin = json!({ "host": header["host"], "pid": header["pid"], "rank": header["rank"] });
            assert!(
                items(&summary["processes"]).iter().any(|it| has_fields(it, &origin)),
                "{file}: {summary}"
            );
        }
        let expected: Vec<_> = lines.iter().flat_map(expected_entries).collect();
        assert!(!expected.is_empty(), "{file}");
        for expected in expected {
            assert!(entries.iter().any(|entry| has_fields(entry, &expected)), "{file}: {expected} is lost");
        }
    }
}
