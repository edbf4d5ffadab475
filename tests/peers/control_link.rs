//! The control link is cut or reset, alone and in the middle of a recovery.

use std::thread::sleep;
use std::time::{Duration, Instant};

use keel_rig::{Cluster, ENDLESS, Rank, print_time, wait_until};

use crate::relay::Relay;

/// The plugin gives a link up after 3 s without an acknowledgement.
const LONG_CUT: Duration = Duration::from_millis(3500);

fn wait_for_recovery(rank: &Rank) {
    wait_until("a recovery to begin", || rank.each("sessions", "state") == ["recovering"]);
}

fn wait_for_silence(rank: &Rank) {
    wait_until("the cut to be noticed", || rank.each("peers", "standing") == ["unreachable"]);
}

/// Each is left with its listener, its query socket and one link.
fn leave_with_one_link(ranks: &[Rank; 2]) {
    wait_until("spare links to close", || ranks.iter().all(|rank| rank.usage().sockets == 3));
    ranks.iter().for_each(Rank::shut_down);
}

#[test]
fn a_cut_or_a_reset_alone_leaves_traffic_undisturbed() {
    let cluster = Cluster::new();
    let ranks @ [sender, receiver] = &cluster.pair(&[]);
    let relay = Relay::between([sender, receiver]);
    let stream = relay.connect_to(sender, receiver, ENDLESS);
    stream.await_progress();

    relay.reset();
    relay.connect_to(receiver, sender, 20).await_messages(20);
    assert!(relay.links() > 1, "the new link avoided the relay");

    relay.set_cut(true);
    let delayed = relay.connect_to(sender, receiver, 20);
    wait_for_silence(sender);
    sleep(LONG_CUT);
    stream.await_progress();
    assert!(!delayed.send.progress().connected);
    relay.set_cut(false);
    let mended = Instant::now();
    delayed.await_messages(1);
    print_time("end of a cut to a new connection's first message", mended);

    stream.finish();
    for rank in ranks {
        assert_eq!(rank.each("sessions", "recoveries"), [0; 3]);
        assert_eq!(rank.warnings(), [""; 0]);
    }
    leave_with_one_link(ranks);
}

#[test]
fn a_recovery_outlasts_a_cut() {
    let cluster = Cluster::new();
    let ranks @ [sender, receiver] = &cluster.pair(&[]);
    let relay = Relay::between([sender, receiver]);
    let stream = relay.connect_to(sender, receiver, ENDLESS);
    stream.await_progress();

    for cut_comes_first in [true, false] {
        relay.set_cut(cut_comes_first);
        cluster.set_cable(false);
        ranks.iter().for_each(wait_for_recovery);
        relay.set_cut(true);
        cluster.set_cable(true);
        wait_for_silence(sender);
        // The old link survives the shorter cut, in TCP's back-off.
        if cut_comes_first {
            sleep(LONG_CUT);
        }
        assert_eq!(sender.each("sessions", "state"), ["recovering"]);
        relay.set_cut(false);
        let mended = Instant::now();
        stream.await_progress();
        print_time(
            if cut_comes_first { "end of a long cut to traffic" } else { "end of a short cut to traffic" },
            mended,
        );
    }
    stream.finish();
    leave_with_one_link(ranks);
}

#[test]
fn a_recovery_outlasts_resets() {
    let cluster = Cluster::new();
    let ranks @ [sender, receiver] = &cluster.pair(&[]);
    let relay = Relay::between([sender, receiver]);
    let stream = relay.connect_to(sender, receiver, ENDLESS);
    stream.await_progress();

    for gap in [1, 7, 30].map(Duration::from_millis) {
        cluster.set_cable(false);
        relay.reset();
        ranks.iter().for_each(wait_for_recovery);
        cluster.set_cable(true);
        for _ in 0..12 {
            sleep(gap);
            relay.reset();
        }
        let mended = Instant::now();
        stream.await_progress();
        print_time("last reset to traffic", mended);
    }
    stream.finish();
    leave_with_one_link(ranks);
}

#[test]
fn two_ends_that_dial_at_once_agree_on_one_link() {
    let cluster = Cluster::new();
    let ranks @ [one, other] = &cluster.pair(&[]);
    let relay = Relay::between([one, other]);
    for is_first_link in [true, false, false] {
        relay.cross_greetings();
        let (links, began) = (relay.links(), Instant::now());
        if !is_first_link {
            relay.reset();
        }
        let streams = [relay.connect_to(one, other, 20), relay.connect_to(other, one, 20)];
        streams.into_iter().for_each(|stream| stream.await_messages(20));
        print_time("crossed dials to two new streams' end", began);
        assert!(relay.links() >= links + 2);
    }
    leave_with_one_link(ranks);
}
