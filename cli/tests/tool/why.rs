//! `keel why`: each kind of root is injected among four ranks, and must be named live and from saved files.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use keel_driver::{Code, DEFAULT_TIMEOUT};
use keel_rig::fabric::{A0, A1, B0, B1, Fault, Nic};
use keel_rig::{DEPTH, ENDLESS, Order, Rank, Stream, wait_until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{Job, Run, keel, ring};

const STUCK: i32 = 3;
const ONLY_SLOW: i32 = 4;
const ONLY_DEGRADED: i32 = 5;
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const SLOW: Fault = Fault::Slow { bytes_per_second: 100_000 };
/// The messages after which the streams pause, with no request open.
const WARM_UP: u64 = 2 * DEPTH;

fn each(list: &Value, field: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}

/// Each root's kind, its ranks, and the ranks that it holds up.
pub fn roots(run: &Run) -> Value {
    let brief = |root: &Value| {
        let mut held_up = each(&root["held_up"], "rank");
        held_up.sort_by_key(Value::as_u64);
        json!([root["kind"], each(&root["processes"], "rank"), held_up])
    };
    run.json()["roots"].as_array().unwrap().iter().map(brief).collect()
}

/// Replaces the text of every error and fault.
fn reword(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(reword),
        Value::Object(fields) => {
            for (name, field) in fields {
                if field.is_string() && ["error", "trouble", "text"].contains(&name.as_str()) {
                    *field = "other words".into();
                }
                reword(field);
            }
        }
        _ => {}
    }
}

/// Saves each rank's status to a file of its own, as if each had its own host. No verdict may depend on words.
fn save(job: &Job) -> Vec<(Value, String)> {
    let all = job.keel(&["status", "--json"]).json();
    let mut files = Vec::new();
    for list in ["processes", "stopped"] {
        for process in all[list].as_array().unwrap() {
            let mut own = all.clone();
            (own["processes"], own["stopped"]) = (json!([]), json!([]));
            own[list] = json!([process]);
            reword(&mut own);
            let file = job.cluster.path(&format!("{}.json", process["rank"]));
            fs::write(&file, own.to_string()).unwrap();
            files.push((process["rank"].clone(), file.to_str().unwrap().to_owned()));
        }
    }
    files
}

fn from_files(job: &Job, leaving_out: Option<u32>) -> Run {
    let files = save(job).into_iter().filter(|(rank, _)| *rank != json!(leaving_out));
    Run::of(keel(&["why", "--json"]).args(files.map(|(_, file)| file)))
}

/// Repeats a command until its output fits, which gives the waits time to grow long enough.
#[track_caller]
fn eventually(look: impl Fn() -> Run, fits: impl Fn(&Run) -> bool) -> Run {
    let began = Instant::now();
    loop {
        let run = look();
        if fits(&run) {
            return run;
        }
        assert!(began.elapsed() < DEFAULT_TIMEOUT, "the last answer was {}{}", run.out, run.err);
        sleep(POLL_INTERVAL);
    }
}

/// Asserts these roots, live and from files, and returns the first.
#[track_caller]
fn expect(job: &Job, expected: Value) -> Value {
    let live = eventually(|| job.keel(&["why", "--json"]), |run| roots(run) == expected);
    let saved = eventually(|| from_files(job, None), |run| roots(run) == expected);
    let root = live.json()["roots"][0].clone();
    let text = eventually(|| job.keel(&["why"]), |run| run.out.contains(root["summary"].as_str().unwrap()));
    println!("{}", text.out);
    assert_eq!([live.status, saved.status, text.status], [Some(STUCK); 3]);
    root
}

#[track_caller]
fn expect_slow(job: &Job, nic: Nic, healthy: &[Nic]) {
    let names = |run: &Run| {
        let roots = run.json()["roots"].as_array().unwrap().clone();
        let nics: Vec<_> = roots.iter().flat_map(|root| each(&root["ports"], "nic")).collect();
        let has = |&nic: &Nic| nics.contains(&json!(job.name(nic)));
        run.status == Some(ONLY_SLOW) && has(&nic) && !healthy.iter().any(has)
    };
    eventually(|| job.keel(&["why", "--json"]), names);
    eventually(|| from_files(job, None), names);
    println!("{}", job.keel(&["why"]).out);
}

#[track_caller]
fn expect_health(job: &Job) {
    // An emulated machine may pause for longer than the default.
    let run = job.keel(&["why", "--after", "20"]);
    assert!(run.status == Some(0) && run.out.starts_with("Nothing is stuck among 4 processes"), "{run:?}");
}

/// Has each of these ranks post a receive and send nothing until it is filled, as in a collective.
fn wait_for_data(streams: &[Stream; 4], ranks: &[usize]) {
    ranks.iter().for_each(|rank| streams[(rank + 3) % 4].recv.set_limit(WARM_UP + 1));
}

#[test]
fn a_rank_that_never_posts_is_named_and_so_is_a_deadlock() {
    let job = Job::new();
    let ranks = job.ranks::<4>(&[]);
    let streams = ring(&ranks, WARM_UP);
    expect_health(&job);

    wait_for_data(&streams, &[3, 0, 1]);
    let root = expect(&job, json!([["never_posted", [2], [0, 1, 3]]]));
    assert_eq!(
        (&root["unposted"], &root["processes"][0]["name"]),
        (&json!(["send"]), &json!(ranks[2].name()))
    );
    eventually(|| from_files(&job, Some(2)), |run| roots(run) == json!([["not_seen", [2], [0, 1, 3]]]));
    assert_eq!(job.keel(&["why", "--after", "3600"]).status, Some(0));

    wait_for_data(&streams, &[2]);
    expect(&job, json!([["deadlock", [0, 1, 2, 3], []]]));

    streams.iter().for_each(|stream| stream.send.set_limit(WARM_UP + 1));
    streams.iter().for_each(|stream| stream.await_messages(WARM_UP + 1));
    assert_eq!(roots(&job.keel(&["why", "--json"])), json!([]));

    [2, 3, 0].into_iter().for_each(|rank| streams[rank].send.set_limit(WARM_UP + 2));
    assert_eq!(expect(&job, json!([["never_posted", [1], [0, 2, 3]]]))["unposted"], json!(["receive"]));
}

#[test]
fn a_stopped_rank_is_named_and_then_a_dead_one() {
    let job = Job::new();
    let ranks = job.ranks::<4>(&[]);
    let streams = ring(&ranks, WARM_UP);
    wait_for_data(&streams, &[0, 1, 2, 3]);
    ranks[1].signal(Signal::SIGSTOP);
    expect(&job, json!([["stopped", [1], [0, 2, 3]]]));

    ranks[1].signal(Signal::SIGCONT);
    ranks[3].signal(Signal::SIGKILL);
    let root = expect(&job, json!([["dead", [3], [0, 1, 2]]]));
    assert_eq!(root["processes"][0]["name"], ranks[3].name());

    // The neighbours abort, and rank 1 sees only that.
    assert_eq!(streams[3].recv.await_error(), Code::REMOTE_ERROR);
    [0, 2].into_iter().for_each(|rank| ranks[rank].order(Order::CloseAll));
    assert_eq!(streams[0].recv.await_error(), Code::REMOTE_ERROR);
    expect(&job, json!([["dead", [3], [0, 1, 2]]]));
}

#[test]
fn a_close_is_a_root_only_when_it_comes_early_on_softverbs() {
    let job = Job::new();
    let ranks = job.ranks::<4>(&[]);
    let streams = ring(&ranks, WARM_UP);
    ranks[2].shut_down();
    wait_until("the close", || ranks[3].each("sessions", "state").contains(&json!("peer_closed")));
    assert_eq!(roots(&job.keel(&["why", "--json"])), json!([]));

    wait_for_data(&streams, &[3]);
    expect(&job, json!([["closed_early", [2], [3]]]));
}

#[test]
fn a_rank_that_cancels_is_named_as_failed_on_softverbs() {
    let job = Job::new();
    let ranks = job.ranks::<4>(&[]);
    ring(&ranks, WARM_UP);
    ranks[0].ask::<usize>(Order::CancelAll);
    assert!(
        expect(&job, json!([["failed", [0], [1, 3]]]))["evidence"].to_string().contains("keel_cancel_all")
    );
}

#[test]
fn a_pulled_cable_is_named_while_the_job_holds_and_after_it_has_failed() {
    let job = Job::new();
    let ranks = job.ranks::<4>(&[("NCCL_KEEL_HOLD_MSEC", "8000")]);
    let streams = ring(&ranks, WARM_UP);
    wait_for_data(&streams, &[0, 1, 2, 3]);
    job.inject(A1, Fault::Cable);
    let expected = json!([["path_down", [2], [0, 1, 2, 3]]]);
    assert_eq!(each(&expect(&job, expected.clone())["ports"], "nic"), [job.name(A1)]);

    assert_eq!(streams[1].recv.await_error(), Code::REMOTE_ERROR);
    assert_eq!(streams[2].recv.await_error(), Code::REMOTE_ERROR);
    assert!(expect(&job, expected)["remedy"].to_string().contains("restart"));
    let without_it = roots(&from_files(&job, Some(2)));
    assert_eq!(without_it, json!([["path_down", [2], [0, 1, 3]]]));
}

#[test]
fn a_port_that_drops_everything_is_named_and_a_second_root_beside_it() {
    let job = Job::new();
    let ranks = job.ranks::<4>(&[]);
    ring(&ranks, ENDLESS);
    job.inject(B0, Fault::RoceDropped);
    let root = expect(&job, json!([["path_down", [1], [0, 1, 2]]]));
    assert_eq!(each(&root["ports"], "nic"), [job.name(B0)]);

    ranks[3].signal(Signal::SIGSTOP);
    expect(&job, json!([["stopped", [3], [0, 2]], ["path_down", [1], [0, 1, 2]]]));
}

/// Asserts health under traffic, for the few seconds that rates need.
fn expect_busy_health(job: &Job) {
    for _ in 0..3 {
        sleep(Duration::from_secs(1));
        expect_health(job);
    }
}

#[test]
fn a_slow_link_is_named_and_a_busy_job_is_healthy() {
    let job = Job::new();
    let ranks = job.ranks::<4>(&[]);
    ring(&ranks, ENDLESS);
    expect_busy_health(&job);
    job.inject(B1, SLOW);
    expect_slow(&job, B1, &[B0]);
}

#[test]
fn a_slow_member_of_a_fused_device_is_named_on_softverbs() {
    let job = Job::new();
    let nics = [[A0, A1], [B0, B1]];
    let ranks: [Rank; 4] = [0, 1, 2, 3].map(|rank| job.rank(rank, &nics[rank % 2], &[]));
    (0..4).for_each(|rank| ranks[rank].order(Order::UseDevices(job.names(&nics[rank % 2]))));
    ring(&ranks, ENDLESS);
    expect_busy_health(&job);
    job.inject(B1, SLOW);
    expect_slow(&job, B1, &[A0, B0]);
}

#[test]
fn a_job_on_a_standby_is_degraded_by_a_nic_or_by_a_route_on_softverbs() {
    let job = Job::new();
    let ranks = crate::degraded::pair(&job, &[]);
    let _stream = ranks[0].stream_to(&ranks[1]);
    let look = || job.keel(&["why", "--json", "--after", "20"]);
    for (fault, reason, at_fault, nics) in [
        (Fault::Cable, "port_down", vec![1], vec![B0]),
        (Fault::BlackHole, "path_failed", vec![0, 1], vec![A0, B0]),
    ] {
        job.inject(B0, fault);
        let is_named = |run: &Run| {
            roots(run) == json!([["degraded", at_fault, [0, 1]]])
                && run.json()["roots"][0]["reason"] == reason
        };
        let run = eventually(look, is_named);
        assert_eq!(json!(each(&run.json()["roots"][0]["ports"], "nic")), json!(job.names(&nics)));
        assert_eq!(run.status, Some(ONLY_DEGRADED));
        eventually(|| from_files(&job, None), is_named);
        let text = job.keel(&["why", "--after", "20"]).out;
        assert!(text.starts_with("Degraded: ") && text.contains(&reason.replace('_', " ")), "{text}");
        println!("{text}");
        job.repair(B0, fault);
        eventually(look, |run| run.status == Some(0));
    }
}

#[test]
fn bad_files_are_called_so_and_hide_no_root_on_softverbs() {
    let job = Job::new();
    let run = job.keel(&["why"]);
    assert!(run.status == Some(1) && run.err.contains("no Keel process"), "{run:?}");
    assert_eq!(job.keel(&["why", "--slow-factor", "1"]).status, Some(2));

    let ranks = job.ranks::<4>(&[]);
    ring(&ranks, WARM_UP);
    let newer = json!({"format": "keel-status", "version": 99}).to_string();
    let bad = job.cluster.path("bad.json");
    for (text, message) in [("", "damaged"), (&newer, "newer")] {
        fs::write(&bad, text).unwrap();
        for good in [vec![], save(&job)] {
            let run = Run::of(keel(&["why"]).arg(&bad).args(good.into_iter().map(|(_, file)| file)));
            assert!(
                run.status == Some(1) && run.err.contains("bad.json") && run.err.contains(message),
                "{run:?}"
            );
        }
    }
    ranks[0].signal(Signal::SIGSTOP);
    let run = Run::of(keel(&["why"]).arg(&bad).args(save(&job).into_iter().map(|(_, file)| file)));
    assert!(
        run.status == Some(STUCK) && run.out.contains("Stopped: rank 0") && run.out.contains("newer"),
        "{run:?}"
    );
}

/// The roots of a status file that a release wrote, after `edit` has changed its list of processes.
fn roots_of_stored(name: &str, edit: impl FnOnce(&mut Vec<Value>)) -> Value {
    let path = format!("{}/../tests/released/files/status-{name}.json", env!("CARGO_MANIFEST_DIR"));
    let mut status: Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    edit(status["processes"].as_array_mut().unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, status.to_string()).unwrap();
    roots(&Run::of(keel(&["why", "--json", "--after", "0.2"]).arg(file.path())))
}

#[test]
fn an_errors_cause_decides_and_its_words_only_if_it_has_none_offline() {
    let abort = "the peer failed: a buffer was deregistered with a request still open, as after an abort";
    for (words, cause, end, kind) in [
        ("node1 pid 2 has exited or was killed", "peer_died", "peer", "dead"),
        ("no path came back within 300 s", "hold_expired", "path", "path_down"),
        ("the peer failed: no pair of NICs can carry RDMA", "no_path", "path", "path_down"),
        ("NCCL_KEEL_RECOVERY=0 forbids a recovery", "recovery_disabled", "path", "path_down"),
        ("cannot reach the peer over TCP", "tcp_unreachable", "path", "path_down"),
        (abort, "buffer_deregistered", "peer", "closed_early"),
        ("the peer failed: a protection error", "memory_access", "peer", "failed"),
        ("a protection error", "of_a_later_release", "local", "failed"),
    ] {
        // Rank 0's failed connection to rank 1.
        let with = |error: &str, cause: Value, end: Value| {
            roots_of_stored("dead", |processes| {
                let session = &mut processes[0]["sessions"][0];
                (session["error"], session["cause"], session["end"]) = (error.into(), cause, end);
            })
        };
        let old = with(words, Value::Null, Value::Null);
        assert!(old.as_array().unwrap().iter().any(|root| root[0] == kind), "{words}: {old}");
        for other_words in ["reworded", abort, "no path came back"] {
            assert_eq!(with(other_words, cause.into(), end.into()), old, "{cause}: {other_words}");
        }
    }
}

#[test]
fn the_words_of_a_release_without_causes_name_the_dead_port_of_a_missing_host_offline() {
    let roots = roots_of_stored("path-down", |processes| processes.retain(|process| process["rank"] == 0));
    assert_eq!(roots, json!([["path_down", [1], [0]]]));
}
