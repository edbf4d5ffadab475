//! Faults in the middle of a connect, a failover and a failback. Once they are repaired, all must be as it was.

use std::collections::HashSet;

use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::cluster::{Cluster, Fault, PRIMARY, RECEIVER, SECOND, SENDER};
use crate::path::Pair;

pub fn all_faults() -> Vec<Fault> {
    let at = |host| {
        let of_nics = (0..2).flat_map(move |nic| {
            [Fault::PortDown(host, nic), Fault::CableCut(host, nic), Fault::Silence(host, nic)]
        });
        of_nics.chain([Fault::QpsFail(host), Fault::VerbsFail(host), Fault::Stop(host), Fault::Drill(host)])
    };
    at(SENDER).chain(at(RECEIVER)).chain([Fault::Partition]).collect()
}

/// Connects, fails over from a cut cable, and fails back, with `scheduled` on top. No fault outlasts the hold.
fn run(connections: usize, scheduled: Vec<(usize, Fault)>) -> Cluster {
    let mut cluster = Cluster::new(&[]);
    cluster.scheduled = scheduled;
    (0..connections).for_each(|_| cluster.connect());
    cluster.run_for(3 * SECOND);
    cluster.repair();
    cluster.run_for(SECOND);
    cluster.strike(Fault::CableCut(RECEIVER, 0));
    for _ in 0..3 {
        cluster.run_for(8 * SECOND);
        cluster.repair();
    }
    cluster.scheduled.clear();
    let is_back = |cluster: &Cluster| {
        let has_spare_qps = cluster.ends().any(|end| !end.probe_qps.is_empty() || end.next.is_some());
        !has_spare_qps && (0..connections).all(|number| cluster.path(number) == Some(PRIMARY))
    };
    cluster.run_for(3 * SECOND);
    let took = cluster.run_until(200 * SECOND, is_back);
    assert!(took.is_some(), "{:#?}", cluster.ends().map(|end| (&end.states, &end.ended)).collect::<Vec<_>>());
    for pair in (0..4).map(|index| Pair { sender: index / 2, receiver: index % 2 }) {
        assert!(!cluster.is_probed(pair), "{pair:?} seems to be probed for ever");
    }
    cluster
}

#[test]
fn each_fault_at_each_step_is_outlived() {
    let mut struck = HashSet::new();
    for step in 0..run(1, Vec::new()).steps {
        for fault in all_faults() {
            println!("{fault:?} at step {step}");
            struck.extend(run(1, vec![(step, fault)]).struck);
        }
    }
    for state in ["Running", "Preparing", "Suspect", "Fencing", "Probing", "Rebuilding"] {
        assert!(struck.contains(&(SENDER, state)) && struck.contains(&(RECEIVER, state)), "{state}");
    }
}

#[test]
fn seeded_bursts_of_faults_are_outlived_by_connections_that_share_their_probes() {
    let burst = (0..600usize, prop::collection::vec((0..40usize, prop::sample::select(all_faults())), 1..5));
    let burst = burst.prop_map(|(start, faults)| {
        faults.into_iter().map(|(step, fault)| (start + step, fault)).collect::<Vec<_>>()
    });
    let check = |(connections, bursts): (usize, Vec<Vec<_>>)| {
        run(connections, bursts.concat());
        Ok(())
    };
    TestRunner::deterministic().run(&(1..5usize, prop::collection::vec(burst, 1..4)), check).unwrap();
}
