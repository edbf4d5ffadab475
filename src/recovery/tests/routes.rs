//! Flow labels: dead and lossy spines, and the growth of bulk connections.

use std::collections::HashSet;
use std::time::Duration;

use super::cluster::{Cluster, Fault, MS, PRIMARY, RECEIVER, SECOND, SENDER};
use super::fabric::BadQps;
use super::spines::SpineFault;
use crate::error::Cause;
use crate::path::spread::MANY;

const PORTS: [(usize, u8); 2] = [(SENDER, 0), (RECEIVER, 0)];
const DRAWS: u64 = 40;

fn labels(cluster: &Cluster, number: usize) -> Vec<u16> {
    cluster.connections[number].ends[SENDER]
        .qps
        .as_ref()
        .map_or_else(Vec::new, |qps| qps.params.flow_labels.clone())
}

fn is_hit(cluster: &Cluster, label: u16) -> bool {
    cluster.fabric.spines.fault_on(PORTS, label).is_some()
}

fn has_left_the_spine(cluster: &Cluster) -> bool {
    cluster.path(0) == Some(PRIMARY) && !labels(cluster, 0).into_iter().any(|label| is_hit(cluster, label))
}

/// One for each draw in which the fault hits a QP.
fn hit_by(fault: SpineFault, settings: &[(&str, &str)], is_bulk: bool) -> impl Iterator<Item = Cluster> {
    (0..DRAWS).filter_map(move |seed| {
        let mut cluster = Cluster::new(settings);
        cluster.connect();
        cluster.connections[0].is_bulk = is_bulk;
        cluster.run_for(5 * SECOND);
        cluster.reset_figures();
        (cluster.fabric.spines.seed, cluster.fabric.spines.fault) = (seed, Some(fault));
        (!has_left_the_spine(&cluster)).then_some(cluster)
    })
}

#[test]
fn qps_on_a_dead_spine_get_other_labels_and_their_siblings_keep_theirs() {
    for qps in ["1", "4", "16"] {
        let mut draws = 0;
        for mut cluster in hit_by(SpineFault::Dead, &[("NCCL_IB_QPS_PER_CONNECTION", qps)], true) {
            let before = labels(&cluster, 0);
            let took = cluster.run_until(60 * SECOND, has_left_the_spine).unwrap();
            assert!(took < 2 * SECOND && cluster.end(SENDER).epoch() == 1, "{took:?} with {qps} QPs");
            for (old, new) in before.into_iter().zip(labels(&cluster, 0)) {
                assert_eq!(old != new, is_hit(&cluster, old));
            }
            cluster.run_for(60 * SECOND);
            // Those that took one label have been given one each.
            assert!(cluster.end(SENDER).epoch() <= 2 && !cluster.has_marks() && has_left_the_spine(&cluster));
            assert_eq!(HashSet::<_>::from_iter(labels(&cluster, 0)).len().to_string(), qps);
            for end in cluster.ends() {
                assert_eq!(
                    Vec::from_iter(end.faults().iter().map(|fault| fault.cause())),
                    [Cause::DeadRoute]
                );
            }
            draws += 1;
        }
        assert!(draws >= 5);
    }
}

#[test]
fn both_members_of_a_bond_are_in_use_again_after_a_dead_spine() {
    for seed in 0..DRAWS {
        let mut cluster = Cluster::new(&[("NCCL_IB_QPS_PER_CONNECTION", "1")]);
        cluster.fabric.edit_nics(|_, nic| nic.bond_members = 2);
        cluster.connect();
        cluster.connections[0].is_bulk = true;
        cluster.run_for(5 * SECOND);
        (cluster.fabric.spines.seed, cluster.fabric.spines.fault) = (seed, Some(SpineFault::Dead));
        cluster.run_for(60 * SECOND);
        let members: HashSet<_> = labels(&cluster, 0).iter().map(|label| (label ^ label >> 8) & 1).collect();
        assert!(members.len() == 2 && has_left_the_spine(&cluster), "seed {seed}");
    }
}

#[test]
fn no_wait_doubles_while_one_spine_after_another_dies() {
    let mut cluster = Cluster::running(&[("NCCL_IB_QPS_PER_CONNECTION", "16")]);
    cluster.fabric.spines.fault = Some(SpineFault::Dead);
    for seed in 0..12 {
        cluster.fabric.spines.seed = seed;
        cluster.run_until(2 * SECOND, has_left_the_spine).unwrap();
        cluster.run_for(300 * MS);
    }
    assert!(cluster.end(SENDER).epoch() >= 8);
}

#[test]
fn no_wait_doubles_for_a_qp_that_loses_packets_beside_working_ones() {
    let mut cluster = Cluster::running(&[("NCCL_IB_QPS_PER_CONNECTION", "4")]);
    for epoch in 1..7 {
        let before = labels(&cluster, 0);
        cluster.fabric.bad_qps.insert(PRIMARY, BadQps::StallFirst);
        let took = cluster.run_until(1500 * MS, |cluster| cluster.end(SENDER).epoch() == epoch).unwrap();
        // Only the first few stragglers are left early.
        assert_eq!(took < 550 * MS, epoch <= 4, "{took:?} in epoch {epoch}");
        assert_eq!(cluster.end(SENDER).faults().last().unwrap().cause(), Cause::LossyRoute);
        cluster.fabric.bad_qps.clear();
        cluster.run_for(SECOND);
        assert!(labels(&cluster, 0)[0] != before[0] && labels(&cluster, 0)[1..] == before[1..]);
    }
}

#[test]
fn a_connect_beside_a_dead_spine_stays_on_its_nics() {
    for seed in 0..DRAWS {
        let mut cluster = Cluster::new(&[("NCCL_IB_QPS_PER_CONNECTION", "4")]);
        (cluster.fabric.spines.seed, cluster.fabric.spines.fault) = (seed, Some(SpineFault::Dead));
        cluster.connect();
        cluster.run_until(4 * SECOND, has_left_the_spine).unwrap();
        assert!(cluster.end(SENDER).epoch() <= 1);
    }
}

#[test]
fn bulk_traffic_grows_to_four_qps_once_and_only_on_labels_that_work() {
    for seed in 0..DRAWS {
        let mut cluster = Cluster::new(&[]);
        (cluster.fabric.spines.seed, cluster.fabric.spines.fault) = (seed, Some(SpineFault::Dead));
        cluster.connect();
        cluster.run_until(2 * SECOND, has_left_the_spine).unwrap();
        let first = labels(&cluster, 0);
        cluster.reset_figures();
        cluster.connections[0].is_bulk = true;
        cluster.run_for(120 * SECOND);
        let grown = labels(&cluster, 0);
        assert_eq!((grown.len(), &grown[..1], cluster.end(SENDER).epoch()), (4, &first[..], 1));
        assert!(cluster.connections[0].longest_pause < 5 * MS && cluster.end(SENDER).faults().is_empty());
    }
}

#[test]
fn nothing_else_grows() {
    let qps_after = |settings: &[(&str, &str)], is_bulk, edit: &dyn Fn(&mut Cluster)| {
        let mut cluster = Cluster::new(settings);
        edit(&mut cluster);
        cluster.connect();
        cluster.connections.iter_mut().for_each(|connection| connection.is_bulk = is_bulk);
        cluster.run_for(SECOND / 2);
        cluster.count_loads();
        cluster.run_for(30 * SECOND);
        (0..cluster.connections.len()).map(|number| labels(&cluster, number).len()).max().unwrap()
    };
    assert_eq!(qps_after(&[], true, &|_| {}), 4);
    assert_eq!(qps_after(&[], false, &|_| {}), 1);
    for setting in [
        ("NCCL_IB_QPS_PER_CONNECTION", "1"),
        ("NCCL_KEEL_BULK_QPS", "1"),
        ("NCCL_KEEL_BALANCE", "0"),
        ("NCCL_KEEL_MAX_QPS", "100"),
    ] {
        assert_eq!(qps_after(&[setting], true, &|_| {}), 1, "{setting:?}");
    }
    let roce_v1 = |cluster: &mut Cluster| {
        cluster.fabric.edit_nics(|_, nic| nic.address.as_mut().unwrap().roce_v2 = false)
    };
    assert_eq!(qps_after(&[], true, &roce_v1), 1);
    assert_eq!(qps_after(&[], true, &|cluster| (0..MANY).for_each(|_| cluster.connect())), 1);
}

#[test]
fn a_receiver_with_many_senders_declines_their_growth() {
    let mut cluster = Cluster::with_peers(MANY, 2, &[]);
    for peer in 1..=MANY {
        let number = cluster.connect_between([peer, 0], PRIMARY, true);
        cluster.connections[number].is_bulk = true;
    }
    cluster.count_loads();
    cluster.run_for(60 * SECOND);
    assert!(cluster.ends().all(|end| end.epoch() == 0) && !cluster.has_marks());
}

#[test]
fn a_growth_whose_qps_cannot_be_made_costs_nothing() {
    for host in [SENDER, RECEIVER] {
        let mut cluster = Cluster::running(&[]);
        cluster.connections[0].is_bulk = true;
        cluster.reset_figures();
        cluster
            .run_until(5 * SECOND, |cluster| cluster.end(SENDER).states.last() == Some(&"Preparing"))
            .unwrap();
        cluster.strike(Fault::VerbsFail(host));
        cluster.run_for(SECOND);
        assert_eq!((labels(&cluster, 0).len(), cluster.connections[0].longest_pause), (1, Duration::ZERO));
        cluster.run_for(10 * SECOND);
        assert_eq!((labels(&cluster, 0).len(), cluster.path(0)), (4, Some(PRIMARY)));
    }
}

#[test]
fn qps_leave_a_lossy_spine_with_no_fault_and_no_nic_is_blamed() {
    for settings in [&[][..], &[("NCCL_IB_QPS_PER_CONNECTION", "1")]] {
        let clusters = hit_by(SpineFault::Lossy, settings, true);
        let times = clusters.map(|mut cluster| {
            let took = cluster.run_until(120 * SECOND, has_left_the_spine).unwrap();
            cluster.run_for(10 * SECOND);
            assert!(cluster.end(SENDER).faults().is_empty() && !cluster.has_marks());
            took
        });
        let mut times: Vec<_> = times.collect();
        times.sort();
        assert!(times.len() >= 5 && times[times.len() * 3 / 4] < 10 * SECOND, "{times:?}");
    }
}

#[test]
fn a_qp_that_lags_on_every_route_is_drawn_again_less_and_less_often() {
    let mut cluster = Cluster::running(&[]);
    cluster.connections[0].is_bulk = true;
    cluster.fabric.bad_qps.insert(PRIMARY, BadQps::LagLast);
    let rebuilds = [0; 10].map(|_| {
        let before = cluster.end(SENDER).epoch();
        cluster.run_for(60 * SECOND);
        cluster.end(SENDER).epoch() - before
    });
    assert!((3..=6).contains(&rebuilds[0]) && rebuilds[1..].iter().all(|&count| count <= 2), "{rebuilds:?}");
    assert!(rebuilds[5..].iter().sum::<u32>() <= 2, "{rebuilds:?}");
}

#[test]
fn a_long_link_connects_and_its_probes_count_as_prompt() {
    for round_trip in [200 * MS, 1500 * MS] {
        let mut cluster = Cluster::with_peers(1, 1, &[]);
        cluster.fabric.round_trip = round_trip;
        cluster.connect();
        cluster.run_until(10 * SECOND, |cluster| cluster.path(0) == Some(PRIMARY)).unwrap();
        // Only a probe that is not slow lets such QPs be given up.
        cluster.fabric.bad_qps.insert(PRIMARY, BadQps::Stall);
        cluster.run_until(10 * SECOND, |cluster| cluster.end(SENDER).epoch() == 1).unwrap();
        assert!(!cluster.end(SENDER).faults().iter().any(|fault| fault.cause() == Cause::DeadRoute));
    }
}

#[test]
fn pause_frames_that_stop_the_whole_fabric_rebuild_nothing() {
    for pause in (300..6000).step_by(70) {
        let mut cluster = Cluster::running(&[("NCCL_IB_QPS_PER_CONNECTION", "4")]);
        cluster.fabric.paused_until = Some(cluster.now + pause * MS);
        cluster.run_for(20 * SECOND);
        assert_eq!((cluster.path(0), cluster.end(SENDER).epoch()), (Some(PRIMARY), 0), "{pause} ms");
    }
}

#[test]
fn qps_that_all_lose_packets_at_once_keep_their_labels() {
    let mut cluster = Cluster::running(&[("NCCL_IB_QPS_PER_CONNECTION", "4")]);
    let before = labels(&cluster, 0);
    cluster.fabric.bad_qps.insert(PRIMARY, BadQps::Stall);
    cluster.run_until(5 * SECOND, |cluster| cluster.end(SENDER).epoch() == 1).unwrap();
    cluster.fabric.bad_qps.clear();
    cluster.run_for(SECOND);
    assert_eq!(labels(&cluster, 0), before);
}

#[test]
fn a_route_is_given_longer_where_the_connection_usually_waits_long() {
    let took = [100 * MS, 400 * MS].map(|usual_wait| {
        let mut cluster = hit_by(SpineFault::Dead, &[], false).next().unwrap();
        cluster.connections[0].ends[SENDER].usual_wait = usual_wait;
        cluster.run_until(5 * SECOND, has_left_the_spine).unwrap()
    });
    assert!(took[1] > took[0] + 500 * MS, "{took:?}");
}
