//! Connections that share spines, with the real weights and choice of QPs, in virtual time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use super::rng::Rng;
use crate::transfer::balance::Balancer;
use crate::transfer::stripes::{Stripes, Turn};
use crate::transfer::{QpLayout, QpMask};

const QPS: usize = 4;
const MESSAGE: u32 = 256 << 10;
/// Of a spine, in bytes a microsecond.
const RATE: f64 = 100.0;
const TICK: u64 = 100_000;
const TICKS: u64 = 60;
/// The ticks before rates count.
const WARM_UP: u64 = 40;

struct Connection {
    spines: [usize; QPS],
    stripes: Stripes,
    balancer: Balancer,
    outstanding: [usize; QPS],
    /// The parts that each open message still has, oldest first.
    open: VecDeque<u8>,
    done: usize,
    ever_lagged: QpMask,
}

#[derive(Clone, Copy)]
struct Job {
    is_split: bool,
    is_balanced: bool,
    /// It posts this many messages at once, and waits for all. With 1 it keeps 8 in flight.
    burst: usize,
}

const STREAM: Job = Job { is_split: false, is_balanced: true, burst: 1 };

/// Each spine is one queue, with its rate as a part of [`RATE`]. Gives each connection's rate in those, and lagging QPs.
fn run(job: Job, rates: &[f64], routes: &[[usize; QPS]]) -> Vec<(f64, QpMask)> {
    let layout = QpLayout { qps_per_rail: QPS as u8, split_on_every_qp: job.is_split, ..QpLayout::SINGLE_QP };
    let connect = |&spines| {
        let mut balancer = Balancer::default();
        balancer.resume(layout, &[]);
        Connection {
            spines,
            stripes: Stripes::new(layout),
            balancer,
            outstanding: [0; QPS],
            open: VecDeque::new(),
            done: 0,
            ever_lagged: QpMask::NONE,
        }
    };
    let mut connections: Vec<_> = routes.iter().map(connect).collect();
    let (mut free_at, mut due) = (vec![0; rates.len()], BinaryHeap::new());
    let mut poll = |index: usize, it: &mut Connection, now: u64, due: &mut BinaryHeap<_>| {
        let depth = if job.burst == 1 { 8 } else { job.burst * usize::from(it.open.is_empty()) };
        while it.open.len() < depth {
            let message = it.done + it.open.len();
            it.open.push_back(it.stripes.parts(MESSAGE));
            it.stripes.choose_qps(|qp| it.outstanding[qp]);
            it.stripes.share(MESSAGE, Turn::Pass, |part| {
                let spine = it.spines[part.qp];
                free_at[spine] =
                    now.max(free_at[spine]) + 1 + (f64::from(part.len) / RATE / rates[spine]) as u64;
                it.outstanding[part.qp] += 1;
                due.push(Reverse((free_at[spine], index, part.qp, message)));
            });
        }
    };
    connections.iter_mut().enumerate().for_each(|(index, it)| poll(index, it, 0, &mut due));
    let mut at_warm_up = Vec::new();
    for tick in 1..=TICKS {
        while let Some(&Reverse((now, index, qp, message))) = due.peek().filter(|next| next.0.0 < tick * TICK)
        {
            due.pop();
            let it = &mut connections[index];
            it.outstanding[qp] -= 1;
            if it.balancer.wants_completions() {
                it.balancer.note_completion(qp, message as u64);
            }
            it.open[message - it.done] -= 1;
            while it.open.front() == Some(&0) {
                it.open.pop_front();
                it.done += 1;
            }
            poll(index, it, now, &mut due);
        }
        for it in connections.iter_mut().filter(|_| job.is_balanced) {
            it.balancer.tick(Duration::from_micros(TICK));
            it.stripes.weigh_qps(it.balancer.weights());
            it.ever_lagged = it.ever_lagged.union(it.balancer.lagging());
        }
        if tick == WARM_UP {
            at_warm_up = connections.iter().map(|it| it.done).collect();
        }
    }
    let rate =
        |messages: usize| messages as f64 * f64::from(MESSAGE) / ((TICKS - WARM_UP) * TICK) as f64 / RATE;
    connections.iter().zip(at_warm_up).map(|(it, before)| (rate(it.done - before), it.ever_lagged)).collect()
}

#[test]
fn weights_undo_most_of_what_collisions_cost_the_slowest_connection() {
    for is_split in [false, true] {
        let mean = |is_balanced| {
            let slowest = |seed| {
                let mut rng = Rng(seed);
                let routes = [(); 4].map(|()| [(); QPS].map(|()| rng.below(4)));
                let results = run(Job { is_split, is_balanced, ..STREAM }, &[1.0; 4], &routes);
                results.into_iter().map(|(rate, _)| rate).fold(f64::MAX, f64::min)
            };
            (0..16).map(slowest).sum::<f64>() / 16.0
        };
        let (even, weighted) = (mean(false), mean(true));
        assert!(even < 0.75 && weighted > even + 0.12, "{even} and {weighted}");
    }
}

#[test]
fn only_the_qp_on_a_far_slower_route_lags() {
    for is_split in [false, true] {
        let [(rate, lagging)] = run(Job { is_split, ..STREAM }, &[1.0, 1.0, 0.01, 1.0], &[[0, 1, 2, 3]])[..]
        else {
            panic!()
        };
        assert_eq!(lagging, QpMask::of([false, false, true]), "at {rate}");
        let [(rate, lagging)] = run(Job { is_split, ..STREAM }, &[1.0, 1.0, 0.7, 1.0], &[[0, 1, 2, 3]])[..]
        else {
            panic!()
        };
        assert!(lagging == QpMask::NONE && rate > 3.0, "{rate}");
    }
}

#[test]
fn a_few_late_messages_make_no_qp_lag_however_long_they_take() {
    let layout = QpLayout { qps_per_rail: 2, ..QpLayout::SINGLE_QP };
    let mut balancer = Balancer::default();
    balancer.resume(layout, &[1, 2]);
    let mut lags_after = |rounds: std::ops::Range<u64>| {
        for round in rounds {
            balancer.note_completion(0, 8 * round + 7);
            balancer.note_completion(1, 8 * round);
            balancer.tick(Duration::from_secs(1));
        }
        balancer.lagging()
    };
    assert_eq!([0..40, 40..100].map(&mut lags_after), [QpMask::NONE, QpMask::of([false, true])]);
}

#[test]
fn qps_that_share_one_queue_fill_it_and_none_lags_whatever_the_bursts() {
    for (is_split, burst) in [1, 2, 3, 4, 8].into_iter().flat_map(|burst| [(false, burst), (true, burst)]) {
        let [(rate, lagging)] = run(Job { is_split, burst, ..STREAM }, &[1.0], &[[0; QPS]])[..] else {
            panic!()
        };
        assert!(rate > 0.99 && lagging == QpMask::NONE, "{rate} in bursts of {burst}");
    }
}
