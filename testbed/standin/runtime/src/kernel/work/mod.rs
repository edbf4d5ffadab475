//! Decodes the work that a launch gives to a channel.

mod batches;
mod chain;
mod rccl;

use std::ops::Range;

use super::channel::{Channel, Collective, MAX_ZERO_COPY_CHUNK};
use super::layout::{FunctionRows, Release, Work};
use super::protocol::Protocol;
use super::view::View;

const NO_REGISTRATION: &str = "the stand-in does not implement registered buffers in this release";

/// `block` is the channel's position among those of the launch.
pub fn decode(release: &Release, arguments: View, block: usize, channel: &mut Channel) {
    let functions = |rows| Functions { rows, ids: release.function_ids };
    match release.layout().work {
        Work::Batches(layout) => batches::decode(layout, functions(layout.rows), arguments, block, channel),
        Work::Chain(rows) => chain::decode(functions(rows), arguments, block, channel),
        Work::RcclChain => rccl::decode(arguments, block, channel),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Algorithm {
    TreeAllReduce,
    RingAllReduce,
    AllGather,
    ReduceScatter,
}

impl Algorithm {
    /// NCCL counts an all-gather in bytes, and the others here are of int32.
    fn element_size(self) -> usize {
        if self == Self::AllGather { 1 } else { 4 }
    }
}

/// NCCL's device functions.
#[derive(Clone, Copy)]
struct Functions {
    rows: FunctionRows,
    ids: &'static [i32],
}

impl Functions {
    /// Rows go by collective, operation, type, algorithm and protocol. Sum is the first operation.
    fn find(self, id: usize) -> (Algorithm, Protocol) {
        const OPERATIONS: usize = 5;
        const INT32: usize = 2;
        const ALL_REDUCE_ALGORITHMS: usize = 6;
        const PROTOCOLS: usize = Protocol::ALL.len();
        let FunctionRows { first_all_reduce, data_types, reduce_scatter_algorithms } = self.rows;
        let tree = first_all_reduce + INT32 * ALL_REDUCE_ALGORITHMS * PROTOCOLS;
        // Reduce, with its one algorithm, lies between.
        let first_reduce_scatter =
            first_all_reduce + OPERATIONS * data_types * (ALL_REDUCE_ALGORITHMS + 1) * PROTOCOLS;
        let rows = [
            (Algorithm::AllGather, 1),
            (Algorithm::TreeAllReduce, tree),
            (Algorithm::RingAllReduce, tree + PROTOCOLS),
            (Algorithm::ReduceScatter, first_reduce_scatter + INT32 * reduce_scatter_algorithms * PROTOCOLS),
        ];
        let find = |(algorithm, row): (Algorithm, usize)| {
            let is_it = |protocol: &Protocol| self.ids[row + *protocol as usize] == id as i32;
            Some((algorithm, Protocol::ALL.into_iter().find(is_it)?))
        };
        rows.into_iter().find_map(find).unwrap_or_else(|| not_implemented(id))
    }
}

fn not_implemented(function: usize) -> ! {
    panic!(
        "the stand-in does not implement device function {function}: docs/dev/standin.md lists what it plays"
    )
}

/// The part of a collective that falls to one channel, in bytes.
struct Part {
    range: Range<usize>,
    chunk: usize,
    /// The chunk of a ring's last, partial round, if the host has chosen it.
    last_chunk: Option<usize>,
    /// The size of one rank's block, in an all-gather or a reduce-scatter.
    stride: usize,
    one_rank_per_host: bool,
}

impl Part {
    fn add_to(self, channel: &mut Channel, algorithm: Algorithm, collective: Collective) {
        if self.range.is_empty() {
            return;
        }
        match algorithm {
            Algorithm::TreeAllReduce => channel.add_tree_all_reduce(collective, &self.chunks(self.chunk)),
            Algorithm::RingAllReduce => {
                channel.add_ring_all_reduce(collective, &self.rounds(channel.ranks()))
            }
            Algorithm::ReduceScatter => {
                channel.add_reduce_scatter(collective, &self.chunks(self.chunk), self.stride)
            }
            Algorithm::AllGather => {
                // The NIC then does all the work, and the GPU only signals.
                let offloaded = collective.registered
                    && self.one_rank_per_host
                    && collective.protocol == Protocol::Simple;
                let chunks = self.chunks(if offloaded { MAX_ZERO_COPY_CHUNK } else { self.chunk });
                channel.add_all_gather(collective, &chunks, self.stride, offloaded);
            }
        }
    }

    fn chunks(&self, size: usize) -> Vec<Range<usize>> {
        self.range.clone().step_by(size).map(|start| clip(start, size, self.range.end)).collect()
    }

    fn rounds(&self, ranks: usize) -> Vec<Vec<Range<usize>>> {
        let round = |round: Range<usize>| {
            let size = if round.len() == ranks * self.chunk {
                self.chunk
            } else {
                self.last_chunk.unwrap_or(round.len().div_ceil(ranks).next_multiple_of(16))
            };
            (0..ranks).map(|rank| clip(round.start + rank * size, size, round.end)).collect()
        };
        self.chunks(ranks * self.chunk).into_iter().map(round).collect()
    }
}

/// What there is of a range below `end`.
fn clip(start: usize, len: usize, end: usize) -> Range<usize> {
    start.min(end)..(start + len).min(end)
}

fn copy(to: View, from: View, len: usize) {
    to.write(&from.to_vec(len));
}
