//! The recovery drill.

use keel_rig::{Cluster, Order, Rank, Side, wait_until};
use nix::sys::signal::Signal;

const ON: (&str, &str) = ("NCCL_KEEL_DRILL", "1");
const AT_ONCE: (&str, &str) = ("MINIBATCH_HOOK", "0");

/// Checks the report's counts, and that it gives a time.
fn expect_report(rank: &Rank, step: u64, recovered: usize, total: usize) -> String {
    let opening = format!("drill at step {step}: {recovered} of {total} connections recovered in ");
    let report = rank.warning(&[&opening]);
    let (time, _) = report.split_once(&opening).unwrap().1.split_once(" ms").unwrap();
    assert!(time.parse::<f64>().unwrap() > 0.0);
    println!("time: drill: {time} ms");
    report
}

#[test]
fn it_runs_at_the_chosen_step_at_the_sender_and_at_the_receiver() {
    let cluster = Cluster::new();
    let (sender, receiver) =
        (cluster.rank(Side::A, &[ON]), cluster.rank(Side::B, &[ON, ("MINIBATCH_HOOK", "3")]));
    let stream = sender.stream_to(&receiver);
    for (earlier, rank, step) in [(0, &sender, 50), (1, &receiver, 3)] {
        (0..step).for_each(|_| rank.order(Order::BeginStep));
        assert_eq!(rank.each("sessions", "epoch"), [earlier]);
        rank.order(Order::BeginStep);
        expect_report(rank, step, 1, 1);
        (0..3).for_each(|_| rank.order(Order::BeginStep));
        stream.await_progress();
        assert_eq!([&sender, &receiver].map(|rank| rank.each("sessions", "epoch")), [[earlier + 1]; 2]);
    }
    stream.finish();
    [sender, receiver].iter().for_each(Rank::shut_down);
}

#[test]
fn both_ends_may_drill_at_once() {
    let cluster = Cluster::new();
    let ranks @ [one, other] = &cluster.pair(&[ON, AT_ONCE]);
    let streams = [one.stream_to(other), other.stream_to(one), one.stream_to(other), other.stream_to(one)];
    ranks.iter().for_each(|rank| rank.tell(Order::BeginStep));
    for rank in ranks {
        rank.answer::<()>();
        expect_report(rank, 0, 4, 4);
    }
    streams.into_iter().for_each(|stream| stream.finish());
    ranks.iter().for_each(Rank::shut_down);
}

#[test]
fn a_stopped_peer_holds_up_neither_the_hook_nor_other_sends() {
    let cluster = Cluster::new();
    let [driller, stopped] = cluster.pair(&[ON, AT_ONCE, ("NCCL_KEEL_HOLD_MSEC", "2000")]);
    let other = cluster.rank(Side::B, &[]);
    let streams = [driller.stream_to(&stopped), stopped.stream_to(&driller), driller.stream_to(&other)];
    stopped.signal(Signal::SIGSTOP);
    driller.tell(Order::BeginStep);
    wait_until("the healthy connection to recover", || other.each("sessions", "recoveries") == [1]);
    streams[2].recv.await_messages(streams[2].recv.progress().messages + 100);
    assert!(
        !cluster.log().contains("drill at step"),
        "the healthy connection had to wait for the drill's end"
    );
    driller.answer::<()>();
    assert!(expect_report(&driller, 0, 1, 3).contains("2 still wait"));

    stopped.signal(Signal::SIGCONT);
    streams.into_iter().for_each(|stream| stream.finish());
    assert_eq!(driller.each("sessions", "recoveries"), [1; 3]);
    [driller, stopped, other].iter().for_each(Rank::shut_down);
}

#[test]
fn it_says_why_it_cannot_run() {
    let cluster = Cluster::new();
    let [sender, receiver] = cluster.pair(&[ON, AT_ONCE, ("NCCL_KEEL_RECOVERY", "0")]);
    receiver.order(Order::BeginStep);
    receiver.warning(&["no drill at step 0", "no connection"]);
    let stream = sender.stream_to(&receiver);
    sender.order(Order::BeginStep);
    sender.warning(&["no drill at step 0", "NCCL_KEEL_RECOVERY=0"]);
    stream.finish();
    assert_eq!(sender.each("sessions", "epoch"), [0]);
    [sender, receiver].iter().for_each(Rank::shut_down);
}

#[test]
fn a_process_that_never_reaches_the_step_says_so_at_finalize() {
    let cluster = Cluster::new();
    let [without_hook, too_short] = &cluster.pair(&[ON]);
    without_hook.stream_to(too_short).finish();
    (0..3).for_each(|_| too_short.order(Order::BeginStep));
    [too_short, without_hook].into_iter().for_each(Rank::shut_down);
    let log = cluster.log();
    for why in ["has only reached step 2", "has not called minibatch_begin_hook"] {
        assert_eq!(log.matches(why).count(), 1, "{why}");
    }
}
