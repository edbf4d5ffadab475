//! One rank with many peers. All times are virtual, with the assumed costs of `cluster.rs`.

use std::ops::Range;
use std::time::Duration;

use super::cluster::{Cluster, Counts, Fault, MS, RANKS_PER_HOST, RECEIVER, SECOND, SENDER};
use super::end::End;
use crate::path::Pair;
use crate::recovery::timers::IDLE_MOVE_DELAY;

const NICS: u8 = 8;

/// Connects process 0's `nic` to each of these peers' own NIC in turn, half of the connections each way.
fn connect(cluster: &mut Cluster, nic: u8, peers: Range<usize>, count: usize, is_busy: bool) -> Range<usize> {
    let first = cluster.connections.len();
    for index in 0..count {
        let peer = peers.start + index / 2 % peers.len();
        let theirs = ((peer - 1) % RANKS_PER_HOST) as u8;
        match index % 2 {
            0 => cluster.connect_between([0, peer], Pair { sender: nic, receiver: theirs }, is_busy),
            _ => cluster.connect_between([peer, 0], Pair { sender: theirs, receiver: nic }, is_busy),
        };
    }
    first..first + count
}

/// The NIC of process 0 and that of the peer, if the connection runs.
fn nics(cluster: &Cluster, number: usize) -> Option<(u8, u8)> {
    let Pair { sender, receiver } = cluster.path(number)?;
    Some(if cluster.connections[number].ends[SENDER].process == 0 {
        (sender, receiver)
    } else {
        (receiver, sender)
    })
}

/// Runs until all of them are on this NIC of process 0 and on their peer's own. Returns about how long that took.
fn settle(cluster: &mut Cluster, numbers: Range<usize>, nic: u8) -> Duration {
    let (began, mut left) = (cluster.now, Vec::from_iter(numbers));
    while !left.is_empty() {
        assert!(
            cluster.now < began + 300 * SECOND,
            "{} are left, as on {:?}",
            left.len(),
            nics(cluster, left[0])
        );
        cluster.run_for(20 * MS);
        left.retain(|&number| {
            let peer = cluster.connections[number].ends.iter().map(|end| end.process).sum::<usize>();
            nics(cluster, number) != Some((nic, ((peer - 1) % RANKS_PER_HOST) as u8))
        });
    }
    cluster.now - began
}

fn longest_pause(cluster: &Cluster, numbers: Range<usize>) -> Duration {
    cluster.connections[numbers].iter().map(|connection| connection.longest_pause).max().unwrap()
}

/// The first `busy` connections have traffic. All run on NIC 0 of process 0.
fn running(peers: usize, busy: usize, idle: usize, settings: &[(&str, &str)]) -> Cluster {
    let mut cluster = Cluster::with_peers(peers, NICS, settings);
    connect(&mut cluster, 0, 1..peers + 1, busy, true);
    connect(&mut cluster, 0, 1..peers + 1, idle, false);
    settle(&mut cluster, 0..busy + idle, 0);
    cluster.run_for(SECOND);
    cluster.reset_figures();
    cluster
}

/// What a pulled cable costs process 0, and then the way back.
#[derive(Debug)]
struct Figures {
    all_connected: Duration,
    busy_pause: Duration,
    all_moved: Duration,
    counts: Counts,
    failback_pause: Duration,
    failback_counts: Counts,
}

fn pull_cable(peers: usize, busy: usize, idle: usize) -> Figures {
    let mut cluster = running(peers, busy, idle, &[]);
    let connected_at = |end: &End| end.reports.last().map(|(time, _)| *time);
    let all_connected = cluster.ends().filter_map(connected_at).max().unwrap() - cluster.began;
    cluster.strike(Fault::PortDown(0, 0));
    let all_moved = settle(&mut cluster, 0..busy + idle, 1);
    let (busy_pause, counts) = (longest_pause(&cluster, 0..busy), cluster.processes[0].counts);
    cluster.reset_figures();
    cluster.repair();
    settle(&mut cluster, 0..busy + idle, 0);
    assert!(cluster.ends().all(|end| end.epoch() == 2));
    Figures {
        all_connected,
        busy_pause,
        all_moved,
        counts,
        failback_pause: longest_pause(&cluster, 0..busy),
        failback_counts: cluster.processes[0].counts,
    }
}

#[test]
fn a_pulled_cable_costs_a_probe_each_way_for_each_peer_and_a_fixed_amount_for_each_connection() {
    for (peers, connections) in [(3, 500), (50, 200), (300, 1200)] {
        let Figures { counts, failback_pause, failback_counts, .. } = pull_cable(peers, connections, 0);
        assert_eq!(counts.probes, 2 * peers);
        assert!(counts.messages <= 8 * connections + 10 * peers, "{counts:?}");
        assert!(counts.verbs_calls <= 8 * connections + 14 * peers, "{counts:?}");
        assert!(counts.jobs <= 10 * connections + 20 * peers, "{counts:?}");
        assert!(counts.peak_queued <= 2 * connections + 2 * peers, "{counts:?}");
        assert!(failback_pause < 10 * MS, "{failback_pause:?}");
        assert!(
            failback_counts.probes <= 4 * peers && failback_counts.jobs <= 30 * connections + 40 * peers,
            "{failback_counts:?}"
        );
    }
}

#[test]
fn the_pause_of_busy_connections_does_not_grow_with_the_idle() {
    let [alone, beside_idle] = [0, 2000].map(|idle| pull_cable(200, 24, idle));
    assert!(beside_idle.busy_pause < alone.busy_pause + 2 * MS, "{alone:?} {beside_idle:?}");
    assert!(beside_idle.all_moved > IDLE_MOVE_DELAY);
}

#[test]
fn an_idle_connection_moves_at_once_when_either_end_uses_it_even_among_background_moves() {
    for (side, after) in
        [(SENDER, 500 * MS), (RECEIVER, 500 * MS), (SENDER, 2100 * MS), (RECEIVER, 2100 * MS)]
    {
        let mut cluster = running(4, 0, 1500, &[]);
        cluster.strike(Fault::PortDown(0, 0));
        cluster.run_for(after);
        let mut waiting =
            (0..1500).rev().filter(|&number| nics(&cluster, number).is_none_or(|(nic, _)| nic == 0));
        let used = [waiting.next().unwrap(), waiting.next().unwrap()];
        used.into_iter().for_each(|number| cluster.begin_to_use((number, side)));
        for number in used {
            settle(&mut cluster, number..number + 1, 1);
            assert!(
                cluster.connections[number].longest_pause < 30 * MS,
                "{:?}",
                cluster.connections[number].longest_pause
            );
        }
    }
}

#[test]
fn a_short_flap_leaves_idle_connections_untouched_also_once_they_are_used() {
    for host in [0, 1] {
        let mut cluster = running(1, 2, 40, &[]);
        cluster.strike(Fault::PortDown(host, 0));
        cluster.run_for(200 * MS);
        cluster.repair();
        cluster.run_for(10 * SECOND);
        (2..42).for_each(|number| cluster.begin_to_use((number, number % 2)));
        cluster.strike(Fault::PortDown(host, 5));
        cluster.run_for(10 * SECOND);
        let epochs: Vec<_> =
            cluster.connections.iter().map(|connection| connection.ends[SENDER].epoch()).collect();
        assert_eq!((&epochs[..2], &epochs[2..]), (&[2; 2][..], &[0; 40][..]));
    }
}

#[test]
fn a_silent_nic_is_left_as_soon_by_many_peers_as_by_few_and_no_hold_runs_out() {
    let [few, many] = [16, 160].map(|peers| {
        let mut cluster = running(peers, 2 * peers, 0, &[("NCCL_KEEL_HOLD_MSEC", "2000")]);
        cluster.strike(Fault::Silence(0, 0));
        settle(&mut cluster, 0..2 * peers, 1);
        longest_pause(&cluster, 0..2 * peers)
    });
    assert!(few < 2500 * MS && many < few + 300 * MS, "{few:?} {many:?}");
}

#[test]
fn time_in_the_queue_does_not_count_against_the_hold() {
    let mut cluster = running(2, 1000, 0, &[("NCCL_KEEL_HOLD_MSEC", "50")]);
    cluster.strike(Fault::PortDown(0, 0));
    assert!(settle(&mut cluster, 0..1000, 1) > 8 * cluster.config.hold);
}

#[test]
fn a_sick_host_or_nic_holds_up_neither_a_failover_nor_a_connect_elsewhere() {
    let silent_hosts = |cluster: &mut Cluster| {
        (1..=2).for_each(|host| (0..NICS).for_each(|nic| cluster.strike(Fault::Silence(host, nic))))
    };
    let hung_nic = |cluster: &mut Cluster| {
        cluster.fabric.hung.insert((0, 2));
        cluster.strike(Fault::PortDown(0, 2));
    };
    for (sicken, nic) in [(&silent_hosts as &dyn Fn(&mut Cluster), 0), (&hung_nic, 2)] {
        for after in [300 * MS, 1500 * MS, 6 * SECOND] {
            let mut cluster = Cluster::with_peers(18, NICS, &[]);
            let (sick, healthy) =
                (connect(&mut cluster, nic, 1..17, 128, true), connect(&mut cluster, 0, 17..18, 4, true));
            settle(&mut cluster, sick, nic);
            settle(&mut cluster, healthy.clone(), 0);
            cluster.reset_figures();
            sicken(&mut cluster);
            connect(&mut cluster, nic, 1..17, 128, true);
            cluster.run_for(after);
            let new = connect(&mut cluster, 0, 18..19, 2, true);
            assert!(settle(&mut cluster, new, 0) <= 200 * MS, "NIC {nic} after {after:?}");
            cluster.strike(Fault::PortDown(3, 0));
            cluster.run_for(200 * MS);
            assert!(
                healthy.clone().all(|number| nics(&cluster, number) == Some((0, 1))),
                "NIC {nic} after {after:?}"
            );
        }
    }
}

#[test]
fn in_the_background_a_pass_holds_for_all_ranks_that_share_the_remote_nic() {
    let mut cluster = Cluster::with_peers(400, NICS, &[]);
    let pair = Pair { sender: 0, receiver: 0 };
    // As random keys would, this order keeps a host's ranks apart.
    for index in 0..400 {
        cluster.connect_between([0, 1 + index % 50 * RANKS_PER_HOST + index / 50], pair, false);
    }
    cluster.run_for(2 * SECOND);
    cluster.reset_figures();
    cluster.strike(Fault::PortDown(0, 0));
    cluster.run_for(2 * IDLE_MOVE_DELAY);
    assert!((0..400).all(|number| nics(&cluster, number) == Some((1, 0))));
    assert!(cluster.processes[0].counts.probes <= 200, "{:?}", cluster.processes[0].counts);
}

/// `make bench-recovery` prints this table.
#[test]
#[ignore = "a benchmark"]
fn at_full_size() {
    println!(
        "| Peers | Busy | Idle | Start-up | Pause of the busy | All have moved | Pause to go back | Probes | Messages | Verbs calls | Most jobs queued |"
    );
    for (peers, busy, idle) in [
        (1000, 64, 0),
        (1000, 64, 3936),
        (1000, 64, 39_936),
        (10_000, 64, 39_936),
        (1000, 4000, 0),
        (10_000, 40_000, 0),
    ] {
        let Figures { all_connected, busy_pause, all_moved, counts, failback_pause, .. } =
            pull_cable(peers, busy, idle);
        let [all_connected, busy_pause, all_moved, failback_pause] =
            [all_connected, busy_pause, all_moved, failback_pause].map(|time| time.as_secs_f32());
        let Counts { probes, messages, verbs_calls, peak_queued, .. } = counts;
        println!(
            "| {peers} | {busy} | {idle} | {all_connected:.1} s | {busy_pause:.3} s | {all_moved:.2} s | {failback_pause:.3} s | {probes} | {messages} | \
             {verbs_calls} | {peak_queued} |"
        );
    }
}
