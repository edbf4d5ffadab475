//! RCCL, which loads `librccl-net-keel.so` and takes its v6 table.

use softverbs_control::{FABRIC_VARIABLE, LinkLayer, Topology};

use crate::job::Job;

/// This release drops what its proxy has not yet sent when a communicator is destroyed, on any transport.
const SIZES: &str = "init sizes=400000 barrier destroy no-leaks";

#[test]
fn it_loads_keel_and_registers_gpu_memory() {
    let outcome = Job::new("--rccl").env("NCCL_DEBUG", "INFO").passes_on_both(SIZES);
    outcome
        .assert_says("librccl-net-keel.so")
        .assert_says("Using network keel")
        .assert_says("via NET/keel/0/GDRDMA");
}

#[test]
fn rings_and_trees_in_simple_and_ll() {
    for algorithm in ["Ring", "Tree"] {
        for protocol in ["Simple", "LL"] {
            Job::new("--rccl --hosts 3")
                .env("NCCL_ALGO", algorithm)
                .env("NCCL_PROTO", protocol)
                .passes_on_both(SIZES);
        }
    }
}

#[test]
fn data_is_right_only_if_flushed() {
    let job = Job::needing_flush("--rccl");
    job.passes_on_both(SIZES);
    job.env("NCCL_GDR_FLUSH_DISABLE", "1").run("keel", SIZES).assert_failed().assert_says("is wrong");
}

/// This release's own transport flushes with a plain read.
#[test]
fn data_is_right_where_a_read_passes_relaxed_writes() {
    let fabric = Topology::hgx(LinkLayer::InfiniBand).amd_gpus().start();
    let job = Job::needing_flush("--rccl").env(FABRIC_VARIABLE, &fabric.topology().encode());
    let steps = "init all-reduce=100000 barrier destroy";
    job.run("IB", steps).assert_failed().assert_says("is wrong");
    job.run("keel", steps).assert_passed();
}

#[test]
fn two_gpus_on_each_host() {
    Job::new("--rccl --gpus 2").passes_on_both("init sizes=100000 barrier destroy no-leaks");
}
