//! How Keel's errors reach the application through NCCL.

use crate::job::{Job, Outcome};

const DEATH: &str = "has exited or was killed";
const DEATH_UNDER_TRAFFIC: &str = "init all-reduce=1000 barrier 1@kill=200 until-error=200000 abort";

/// NCCL prints nothing, so whatever the job says of Keel came by another way.
fn quiet(options: &str) -> Job {
    Job::new(options).env("NCCL_DEBUG", "NONE")
}

#[track_caller]
fn assert_one_line_has(outcome: &Outcome, parts: &[&str]) {
    let has_all = |line: &str| parts.iter().all(|part| line.contains(part));
    assert!(outcome.lines().any(has_all), "no line has all of {parts:?}:\n{}", outcome.output);
}

#[test]
fn the_last_error_after_a_death_has_both_ends_the_cause_and_the_remedy() {
    let outcome = quiet("").run("keel", DEATH_UNDER_TRAFFIC);
    outcome.assert_passed().assert_lacks("NCCL_KEEL_EXIT_ON_ERROR");
    assert_one_line_has(&outcome, &["NET/Keel: connection", " of ", " pid ", DEATH, "Look in its log"]);
}

/// With nine NICs at each end, the list of what was tried is longer than NCCL's buffer.
#[test]
fn the_last_error_after_a_lost_network_is_the_start_of_the_message() {
    let outage: String = (0..9).map(|nic| format!("0@link-down=soft{nic} ")).collect();
    let steps = format!("init all-reduce=1000 barrier {outage} barrier until-error=200000 barrier abort");
    let outcome = quiet("").env("NCCL_KEEL_HOLD_MSEC", "500").run("keel", &steps);
    outcome.assert_passed().assert_lacks("(continued)");
    assert_one_line_has(
        &outcome,
        &["NET/Keel: connection", "no path came back", "check the cables", "is down"],
    );
}

/// Two ranks are in an all-reduce that the third never finishes, and shrink only when Keel has seen it die.
/// The first all-reduce is of the same size, since NCCL connects for an algorithm at its first use.
#[test]
fn a_shrink_after_a_death_in_a_collective_needs_the_delay() {
    let steps = "init all-reduce=400000 barrier 0@start=400000 1@start=400000 2@kill=200 sleep=3000 \
                 shrink-abort=2 all-reduce=100000 destroy abort no-leaks";
    let job = Job::new("--hosts 3 --timeout 90");
    job.run("IB", steps).assert_passed();
    assert_one_line_has(job.run("keel", steps).assert_failed(), &["ncclCommShrink", DEATH]);
    let outcome = job.env("NCCL_KEEL_ERROR_DELAY_MSEC", "600000").run("keel", steps);
    assert_one_line_has(outcome.assert_passed(), &[DEATH, "NCCL gets this error in"]);
}

#[test]
fn nccl_2_27_hangs_after_a_death_and_keel_recommends_the_exit() {
    let outcome = Job::new("--nccl 2.27.3 --patience 5").run("keel", DEATH_UNDER_TRAFFIC);
    outcome.assert_failed().assert_says("hangs");
    assert_one_line_has(&outcome, &[DEATH, "set NCCL_KEEL_EXIT_ON_ERROR=1"]);
}

#[test]
fn the_exit_ends_that_hang_and_no_orderly_job() {
    let job = quiet("--nccl 2.27.3").env("NCCL_KEEL_EXIT_ON_ERROR", "1");
    let outcome = job.run("keel", DEATH_UNDER_TRAFFIC);
    outcome.assert_failed().assert_says("ends this process").assert_says(DEATH).assert_lacks("hangs");

    let orderly =
        "init all-reduce=1000 barrier 0@start=400000 sleep=200 abort init all-reduce=1000 destroy no-leaks";
    job.run("keel", orderly).assert_passed().assert_lacks("NET/Keel");
}
