//! A credit proves itself whole and current, and waits only where the sender can fetch it.

use std::ops::Range;

use proptest::prelude::*;

use super::buffers::Buffers;
use super::fabric::{byte, empty_ring, set_byte};
use super::for_all;
use super::rng::Rng;
use crate::transfer::credit::{Credit, Format, Ring};
use crate::transfer::memory::Keys;
use crate::transfer::receiver::{Receiver, RecvQueues};
use crate::transfer::{MAX_GROUP, MAX_RAILS, QpLayout, WINDOW};

fn format(rails: u8, seed: u64) -> Format {
    Format::of(&QpLayout { rails, seed, ..QpLayout::SINGLE_QP })
}

fn credits() -> impl Strategy<Value = (Credit, Keys)> {
    let place = prop_oneof![Just((0, 0)), any::<(u64, u32)>()];
    (place, any::<i32>(), 1..=MAX_GROUP as u8, any::<Keys>()).prop_map(
        |((address, capacity), tag, group_len, keys)| {
            (Credit { address, capacity, tag, first_key: keys[0], group_len }, keys)
        },
    )
}

fn rails() -> impl Strategy<Value = u8> {
    prop_oneof![Just(1), 2..=MAX_RAILS as u8]
}

#[test]
fn a_credit_is_invisible_until_its_last_byte_has_landed() {
    // The slot holds the credit of the lap before, or this one's from the epoch before. Often it is the same buffer.
    let before = (proptest::option::of(credits()), any::<bool>());
    let cases = (rails(), any::<[u64; 3]>(), WINDOW as u64..1 << 40, credits(), before);
    for_all(4000, cases, |(rails, [seed, old_seed, order], sequence, (credit, keys), (old, same_epoch))| {
        let (ring, staging, format_now) = (empty_ring(), empty_ring(), format(rails, seed));
        let (old, old_keys) = old.unwrap_or((credit, keys));
        match same_epoch {
            true => format_now.write(&ring, sequence - WINDOW as u64, &old, &old_keys),
            false => format(rails, old_seed).write(&ring, sequence, &old, &old_keys),
        }
        format_now.write(&staging, sequence, &credit, &keys);

        let mut missing: Vec<_> =
            format_now.bytes(sequence, 1).filter(|&at| byte(&ring, at) != byte(&staging, at)).collect();
        let mut rng = Rng(order);
        while !missing.is_empty() {
            assert_eq!(format_now.read(&ring, sequence), None, "without the bytes {missing:?}");
            let at = rng.take(&mut missing);
            set_byte(&ring, at, byte(&staging, at));
        }
        assert_eq!(format_now.read(&ring, sequence), Some(credit));
        assert!((0..rails.into()).all(|rail| format_now.key(&ring, sequence, rail) == keys[rail]));
    });
}

#[test]
fn a_credit_passes_for_no_other_lap_even_when_the_short_number_matches() {
    for_all(
        500,
        (rails(), any::<u64>(), 0..1u64 << 40, credits()),
        |(rails, seed, sequence, (credit, keys))| {
            let (ring, format) = (empty_ring(), format(rails, seed));
            format.write(&ring, sequence, &credit, &keys);
            for later in [WINDOW as u64, 1 << 16, 1 << 32] {
                assert_eq!(format.read(&ring, sequence + later), None);
            }
        },
    );
}

#[test]
fn an_empty_ring_and_an_impossible_group_are_no_credit() {
    for (rails, seed) in [(1, 0), (1, 77), (2, 0), (2, 77)] {
        let (ring, format) = (empty_ring(), format(rails, seed));
        assert_eq!(format.read(&ring, 0), None);
        for group_len in [0, MAX_GROUP as u8 + 1, u8::MAX] {
            let credit = Credit { address: 4096, capacity: 1, tag: 0, first_key: 0, group_len };
            format.write(&ring, 0, &credit, &Keys::default());
            assert_eq!(format.read(&ring, 0), None);
        }
    }
}

struct ShallowQueue {
    staging: Box<Ring>,
    room: usize,
}

impl RecvQueues for ShallowQueue {
    fn staging(&self) -> &Ring {
        &self.staging
    }

    fn has_room(&self) -> bool {
        self.room > 0
    }

    fn replenish_recvs(&mut self) {}

    fn send_credits(&mut self, _: Range<usize>) {
        self.room -= 1;
    }
}

#[test]
fn a_credit_that_found_its_queue_full_goes_with_the_first_room() {
    let (mut receiver, mut buffers) = (Receiver::new(0), Buffers::new());
    let mut queues = ShallowQueue { staging: empty_ring(), room: 10 };
    receiver.resume(QpLayout::SINGLE_QP, WINDOW);
    for message in 0..=queues.room {
        let buffer = buffers.open(message, 8).1;
        receiver.receive(Some(&mut queues), &buffers.regions, 1, |_| Ok((buffer, 0))).unwrap();
    }
    assert!(receiver.has_backlog());
    queues.room = 1;
    receiver.advance_if_due(&mut queues, &buffers.regions);
    assert!(!receiver.has_backlog());
}
