//! `keel trace`, on live ranks and on files.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use keel_rig::fabric::{B0, Fault};
use keel_rig::{ENDLESS, Order, Rank, wait_until};
use nix::sys::signal::Signal::{SIGKILL, SIGSTOP};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Job, Run, keel, ring};

/// An instant or a slice, with the names of its process and track.
#[derive(Debug)]
struct Shown {
    process: String,
    track: String,
    name: String,
    start_ns: u64,
    end_ns: u64,
    args: Value,
}

/// Reads a timeline, and checks what Perfetto needs: each track has its own name and number, and no overlapping slices.
fn open(path: impl AsRef<Path>) -> Vec<Shown> {
    let file: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let base: u64 = file["otherData"]["base_ns"].as_str().unwrap().parse().unwrap();
    let (mut names, mut ends, mut shown) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
    for entry in file["traceEvents"].as_array().unwrap() {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let [pid, tid] = ["pid", "tid"].map(|key| entry[key].as_u64());
        if entry["ph"] == "M" {
            if entry["args"]["name"].is_string() {
                assert_eq!(names.insert(tid.or(pid), text(&entry["args"]["name"])), None);
            }
            continue;
        }
        let nanos = |key| (entry[key].as_f64().unwrap_or(0.0) * 1000.0).round() as u64;
        let (start_ns, end_ns) = (base + nanos("ts"), base + nanos("ts") + nanos("dur"));
        assert!(entry["ph"] == "i" || ends.insert(tid, end_ns) <= Some(start_ns), "{entry} overlaps");
        let (process, track, name) = (names[&pid].clone(), names[&tid].clone(), text(&entry["name"]));
        shown.push(Shown { process, track, name, start_ns, end_ns, args: entry["args"].clone() });
    }
    shown
}

fn named<'a>(shown: &'a [Shown], rank: usize, name: &str) -> Vec<&'a Shown> {
    shown
        .iter()
        .filter(|item| item.process.starts_with(&format!("rank {rank} ")) && item.name == name)
        .collect()
}

fn trace(job: &Job, arguments: &[&str]) -> Run {
    Run::of(job.command(&["trace"]).args(arguments).current_dir(job.cluster.path("")))
}

fn start(job: &Job, arguments: &[&str]) -> Child {
    let mut command = job.command(&["trace"]);
    command.args(arguments).current_dir(job.cluster.path("")).stdout(Stdio::null()).spawn().unwrap()
}

fn is_tracing(rank: &Rank) -> bool {
    rank.snapshot()["tracing"] == true
}

#[test]
fn it_records_each_request_of_live_ranks_and_a_fault() {
    let job = Job::new();
    let ranks: [_; 2] = job.ranks(&[]);
    let stream = ranks[0].deliver(&ranks[1], 5);
    let mut tool = start(&job, &["--steps", "2"]);
    wait_until("the request", || {
        ranks.iter().all(|rank| rank.log().concat().contains("a trace is asked for"))
    });
    assert_eq!(trace(&job, &["-o", "second"]).err.matches("another trace is on").count(), 2);
    let step = || ranks.iter().for_each(|rank| rank.order(Order::BeginStep));
    let deliver = |count| {
        stream.ends().into_iter().for_each(|end| end.set_limit(count));
        stream.await_messages(count);
    };
    deliver(10);
    step();
    deliver(30);
    ranks[0].order(Order::RecordEvent("</script>\"".into()));
    step();
    job.inject(B0, Fault::Cable);
    wait_until("a hold", || ranks[1].each("sessions", "state") == ["recovering"]);
    job.repair(B0, Fault::Cable);
    deliver(50);
    step();
    deliver(55);
    assert!(tool.wait().unwrap().success() && !ranks.iter().any(is_tracing));

    let shown = open(job.cluster.path("keel-trace.json"));
    for (rank, name, track) in [(0, "send", "to rank 1"), (1, "receive", "from rank 0")] {
        let requests = named(&shown, rank, name);
        assert!(
            requests.iter().map(|request| request.args["sequence"].as_u64().unwrap()).eq(10..50),
            "{requests:?}"
        );
        assert!(requests.iter().all(|request| request.track.contains(track)));
        assert!(named(&shown, rank, "step 0")[0].end_ns == named(&shown, rank, "step 1")[0].start_ns);
    }
    assert!(named(&shown, 1, "receive").iter().any(|request| request.track.ends_with("requests (8)")));
    let [trouble, recovered] = ["trouble", "recovered"].map(|name| named(&shown, 1, name)[0]);
    assert!(trouble.start_ns.max(recovered.start_ns) < recovered.end_ns && trouble.track == recovered.track);
    assert_eq!(named(&shown, 0, "</script>\"")[0].track, "application");
    assert!(named(&shown, 0, "session_opened").is_empty(), "that was before the trace");
}

#[test]
fn it_records_for_a_time_and_names_the_stopped() {
    let job = Job::new();
    let ranks: [_; 3] = job.ranks(&[]);
    ring(&ranks, ENDLESS);
    ranks[2].signal(SIGSTOP);
    let run = trace(&job, &["--seconds", "0.3", "--history", "--dump", "--json"]);
    assert!(
        run.status == Some(0) && run.err.contains(&format!("pid {} is not recorded", ranks[2].pid)),
        "{run:?}"
    );
    let summary = run.json();
    assert_eq!([&summary["processes"][1]["rank"], &summary["processes"][1]["sessions"]], [1, 2]);
    assert!(trace(&job, &["keel-trace.events"]).out.contains("Wrote keel-trace.json"));
    let shown = open(job.cluster.path("keel-trace.json"));
    assert!(!named(&shown, 0, "send").is_empty() && named(&shown, 0, "session_opened").len() == 2);
    assert!(
        named(&shown, 1, "trace_ended")[0].start_ns - named(&shown, 1, "session_present")[0].start_ns
            >= 300_000_000
    );
}

#[test]
fn a_client_that_vanishes_leaves_no_trace_on_softverbs() {
    let job = Job::new();
    let ranks: [_; 1] = job.ranks(&[]);
    ring(&ranks, ENDLESS);
    let mut tool = start(&job, &["--seconds", "600"]);
    wait_until("the trace", || is_tracing(&ranks[0]));
    tool.kill().unwrap();
    tool.wait().unwrap();
    wait_until("its end", || !is_tracing(&ranks[0]));
    let run = trace(&job, &["--steps", "1", "--seconds", "0.1"]);
    assert!(run.status == Some(1) && run.err.contains("minibatch_begin_hook"), "{run:?}");
    assert!(!job.cluster.path("keel-trace.json").exists());
}

#[test]
fn it_merges_a_fatal_dump_a_drain_and_journals() {
    let job = Job::new();
    let dir = job.cluster.path("kept");
    let ranks: [_; 2] =
        job.ranks(&["NCCL_KEEL_DUMP_DIR", "NCCL_KEEL_JOURNAL_DIR"].map(|name| (name, dir.to_str().unwrap())));
    ranks.iter().for_each(|rank| rank.order(Order::BeginStep));
    let stream = ranks[0].deliver(&ranks[1], 20);
    ranks.iter().for_each(|rank| rank.order(Order::BeginStep));
    fs::create_dir_all(&dir).unwrap();
    for rank in &ranks {
        fs::write(dir.join(rank.pid.to_string()), rank.ask::<String>(Order::DrainEvents)).unwrap();
    }
    let files = || fs::read_dir(&dir).unwrap().map(|file| file.unwrap().path().display().to_string());
    let has_a_line = |file: &String| fs::read_to_string(file).unwrap().ends_with("]}\n");
    wait_until("the journals", || {
        files().filter(|file| file.ends_with(".journal")).filter(has_a_line).count() == 2
    });
    ranks[1].signal(SIGKILL);
    stream.send.set_limit(ENDLESS);
    let _ = stream.send.await_error();
    ranks[0].exit();

    let files: Vec<_> = files().collect();
    let run = trace(&job, &files.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!((run.status, files.len(), run.out.matches("rank ").count()), (Some(0), 5, 2), "{run:?}");
    let shown = open(job.cluster.path("keel-trace.json"));
    for (rank, name, count) in
        [(0, "send", 20), (1, "receive", 20), (0, "session_opened", 1), (0, "peer_died", 1)]
    {
        assert_eq!(named(&shown, rank, name).len(), count, "{name}");
    }
    assert!(named(&shown, 1, "receive").iter().all(|request| request.args["step"] == 0));
}

fn merge(contents: &str) -> (Run, TempDir) {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("input"), contents).unwrap();
    (Run::of(keel(&["trace", "input"]).current_dir(&dir)), dir)
}

const JOURNAL: &str = "{\"format\":\"keel-step-journal\",\"host\":\"a\\u001b[2J\",\"pid\":1,\"version\":1}\n";
const DUMP: &str = "{\"format\":\"keel-events\",\"version\":1,\"host\":\"a\",\"pid\":1,\"reason\":\"drain\",\"dropped\":0,\"lines\":1}\n";

#[test]
fn offline_times_keep_their_nanoseconds_and_a_journals_torn_end_is_left_out() {
    const T: u64 = 1_798_187_668_000_000_001;
    let times = [(T, T + 10), (T + 3, T + 86_400_000_000_007), (T + 10, T + 11)];
    let records = times.map(|(posted, done)| json!({"sequence": posted - T, "size": 1, "tag": 0, "posted_ns": posted, "done_ns": done}));
    let line = json!({"step": 4, "session": 3, "role": "sender", "peer": "b pid 2", "dropped": 0, "records": records});
    let (run, dir) = merge(&format!("{JOURNAL}{line}\n{{\"step\":5,\"sess"));
    assert!(run.status == Some(0) && run.err.contains("cut short") && !run.out.contains('\x1b'), "{run:?}");
    let shown = open(dir.path().join("keel-trace.json"));
    assert_eq!(shown[0].name, "step 4");
    assert!(shown[1..].iter().map(|item| (item.start_ns, item.end_ns)).eq(times));
    let rows = [1, 2, 1].map(|row| format!("connection 3 to b pid 2: requests ({row})"));
    assert!(shown[1..].iter().map(|item| &item.track).eq(&rows));
}

/// Held at once, these events would take over 100 MiB.
#[test]
fn offline_many_dumps_need_few_descriptors_and_little_memory() {
    const RANKS: usize = 100;
    const EVENTS: usize = 1500;
    let dir = TempDir::new().unwrap();
    let event = |at| {
        format!(r#"{{"time_ns":{at},"class":"application","type":"e","session":null,"fields":{{"a":1}}}}"#)
    };
    let events: String = (0..EVENTS).map(|at| event(at) + "\n").collect();
    for rank in 0..RANKS {
        let header = DUMP.replace(r#""lines":1"#, &format!(r#""rank":{rank},"lines":{EVENTS}"#));
        fs::write(dir.path().join(format!("{rank}.events")), header + &events).unwrap();
    }
    let limited = r#"ulimit -n 16 && ulimit -d 32768 && cat 1*.events | "$0" trace --json -o /dev/null /dev/stdin *.events"#;
    let run = Run::of(Command::new("sh").args(["-c", limited, env!("CARGO_BIN_EXE_keel")]).current_dir(&dir));
    let summary = run.json();
    let processes =
        summary["processes"].as_array().unwrap().iter().map(|it| json!([it["rank"], it["events"]]));
    assert!(processes.eq((0..RANKS).map(|rank| json!([rank, EVENTS]))), "{run:?}");
}

#[test]
fn offline_a_restarted_container_is_another_process() {
    let dump = |started| DUMP.replace(r#""lines":1"#, &format!(r#""started_ns":{started},"lines":0"#));
    let (run, _dir) = merge(&[dump(1), dump(2), dump(1)].concat());
    assert_eq!(run.out.matches("a pid 1").count(), 2, "{run:?}");
}

#[test]
fn offline_bad_input_gets_a_message_and_no_file() {
    for (contents, message) in [
        (String::new(), "empty"),
        ("{\"traceEvents\":[]}".into(), "neither a dump"),
        (DUMP.replace("\"version\":1", "\"version\":2"), "newer"),
        (JOURNAL.replace("\"version\":1", "\"version\":2"), "newer"),
        (DUMP.into(), "cut short"),
        (format!("{DUMP}{{\"time_ns\":\"noon\"}}\n"), "damaged at line 2"),
        (format!("{JOURNAL}\0\0\0\n"), "damaged at line 2"),
    ] {
        let (run, dir) = merge(&contents);
        assert!(run.status == Some(1) && run.err.contains("input") && run.err.contains(message), "{run:?}");
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    }
    let (_, dir) = merge(JOURNAL);
    for (arguments, message) in [
        (&["input", "-o", "./input"][..], "one of the files"),
        (&["-o", "input"], "a dump or a journal"),
        (&["input", "-o", "no/such"], "cannot write no/such"),
        (&["missing"], "cannot read missing"),
        (&["input", "--seconds", "1"], "cannot be used with"),
        (&["--dir", ".", "--seconds", "601"], "600 seconds at most"),
        (&["--dir", "."], "no Keel process"),
    ] {
        let run = Run::of(keel(&["trace"]).args(arguments).current_dir(&dir));
        assert!(run.status != Some(0) && run.err.contains(message), "{run:?}");
    }
}
