//! What the policy decides, and when.

use std::time::Duration;

use super::cluster::{Cluster, Fault, MS, PRIMARY, RECEIVER, SECOND, SENDER};
use super::fabric::{self, BadQps};
use crate::control::message::{ProbeKind, ProbeParams, ProbeTimers, QpInfo, SessionMsg};
use crate::error::{Cause, End, Error, Kind, error};
use crate::path::{Pair, Priority};
use crate::recovery::probe::MAX_ANSWERED_PROBES;
use crate::recovery::timers::{PROBE_LIFETIME, RESPONDER_EXTRA_HOLD};
use crate::recovery::{Event, Outcome, Report};

const HOLD: Duration = Duration::from_secs(20);
const SHORT_HOLD: &[(&str, &str)] = &[("NCCL_KEEL_HOLD_MSEC", "20000")];

fn is_on_standby(cluster: &Cluster) -> bool {
    cluster.path(0).is_some_and(|pair| pair != PRIMARY)
}

fn is_on_primary(cluster: &Cluster) -> bool {
    cluster.path(0) == Some(PRIMARY)
}

fn both_have_ended(cluster: &Cluster) -> bool {
    cluster.end(SENDER).ended.is_some() && cluster.end(RECEIVER).ended.is_some()
}

fn typed(error: &Error) -> (Cause, End) {
    (error.cause(), error.end())
}

#[test]
fn new_connections_share_one_probe() {
    let mut cluster = Cluster::new(&[]);
    (0..8).for_each(|_| cluster.connect());
    cluster.run_for(SECOND);
    assert!((0..8).all(|number| cluster.path(number) == Some(PRIMARY)));
    assert_eq!(cluster.ends().flat_map(|end| end.probes_of(PRIMARY)).count(), 1);
    assert_eq!(cluster.end(SENDER).states, ["Connecting", "Probing", "Rebuilding", "Running"]);
}

#[test]
fn a_cut_cable_takes_both_ends_through_every_state_and_a_repair_takes_them_back() {
    let mut cluster = Cluster::running(&[]);
    cluster.strike(Fault::CableCut(RECEIVER, 0));
    let took = cluster.run_until(HOLD, is_on_standby).unwrap();
    assert!(took > cluster.config.stall && took < cluster.config.stall + 2 * SECOND, "{took:?}");
    for host in [SENDER, RECEIVER] {
        assert_eq!(
            cluster.end(host).states[3..],
            ["Running", "Suspect", "Fencing", "Probing", "Rebuilding", "Running"]
        );
        assert_eq!(
            cluster.end(host).faults().into_iter().map(typed).collect::<Vec<_>>(),
            [(Cause::Stall, End::Path)]
        );
    }
    assert!(
        cluster.end(RECEIVER).faults()[0].to_string().contains("nic0@a"),
        "the sender's NIC has its host"
    );
    cluster.repair();
    assert!(cluster.run_until(HOLD, is_on_primary).unwrap() >= cluster.config.failback);
    assert_eq!((cluster.end(SENDER).epoch(), cluster.end(SENDER).faults().len()), (2, 1));
}

#[test]
fn a_port_that_goes_down_is_left_at_once_and_both_ends_know_whose_it_is() {
    for host in [SENDER, RECEIVER] {
        let mut cluster = Cluster::running(&[]);
        cluster.strike(Fault::PortDown(host, 0));
        cluster.run_until(50 * MS, is_on_standby).unwrap();
        assert_eq!(typed(cluster.end(host).faults()[0]), (Cause::PortDown, End::Local));
        assert_eq!(typed(cluster.end(1 - host).faults()[0]), (Cause::PortDown, End::Peer));
    }
}

#[test]
fn congestion_rebuilds_nothing_and_outlasts_the_hold() {
    let mut cluster = Cluster::running(SHORT_HOLD);
    cluster.fabric.congestion = Some(80 * MS);
    cluster.run_for(HOLD / 2);
    assert_eq!(cluster.end(SENDER).states.last(), Some(&"Suspect"));
    cluster.fabric.congestion = None;
    cluster.run_until(SECOND, is_on_primary).unwrap();
    assert!(cluster.end(SENDER).epoch() == 0 && cluster.end(SENDER).faults().is_empty());
}

#[test]
fn the_hold_ends_an_outage_at_both_ends_with_what_was_tried() {
    let mut cluster = Cluster::running(SHORT_HOLD);
    (0..2).for_each(|nic| cluster.strike(Fault::PortDown(RECEIVER, nic)));
    let took = cluster.run_until(2 * HOLD, both_have_ended).unwrap();
    assert!(took > HOLD && took < HOLD + RESPONDER_EXTRA_HOLD, "{took:?}");
    for error in [cluster.end(SENDER).error(), cluster.end(RECEIVER).error()] {
        assert_eq!((typed(error), error.kind()), ((Cause::HoldExpired, End::Path), Kind::Remote));
        assert!(
            error.to_string().contains("Tried: from a to b, [nic0 -> nic0, nic1 -> nic0: nic0 is down]"),
            "{error}"
        );
    }
}

#[test]
fn neither_waiting_for_a_stopped_peer_nor_being_stopped_uses_up_the_hold() {
    for host in [SENDER, RECEIVER] {
        let mut cluster = Cluster::running(SHORT_HOLD);
        cluster.strike(Fault::Stop(1 - host));
        cluster.strike(Fault::PortDown(host, 0));
        cluster.run_for(5 * HOLD);
        cluster.repair();
        cluster.run_until(SECOND, |cluster| cluster.path(0).is_some()).unwrap();

        (0..2).for_each(|nic| cluster.strike(Fault::PortDown(host, nic)));
        cluster.run_for(SECOND);
        cluster.strike(Fault::Stop(SENDER));
        cluster.strike(Fault::Stop(RECEIVER));
        cluster.run_for(5 * HOLD);
        cluster.repair();
        cluster.run_until(SECOND, is_on_primary).unwrap();
    }
}

#[test]
fn a_receiver_that_has_queued_for_longer_than_its_hold_outlives_a_moment_without_answers() {
    let mut cluster = Cluster::running(SHORT_HOLD);
    cluster.processes[SENDER].threads_busy_until = Some(cluster.now + 2 * HOLD);
    cluster.strike(Fault::PortDown(SENDER, 0));
    cluster.run_for(HOLD + 5 * SECOND);
    cluster.strike(Fault::Stop(SENDER));
    cluster.run_for(2 * SECOND);
    cluster.repair();
    cluster.run_until(HOLD, is_on_primary).unwrap();
}

#[test]
fn a_stall_outlasts_the_hold_while_the_probe_of_a_standby_waits_for_a_thread() {
    let mut cluster = Cluster::running(SHORT_HOLD);
    cluster.strike(Fault::CableCut(SENDER, 0));
    let has_written = |end: &super::end::End| end.probe_qps.values().any(|probe| probe.written_at.is_some());
    cluster.run_until(HOLD, |cluster| has_written(cluster.end(SENDER))).unwrap();
    cluster.processes[SENDER].threads_busy_until = Some(cluster.now + 2 * HOLD);
    assert!(cluster.run_until(3 * HOLD, is_on_standby).unwrap() > 2 * HOLD);
}

#[test]
fn a_probe_that_the_sender_does_not_finish_expires_and_counts_against_no_pair() {
    let mut cluster = Cluster::new(&[]);
    cluster.connect();
    cluster.run_until(SECOND, |cluster| !cluster.end(RECEIVER).probe_qps.is_empty()).unwrap();
    cluster.strike(Fault::Stop(SENDER));
    let kept = cluster.run_until(2 * PROBE_LIFETIME, |cluster| cluster.end(RECEIVER).probe_qps.is_empty());
    assert!(kept.is_some_and(|kept| kept.abs_diff(PROBE_LIFETIME) < 10 * MS), "{kept:?}");
    cluster.repair();
    cluster.run_until(SECOND, is_on_primary).unwrap();
    assert_eq!(cluster.end(SENDER).probes_of(PRIMARY), [None, Some(true)]);
}

#[test]
fn a_crowded_pool_delays_a_connect_but_fails_no_probe_and_starts_no_other() {
    for host in [SENDER, RECEIVER] {
        let mut cluster = Cluster::new(&[]);
        let crowded_for = 3 * cluster.config.probe_deadline.max(PROBE_LIFETIME) + SECOND;
        cluster.processes[host].threads_busy_until = Some(cluster.now + crowded_for);
        cluster.connect();
        assert!(cluster.run_until(crowded_for + SECOND, is_on_primary).unwrap() > crowded_for);
        assert_eq!(cluster.end(SENDER).probes_of(PRIMARY), [Some(true)]);
        assert_eq!(cluster.processes[SENDER].counts.probes, 1);
    }
}

#[test]
fn a_slow_first_probe_starts_no_other() {
    let mut cluster = Cluster::new(&[]);
    cluster.fabric.congestion = Some(600 * MS);
    cluster.connect();
    cluster.run_until(2 * SECOND, is_on_primary).unwrap();
    assert_eq!(cluster.processes[SENDER].counts.probes, 1);
}

#[test]
fn a_receiver_answers_a_bounded_number_of_probes() {
    let mut cluster = Cluster::running(&[]);
    for number in 100..300 {
        let from = QpInfo { address: fabric::address((SENDER, 0)), qpn: 0, psn: 0, ece: None };
        let params = ProbeParams {
            kind: ProbeKind::Plain,
            mtu: 4096,
            class: Default::default(),
            flow_label: 0,
            priority: Priority::Connect,
            timers: ProbeTimers { round_trip: 0, timeout: 0 },
        };
        let probe = SessionMsg::Probe { number, nic: 0, gid_index: 1, from, params };
        cluster.post((0, RECEIVER), Event::Message(probe));
    }
    cluster.run_for(SECOND);
    assert_eq!(cluster.end(RECEIVER).probe_qps.len(), MAX_ANSWERED_PROBES);
    cluster.run_for(PROBE_LIFETIME);
    assert!(cluster.end(RECEIVER).probe_qps.is_empty() && is_on_primary(&cluster));
}

#[test]
fn qps_that_fail_while_their_probes_pass_give_another_pair_its_turn() {
    for bad in [BadQps::Fail, BadQps::Stall] {
        let mut cluster = Cluster::running(&[]);
        cluster.fabric.bad_qps.insert(PRIMARY, bad);
        cluster.run_until(HOLD, is_on_standby).unwrap();
        assert_eq!(cluster.end(SENDER).epoch(), 2, "the same pair is tried once");
        // It looks repaired, so it is tried again, but ever more seldom.
        cluster.run_for(300 * SECOND);
        let epochs = cluster.end(SENDER).epoch();
        assert!(cluster.end(SENDER).ended.is_none() && (4..30).contains(&epochs), "{epochs}");
    }
}

#[test]
fn qps_that_fail_on_every_pair_while_probes_pass_end_in_an_error() {
    for bad in [BadQps::Fail, BadQps::Stall] {
        let mut cluster = Cluster::running(SHORT_HOLD);
        cluster.fabric.bad_qps =
            (0..4).map(|index| (Pair { sender: index / 2, receiver: index % 2 }, bad)).collect();
        let took = cluster.run_until(10 * HOLD, both_have_ended).unwrap();
        assert!(took > HOLD, "{took:?}");
        assert_eq!(typed(cluster.end(SENDER).error()), (Cause::HoldExpired, End::Path));
    }
}

#[test]
fn a_port_that_fails_on_the_way_back_costs_no_pause_and_doubles_the_next_delay() {
    for host in [SENDER, RECEIVER] {
        let mut cluster = Cluster::running(&[]);
        cluster.strike(Fault::PortDown(host, 0));
        cluster.run_for(SECOND);
        cluster.repair();
        let first = cluster
            .run_until(HOLD, |cluster| cluster.end(SENDER).states.last() == Some(&"Preparing"))
            .unwrap();
        cluster.reset_figures();
        cluster.strike(Fault::PortDown(host, 0));
        cluster.run_for(SECOND);
        assert!(is_on_standby(&cluster) && cluster.ends().all(|end| end.epoch() == 1 && end.next.is_none()));
        assert_eq!(cluster.connections[0].longest_pause, Duration::ZERO);
        cluster.repair();
        let second = cluster.run_until(HOLD, is_on_primary).unwrap();
        assert_eq!(
            (first.as_secs(), second.as_secs()),
            (cluster.config.failback.as_secs(), 2 * first.as_secs())
        );
    }
}

#[test]
fn a_failback_builds_its_qps_before_it_fences_however_long_that_takes() {
    for host in [SENDER, RECEIVER] {
        let mut cluster = Cluster::running(SHORT_HOLD);
        cluster.strike(Fault::PortDown(host, 0));
        cluster.run_for(SECOND);
        cluster.repair();
        cluster.reset_figures();
        let is_proven = |cluster: &Cluster| cluster.end(SENDER).probes_of(PRIMARY).len() == 3;
        cluster.run_until(HOLD, is_proven).unwrap();
        cluster.fabric.hung.insert((host, 0));
        assert!(cluster.run_until(10 * HOLD, is_on_primary).unwrap() > 2 * HOLD);
        assert!(cluster.connections[0].longest_pause < 5 * MS);
    }
}

#[test]
fn a_small_mtu_is_believed_only_the_second_time() {
    let mut cluster = Cluster::new(&[]);
    cluster.fabric.mtu = 1024;
    cluster.connect();
    cluster.run_until(SECOND, is_on_primary).unwrap();
    assert_eq!(cluster.end(SENDER).probes_of(PRIMARY), [Some(true)]);
    assert_eq!(cluster.processes[SENDER].counts.probes, 2);
    assert_eq!(cluster.end(RECEIVER).recovery.machine().rails()[0].mtu, 1024);
}

#[test]
fn a_connect_fails_with_its_true_cause() {
    let failure = |break_it: &dyn Fn(&mut Cluster)| {
        let mut cluster = Cluster::new(&[]);
        break_it(&mut cluster);
        cluster.connect();
        cluster.run_until(100 * SECOND, |cluster| cluster.end(SENDER).ended.is_some()).unwrap();
        assert!(!cluster.is_probed(PRIMARY), "other sessions would wait for its probe");
        typed(cluster.end(SENDER).error())
    };
    let no_cables =
        |cluster: &mut Cluster| (0..2).for_each(|nic| cluster.strike(Fault::CableCut(SENDER, nic)));
    assert_eq!(failure(&no_cables), (Cause::NoPath, End::Path));
    assert_eq!(failure(&|cluster| cluster.strike(Fault::Partition)), (Cause::TcpUnreachable, End::Path));
    for (host, end) in [(SENDER, End::Local), (RECEIVER, End::Peer)] {
        assert_eq!(
            failure(&|cluster| cluster.processes[host].fails_to_create_probe_qps = true),
            (Cause::System, end)
        );
    }
}

#[test]
fn with_recovery_off_a_fault_is_an_error_at_both_ends() {
    let mut cluster = Cluster::running(&[("NCCL_KEEL_RECOVERY", "0")]);
    cluster.strike(Fault::PortDown(RECEIVER, 0));
    cluster.run_until(10 * MS, both_have_ended).unwrap();
    assert_eq!(typed(cluster.end(RECEIVER).error()), (Cause::RecoveryDisabled, End::Local));
    assert_eq!(typed(cluster.end(SENDER).error()), (Cause::RecoveryDisabled, End::Peer));
}

#[test]
fn a_peer_that_took_this_end_for_dead_is_not_taken_for_dead_in_turn() {
    let mut cluster = Cluster::running(&[]);
    cluster.post((0, SENDER), Event::End(Outcome::Failed, error!(PeerDied, "b has exited")));
    cluster.run_until(10 * MS, both_have_ended).unwrap();
    assert_eq!(typed(cluster.end(RECEIVER).error()), (Cause::PeerFailed, End::Peer));
}

#[test]
fn a_drill_is_no_fault_and_both_ends_know_who_began_it() {
    for host in [SENDER, RECEIVER] {
        let mut cluster = Cluster::running(&[]);
        cluster.strike(Fault::Drill(host));
        cluster.run_for(SECOND);
        for (end, began_at) in [(cluster.end(host), End::Local), (cluster.end(1 - host), End::Peer)] {
            let reason = end.reports.iter().rev().find_map(|(_, report)| match report {
                Report::Outage { reason, .. } => Some(typed(reason)),
                _ => None,
            });
            assert_eq!((reason, end.epoch(), end.faults().len()), (Some((Cause::Drill, began_at)), 1, 0));
        }
    }
}
