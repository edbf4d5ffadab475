//! Notices, and what a receiver makes of notices and reports that no sound sender would send.

use proptest::collection::vec;
use proptest::prelude::*;

use super::for_all;
use super::scenario::EpochParams;
use crate::error::{Kind, Result};
use crate::handle::Handle;
use crate::transfer::imm_data::ImmData;
use crate::transfer::memory::Buffer;
use crate::transfer::receiver::{Receiver, Target};
use crate::transfer::{Delivered, LINE, MAX_GROUP, MAX_MESSAGE, QpLayout, WINDOW, slot_of};

const CAPACITY: u32 = 1000;

/// A receiver on two rails, with a receive of each of these counts.
fn receiver_of(counts: &[usize]) -> (Receiver, Vec<Handle>) {
    let mut receiver = Receiver::new(0);
    receiver.resume(EpochParams::on_rails(2).layout, WINDOW);
    let target = Target { buffer: Buffer { len: CAPACITY, ..Buffer::default() }, ..Target::default() };
    let handles = counts.iter().map(|&count| receiver.receive(count, |_| Ok(target)).unwrap()).collect();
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

#[test]
fn a_notice_carries_its_slot_and_any_size() {
    let most_lines = MAX_MESSAGE as u32 / LINE;
    let lines = prop_oneof![Just(0), Just(most_lines), 0..most_lines];
    for_all(500, (any::<(u64, bool, u32)>(), lines), |((sequence, striped, last_write), lines)| {
        let notice = ImmData::new(sequence, striped, lines * LINE);
        assert_eq!((notice.slot(), notice.is_striped()), (slot_of(sequence), striped));
        assert_eq!(notice.part_size(last_write), u64::from(lines * LINE) + u64::from(last_write));
    });
}

#[test]
fn a_notice_that_no_receive_awaits_is_an_error() {
    let (mut receiver, _) = receiver_of(&[1]);
    receiver.on_notice(ImmData::new(0, false, 0), 1).unwrap();
    for (sequence, striped) in [(0, false), (0, true), (1, false), (1, true)] {
        assert_violation(receiver.on_notice(ImmData::new(sequence, striped, 0), 1), "no receive is open");
    }
}

#[test]
fn a_message_longer_than_its_receive_is_an_error_however_it_is_told() {
    let (mut receiver, _) = receiver_of(&[4]);
    assert_violation(receiver.on_notice(ImmData::new(0, false, 0), CAPACITY + 1), "longer");
    assert_violation(receiver.on_notice(ImmData::new(1, false, 8 * LINE), 0), "longer");
    // In 32 bits these parts would add up to 1.
    receiver.on_notice(ImmData::new(2, true, LINE), u32::MAX - LINE + 1).unwrap();
    assert_violation(receiver.on_notice(ImmData::new(2, true, 0), 1), "longer");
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
    receiver.on_notice(ImmData::new(1, false, 0), 7).unwrap();
    receiver.settle(&report(&[(1, 9), (0, 5), (0, 6)])).unwrap();
    let sizes: Vec<_> =
        receiver.request(handles[0]).unwrap().targets().iter().map(|target| target.size).collect();
    assert_eq!(sizes, [5, 7]);
}

#[test]
fn any_notices_and_reports_give_an_error_or_a_size_that_fits() {
    let size = || prop_oneof![0..2 * CAPACITY, any::<u32>()];
    let notice = (prop_oneof![3 => 0..2048u32, 1 => any::<u32>()], size());
    let seen = vec((prop_oneof![3 => 0..100u64, 1 => any::<u64>()], size()), 0..2);
    let cases = (vec(1..=MAX_GROUP, 0..20), vec((notice, any::<u64>(), seen), 0..100));
    for_all(500, cases, |(counts, nonsense)| {
        let (mut receiver, handles) = receiver_of(&counts);
        for ((notice, last_write), all_below, also) in nonsense {
            let outcomes = [
                receiver.on_notice(ImmData(notice), last_write),
                receiver.settle(&Delivered { all_below, also }),
            ];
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
fn a_shape_without_lanes_or_with_too_many_is_invalid() {
    let is_valid =
        |(rails, qps_per_rail)| QpLayout { rails, qps_per_rail, ..QpLayout::SINGLE_LANE }.is_valid();
    assert!([(1, 1), (8, 16), (1, 128)].into_iter().all(is_valid));
    assert!(![(0, 1), (1, 0), (9, 1), (8, 17), (255, 255)].into_iter().any(is_valid));
}
