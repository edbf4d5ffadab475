//! A credit proves itself whole and current, and waits only where the sender can fetch it.

use std::ops::Range;

use proptest::prelude::*;

use super::buffers::Buffers;
use super::fabric::{Fabric, byte, empty_ring, set_byte};
use super::for_all;
use super::rng::Rng;
use super::scenario::EpochParams;
use crate::transfer::credit::{self, Credit, Format, Ring};
use crate::transfer::imm_data::MIN_LONG;
use crate::transfer::memory::Keys;
use crate::transfer::receiver::{Receiver, RecvQueues};
use crate::transfer::sender::{SendQueues, Sender};
use crate::transfer::{MAX_GROUP, MAX_RAILS, MAX_WRITE, QpLayout, WINDOW};

fn format(rails: u8, seed: u64) -> Format {
    Format::of(&QpLayout { rails, seed, ..QpLayout::SINGLE_QP })
}

fn credits() -> impl Strategy<Value = (Credit, Keys)> {
    let place = prop_oneof![Just((0, 0)), any::<(u64, u32)>()];
    (place, any::<i32>(), 1..=MAX_GROUP as u32, any::<Keys>()).prop_map(
        |((address, capacity), tag, group_len, keys)| {
            (Credit { address, capacity, tag, first_key: keys[0], group_len }, keys)
        },
    )
}

fn rails() -> impl Strategy<Value = u8> {
    prop_oneof![Just(1), 2..=MAX_RAILS as u8]
}

#[test]
fn no_nearby_address_makes_the_last_laps_checksum_fit() {
    let (ring, old) =
        (empty_ring(), Credit { address: 0x7f12_3456_7000, capacity: 1, tag: 2, first_key: 3, group_len: 1 });
    for (seed, change) in (0..32).flat_map(|seed| (1..1024).map(move |change| (seed << 4, change))) {
        let format = format(1, seed);
        format.write(&ring, 0, &old, &Keys::default());
        ring[0].store(old.address ^ change, std::sync::atomic::Ordering::Relaxed);
        assert!(format.read(&ring, WINDOW as u64).is_none(), "seed {seed}, change {change:#x}");
    }
}

#[test]
fn a_credit_is_invisible_until_its_last_byte_has_landed() {
    // The slot holds the credit of the lap before, or this one's from the epoch before. Often it is the same buffer.
    let before = (proptest::option::of(credits()), any::<bool>());
    let cases = (rails(), any::<[u64; 3]>(), WINDOW as u64..1 << 40, credits(), before);
    for_all(4000, cases, |(rails, [seed, old_seed, order], sequence, (credit, keys), (old, same_epoch))| {
        let (ring, own_ring, format_now) = (empty_ring(), empty_ring(), format(rails, seed));
        let (old, old_keys) = old.unwrap_or((credit, keys));
        match same_epoch {
            true => format_now.write(&ring, sequence - WINDOW as u64, &old, &old_keys),
            false => format(rails, old_seed).write(&ring, sequence, &old, &old_keys),
        }
        format_now.write(&own_ring, sequence, &credit, &keys);

        let key_words = if rails > 1 { usize::from(rails.div_ceil(2)) } else { 0 };
        let used = format_now.bytes(sequence, 1).take(8 * (4 + key_words));
        let mut missing: Vec<_> = used.filter(|&at| byte(&ring, at) != byte(&own_ring, at)).collect();
        let mut rng = Rng(order);
        while !missing.is_empty() {
            assert_eq!(format_now.read(&ring, sequence), None, "without the bytes {missing:?}");
            let at = rng.take(&mut missing);
            set_byte(&ring, at, byte(&own_ring, at));
        }
        assert_eq!(format_now.read(&ring, sequence), Some(credit));
        assert!((1..rails.into()).all(|rail| credit::key_on(&ring, sequence, rail) == keys[rail]));
    });
}

#[test]
fn a_credit_passes_for_no_other_lap() {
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
        let layout = QpLayout { rails, seed, ..QpLayout::SINGLE_QP };
        let (mut fabric, format) =
            (Fabric::new(EpochParams { layout, ..EpochParams::SINGLE_QP }), Format::of(&layout));
        assert_eq!(format.read(fabric.ring(), 0), None);
        let (mut sender, mut buffers) = (Sender::new(0), Buffers::new());
        sender.resume(layout, MAX_WRITE);
        let (buffer, regions) = (buffers.open(0, 1).1, &buffers.regions);
        for (group_len, is_accepted) in
            [(0, false), (MAX_GROUP as u32 + 1, false), (u32::MAX, false), (2, true)]
        {
            let credit = Credit { address: 4096, capacity: 1, tag: 0, first_key: 0, group_len };
            (0..WINDOW as u64)
                .for_each(|sequence| format.write(fabric.ring(), sequence, &credit, &Keys::default()));
            let request = sender.send(&mut fabric, regions, (buffer, regions.of(&buffer)), 0, |_, _| {});
            assert_eq!(request.is_some(), is_accepted);
        }
    }
}

struct ShallowQueue {
    own_ring: Box<Ring>,
    room: usize,
}

impl RecvQueues for ShallowQueue {
    fn own_ring(&self) -> &Ring {
        &self.own_ring
    }

    fn replenish_recvs(&mut self) {}

    fn try_send_credits(&mut self, _: Range<usize>) -> bool {
        self.room.checked_sub(1).map(|room| self.room = room).is_some()
    }
}

#[test]
fn a_credit_that_found_its_queue_full_goes_with_the_first_room() {
    let (mut receiver, mut buffers) = (Receiver::new(0), Buffers::new());
    let mut queues = ShallowQueue { own_ring: empty_ring(), room: 10 };
    receiver.resume(QpLayout::SINGLE_QP, WINDOW);
    for message in 0..=queues.room {
        let buffer = buffers.open(message, 8).1;
        receiver
            .receive(Some(&mut queues), &buffers.regions, (1, Default::default()), |_| Ok((buffer, 0)))
            .unwrap();
    }
    assert!(receiver.has_backlog());
    queues.room = 1;
    receiver.advance_if_due(&mut queues, &buffers.regions);
    assert!(!receiver.has_backlog());
}

#[test]
fn long_buffers_get_only_as_many_credits_as_have_two_receive_work_requests() {
    for (len, credits) in [(MIN_LONG - 1, WINDOW), (MIN_LONG, WINDOW / 2)] {
        let (mut receiver, mut buffers) = (Receiver::new(0), Buffers::new());
        let mut queues = ShallowQueue { own_ring: empty_ring(), room: 2 * WINDOW };
        receiver.resume(QpLayout::SINGLE_QP, WINDOW);
        for message in 0..2 * WINDOW {
            let buffer = buffers.open(message, len).1;
            receiver
                .receive(Some(&mut queues), &buffers.regions, (1, Default::default()), |_| Ok((buffer, 0)))
                .unwrap();
        }
        assert_eq!(2 * WINDOW - queues.room, credits);
    }
}
