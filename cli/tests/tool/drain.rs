//! `keel drain`, `undrain` and `drill`, under streams of which every byte is checked.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use keel_rig::fabric::{A0, A1, B0, B1, Fault};
use keel_rig::{Order, Rank, Settings, Stream, wait_until};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{Job, Run, ring};

/// Two ranks with a standby each.
fn pair(job: &Job, settings: Settings) -> [Rank; 2] {
    [(0, [A0, A1]), (1, [B0, B1])].map(|(number, nics)| {
        let rank = job.rank(number, &nics, settings);
        rank.order(Order::UseDevices(job.names(&nics[..1])));
        rank
    })
}

/// The NIC under each rail of each connection.
fn nics(rank: &Rank) -> Vec<String> {
    let rails = rank.each("sessions", "rails");
    let rails = rails.iter().flat_map(|rails| rails.as_array().unwrap());
    rails.map(|rail| rail["nic"].as_str().unwrap().into()).collect()
}

#[track_caller]
fn expect(run: Run, status: i32, words: &[&str]) {
    let text = format!("{}{}", run.out, run.err);
    assert!(run.status == Some(status) && words.iter().all(|word| text.contains(word)), "{run:?}");
}

fn assert_no_fault(ranks: &[Rank]) {
    for rank in ranks {
        assert_eq!(rank.snapshot()["recent_faults"], json!([]));
        assert!(!rank.log().concat().contains("fault"), "{:#?}", rank.log());
    }
}

#[test]
fn busy_and_idle_connections_leave_with_no_fault_and_return() {
    let job = Job::new();
    let (ranks, [a0, a1]) = (pair(&job, &[]), [A0, A1].map(|nic| job.name(nic)));
    let streams = ring(&ranks, keel_rig::ENDLESS);
    let _idle = ranks[1].deliver(&ranks[0], 3);
    expect(job.keel(&["drain"]), 0, &["no NIC is drained"]);
    expect(job.keel(&["drain", &a0]), 0, &["3 connections moved off it, and 0 stayed"]);
    assert_eq!(nics(&ranks[0]), [&*a1; 3]);
    streams.iter().for_each(|stream| stream.await_progress());
    expect(job.keel(&["status"]), 0, &[&format!("{a0} (drained, 3 connections displaced)")]);
    expect(job.keel(&["devices"]), 0, &["drained"]);
    assert_eq!(job.keel(&["drain", "--json"]).json()["drains"][0]["nic"], a0);

    // The repair.
    job.inject(A0, Fault::Cable);
    streams.iter().for_each(|stream| stream.await_progress());
    job.repair(A0, Fault::Cable);
    wait_until("the port", || ranks[0].each("nics", "is_up") == [true; 2]);
    expect(job.keel(&["undrain", &a0]), 0, &["back in use: 3 connections returned"]);
    assert_eq!(nics(&ranks[0]), [&*a0; 3]);
    expect(job.keel(&["undrain", &a0]), 0, &["was not drained"]);
    streams.into_iter().for_each(Stream::finish);
    assert_eq!(ranks[1].each("sessions", "epoch"), [2; 3]);
    assert_no_fault(&ranks[1..]);
    assert!(!ranks[0].log().concat().contains("fault"));
}

#[test]
fn a_fused_device_goes_on_with_its_other_member_on_softverbs() {
    let job = Job::new();
    let ranks = [job.rank(0, &[A0, A1], &[]), job.rank(1, &[B0], &[])];
    ranks[0].order(Order::UseDevices(job.names(&[A0, A1])));
    let streams = ring(&ranks, keel_rig::ENDLESS);
    expect(job.keel(&["drain", &job.name(A1)]), 0, &["2 connections moved"]);
    assert_eq!(nics(&ranks[0]), job.names(&[A0, A0]));
    expect(job.keel(&["undrain", &job.name(A1)]), 0, &["2 connections returned"]);
    assert_eq!(nics(&ranks[0]), job.names(&[A0, A1, A0, A1]));
    streams.into_iter().for_each(Stream::finish);
    assert_no_fault(&ranks);
}

#[test]
fn a_later_job_is_bound_and_the_last_nic_is_refused_on_softverbs() {
    let job = Job::new();
    let [a0, a1] = [A0, A1].map(|nic| job.name(nic));
    let of_host = |words: &[&str]| Run::of(job.command(words).env("NCCL_IB_HCA", format!("={a0},{a1}")));
    expect(of_host(&["drain", "../nic"]), 1, &["has no NIC \"../nic\"", &a1]);
    expect(of_host(&["undrain", "nic"]), 1, &["has no NIC"]);
    job.inject(A1, Fault::Cable);
    expect(of_host(&["drain", &a0]), 1, &["no standby", "--force"]);
    job.repair(A1, Fault::Cable);
    wait_until("the standby's port", || of_host(&["drain", &a0]).status == Some(0));
    expect(of_host(&["drain", &a1]), 1, &["no standby", "--force"]);
    let doctor = of_host(&["doctor"]).out;
    assert!(
        doctor.matches("is drained").count() == 1 && doctor.contains(&format!("{a1} has no standby")),
        "{doctor}"
    );

    let ranks = pair(&job, &[]);
    ring(&ranks, 20);
    assert_eq!((nics(&ranks[0]), ranks[0].each("sessions", "epoch")), (vec![a1; 2], vec![json!(0); 2]));
    ranks[0].warning(&["is drained", "keel undrain"]);
    assert_eq!((ranks[0].warnings().len(), ranks[1].warnings().len()), (1, 0));
}

#[test]
fn a_drain_that_finds_no_process_says_so_on_softverbs() {
    let job = Job::new();
    for verb in ["drain", "undrain"] {
        expect(job.keel(&[verb, &job.name(A0)]), 0, &["no Keel process", "--dir"]);
        assert_eq!(job.keel(&[verb, &job.name(A0), "--json"]).json()["processes"], 0);
    }
}

#[test]
fn a_drain_that_cannot_be_recorded_still_moves_the_running_jobs_on_softverbs() {
    let job = Job::new();
    let (ranks, a0) = (pair(&job, &[]), job.name(A0));
    let _idle = ranks[0].deliver(&ranks[1], 3);
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().replace('-', "");
    let name = format!("keel-drained-{}-{}-{a0}.json", nix::unistd::geteuid(), &boot[..12]);
    fs::create_dir(job.sockets().join(name)).unwrap();
    expect(job.keel(&["drain", &a0]), 1, &["1 connection moved", "cannot record", "in the way"]);
    assert_eq!(nics(&ranks[0]), job.names(&[A1]));
    expect(job.keel(&["undrain", &a0]), 0, &["1 connection returned"]);
}

#[test]
#[ignore = "needs root, which the guest has"]
fn roots_drain_in_the_default_place_binds_a_later_job_with_its_own_directory() {
    // SAFETY: it takes no pointer. This thread and its children get mounts of their own, which no other test sees.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0);
    for arguments in [&["--make-rprivate", "/"][..], &["-t", "tmpfs", "tmpfs", "/var/tmp"]] {
        assert!(Command::new("mount").args(arguments).status().unwrap().success());
    }
    let job = Job::new();
    let a0 = job.name(A0);
    expect(job.keel(&["drain", &a0, "--dir", "/var/tmp"]), 0, &["all jobs"]);
    let ranks = pair(&job, &[]);
    let _idle = ranks[0].deliver(&ranks[1], 3);
    assert_eq!(nics(&ranks[0]), job.names(&[A1]));
    expect(job.keel(&["drain"]), 0, &[&a0, "all jobs"]);
    expect(job.keel(&["undrain", &a0]), 1, &["stays drained", "--dir /tmp"]);
    let own = job.sockets().display().to_string();
    expect(job.keel(&["undrain", &a0, "--dir", "/var/tmp", "--dir", &own]), 0, &["back in use"]);
    expect(job.keel(&["drain"]), 0, &["no NIC is drained"]);
}

#[test]
fn with_no_standby_only_force_drains_and_the_job_goes_on_on_softverbs() {
    let job = Job::new();
    let (ranks, b0) = (job.ranks::<2>(&[]), job.name(B0));
    let stream = ranks[0].stream_to(&ranks[1]);
    expect(job.keel(&["drain", &b0]), 1, &[&format!("pid {}: {b0} has no standby", ranks[1].pid)]);
    expect(job.keel(&["drill"]), 1, &["FAILED", "has no standby"]);
    expect(job.keel(&["drain"]), 0, &["no NIC is drained"]);
    expect(job.keel(&["drain", "--force", &b0]), 1, &["1 stayed", "no other path works"]);
    ranks[0].deliver(&ranks[1], 10);
    stream.finish();
    assert_no_fault(&ranks);
}

#[test]
fn a_stopped_process_is_named_on_softverbs() {
    let job = Job::new();
    let ranks = pair(&job, &[]);
    let stream = ranks[0].stream_to(&ranks[1]);
    ranks[0].signal(Signal::SIGSTOP);
    expect(job.keel(&["drain", &job.name(A0)]), 1, &[&format!("pid {} was not reached", ranks[0].pid)]);
    ranks[0].signal(Signal::SIGCONT);
    expect(job.keel(&["drain", &job.name(A0)]), 0, &["1 connection moved"]);
    stream.finish();
}

#[test]
fn a_drill_passes_only_where_the_standby_carries_the_traffic_on_softverbs() {
    let job = Job::new();
    expect(job.keel(&["drill"]), 1, &["no Keel process"]);
    let ranks = pair(&job, &[]);
    let streams = ring(&ranks, keel_rig::ENDLESS);
    expect(job.keel(&["drill", &job.name(A1)]), 1, &["no connection is on"]);
    let run = job.keel(&["drill", "--json", "--hold", "0.5"]);
    let drilled = run.json()["nics"].as_array().unwrap().clone();
    let has_passed =
        |nic: &Value| nic["moved"] == 2 && nic["bytes_on_standbys"] != 0 && nic["longest_pause_ns"] != 0;
    assert!(run.status == Some(0) && drilled.len() == 2 && drilled.iter().all(has_passed), "{run:?}");
    assert_eq!((nics(&ranks[0]), nics(&ranks[1])), (job.names(&[A0, A0]), job.names(&[B0, B0])));

    job.inject(B1, Fault::BlackHole);
    expect(job.keel(&["drill", &job.name(B0)]), 1, &["FAILED: 0 of 2", "no other path works"]);
    streams.into_iter().for_each(Stream::finish);
    assert_no_fault(&ranks);
}

#[test]
fn a_drill_ends_by_itself_when_the_tool_is_killed_on_softverbs() {
    let job = Job::new();
    let ranks = pair(&job, &[]);
    let _idle = ranks[0].deliver(&ranks[1], 3);
    let mut tool =
        job.command(&["drill", &job.name(B0), "--hold", "600"]).stdout(Stdio::null()).spawn().unwrap();
    wait_until("the failover", || nics(&ranks[1]) == job.names(&[B1]));
    tool.kill().and_then(|()| tool.wait()).unwrap();
    wait_until("the failback", || nics(&ranks[1]) == job.names(&[B0]));
}

#[test]
#[ignore = "needs root, which the guest has"]
fn a_user_drains_only_that_users_jobs_and_cannot_end_roots_drain() {
    let (owner, other_user) = (61001, 61002);
    let job = Job::new();
    for (path, mode) in [(job.sockets().parent().unwrap(), 0o755), (&job.sockets(), 0o1777)] {
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }
    // The checkout may be closed to other users.
    let (tool, a0) = (job.cluster.path("keel"), job.name(A0));
    assert!(Command::new("install").arg(env!("CARGO_BIN_EXE_keel")).arg(&tool).status().unwrap().success());
    let by = |user, verb| {
        Run::of(Command::new(&tool).args([verb, &*a0]).envs(job.environment()).uid(user).gid(user))
    };
    let start = |user| {
        let rank = job.rank(0, &[A0, A1], &[]);
        rank.order(Order::BecomeUser(user));
        rank.ask::<Value>(Order::Address);
        rank
    };
    let is_drained = |rank: &Rank| rank.each("nics", "degraded").contains(&json!("drained"));
    let (running, of_other) = (start(owner), start(other_user));
    expect(by(other_user, "drain"), 1, &["the jobs of user 61001 were not reached"]);
    assert_eq!(
        [&running, &start(owner), &of_other, &start(other_user)].map(is_drained),
        [false, false, true, true]
    );

    expect(by(0, "drain"), 0, &["all jobs"]);
    expect(by(owner, "undrain"), 1, &["stays drained for all jobs"]);
    assert_eq!([&running, &start(owner)].map(is_drained), [true; 2]);
    expect(by(0, "undrain"), 0, &["back in use"]);
    assert_eq!([&running, &of_other, &start(other_user)].map(is_drained), [false; 3]);
}
