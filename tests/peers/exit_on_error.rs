//! `NCCL_KEEL_EXIT_ON_ERROR`: a fatal error ends the process.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use keel_driver::Code;
use keel_rig::{Cluster, Order, Rank, Side, wait_until};
use nix::sys::signal::Signal;

use crate::events::events_in;

const EXIT: (&str, &str) = ("NCCL_KEEL_EXIT_ON_ERROR", "1");
const NOTICE: &str = "NCCL_KEEL_EXIT_ON_ERROR=1 ends this process";
/// A comm that a peer's close has failed may stay open for 5 s.
const PAST_THE_TIME_TO_CLOSE: Duration = Duration::from_secs(6);

/// With the ranks' logger silent, the cluster's log has only what Keel wrote to standard error.
fn quiet_pair(cluster: &Cluster, settings: &[(&str, &str)]) -> [Rank; 2] {
    let settings = [&[EXIT, ("NCCL_DEBUG", "")], settings].concat();
    [cluster.rank(Side::A, &settings), cluster.rank(Side::B, &[("NCCL_DEBUG", "")])]
}

#[test]
fn a_death_ends_the_process_with_the_message_and_the_dump_and_no_exit_handler() {
    let cluster = Cluster::new();
    let [survivor, victim] = &quiet_pair(&cluster, &[]);
    survivor.order(Order::HangAtExit);
    let _streams = [survivor.stream_to(victim), victim.stream_to(survivor)];
    victim.signal(Signal::SIGKILL);
    assert_eq!(survivor.exit_status(), 1);

    let log = cluster.log();
    let [notice, error] = log.lines().collect::<Vec<_>>()[..] else { panic!("{log}") };
    assert!(notice.contains(NOTICE), "{log}");
    assert!(
        [&survivor.name(), &victim.name(), "has exited or was killed"]
            .iter()
            .all(|part| error.contains(part))
    );
    let dump = notice.rsplit_once(" are in ").unwrap().1.trim_end_matches('.');
    let events = events_in(&fs::read(dump).unwrap());
    assert!(["peer_died", "error"].iter().all(|kind| events.iter().any(|event| event.kind == *kind)));
}

#[test]
fn the_exit_waits_for_the_delay_and_an_abort_in_that_time_prevents_it() {
    let delay = Duration::from_secs(3);
    let cluster = Cluster::new();
    let settings = [EXIT, ("NCCL_KEEL_ERROR_DELAY_MSEC", &delay.as_millis().to_string())];
    let (stays, aborts) = (cluster.rank(Side::A, &settings), cluster.rank(Side::A, &settings));
    let victim = cluster.rank(Side::B, &[]);
    let [_, aborted] = [&stays, &aborts].map(|rank| victim.stream_to(rank).recv);
    let killed = Instant::now();
    victim.signal(Signal::SIGKILL);
    wait_until("the death", || !aborts.warnings().is_empty());
    aborted.set_paused(true);

    assert_eq!(stays.exit_status(), 1);
    assert!(killed.elapsed() >= delay, "it left before the delay was over");
    aborts.shut_down();
}

#[test]
fn a_peers_abort_ends_only_a_process_that_does_not_follow_it() {
    let cluster = Cluster::new();
    let [first, follows] = &cluster.pair(&[EXIT]);
    let hangs = cluster.rank(Side::B, &[EXIT]);
    let flows = [follows, &hangs].map(|rank| [first.stream_to(rank).recv, rank.stream_to(first).send]);
    first.order(Order::CloseAll);
    assert_eq!(flows[0].map(|flow| flow.await_error()), [Code::REMOTE_ERROR; 2]);
    follows.order(Order::CloseAll);

    sleep(PAST_THE_TIME_TO_CLOSE);
    assert_eq!(hangs.exit_status(), 1);
    assert_eq!(cluster.log().matches(NOTICE).count(), 1);
    first.deliver(follows, 20);
    [first, follows].into_iter().for_each(Rank::shut_down);
}

#[test]
fn a_peer_that_left_after_its_work_or_a_cancel_ends_nothing() {
    let cluster = Cluster::new();
    let [rank, early] = &quiet_pair(&cluster, &[]);
    early.deliver(rank, 3);
    early.exit();
    wait_until("the peer to be missed", || rank.each("sessions", "state") == ["failed"]);

    let other = cluster.rank(Side::B, &[("NCCL_DEBUG", "")]);
    let flow = rank.stream_to(&other).send;
    rank.ask::<usize>(Order::CancelAll);
    assert_eq!(flow.await_error(), Code::INVALID_USAGE);
    rank.shut_down();
    assert_eq!(cluster.log(), "");
}
