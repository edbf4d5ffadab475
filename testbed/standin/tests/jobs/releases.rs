//! A release for each older table.

use crate::job::Job;

fn run(release: &str, table: u32, options: &str, steps: &str) {
    let job = Job::new(&format!("--nccl {release} {options}"));
    job.run("IB", steps).assert_passed();
    let outcome = job.env("NCCL_DEBUG", "INFO").run("keel", steps);
    outcome.assert_passed().assert_says("Using network keel");
    // Older releases name the table only when they miss its CollNet twin.
    outcome.assert_says(&if table < 9 {
        format!("ncclCollNetPlugin_v{table}")
    } else {
        format!("keel (v{table})")
    });
}

fn collectives(release: &str, table: u32) {
    let second = "init all-reduce=1000 all-to-all=1000 destroy";
    run(
        release,
        table,
        "--hosts 3",
        &format!("init sizes=400000 destroy no-leaks baseline {second} no-leaks"),
    );

    let needing_flush = Job::needing_flush(&format!("--nccl {release} --sm 80"));
    needing_flush.passes_on_both("init all-reduce=100000 destroy no-leaks");
}

#[test]
fn v6() {
    run("2.18.3", 6, "", "init destroy no-leaks");
}

#[test]
fn v7() {
    run("2.19.3", 7, "", "init destroy no-leaks");
}

#[test]
fn v8() {
    collectives("2.21.5", 8);
}

#[test]
fn v8_that_unloads_the_plugin() {
    collectives("2.23.4", 8);
}

#[test]
fn v9() {
    collectives("2.25.1", 9);
}

#[test]
fn v10() {
    collectives("2.27.3", 10);
}

#[test]
fn v11() {
    collectives("2.28.3", 11);
}

#[test]
fn v11_beside_nvidias_gin() {
    collectives("2.29.7", 11);
}
