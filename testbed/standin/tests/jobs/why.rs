//! `keel why` on jobs that are stuck. `make test-why` runs the ignored cases too.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use keel_driver::build_dir;
use serde_json::{Value, json};

use crate::job::{Job, Running};

const AFTER_MS: u64 = 1000;
const POLL: Duration = Duration::from_millis(250);
/// Less than the time after which a rank gives up.
const TIMEOUT: Duration = Duration::from_secs(30);
const SMALL: usize = 100;
/// It fills every window of receives.
const LARGE: usize = 2_000_000;
/// The steps that keep a rank from its next operation: on its GPU, in the middle of the kernel, and before the call.
const HUNG: &str = "stall-gpu=200000";
const HUNG_MIDWAY: &str = "stall-gpu=200000,2";
const LATE: &str = "sleep=200000";
const LOCAL_PROTECTION_ERROR: u32 = 4;

fn keel(arguments: &[&str], paths: &[PathBuf]) -> Value {
    let output = Command::new(build_dir().join("keel")).args(arguments).args(paths).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

fn why(paths: &[PathBuf]) -> Value {
    keel(&["why", "--json", "--after", &(AFTER_MS as f64 / 1000.0).to_string()], paths)
}

/// Each root's kind and ranks.
fn roots(verdict: &Value) -> Value {
    let ranks = |root: &Value| {
        Vec::from_iter(root["processes"].as_array().unwrap().iter().map(|it| it["rank"].clone()))
    };
    verdict["roots"].as_array().into_iter().flatten().map(|root| json!([root["kind"], ranks(root)])).collect()
}

/// Saves the status of each of the job's hosts, and returns the files. A silent rank must have a host of its own.
fn hosts(job: &Running, name: &str) -> Vec<PathBuf> {
    let all = job.status();
    let save = |host: u64| {
        let mut own = all.clone();
        own["processes"].as_array_mut().unwrap().retain(|it| it["host_id"] == format!("host{host}"));
        own["stopped"].as_array_mut().unwrap().retain(|it| it["rank"] == host);
        let file = job.dir().join(format!(".{name}-{host}"));
        fs::write(&file, own.to_string()).unwrap();
        file
    };
    (0..4).map(save).collect()
}

/// Repeats `look` until it has given these roots twice in a row, which gives the job time to come to a stop.
#[track_caller]
fn expect(job: &Running, expected: Value, look: impl Fn() -> Value) -> Value {
    let (began, mut was_right) = (Instant::now(), false);
    loop {
        let verdict = look();
        let is_right = roots(&verdict) == expected;
        if is_right && was_right {
            return verdict;
        }
        was_right = is_right;
        let found = roots(&verdict);
        assert!(
            is_right || began.elapsed() < TIMEOUT,
            "not {expected}, but {found}\n{}\n{verdict}",
            job.output()
        );
        sleep(POLL);
    }
}

#[track_caller]
fn stuck(job: &Job, steps: &str, expected: Value) -> Value {
    let job = job.start(steps);
    expect(&job, expected, || why(&hosts(&job, "now")))
}

/// Keeps `rank` from the second of two operations, and expects these ranks to be named, with all others behind them.
#[track_caller]
fn held_by(job: &Job, operation: &str, rank: usize, how: &str, named: &[usize]) {
    let steps = format!("init {operation} barrier {rank}@{how} {operation} barrier");
    let verdict = stuck(job, &steps, json!([["never_posted", named]]));
    let held_up = verdict["roots"][0]["held_up"].as_array().unwrap();
    assert!(
        !held_up.is_empty() && held_up.iter().all(|it| named.iter().all(|&rank| it["rank"] != rank)),
        "{verdict}"
    );
}

fn with(algorithm: &str, options: &str) -> Job {
    Job::new(options).env("NCCL_ALGO", algorithm).env("NCCL_MAX_NCHANNELS", "4")
}

fn all_reduce(count: usize) -> String {
    format!("all-reduce={count}")
}

#[test]
fn a_hung_gpu_in_a_ring_is_named() {
    held_by(&with("Ring", "--hosts 3"), &all_reduce(SMALL), 1, HUNG, &[1]);
}

#[test]
fn a_hung_gpu_in_a_tree_is_named() {
    held_by(&with("Tree", "--hosts 4"), &all_reduce(SMALL), 1, HUNG, &[1]);
}

#[test]
fn a_hung_gpu_that_sends_through_another_rank_is_named() {
    held_by(&with("Ring", "--gpus 2"), &all_reduce(SMALL), 3, HUNG, &[3]);
}

#[test]
fn a_rank_that_is_late_for_an_all_to_all_is_named() {
    held_by(&with("Ring", "--gpus 2"), "all-to-all=300000", 3, LATE, &[3]);
}

#[test]
fn receives_before_sends_are_a_deadlock() {
    let steps = "init all-to-all=9 barrier 0@recv=1,9 1@recv=0,9 0@send=1,9 1@send=0,9 wait";
    stuck(&Job::new(""), steps, json!([["deadlock", [0, 1]]]));
}

/// Rank 3 waits for nothing, and no rank has a wait for its process.
#[test]
fn a_hang_is_explained_after_the_job_is_killed() {
    let job = with("Ring", "--gpus 2").env("NCCL_KEEL_SAVE_STATUS_MSEC", "1500");
    let mut job = job.start(&format!("init all-reduce=100 barrier 3@{HUNG} all-reduce=100"));
    let (dir, expected) = ([job.dir().to_owned()], json!([["never_posted", [3]]]));
    expect(&job, expected.clone(), || why(&dir));
    job.kill();
    assert_eq!(roots(&why(&dir)), expected);
}

#[test]
#[ignore = "make test-why"]
fn each_rank_of_a_ring_or_a_tree_is_named() {
    for (algorithm, hosts) in [("Ring", 2), ("Ring", 4), ("Tree", 2), ("Tree", 4)] {
        for count in [SMALL, LARGE] {
            for rank in 0..hosts {
                held_by(
                    &with(algorithm, &format!("--hosts {hosts}")),
                    &all_reduce(count),
                    rank,
                    HUNG,
                    &[rank],
                );
            }
        }
    }
}

#[test]
#[ignore = "make test-why"]
fn each_protocol_and_collective_names_the_rank() {
    for protocol in ["Simple", "LL", "LL128"] {
        let job = with("Ring", "--hosts 3").env("NCCL_PROTO", protocol);
        held_by(&job, &all_reduce(LARGE), 1, HUNG, &[1]);
        held_by(&job, &all_reduce(LARGE), 1, HUNG_MIDWAY, &[1]);
    }
    for operation in ["all-gather=100", "reduce-scatter=500000", "all-to-all=100", "all-to-all=500000"] {
        held_by(&with("Ring", "--hosts 3"), operation, 1, HUNG, &[1]);
    }
    for options in ["--hosts 3 --nccl 2.21.5", "--hosts 3 --nccl 2.27.3", "--hosts 3 --rccl"] {
        held_by(&with("Ring", options), &all_reduce(SMALL), 1, HUNG, &[1]);
    }
}

#[test]
#[ignore = "make test-why"]
fn a_rank_among_others_on_its_host_is_named() {
    for count in [SMALL, LARGE] {
        for (rank, how) in [(2, HUNG), (3, HUNG), (3, LATE)] {
            held_by(&with("Ring", "--gpus 2"), &all_reduce(count), rank, how, &[rank]);
        }
        for how in [HUNG, LATE] {
            held_by(&with("Ring", "--gpus 2"), &format!("all-to-all={}", count / 4), 3, how, &[3]);
        }
        // A tree sums within the host first, so the network sees neither GPU's work.
        held_by(&with("Tree", "--gpus 2"), &all_reduce(count), 3, HUNG, &[2, 3]);
    }
    held_by(&with("Tree", "--gpus 2"), &all_reduce(LARGE), 3, LATE, &[3]);
    held_by(&with("Ring", "--gpus 2").env("NCCL_PXN_DISABLE", "1"), &all_reduce(SMALL), 3, HUNG, &[3]);
}

#[test]
#[ignore = "make test-why"]
fn a_hung_gpu_is_named_among_sends_and_with_later_work_queued() {
    let job = with("Ring", "--hosts 3");
    for count in [SMALL, LARGE] {
        let pipeline =
            format!("0@send=1,{count} 1@recv=0,{count} 1@send=2,{count} 2@recv=1,{count} wait barrier");
        let steps = format!("init all-to-all={count} barrier 1@{HUNG} {pipeline}");
        stuck(&job, &steps, json!([["never_posted", [1]]]));
        let two = format!("init all-reduce={count} init all-reduce={count} barrier");
        let steps = format!("{two} 1@{HUNG} start={count} swap start={count} finish");
        stuck(&job, &steps, json!([["never_posted", [1]]]));
    }
}

#[test]
#[ignore = "make test-why"]
fn calls_in_the_wrong_order_are_a_deadlock() {
    for (hosts, count) in [(2, SMALL), (2, LARGE), (3, SMALL)] {
        let two = format!("init all-reduce={count} init all-reduce={count} 0@swap barrier");
        let steps = format!("{two} start={count} swap start={count} finish");
        let expected = json!([["deadlock", Vec::from_iter(0..hosts)]]);
        stuck(&with("Ring", &format!("--hosts {hosts}")), &steps, expected);
    }
    let sends = format!("0@send=1,{LARGE} 1@send=0,{LARGE} 0@recv=1,{LARGE} 1@recv=0,{LARGE} wait");
    let steps = format!("init all-to-all={LARGE} barrier {sends}");
    stuck(&with("Ring", ""), &steps, json!([["deadlock", [0, 1]]]));
}

#[test]
#[ignore = "make test-why"]
fn a_missing_host_and_an_old_file_are_named() {
    let job = with("Ring", "--hosts 3")
        .start(&format!("init all-reduce=100 barrier sleep=3000 1@{LATE} all-reduce=100"));
    let early = hosts(&job, "early");
    let with_second = |second: Option<&PathBuf>| {
        let now = hosts(&job, "now");
        why(&Vec::from_iter([&now[0], &now[2]].into_iter().chain(second).cloned()))
    };
    expect(&job, json!([["not_seen", [1]]]), || with_second(None));
    expect(&job, json!([["outdated", [1]]]), || with_second(Some(&early[1])));
}

#[test]
#[ignore = "make test-why"]
fn an_ending_is_named_live_and_from_the_dumps() {
    for (cause, kind) in [
        ("1@kill=200".to_owned(), "dead"),
        (format!("1@fail-work=20,{LOCAL_PROTECTION_ERROR}"), "failed"),
        (format!("1@abort 1@{LATE}"), "closed_early"),
    ] {
        let steps = format!("init all-reduce=200000 barrier {cause} until-error=200000 {LATE}");
        let (job, expected) = (with("Ring", "--hosts 3").start(&steps), json!([[kind, [1]]]));
        expect(&job, expected.clone(), || why(&hosts(&job, "now")));
        expect(&job, expected, || why(&[job.dir().to_owned()]));
    }
}

#[test]
#[ignore = "make test-why"]
fn a_stopped_rank_and_a_silent_host_are_named() {
    let job = with("Ring", "--hosts 3").env("NCCL_KEEL_LINK_DEADLINE_MSEC", "500");
    stuck(&job, "init all-reduce=100 barrier 1@stop all-reduce=100", json!([["stopped", [1]]]));
    let job = job.env("NCCL_KEEL_SAVE_STATUS_MSEC", "1000");
    let job = job.start("init all-reduce=100 barrier 1@drop-tcp 1@stop all-reduce=100");
    expect(&job, json!([["unreachable", [1]]]), || why(&[job.dir().to_owned()]));
}

/// Gives each of four hosts a NIC of its own, and no standby.
const OWN_NICS: &str =
    "0@env=NCCL_IB_HCA=soft0 1@env=NCCL_IB_HCA=soft1 2@env=NCCL_IB_HCA=soft2 3@env=NCCL_IB_HCA=soft3";

#[test]
#[ignore = "make test-why"]
fn a_dead_port_a_slow_one_and_a_standby_are_named() {
    let job = with("Ring", "--hosts 4").env("NCCL_MAX_NCHANNELS", "1").env("NCCL_PROTO", "Simple");
    let rates =
        [16, 2, 16, 16].iter().enumerate().map(|(nic, rate)| format!("0@link-rate=soft{nic},{rate}000000 "));
    for (fault, kind) in [("0@link-down=soft1".to_owned(), "path_down"), (rates.collect(), "slow_rail")] {
        let steps = format!("{OWN_NICS} init all-reduce=200000 {fault} barrier all-reduce=200000,1000");
        let verdict = stuck(&job, &steps, json!([[kind, [1]]]));
        assert_eq!(verdict["roots"][0]["ports"][0]["nic"], "soft1");
    }
    let nics = "0@env=NCCL_IB_HCA=soft2 1@env=NCCL_IB_HCA=soft0,soft1";
    let steps = format!("{nics} init all-reduce=1000 0@link-down=soft0 all-reduce=1000 barrier {LATE}");
    let verdict = stuck(&with("Ring", ""), &steps, json!([["degraded", [1]]]));
    assert_eq!(verdict["roots"][0]["ports"][0]["nic"], "soft0");
}
