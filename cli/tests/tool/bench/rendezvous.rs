//! Launchers, connections from outside the job, and ranks that are lost.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;

use keel_rig::fabric::{A0, A1, B0, B1};
use keel_rig::in_guest;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use socket2::{Domain, Socket, Type};

use super::{QUICK, Running, assert_healthy, bench, each, finish, run_id, start, torchrun};
use crate::harness::{Job, NIC_OF_RANK, Run};

/// Rank 0 of two by hand, and its port.
fn listen(job: &Job, flags: &[&str]) -> (Running, String) {
    let mut first = Running::start(bench(job, &[A0, A1], &["--listen", "--port", "0"]).args(flags));
    first.read_until("keel bench --connect 127.0.0.1 --port ");
    let port = first.read_until("\n").split_whitespace().last().unwrap().to_owned();
    (first, port)
}

fn connect_and_send(port: &str, words: &str) -> TcpStream {
    let mut stream = TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
    stream.write_all(words.as_bytes()).unwrap();
    stream
}

#[test]
fn two_by_hand_connect_among_other_clients_and_both_print_the_results() {
    let job = Job::new();
    let (first, port) = listen(&job, &[&QUICK[..], &["--all-rails", "--verify-all"]].concat());
    let _silent = connect_and_send(&port, "");
    for words in ["GET / HTTP/1.0\r\n\r\n", "{\"keel_bench\":\"9\",\"job\":\"another\"}\n"] {
        // Rank 0 hangs up on them.
        BufReader::new(connect_and_send(&port, words)).lines().map_while(Result::ok).for_each(drop);
    }
    let second = Run::of(&mut bench(&job, &[B0, B1], &["--connect", "localhost", "--port", &port, "--json"]));
    assert_healthy(&second, 2);
    let emulator = if in_guest() { "Soft-RoCE" } else { "softverbs" };
    assert_eq!(second.json()["emulated_by"][0], emulator);

    let first = first.finish();
    assert!(first.status == Some(0) && first.out.contains(&format!("come from {emulator}")), "{first:?}");
    let has_row =
        |nics: [_; 2]| first.out.lines().any(|row| nics.iter().all(|&nic| row.contains(&job.name(nic))));
    assert!(has_row([A0, B0]) && has_row([A1, B1]) && first.out.contains("Healthy"), "{first:?}");
    assert!(first.err.contains("rejected") && !first.err.contains("measuring"), "{first:?}");
}

#[test]
fn under_mpirun_it_measures_all_pairs_and_tells_loopback_from_cables() {
    let job = Job::new();
    let mut mpirun = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../mpi-tests/launch"));
    let run = Run::of(
        mpirun.args(["4", "keel", "bench", "--all-pairs", "--json"]).args(QUICK).envs(job.environment()),
    );
    assert_healthy(&run, 6);
    // Only the guest gives even and odd ranks NICs of their own.
    let loopback = each(&run.json(), "links", "loopback").into_iter().filter(|flag| **flag == true).count();
    assert_eq!(loopback, if in_guest() { 2 } else { 6 });
}

fn srun(job_id: &str, rank: usize, size: usize, per_node: &str) -> [(&'static str, String); 6] {
    [
        ("SLURM_JOB_ID", job_id.into()),
        ("SLURM_STEP_ID", "0".into()),
        ("SLURM_PROCID", rank.to_string()),
        ("SLURM_STEP_NUM_TASKS", size.to_string()),
        ("SLURM_STEP_TASKS_PER_NODE", per_node.into()),
        ("SLURM_STEP_NODELIST", "127.0.0.[1-2]".into()),
    ]
}

#[test]
fn two_steps_of_srun_on_one_host_do_not_mix_on_softverbs() {
    let job = Job::new();
    let start = |rank: usize, size: usize| {
        let mut command = bench(&job, &[NIC_OF_RANK[rank]], &QUICK);
        command.arg("--json").envs(srun(&run_id(&job), rank, size, &size.to_string()));
        Running::start(command.env("SLURM_STEP_ID", size.to_string()))
    };
    let (mut two, mut three) = (vec![start(0, 2)], vec![start(0, 3), start(1, 3)]);
    two.push(start(1, 2));
    three.push(start(2, 3));
    assert_healthy(&finish(two), 1);
    assert_healthy(&finish(three), 3);
}

#[test]
fn under_an_arbitrary_distribution_a_rank_tries_every_node_of_the_step_on_softverbs() {
    let job = Job::new();
    let rank_0 = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = rank_0.local_addr().unwrap().port().to_string();
    // Held, so that the first node refuses.
    let first_node = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    first_node.bind(&format!("127.0.0.2:{port}").parse::<SocketAddr>().unwrap().into()).unwrap();
    let mut command = bench(&job, &[B0], &["--port", &port]);
    command.envs(srun(&run_id(&job), 1, 2, "1(x2)")).env_remove("NCCL_SOCKET_IFNAME");
    command.env("SLURM_STEP_NODELIST", "127.0.0.[2,1]").env("SLURM_DISTRIBUTION", "arbitrary");
    let _rank_1 = Running::start(&mut command);
    rank_0.set_nonblocking(true).unwrap();
    keel_rig::wait_until("rank 1 to call the second node", || rank_0.accept().is_ok());
}

#[test]
#[ignore = "needs the guest, whose ports are all ours"]
fn ranks_on_several_hosts_of_srun_and_of_torchrun_need_no_flags() {
    let job = Job::new();
    let store = TcpListener::bind("127.0.0.1:29500").unwrap();
    store.set_nonblocking(true).unwrap();
    let command = |rank: usize| bench(&job, &[NIC_OF_RANK[rank]], &[&QUICK[..], &["--json"]].concat());
    let of_srun = [0, 1].map(|rank| {
        // Without NCCL_SOCKET_IFNAME, the first node's name is what counts.
        Running::start(command(rank).envs(srun("7", rank, 2, "1(x2)")).env_remove("NCCL_SOCKET_IFNAME"))
    });
    let master = [("LOCAL_WORLD_SIZE", "1"), ("MASTER_ADDR", "localhost"), ("MASTER_PORT", "29500")];
    let of_torchrun =
        [0, 1].map(|rank| Running::start(command(rank).envs(torchrun("none", rank, 2)).envs(master)));
    assert_healthy(&finish(of_srun.into()), 1);
    assert_healthy(&finish(of_torchrun.into()), 1);
    assert!(store.accept().is_err(), "a rank called torchrun's store");
}

#[test]
fn nccl_conf_chooses_the_nics_on_softverbs() {
    let job = Job::new();
    let file = job.cluster.path("nccl.conf");
    fs::write(&file, format!("NCCL_IB_HCA={}\n", job.name(B1))).unwrap();
    let ranks = [0, 1].map(|rank| {
        let mut command = job.command(&["bench", "--all-rails", "--json"]);
        Running::start(command.args(QUICK).env("NCCL_CONF_FILE", &file).envs(torchrun(
            &run_id(&job),
            rank,
            2,
        )))
    });
    let run = finish(ranks.into());
    assert_healthy(&run, 1);
    assert_eq!(run.json()["links"][0]["ends"][0]["nic"], job.name(B1));
}

#[test]
fn missing_ranks_are_named_on_softverbs() {
    let job = Job::new();
    let rank = |run_id: &str, rank| {
        Running::start(bench(&job, &[A0], &["--timeout", "2", "--json"]).envs(torchrun(run_id, rank, 4)))
    };
    let (leader, orphan) = (rank(&run_id(&job), 0), rank(&(run_id(&job) + "/other"), 1));
    let (leader, orphan) = (leader.finish(), orphan.finish());
    let error = leader.json()["error"].to_string();
    assert!(leader.status == Some(1) && error.contains("ranks 1-3 did not join within 2 s"), "{leader:?}");
    assert!(orphan.status == Some(1) && orphan.err.contains("rank 0 was not found within 2 s"), "{orphan:?}");
}

#[test]
fn two_ranks_with_one_number_end_the_job_on_softverbs() {
    let job = Job::new();
    let ranks =
        [0, 1, 1].map(|rank| Running::start(bench(&job, &[A0], &[]).envs(torchrun(&run_id(&job), rank, 3))));
    let run = finish(ranks.into());
    assert!(run.status == Some(1) && run.err.contains("joined as rank 1 of 3"), "{run:?}");
}

#[test]
fn another_release_is_refused_by_either_end_on_softverbs() {
    const NEWER: &str = "{\"keel_bench\":\"9.0.0\",\"job\":\"by hand\",\"more\":1}\n";
    let job = Job::new();
    let (first, port) = listen(&job, &[]);
    let _newer = connect_and_send(&port, NEWER);

    let newer = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = newer.local_addr().unwrap().port().to_string();
    let second = Running::start(&mut bench(&job, &[B0], &["--connect", "127.0.0.1", "--port", &port]));
    let mut answer = newer.accept().unwrap().0;
    answer.write_all(NEWER.as_bytes()).unwrap();
    for run in [first.finish(), second.finish()] {
        assert!(run.status == Some(1) && run.err.contains("runs keel 9.0.0"), "{run:?}");
    }
}

/// Signals one of three ranks under traffic, and checks what the others say.
fn lose(victim: usize, signal: Signal, timeout: &str, words: &str) {
    let job = Job::new();
    let mut ranks =
        start(&job, &[&[A0], &[B0], &[A1]], &["--time", "600000", "--progress", "--timeout", timeout]);
    ranks[0].read_until("0/3 links");
    let lost = ranks.remove(victim);
    kill(Pid::from_raw(lost.child.id() as i32), signal).unwrap();
    for run in ranks.into_iter().map(Running::finish) {
        let is_named = run.err.contains(&format!(": rank {victim} ")) && run.err.contains(words);
        assert!(run.status == Some(1) && run.out.is_empty() && is_named, "{run:?}");
    }
}

#[test]
fn a_killed_rank_is_named_by_all_the_others_on_softverbs() {
    lose(1, Signal::SIGKILL, "60", "has exited or was killed");
}

#[test]
fn a_killed_rank_0_is_named_on_softverbs() {
    lose(0, Signal::SIGKILL, "60", "has exited or was killed");
}

#[test]
fn a_stopped_rank_is_named_too_on_softverbs() {
    lose(1, Signal::SIGSTOP, "4", "has been silent for 4 s");
}

#[test]
fn bad_usage_fails_before_any_wait_on_softverbs() {
    let job = Job::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, file) = (taken.local_addr().unwrap().port().to_string(), job.cluster.path("file"));
    fs::write(&file, "").unwrap();
    let page = file.join("map.html").display().to_string();
    let unwritten = job.cluster.path("map.html");
    for (flags, status, words) in [
        (&[][..], 1, "--listen"),
        (&["--listen", "--port", &port, "--html", unwritten.to_str().unwrap()], 1, "another --port"),
        (&["--listen", "--port", "0", "--html", &page], 1, "cannot write"),
        (&["--size", "0"], 2, "--size"),
        (&["--min-gbps", "nan"], 2, "--min-gbps"),
    ] {
        let run = Run::of(&mut bench(&job, &[A0], flags));
        assert!(run.status == Some(status) && run.err.contains(words), "{run:?}");
    }
    assert!(!unwritten.exists());
}
