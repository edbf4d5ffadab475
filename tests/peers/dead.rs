//! Peers that are killed, leave, fail or vanish.

use std::time::{Duration, Instant};

use keel_driver::Code;
use keel_rig::fabric::{A0, Fault};
use keel_rig::{Cluster, DEPTH, ENDLESS, Order, Rank, Side, print_time, wait_until};
use nix::sys::signal::Signal;

use crate::relay::Relay;

const REMOTE_ACCESS: u32 = 10;

/// The victim sends on one connection and receives on another.
fn kill_under_traffic(with_worker: bool) {
    let cluster = Cluster::new();
    let [survivor, victim] = cluster.pair(&[]);
    let bystander = cluster.rank(Side::B, &[]);
    let (to_victim, from_victim) = (survivor.stream_to(&victim), victim.stream_to(&survivor));
    let other = survivor.stream_to(&bystander);
    let (_, unused_handle) = victim.listen(0);
    let worker = with_worker.then(|| cluster.fork(&victim));

    let killed = Instant::now();
    victim.signal(Signal::SIGKILL);
    assert_eq!([to_victim.send.await_error(), from_victim.recv.await_error()], [Code::REMOTE_ERROR; 2]);
    print_time(if with_worker { "kill to error, with a worker" } else { "kill to error" }, killed);

    for direction in ["to", "from"] {
        survivor.warning(&[&format!("{direction} {}:", victim.name()), "exited or was killed"]);
    }
    assert_eq!(survivor.connect(unused_handle, 0).await_error(), Code::REMOTE_ERROR);
    survivor.warning(&["cannot connect", &victim.name()]);
    other.finish();
    bystander.deliver(&survivor, 20);
    worker.inspect(|worker| assert_eq!(worker.snapshot()["pid"], worker.pid, "the worker lives on"));
    survivor.shut_down();
}

#[test]
fn a_killed_peer_fails_sends_and_receives_and_nothing_else() {
    kill_under_traffic(false);
}

#[test]
fn a_forked_worker_does_not_hide_a_kill() {
    kill_under_traffic(true);
}

/// Its kernel resets a link that has unread messages, as a firewall would.
fn kill_with_a_reset(with_worker: bool) {
    let cluster = Cluster::new();
    let [survivor, victim] = cluster.pair(&[]);
    let waiting = victim.deliver(&survivor, 0).recv;
    waiting.set_limit(1);
    let (_, handle) = victim.listen(0);
    let worker = with_worker.then(|| cluster.fork(&victim));
    victim.signal(Signal::SIGSTOP);
    let connect = survivor.connect(handle, 0);
    wait_until("an unread message", || survivor.each("peers", "standing") == ["stopped"]);

    let killed = Instant::now();
    victim.signal(Signal::SIGKILL);
    assert_eq!([waiting.await_error(), connect.await_error()], [Code::REMOTE_ERROR; 2]);
    print_time("kill with a reset to error", killed);
    survivor.last_warning(&[&victim.name(), "exited or was killed"]);
    worker.inspect(|worker| assert_eq!(worker.snapshot()["pid"], worker.pid, "the worker lives on"));
    survivor.shut_down();
}

#[test]
fn a_kill_that_resets_the_link_fails_a_receive_that_only_waits() {
    kill_with_a_reset(false);
}

/// Only the guest has a device file for the worker to inherit.
#[test]
fn a_forked_worker_does_not_keep_a_dead_ranks_queue_pairs() {
    kill_with_a_reset(true);
}

#[test]
fn a_death_stays_the_last_warning_after_another_peer_connects_and_closes() {
    let cluster = Cluster::new();
    let [survivor, victim] = &cluster.pair(&[]);
    let bystander = &cluster.rank(Side::B, &[]);
    let to_victim = survivor.stream_to(victim);
    victim.signal(Signal::SIGKILL);
    assert_eq!(to_victim.send.await_error(), Code::REMOTE_ERROR);

    let late = bystander.deliver(survivor, 1);
    bystander.order(Order::CloseAll);
    late.recv.set_limit(2);
    assert_eq!(late.recv.await_error(), Code::REMOTE_ERROR);
    survivor.warning(&["the peer has closed its end"]);
    survivor.last_warning(&[&victim.name(), "has exited or was killed"]);
    survivor.shut_down();
}

#[test]
fn a_peer_that_is_killed_while_stopped_fails_a_connect() {
    let cluster = Cluster::new();
    let [survivor, victim] = cluster.pair(&[]);
    let (_, handle) = victim.listen(0);
    victim.signal(Signal::SIGSTOP);
    let connect = survivor.connect(handle, 0);
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(survivor.each("peers", "standing"), ["stopped"]);
    victim.signal(Signal::SIGKILL);
    assert_eq!(connect.await_error(), Code::REMOTE_ERROR);
    survivor.warning(&[&victim.name(), "exited or was killed"]);
    survivor.shut_down();
}

#[test]
fn keepalives_that_a_dead_peer_fails_are_no_link_fault() {
    for recovery in ["1", "0"] {
        let cluster = Cluster::new();
        // The NIC's retries run out before the peer is given up.
        let [survivor, victim] =
            &cluster.pair(&[("NCCL_IB_TIMEOUT", "11"), ("NCCL_KEEL_RECOVERY", recovery)]);
        let relay = Relay::between([survivor, victim]);
        let streams = [relay.connect_to(survivor, victim, 0), relay.connect_to(victim, survivor, 0)];
        streams.into_iter().for_each(|stream| stream.await_messages(0));
        // The link ends with a reset, since no keepalive follows a FIN.
        relay.set_cut(true);
        victim.signal(Signal::SIGKILL);
        relay.set_firewall(true);
        wait_until("the victim to be missed", || survivor.each("peers", "name").is_empty());
        assert_eq!(survivor.warnings(), [""; 0]);
        for flow in [streams[0].send, streams[1].recv] {
            flow.set_limit(1);
            assert_eq!(flow.await_error(), Code::REMOTE_ERROR);
            survivor.last_warning(&[&victim.name(), "has exited or was killed"]);
        }
        survivor.shut_down();
    }
}

/// The receiver makes no call from before the messages are sent until it knows that the sender has gone.
fn sender_goes_first(go: fn(&Rank)) {
    let cluster = Cluster::new();
    let [sender, receiver] = cluster.pair(&[]);
    let stream = sender.deliver(&receiver, 0);
    stream.recv.set_limit(DEPTH);
    wait_until("the receives", || stream.recv.progress().posted == DEPTH);
    stream.recv.set_paused(true);
    stream.send.set_limit(DEPTH);
    stream.send.await_messages(DEPTH);
    go(&sender);
    wait_until("the sender to be missed", || receiver.each("peers", "name").is_empty());
    assert_eq!(receiver.each("dead_peers", "standing"), ["dead"]);

    stream.recv.set_paused(false);
    stream.recv.await_messages(DEPTH);
    assert_eq!(receiver.warnings(), [""; 0]);
    stream.recv.set_limit(DEPTH + 1);
    assert_eq!(stream.recv.await_error(), Code::REMOTE_ERROR);
    receiver.warning(&[&sender.name()]);
    receiver.shut_down();
}

#[test]
fn a_sender_that_closed_and_left_loses_nothing() {
    sender_goes_first(Rank::shut_down);
}

#[test]
fn a_sender_that_just_exited_loses_nothing() {
    sender_goes_first(Rank::exit);
}

#[test]
fn a_receiver_that_closed_and_left_confirms_unacknowledged_sends_on_softverbs() {
    let cluster = Cluster::new();
    let [sender, receiver] = cluster.pair(&[("NCCL_KEEL_STALL_MSEC", "60000")]);
    let stream = sender.deliver(&receiver, 0);
    cluster.inject(A0, Fault::AcksLost);
    stream.ends().into_iter().for_each(|end| end.set_limit(1));
    stream.recv.await_messages(1);
    assert_eq!(stream.send.progress().messages, 0);
    receiver.shut_down();
    stream.send.await_messages(1);
    assert_eq!(sender.warnings(), [""; 0]);
    sender.shut_down();
}

/// With the control link cut first, no sign of the death gets out.
fn vanish(under_traffic: bool) {
    let hold = Duration::from_secs(2);
    let cluster = Cluster::new();
    let [survivor, victim] = cluster.pair(&[("NCCL_KEEL_HOLD_MSEC", &hold.as_millis().to_string())]);
    let relay = Relay::between([&survivor, &victim]);
    let messages = if under_traffic { ENDLESS } else { DEPTH };
    let (to_victim, from_victim) =
        (relay.connect_to(&survivor, &victim, messages), relay.connect_to(&victim, &survivor, messages));
    [to_victim, from_victim].into_iter().for_each(|stream| stream.await_messages(DEPTH));
    let waiting = [to_victim.send, from_victim.recv];
    waiting.into_iter().for_each(|flow| flow.set_limit(ENDLESS));
    // Lets the last credits be acknowledged, so that a rank that only waits has nothing in flight.
    std::thread::sleep(Duration::from_millis(500));

    relay.set_cut(true);
    let vanished = Instant::now();
    victim.signal(Signal::SIGKILL);
    for flow in waiting {
        assert_eq!(flow.await_error(), Code::REMOTE_ERROR);
        assert!(vanished.elapsed() >= hold, "it gave up before the budget was spent");
    }
    print_time("vanishing to error, with a hold of 2 s", vanished);
    for direction in ["to", "from"] {
        survivor.warning(&[&format!("{direction} {}:", victim.name()), "NCCL_KEEL_HOLD_MSEC"]);
    }
    survivor.shut_down();
}

#[test]
fn a_vanished_host_is_an_error_under_traffic() {
    vanish(true);
}

#[test]
fn a_vanished_host_is_an_error_for_a_rank_that_only_waits() {
    vanish(false);
}

#[test]
fn a_cancel_at_one_end_reaches_the_other() {
    let cluster = Cluster::new();
    let [near, far] = cluster.pair(&[]);
    let (outward, inward) = (near.stream_to(&far), far.stream_to(&near));
    assert_eq!(near.ask::<usize>(Order::CancelAll), 2);
    assert_eq!([outward.recv.await_error(), inward.send.await_error()], [Code::REMOTE_ERROR; 2]);
    far.warning(&[&near.name(), "keel_cancel_all"]);
    near.deliver(&far, 20);
    [near, far].iter().for_each(Rank::shut_down);
}

#[test]
fn a_fatal_completion_at_either_end_reaches_the_other_on_softverbs() {
    const LOCAL_PROTECTION_ERROR: u32 = 4;
    let cluster = Cluster::new();
    let [sender, receiver] = cluster.pair(&[]);
    for (failing, other) in [(&sender, &receiver), (&receiver, &sender)] {
        let idle = sender.deliver(&receiver, 0);
        let stream = sender.stream_to(&receiver);
        failing.order(Order::FailWork(LOCAL_PROTECTION_ERROR));
        assert_eq!(stream.ends().map(|end| end.await_error()), [Code::REMOTE_ERROR; 2]);
        other.warning(&["the peer failed", &failing.name(), "status 4"]);
        idle.ends().into_iter().for_each(|end| end.set_limit(20));
        idle.await_messages(20);
    }
    [sender, receiver].iter().for_each(Rank::shut_down);
}

/// A dying process may lose its memory before its QPs and its sockets. Here it is stopped in between.
#[test]
fn a_dying_peers_nak_is_told_as_its_death_on_softverbs() {
    const REMOTE_INVALID_REQUEST: u32 = 9;
    const REMOTE_OPERATION: u32 = 11;
    let cluster = Cluster::new();
    for (status, survivor_sends) in [
        (REMOTE_ACCESS, true),
        (REMOTE_ACCESS, false),
        (REMOTE_OPERATION, true),
        (REMOTE_INVALID_REQUEST, true),
    ] {
        let [survivor, victim] = &cluster.pair(&[]);
        let stream = if survivor_sends { survivor.deliver(victim, 0) } else { victim.deliver(survivor, 0) };
        let [own, theirs] =
            if survivor_sends { [stream.send, stream.recv] } else { [stream.recv, stream.send] };
        if survivor_sends {
            theirs.set_limit(1);
            wait_until("a receive", || victim.each("sessions", "open_requests") == [1]);
        }
        victim.signal(Signal::SIGSTOP);
        survivor.order(Order::FailWork(status));
        own.set_limit(1);
        std::thread::sleep(Duration::from_millis(300));
        victim.signal(Signal::SIGKILL);
        assert_eq!(own.await_error(), Code::REMOTE_ERROR);
        survivor.last_warning(&[&victim.name(), "has exited or was killed"]);
        survivor.shut_down();
    }
}

#[test]
fn a_nak_fails_its_comm_although_the_peer_stays_stopped_on_softverbs() {
    let cluster = Cluster::new();
    let [receiver, sender] = &cluster.pair(&[]);
    let receives = sender.deliver(receiver, 0).recv;
    sender.signal(Signal::SIGSTOP);
    receiver.order(Order::FailWork(REMOTE_ACCESS));
    receives.set_limit(1);
    assert_eq!(receives.await_error(), Code::REMOTE_ERROR);
    receiver.last_warning(&["IBV_WC_REM_ACCESS_ERR", "not retried"]);
    sender.signal(Signal::SIGCONT);
    receiver.shut_down();
}
