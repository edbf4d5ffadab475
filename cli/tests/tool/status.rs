//! `keel status`

use std::fs;
use std::process::{Command, Stdio};
use std::time::Instant;

use keel_rig::fabric::{B0, Fault};
use keel_rig::{in_guest, print_time, wait_until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::harness::{Job, Run, ring};
use crate::mock::{HOSTILE, Mock, assert_harmless};
use crate::socket::{listening, socket_of};

pub fn has_line(text: &str, parts: &[&str]) -> bool {
    text.lines().any(|line| parts.iter().all(|part| line.contains(part)))
}

#[test]
fn it_shows_every_process_with_its_sessions_and_limits() {
    let job = Job::new();
    let ranks = job.ranks::<2>(&[("NCCL_KEEL_MAX_SESSIONS", "77")]);
    let streams = ring(&ranks, 20);
    let run = job.keel(&["status"]);
    println!("{}", run.out);
    assert!(run.status == Some(0) && run.err.is_empty() && !run.out.contains('\x1b'), "{run:?}");
    assert!(
        has_line(&run.out, &["2 processes, 4 connections"])
            && has_line(&run.out, &["limits: 2 of 77 connections"])
    );
    for (number, rank) in ranks.iter().enumerate() {
        assert!(has_line(&run.out, &[&format!("pid {}, rank {number}", rank.pid), "tool"]));
        assert!(has_line(&run.out, &["sender", &rank.name(), "running", " 20 ", &job.name(B0)]));
    }

    let document = job.keel(&["status", "--json", "--pid", &ranks[1].pid.to_string()]).json();
    assert_eq!(json!([document["format"], document["version"]]), json!(["keel-status", 1]));
    let [process] = &document["processes"].as_array().unwrap()[..] else { panic!("{document}") };
    assert_eq!(json!([process["pid"], process["host_pid"]]), json!([ranks[1].pid, ranks[1].pid]));
    assert_eq!(process["counters"]["bytes_sent"], streams[1].send.progress().bytes);

    let run = job.keel(&["status", "--pid", "1"]);
    assert!(run.status == Some(1) && run.err.contains("no Keel process with pid 1"), "{run:?}");
}

#[test]
fn a_job_is_selected_by_its_id_even_while_stopped_and_from_a_file() {
    let job = Job::new();
    let ranks = [("SLURM_JOB_ID", "71"), ("TORCHELASTIC_RUN_ID", "run-a"), ("NCCL_KEEL_JOB_ID", "mine")]
        .map(|id| listening(&job, &[id]));
    ranks[1].signal(Signal::SIGSTOP);
    let file = job.cluster.path("status.json");
    fs::write(&file, job.keel(&["status", "--json"]).out).unwrap();
    for command in [&["status"][..], &["status", file.to_str().unwrap()], &["top", "-n", "1"]] {
        let document = job.keel(&[command, &["--json", "--job", "71,run-a"]].concat()).json();
        for (list, id) in [("processes", "71"), ("stopped", "run-a")] {
            let [process] = &document[list].as_array().unwrap()[..] else { panic!("{document}") };
            assert_eq!([&process["job"], &process["keel_version"]], [id, env!("CARGO_PKG_VERSION")]);
        }
    }
    assert!(has_line(&job.keel(&["status", "--job", "mine"]).out, &[&ranks[2].pid.to_string(), "job mine"]));
    let run = job.keel(&["status", "--job", "7"]);
    assert!(run.status == Some(1) && run.err.contains("no Keel process of job 7 "), "{run:?}");
}

#[test]
fn it_says_what_a_session_recovers_from() {
    let job = Job::new();
    let [sender, receiver] = job.ranks(&[]);
    let stream = sender.stream_to(&receiver);
    job.inject(B0, Fault::Cable);
    wait_until("the fault to show", || {
        let text = job.keel(&["status"]).out;
        has_line(&text, &["receiver", "recovering", "path"])
            && has_line(&text, &["NIC", &job.name(B0), "is down"])
            && has_line(&text, &["  connection "])
    });
    job.repair(B0, Fault::Cable);
    stream.finish();
}

#[test]
fn a_stopped_process_is_named_even_with_a_full_backlog_and_answers_again_later() {
    let job = Job::new();
    let [stopped, peer] = job.ranks(&[]);
    let stream = stopped.stream_to(&peer);
    let (address, before) = (SockAddr::unix(socket_of(&job, &stopped)).unwrap(), stopped.snapshot());
    stopped.signal(Signal::SIGSTOP);
    let check = |what: &str| {
        let began = Instant::now();
        let document = job.keel(&["status", "--json"]).json();
        print_time(what, began);
        let [found] = &document["stopped"].as_array().unwrap()[..] else { panic!("{document}") };
        assert_eq!(json!([found["state"], document["processes"][0]["pid"]]), json!(["stopped", peer.pid]));
        for field in ["pid", "rank", "command", "name", "id", "host"] {
            assert!(found[field] == before[field] && !found[field].is_null(), "{field} in {found}");
        }
    };
    wait_until("the stop", || job.keel(&["status"]).out.contains("stopped by a signal"));
    check("status with a stopped process");
    let connect = || Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?.connect(&address);
    assert!((0..1000).any(|_| connect().is_err_and(|cause| cause.kind() == std::io::ErrorKind::WouldBlock)));
    check("the same with a full backlog");
    stopped.signal(Signal::SIGCONT);
    assert_eq!(job.keel(&["status", "--json"]).json()["stopped"], json!([]));
    stream.finish();
}

#[test]
fn a_saved_file_reads_back_and_a_damaged_or_newer_one_is_called_so() {
    let job = Job::new();
    let (_rank, file) = (listening(&job, &[]), job.cluster.path("saved.json"));
    let saved = job.keel(&["status", "--json"]).out;
    let read = |text: &str| {
        fs::write(&file, text).unwrap();
        job.keel(&["status", "--json", file.to_str().unwrap()])
    };
    assert_eq!(read(&saved).out, saved);
    let newer = saved.replacen("\"version\":1", "\"version\":2", 1);
    for (text, message) in [(&saved[..saved.len() / 2], "damaged"), (&newer, "newer")] {
        let run = read(text);
        assert!(
            run.status == Some(1) && run.err.contains("saved.json") && run.err.contains(message),
            "{run:?}"
        );
    }
}

#[test]
fn thousands_of_sessions_are_summarised_with_the_troubled_one_kept_offline() {
    let job = Job::new();
    let session =
        |id| json!({ "id": id, "role": "sender", "state": if id == 2345 { "failed" } else { "running" } });
    let _mock =
        Mock::answering(&job.sockets(), json!({ "sessions": (0..5000).map(session).collect::<Value>() }));
    let text = job.keel(&["status"]).out;
    assert!(text.lines().count() < 24 && has_line(&text, &["2345", "failed"]), "{text}");
    assert!(
        text.contains("5000 connections (1 failed, 4999 running)") && text.contains("4988 more"),
        "{text}"
    );
    assert_eq!(job.keel(&["status", "--all"]).out.matches("sender").count(), 5000);

    let mut piped = job.command(&["status", "--all"]).stdout(Stdio::piped()).spawn().unwrap();
    drop(piped.stdout.take());
    assert!(piped.wait().unwrap().success());
}

#[test]
fn hostile_names_stay_text_offline() {
    let job = Job::new();
    assert!(job.keel(&["status"]).out.contains("no Keel process"));
    assert_harmless(&job.keel(&["status", "--dir", job.cluster.path(HOSTILE).to_str().unwrap()]).out);
    let _mock = Mock::hostile(&job.sockets());
    assert_harmless(&job.keel(&["status"]).out);
    let run = job.keel(&["status", "--json"]);
    assert_harmless(&run.out);
    assert_eq!(run.json()["processes"][0]["sessions"][0]["peer"], HOSTILE);
}

#[test]
fn a_process_that_cannot_be_understood_is_listed_with_the_reason_offline() {
    let job = Job::new();
    let cases = [
        (Some("{\"version\":1,\"answer\":{\"pid\""), "unreadable", "damaged"),
        (Some("{\"version\":2,\"answer\":[]}\n"), "unreadable", "newer"),
        (Some("{\"version\":1,\"error\":\"not today\"}\n"), "unreadable", "not today"),
        (None, "silent", "probably stopped"),
    ];
    let mock = |(pid, (reply, ..)): (u32, (Option<&str>, _, _))| {
        Mock::raw(&job.sockets(), pid, reply.map(Into::into))
    };
    let _mocks: Vec<_> = (0..).zip(cases).map(mock).collect();
    let document = job.keel(&["status", "--json"]).json();
    for (pid, (_, state, detail)) in cases.into_iter().enumerate() {
        let found = &document["stopped"][pid];
        assert!(found["pid"] == pid && found["state"] == state, "{found}");
        assert!(found["detail"].as_str().unwrap().contains(detail), "{found}");
    }
}

#[test]
#[ignore = "needs the guest"]
fn a_process_in_a_paused_container_is_reported_as_stopped() {
    assert!(in_guest());
    let job = Job::new();
    let rank = listening(&job, &[]);
    // The mount goes with the shell's namespace.
    let script = r#"mount -t cgroup2 none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir paused
        echo "$1" >paused/cgroup.procs && echo 1 >paused/cgroup.freeze
        "$2" status --dir "$3"; echo 0 >paused/cgroup.freeze"#;
    let mut shell = Command::new("unshare");
    shell.args(["--mount", "sh", "-c", script, "sh", &rank.pid.to_string(), env!("CARGO_BIN_EXE_keel")]);
    let run = Run::of(shell.arg(job.sockets()));
    assert!(run.out.contains("stopped: frozen with its cgroup"), "{run:?}");
}

#[test]
fn status_and_top_keep_each_cause_and_end_offline() {
    let job = Job::new();
    let lists = ["sessions", "failed_sessions", "recent_faults"];
    let status = lists.map(|list| (list, json!([{ "cause": "port_down", "end": "peer" }])));
    let _mock = Mock::answering(&job.sockets(), Value::from_iter(status));
    for command in [&["status", "--json"][..], &["top", "--json", "-n", "1"]] {
        let document = job.keel(command).json();
        for item in lists.map(|list| &document["processes"][0][list][0]) {
            assert!(item["cause"] == "port_down" && item["end"] == "peer", "{document}");
        }
    }
}
