//! The query socket: its life, who may ask, and clients that misbehave.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use keel_driver::DEFAULT_TIMEOUT;
use keel_rig::fabric::A0;
use keel_rig::{Order, Rank, Settings, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use serde_json::{Value, json};

use crate::harness::{Job, Run};
use crate::mock::{HOSTILE, assert_harmless};

const ASK: &[u8] = b"{\"version\":1,\"ask\":\"status\"}\n";

/// A rank whose service has started.
pub fn listening(job: &Job, settings: Settings) -> Rank {
    let rank = job.rank(0, &[A0], settings);
    rank.ask::<Value>(Order::Address);
    rank
}

fn entries(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect()
}

pub fn socket_of(job: &Job, rank: &Rank) -> PathBuf {
    let status = job.keel(&["status", "--json", "--pid", &rank.pid.to_string()]).json();
    status["processes"][0]["socket"].as_str().unwrap_or_else(|| panic!("{status}")).into()
}

fn connect(socket: &Path) -> UnixStream {
    let stream = UnixStream::connect(socket).unwrap();
    stream.set_read_timeout(Some(DEFAULT_TIMEOUT)).unwrap();
    stream
}

fn say(socket: &Path, request: &[u8]) -> Value {
    let mut stream = connect(socket);
    let _ = stream.write_all(request).and_then(|()| stream.shutdown(Shutdown::Write));
    serde_json::Deserializer::from_reader(std::io::BufReader::new(stream))
        .into_iter()
        .next()
        .unwrap()
        .unwrap()
}

#[test]
fn it_goes_at_finalize_and_at_exit_and_is_tidied_after_a_kill() {
    let job = Job::new();
    for end in [|rank: &Rank| rank.order(Order::CheckLeaks), Rank::exit] {
        let rank = listening(&job, &[]);
        assert!(socket_of(&job, &rank).exists());
        end(&rank);
        assert_eq!(entries(&job.sockets()), Vec::<PathBuf>::new());
    }
    drop(listening(&job, &[]));
    assert_eq!(entries(&job.sockets()).len(), 1);
    let status = job.keel(&["status", "--json"]).json();
    assert_eq!(json!([status["processes"], status["stopped"]]), json!([[], []]));
    assert_eq!(entries(&job.sockets()), Vec::<PathBuf>::new());
}

#[test]
fn a_forked_child_neither_removes_nor_keeps_it() {
    let job = Job::new();
    let parent = listening(&job, &[]);
    let socket = socket_of(&job, &parent);
    job.cluster.fork(&parent).exit();
    assert_eq!(say(&socket, ASK)["answer"]["pid"], parent.pid);
    let _orphan = job.cluster.fork(&parent);
    drop(parent);
    assert_eq!(job.keel(&["status", "--json"]).json()["stopped"], json!([]));
    assert!(!socket.exists());
}

#[test]
fn a_job_without_it_loses_nothing_but_a_line_of_log() {
    let job = Job::new();
    let file = job.cluster.path("a file");
    fs::write(&file, "").unwrap();
    let off = listening(&job, &[("NCCL_KEEL_QUERY", "0")]);
    let failed = listening(&job, &[("NCCL_KEEL_QUERY_DIR", file.to_str().unwrap())]);
    off.deliver(&failed, 10);
    assert_eq!((off.warnings().len(), failed.warnings().len()), (0, 1));
    failed.warning(&["no query socket", "a file", "NCCL_KEEL_QUERY_DIR"]);
    assert!(entries(&job.sockets()).is_empty());
}

#[test]
fn bad_requests_get_a_reason() {
    let job = Job::new();
    let rank = listening(&job, &[]);
    let socket = socket_of(&job, &rank);
    for (request, reason) in [
        (&b"\xff\x00\n"[..], "not understood"),
        (b"{\"version\":1,\"ask\":\"tea\"}\n", "tea"),
        (b"{\"version\":2,\"ask\":\"status\"}\n", "version 2"),
        (&[b'['; 10_000], "not understood"),
        (&[b' '; 100_000], "16384 bytes"),
    ] {
        let reply = say(&socket, request);
        assert!(reply["version"] == 1 && reply["error"].as_str().unwrap().contains(reason), "{reply}");
    }
    assert_eq!(say(&socket, ASK.trim_ascii())["answer"]["pid"], rank.pid);
    assert_eq!(rank.warnings(), [""; 0]);
}

#[test]
fn silent_clients_hold_up_neither_the_job_nor_the_tool_and_are_dropped() {
    let job = Job::new();
    let [rank, peer] = job.ranks(&[]);
    let stream = rank.stream_to(&peer);
    let sockets = || rank.usage().sockets;
    let (before, socket) = (sockets(), socket_of(&job, &rank));
    let mut silent: Vec<_> = (0..40).map(|_| connect(&socket)).collect();
    silent.iter_mut().step_by(2).for_each(|client| _ = client.write_all(&ASK[..9]));
    assert_eq!(socket_of(&job, &rank), socket);
    assert!(sockets() <= before + 8);
    peer.deliver(&rank, 10);
    for mut client in silent {
        let end = client.read(&mut [0]).map_err(|cause| cause.kind());
        assert!(matches!(end, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{end:?}");
    }
    wait_until("their sockets to close", || sockets() <= before);
    stream.finish();
    assert_eq!(rank.warnings(), [""; 0]);
}

#[test]
fn a_long_answer_waits_for_a_slow_reader_while_others_are_served_on_softverbs() {
    const PAIRS: usize = 300;
    let job = Job::new();
    let rank = listening(&job, &[]);
    let streams: Vec<_> = (0..PAIRS).map(|_| rank.connect_to(&rank, 0)).collect();
    streams.iter().for_each(|stream| stream.await_messages(0));
    let (socket, mut first) = (socket_of(&job, &rank), [0]);
    let pid = rank.pid;
    std::thread::scope(|scope| {
        for _ in 0..12 {
            scope.spawn(|| assert_eq!(say(&socket, ASK)["answer"]["pid"], pid));
        }
    });
    let (mut slow, mut answer) = (connect(&socket), Vec::new());
    slow.write_all(ASK).and_then(|()| slow.read_exact(&mut first)).unwrap();
    assert_eq!(socket_of(&job, &rank), socket);
    first.chain(slow).read_to_end(&mut answer).unwrap();
    assert!(answer.len() > 1 << 18, "it must not fit a socket's buffer");
    assert_eq!(
        serde_json::from_slice::<Value>(&answer).unwrap()["answer"]["sessions"].as_array().unwrap().len(),
        2 * PAIRS
    );
}

#[test]
#[ignore = "needs root, which the guest has"]
fn only_the_same_user_and_root_may_ask() {
    assert!(geteuid().is_root(), "changing the user needs root");
    let (owner, other_user) = (61001, 61002);
    let job = Job::new();
    let open = |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    open(job.sockets().parent().unwrap(), 0o755);
    open(&job.sockets(), 0o1777);
    // The checkout may be closed to other users.
    let tool = job.cluster.path("keel");
    assert!(Command::new("install").arg(env!("CARGO_BIN_EXE_keel")).arg(&tool).status().unwrap().success());
    let seen_by = |user| {
        let mut command = Command::new(&tool);
        let status =
            Run::of(command.args(["status", "--json", "--dir"]).arg(job.sockets()).uid(user).gid(user))
                .json();
        let each = |list: &str| {
            status[list].as_array().unwrap().iter().map(|one| one["uid"].clone()).collect::<Value>()
        };
        json!([each("processes"), each("stopped"), each("forbidden")])
    };
    let rank = job.rank(0, &[A0], &[]);
    rank.order(Order::BecomeUser(owner));
    rank.ask::<Value>(Order::Address);
    let (allowed, refused) = (json!([[owner], [], []]), json!([[], [], [owner]]));
    assert_eq!([0, owner, other_user].map(seen_by), [allowed.clone(), allowed, refused.clone()]);

    // The process checks for itself, whatever the modes are.
    let socket = socket_of(&job, &rank);
    open(socket.parent().unwrap(), 0o755);
    assert_eq!(seen_by(other_user), refused);
    open(&socket, 0o777);
    assert_eq!(seen_by(other_user), refused);

    // Root too refuses a directory that another user made in its name.
    let dir = socket.parent().unwrap();
    let squatted = dir.with_file_name(dir.file_name().unwrap().to_str().unwrap().replace("-61001-", "-0-"));
    fs::create_dir(&squatted)
        .and_then(|()| std::os::unix::fs::chown(&squatted, Some(other_user), None))
        .unwrap();
    open(&squatted, 0o700);
    listening(&job, &[]).warning(&["no query socket", "user 0 alone"]);
    assert!(entries(&squatted).is_empty());
}

#[test]
#[ignore = "needs the right to make namespaces, which the guest has"]
fn containers_with_one_host_name_and_one_pid_are_told_apart() {
    let job = Job::new();
    let runtimes: [Rank; 2] = job.ranks(&[]);
    runtimes.iter().for_each(|runtime| runtime.order(Order::Contain(HOSTILE.into())));
    let contained = runtimes.each_ref().map(|runtime| job.cluster.fork(runtime));
    for rank in &contained {
        rank.order(Order::Init { table: 12 });
        rank.ask::<Value>(Order::Address);
    }
    let status = job.keel(&["status", "--json"]).json();
    let [first, second] = &status["processes"].as_array().unwrap()[..] else { panic!("{status}") };
    assert!(
        [first, second].iter().all(|process| process["pid"] == 1 && process["host"] == HOSTILE),
        "{status}"
    );
    assert_ne!(first["id"], second["id"]);

    let outside = first["host_pid"].as_i64().unwrap() as i32;
    let its_status = fs::read_to_string(format!("/proc/{outside}/status")).unwrap();
    assert!(its_status.contains(&format!("PPid:\t{}\n", runtimes[0].pid)), "{its_status}");
    kill(Pid::from_raw(outside), Signal::SIGSTOP).unwrap();
    let run = job.keel(&["status", "--pid", &outside.to_string()]);
    kill(Pid::from_raw(outside), Signal::SIGCONT).unwrap();
    assert!(run.out.contains(&format!("pid {outside} (1 in its container), rank 0")), "{run:?}");
    assert!(
        run.out.contains("1 process (1 not answering)") && run.out.contains("stopped by a signal"),
        "{run:?}"
    );
    assert_harmless(&job.keel(&["status", "--json"]).out);
}
