//! NICs with several addresses, of which not all carry RoCE.

use std::sync::Arc;
use std::time::Duration;

use super::cluster::{Cluster, Fault, MS, PRIMARY, RANKS_PER_HOST, RECEIVER, SECOND, SENDER};
use super::fabric;
use crate::path::Pair;
use crate::recovery::Report;

const LIMIT: Duration = Duration::from_secs(60);

/// Every NIC has addresses at the indices 1 to `last`. Those at the `cut` indices carry nothing at any host.
fn cluster(peers: usize, nics: u8, last: u8, cut: impl IntoIterator<Item = u8>) -> Cluster {
    let mut cluster = Cluster::with_peers(peers, nics, &[]);
    cluster.fabric.add_addresses(last);
    cluster.fabric.cut_gids.extend(cut.into_iter().map(|index| (SENDER, index)));
    cluster
}

/// The NICs and the GID index, if the connection runs.
fn place(cluster: &Cluster, number: usize) -> Option<(Pair, u8)> {
    let rail = cluster.connections[number].ends[SENDER].qps.as_ref()?.params.rails[0];
    Some((cluster.path(number)?, rail.gids.sender))
}

/// Connects two processes' first NICs. Returns the GID index, and how many probes the two made.
fn connect(cluster: &mut Cluster, processes: [usize; 2]) -> (u8, usize) {
    cluster.reset_figures();
    let number = cluster.connect_between(processes, PRIMARY, true);
    cluster.run_until(LIMIT, |cluster| place(cluster, number).is_some()).expect("a path");
    let (pair, index) = place(cluster, number).unwrap();
    assert_eq!(pair, PRIMARY);
    (index, cluster.processes[processes[SENDER]].counts.probes)
}

fn warnings(cluster: &Cluster) -> Vec<&str> {
    let reports = cluster.ends().flat_map(|end| &end.reports);
    reports
        .filter_map(
            |(_, report)| if let Report::PathWarning { text, .. } = report { Some(&**text) } else { None },
        )
        .collect()
}

#[test]
fn first_addresses_that_work_take_one_probe() {
    let mut cluster = cluster(1, 2, 4, []);
    assert_eq!((connect(&mut cluster, [0, 1]), warnings(&cluster).len()), ((1, 1), 0));
}

#[test]
fn every_address_is_tried_before_the_nic_is_given_up() {
    for (nics, last) in [(1, 2), (2, 2), (8, 16)] {
        let mut cluster = cluster(1, nics, last, 1..last);
        assert_eq!(connect(&mut cluster, [0, 1]).0, last);
        assert!(
            matches!(warnings(&cluster)[..], [only] if only.contains("10.0.0.0 (RoCE v2, GID 1) to 10.0.1.0"))
        );
    }
}

#[test]
fn what_one_search_has_found_serves_other_peers_and_the_way_back() {
    let mut cluster = cluster(2 * RANKS_PER_HOST, 2, 3, [1, 2]);
    assert!(matches!(connect(&mut cluster, [0, 1]), (3, 4..)));
    assert_eq!(connect(&mut cluster, [0, 1]), (3, 0));
    assert_eq!(connect(&mut cluster, [0, 1 + RANKS_PER_HOST]), (3, 1));
    assert_eq!(connect(&mut cluster, [1, 0]), (3, 1));
}

#[test]
fn a_search_under_way_takes_up_what_another_finds() {
    let mut cluster = cluster(2, 1, 2, [1]);
    cluster.connect();
    cluster.run_for(2 * SECOND);
    assert_eq!((place(&cluster, 0), connect(&mut cluster, [0, 2]).0), (None, 2));
    assert_eq!(warnings(&cluster).len(), 1, "both searches ran to their end");
}

#[test]
fn first_addresses_that_fail_for_a_moment_are_kept() {
    let mut cluster = cluster(1, 1, 2, [1]);
    cluster.connect();
    cluster.run_for(500 * MS);
    cluster.fabric.cut_gids.clear();
    cluster.run_for(10 * SECOND);
    assert_eq!((place(&cluster, 0), warnings(&cluster).len()), (Some((PRIMARY, 1)), 0));
}

#[test]
fn a_running_connection_leaves_an_address_that_stops_working() {
    for nics in [1, 2] {
        let mut cluster = cluster(1, nics, 2, []);
        connect(&mut cluster, [0, 1]);
        cluster.fabric.cut_gids.insert((RECEIVER, 1));
        cluster.run_until(LIMIT, |cluster| place(cluster, 0) == Some((PRIMARY, 2))).expect("a move");
    }
}

#[test]
fn a_failover_does_not_wait_for_a_standbys_first_address() {
    let mut cluster = cluster(1, 2, 2, [1]);
    connect(&mut cluster, [0, 1]);
    cluster.strike(Fault::PortDown(SENDER, 0));
    let is_on_standby = |cluster: &Cluster| place(cluster, 0).is_some_and(|(pair, _)| pair.sender == 1);
    assert!(cluster.run_until(LIMIT, is_on_standby).unwrap() < 500 * MS);
    cluster.repair();
    cluster.run_until(LIMIT, |cluster| place(cluster, 0) == Some((PRIMARY, 2))).expect("a failback");
}

#[test]
fn only_the_loss_of_the_address_in_use_is_a_fault() {
    let mut cluster = cluster(1, 1, 4, [1, 3]);
    assert_eq!(connect(&mut cluster, [0, 1]).0, 2);
    for (left, faults, index) in [(&[2, 4][..], 0, 2), (&[4], 1, 4)] {
        let addresses = left.iter().map(|&index| fabric::address_at((SENDER, 0), index)).collect();
        Arc::make_mut(&mut cluster.fabric.inventories[SENDER]).nics[0].other_addresses.set(addresses);
        cluster.announce_ports(SENDER);
        cluster.run_for(10 * SECOND);
        assert_eq!(
            (cluster.end(SENDER).faults().len(), place(&cluster, 0)),
            (faults, Some((PRIMARY, index)))
        );
    }
}

#[test]
fn lost_writes_to_a_nic_that_another_answers_for_name_arp() {
    let mut cluster = cluster(1, 2, 1, []);
    Arc::make_mut(&mut cluster.fabric.inventories[RECEIVER]).nics[0].arp_flux = Some("eth1 answers".into());
    connect(&mut cluster, [0, 1]);
    assert_eq!(warnings(&cluster).len(), 0);
    cluster.strike(Fault::CableCut(RECEIVER, 0));
    cluster.run_for(10 * SECOND);
    assert!(
        warnings(&cluster)[0]
            .contains("ARP probably sends RoCE to the wrong NIC: on b, eth1 answers; run `sysctl")
    );
}
