//! Every collective, algorithm and protocol, and the ways in which NCCL uses a network.

use crate::job::{Job, SIZES};

fn logging(options: &str, subsystems: &str) -> Job {
    Job::new(options).env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_SUBSYS", subsystems)
}

fn protocol(name: &str) {
    for algorithm in ["RING", "TREE"] {
        let job = logging("--hosts 3", "TUNING").env("NCCL_PROTO", name);
        let outcome = job.env("NCCL_ALGO", &format!("ring;allreduce:{algorithm}")).passes_on_both(SIZES);
        for (collective, algorithm) in
            [("AllReduce", algorithm), ("AllGather", "RING"), ("ReduceScatter", "RING")]
        {
            let choice = format!("Algo {algorithm} proto {} ", name.to_uppercase());
            let was_chosen = outcome.lines().any(|line| line.contains(collective) && line.contains(&choice));
            assert!(was_chosen, "no {collective} with {choice}in:\n{}", outcome.output);
        }
    }
}

#[test]
fn simple() {
    protocol("Simple");
}

#[test]
fn ll() {
    protocol("LL");
}

#[test]
fn ll128() {
    protocol("LL128");
}

#[test]
fn the_stand_in_also_works_on_sockets() {
    Job::new("").run("Socket", SIZES).assert_passed();
}

#[test]
fn on_roce() {
    Job::new("--machine hgx-roce").passes_on_both(SIZES);
}

#[test]
fn connecting_during_init() {
    Job::new("--hosts 3").env("NCCL_CUMEM_ENABLE", "0").passes_on_both(SIZES);
}

#[test]
fn fused_nics() {
    let job = logging("--machine default", "INIT,NET").env("NCCL_NET_MERGE_LEVEL", "PXB");
    job.passes_on_both(SIZES).assert_says("soft0+soft1");
}

/// GPUs then send through one another's NICs, in grouped receives.
#[test]
fn pxn() {
    let job = logging("--gpus 2", "INIT,NET").env("NCCL_MAX_NCHANNELS", "4");
    job.passes_on_both("init sizes=100000 destroy no-leaks").assert_says("(1)/GDRDMA/Shared");
}

#[test]
fn two_whole_hosts() {
    let steps =
        "init all-reduce=300000 all-gather=20000 reduce-scatter=20000 all-to-all=20000 destroy no-leaks";
    Job::new("--gpus 8").env("NCCL_MAX_NCHANNELS", "8").passes_on_both(steps);
}

#[test]
fn bootstrap_through_the_plugin() {
    Job::new("--hosts 3")
        .env("NCCL_OOB_NET_ENABLE", "1")
        .passes_on_both("init all-reduce=1000 destroy no-leaks");
}
