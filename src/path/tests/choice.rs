//! Which pairs a session ends up on, and what is said when there is none.

use super::{NO_ANSWER, Search, ends, pair};
use crate::path::planner::CANNOT_REACH_GPU;
use crate::path::{NicSet, Rail, warnings};
use crate::verbs::LinkLayer;

#[test]
fn a_working_primary_is_all_that_is_probed() {
    let mut search = Search::new(4, &[2], &[1]);
    assert_eq!(search.settle(|_| true), [(2, 1)]);
    assert_eq!(search.probed, [(2, 1)]);
}

#[test]
fn a_rail_has_the_mtu_that_passed() {
    let mut search = Search::new(1, &[0], &[0]);
    search.table.record(pair((0, 0)), (0, 0), Ok(1024), search.now);
    assert_eq!(search.decide().rails, [Rail { pair: pair((0, 0)), gids: Default::default(), mtu: 1024 }]);
}

#[test]
fn fused_members_pair_in_order_and_the_shorter_end_repeats() {
    assert_eq!(Search::new(4, &[0, 1], &[3, 2]).settle(|_| true), [(0, 3), (1, 2)]);
    assert_eq!(Search::new(4, &[0, 1, 2], &[2, 3]).settle(|_| true), [(0, 2), (1, 3), (2, 2)]);
    assert_eq!(Search::new(4, &[1], &[2, 3]).settle(|_| true), [(1, 2), (1, 3)]);
}

#[test]
fn the_nearest_standby_stands_in_and_the_healthy_end_stays() {
    let mut search = Search::new(4, &[2], &[2]);
    search.sender.unplug(2);
    assert_eq!(search.settle(|_| true), [(3, 2)]);
    assert_eq!(search.probed, [(3, 2)]);
}

#[test]
fn on_a_rail_only_fabric_both_ends_move() {
    let mut search = Search::new(8, &[4], &[4]);
    search.receiver.unplug(4);
    assert_eq!(search.settle(|(sender, receiver)| sender == receiver), [(5, 5)]);
}

#[test]
fn pairs_on_one_subnet_go_before_nearer_ones_behind_a_router() {
    let mut search = Search::new(4, &[0], &[0]);
    search.sender.set_subnets(&[0, 9, 1, 3]);
    search.receiver.set_subnets(&[0, 1, 2, 3]);
    search.sender.unplug(0);
    assert_eq!(search.settle(|_| true), [(2, 1)]);
}

#[test]
fn a_receiver_stays_under_its_pcie_switch_if_a_router_lets_it_and_that_is_tried_beside_the_rest() {
    for (is_routed, expected) in [(true, (1, 0)), (false, (1, 1))] {
        let mut search = Search::on_hgx(0, 0);
        for host in [&mut search.sender, &mut search.receiver] {
            host.set_subnets(&[0, 1, 2, 3, 4, 5, 6, 7, 8]);
        }
        search.sender.unplug(0);
        assert_eq!(search.decide().probe.into_iter().map(ends).collect::<Vec<_>>(), [(1, 0), (1, 1)]);
        assert_eq!(search.settle(|(sender, receiver)| is_routed || sender == receiver), [expected]);
    }
}

#[test]
fn a_receiver_takes_a_near_nic_before_its_sender_does() {
    let mut search = Search::new(4, &[0], &[0]);
    assert_eq!(search.settle(|pair| [(1, 2), (2, 1)].contains(&pair)), [(2, 1)]);
}

/// Each rail's NIC has a /31, and the front-end NICs share a /24.
fn on_routed_rails() -> Search {
    let mut search = Search::on_hgx(0, 0);
    for (number, host) in [&mut search.sender, &mut search.receiver].into_iter().enumerate() {
        for nic in 0..8 {
            let address = host.address(nic);
            (address.gid[13], address.prefix_len) = (1 + number as u8, Some(31));
        }
    }
    search.sender.unplug(0);
    search
}

#[test]
fn a_fast_pair_behind_a_router_goes_before_a_slow_one_on_one_subnet() {
    let mut search = on_routed_rails();
    assert_eq!((search.settle(|_| true), &search.probed[..]), (vec![(1, 0)], &[(1, 0)][..]));
    assert!(warnings::of_rails(&search.planner(), &search.decide().rails, false).is_empty());
    assert_eq!(on_routed_rails().settle(|pair| [(6, 6), (8, 8)].contains(&pair)), [(6, 6)]);
}

#[test]
fn a_slower_path_is_the_last_resort_and_its_warning_says_how_much_slower() {
    let mut search = on_routed_rails();
    assert_eq!(search.settle(|pair| pair == (8, 8)), [(8, 8)]);
    search.current = search.decide().rails;
    let [warning] = &warnings::of_rails(&search.planner(), &search.current, false)[..] else { panic!() };
    assert!(warning.text.contains("is 16 times slower") && warning.text.contains("25 Gbit/s, not 400"));
    assert_eq!(search.planner().faster_standbys(&search.table).len(), 7 * 8);
}

#[test]
fn speed_goes_before_distance_up_to_that_of_the_nics_that_nccl_chose() {
    for (chosen, expected) in [(400_000, (2, 0)), (200_000, (1, 0))] {
        let mut search = Search::new(4, &[0], &[0]);
        search.sender.inventory.nics[0].speed = chosen;
        search.sender.inventory.nics[1].speed = 200_000;
        search.sender.unplug(0);
        assert_eq!(search.settle(|_| true), [expected]);
    }
}

#[test]
fn across_rails_that_do_not_meet_the_sender_takes_the_receivers_rail() {
    for (sender, receiver) in (0..8).flat_map(|sender| (0..8).map(move |receiver| (sender, receiver))) {
        for is_unplugged in [false, true] {
            let mut search = Search::on_hgx(sender, receiver);
            (search.width, search.seed) = (Some(8), (sender + 3 * receiver).into());
            if is_unplugged && sender != receiver {
                search.sender.unplug(sender.into());
            }
            assert_eq!(search.settle(|(sender, receiver)| sender == receiver), [(receiver, receiver)]);
            assert!(search.probed.len() <= if is_unplugged { 12 } else { 3 }, "{:?}", search.probed);
        }
    }
}

#[test]
fn rails_are_told_by_pci_order_on_a_host_that_began_with_a_port_down() {
    let mut search = Search::on_hgx(3, 3);
    // The first NIC was down, and so is numbered last.
    (0..9).for_each(|nic| search.sender.inventory.nics[nic].pci_order = (nic as u8 + 1) % 9);
    assert_eq!(search.settle(|(sender, receiver)| sender + 1 == receiver), [(2, 3)]);
    assert!(search.probed.len() <= 3, "{:?}", search.probed);
}

#[test]
fn subnet_aware_routing_chooses_the_primary_pair_by_prefix() {
    let mut search = Search::new(4, &[0], &[0]);
    search.sender.set_subnets(&[1, 7, 7, 3]);
    search.receiver.set_subnets(&[7]);
    let mut primary = |prefix| {
        search.subnet_prefix = prefix;
        ends(search.planner().primary_pairs()[0])
    };
    assert_eq!([None, Some(24), Some(16)].map(&mut primary), [(0, 0), (1, 0), (0, 0)]);
}

#[test]
fn members_that_are_cabled_crosswise_all_carry_traffic() {
    let mut search = Search::new(4, &[0, 1], &[0, 1]);
    assert_eq!(search.settle(|(sender, receiver)| sender != receiver), [(0, 1), (1, 0)]);
}

#[test]
fn a_fused_device_that_loses_a_member_runs_on_the_rest() {
    let mut search = Search::new(4, &[0, 1], &[0, 1]);
    search.sender.unplug(0);
    assert_eq!(search.settle(|_| true), [(1, 1)]);
}

#[test]
fn unlike_link_layers_are_never_probed() {
    let mut search = Search::new(2, &[0], &[0]);
    search.receiver.address(0).link_layer = LinkLayer::InfiniBand;
    assert_eq!(search.settle(|_| false), []);
    search.probed.sort();
    assert_eq!(search.probed, [(0, 1), (1, 1)]);
    assert!(
        search
            .planner()
            .explain(&search.table)
            .starts_with("from a to b, [a0 -> b0, a1 -> b0: one is InfiniBand")
    );
}

#[test]
fn nics_that_cannot_reach_the_gpu_at_either_end_are_ruled_out_even_if_they_passed() {
    let far_only = |(sender, receiver)| sender > 1 && receiver > 1;
    for narrows_sender in [true, false] {
        let mut search = Search::new(4, &[0], &[0]);
        assert_eq!(search.settle(far_only), [(2, 2)]);
        let host = if narrows_sender { &mut search.sender } else { &mut search.receiver };
        host.allowed = [0, 1].into_iter().collect();
        assert_eq!(search.settle(far_only), []);
        assert!(search.planner().explain(&search.table).contains(CANNOT_REACH_GPU));
    }
}

#[test]
fn a_nic_set_holds_only_what_fits() {
    let set: NicSet = [0, 63, 64, 200].into_iter().collect();
    assert_eq!((0..=u8::MAX).filter(|&nic| set.contains(nic)).collect::<Vec<_>>(), [0, 63]);
}

#[test]
fn a_primary_that_the_peer_does_not_have_is_explained_and_passed_over() {
    let mut search = Search::new(1, &[0], &[200]);
    assert_eq!(search.settle(|_| true), [(0, 0)]);
    assert!(
        search
            .planner()
            .explain(&search.table)
            .starts_with("from a to b, [a0 -> an unknown NIC: the handle names")
    );
}

#[test]
fn the_explanation_starts_at_primary_and_groups_like_failures() {
    let mut search = Search::new(2, &[1], &[1]);
    search.sender.unplug(0);
    search.finish((1, 1), false);
    assert_eq!(
        search.planner().explain(&search.table),
        format!(
            "from a to b, [a1 -> b1: {NO_ANSWER}] [a1 -> b0: no result yet] [a0 -> b0, a0 -> b1: a0 is down]"
        )
    );
}

#[test]
fn the_explanation_of_a_large_host_is_cut_short() {
    let mut search = Search::new(8, &[0], &[0]);
    assert_eq!(search.settle(|_| false), []);
    let text = search.planner().explain(&search.table);
    assert_eq!(text.matches("->").count(), 12);
    assert!(text.ends_with(&format!("and 52 more: {NO_ANSWER}]")), "{text}");
}
