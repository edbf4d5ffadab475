//! The bytes on a control link, what a channel makes of them, and the planner of an inventory among them.
//! The first byte of the input
//! chooses how the rest is framed and cut.

use std::time::Instant;

use super::{assert_printable, script};
use crate::control::channel::Channel;
use crate::control::frame::{self, Decoder, Frame, Violation};
use crate::control::message::Message;
use crate::path::inventory::Inventory;
use crate::path::planner::{Planner, Side};
use crate::path::table::PathTable;
use crate::path::{NicSet, search};
use crate::transfer::MAX_RAILS;

pub fn frames(input: &[u8]) {
    let Some((&choice, rest)) = input.split_first() else { return };
    let stream = match choice % 4 {
        0 => rest.to_vec(),
        1 => [&frame::preamble(), rest].concat(),
        // Right lengths are hard to keep under mutation.
        _ => [Frame::UnknownPeer]
            .into_iter()
            .chain(script(rest))
            .fold(frame::preamble(), |stream, frame| [stream, frame.encode()].concat()),
    };
    let (frames, violation) = decode(&stream, usize::MAX);
    let (again, same_violation) = decode(&stream, usize::from(choice / 4) + 1);
    assert!(frames.iter().map(Frame::encode).eq(again.iter().map(Frame::encode)), "the cuts changed a frame");
    assert_eq!(violation, same_violation);
    let mut channel = Channel::default();
    for frame in frames {
        let choices = if let Frame::Message { sequence, .. } = frame { sequence } else { choice.into() };
        match &frame {
            Frame::Hello { from, .. } | Frame::Welcome(from) => {
                assert_printable(&from.identity.to_string());
                let resent = [frame::preamble(), channel.resume(from.incarnation)].concat();
                assert!(matches!(decode(&resent, usize::MAX).0[..], [Frame::Ack { .. }, ..]));
            }
            Frame::Message { message: Message::Inventory(theirs), .. }
            | Frame::Unnumbered(Message::Inventory(theirs)) => plan(theirs, choices),
            _ => {}
        }
        // The echo gives later acknowledgements something to take.
        if let Ok(Some(message)) = channel.receive(frame) {
            channel.send(message);
        }
    }
}

fn decode(stream: &[u8], cut: usize) -> (Vec<Frame>, Option<Violation>) {
    let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
    for piece in stream.chunks(cut) {
        decoder.feed(piece);
        loop {
            match decoder.next_frame() {
                Ok(Some(frame)) => frames.push(frame),
                Ok(None) => break,
                Err(violation) => return (frames, Some(violation)),
            }
        }
    }
    (frames, None)
}

/// `choices` gives the NICs that the peer's handle names, and which probes pass.
fn plan(theirs: &Inventory, choices: u64) {
    let ours = Inventory { host: String::new(), nics: theirs.nics.iter().take(2).cloned().collect() };
    let primary = &choices.to_le_bytes()[..=choices as usize / 3 % MAX_RAILS];
    let planner = Planner {
        width: Some(MAX_RAILS),
        seed: choices,
        subnet_prefix: (choices & 1 << 9 != 0).then_some(24),
        ..Planner::new(
            Side { inventory: ours.into(), primary: vec![0, 1], allowed: NicSet::ALL },
            Side { inventory: theirs.clone().into(), primary: primary.to_vec(), allowed: NicSet::ALL },
        )
    };
    let (mut table, now) = (PathTable::default(), Instant::now());
    for round in 0..4 {
        let decision = search::decide(&planner, &table, &crate::recovery::timers::PATHS, now);
        assert!(decision.rails.len() <= MAX_RAILS);
        for pair in decision.probe {
            assert!(planner.addresses(pair).is_ok(), "a probe of a NIC that is not there");
            let outcome = if choices >> round & 1 == 0 { Err("lost".to_owned()) } else { Ok(1024) };
            table.record(pair, planner.revisions(pair), outcome, now);
        }
    }
    planner.primary_pairs().into_iter().for_each(|pair| assert_printable(&planner.name(pair)));
    assert_printable(&planner.explain(&table));
}
