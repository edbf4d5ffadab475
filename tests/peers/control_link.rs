//! The control link is cut or reset, alone and in the middle of a recovery.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::bed::{Bed, Rank, note_time, wait_until};
use crate::orders::{ENDLESS, Holdings, Order};
use crate::relay::Relay;

/// The plugin gives a link up after 3 s without an acknowledgement.
const LONG_CUT: Duration = Duration::from_millis(3500);

fn wait_for_trouble(rank: &Rank) {
    wait_until("a recovery to begin", || rank.each("sessions", "state") == ["recovering"]);
}

fn wait_for_silence(rank: &Rank) {
    wait_until("the cut to be noticed", || rank.each("peers", "standing") == ["unreachable"]);
}

/// Each is left with its line to the test, its listener, its query socket and one link.
fn leave_with_one_link(ranks: &[Rank; 2]) {
    wait_until("spare links to close", || {
        ranks.iter().all(|rank| rank.ask::<Holdings>(Order::Holdings).sockets == 4)
    });
    ranks.iter().for_each(Rank::leave);
}

#[test]
fn a_cut_or_a_reset_alone_leaves_traffic_undisturbed() {
    let bed = Bed::new();
    let ranks @ [sender, receiver] = &bed.pair(&[]);
    let relay = Relay::between([sender, receiver]);
    let stream = relay.dial(sender, receiver, ENDLESS);
    stream.moves();

    relay.reset();
    relay.dial(receiver, sender, 20).reaches(20);
    assert!(relay.links() > 1, "the new link avoided the relay");

    relay.set_cut(true);
    let delayed = relay.dial(sender, receiver, 20);
    wait_for_silence(sender);
    sleep(LONG_CUT);
    stream.moves();
    assert!(!delayed.send.progress().connected);
    relay.set_cut(false);
    let mended = Instant::now();
    delayed.reaches(1);
    note_time("end of a cut to a new connection's first message", mended);

    stream.finish();
    for rank in ranks {
        assert_eq!(rank.each("sessions", "recoveries"), [0; 3]);
        assert_eq!(rank.warnings(), [""; 0]);
    }
    leave_with_one_link(ranks);
}

#[test]
fn a_recovery_outlasts_a_cut() {
    let bed = Bed::new();
    let ranks @ [sender, receiver] = &bed.pair(&[]);
    let relay = Relay::between([sender, receiver]);
    let stream = relay.dial(sender, receiver, ENDLESS);
    stream.moves();

    for cut_comes_first in [true, false] {
        relay.set_cut(cut_comes_first);
        bed.set_cable(false);
        ranks.iter().for_each(wait_for_trouble);
        relay.set_cut(true);
        bed.set_cable(true);
        wait_for_silence(sender);
        // The old link survives the shorter cut, in TCP's back-off.
        if cut_comes_first {
            sleep(LONG_CUT);
        }
        assert_eq!(sender.each("sessions", "state"), ["recovering"]);
        relay.set_cut(false);
        let mended = Instant::now();
        stream.moves();
        note_time(
            if cut_comes_first { "end of a long cut to traffic" } else { "end of a short cut to traffic" },
            mended,
        );
    }
    stream.finish();
    leave_with_one_link(ranks);
}

#[test]
fn a_recovery_outlasts_resets() {
    let bed = Bed::new();
    let ranks @ [sender, receiver] = &bed.pair(&[]);
    let relay = Relay::between([sender, receiver]);
    let stream = relay.dial(sender, receiver, ENDLESS);
    stream.moves();

    for gap in [1, 7, 30].map(Duration::from_millis) {
        bed.set_cable(false);
        relay.reset();
        ranks.iter().for_each(wait_for_trouble);
        bed.set_cable(true);
        for _ in 0..12 {
            sleep(gap);
            relay.reset();
        }
        let mended = Instant::now();
        stream.moves();
        note_time("last reset to traffic", mended);
    }
    stream.finish();
    leave_with_one_link(ranks);
}

#[test]
fn two_ends_that_dial_at_once_agree_on_one_link() {
    let bed = Bed::new();
    let ranks @ [one, other] = &bed.pair(&[]);
    let relay = Relay::between([one, other]);
    for is_first_link in [true, false, false] {
        relay.cross_greetings();
        let (links, began) = (relay.links(), Instant::now());
        if !is_first_link {
            relay.reset();
        }
        let streams = [relay.dial(one, other, 20), relay.dial(other, one, 20)];
        streams.into_iter().for_each(|stream| stream.reaches(20));
        note_time("crossed dials to two new streams' end", began);
        assert!(relay.links() >= links + 2);
    }
    leave_with_one_link(ranks);
}
