//! TCP is refused although the peer lives: a firewall sends resets, or the peer's address leads elsewhere.

use std::thread::sleep;
use std::time::{Duration, Instant};

use keel_driver::Code;
use keel_rig::{Cluster, DEPTH, ENDLESS, Order, Rank, Settings, Side, Stream, print_time, wait_until};
use nix::sys::signal::Signal;

use crate::relay::{HANDLE_PORT, Relay};

const FALSE_DEATH: &str = "has exited or was killed";
/// A connect gives up after a second.
const FEW_RETRIES: Settings = &[("NCCL_SOCKET_RETRY_CNT", "1")];

fn wait_for_proof_of_life(rank: &Rank) {
    wait_until("the firewall to be noticed", || {
        rank.log().iter().any(|line| line.contains("A firewall is likely"))
    });
}

#[test]
fn a_first_connect_outlasts_resets() {
    let cluster = Cluster::new();
    let ranks @ [sender, receiver] = &cluster.pair(&[]);
    let relay = Relay::between([sender, receiver]);
    relay.set_firewall(true);
    let stream = relay.connect_to(sender, receiver, 20);
    sleep(Duration::from_secs(2));
    assert_eq!(sender.each("peers", "standing"), ["unreachable"]);
    relay.set_firewall(false);
    stream.await_messages(20);
    assert_eq!(ranks.each_ref().map(Rank::warnings), [[""; 0]; 2]);
    ranks.iter().for_each(Rank::shut_down);
}

#[test]
fn a_first_connect_that_is_refused_for_good_names_a_firewall() {
    let cluster = Cluster::new();
    let ranks @ [sender, receiver] = &cluster.pair(FEW_RETRIES);
    let relay = Relay::between([sender, receiver]);
    relay.set_firewall(true);
    assert_eq!(relay.connect_to(sender, receiver, 20).send.await_error(), Code::REMOTE_ERROR);
    let error = sender.last_warning(&[&sender.name(), &receiver.name(), "A firewall rejects", "ports"]);
    assert!(!error.contains(FALSE_DEATH), "{error}");

    relay.set_firewall(false);
    relay.connect_to(sender, receiver, 20).await_messages(20);
    ranks.iter().for_each(Rank::shut_down);
}

#[test]
fn busy_idle_and_stopped_peers_live_on_behind_a_firewall() {
    let cluster = Cluster::new();
    // The firewall outlasts the hold.
    let ranks @ [sender, receiver] = &cluster.pair(&[("NCCL_KEEL_HOLD_MSEC", "1000")]);
    let relay = Relay::between([sender, receiver]);
    let stream = relay.connect_to(sender, receiver, ENDLESS);
    stream.await_progress();
    relay.set_firewall(true);
    ranks.iter().for_each(wait_for_proof_of_life);
    stream.finish();

    receiver.signal(Signal::SIGSTOP);
    sleep(Duration::from_secs(4));
    receiver.signal(Signal::SIGCONT);
    stream.ends().into_iter().for_each(|end| end.set_limit(ENDLESS));
    stream.await_progress();

    let late = relay.connect_to(receiver, sender, 20);
    sleep(Duration::from_secs(1));
    relay.set_firewall(false);
    late.await_messages(20);
    stream.finish();
    for rank in ranks {
        assert_eq!(rank.warnings(), [rank.warning(&["A firewall is likely", "a child of it"])]);
    }
    ranks.iter().for_each(Rank::shut_down);
}

#[test]
fn a_connection_that_is_idle_when_the_resets_begin_goes_on() {
    let cluster = Cluster::new();
    let ranks @ [sender, receiver] = &cluster.pair(FEW_RETRIES);
    let relay = Relay::between([sender, receiver]);
    let stream = relay.connect_to(sender, receiver, DEPTH);
    stream.await_messages(DEPTH);
    relay.set_firewall(true);
    ranks.iter().for_each(wait_for_proof_of_life);

    assert_eq!(relay.connect_to(sender, receiver, 20).send.await_error(), Code::REMOTE_ERROR);
    sender.last_warning(&["A firewall rejects"]);
    stream.ends().into_iter().for_each(|end| end.set_limit(100));
    stream.await_messages(100);
    ranks.iter().for_each(Rank::shut_down);
}

#[test]
fn a_death_behind_a_firewall_fails_a_send_and_a_waiting_receive() {
    let cluster = Cluster::new();
    let [survivor, victim] = &cluster.pair(&[]);
    let relay = Relay::between([survivor, victim]);
    let (to_victim, from_victim) =
        (relay.connect_to(survivor, victim, ENDLESS), relay.connect_to(victim, survivor, 0));
    to_victim.await_progress();
    from_victim.await_messages(0);
    from_victim.recv.set_limit(1);
    relay.set_firewall(true);
    wait_for_proof_of_life(survivor);

    let killed = Instant::now();
    victim.signal(Signal::SIGKILL);
    assert_eq!([to_victim.send.await_error(), from_victim.recv.await_error()], [Code::REMOTE_ERROR; 2]);
    print_time("kill behind a firewall to error", killed);
    survivor.last_warning(&[&victim.name(), FALSE_DEATH, "firewall"]);
    survivor.shut_down();
}

#[test]
fn a_firewall_that_has_gone_does_not_make_a_stopped_peer_dead() {
    let cluster = Cluster::new();
    let ranks @ [sender, receiver] = &cluster.pair(&[]);
    let relay = Relay::between([sender, receiver]);
    let stream = relay.connect_to(sender, receiver, ENDLESS);
    stream.await_progress();
    relay.set_firewall(true);
    wait_for_proof_of_life(sender);
    receiver.signal(Signal::SIGSTOP);
    relay.set_firewall(false);
    wait_until("a dial to be taken", || sender.each("peers", "standing") == ["stopped"]);

    // Longer than a peer that refuses may be silent.
    cluster.set_cable(false);
    sleep(Duration::from_secs(5));
    assert_eq!(sender.each("peers", "standing"), ["stopped"]);
    cluster.set_cable(true);
    receiver.signal(Signal::SIGCONT);
    stream.finish();
    ranks.iter().for_each(Rank::shut_down);
}

/// A firewall resets only what is sent, so it is often a recovery that meets it first.
fn meet_a_firewall_in_a_recovery<'a>(cluster: &Cluster, ranks: &'a [Rank; 2]) -> (Relay, Stream<'a>) {
    let relay = Relay::between(ranks.each_ref());
    let stream = relay.connect_to(&ranks[0], &ranks[1], ENDLESS);
    stream.await_progress();
    cluster.set_cable(false);
    wait_until("the fault", || {
        ranks.iter().all(|rank| rank.warnings().iter().any(|line| line.contains("fault:")))
    });
    relay.set_firewall(true);
    (relay, stream)
}

#[test]
fn a_recovery_outlasts_resets() {
    let cluster = Cluster::new();
    // The longer limit leaves room for a slow machine.
    let ranks = &cluster.pair(&[("NCCL_KEEL_STALL_MSEC", "10000")]);
    let (relay, stream) = meet_a_firewall_in_a_recovery(&cluster, ranks);
    sleep(Duration::from_secs(2));
    relay.set_firewall(false);
    cluster.set_cable(true);
    stream.finish();
    ranks.iter().for_each(Rank::shut_down);
}

#[test]
fn a_recovery_that_is_refused_for_good_names_a_firewall() {
    let cluster = Cluster::new();
    let ranks = &cluster.pair(&[]);
    let (_relay, stream) = meet_a_firewall_in_a_recovery(&cluster, ranks);
    for end in stream.ends() {
        assert_eq!(end.await_error(), Code::REMOTE_ERROR);
        end.rank.last_warning(&["a firewall rejected the TCP that a failover needs"]);
    }
    cluster.set_cable(true);
    ranks.iter().for_each(Rank::shut_down);
}

/// The first rank has no session when it gives the other up, and the other sees its queue pairs go.
#[test]
fn peers_that_gave_each_other_up_connect_again_once_the_firewall_is_gone() {
    let cluster = Cluster::new();
    let ranks @ [first, other] = &cluster.pair(&[]);
    let relay = Relay::between([first, other]);
    for (sender, receiver) in [(first, other), (other, first)] {
        relay.connect_to(first, other, 20).await_messages(20);
        relay.set_firewall(true);
        first.order(Order::CloseAll);
        wait_until("both to give up", || ranks.iter().all(|rank| rank.each("peers", "name").is_empty()));
        other.order(Order::CloseAll);
        relay.set_firewall(false);
        relay.connect_to(sender, receiver, 20).await_messages(20);
    }
    ranks.iter().for_each(Rank::shut_down);
}

/// Two hosts that both have docker0's address and no other.
fn hosts_with_one_address(cluster: &Cluster, names: [&str; 2], settings: Settings) -> [Rank; 2] {
    let ranks = [Side::A, Side::B].map(|side| cluster.process(side, settings));
    for (rank, name) in ranks.iter().zip(names) {
        rank.order(Order::Isolate { host: name.into(), address: "172.17.0.1/16".into() });
        rank.order(Order::Init { table: 12 });
        rank.ask::<Vec<u8>>(Order::Address);
    }
    ranks
}

#[test]
#[ignore = "needs the right to make namespaces, which the guest has"]
fn an_address_that_every_host_has_is_said_to_lead_to_this_host() {
    // Only unlike names rule a firewall out, and then the connect need not use up its retries.
    let endless_retries: Settings = &[("NCCL_SOCKET_RETRY_CNT", "1000")];
    for (names, settings) in [(["node-1", "node-2"], endless_retries), (["worker", "worker"], FEW_RETRIES)] {
        let cluster = Cluster::new();
        let [sender, receiver] = &hosts_with_one_address(&cluster, names, settings);
        assert_eq!(sender.connect_to(receiver, 20).send.await_error(), Code::REMOTE_ERROR);
        let peer = format!("{} pid {}", names[1], receiver.pid);
        let error = sender.last_warning(&[
            &peer,
            "172.17.0.1",
            "leads elsewhere, to this host itself",
            "NCCL_SOCKET_IFNAME",
        ]);
        assert!(!error.contains(FALSE_DEATH), "{error}");
        assert_eq!(error.contains("firewall"), names[0] == names[1], "{error}");
    }
}

#[test]
fn an_address_at_which_another_process_answers_is_said_to_lead_elsewhere() {
    let cluster = Cluster::new();
    let [sender, receiver] = &cluster.pair(&[]);
    let bystander = cluster.rank(Side::B, &[]);
    let (_, mut handle) = receiver.listen(20);
    handle[HANDLE_PORT].copy_from_slice(&bystander.ask::<Vec<u8>>(Order::Address)[HANDLE_PORT]);
    assert_eq!(sender.connect(handle, 20).await_error(), Code::REMOTE_ERROR);
    let error = sender.last_warning(&[
        &receiver.name(),
        "another process answers",
        "leads elsewhere",
        "NCCL_SOCKET_IFNAME",
    ]);
    assert!(!error.contains(FALSE_DEATH), "{error}");
}
