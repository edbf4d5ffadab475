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
fn without_ll128_an_h100_host_fails_over_to_a_far_nic() {
    let steps = "init all-reduce=400000 start=400000 0@link-down=soft0 finish sizes=100000 destroy no-leaks";
    Job::new("")
        .env("NCCL_PROTO", "^LL128")
        .run("keel", steps)
        .assert_passed()
        .assert_says("recovered after");
}
