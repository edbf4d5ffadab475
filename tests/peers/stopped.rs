//! A stopped or slow peer is never an error.

use std::thread::sleep;
use std::time::Duration;

use keel_rig::{Cluster, ENDLESS, Rank, Settings, Side, Stream};
use nix::sys::signal::Signal;

const SHORT_DEADLINES: Settings = &[
    ("NCCL_KEEL_HOLD_MSEC", "1000"),
    ("NCCL_KEEL_LINK_DEADLINE_MSEC", "1000"),
    ("NCCL_KEEL_CONNECT_IDLE_MSEC", "2000"),
    ("NCCL_KEEL_PROBE_DEADLINE_MSEC", "2000"),
    ("NCCL_SOCKET_RETRY_CNT", "1"),
];
/// The longest deadline that has no setting is a probe's lifetime, of 10 s.
const BEYOND_EVERY_DEADLINE: Duration = Duration::from_secs(11);

#[test]
fn traffic_and_connects_wait_for_a_stopped_or_slow_peer() {
    let cluster = Cluster::new();
    let [waiter, stopped] = cluster.pair(SHORT_DEADLINES);
    let (newcomer, straggler) =
        (cluster.rank(Side::A, SHORT_DEADLINES), cluster.rank(Side::B, SHORT_DEADLINES));
    let mut streams = vec![waiter.stream_to(&stopped), stopped.stream_to(&waiter)];
    let (to_slow, from_slow) = (waiter.stream_to(&straggler), straggler.stream_to(&waiter));
    let [known, unknown, late] = [&stopped, &stopped, &straggler].map(|rank| rank.listen(ENDLESS));
    let slow_ends = [to_slow.recv, from_slow.send, late.0];

    slow_ends.into_iter().for_each(|flow| flow.set_paused(true));
    stopped.signal(Signal::SIGSTOP);
    streams.extend([to_slow, from_slow]);
    for (sender, (recv, handle)) in [(&waiter, known), (&newcomer, unknown), (&waiter, late)] {
        streams.push(Stream { send: sender.connect(handle, ENDLESS), recv });
    }
    sleep(BEYOND_EVERY_DEADLINE);
    assert_eq!(newcomer.each("peers", "standing"), ["stopped"]);
    stopped.signal(Signal::SIGCONT);
    slow_ends.into_iter().for_each(|flow| flow.set_paused(false));

    streams.into_iter().for_each(Stream::finish);
    for rank in [&waiter, &stopped, &newcomer, &straggler] {
        assert_eq!(rank.warnings(), [""; 0]);
    }
    [waiter, stopped].iter().for_each(Rank::shut_down);
}

/// Each pair is stopped at a later point of a slowed handshake: the sender in one pair, the receiver in the next.
#[test]
fn a_stop_at_any_point_of_a_handshake_is_no_error_on_softverbs() {
    const TRANSITION: Duration = Duration::from_millis(10);
    let cluster = Cluster::new();
    let pairs: Vec<_> = (0..16).map(|_| cluster.pair(SHORT_DEADLINES)).collect();
    cluster.softverbs().unwrap().set_cost(softverbs_control::Verb::ModifyQp, TRANSITION);
    let mut streams = Vec::new();
    for (index, pair) in pairs.iter().enumerate() {
        streams.push(pair[0].connect_to(&pair[1], 20));
        sleep(TRANSITION * 3 / 2 * (index as u32 / 2));
        pair[index % 2].signal(Signal::SIGSTOP);
    }
    sleep(BEYOND_EVERY_DEADLINE);
    pairs.iter().flatten().for_each(|rank| rank.signal(Signal::SIGCONT));

    streams.into_iter().for_each(|stream| stream.await_messages(20));
    for rank in pairs.iter().flatten() {
        assert_eq!(rank.warnings(), [""; 0]);
    }
    pairs.iter().flatten().for_each(Rank::shut_down);
}
