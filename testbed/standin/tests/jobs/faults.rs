//! Faults that Keel outlives or reports, where NCCL's own transport fails or hangs.

use crate::job::Job;

const RETRY_EXCEEDED: u32 = 12;

#[test]
fn a_death_becomes_an_error() {
    let steps = "init all-reduce=1000 barrier 1@kill=200 until-error=200000 abort no-leaks";
    Job::new("").run("keel", steps).assert_passed().assert_says("error: remote process exited");
}

#[test]
fn a_failed_write_is_sent_again() {
    let steps = format!(
        "init all-reduce=200000 0@fail-work=20,{RETRY_EXCEEDED} all-reduce=200000,10 destroy no-leaks"
    );
    Job::new("").run("IB", &steps).assert_failed().assert_says("IBV_WC_RETRY_EXC_ERR");
    Job::new("").run("keel", &steps).assert_passed().assert_says("recovered after");
}

/// Only the default machine has a second NIC under each GPU's PCIe switch.
#[test]
fn a_cable_fails_over_to_the_nic_beside_it() {
    let job = Job::new("--machine default").env("NCCL_IB_TIMEOUT", "14");
    let outage = |nic| format!("start=400000 0@link-down={nic} finish sizes=30000 barrier 0@link-up={nic}");
    // NCCL chooses one of the two.
    let steps = &format!("init all-reduce=400000 {} {} destroy no-leaks", outage("soft0"), outage("soft1"));
    job.run("IB", steps).assert_failed().assert_says("IBV_WC_RETRY_EXC_ERR");
    job.run("keel", steps).assert_passed().assert_says("recovered after");
}

#[test]
fn ll128_on_a_far_nic_is_right_only_with_staging() {
    let steps =
        "init all-reduce=100000 start=100000 0@link-down=soft0 finish all-reduce=100000,5 destroy no-leaks";
    let job = Job::new("").env("NCCL_PROTO", "LL128").env("NCCL_MAX_NCHANNELS", "2");
    job.run("keel", steps).assert_passed().assert_says("recovered after");
    job.env("NCCL_KEEL_FAR_GPU_MOVES", "1").run("keel", steps).assert_failed().assert_says("is wrong");
}

/// Without PXN, each GPU sends through its own NIC to every other's.
#[test]
fn an_all_to_all_crosses_rails_that_do_not_meet() {
    for (machine, release) in [("rail-only", "2.32.3"), ("rail-only-roce", "2.23.4")] {
        let job = Job::new(&format!("--machine {machine} --gpus 2 --nccl {release}"));
        let job = job.env("NCCL_PXN_DISABLE", "1").env("NCCL_MAX_NCHANNELS", "2");
        let outcome = job.run("keel", "init all-to-all=100 all-to-all=100000 destroy no-leaks");
        outcome.assert_passed().assert_says("which NCCL chose, does not work");
    }
}

/// All ranks are on this machine, so the tool reaches both hosts' `soft0`.
#[test]
fn a_drain_and_a_drill_under_ll128_are_no_fault() {
    let (dir, keel) = (tempfile::tempdir().unwrap(), keel_driver::build_dir().join("keel"));
    let under_traffic = |command| {
        format!(
            "barrier start=100000 0@shell={} finish all-reduce=100000,3",
            format!("{} {command}", keel.display()).replace(' ', "${IFS}")
        )
    };
    let commands = ["drain soft0", "undrain soft0", "drill --hold 0.1"].map(under_traffic).join(" ");
    let job = Job::new("").env("NCCL_PROTO", "LL128").env("NCCL_MAX_NCHANNELS", "2");
    let job = job.env("NCCL_KEEL_QUERY_DIR", dir.path().to_str().unwrap());
    let outcome = job.run("keel", &format!("init all-reduce=100000 {commands} barrier destroy no-leaks"));
    outcome.assert_passed().assert_says("8 connections moved off it").assert_says("8 connections returned");
    outcome.assert_says("soft0 passed").assert_lacks("fault:");
}

#[test]
fn a_drill_that_no_hook_begins_is_reported_at_exit() {
    let job = Job::new("").env("NCCL_KEEL_DRILL", "1");
    job.run("keel", "init all-reduce=1000 barrier").assert_says("has not called minibatch_begin_hook");
}
