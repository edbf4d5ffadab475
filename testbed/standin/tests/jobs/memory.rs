//! The kinds of memory, flushes, and the user's own buffers.

use crate::job::{Job, SIZES};

#[test]
fn without_gpudirect() {
    Job::new("--no-gdr").passes_on_both(SIZES);
}

#[test]
fn flushed_data_is_right() {
    Job::needing_flush("--sm 80").passes_on_both(SIZES);
}

#[test]
fn flushed_data_is_right_in_dma_bufs() {
    let job = Job::needing_flush("--sm 80 --dma-buf").env("NCCL_DEBUG", "INFO");
    job.passes_on_both(SIZES).assert_says("DMA-BUF is available");
}

#[test]
fn unflushed_data_is_wrong() {
    let without_flushes =
        [Job::needing_flush("--sm 90"), Job::needing_flush("--sm 80").env("NCCL_GDR_FLUSH_DISABLE", "1")];
    for job in without_flushes {
        for net in ["IB", "keel"] {
            job.run(net, "init all-reduce=1000").assert_failed().assert_says("is wrong");
        }
    }
}

#[test]
fn registered_buffers() {
    let job = Job::new("--hosts 3")
        .env("NCCL_PROTO", "Simple")
        .env("NCCL_DEBUG", "INFO")
        .env("NCCL_DEBUG_SUBSYS", "REG");
    let collectives = "all-reduce=2000000 all-gather=700001 reduce-scatter=700001 all-to-all=1000000";
    let outcome = job.passes_on_both(&format!("init register {collectives} deregister destroy no-leaks"));
    outcome.assert_says("NET register userbuff");
}
