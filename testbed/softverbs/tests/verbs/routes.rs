//! Spines, shared links, lost packets and bonds.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use rdma_sys::ibv_wc_status::*;
use softverbs_control::{ErrorCounter, QpInfo, Topology};

use crate::rig::*;

const LEN: u32 = 1 << 20;

fn leaf_spine(seed: u64) -> Rig {
    Rig::new(Topology::roce(2).leaf_spine(2, 8, seed))
}

/// Devices 0 and 1, with a flow label each.
fn labelled_pair(labels: [u32; 2], tuning: Tuning) -> (End, End) {
    let (a, b) = (End::open(0, LEN as usize), End::open(1, LEN as usize));
    a.fill(1);
    assert_eq!(a.connect(b.endpoint(), Tuning { flow_label: labels[0], ..tuning }), 0);
    assert_eq!(b.connect(a.endpoint(), Tuning { flow_label: labels[1], ..tuning }), 0);
    (a, b)
}

fn info(rig: &Rig, end: End) -> QpInfo {
    rig.softverbs.qps().into_iter().rfind(|qp| qp.qp_num == peek(end.qp).qp_num).unwrap()
}

#[test]
fn a_route_follows_the_label_the_direction_and_the_seed() {
    let routes = |seed| {
        let rig = leaf_spine(seed);
        let route = |label| {
            let (a, b) = labelled_pair([label, 7], LONG_RETRIES);
            let (a, b) = (info(&rig, a), info(&rig, b));
            assert_eq!((a.flow_label, a.spine, a.ack_spine), (label, b.ack_spine, b.spine));
            (a.udp_port, a.spine.unwrap(), a.ack_spine.unwrap())
        };
        Vec::from_iter((0xabc00..0xabc30).map(route))
    };
    let first = routes(1);
    assert_eq!(first[0].0, 0xfc2a);
    assert_eq!(first.iter().map(|route| route.1).collect::<HashSet<_>>().len(), 8);
    assert!(first.iter().all(|route| route.2 == first[0].2));
    assert!(routes(1) == first && routes(2) != first);
}

#[test]
fn a_device_may_ignore_the_label() {
    let rig =
        Rig::new(Topology::roce(2).leaf_spine(2, 8, 1).device(0, |device| device.ignores_flow_label = true));
    let ports: HashSet<_> =
        (0..4).map(|_| info(&rig, labelled_pair([7, 7], LONG_RETRIES).0).udp_port).collect();
    assert_eq!(ports.len(), 4);
}

#[test]
fn a_dead_spine_takes_only_the_data_or_acknowledgements_that_cross_it() {
    let rig = leaf_spine(1);
    rig.fabric.spine(0).set_dead(true);
    let outcome = |label| {
        let (a, b) = labelled_pair([label; 2], SHORT_RETRIES);
        let (qp, status) = (info(&rig, a), a.run(a.write(b.endpoint(), 8)));
        (qp.spine == Some(0), qp.ack_spine == Some(0) && qp.spine != Some(0), status, b.count_of(1))
    };
    let expected = [
        (false, false, IBV_WC_SUCCESS, 8),
        (true, false, IBV_WC_RETRY_EXC_ERR, 0),
        (false, true, IBV_WC_RETRY_EXC_ERR, 8),
    ];
    assert_eq!((1..40).map(outcome).collect::<HashSet<_>>(), expected.into());
}

#[test]
fn every_limited_link_counts_and_a_long_request_holds_only_its_window() {
    let rig = leaf_spine(1);
    let [(a, b), (c, d)] = [(); 2].map(|()| labelled_pair([1, 1], LONG_RETRIES));
    let spine = rig.fabric.spine(info(&rig, a).spine.unwrap());
    spine.set_rate(Some(200_000));
    rig.fabric.link("soft0").set_rate(Some(1 << 30));
    a.post(&[a.write(b.endpoint(), LEN)]).unwrap();
    assert_eq!((c.run(c.write(d.endpoint(), 8)), b.count_of(1)), (IBV_WC_SUCCESS, 0));
    assert!(spine.bytes_from(0) < LEN.into() && rig.fabric.link("soft0").bytes_sent(0) >= 64 << 10);

    rig.fabric.heal();
    assert_eq!((a.wait().status, b.count_of(1)), (IBV_WC_SUCCESS, LEN as usize));
    rig.fabric.set_pcie_rate(0, Some(20 * u64::from(LEN)));
    let started = Instant::now();
    assert_eq!(a.run(a.write(b.endpoint(), LEN)), IBV_WC_SUCCESS);
    assert!(started.elapsed() >= Duration::from_millis(50));
}

#[test]
fn lost_packets_are_sent_again_until_the_retries_run_out() {
    let rig = leaf_spine(1);
    let ((a, b), link) = (labelled_pair([1, 1], SHORT_RETRIES), rig.fabric.link("soft0"));
    link.set_rate(Some(1 << 30));
    link.set_loss(0.05);
    assert_eq!((a.run(a.write(b.endpoint(), LEN)), b.count_of(1)), (IBV_WC_SUCCESS, LEN as usize));
    assert!(link.bytes_sent(0) > u64::from(LEN) * 5 / 4, "go-back-N resends more than was lost");
    link.set_loss(1.0);
    let started = Instant::now();
    assert_eq!(a.run(a.write(b.endpoint(), 8)), IBV_WC_RETRY_EXC_ERR);
    assert!(started.elapsed() >= 8 * Duration::from_nanos(4096 << SHORT_RETRIES.timeout));
}

#[test]
fn a_long_round_trip_delays_the_completion_and_may_outlast_the_retries() {
    let rig = leaf_spine(1);
    rig.fabric.spines().for_each(|spine| spine.set_delay(Duration::from_millis(30)));
    let ((a, b), started) = (labelled_pair([1, 1], LONG_RETRIES), Instant::now());
    assert_eq!(a.run(a.write(b.endpoint(), 8)), IBV_WC_SUCCESS);
    assert!(started.elapsed() >= Duration::from_millis(60));
    rig.fabric.spines().for_each(|spine| spine.set_delay(Duration::from_secs(3600)));
    let (a, b) = labelled_pair([1, 1], SHORT_RETRIES);
    assert_eq!(a.run(a.write(b.endpoint(), 8)), IBV_WC_RETRY_EXC_ERR);
}

#[test]
fn a_pause_loses_nothing() {
    let rig = leaf_spine(1);
    let (a, b) = labelled_pair([1, 1], LONG_RETRIES);
    rig.fabric.link("soft1").set_paused(true);
    a.post(&[a.write(b.endpoint(), 8)]).unwrap();
    assert!(a.stays_quiet() && b.count_of(1) == 0);
    rig.fabric.set_paused(false);
    assert_eq!((a.wait().status, b.count_of(1)), (IBV_WC_SUCCESS, 8));
}

#[test]
fn a_bond_hashes_labels_and_deals_the_other_qps() {
    let rig =
        Rig::new(Topology::roce(2).port(0, |port| port.bond_members = vec!["eth0".into(), "eth1".into()]));
    let link = rig.fabric.link("soft0");
    link.set_rate(Some(1 << 30));
    link.set_bond_order(&[1, 1, 0]);
    let member = |label| {
        let (a, b) = labelled_pair([label, 0], LONG_RETRIES);
        assert_eq!(a.run(a.write(b.endpoint(), 100)), IBV_WC_SUCCESS);
        info(&rig, a).bond_member
    };
    assert_eq!([0; 4].map(member), [1, 1, 0, 1]);
    // The hash drops its lowest bit, so the label's second bit decides.
    assert_eq!([4, 5, 6, 7].map(member), [1, 1, 0, 0]);
    assert_eq!([0, 1].map(|member| link.bytes_sent(member)), [300, 500]);
}

#[test]
fn error_counters_show_in_sysfs() {
    let rig = Rig::infiniband();
    (0..2).for_each(|_| rig.fabric.link("soft1").raise_counter(ErrorCounter::LinkDowned, 3));
    let folder = rig.fabric.sysfs().join("class/infiniband/soft1/ports/1/counters");
    let counts =
        ["symbol_error", "link_downed"].map(|name| std::fs::read_to_string(folder.join(name)).unwrap());
    assert_eq!(counts, ["0\n", "6\n"]);
}
