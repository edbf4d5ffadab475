//! How sessions share standbys that are equally good.

use super::{DUE_AFTER, Search};

/// NIC 0 is dead at the sender, at the receiver, or at both.
fn with_dead_nic(at_sender: bool, at_receiver: bool, width: usize) -> Search {
    let mut search = Search::on_hgx(0, 0);
    search.width = Some(width);
    for (host, is_dead) in [(&mut search.sender, at_sender), (&mut search.receiver, at_receiver)] {
        if is_dead {
            host.unplug(0);
        }
    }
    search
}

#[test]
fn a_stripe_takes_every_fast_nic_of_both_numa_nodes_and_the_healthy_end_stays() {
    for (at_sender, at_receiver) in [(true, false), (false, true), (true, true)] {
        let mut search = with_dead_nic(at_sender, at_receiver, 8);
        let expected: Vec<_> =
            (1..8).map(|nic| (nic * u8::from(at_sender), nic * u8::from(at_receiver))).collect();
        assert_eq!(search.settle(|_| true), expected);
        assert_eq!(search.probed, expected);
    }
}

#[test]
fn sessions_on_one_standby_each_take_the_one_that_their_seed_says_with_one_probe() {
    let mut search = with_dead_nic(true, false, 1);
    for seed in 0..21 {
        search.seed = seed;
        assert_eq!(search.settle(|_| true), [(1 + seed as u8 % 7, 0)]);
    }
    assert_eq!(search.probed.len(), 7);
}

#[test]
fn a_dead_standby_is_left_out_wherever_it_comes_in_the_order() {
    for seed in 0..7 {
        let mut search = with_dead_nic(true, false, 8);
        search.seed = seed;
        let mut rails = search.settle(|(sender, _)| sender != 3);
        rails.sort();
        assert_eq!(rails, [1, 2, 4, 5, 6, 7].map(|nic| (nic, 0)));
    }
}

#[test]
fn the_width_is_asked_for_only_when_several_standbys_would_do() {
    let mut search = with_dead_nic(true, false, 8);
    search.width = None;
    assert!(!search.decide().needs_width);
    assert_eq!(search.settle(|_| true), []);
    assert!(search.decide().needs_width);

    let mut twins = Search::new(8, &[0], &[0]);
    twins.width = None;
    twins.sender.unplug(0);
    assert_eq!(twins.settle(|_| true), [(1, 0)]);
}

#[test]
fn a_path_that_passes_is_kept_as_it_is_and_a_stripe_outlives_a_rail() {
    for width in [1, 8] {
        let mut search = with_dead_nic(true, false, width);
        search.seed = 3;
        let rails = search.settle(|_| true);
        search.current = search.decide().rails;
        (search.now, search.width, search.seed) = (search.now + DUE_AFTER, None, 5);
        search.ignore_probes_before = Some(search.now);
        assert_eq!(search.settle(|_| true), rails);

        (search.now, search.width) = (search.now + DUE_AFTER, Some(8));
        search.ignore_probes_before = Some(search.now);
        let rest = search.settle(|pair| pair != rails[0]);
        assert!(rest.len() == 6 && !rest.contains(&rails[0]), "{rest:?}");
    }
}
