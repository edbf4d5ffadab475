//! A stopped or slow peer is never an error.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::bed::{Bed, Rank, Settings, Side, Stream};
use crate::orders::{ENDLESS, Order};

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
    let bed = Bed::new();
    let [patient, sleeper] = bed.pair(SHORT_DEADLINES);
    let (newcomer, straggler) = (bed.rank(Side::A, SHORT_DEADLINES), bed.rank(Side::B, SHORT_DEADLINES));
    let mut streams = vec![patient.stream_to(&sleeper), sleeper.stream_to(&patient)];
    let (to_slow, from_slow) = (patient.stream_to(&straggler), straggler.stream_to(&patient));
    let [known, unknown, late] = [&sleeper, &sleeper, &straggler].map(|rank| rank.listen(ENDLESS));
    let slow_ends = [to_slow.recv, from_slow.send, late.0];

    slow_ends.into_iter().for_each(|flow| flow.hold(true));
    sleeper.signal(Signal::SIGSTOP);
    streams.extend([to_slow, from_slow]);
    for (sender, (recv, handle)) in [(&patient, known), (&newcomer, unknown), (&patient, late)] {
        streams.push(Stream { send: sender.connect(handle, ENDLESS), recv });
    }
    sleep(BEYOND_EVERY_DEADLINE);
    assert_eq!(newcomer.each("peers", "standing"), ["stopped"]);
    sleeper.signal(Signal::SIGCONT);
    slow_ends.into_iter().for_each(|flow| flow.hold(false));

    streams.into_iter().for_each(Stream::finish);
    for rank in [&patient, &sleeper, &newcomer, &straggler] {
        assert_eq!(rank.warnings(), [""; 0]);
    }
    [patient, sleeper].iter().for_each(Rank::leave);
}

/// Each pair is stopped at a later point of a slowed handshake: the sender in one pair, the receiver in the next.
#[test]
fn a_stop_at_any_point_of_a_handshake_is_no_error_on_softverbs() {
    const TRANSITION: Duration = Duration::from_millis(10);
    let bed = Bed::new();
    let pairs: Vec<_> = (0..16).map(|_| bed.pair(SHORT_DEADLINES)).collect();
    pairs.iter().flatten().for_each(|rank| rank.order(Order::SlowHandshakes(TRANSITION)));
    let mut streams = Vec::new();
    for (index, pair) in pairs.iter().enumerate() {
        streams.push(pair[0].dial(&pair[1], 20));
        sleep(TRANSITION * 3 / 2 * (index as u32 / 2));
        pair[index % 2].signal(Signal::SIGSTOP);
    }
    sleep(BEYOND_EVERY_DEADLINE);
    pairs.iter().flatten().for_each(|rank| rank.signal(Signal::SIGCONT));

    streams.into_iter().for_each(|stream| stream.reaches(20));
    for rank in pairs.iter().flatten() {
        assert_eq!(rank.warnings(), [""; 0]);
    }
    pairs.iter().flatten().for_each(Rank::leave);
}
