//! The fault counters, the history that they rest on, and `keel history`.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use keel_driver::Code;
use keel_rig::fabric::{A0, A1, B0, B1, Fault, Nic};
use keel_rig::{Order, Rank, wait_until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::degraded::pair;
use crate::harness::{Job, Run, keel};
use crate::metrics::{Server, series};
use crate::mock::{HOSTILE, assert_harmless};
use crate::status::has_line;

/// The sum of the host's series of this name that have `label`. There must be one.
#[track_caller]
fn total(job: &Job, name: &str, label: &str) -> f64 {
    let all = series(&job.keel(&["metrics", "--host"]).out);
    let is_it = |series: &str| series.starts_with(&format!("keel_{name}{{")) && series.contains(label);
    all.iter().filter(|it| is_it(it.0)).map(|it| *it.1).reduce(|sum, more| sum + more).expect(name)
}

/// For A0, A1, B0 and B1.
fn by_nic(job: &Job, name: &str) -> [f64; 4] {
    [A0, A1, B0, B1].map(|nic| total(job, name, &format!("nic=\"{}\"", job.name(nic))))
}

/// A rank on side A with no connection.
fn idle(job: &Job, settings: &[(&str, &str)]) -> Rank {
    let rank = job.rank(0, &[A0, A1], settings);
    rank.listen(1);
    rank
}

fn faults_seen(job: &Job, rank: &Rank, nic: Nic) -> u64 {
    rank.snapshot()["faults"]["nics"][job.name(nic)]["faults"]["port_down"].as_u64().unwrap_or(0)
}

/// Pulls a cable and puts it back, and waits for a rank on that side to see both.
pub fn flap(job: &Job, rank: &Rank, nic: Nic) {
    let before = faults_seen(job, rank, nic);
    job.inject(nic, Fault::Cable);
    wait_until("the fault", || faults_seen(job, rank, nic) > before);
    job.repair(nic, Fault::Cable);
    wait_until("the repair", || !rank.each("nics", "is_up").contains(&json!(false)));
}

/// Once they have exited, all that they saw is written.
fn exit<const N: usize>(ranks: [Rank; N]) {
    ranks.iter().for_each(Rank::exit);
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|it| it == "history")).collect()
}

#[test]
fn an_idle_nic_s_flaps_count_once_for_all_ranks_and_outlast_the_job_on_softverbs() {
    let job = Job::new();
    assert_eq!((by_nic(&job, "nic_faults_total"), by_nic(&job, "port_up")), ([0.0; 4], [1.0; 4]));
    assert!(job.keel(&["history"]).out.starts_with("no fault is recorded under"));

    let ranks = [(); 3].map(|()| idle(&job, &[("SLURM_JOB_ID", "41")]));
    // It reads all ten events at once, and finds the port as it was.
    ranks[2].signal(Signal::SIGSTOP);
    (0..5).for_each(|_| flap(&job, &ranks[0], A1));
    ranks[2].signal(Signal::SIGCONT);
    wait_until("every rank's count", || ranks.iter().all(|rank| faults_seen(&job, rank, A1) == 5));
    exit(ranks);
    assert_eq!(by_nic(&job, "nic_faults_total"), [0.0, 5.0, 0.0, 0.0]);

    // The next job is killed.
    let rank = idle(&job, &[("SLURM_JOB_ID", "42")]);
    [A1, A0].into_iter().for_each(|nic| flap(&job, &rank, nic));
    wait_until("the history", || by_nic(&job, "nic_faults_total") == [1.0, 6.0, 0.0, 0.0]);
    let (host, all) = (job.keel(&["metrics", "--host"]).out, job.keel(&["metrics"]).out);
    let labels = format!("job_id=\"42\",version=\"{}\"}} 1", env!("CARGO_PKG_VERSION"));
    assert!(host.contains(&format!("keel_job_processes{{{labels}")) && !host.contains("pid="), "{host}");
    assert!(
        has_line(&all, &["keel_process_info", "job_id=\"42\""]) && all.contains("keel_nic_faults_total{")
    );
    drop(rank);
    assert_eq!(by_nic(&job, "nic_faults_total"), [1.0, 6.0, 0.0, 0.0]);
    assert_eq!(total(&job, "paused_seconds_total", ""), 0.0);

    let text = job.keel(&["history"]).out;
    println!("{text}");
    assert!(has_line(text.lines().nth(1).unwrap(), &[&job.name(A1), " 6 "]), "{text}");
    assert!(has_line(&text, &["port down, and back after", "(job 41)"]), "{text}");
    let count = |more: &[&str]| {
        job.keel(&[&["history", "--json"], more].concat()).json()["records"].as_array().unwrap().len()
    };
    let counts = [
        &["--job", "42"],
        &["--nic", &job.name(A0)],
        &["--since", "1h"],
        &["--since", "2200-01-01 00:00:00"],
    ];
    assert_eq!(counts.map(|more| count(more)), [2, 1, 7, 0]);
}

#[test]
fn a_pulled_cable_counts_only_at_its_own_nic_and_a_drill_nowhere_on_softverbs() {
    let job = Job::new();
    let ranks = pair(&job, &[("NCCL_KEEL_DRILL", "1"), ("MINIBATCH_HOOK", "0")]);
    let streams = [ranks[0].stream_to(&ranks[1]), ranks[1].stream_to(&ranks[0])];
    ranks[0].order(Order::BeginStep);
    ranks[0].warning(&["drill", "2 of 2"]);
    assert!(ranks.iter().all(|rank| rank.snapshot()["faults"]["nics"] == json!({})));

    job.inject(B0, Fault::Cable);
    wait_until("the move", || by_nic(&job, "nic_displaced_connections") == [0.0, 0.0, 2.0, 0.0]);
    assert_eq!(total(&job, "nic_degraded", ""), total(&job, "nic_degraded", "reason=\"port_down\""));
    wait_until("the peer", || total(&job, "degraded_connections", "peer") == 2.0);
    streams.into_iter().for_each(|stream| stream.finish());
    exit(ranks);
    assert_eq!(by_nic(&job, "nic_faults_total"), [0.0, 0.0, 1.0, 0.0]);
    assert_eq!(by_nic(&job, "nic_path_faults_total"), [0.0; 4]);
    assert_eq!(by_nic(&job, "nic_paused_seconds_total").map(|it| it > 0.0), [false, false, true, false]);
    assert!(total(&job, "paused_seconds_total", "peer") > 0.0);
    let text = job.keel(&["history"]).out;
    assert!(text.contains(&job.name(B0)) && !text.contains(&job.name(A0)), "{text}");
}

#[test]
fn a_drain_is_no_fault_and_shows_with_no_job_on_softverbs() {
    let job = Job::new();
    let ranks = pair(&job, &[]);
    let stream = ranks[0].stream_to(&ranks[1]);
    assert_eq!(job.keel(&["drain", &job.name(A0)]).status, Some(0));
    stream.finish();
    exit(ranks);
    assert_eq!(total(&job, "nic_degraded", &format!("nic=\"{}\",reason=\"drained\"", job.name(A0))), 1.0);
    assert!(files(&job.sockets()).is_empty());
}

#[test]
fn silent_loss_that_heals_with_no_move_is_counted_and_blames_no_nic_on_softverbs() {
    let job = Job::new();
    let ranks = job.ranks::<2>(&[]);
    let streams = [ranks[0].stream_to(&ranks[1]), ranks[0].stream_to(&ranks[1])];
    job.inject(A0, Fault::BlackHole);
    // It is counted while it lasts, since the job may be killed.
    wait_until("the pause", || total(&job, "paused_seconds_total", "path") >= 2.0);
    wait_until("the fault", || ranks[0].warnings().concat().contains("fault"));
    job.repair(A0, Fault::BlackHole);
    streams.into_iter().for_each(|stream| stream.finish());
    wait_until("the end", || ranks[0].each("sessions", "state") == ["running"; 2]);
    exit(ranks);
    assert_eq!([by_nic(&job, "nic_faults_total"), by_nic(&job, "nic_paused_seconds_total")], [[0.0; 4]; 2]);
    assert_eq!(by_nic(&job, "nic_path_faults_total")[..2], [1.0, 0.0]);
    assert!(has_line(&job.keel(&["history"]).out, &["on the path to", &job.name(B0), "either end"]));
}

#[test]
fn each_kind_of_nic_fault_counts_once_and_a_dead_peer_not_at_all_on_softverbs() {
    let job = Job::new();
    let [rank, peer] = pair(&job, &[]);
    let stream = rank.stream_to(&peer);
    for fault in [Fault::InterfaceDown, Fault::Reset] {
        for is_present in [true, false] {
            job.set_faults(&[(A1, fault)], is_present);
            wait_until("the change", || rank.each("nics", "is_up")[1] != is_present);
        }
    }
    job.inject(A1, Fault::NoAddress);
    wait_until("the new address", || total(&job, "nic_faults_total", "address_changed") == 1.0);
    job.repair(A1, Fault::NoAddress);
    peer.signal(Signal::SIGKILL);
    assert_eq!(stream.send.await_error(), Code::REMOTE_ERROR);
    exit([rank]);
    assert_eq!(by_nic(&job, "nic_faults_total"), [0.0, 3.0, 0.0, 0.0]);
    assert_eq!(by_nic(&job, "nic_path_faults_total"), [0.0; 4]);
}

#[test]
fn a_full_disk_costs_one_warning_and_no_record_on_softverbs() {
    let job = Job::new();
    // The limit below would end a rank that logs to a file.
    let rank = job.start(&[A0], &["env", "-u", "NCCL_DEBUG"], &[]);
    rank.order(Order::Init { table: 12 });
    rank.listen(1);
    flap(&job, &rank, A0);
    wait_until("the history", || job.keel(&["history"]).out.contains("back after"));
    // Writes now fail half way, as they do on a full disk.
    let limit_files = |bytes| {
        let limit = libc::rlimit { rlim_cur: bytes, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: it only reads `limit`.
        let status =
            unsafe { libc::prlimit(rank.pid as i32, libc::RLIMIT_FSIZE, &limit, std::ptr::null_mut()) };
        assert_eq!(status, 0);
    };
    let before = fs::read(&files(&job.sockets())[0]).unwrap();
    limit_files(100);
    (0..2).for_each(|_| flap(&job, &rank, A0));
    wait_until("the failure", || rank.snapshot()["writes_history"] == false);
    assert_eq!(fs::read(&files(&job.sockets())[0]).unwrap(), before);
    assert_eq!(by_nic(&job, "nic_faults_total"), [3.0, 0.0, 0.0, 0.0]);
    limit_files(libc::RLIM_INFINITY);
    assert_eq!(rank.warnings().iter().filter(|text| text.contains("fault history")).count(), 1);
    exit([rank]);
    assert_eq!(by_nic(&job, "nic_faults_total"), [3.0, 0.0, 0.0, 0.0]);
}

#[test]
fn a_lock_that_stays_held_is_a_failure_to_write_on_softverbs() {
    let job = Job::new();
    let rank = idle(&job, &[]);
    flap(&job, &rank, A0);
    wait_until("the history", || !files(&job.sockets()).is_empty());
    let held = File::open(files(&job.sockets())[0].with_extension("lock")).unwrap();
    let held = nix::fcntl::Flock::lock(held, nix::fcntl::FlockArg::LockExclusive).unwrap();
    flap(&job, &rank, A0);
    wait_until("the failure", || rank.snapshot()["writes_history"] == false);
    drop(held);
    exit([rank]);
    assert_eq!(by_nic(&job, "nic_faults_total"), [2.0, 0.0, 0.0, 0.0]);
}

#[test]
fn it_can_be_moved_or_turned_off_and_a_server_s_counters_outlast_its_files_on_softverbs() {
    let job = Job::new();
    let dir = job.cluster.path("elsewhere");
    let settings = [("NCCL_KEEL_HISTORY_DIR", dir.to_str().unwrap()), ("NCCL_KEEL_HISTORY", "0")];
    let (_server, address) = Server::of_metrics(&job, &["--host", "--history-dir", settings[0].1]);
    for count in 1..=2 {
        let ranks = settings.map(|setting| idle(&job, &[setting]));
        flap(&job, &ranks[0], A0);
        exit(ranks);
        let (mut stream, mut reply) = (TcpStream::connect(&address).unwrap(), String::new());
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        assert!(
            reply.contains(&format!("{{cause=\"port_down\",nic=\"{}\"}} {count}\n", job.name(A0))),
            "{reply}"
        );
        fs::remove_dir_all(&dir).unwrap();
    }
    assert!(files(&job.sockets()).is_empty());
}

#[test]
#[ignore = "needs root, which the guest has"]
fn a_flap_that_two_users_saw_counts_once() {
    let job = Job::new();
    for (path, mode) in [(job.path(""), 0o755), (job.sockets(), 0o1777)] {
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }
    let ranks = [61001, 61002].map(|user| {
        let rank = job.rank(0, &[A0, A1], &[]);
        rank.order(Order::BecomeUser(user));
        rank.listen(1);
        rank
    });
    for (count, fault) in [(1, Fault::Cable), (2, Fault::InterfaceDown)] {
        job.inject(A1, fault);
        wait_until("the fault", || ranks.iter().all(|rank| rank.each("nics", "is_up")[1] == false));
        wait_until("the history", || total(&job, "nic_faults_total", &job.name(A1)) >= f64::from(count));
        assert_eq!(total(&job, "port_up", &job.name(A1)), 0.0);
        job.repair(A1, fault);
        wait_until("the repair", || ranks.iter().all(|rank| rank.each("nics", "is_up")[1] == true));
    }
    assert!(ranks.iter().all(|rank| rank.snapshot()["writes_history"] == true));
    exit(ranks);
    assert_eq!(total(&job, "nic_faults_total", ""), 2.0);
}

fn history_of(host: &str, nic: &str, faults: u64) -> String {
    let record = |second: u64| {
        let time_ns = second * 1_000_000_000;
        json!({ "time_ns": time_ns, "kind": "fault", "host": host, "nic": nic, "end": "local", "cause": "port_down" })
    };
    let lines =
        [json!({ "format": "keel-history", "version": 1 })].into_iter().chain((0..faults).map(record));
    lines.map(|line| format!("{line}\n")).collect()
}

#[test]
fn many_hosts_are_merged_from_files_directories_and_standard_input_offline() {
    let dir = tempfile::tempdir().unwrap();
    let path = |name: &str| dir.path().join(name).display().to_string();
    let history = |arguments: &[&str]| Run::of(keel(&["history"]).args(arguments));
    let ranking = |run: Run| {
        let nics = run.json()["nics"].as_array().unwrap().clone();
        Value::from_iter(nics.iter().map(|nic| json!([nic["host"], nic["faults"]])))
    };
    fs::create_dir_all(path("all/b/var/tmp")).unwrap();
    fs::write(path("a"), history_of("a", "mlx5_0", 2)).unwrap();
    fs::write(path("all/a.json"), history(&["--json", &path("a")]).out).unwrap();
    fs::write(path("all/b/var/tmp/keel-0-1-2.history"), history_of("b", "mlx5_0", 20) + "{\"time_ns\":")
        .unwrap();
    fs::write(path("all/keel-0-1-3.history"), history_of(HOSTILE, HOSTILE, 1)).unwrap();
    fs::write(path("all/notes"), "no history").unwrap();
    symlink("/dev/zero", path("all/keel-0-1-4.history")).unwrap();
    nix::unistd::mkfifo(&*path("all/keel-0-1-5.history"), nix::sys::stat::Mode::S_IRWXU).unwrap();

    let run = history(&[&path("all"), &path("a")]);
    assert!(
        run.status == Some(0) && run.err.lines().count() == 3 && run.err.contains("1 damaged line"),
        "{run:?}"
    );
    assert_harmless(&run.out);
    assert!(run.out.contains("  1970-01-01T00:00:19Z  port down\n  and 12 more; --all"), "{run:?}");
    assert_eq!(
        ranking(history(&["--json", &path("all"), &path("a")])),
        json!([["b", 20], ["a", 2], [HOSTILE, 1]])
    );

    fs::write(path("joined"), history_of("c", "mlx5_1", 3) + &history(&["--json", &path("a")]).out).unwrap();
    let piped = Run::of(keel(&["history", "--json", "-"]).stdin(File::open(path("joined")).unwrap()));
    assert_eq!(ranking(piped), json!([["c", 3], ["a", 2]]));

    fs::write(path("newer"), "{\"format\":\"keel-history\",\"version\":2}\n").unwrap();
    for (name, message) in
        [("newer", "newer than this tool"), ("all/notes", "not a keel-history"), ("absent", "No such")]
    {
        let run = history(&[&path(name), &path("a")]);
        assert!(
            run.status == Some(1) && run.err.contains(message) && run.out.contains("mlx5_0@a"),
            "{run:?}"
        );
    }
    assert_eq!(history(&["--since", "lately"]).status, Some(2));
}
