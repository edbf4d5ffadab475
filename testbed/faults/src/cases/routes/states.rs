//! Where QPs and connections end up. No case looks at a time or a rate.

use std::time::Duration;

use keel_rig::Traffic;
use keel_rig::fabric::Fault::{self, Lossy, Slow};
use keel_rig::fabric::LinkLayer::InfiniBand;
use keel_rig::fabric::{A0, B0, Nic, Shape};
use softverbs_control::QpInfo;

use super::{QPS, cable_rate};
use crate::bulk::{Bulk, Setup};
use crate::cases::Case;
use crate::job::Job;

const BULK_QPS: u64 = 4;
/// Longer than a failback and a growth take to begin.
const STAYS_FOR: Duration = Duration::from_secs(5);

pub fn cases(seed: u64) -> Vec<Case> {
    let of = |connections| Setup::leaf_spine(seed, connections);
    let slow = Slow { bytes_per_second: cable_rate() / 16 };
    let mut mixed = of(4);
    mixed.connections[1].traffic = Traffic { min_size: 0, max_size: 2048, ..mixed.connections[1].traffic };
    mixed.connections[2].settings.push((QPS, "1"));
    let mut bonded = of(1);
    bonded.layout.bond = Some(A0);
    vec![
        Case::bulk("qps_leave_a_dead_data_route", of(1).with(QPS, "4"), |job| {
            dead_spine(job, 4, |qp| qp.spine)
        }),
        Case::bulk("qps_leave_a_dead_ack_route", of(1).with(QPS, "16"), |job| {
            dead_spine(job, 16, |qp| qp.ack_spine)
        }),
        Case::bulk("a_lossy_cable_is_left_until_repaired", of(1), |job| {
            bad_cable(job, A0, Lossy { percent: 5 })
        }),
        Case::bulk("a_slow_cable_is_left_until_repaired", of(1), move |job| bad_cable(job, B0, slow)),
        Case::bulk("only_bulk_grows", mixed, only_bulk_grows),
        Case::bulk("infiniband_does_not_grow", of(1).on_one_switch(InfiniBand), |job| {
            job.start();
            job.sleep(STAYS_FOR);
            job.await_traffic();
            assert_eq!((job.session(0).qps, job.session(0).rebuilds), (1, 0), "QPs and rebuilds");
        }),
        Case::bulk("both_members_of_a_bond_carry_bytes", bonded, bond),
    ]
}

/// Kills the spine that `route` gives for the first QP.
fn dead_spine(job: &mut Bulk, count: usize, route: fn(&QpInfo) -> Option<usize>) {
    job.start();
    job.await_traffic();
    job.wait("end of the probes", |job| job.sender_qps(0).len() == count);
    let before = job.sender_qps(0);
    assert!(before.iter().all(|qp| qp.flow_label != 0), "a QP has no flow label");
    let dead = route(&before[0]).expect("it crosses a spine");
    let is_hit = |qp: &QpInfo| qp.spine == Some(dead) || qp.ack_spine == Some(dead);
    job.shape_spines(&[dead], Shape { loss: 1.0, ..job.setup.spine });

    job.wait("set of QPs that avoids the dead spine", |job| {
        let qps = job.sender_qps(0);
        qps.len() == count && qps.iter().all(|qp| !is_hit(qp) && qp.ack_spine.is_some())
    });
    let after = Vec::from_iter(job.sender_qps(0).iter().map(|qp| qp.flow_label));
    let spared = Vec::from_iter(before.iter().filter(|qp| !is_hit(qp)).map(|qp| qp.flow_label));
    assert!(
        spared.iter().all(|label| after.contains(label)),
        "the labels {spared:?} worked, and now there are {after:?}"
    );
    job.await_traffic();
    assert_eq!(job.session(0).moves, 0, "moves to other NICs");
}

fn bad_cable(job: &mut Bulk, nic: Nic, fault: Fault) {
    job.start();
    job.await_traffic();
    let (primary, name) = (job.session(0).rails.clone(), job.cluster.name(nic));
    let has_left = |job: &Bulk| !job.session(0).rails.as_flattened().contains(&name);
    job.inject(&[(nic, fault)]);
    job.wait("move off the cable", has_left);
    let moves = job.session(0).moves;
    job.sleep(STAYS_FOR);
    assert!(has_left(job) && job.session(0).moves == moves, "it moved again while the fault lasted");

    job.repair(&[(nic, fault)]);
    job.inject(&[(nic, Slow { bytes_per_second: cable_rate() })]);
    job.wait("failback", |job| job.session(0).rails == primary);
    job.await_traffic();
}

/// The others have small messages, a number of QPs that the user set, and no traffic.
fn only_bulk_grows(job: &mut Bulk) {
    job.connect();
    (0..3).for_each(|index| job.run(index));
    job.wait("growth", |job| job.session(0).qps == BULK_QPS);
    job.sleep(STAYS_FOR);
    job.await_traffic();
    assert_eq!(Vec::from_iter(job.sessions().map(|session| session.qps)), [BULK_QPS, 1, 1, 1], "QPs");
    assert!(job.sessions().skip(1).all(|session| session.rebuilds == 0), "another connection was rebuilt");
}

/// The driver deals every QP without a flow label to one member, as it may when other processes connect in between.
fn bond(job: &mut Bulk) {
    let name = job.cluster.name(A0);
    job.cluster.softverbs().unwrap().link(&name).set_bond_order(&[0]);
    job.start();
    job.await_traffic();
    let sent =
        |job: &Bulk| [0, 1].map(|member| job.cluster.softverbs().unwrap().link(&name).bytes_sent(member));
    let before = sent(job);
    (0..4).for_each(|_| job.await_traffic());
    let [first, second] = [0, 1].map(|member| sent(job)[member] - before[member]);
    assert!(first.min(second) > (first + second) / 5, "the members sent {first} and {second} bytes");
}
