//! The order of jobs, and the limits on them.

use std::collections::HashSet;
use std::time::Instant;

use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use crate::path::Priority::{self, Background, Connect, Failover};
use crate::recovery::queue::{JobId, Queue, Rank, Share, Shares, Stage};
use crate::recovery::timers::JOB_BLOCKED_AFTER;

fn submit(queue: &mut Queue<u64>, number: u64, priority: Priority, shares: &[Share], since: Instant) {
    let rank = Rank { priority, stage: Stage::Beginning, since };
    queue.submit(JobId::Session(number), rank, Shares::from_slice(shares), number);
}

fn start_all(queue: &mut Queue<u64>, now: Instant) -> Vec<u64> {
    std::iter::from_fn(|| queue.pop(now)).map(|(_, number)| number).collect()
}

#[test]
fn a_waiting_job_gains_rank_and_a_running_one_runs_once_more_afterwards() {
    let (mut queue, now) = (Queue::default(), Instant::now());
    for (number, priority) in [(1, Background), (2, Connect), (3, Background), (3, Failover), (2, Background)]
    {
        submit(&mut queue, number, priority, &[], now);
    }
    assert_eq!(start_all(&mut queue, now), [3, 2, 1]);
    (0..2).for_each(|_| submit(&mut queue, 1, Failover, &[], now));
    assert!(start_all(&mut queue, now).is_empty());
    (1..=3).for_each(|number| queue.finish(JobId::Session(number)));
    assert_eq!(start_all(&mut queue, now), [1]);
}

#[test]
fn background_work_leaves_room_and_blocked_jobs_make_room() {
    let (mut queue, now) = (Queue::default(), Instant::now());
    (0..100).for_each(|number| submit(&mut queue, number, Background, &[Share::Nic(number as u8)], now));
    assert_eq!(start_all(&mut queue, now).len(), 12);
    (100..200).for_each(|number| submit(&mut queue, number, Failover, &[], now));
    assert_eq!(start_all(&mut queue, now), [100, 101, 102, 103]);
    assert_eq!(queue.next_start(now), Some(now + JOB_BLOCKED_AFTER));
    assert_eq!(start_all(&mut queue, now + JOB_BLOCKED_AFTER).len(), 4);
}

#[test]
fn a_job_is_blocked_by_its_own_call_or_by_blocked_holders_and_not_by_a_long_queue() {
    let (mut queue, now) = (Queue::default(), Instant::now());
    (0..20).for_each(|number| submit(&mut queue, number, Failover, &[Share::Nic(0)], now));
    (20..100).for_each(|number| submit(&mut queue, number, Failover, &[Share::Nic(1)], now));
    let is_blocked = |queue: &Queue<u64>, ticks: u32| {
        let then = now + ticks * JOB_BLOCKED_AFTER;
        [0, 19, 99].map(|number| queue.is_blocked(JobId::Session(number), JOB_BLOCKED_AFTER, then))
    };
    start_all(&mut queue, now);
    assert_eq!([is_blocked(&queue, 0), is_blocked(&queue, 1)], [[false; 3], [true, true, false]]);
}

#[test]
fn the_backlog_of_a_slow_nic_leaves_room_for_another() {
    let (mut queue, now) = (Queue::default(), Instant::now());
    (0..100).for_each(|number| submit(&mut queue, number, Failover, &[Share::Nic(0)], now));
    submit(&mut queue, 100, Failover, &[Share::Nic(1)], now);
    assert_eq!(start_all(&mut queue, now).last(), Some(&100));
}

#[test]
fn no_job_is_lost_or_runs_twice_at_once_and_no_share_is_overdrawn() {
    let priority = prop::sample::select(vec![Failover, Connect, Background]);
    let step = (0..4u8, 0..60u64, priority, prop::sample::subsequence(vec![0u8, 1, 2], 0..3));
    let check = |steps: Vec<(u8, u64, Priority, Vec<u8>)>| {
        let (mut queue, mut now) = (Queue::default(), Instant::now());
        let (mut owed, mut running) = (HashSet::new(), Vec::<u64>::new());
        let finishes = std::iter::repeat_n((0, 0, Failover, Vec::new()), 200);
        for (kind, number, priority, nics) in steps.into_iter().chain(finishes) {
            let shares: Shares = nics.into_iter().map(Share::Cleanup).collect();
            let index = number as usize % running.len().max(1);
            match kind {
                0 if !running.is_empty() => queue.finish(JobId::Session(running.remove(index))),
                1 if !running.is_empty() => {
                    if !queue.acquire(JobId::Session(running[index]), shares, priority, now) {
                        submit(&mut queue, running[index], priority, &[], now);
                        owed.insert(running[index]);
                        queue.finish(JobId::Session(running.remove(index)));
                    }
                }
                0 | 1 => {}
                _ => {
                    submit(&mut queue, number, priority, &shares, now);
                    owed.insert(number);
                }
            }
            now += JOB_BLOCKED_AFTER / 2;
            for number in start_all(&mut queue, now) {
                prop_assert!(owed.remove(&number) && !running.contains(&number));
                running.push(number);
            }
            prop_assert!((0..3).all(|nic| queue.holder_count(Share::Cleanup(nic)) <= 6));
        }
        prop_assert!(owed.is_empty() && running.is_empty() && queue.waiting() == 0, "{owed:?}");
        Ok(())
    };
    TestRunner::deterministic().run(&prop::collection::vec(step, 1..300), check).unwrap();
}
