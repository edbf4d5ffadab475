//! Random runs, and small ones with a fault at every step.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::for_all;
use super::scenario::{EpochParams, Fault, Message, Workload, faults, params, receives};
use super::world::{RunStats, run};
use crate::transfer::{LINE, MAX_GROUP, MAX_REQUESTS, MAX_WRITE, QpLayout, WINDOW};

/// A test whose faults never made recovery do anything would pass for nothing.
fn assert_recovery_was_tried(runs: &[RunStats]) {
    assert!(runs.iter().any(|run| run.sends_settled > 0), "no acknowledgement was lost");
    assert!(runs.iter().any(|run| run.receives_settled > 0), "no immediate was lost");
    assert!(runs.iter().any(|run| run.replays > 0), "nothing was replayed");
    assert!(runs.iter().any(|run| run.late_writes > 0), "no write landed late");
}

fn random_runs(
    cases: u32,
    receives: impl Strategy<Value = Vec<Vec<Message>>>,
    epochs: impl Strategy<Value = Vec<EpochParams>>,
) -> Vec<RunStats> {
    let runs = RefCell::new(Vec::new());
    let depths = select(&[1, 2, 8, 40, MAX_REQUESTS][..]);
    for_all(
        cases,
        (receives, depths, epochs, any::<u64>(), faults()),
        |(receives, depth, params, seed, faults)| {
            let workload = Workload::new(&receives, depth);
            runs.borrow_mut().extend((0..4).map(|order| run(&workload, &params, seed ^ order, &faults)));
        },
    );
    assert_recovery_was_tried(&runs.borrow());
    runs.into_inner()
}

fn epochs_with_the_full_window() -> impl Strategy<Value = Vec<EpochParams>> {
    vec(params().prop_map(|params| EpochParams { window: WINDOW, ..params }), 1..5)
}

#[test]
fn short_messages_outlive_random_faults() {
    random_runs(1200, receives(1500, 1..40), epochs_with_the_full_window());
}

#[test]
fn striped_messages_outlive_random_faults() {
    random_runs(400, receives(100_000, 1..12), epochs_with_the_full_window());
}

#[test]
fn backlogs_deeper_than_the_window_outlive_random_faults() {
    random_runs(120, receives(300, 100..300), epochs_with_the_full_window());
}

#[test]
fn streams_whose_credits_go_in_batches_outlive_random_faults() {
    let singly =
        receives(300, 40..80).prop_map(|groups| groups.concat().into_iter().map(|only| vec![only]).collect());
    random_runs(120, singly, Just(vec![EpochParams::SINGLE_QP]));
}

#[test]
fn groups_that_go_as_runs_outlive_random_faults() {
    let on_one_rail = params().prop_map(|params| EpochParams {
        layout: QpLayout { rails: 1, ..params.layout },
        max_write: MAX_WRITE,
        ..params
    });
    let runs = random_runs(200, receives(1500, 10..40), vec(on_one_rail, 1..4));
    assert!(runs.iter().map(|run| run.group_runs).sum::<usize>() > runs.len(), "few groups went as runs");
}

#[test]
fn the_window_may_shrink_and_grow_between_epochs() {
    random_runs(400, receives(1500, 10..60), vec(params(), 2..5));
}

fn message(tag: i32, len: u32, capacity: u32) -> Message {
    Message { tag, len, capacity }
}

/// Adds each fault at each later step to `earlier`, until there are `count`.
fn strike_everywhere(
    attempt: &impl Fn(&[(usize, Fault)]) -> RunStats,
    earlier: &[(usize, Fault)],
    count: usize,
    runs: &mut Vec<RunStats>,
) {
    for fault in Fault::ALL {
        for gap in 0.. {
            let faults = [earlier, &[(gap, fault)]].concat();
            let stats = catch_unwind(AssertUnwindSafe(|| attempt(&faults)))
                .unwrap_or_else(|_| panic!("with the faults {faults:?}"));
            if stats.faults < faults.len() {
                break;
            }
            runs.push(stats);
            if faults.len() < count {
                strike_everywhere(attempt, &faults, count, runs);
            }
        }
    }
}

fn exhaust(workload: &Workload, params: &[EpochParams], seeds: u64, faults: usize) {
    let mut runs = Vec::new();
    for seed in 0..seeds {
        strike_everywhere(&|faults| run(workload, params, seed, faults), &[], faults, &mut runs);
    }
    assert_recovery_was_tried(&runs);
}

#[test]
fn groups_outlive_two_faults_at_any_steps() {
    let receives = [
        vec![message(1, 300, 300), message(0, 0, 64), message(1, 256, 130)],
        vec![message(2, 128, 512)],
        vec![message(0, 129, 129)],
    ];
    let narrow = EpochParams { max_write: LINE, ..EpochParams::on_rails(2) };
    exhaust(&Workload::new(&receives, 2), &[EpochParams::SINGLE_QP, narrow], 1, 2);
}

#[test]
fn stripes_outlive_two_faults_at_any_steps() {
    let receives = [vec![message(0, 16_400, 16_500)], vec![message(0, 200, 200)]];
    exhaust(
        &Workload::new(&receives, 2),
        &[EpochParams::on_rails(2), EpochParams::on_rails(2), EpochParams::SINGLE_QP],
        3,
        2,
    );
}

#[test]
fn a_ring_that_wraps_outlives_a_fault_at_any_step() {
    let group = |len| (0..len % MAX_GROUP + 1).map(|tag| message(tag as i32 % 3, 128, 128)).collect();
    let receives: Vec<_> = (0..WINDOW / 2).map(group).collect();
    let shallow = EpochParams { send_depth: MAX_GROUP, credit_depth: 4, ..EpochParams::on_rails(3) };
    exhaust(&Workload::new(&receives, 20), &[EpochParams::SINGLE_QP, shallow], 2, 1);
}

/// On three QPs, two messages that share a slot do not share a QP.
#[test]
fn an_acknowledgement_that_is_a_lap_late_hides_no_lost_immediate() {
    let workload = Workload::new(&vec![vec![message(0, 8, 8)]; 3 * WINDOW], MAX_REQUESTS);
    let params = [EpochParams {
        layout: QpLayout { qps_per_rail: 3, ..QpLayout::SINGLE_QP },
        ..EpochParams::SINGLE_QP
    }];
    let attempt = |seed: usize| {
        let faults = [(8, Fault::DelayAcknowledgements), (seed % 80, Fault::LoseImmediates)];
        run(&workload, &params, seed as u64, &faults)
    };
    assert_recovery_was_tried(&(0..1000).map(attempt).collect::<Vec<_>>());
}
