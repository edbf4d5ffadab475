//! A host that answers neither RDMA nor TCP, and the faults that must not be taken for that.

use std::thread::sleep;
use std::time::{Duration, Instant};

use keel_driver::Code;
use keel_rig::fabric::{A0, B0, Fault};
use keel_rig::{Cluster, DEPTH, ENDLESS, Rank, Settings, Stream, print_time, wait_until};
use nix::sys::signal::Signal;
use softverbs_control::{Gid, GidType};

use crate::relay::Relay;

const SILENT: &str = "answers neither RDMA nor TCP";
const SETTING: &str = "NCCL_KEEL_HOST_TIMEOUT_MSEC";
const SHORT_TIMEOUT: Settings = &[(SETTING, "1000")];

fn has_warned(rank: &Rank, words: &str) -> bool {
    rank.warnings().iter().any(|line| line.contains(words))
}

fn relayed(ranks: &[Rank; 2], messages: u64) -> (Relay, Stream<'_>) {
    let relay = Relay::between(ranks.each_ref());
    let stream = relay.connect_to(&ranks[0], &ranks[1], messages);
    stream.await_messages(DEPTH);
    (relay, stream)
}

fn crash(sender_survives: bool) {
    let cluster = Cluster::new();
    let ranks = cluster.pair(SHORT_TIMEOUT);
    let (relay, stream) = relayed(&ranks, if sender_survives { ENDLESS } else { DEPTH });
    let (flow, victim) = if sender_survives { (stream.send, &ranks[1]) } else { (stream.recv, &ranks[0]) };
    flow.set_limit(ENDLESS);
    // Lets the last credits be acknowledged, so that a rank that only waits has nothing in flight.
    sleep(Duration::from_millis(400));

    relay.set_cut(true);
    let crashed = Instant::now();
    victim.signal(Signal::SIGKILL);
    wait_until("the warning", || has_warned(flow.rank, SILENT));
    print_time(
        if sender_survives { "crash to a sender's warning" } else { "crash to a receiver's warning" },
        crashed,
    );
    assert_eq!(flow.await_error(), Code::REMOTE_ERROR);
    print_time("crash to error, with a timeout of 1 s", crashed);
    flow.rank.last_warning(&[&victim.name(), "probably crashed", SETTING]);
    assert!(!has_warned(flow.rank, "cable"), "{:#?}", flow.rank.warnings());
    flow.rank.shut_down();
}

#[test]
fn a_crash_is_told_and_fails_a_send_long_before_the_hold_ends() {
    crash(true);
}

#[test]
fn a_crash_fails_a_rank_that_only_waits() {
    crash(false);
}

#[test]
fn the_warning_names_the_limit_in_force_and_a_host_may_return_before_it_on_softverbs() {
    // Retries run out after the warning, and before the return.
    let retries = ("NCCL_IB_TIMEOUT", "18");
    let cases: [(Settings, _); 3] = [
        (&[retries, ("NCCL_IB_RETRY_CNT", "5")], "30 s (NCCL_KEEL_HOST_TIMEOUT_MSEC)"),
        (&[("NCCL_KEEL_HOLD_MSEC", "600000")], "600 s (NCCL_KEEL_HOLD_MSEC)"),
        (&[(SETTING, "0")], "300 s (NCCL_KEEL_HOLD_MSEC)"),
    ];
    let clusters = cases.map(|_| Cluster::new());
    let ranks = [0, 1, 2].map(|case| clusters[case].pair(cases[case].0));
    let jobs = ranks.each_ref().map(|ranks| relayed(ranks, ENDLESS));
    let set_gone = |is_gone| {
        for (cluster, (relay, _)) in clusters.iter().zip(&jobs) {
            relay.set_cut(is_gone);
            cluster.set_faults(&[(B0, Fault::BlackHole)], is_gone);
        }
    };
    set_gone(true);
    for ([sender, _], (_, limit)) in ranks.iter().zip(cases) {
        wait_until("the warning", || has_warned(sender, SILENT));
        sender.warning(&[SILENT, limit]);
    }
    let first = &ranks[0][0];
    wait_until("the retries to run out", || first.log().iter().any(|line| line.contains(": fault: ")));
    assert!(!has_warned(first, "cable"), "{:#?}", first.warnings());

    set_gone(false);
    for ([sender, _], (_, stream)) in ranks.iter().zip(&jobs) {
        stream.await_progress();
        wait_until("the news of its return", || has_warned(sender, "answers again"));
    }
}

#[test]
fn neither_a_hosts_only_cable_nor_an_own_port_nor_a_stopped_process_is_a_crash_on_softverbs() {
    let clusters @ [only_cable, own_port, _stopped] = &[(); 3].map(|()| Cluster::new());
    // The control link's address is on the receiver's NIC, which the sender can learn only from the receiver.
    let shared = Gid::ipv4([127, 0, 0, 1], GidType::RoceV2);
    only_cable.softverbs().unwrap().link(&only_cable.name(B0)).set_gid(3, Some(shared));
    let ranks = clusters.each_ref().map(|cluster| cluster.pair(SHORT_TIMEOUT));
    let jobs = ranks.each_ref().map(|ranks| relayed(ranks, ENDLESS));

    jobs.iter().for_each(|(relay, _)| relay.set_cut(true));
    only_cable.inject(B0, Fault::Cable);
    own_port.inject(A0, Fault::Cable);
    // To the receiver that is a crash, so it must not see it.
    ranks[1][1].signal(Signal::SIGSTOP);
    // A connect gives the control link something to miss.
    jobs[2].0.connect_to(&ranks[2][0], &ranks[2][1], 0);
    ranks[2][1].signal(Signal::SIGSTOP);
    wait_until("the cuts to be noticed", || {
        ranks.iter().all(|[sender, _]| sender.each("peers", "standing") == ["unreachable"])
    });
    sleep(Duration::from_secs(2));

    jobs.iter().for_each(|(relay, _)| relay.set_cut(false));
    only_cable.repair(B0, Fault::Cable);
    own_port.repair(A0, Fault::Cable);
    ranks[1..].iter().for_each(|[_, receiver]| receiver.signal(Signal::SIGCONT));
    jobs.iter().for_each(|(_, stream)| stream.await_progress());
    assert!(!ranks.iter().any(|[sender, _]| has_warned(sender, SILENT)));
}
