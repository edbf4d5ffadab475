//! Forks under traffic, as data loaders do.

use keel_rig::{Cluster, Order, Rank, in_guest};

#[test]
fn a_child_neither_keeps_nor_tears_down_what_is_its_parents() {
    let cluster = Cluster::new();
    let [parent, peer] = cluster.pair(&[]);
    let streams = [parent.stream_to(&peer), peer.stream_to(&parent)];
    for _ in 0..if in_guest() { 2 } else { 20 } {
        let worker = cluster.fork(&parent);
        assert_eq!(worker.usage().sockets, 0);
        assert!(worker.each("sessions", "id").is_empty());
        worker.exit();
        streams.into_iter().for_each(|stream| stream.await_progress());
    }
    streams.into_iter().for_each(|stream| stream.finish());
    for rank in [&parent, &peer] {
        assert_eq!(rank.each("sessions", "recoveries"), [0; 2]);
        assert_eq!(rank.warnings(), [""; 0]);
    }
    [parent, peer].iter().for_each(Rank::shut_down);
}

/// Many times, because a child's new threads take over the stacks of its parent's, in whatever state they were.
#[test]
fn a_child_may_init_anew_and_connect() {
    let cluster = Cluster::new();
    let [parent, peer] = cluster.pair(&[]);
    let stream = parent.stream_to(&peer);
    for _ in 0..if in_guest() { 1 } else { 30 } {
        let child = cluster.fork(&parent);
        child.order(Order::Init { table: 12 });
        child.deliver(&peer, 20);
        peer.deliver(&child, 20);
        child.shut_down();
    }
    stream.finish();
    [parent, peer].iter().for_each(Rank::shut_down);
}
