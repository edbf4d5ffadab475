//! Where messages are cut, and how well a sender fills rails of given speeds, in virtual time.

use std::collections::VecDeque;

use proptest::collection::vec;
use proptest::prelude::*;

use super::buffers::Buffers;
use super::fabric::empty_ring;
use super::for_all;
use super::scenario::{EpochParams, layouts};
use crate::transfer::credit::{Credit, Format, Ring};
use crate::transfer::imm_data::ImmData;
use crate::transfer::memory::Keys;
use crate::transfer::sender::{Extent, SendCookie, SendQueues, Sender, Write};
use crate::transfer::stripes::{Part, Stripes, Turn};
use crate::transfer::{LINE, MAX_MESSAGE, MAX_RAILS, QpLayout, WINDOW};

const POLL_EVERY_NS: u64 = 200;
const MESSAGES: u64 = 600;
const SIZES: [u32; 3] = [128 << 10, 1 << 20, 4 << 20];

#[test]
fn parts_cover_the_message_and_meet_on_lines() {
    let len = prop_oneof![0..100_000u32, 0..1u32 << 24, 0..=MAX_MESSAGE as u32, Just(MAX_MESSAGE as u32)];
    for_all(500, (layouts(), vec((len, any::<(u8, u32)>(), 0..40), 1..30)), |(layout, history)| {
        let (mut stripes, mut in_flight) = (Stripes::new(layout), [0u64; MAX_RAILS]);
        for (len, (rail, acknowledged), times_last) in history {
            let (mut qps, mut end, parts) = (Vec::new(), 0, stripes.parts(len));
            let take = |Part { qp, rail, len: part, is_stripe }| {
                assert!(end % LINE == 0, "a part begins at byte {end} of {len}");
                assert!(qp < layout.qps() && !qps.contains(&qp), "QP {qp} after {qps:?}");
                assert_eq!(rail, qp % usize::from(layout.rails));
                assert_eq!(is_stripe, parts > 1);
                qps.push(qp);
                end += part;
                in_flight[rail] += u64::from(part);
            };
            stripes.share(len, Turn::Pass, take);
            assert_eq!((end, qps.len()), (len, parts.into()));
            assert!(parts == 1 || parts == layout.parts_per_stripe());
            let rail = usize::from(rail % layout.rails);
            if layout.rails > 1 {
                let acknowledged = in_flight[rail].min(acknowledged.into());
                in_flight[rail] -= acknowledged;
                stripes.on_acknowledged(rail, acknowledged as u32);
            }
            (0..times_last).for_each(|_| stripes.on_finished_last(rail));
        }
    });
}

#[test]
fn a_single_rail_still_stripes_over_its_qps_after_petabytes() {
    let mut stripes =
        Stripes::new(QpLayout { qps_per_rail: 2, split_on_every_qp: true, ..QpLayout::SINGLE_QP });
    for _ in 0..(1 << 52) / MAX_MESSAGE + 2 {
        stripes.share(MAX_MESSAGE as u32, Turn::Pass, |part| assert!(part.len.abs_diff(1 << 30) <= LINE));
    }
}

struct Rail {
    bytes_per_ns: u64,
    busy_until: u64,
    carried: u64,
    completions: VecDeque<(u64, SendCookie)>,
}

/// A sender on rails that each carry one write after another, with a receiver that is never late.
struct Model {
    sender: Sender,
    queues: TimedRails,
    format: Format,
    sent: u64,
}

struct TimedRails {
    ring: Box<Ring>,
    rails: Vec<Rail>,
    now: u64,
}

impl SendQueues for TimedRails {
    fn ring(&self) -> &Ring {
        &self.ring
    }

    fn outstanding(&self, qp: usize) -> usize {
        self.rails[qp].completions.len()
    }

    fn room(&self, qp: usize) -> usize {
        WINDOW - self.rails[qp].completions.len()
    }

    fn post(&mut self, qp: usize, writes: impl IntoIterator<Item = Write>) {
        let rail = &mut self.rails[qp];
        for write in writes {
            rail.busy_until =
                rail.busy_until.max(self.now) + u64::from(write.extent.len).div_ceil(rail.bytes_per_ns);
            rail.carried += u64::from(write.extent.len);
            rail.completions.push_back((rail.busy_until, write.cookie()));
        }
    }

    fn gather(&mut self, _: usize, _: Extent) {
        unreachable!("there are no groups");
    }

    fn try_post_gathered(&mut self, _: usize, _: u8, _: ImmData, _: u8) -> bool {
        unreachable!("there are no groups");
    }

    fn fetch_credits(&mut self, _: std::ops::Range<usize>) {
        unreachable!("no credit is ever late");
    }
}

impl Model {
    fn new(speeds: &[u64]) -> Self {
        let (mut params, mut sender) = (EpochParams::on_rails(speeds.len() as u8), Sender::new(0));
        params.layout.seed = 0x5eed;
        sender.resume(params.layout, params.max_write);
        let rail =
            |&bytes_per_ns| Rail { bytes_per_ns, busy_until: 0, carried: 0, completions: VecDeque::new() };
        let queues = TimedRails { ring: empty_ring(), rails: speeds.iter().map(rail).collect(), now: 0 };
        Self { sender, queues, format: Format::of(&params.layout), sent: 0 }
    }

    /// Returns the fraction of the rails' summed speed that a stream reaches, learning included.
    fn stream(&mut self, size: u32, depth: usize) -> f64 {
        let Self { sender, queues, format, sent } = self;
        let (began, last, mut open) = (queues.now, *sent + MESSAGES, VecDeque::new());
        let mut sources = Buffers::new();
        let (_, buffer) = sources.open(0, size);
        while *sent < last || !open.is_empty() {
            while *sent < last && open.len() < depth {
                let credit = Credit { address: 1 << 40, capacity: size, tag: 0, first_key: 0, group_len: 1 };
                format.write(&queues.ring, *sent, &credit, &Keys::default());
                open.push_back(
                    sender
                        .send(queues, &sources.regions, (buffer, sources.regions.of(&buffer)), 0, |_, _| {})
                        .unwrap(),
                );
                *sent += 1;
            }
            let next = queues.rails.iter().filter_map(|rail| Some(rail.completions.front()?.0)).min();
            queues.now = next.unwrap().next_multiple_of(POLL_EVERY_NS);
            sender.begin_poll();
            for (index, rail) in queues.rails.iter_mut().enumerate() {
                let due = rail.completions.partition_point(|&(at, _)| at <= queues.now);
                for (_, cookie) in rail.completions.drain(..due) {
                    sender.on_acknowledged_by(index, cookie);
                }
            }
            sender.advance(queues, &sources.regions);
            while open.front().is_some_and(|&oldest| sender.finish(oldest).is_some()) {
                open.pop_front();
            }
        }
        let possible = (queues.now - began) * queues.rails.iter().map(|rail| rail.bytes_per_ns).sum::<u64>();
        (MESSAGES * u64::from(size)) as f64 / possible as f64
    }
}

fn sizes_and_depths() -> impl Iterator<Item = (u32, usize)> {
    SIZES.into_iter().flat_map(|size| [(size, 1), (size, 8)])
}

#[test]
fn rails_at_four_to_one_reach_nine_tenths_of_their_sum() {
    for speeds in [&[12, 3][..], &[3, 12], &[12, 3, 12]] {
        for (size, depth) in sizes_and_depths() {
            let reached = Model::new(speeds).stream(size, depth);
            assert!(reached > 0.9, "{reached:.3} of {speeds:?}, with {depth} x {size} bytes");
        }
    }
}

#[test]
fn equal_rails_carry_equal_shares() {
    for rails in [2, 3, 4] {
        for (size, depth) in sizes_and_depths().chain([(4096, 1), (4096, 8)]) {
            let mut model = Model::new(&vec![12; rails]);
            model.stream(size, depth);
            for rail in &model.queues.rails {
                let share = (rail.carried * rails as u64) as f64 / (MESSAGES * u64::from(size)) as f64;
                assert!(
                    (0.95..1.05).contains(&share),
                    "{share:.3} on one of {rails}, with {depth} x {size} bytes"
                );
            }
        }
    }
}

#[test]
fn a_rail_that_was_slow_wins_its_share_back() {
    for (size, depth) in sizes_and_depths() {
        let mut model = Model::new(&[12, 3]);
        model.stream(size, depth);
        model.queues.rails[1].bytes_per_ns = 12;
        let reached = model.stream(size, depth);
        assert!(reached > 0.9, "{reached:.3}, with {depth} x {size} bytes");
    }
}
