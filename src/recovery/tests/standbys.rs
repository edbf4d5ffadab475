//! Second tries, detours and stripes, on hosts whose NICs are each alone under a PCIe switch.

use std::time::Duration;

use super::cluster::{Cluster, Fault, MS, PRIMARY, RECEIVER, SECOND, SENDER};
use super::fabric::AcrossRails;
use crate::path::Pair;
use crate::path::inventory::BEYOND_SWITCH;
use crate::recovery::Report;

const SILENT_FAULTS: [fn(usize, u8) -> Fault; 2] = [Fault::CableCut, Fault::Silence];
const FAULTS: [fn(usize, u8) -> Fault; 3] = [Fault::PortDown, Fault::CableCut, Fault::Silence];

/// Eight NICs of 400 Gb/s, and a ninth of 25.
pub fn hgx(peers: usize, across_rails: AcrossRails) -> Cluster {
    let mut cluster = Cluster::with_peers(peers, 9, &[]);
    cluster.fabric.across_rails = across_rails;
    cluster.fabric.edit_nics(|nic, state| {
        state.distances.fill(BEYOND_SWITCH);
        state.speed = if nic == 8 { 25_000 } else { 400_000 };
    });
    cluster
}

pub fn rails(cluster: &Cluster, number: usize) -> Vec<Pair> {
    let rails = cluster.connections[number].ends[SENDER].recovery.machine().rails();
    rails.iter().map(|rail| rail.pair).collect()
}

/// Makes a connection between the first two processes. Returns how long that took, and its first rail.
pub fn connect(cluster: &mut Cluster, pair: Pair) -> (Duration, Pair) {
    let number = cluster.connect_between([SENDER, RECEIVER], pair, false);
    let took = cluster.run_until(20 * SECOND, |cluster| cluster.path(number).is_some()).unwrap();
    (took, rails(cluster, number)[0])
}

#[test]
fn one_failed_call_at_any_step_of_a_connect_causes_no_detour() {
    for (host, step) in [SENDER, RECEIVER].into_iter().flat_map(|host| (0..40).map(move |step| (host, step)))
    {
        let mut cluster = hgx(1, AcrossRails::Carried);
        cluster.scheduled.push((step, Fault::VerbsFail(host)));
        assert_eq!(connect(&mut cluster, PRIMARY).1, PRIMARY, "at step {step} of host {host}");
    }
}

#[test]
fn a_flap_of_half_a_second_at_connect_causes_no_detour() {
    for (fault, host) in FAULTS.into_iter().flat_map(|fault| [(fault, SENDER), (fault, RECEIVER)]) {
        let mut cluster = hgx(1, AcrossRails::Carried);
        cluster.strike(fault(host, 0));
        cluster.connect();
        cluster.run_for(500 * MS);
        cluster.repair();
        cluster.run_until(2 * SECOND, |cluster| cluster.path(0).is_some()).unwrap();
        assert_eq!(rails(&cluster, 0), [PRIMARY], "{:?}", fault(host, 0));
    }
}

#[test]
fn a_fault_that_was_repaired_four_seconds_ago_causes_no_detour() {
    for fault in FAULTS {
        let mut cluster = hgx(1, AcrossRails::Carried);
        cluster.strike(fault(RECEIVER, 0));
        assert_ne!(connect(&mut cluster, PRIMARY).1, PRIMARY);
        cluster.repair();
        cluster.run_for(4 * SECOND);
        assert_eq!(connect(&mut cluster, PRIMARY).1, PRIMARY, "{:?}", fault(RECEIVER, 0));
    }
}

#[test]
fn only_the_first_connection_waits_for_a_cable_that_is_dead_for_good() {
    for (fault, host) in FAULTS.into_iter().flat_map(|fault| [(fault, SENDER), (fault, RECEIVER)]) {
        let mut cluster = hgx(1, AcrossRails::Carried);
        cluster.strike(fault(host, 0));
        let waits = [0, 0, 5, 60].map(|pause| {
            cluster.run_for(pause * SECOND);
            connect(&mut cluster, PRIMARY).0
        });
        let limits = [3 * SECOND, 50 * MS, 400 * MS, 400 * MS];
        assert!(
            waits.iter().zip(&limits).all(|(wait, limit)| wait < limit),
            "{:?}: {waits:?}",
            fault(host, 0)
        );
    }
}

#[test]
fn a_port_of_this_host_that_stays_down_holds_up_no_connect_to_a_second_peer() {
    let mut cluster = hgx(2, AcrossRails::Carried);
    cluster.strike(Fault::PortDown(SENDER, 0));
    connect(&mut cluster, PRIMARY);
    let number = cluster.connect_between([0, 2], PRIMARY, false);
    cluster.run_until(50 * MS, |cluster| cluster.path(number).is_some()).unwrap();
}

#[test]
fn on_rails_that_do_not_meet_a_failover_finds_the_other_rails_soon() {
    for across_rails in [AcrossRails::Lost, AcrossRails::Unresolved] {
        for (fault, host) in FAULTS.into_iter().flat_map(|fault| [(fault, SENDER), (fault, RECEIVER)]) {
            let mut cluster = hgx(1, across_rails);
            cluster.connect();
            cluster.run_for(SECOND);
            cluster.strike(fault(host, 0));
            let took =
                cluster.run_until(20 * SECOND, |cluster| cluster.path(0).is_some_and(|pair| pair != PRIMARY));
            let limit = if matches!(fault(host, 0), Fault::PortDown(..)) { 500 * MS } else { 2500 * MS };
            assert!(took.unwrap() < limit, "{across_rails:?}, {:?}: {took:?}", fault(host, 0));
            let mut taken = rails(&cluster, 0);
            taken.sort();
            assert_eq!(
                taken,
                Vec::from_iter((1..8).map(|nic| Pair { sender: nic, receiver: nic })),
                "{across_rails:?}, {:?}",
                fault(host, 0)
            );
        }
    }
}

#[test]
fn on_rails_that_do_not_meet_an_all_to_all_connects_on_each_receivers_rail_well_within_the_deadline() {
    for across_rails in [AcrossRails::Lost, AcrossRails::Unresolved] {
        let mut cluster = hgx(16, across_rails);
        let mut expected = Vec::new();
        for (peer, nic) in (1..=16).map(|peer| (peer, (peer as u8 - 1) % 8)) {
            cluster.connect_between([0, peer], Pair { sender: 0, receiver: nic }, true);
            cluster.connect_between([peer, 0], Pair { sender: nic, receiver: 0 }, true);
            expected.extend([Some(Pair { sender: nic, receiver: nic }), Some(PRIMARY)]);
        }
        let took =
            cluster.run_until(20 * SECOND, |cluster| (0..32).all(|number| cluster.path(number).is_some()));
        assert!(took.unwrap() < cluster.config.probe_deadline / 2, "{across_rails:?}: {took:?}");
        assert_eq!(Vec::from_iter((0..32).map(|number| cluster.path(number))), expected);
    }
}

#[test]
fn a_connection_leaves_a_slow_standby_once_a_faster_one_works() {
    for fault in SILENT_FAULTS {
        let mut cluster = hgx(1, AcrossRails::Unresolved);
        cluster.connect();
        cluster.run_for(SECOND);
        cluster.strike(Fault::PortDown(SENDER, 0));
        (1..8).for_each(|nic| cluster.strike(fault(RECEIVER, nic)));
        let is_slow = |cluster: &Cluster| cluster.path(0) == Some(Pair { sender: 8, receiver: 8 });
        cluster.run_until(cluster.config.probe_deadline, is_slow).unwrap();
        let says_so = |(_, report): &(_, Report)| matches!(report, Report::PathWarning { text, .. } if text.contains("16 times slower"));
        assert!(cluster.end(SENDER).reports.iter().any(says_so));

        cluster.run_for(20 * SECOND);
        cluster.fabric.cut.remove(&(RECEIVER, 5));
        cluster.fabric.silent.remove(&(RECEIVER, 5));
        cluster.reset_figures();
        cluster
            .run_until(60 * SECOND, |cluster| cluster.path(0) == Some(Pair { sender: 5, receiver: 5 }))
            .unwrap();
        assert!(cluster.connections[0].longest_pause < 5 * MS);
    }
}

#[test]
fn congestion_on_a_stripe_rebuilds_nothing() {
    let mut cluster = hgx(1, AcrossRails::Carried);
    cluster.connect();
    cluster.run_for(SECOND);
    cluster.strike(Fault::PortDown(SENDER, 0));
    cluster.run_for(SECOND);
    cluster.fabric.congestion = Some(400 * MS);
    cluster.run_for(30 * SECOND);
    assert_eq!((cluster.end(SENDER).epoch(), rails(&cluster, 0).len()), (1, 7));
}

/// The dead NIC is process 0's, which sends or receives on every connection. Its peers have two each.
#[test]
fn of_many_connections_the_busy_are_striped_and_the_rest_take_one_standby_each() {
    const BUSY: usize = 6;
    for hub in [SENDER, RECEIVER] {
        let mut cluster = hgx(200, AcrossRails::Carried);
        for number in 0..400 {
            let peer = 1 + number % 200;
            cluster.connect_between(
                if hub == SENDER { [0, peer] } else { [peer, 0] },
                PRIMARY,
                number >= 400 - BUSY,
            );
        }
        cluster.run_for(2 * SECOND);
        cluster.strike(Fault::PortDown(0, 0));
        cluster.run_for(5 * SECOND);
        let paths: Vec<_> = (0..400).map(|number| rails(&cluster, number)).collect();
        assert!(paths[400 - BUSY..].iter().all(|rails| rails.len() == 7));
        assert_eq!(paths.iter().filter(|rails| rails.len() > 1).count(), 96);
        let mut loads = [0.0; 9];
        for rails in &paths {
            for pair in rails {
                let nic = if hub == SENDER { pair.sender } else { pair.receiver };
                loads[usize::from(nic)] += 1.0 / (400 * rails.len()) as f32;
            }
        }
        assert!(
            loads[1..8].iter().all(|load| (0.1..0.2).contains(load)) && loads[0] + loads[8] == 0.0,
            "{loads:?}"
        );
    }
}

#[test]
fn many_busy_connections_are_not_striped_and_those_of_many_peers_share_a_probe_with_each() {
    for (hub, peers) in [(SENDER, 2), (RECEIVER, 2), (SENDER, 70), (RECEIVER, 70)] {
        let mut cluster = hgx(peers, AcrossRails::Carried);
        for peer in (0..280).map(|number| 1 + number / (280 / peers)) {
            cluster.connect_between(if hub == SENDER { [0, peer] } else { [peer, 0] }, PRIMARY, true);
        }
        cluster.run_for(2 * SECOND);
        cluster.reset_figures();
        cluster.strike(Fault::PortDown(0, 0));
        cluster.run_for(SECOND);
        let mut loads = [0; 9];
        for rails in (0..280).map(|number| rails(&cluster, number)) {
            let [pair] = rails[..] else { panic!("{rails:?}") };
            loads[usize::from(if hub == SENDER { pair.sender } else { pair.receiver })] += 1;
        }
        assert_eq!(loads, [0, 40, 40, 40, 40, 40, 40, 40, 0]);
        assert_eq!(cluster.processes[0].counts.probes, if peers == 2 { 2 * 7 } else { peers });
    }
}
