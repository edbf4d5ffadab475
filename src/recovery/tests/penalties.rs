//! Slow and flapping NICs are left and tested, and slowness that no path can cure moves nothing.

use super::cluster::{Cluster, Fault, MS, PRIMARY, RECEIVER, SECOND, SENDER};
use super::drain::drain;
use super::fabric::AcrossRails;
use super::spines::LINE_RATE;
use super::standbys::{hgx, rails};
use crate::observe::status::Degradation;
use crate::path::comparison::Step;
use crate::path::inventory::Mark;
use crate::path::penalty::{Flaw, PenaltyChange};
use crate::recovery::Report;

const HOSTS: [usize; 2] = [SENDER, RECEIVER];

fn with_bulk(mut cluster: Cluster, connections: impl IntoIterator<Item = [usize; 2]>) -> Cluster {
    for processes in connections {
        let number = cluster.connect_between(processes, PRIMARY, true);
        cluster.connections[number].is_bulk = true;
    }
    cluster.count_loads();
    cluster
}

fn reason(cluster: &Cluster, host: usize) -> Option<Degradation> {
    let Mark::Penalised(penalty) = cluster.fabric.inventories[host].mark(0)? else { return None };
    Some(penalty.flaw.reason)
}

fn all_are(cluster: &Cluster, on_primary: bool) -> bool {
    (0..cluster.connections.len())
        .all(|number| cluster.path(number).is_some_and(|pair| (pair == PRIMARY) == on_primary))
}

fn load_probes(cluster: &Cluster) -> usize {
    cluster
        .ends()
        .flat_map(|end| &end.reports)
        .filter(|(_, report)| matches!(report, Report::Loaded { .. }))
        .count()
}

#[test]
fn a_slow_cable_is_blamed_at_its_own_end_left_and_taken_again_only_once_it_carries_its_rate() {
    for (host, channels, is_slow_at_first) in
        [(SENDER, 1, true), (RECEIVER, 1, false), (SENDER, 8, false), (RECEIVER, 8, true)]
    {
        let mut cluster = with_bulk(hgx(1, AcrossRails::Carried), vec![HOSTS; channels]);
        cluster.run_for(if is_slow_at_first { MS } else { 30 * SECOND });
        cluster.fabric.spines.cable_rates.insert((host, 0), LINE_RATE / 16);
        cluster.run_until(5 * SECOND, |cluster| all_are(cluster, false)).unwrap();
        assert_eq!([reason(&cluster, host), reason(&cluster, 1 - host)], [Some(Degradation::Slow), None]);

        cluster.run_for(10 * SECOND);
        let epoch = cluster.end(SENDER).epoch();
        cluster.run_for(1800 * SECOND);
        assert!(all_are(&cluster, false) && cluster.end(SENDER).epoch() == epoch);

        cluster.fabric.spines.cable_rates.clear();
        cluster.run_until(40 * SECOND, |cluster| all_are(cluster, true)).unwrap();
        assert!(!cluster.has_marks() && cluster.ends().all(|end| end.faults().is_empty()));
    }
}

#[test]
fn where_rails_do_not_meet_the_pair_is_left_and_neither_nic_is_blamed() {
    for across_rails in [AcrossRails::Lost, AcrossRails::Unresolved] {
        let mut cluster = with_bulk(hgx(1, across_rails), [HOSTS; 2]);
        cluster.fabric.spines.cable_rates.insert((RECEIVER, 0), LINE_RATE / 16);
        cluster.run_until(10 * SECOND, |cluster| all_are(cluster, false)).unwrap();
        cluster.run_for(100 * SECOND);
        assert!(all_are(&cluster, false) && !cluster.has_marks());
        cluster.fabric.spines.cable_rates.clear();
        cluster.run_until(40 * SECOND, |cluster| all_are(cluster, true)).unwrap();
    }
}

#[test]
fn a_penalised_pair_is_left_for_other_nics_at_both_ends() {
    let mut cluster = with_bulk(hgx(1, AcrossRails::Carried), [HOSTS]);
    cluster.run_for(5 * SECOND);
    let paths = &mut cluster.processes[SENDER].peers.get_mut(&RECEIVER).unwrap().paths;
    paths.health(PRIMARY).penalty.change(PenaltyChange::Impose(Flaw::FLAPPING), cluster.now);
    cluster.announce_ports(SENDER);
    cluster.run_until(SECOND, |cluster| all_are(cluster, false)).unwrap();
    let rails = cluster.end(SENDER).recovery.machine().rails();
    assert!(rails.iter().all(|rail| rail.pair.sender != 0 && rail.pair.receiver != 0), "{rails:?}");
}

#[test]
fn rising_error_counters_tell_the_end_where_probes_cannot() {
    for host in HOSTS {
        let mut cluster = with_bulk(hgx(1, AcrossRails::Lost), [HOSTS]);
        cluster.fabric.spines.cable_rates.insert((host, 0), LINE_RATE / 50);
        cluster.fabric.with_link_errors.insert((host, 0));
        cluster.run_until(10 * SECOND, |cluster| all_are(cluster, false)).unwrap();
        assert_eq!([reason(&cluster, host), reason(&cluster, 1 - host)], [Some(Degradation::Lossy), None]);
    }
}

#[test]
fn one_slow_peer_among_healthy_ones_is_found_and_only_its_connection_moves() {
    let mut cluster = with_bulk(hgx(24, AcrossRails::Carried), [[0, 1], [0, 9], [0, 17]]);
    cluster.fabric.spines.cable_rates.insert((2, 0), LINE_RATE / 50);
    cluster.run_for(20 * SECOND);
    assert_eq!([0, 1, 2].map(|number| rails(&cluster, number) == [PRIMARY]), [true, false, true]);
    assert_eq!([0, 1, 2, 3].map(|host| reason(&cluster, host).is_some()), [false, false, true, false]);
}

#[test]
fn slowness_that_no_path_can_cure_moves_nothing_and_is_probed_less_and_less() {
    let incast = || with_bulk(hgx(64, AcrossRails::Carried), (0..8).map(|host| [8 * host + 1, 0]));
    let on_rails = || with_bulk(hgx(64, AcrossRails::Lost), (0..8).map(|host| [8 * host + 1, 0]));
    let outcast = || with_bulk(hgx(64, AcrossRails::Carried), (0..8).map(|host| [0, 8 * host + 1]));
    let pair = |edit: fn(&mut Cluster)| {
        let mut cluster = with_bulk(hgx(1, AcrossRails::Carried), [HOSTS]);
        edit(&mut cluster);
        cluster
    };
    for (name, mut cluster) in [
        ("incast", incast()),
        ("incast on rails", on_rails()),
        ("outcast", outcast()),
        ("congestion", pair(|cluster| cluster.fabric.spines.fabric_rate = Some(LINE_RATE / 20))),
        ("a full PCIe link", pair(|cluster| cluster.fabric.spines.gpu_rate = Some(LINE_RATE / 20))),
        ("a long link", pair(|cluster| cluster.fabric.round_trip = 200 * MS)),
    ] {
        cluster.run_for(600 * SECOND);
        let early = load_probes(&cluster);
        cluster.run_for(600 * SECOND);
        assert!(all_are(&cluster, true) && !cluster.has_marks(), "{name}");
        assert!(cluster.ends().all(|end| end.epoch() == 1), "{name}: only the growth");
        assert!(load_probes(&cluster) - early <= 20 * cluster.connections.len(), "{name}");
    }
}

#[test]
fn no_load_probe_goes_into_a_nic_that_an_incast_fills() {
    let mut cluster = with_bulk(hgx(64, AcrossRails::Carried), (0..8).map(|host| [8 * host + 1, 0]));
    cluster.run_for(600 * SECOND);
    let mut reports = cluster.ends().flat_map(|end| &end.reports);
    assert!(load_probes(&cluster) > 0);
    assert!(!reports.any(|(_, report)| matches!(report, Report::Loaded { step: Step::Own, .. })));
}

#[test]
fn a_burst_of_congestion_during_one_load_probe_is_no_bad_route() {
    let mut cluster = with_bulk(Cluster::new(&[("NCCL_IB_QPS_PER_CONNECTION", "1")]), [HOSTS]);
    cluster.fabric.spines.gpu_rate = Some(LINE_RATE / 20);
    cluster.run_until(5 * SECOND, |cluster| load_probes(cluster) == 1).unwrap();
    cluster.fabric.spines.fabric_rate = Some(LINE_RATE / 10);
    cluster.run_until(SECOND, |cluster| load_probes(cluster) == 2).unwrap();
    cluster.fabric.spines.fabric_rate = None;
    cluster.run_for(10 * SECOND);
    assert!(load_probes(&cluster) > 2 && cluster.end(SENDER).epoch() == 0);
}

#[test]
fn connections_that_only_wait_hide_no_slow_cable() {
    let mut cluster = hgx(1, AcrossRails::Carried);
    (0..8).for_each(|_| _ = cluster.connect_between(HOSTS, PRIMARY, true));
    let mut cluster = with_bulk(cluster, [HOSTS]);
    cluster.fabric.spines.cable_rates.insert((SENDER, 0), LINE_RATE / 16);
    cluster.run_until(10 * SECOND, |cluster| all_are(cluster, false)).unwrap();
}

#[test]
fn load_probes_pause_although_failbacks_do_not() {
    let mut cluster = with_bulk(Cluster::new(&[("NCCL_KEEL_FAILBACK_MSEC", "0")]), [HOSTS]);
    cluster.fabric.spines.cable_rates.insert((SENDER, 0), LINE_RATE / 16);
    cluster.run_for(60 * SECOND);
    assert!(all_are(&cluster, false) && load_probes(&cluster) < 50, "{}", load_probes(&cluster));
}

#[test]
fn a_drained_nic_is_left_for_a_penalised_one() {
    let mut cluster = with_bulk(Cluster::with_peers(1, 2, &[]), [HOSTS]);
    cluster.fabric.spines.cable_rates.insert((SENDER, 0), LINE_RATE / 16);
    cluster.run_until(10 * SECOND, |cluster| all_are(cluster, false)).unwrap();
    drain(&mut cluster, SENDER, 1);
    let is_on_first = |cluster: &Cluster| cluster.path(0).is_some_and(|pair| pair.sender == 0);
    cluster.run_until(5 * SECOND, is_on_first).unwrap();
    let epoch = cluster.end(SENDER).epoch();
    cluster.run_for(300 * SECOND);
    assert!(is_on_first(&cluster) && cluster.end(SENDER).epoch() == epoch);
}

#[test]
fn a_fabric_that_pauses_during_a_comparison_blames_no_nic() {
    for (begins, lasts) in (0..12).flat_map(|begins| [(begins, 1), (begins, 3), (begins, 6)]) {
        let mut cluster = with_bulk(hgx(1, AcrossRails::Carried), [HOSTS]);
        cluster.fabric.spines.gpu_rate = Some(LINE_RATE / 20);
        cluster.run_until(5 * SECOND, |cluster| load_probes(cluster) > 0).unwrap();
        cluster.run_for(begins * MS);
        cluster.fabric.spines.fabric_rate = Some(0);
        cluster.run_for(lasts * SECOND / 2);
        cluster.fabric.spines.fabric_rate = None;
        cluster.run_for(SECOND);
        assert!(all_are(&cluster, true) && !cluster.has_marks(), "{lasts} from {begins}");
    }
}

#[test]
fn a_process_that_is_stopped_during_a_comparison_blames_no_nic() {
    for host in HOSTS {
        let mut cluster = with_bulk(hgx(1, AcrossRails::Carried), [HOSTS]);
        cluster.fabric.spines.gpu_rate = Some(LINE_RATE / 20);
        cluster.run_until(5 * SECOND, |cluster| load_probes(cluster) > 0).unwrap();
        cluster.strike(Fault::Stop(host));
        cluster.run_for(100 * SECOND);
        cluster.repair();
        cluster.run_for(60 * SECOND);
        assert!(all_are(&cluster, true) && !cluster.has_marks() && cluster.end(SENDER).epoch() == 1);
    }
}

#[test]
fn a_slow_nic_with_no_standby_keeps_its_connection() {
    let mut cluster = with_bulk(Cluster::with_peers(1, 1, &[]), [HOSTS]);
    cluster.fabric.spines.cable_rates.insert((SENDER, 0), LINE_RATE / 16);
    cluster.run_for(600 * SECOND);
    assert!(all_are(&cluster, true) && cluster.end(SENDER).epoch() == 1 && !cluster.has_marks());
}

#[test]
fn a_port_that_flaps_is_penalised_and_must_carry_load_before_it_is_used_again() {
    for host in HOSTS {
        let mut cluster = with_bulk(hgx(1, AcrossRails::Carried), [HOSTS]);
        for flap in 1..=3 {
            cluster.run_until(60 * SECOND, |cluster| all_are(cluster, true)).unwrap();
            cluster.run_for(SECOND);
            cluster.strike(Fault::PortDown(host, 0));
            cluster.run_for(SECOND);
            cluster.repair();
            assert_eq!(reason(&cluster, host), (flap == 3).then_some(Degradation::Flapping));
        }
        cluster.fabric.spines.cable_rates.insert((host, 0), LINE_RATE / 16);
        cluster.run_for(100 * SECOND);
        assert!(all_are(&cluster, false));
        cluster.fabric.spines.cable_rates.clear();
        cluster.run_until(40 * SECOND, |cluster| all_are(cluster, true)).unwrap();
        assert_eq!(reason(&cluster, host), None);
    }
}

#[test]
fn a_cable_that_fell_silent_and_comes_back_slow_is_not_taken_again() {
    let mut cluster = with_bulk(hgx(1, AcrossRails::Carried), [HOSTS]);
    cluster.run_for(5 * SECOND);
    cluster.strike(Fault::CableCut(SENDER, 0));
    cluster.run_for(20 * SECOND);
    assert!(all_are(&cluster, false) && !cluster.has_marks());
    cluster.fabric.spines.cable_rates.insert((SENDER, 0), LINE_RATE / 16);
    cluster.repair();
    assert_eq!(cluster.run_until(100 * SECOND, |cluster| cluster.path(0) == Some(PRIMARY)), None);
    assert_eq!(reason(&cluster, SENDER), Some(Degradation::Slow));
}

#[test]
fn a_cable_that_comes_back_slow_is_found_although_the_job_fills_the_only_standby() {
    for host in HOSTS {
        let mut cluster = with_bulk(Cluster::new(&[]), [HOSTS; 8]);
        cluster.run_for(5 * SECOND);
        cluster.strike(Fault::CableCut(host, 0));
        cluster.run_until(5 * SECOND, |cluster| all_are(cluster, false)).unwrap();
        cluster.repair();
        cluster.fabric.spines.cable_rates.insert((host, 0), LINE_RATE / 16);
        assert_eq!(cluster.run_until(120 * SECOND, |cluster| cluster.path(0) == Some(PRIMARY)), None);
        assert!(reason(&cluster, 1 - host).is_none());
        cluster.fabric.spines.cable_rates.clear();
        cluster.run_until(60 * SECOND, |cluster| all_are(cluster, true)).unwrap();
    }
}
