//! Which probes start when, and which results are believed.

use std::time::Duration;

use super::{DUE_AFTER, MTU, Search, TIMING, pair};
use crate::path::Rail;
use crate::path::table::Lateness::{BlockedCall, UnacknowledgedWrites};

const MOMENT: Duration = Duration::from_millis(1);

#[test]
fn a_remembered_result_costs_later_sessions_no_probe() {
    let mut search = Search::new(4, &[0], &[0]);
    let rails = search.settle(|(sender, _)| sender != 0);
    search.now += Duration::from_secs(3600);
    assert_eq!((search.launch(), search.rails()), (vec![], rails));
}

#[test]
fn a_change_of_either_nic_voids_a_result() {
    let mut search = Search::new(2, &[0], &[0]);
    search.settle(|_| true);
    search.sender.inventory.nics[0].revision += 1;
    search.settle(|_| true);
    search.receiver.inventory.nics[0].revision += 1;
    search.settle(|_| true);
    search.receiver.inventory.nics[1].revision += 1;
    search.settle(|_| true);
    assert_eq!(search.probed, [(0, 0); 3]);
}

#[test]
fn a_result_from_before_the_fault_proves_nothing() {
    let mut search = Search::new(2, &[0], &[0]);
    search.settle(|_| true);
    search.now += MOMENT;
    search.ignore_probes_before = Some(search.now);
    assert_eq!(search.rails(), []);
    assert_eq!(search.settle(|_| true), [(0, 0)]);
}

#[test]
fn standbys_start_only_once_primary_is_late_and_then_in_growing_batches() {
    let mut search = Search::new(8, &[0], &[0]);
    let mut batches = Vec::new();
    for _ in 0..8 {
        batches.push(search.launch().len());
        assert_eq!(search.launch(), [], "probes that are running are not started again");
        search.now += DUE_AFTER;
    }
    assert_eq!(batches, [1, 2, 4, 4, 4, 1, 0, 0]);
}

#[test]
fn a_standby_that_passed_waits_for_the_verdict_on_primary() {
    for primary_passes in [true, false] {
        let mut search = Search::new(2, &[0], &[0]);
        search.launch();
        search.now += DUE_AFTER;
        let standby = search.launch()[0];
        search.finish(standby, true);
        search.now += DUE_AFTER;
        assert_eq!(search.rails(), []);
        search.finish((0, 0), primary_passes);
        assert_eq!(search.rails(), [if primary_passes { (0, 0) } else { standby }]);
    }
}

#[test]
fn a_probe_of_primary_that_never_returns_is_given_up_and_sooner_once_traffic_waits() {
    for (has_run, lateness, waits_ms) in
        [(true, BlockedCall, 400), (true, UnacknowledgedWrites, 1000), (false, BlockedCall, 5000)]
    {
        let mut search = Search::new(2, &[0], &[0]);
        (search.lateness, search.table.pass_time) = (lateness, Duration::from_millis(100));
        search.current.extend(has_run.then_some(Rail {
            pair: pair((0, 0)),
            gids: Default::default(),
            mtu: MTU,
        }));
        search.launch();
        search.now += DUE_AFTER;
        let standby = search.launch()[0];
        search.finish(standby, true);
        search.now += Duration::from_millis(waits_ms) - MOMENT;
        assert_eq!(search.rails(), []);
        search.now += MOMENT;
        assert_eq!(search.rails(), [standby]);
    }
}

#[test]
fn a_lesser_standby_waits_for_a_better_one_only_until_that_is_late() {
    let mut search = Search::new(2, &[0], &[0]);
    search.finish((0, 0), false);
    let [_, lesser] = search.launch()[..] else { panic!("{:?}", search.probed) };
    search.finish(lesser, true);
    assert_eq!(search.rails(), []);
    search.now += DUE_AFTER;
    assert_eq!(search.rails(), [lesser]);
}

#[test]
fn the_present_path_is_probed_at_once_beside_primary() {
    let mut search = Search::new(4, &[0], &[0]);
    search.current = vec![Rail { pair: pair((3, 3)), gids: Default::default(), mtu: MTU }];
    assert_eq!(search.launch(), [(0, 0), (3, 3)]);
}

#[test]
fn with_no_path_primary_is_retried_often_and_the_others_seldom() {
    let mut search = Search::new(2, &[0], &[0]);
    search.settle(|_| false);
    search.probed.clear();
    for _ in 0..3000 {
        search.now += MOMENT;
        assert_eq!(search.settle(|_| false), []);
    }
    let tries = |wanted| search.probed.iter().filter(|&&probe| probe == wanted).count();
    assert_eq!([(0, 0), (0, 1), (1, 0), (1, 1)].map(tries), [30, 2, 2, 2]);
    search.now += Duration::from_secs(2);
    assert_eq!(search.settle(|probe| probe == (1, 1)), [(1, 1)]);
}

#[test]
fn retries_are_bounded_and_reach_every_pair_in_turn() {
    let mut search = Search::new(8, &[0], &[0]);
    search.settle(|_| false);
    search.probed.clear();
    for _ in 0..5 {
        search.now += Duration::from_secs(2);
        let probes = search.launch();
        assert_eq!((probes.len(), probes[0], search.launch()), (16, (0, 0), vec![]));
        probes.into_iter().for_each(|probe| search.finish(probe, false));
    }
    search.probed.sort();
    search.probed.dedup();
    assert_eq!(search.probed.len(), 64);
}

#[test]
fn a_slower_pair_waits_longer_for_a_late_one() {
    for (speed, waits) in [(400_000, Duration::ZERO), (25_000, TIMING.late_grace_preferred)] {
        let mut search = Search::new(3, &[0], &[0]);
        search.sender.inventory.nics[2].speed = speed;
        search.sender.unplug(0);
        search.receiver.allowed = [0].into_iter().collect();
        assert_eq!(search.launch(), [(1, 0)]);
        search.finish((2, 0), true);
        search.now += DUE_AFTER + waits - MOMENT;
        assert_eq!(search.rails(), []);
        search.now += MOMENT;
        assert_eq!(search.rails(), [(2, 0)]);
    }
}
