use super::*;

#[test]
fn a_port_that_is_down_is_one_root_for_all_its_links() {
    let mut job = Job::waiting_ring(4, &[]);
    job.cut(1, 2);
    job.cut(2, 3);
    job.process(2).nics[0].is_up = false;
    let root = job.only_root(Kind::PathDown, &[2]);
    assert_eq!((&*root.summary, root.held_up.len()), ("nic0 on host2 (rank 2) is down", 4));
}

#[test]
fn a_peer_tells_of_the_dead_port_of_a_missing_host() {
    let mut job = Job::ring(4);
    let session = job.wait(1, "sender", 2, "path");
    (session.cause, session.end) = (Some(Cause::PortDown), Some(End::Peer));
    job.remove(2);
    job.only_root(Kind::PathDown, &[2]);
}

#[test]
fn silent_loss_is_put_down_to_the_link_or_to_the_port_that_links_share() {
    let mut job = Job::waiting_ring(4, &[]);
    // Only the sender knows at first.
    job.wait(1, "sender", 2, "path");
    job.only_root(Kind::PathDown, &[1, 2]);
    job.cut(2, 3);
    job.only_root(Kind::PathDown, &[2]);
}

#[test]
fn a_recovery_that_waits_for_a_stopped_peer_blames_the_peer() {
    let mut job = Job::ring(4);
    job.cut(1, 2);
    job.stop(2);
    job.only_root(Kind::Stopped, &[2]);
}

#[test]
fn a_slow_link_is_found_although_it_leaves_the_others_nearly_idle() {
    let mut job = Job::busy_ring(4, 0.1);
    job.set_rate(1, 2, FAST / 10, 1.0);
    assert!(job.only_root(Kind::SlowRail, &[1, 2]).summary.contains("10 times slower"));
    job.set_rate(2, 3, FAST / 10, 1.0);
    job.only_root(Kind::SlowRail, &[2]);
}

#[test]
fn a_slow_member_of_a_fused_device_is_named() {
    let mut job = Job::of(2);
    job.connect(0, 1);
    let (nic, peer_nic) = ("nic1".into(), "nic1".into());
    job.set_rate(0, 1, FAST, 0.001).rails.push(Rail {
        nic,
        peer_nic,
        busy_bytes_per_s: Some(FAST / 8),
        busy_share: 0.9,
    });
    assert!(job.only_root(Kind::SlowRail, &[0, 1]).ports.iter().all(|port| port.nic == "nic1"));
}

#[test]
fn a_rail_is_not_slow_for_being_idle_or_unlike_the_others() {
    let variants: [fn(&mut Job); 3] = [
        |job| job.end(1, "sender", 2).rails[0].busy_share = 0.3,
        |job| job.end(1, "sender", 2).counters.bytes = 1000 << 10,
        |job| {
            job.process(2).nics[0].speed_mbps = 40_000;
            job.set_rate(2, 3, FAST / 10, 1.0);
        },
    ];
    for vary in variants {
        let mut job = Job::busy_ring(8, 1.0);
        job.set_rate(1, 2, FAST / 10, 1.0);
        job.only_root(Kind::SlowRail, &[1, 2]);
        vary(&mut job);
        assert_eq!(job.roots(), []);
    }
}

#[test]
fn idle_connections_do_not_excuse_a_slow_port() {
    let mut job = Job::busy_ring(8, 0.2);
    job.set_rate(1, 2, FAST / 5, 1.0);
    for rank in 3..8 {
        job.connect(1, rank);
        job.set_rate(1, rank, FAST, 1e-6);
    }
    job.only_root(Kind::SlowRail, &[1, 2]);
}

#[test]
fn connections_that_share_a_port_are_not_slow() {
    let mut job = Job::of(30);
    for rank in 1..=8 {
        job.connect(rank, 0);
        job.set_rate(rank, 0, FAST / 8, 1.0);
    }
    for rank in 10..29 {
        job.connect(rank, rank + 1);
        job.set_rate(rank, rank + 1, FAST, 1.0);
    }
    assert_eq!(job.roots(), []);
}
