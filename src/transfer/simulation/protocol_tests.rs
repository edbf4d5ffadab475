//! Immediates, and what a receiver makes of immediates and reports that no sound sender would send.

use proptest::collection::vec;
use proptest::prelude::*;

use super::fabric::Fabric;
use super::for_all;
use super::scenario::EpochParams;
use crate::error::{Kind, Result};
use crate::handle::Handle;
use crate::transfer::imm_data::{Arrival, ImmData, MIN_LONG};
use crate::transfer::memory::{Buffer, Regions};
use crate::transfer::receiver::Receiver;
use crate::transfer::{Delivered, MAX_GROUP, MAX_MESSAGE, MAX_WRITE, QpLayout, WINDOW, slot_of};

const CAPACITY: u32 = 1000;

/// A receiver on two rails, with a receive of each of these counts.
fn receiver_of(counts: &[usize]) -> (Receiver, Vec<Handle>) {
    receiver_with_capacity(counts, CAPACITY)
}

fn receiver_with_capacity(counts: &[usize], len: u32) -> (Receiver, Vec<Handle>) {
    let (mut receiver, params) = (Receiver::new(0), EpochParams::on_rails(2));
    let (mut fabric, regions, buffer) =
        (Fabric::new(params), Regions::new(0), Buffer { len, ..Buffer::default() });
    receiver.resume(params.layout, WINDOW);
    let receive = |&count| {
        receiver
            .receive(Some(&mut fabric), &regions, (count, Default::default()), |_| Ok((buffer, 0)))
            .unwrap()
    };
    let handles = counts.iter().map(receive).collect();
    (receiver, handles)
}

fn report(also: &[(u64, u32)]) -> Delivered {
    Delivered { all_below: 0, also: also.to_vec() }
}

#[track_caller]
fn assert_violation(outcome: Result<()>, what: &str) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == Kind::Remote && error.to_string().contains(what), "{error}");
}

fn finish(receiver: &mut Receiver, open: Handle) -> Option<Vec<u32>> {
    let mut sizes = Vec::new();
    receiver.finish(open, |_, size| sizes.push(size)).then_some(sizes)
}

#[test]
fn immediates_alone_tell_any_size() {
    let size = || prop_oneof![0..MIN_LONG, MIN_LONG - 2..MIN_LONG + 2, 0..=MAX_MESSAGE as u32];
    for_all(500, (size(), size(), size()), |(whole, striped, cut)| {
        let (mut receiver, handles) = receiver_with_capacity(&[2], MAX_MESSAGE as u32);
        let cut = cut.min(striped);
        let parts = [
            (ImmData::new(0, 0), whole),
            (ImmData::new(1, 0).striped(), cut),
            (ImmData::new(1, 0).striped(), striped - cut),
        ];
        for (imm, size) in parts {
            if size >= MIN_LONG {
                receiver.on_imm(imm.prefix(size)).unwrap();
            }
            receiver.on_imm(imm.with_size(size)).unwrap();
        }
        assert_eq!(finish(&mut receiver, handles[0]), Some(vec![whole, striped]));
    });
}

#[test]
fn an_immediate_of_a_run_carries_its_slot_count_and_size() {
    for_all(
        500,
        (any::<u64>(), 2..=MAX_GROUP as u8, prop_oneof![0..MAX_WRITE, Just(MAX_WRITE)]),
        |(first, count, size)| {
            let imm = ImmData::run(first, count, size);
            assert_eq!((imm.slot(), imm.arrival()), (slot_of(first), Arrival::Run { count, size }));
        },
    );
}

#[test]
fn a_run_is_an_error_unless_it_is_a_whole_group_that_is_awaited_and_fits() {
    let (mut receiver, handles) = receiver_of(&[3, 3]);
    receiver.on_imm(ImmData::new(5, 1)).unwrap();
    for (first, count) in [(0, 2), (0, 4), (1, 3), (3, 3), (6, 2)] {
        assert_violation(receiver.on_imm(ImmData::run(first, count, 1)), "no receive is open");
    }
    assert_violation(receiver.on_imm(ImmData::run(0, 3, CAPACITY + 1)), "longer");
    assert_eq!(receiver.arrived(), 1);
    receiver.on_imm(ImmData::run(0, 3, CAPACITY)).unwrap();
    assert_eq!(finish(&mut receiver, handles[0]), Some(vec![CAPACITY; 3]));
}

#[test]
fn an_immediate_that_no_receive_awaits_is_an_error() {
    let (mut receiver, _) = receiver_of(&[1]);
    receiver.on_imm(ImmData::new(0, 1)).unwrap();
    for imm in [0, 1].map(|sequence| ImmData::new(sequence, 1)) {
        assert_violation(receiver.on_imm(imm), "no receive is open");
        assert_violation(receiver.on_imm(imm.striped()), "no receive is open");
    }
}

#[test]
fn a_message_longer_than_its_receive_is_an_error_however_it_is_told() {
    let (mut receiver, _) = receiver_of(&[4]);
    assert_violation(receiver.on_imm(ImmData::new(0, CAPACITY + 1)), "longer");
    receiver.on_imm(ImmData::new(1, 0).prefix(MIN_LONG)).unwrap();
    assert_violation(receiver.on_imm(ImmData::new(1, 0)), "longer");
    receiver.on_imm(ImmData::new(2, CAPACITY).striped()).unwrap();
    assert_violation(receiver.on_imm(ImmData::new(2, 1).striped()), "longer");
    assert_violation(receiver.settle(&report(&[(3, CAPACITY + 1)])), "longer");
    assert_eq!(receiver.arrived(), 0);
}

#[test]
fn a_report_of_a_message_beyond_the_window_is_an_error() {
    let (mut receiver, _) = receiver_of(&[MAX_GROUP; WINDOW / MAX_GROUP + 1]);
    for sequence in [WINDOW as u64, u64::MAX] {
        assert_violation(receiver.settle(&report(&[(sequence, 1)])), "never asked for");
    }
    assert_eq!(receiver.arrived(), 0);
}

#[test]
fn a_report_does_not_change_what_has_arrived() {
    let (mut receiver, handles) = receiver_of(&[2]);
    receiver.on_imm(ImmData::new(1, 7)).unwrap();
    receiver.settle(&report(&[(1, 9), (0, 5), (0, 6)])).unwrap();
    let sizes: Vec<_> =
        receiver.request(handles[0]).unwrap().targets().iter().map(|target| target.size).collect();
    assert_eq!(sizes, [5, 7]);
}

#[test]
fn any_immediates_and_reports_give_an_error_or_a_size_that_fits() {
    let size = || prop_oneof![0..2 * CAPACITY, any::<u32>()];
    let immediate = prop_oneof![3 => 0..(2 * CAPACITY) << 8, 1 => any::<u32>()];
    let seen = vec((prop_oneof![3 => 0..100u64, 1 => any::<u64>()], size()), 0..2);
    let cases = (vec(1..=MAX_GROUP, 0..20), vec((immediate, any::<u64>(), seen), 0..100));
    for_all(500, cases, |(counts, nonsense)| {
        let (mut receiver, handles) = receiver_of(&counts);
        for (immediate, all_below, also) in nonsense {
            let outcomes =
                [receiver.on_imm(ImmData(immediate)), receiver.settle(&Delivered { all_below, also })];
            outcomes
                .into_iter()
                .filter(Result::is_err)
                .for_each(|outcome| assert_violation(outcome, "protocol"));
        }
        assert!(receiver.arrived() <= counts.iter().sum::<usize>() as u64);
        for handle in handles {
            assert!(receiver.request(handle).unwrap().targets().iter().all(|target| target.size <= CAPACITY));
        }
    });
}

#[test]
fn a_layout_without_qps_or_with_too_many_is_invalid() {
    let is_valid = |(rails, qps_per_rail)| QpLayout { rails, qps_per_rail, ..QpLayout::SINGLE_QP }.is_valid();
    assert!([(1, 1), (8, 16), (1, 128)].into_iter().all(is_valid));
    assert!(![(0, 1), (1, 0), (9, 1), (8, 17), (255, 255)].into_iter().any(is_valid));
}
