//! Making, splitting, shrinking and aborting communicators.

use crate::job::Job;

#[test]
fn several_gpus_in_a_process() {
    Job::new("").passes_on_both("init-several=2 together=200000,5 destroy destroy no-leaks");
}

#[test]
fn several_at_once_and_split() {
    Job::new("--hosts 4").passes_on_both(
        "init init together=100000,3 split=2 together=100000,3 destroy destroy destroy no-leaks \
         init all-reduce=1000 destroy no-leaks",
    );
}

#[test]
fn repeated_communicators_leak_nothing() {
    let round = "init all-reduce=1000 all-to-all=1000 destroy";
    Job::new("").passes_on_both(&format!("{round} baseline {round} {round} {round} no-leaks"));
}

#[test]
fn the_leak_check_sees_an_open_communicator() {
    Job::new("--patience 3").run("keel", "init all-reduce=1 no-leaks").assert_failed().assert_says("leaked");
}

#[test]
fn shrinking_after_a_death() {
    for net in ["IB", "keel"] {
        let steps = "init all-reduce=1000 barrier 2@kill shrink=2 sizes=10000 destroy abort no-leaks";
        Job::new("--hosts 3").run(net, steps).assert_passed();
    }
}

#[test]
fn aborting_with_work_open_and_during_init() {
    for net in ["IB", "keel"] {
        let steps = "init all-reduce=1000000 barrier 0@start=1000000 sleep=200 abort no-leaks \
                     abort-init=100 init all-reduce=1000 destroy";
        Job::new("").run(net, steps).assert_passed();
    }
}
