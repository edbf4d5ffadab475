//! The work of NCCL 2.21: a chain of `ncclWork`, each a header and some elements. RCCL shares the chain.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Release;

use super::{Functions, NO_REGISTRATION, Part, copy};
use crate::kernel::channel::{Channel, Collective, Transfer};
use crate::kernel::connection::Direction;
use crate::kernel::protocol::Protocol;
use crate::kernel::view::{View, bits};

const HEADER_SIZE: usize = 8;
const P2P_SIZE: usize = 28;
const TYPE_P2P: u8 = 2;

/// What differs between NCCL and RCCL.
pub(super) struct Format {
    pub work_size: usize,
    pub p2p_elements: usize,
    /// Where `ncclDevChannel` has `workFifoDone`.
    pub done_counter: usize,
    /// Finishes a transfer from its element, given the two bits above the peer's rank.
    pub complete_transfer: fn(Transfer, View, usize) -> Transfer,
}

pub(super) fn decode(functions: Functions, arguments: View, block: usize, channel: &mut Channel) {
    const COLLECTIVE_SIZE: usize = 56;
    const COLLECTIVE_ELEMENTS: usize = 9;
    let format = Format { work_size: 512, p2p_elements: 16, done_counter: 352, complete_transfer };
    walk(format, arguments, block, channel, |id, elements, channel| {
        let elements = (0..COLLECTIVE_ELEMENTS).map(|index| elements.at(index * COLLECTIVE_SIZE));
        for element in elements.take_while(|element| element.get::<u8>(0) & 1 == 1) {
            decode_collective(functions, id, element, channel);
        }
    });
}

/// Decodes a channel's chain. `collectives` gets a function's id and its elements.
pub(super) fn walk(
    format: Format,
    arguments: View,
    block: usize,
    channel: &mut Channel,
    collectives: impl Fn(usize, View, &mut Channel),
) {
    let mut index = block as isize;
    loop {
        let work = arguments.follow(16).at((index * format.work_size as isize) as usize);
        let (next, id, flags) = (work.get::<i32>(0), work.get::<u16>(4), work.get::<u8>(6));
        if work.get::<u8>(7) == TYPE_P2P {
            decode_p2p(&format, work.at(HEADER_SIZE), channel);
        } else {
            collectives(id.into(), work.at(HEADER_SIZE), channel);
        }
        channel.end_phase();
        let [is_last, is_in_fifo] = [0, 1].map(|bit| bits(flags, bit, 1) == 1);
        if is_last {
            if is_in_fifo {
                // In the last work, the field holds the value that lets the host use the chain again.
                channel.view.follow(format.done_counter).atomic::<AtomicU32>(0).store(next as u32, Release);
            }
            return;
        }
        index = next as isize;
    }
}

/// The elements alternate: a receive, and then a send.
fn decode_p2p(format: &Format, elements: View, channel: &mut Channel) {
    const UNUSED: usize = 0;
    const SEND: usize = 1;
    let element = |index: usize| elements.at(index * P2P_SIZE);
    // The high half comes first.
    let wide = |element: View, offset| element.get::<usize>(offset).rotate_left(32);
    let buffer = |index| elements.resolve(wide(element(index), 8));
    for index in 0..format.p2p_elements {
        let (word, kind) = (element(index).get::<u32>(0), bits(element(index).get::<u8>(4), 0, 4));
        let Some(peer) = usize::try_from((word as i32) << 2 >> 2).ok().filter(|_| kind != UNUSED) else {
            continue;
        };
        let len = wide(element(index), 16);
        if peer != channel.rank() {
            let transfer = Transfer {
                direction: if kind == SEND { Direction::Send } else { Direction::Receive },
                peer,
                connection_index: 1,
                protocol: Protocol::Simple,
                registered: false,
                buffer: buffer(index),
                len,
                chunk: element(index).get::<u32>(24) as usize,
            };
            channel.add_transfer((format.complete_transfer)(transfer, element(index), bits(word, 30, 2)));
        } else if kind == SEND {
            copy(buffer(index - 1), buffer(index), len);
        }
    }
}

fn complete_transfer(transfer: Transfer, element: View, protocol: usize) -> Transfer {
    assert!(element.get::<u8>(5) & 1 == 0, "{NO_REGISTRATION}");
    match Protocol::ALL[protocol] {
        // The chunk counts the flags too.
        Protocol::Ll => Transfer { protocol: Protocol::Ll, chunk: transfer.chunk / 2, ..transfer },
        _ => transfer,
    }
}

/// `ncclWorkElem`.
fn decode_collective(functions: Functions, id: usize, element: View, channel: &mut Channel) {
    let (algorithm, protocol) = functions.find(id);
    let size =
        |offset, first, count| bits(element.get::<u64>(offset), first, count) * algorithm.element_size();
    let start = size(48, 25, 39);
    let part = Part {
        range: start..start + size(40, 25, 39),
        chunk: size(40, 0, 25),
        last_chunk: Some(size(48, 0, 25)),
        stride: size(24, 0, 63),
        one_rank_per_host: false,
    };
    let (input, output) = (element.follow(8), element.follow(16));
    part.add_to(channel, algorithm, Collective { protocol, input, output, registered: false });
}
