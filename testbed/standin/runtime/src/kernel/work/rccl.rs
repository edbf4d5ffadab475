//! The work of RCCL 2.13, whose kernels divide an all-reduce among the channels themselves.

use std::ops::Range;

use super::chain::{self, Format};
use super::{clip, not_implemented};
use crate::kernel::channel::{Channel, Collective, Transfer};
use crate::kernel::protocol::Protocol;
use crate::kernel::view::{View, bits};

const WAVEFRONT: usize = 64;
/// A function's id counts by collective, operation, type, algorithm and protocol. This is all-reduce, sum, int32.
const TREE_ALL_REDUCE: usize = ((4 * 6) * 10 + 2) * 3 * 3;
const RING_ALL_REDUCE: usize = TREE_ALL_REDUCE + 3;

/// An `ncclWorkElem`. Sizes are in bytes.
struct AllReduce {
    protocol: Protocol,
    len: usize,
    /// This channel's position among `channels`.
    position: usize,
    channels: usize,
    /// What the threads move at once. Chunks are multiples of it.
    grain: usize,
    /// The data in one step.
    step: usize,
}

pub(super) fn decode(arguments: View, block: usize, channel: &mut Channel) {
    let complete_transfer = |transfer, _, connection_index| Transfer { connection_index, ..transfer };
    let format = Format { work_size: 256, p2p_elements: 2, done_counter: 152, complete_transfer };
    chain::walk(format, arguments, block, channel, decode_collective);
}

fn decode_collective(id: usize, element: View, channel: &mut Channel) {
    let protocol = Protocol::ALL[id % 3];
    let algorithm = id - protocol as usize;
    let connection_index = bits(element.get::<u32>(4), 30, 2);
    if ![TREE_ALL_REDUCE, RING_ALL_REDUCE].contains(&algorithm)
        || protocol == Protocol::Ll128
        || connection_index != 0
    {
        not_implemented(id);
    }
    let work = AllReduce {
        protocol,
        len: 4 * element.get::<usize>(24),
        position: element.get::<u8>(2).into(),
        channels: element.get::<u8>(3).into(),
        grain: 8 * WAVEFRONT * bits(element.get::<u8>(0), 3, 5),
        step: channel.step_size(protocol) / if protocol == Protocol::Ll { 2 } else { 1 },
    };
    let collective =
        Collective { protocol, input: element.follow(8), output: element.follow(16), registered: false };
    if algorithm == RING_ALL_REDUCE {
        channel.add_ring_all_reduce(collective, &work.ring_rounds(channel.ranks()));
    } else {
        channel.add_tree_all_reduce(collective, &work.tree_chunks(4 * element.get::<usize>(32)));
    }
}

impl AllReduce {
    fn ring_rounds(&self, ranks: usize) -> Vec<Vec<Range<usize>>> {
        let is_simple = self.protocol == Protocol::Simple;
        let (max_chunk, chunks) = (if is_simple { 4 * self.step } else { self.step }, self.channels * ranks);
        let round = |start: usize| {
            let chunk = (self.len - start).div_ceil(chunks).next_multiple_of(self.grain).min(max_chunk);
            let index = |rank| {
                if is_simple { self.position * ranks + rank } else { rank * self.channels + self.position }
            };
            (0..ranks).map(|rank| clip(start + index(rank) * chunk, chunk, self.len)).collect()
        };
        (0..self.len).step_by(chunks * max_chunk).map(round).collect()
    }

    fn tree_chunks(&self, simple_chunk: usize) -> Vec<Range<usize>> {
        let (max_chunk, grain) = match self.protocol {
            Protocol::Simple => (simple_chunk, 8 * self.grain),
            _ => (self.step, self.grain),
        };
        let round = self.channels * max_chunk;
        let chunk = if round > self.len {
            self.len.div_ceil(self.channels).next_multiple_of(grain)
        } else {
            max_chunk
        };
        (0..self.len)
            .step_by(round)
            .map(|start| clip(start + self.position * chunk, chunk, self.len))
            .collect()
    }
}
