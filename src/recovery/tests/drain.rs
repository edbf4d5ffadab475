//! Connections leave a drained NIC by a planned move, stay if they must, and return.

use std::sync::Arc;

use super::cluster::{Cluster, Fault, MS, PRIMARY, RECEIVER, SECOND, SENDER};
use super::fabric::{AcrossRails, BadQps};
use super::standbys::{connect, hgx, rails};
use crate::error::End;
use crate::path::Pair;
use crate::path::inventory::Mark;
use crate::recovery::Report;

const HOSTS: [usize; 2] = [SENDER, RECEIVER];

fn set_mark(cluster: &mut Cluster, host: usize, nic: u8, mark: Option<Mark>) {
    Arc::make_mut(&mut cluster.fabric.inventories[host]).nics[usize::from(nic)].mark = mark;
    cluster.announce_ports(host);
}

pub fn drain(cluster: &mut Cluster, host: usize, nic: u8) {
    set_mark(cluster, host, nic, Some(Mark::Drained));
}

fn nic_at(host: usize, pair: Pair) -> u8 {
    if host == SENDER { pair.sender } else { pair.receiver }
}

fn uses(cluster: &Cluster, number: usize, host: usize, nic: u8) -> bool {
    rails(cluster, number).into_iter().any(|pair| nic_at(host, pair) == nic)
}

fn faults(cluster: &Cluster) -> usize {
    let reports = cluster.ends().flat_map(|end| &end.reports);
    reports.filter(|(_, report)| matches!(report, Report::Fault(_))).count()
}

/// At which end the mark is for which this end of the first connection has said that it stays.
fn stays(cluster: &Cluster, side: usize) -> Option<End> {
    cluster.end(side).reports.iter().find_map(|(_, report)| match report {
        Report::Stays(reason) => Some(reason.end()),
        _ => None,
    })
}

#[test]
fn busy_and_idle_connections_leave_for_all_standbys_with_no_fault_and_return() {
    for across_rails in [AcrossRails::Carried, AcrossRails::Lost, AcrossRails::Unresolved] {
        for host in HOSTS {
            let mut cluster = hgx(1, across_rails);
            for is_busy in [true, false] {
                cluster.connect_between(HOSTS, PRIMARY, is_busy);
            }
            cluster.run_for(SECOND);
            cluster.reset_figures();
            drain(&mut cluster, host, 0);
            cluster.run_for(if across_rails == AcrossRails::Carried { SECOND } else { 3 * SECOND });
            for number in 0..2 {
                let mut nics: Vec<_> =
                    rails(&cluster, number).iter().map(|&pair| nic_at(host, pair)).collect();
                nics.sort();
                assert_eq!(nics, [1, 2, 3, 4, 5, 6, 7], "{across_rails:?}, host {host}");
            }
            cluster.run_for(5 * SECOND);
            let probes = cluster.processes[SENDER].counts.probes;
            cluster.run_for(60 * SECOND);
            assert_eq!((cluster.end(SENDER).epoch(), cluster.processes[SENDER].counts.probes), (1, probes));

            set_mark(&mut cluster, host, 0, None);
            cluster.run_for(SECOND);
            assert_eq!([rails(&cluster, 0), rails(&cluster, 1)], [[PRIMARY], [PRIMARY]]);
            assert_eq!((faults(&cluster), stays(&cluster, SENDER)), (0, None));
            assert!(cluster.connections[0].longest_pause < 5 * MS);
        }
    }
}

#[test]
fn a_new_connection_avoids_a_drained_nic_at_once_even_if_its_port_is_down() {
    for (host, is_down) in HOSTS.into_iter().flat_map(|host| [(host, false), (host, true)]) {
        let mut cluster = hgx(1, AcrossRails::Carried);
        drain(&mut cluster, host, 0);
        if is_down {
            cluster.strike(Fault::PortDown(host, 0));
        }
        let (took, _) = connect(&mut cluster, PRIMARY);
        assert!(took < 100 * MS && !uses(&cluster, 0, host, 0), "{took:?}");
        let reports = &cluster.end(SENDER).reports;
        assert!(!reports.iter().any(|(_, report)| matches!(report, Report::PathWarning { .. })));
    }
}

#[test]
fn a_stripe_leaves_a_drained_standby() {
    let mut cluster = hgx(1, AcrossRails::Carried);
    cluster.connect();
    cluster.run_for(SECOND);
    cluster.strike(Fault::PortDown(SENDER, 0));
    cluster.run_for(5 * SECOND);
    drain(&mut cluster, SENDER, 3);
    cluster.run_for(SECOND);
    assert_eq!((rails(&cluster, 0).len(), uses(&cluster, 0, SENDER, 3)), (6, false));
}

#[test]
fn a_connection_between_rails_that_do_not_meet_returns_to_its_receivers_rail() {
    let mut cluster = hgx(1, AcrossRails::Lost);
    let (_, first) = connect(&mut cluster, Pair { sender: 0, receiver: 5 });
    assert_eq!(first, Pair { sender: 5, receiver: 5 });
    drain(&mut cluster, RECEIVER, 5);
    cluster.run_for(5 * SECOND);
    assert!(!uses(&cluster, 0, RECEIVER, 5));
    set_mark(&mut cluster, RECEIVER, 5, None);
    cluster.run_for(5 * SECOND);
    assert_eq!(rails(&cluster, 0), [first]);
}

#[test]
fn with_no_other_path_a_connection_stays_says_so_and_leaves_once_there_is_one() {
    for fault in [Fault::PortDown, Fault::CableCut, Fault::Silence] {
        for (host, is_new) in HOSTS.into_iter().flat_map(|host| [(host, false), (host, true)]) {
            let mut cluster = if is_new { Cluster::new(&[]) } else { Cluster::running(&[]) };
            cluster.strike(fault(host, 1));
            drain(&mut cluster, host, 0);
            if is_new {
                cluster.connect();
            }
            cluster.run_for(8 * SECOND);
            let ends = if host == SENDER { [End::Local, End::Peer] } else { [End::Peer, End::Local] };
            assert_eq!(HOSTS.map(|side| stays(&cluster, side)), ends.map(Some), "{:?}", fault(host, 1));
            cluster.reset_figures();
            cluster.run_for(600 * SECOND);
            assert_eq!((cluster.path(0), cluster.end(SENDER).epoch()), (Some(PRIMARY), 0));
            assert!(cluster.processes[SENDER].counts.probes < 30);

            cluster.repair();
            let limit = if matches!(fault(host, 1), Fault::PortDown(..)) { 3 } else { 130 } * SECOND;
            cluster.run_until(limit, |cluster| !uses(cluster, 0, host, 0)).unwrap();
            assert_eq!(faults(&cluster), 0);
        }
    }
}

#[test]
fn an_old_pass_of_a_standby_is_not_believed() {
    let mut cluster = Cluster::running(&[]);
    for mark in [Some(Mark::Drained), None] {
        set_mark(&mut cluster, SENDER, 0, mark);
        cluster.run_for(2 * SECOND);
    }
    cluster.strike(Fault::CableCut(SENDER, 1));
    drain(&mut cluster, SENDER, 0);
    cluster.run_for(10 * SECOND);
    assert_eq!((cluster.path(0), faults(&cluster)), (Some(PRIMARY), 0));
}

#[test]
fn a_drained_nic_is_the_last_resort_of_a_failover() {
    for fault in [Fault::PortDown, Fault::CableCut, Fault::Silence] {
        for drained in 0..2 {
            let mut cluster = Cluster::running(&[]);
            drain(&mut cluster, RECEIVER, drained);
            cluster.run_for(5 * SECOND);
            cluster.strike(fault(RECEIVER, 1 - drained));
            let is_on_it = |cluster: &Cluster| cluster.path(0).is_some_and(|pair| pair.receiver == drained);
            cluster.run_until(5 * SECOND, is_on_it).unwrap();
            cluster.repair();
            cluster.run_until(20 * SECOND, |cluster| !uses(cluster, 0, RECEIVER, drained)).unwrap();
        }
    }
}

#[test]
fn a_standby_that_only_passes_probes_is_tried_less_and_less_often() {
    let mut cluster = Cluster::running(&[]);
    cluster.fabric.bad_qps.extend((0..2).map(|receiver| (Pair { sender: 1, receiver }, BadQps::Fail)));
    drain(&mut cluster, SENDER, 0);
    cluster.run_for(600 * SECOND);
    assert_eq!(cluster.path(0), Some(PRIMARY));
    // Ten tries, of three faults at each end.
    assert!(faults(&cluster) <= 60, "{}", faults(&cluster));
}

#[test]
fn each_fault_at_each_step_of_a_drain_is_outlived() {
    let run = |fault: Option<(usize, Fault)>| {
        let mut cluster = Cluster::running(&[]);
        let before = cluster.steps;
        cluster.scheduled.extend(fault.map(|(step, fault)| (before + step, fault)));
        drain(&mut cluster, RECEIVER, 0);
        cluster.run_for(5 * SECOND);
        cluster.repair();
        cluster.scheduled.clear();
        cluster.run_for(30 * SECOND);
        assert!(cluster.path(0).is_some_and(|pair| pair.receiver == 1), "{fault:?}");
        cluster.steps - before
    };
    for step in 0..run(None) {
        for fault in super::faults_at_every_step::all_faults() {
            run(Some((step, fault)));
        }
    }
}

#[test]
fn a_drill_fences_first_and_ends_on_a_standby_or_says_that_none_works() {
    for (host, has_standby) in HOSTS.into_iter().flat_map(|host| [(host, true), (host, false)]) {
        let mut cluster = Cluster::running(&[]);
        cluster.connect_between(HOSTS, PRIMARY, false);
        cluster.run_for(SECOND);
        if !has_standby {
            cluster.strike(Fault::CableCut(host, 1));
        }
        set_mark(&mut cluster, host, 0, Some(Mark::Drill));
        cluster.run_for(20 * SECOND);
        let states = &cluster.end(SENDER).states;
        assert!(states.contains(&"Fencing") && !states.contains(&"Preparing"), "{states:?}");
        assert_eq!([0, 1].map(|number| uses(&cluster, number, host, 0)), [!has_standby; 2]);
        assert_eq!((stays(&cluster, host).is_none(), cluster.end(SENDER).epoch()), (has_standby, 1));
        set_mark(&mut cluster, host, 0, None);
        cluster.run_for(SECOND);
        assert_eq!(([cluster.path(0), cluster.path(1)], faults(&cluster)), ([Some(PRIMARY); 2], 0));
    }
}
