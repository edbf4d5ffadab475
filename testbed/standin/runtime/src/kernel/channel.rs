//! One channel of a launch, and NCCL's algorithms as lists of slices.

use std::collections::VecDeque;
use std::ops::Range;

use super::connection::{Connection, Direction, STEPS, Usage};
use super::group::{Group, Slice};
use super::layout::Layout;
use super::protocol::Protocol;
use super::view::View;

/// The most that goes in one message from a registered buffer.
pub const MAX_ZERO_COPY_CHUNK: usize = 1 << 30;
const TREE_ARITY: usize = 3;
/// Fields of `ncclDevChannel` that no release has moved.
const PEERS: usize = 0;
const RING_PREVIOUS: usize = 8;
const RING_NEXT: usize = 12;
const RING_RANKS: usize = 16;

pub struct Channel<'a> {
    pub id: usize,
    /// Its `ncclDevChannel`.
    pub view: View,
    layout: &'a Layout,
    comm: View,
    /// The groups of a phase run together, and phases in order. The last is still being filled.
    phases: VecDeque<Vec<Group>>,
}

/// What all collectives are given. Ranges and sizes that go with it are in bytes.
#[derive(Clone, Copy)]
pub struct Collective {
    pub protocol: Protocol,
    pub input: View,
    pub output: View,
    pub registered: bool,
}

/// One half of a send and receive.
pub struct Transfer {
    pub direction: Direction,
    pub peer: usize,
    pub connection_index: usize,
    pub protocol: Protocol,
    pub registered: bool,
    pub buffer: View,
    pub len: usize,
    pub chunk: usize,
}

impl<'a> Channel<'a> {
    pub fn new(layout: &'a Layout, comm: View, id: usize) -> Self {
        let view = comm.follow(layout.comm.channels).at(id * layout.channel.size);
        Self { id, view, layout, comm, phases: [Vec::new()].into() }
    }

    pub fn rank(&self) -> usize {
        self.comm.get::<u32>(0) as usize
    }

    pub fn ranks(&self) -> usize {
        self.comm.get::<u32>(4) as usize
    }

    pub fn step_size(&self, protocol: Protocol) -> usize {
        self.comm.get::<u32>(self.layout.comm.buffer_sizes + 4 * protocol as usize) as usize / STEPS
    }

    /// Returns whether anything moved.
    pub fn progress(&mut self) -> bool {
        let Some(phase) = self.phases.front_mut() else { return false };
        let moved = phase.iter_mut().fold(false, |moved, group| group.progress() | moved);
        phase.retain(|group| !group.is_done());
        let has_ended = phase.is_empty();
        if has_ended {
            self.phases.pop_front();
        }
        moved || has_ended
    }

    pub fn run_aborted(&mut self) {
        self.phases.drain(..).flatten().for_each(|mut group| group.run_aborted());
    }

    pub fn is_done(&self) -> bool {
        self.phases.is_empty()
    }

    /// What is added next waits for all that was added so far.
    pub fn end_phase(&mut self) {
        self.phases.push_back(Vec::new());
    }

    pub fn add_transfer(&mut self, transfer: Transfer) {
        let Transfer { peer, protocol, registered, buffer, len, .. } = transfer;
        let index = transfer.connection_index;
        let usage = Usage { protocol, steps_per_slice: 1, slices_per_chunk: 1, index, registered };
        let send = transfer.direction == Direction::Send;
        let chunk = if registered { MAX_ZERO_COPY_CHUNK } else { transfer.chunk };
        // An empty transfer is one empty message.
        let slices = (0..len.max(1)).step_by(chunk).map(|start| Slice {
            len: chunk.min(len - start),
            input: send.then_some(buffer.at(start)),
            receive: !send,
            output: buffer.at(start),
            store: !send,
            send,
        });
        let (from, to) = if send { (None, Some(peer)) } else { (Some(peer), None) };
        self.add_group(usage, from.as_slice(), to.as_slice(), slices);
    }

    /// Each round has a chunk for each rank, which goes round the ring once to be summed and once to be stored.
    pub fn add_ring_all_reduce(&mut self, collective: Collective, rounds: &[Vec<Range<usize>>]) {
        let (ranks, index) = (self.ranks(), self.view.get::<u32>(self.layout.channel.ring_index) as usize);
        let hops = rounds.iter().flat_map(|round| (0..2 * ranks - 1).map(move |hop| (round, hop)));
        let chunks = hops.map(|(round, hop)| {
            let range = &round[(index + 2 * ranks - 1 - hop) % ranks];
            Slice {
                len: range.len(),
                input: (hop < ranks).then_some(collective.input.at(range.start)),
                receive: hop > 0,
                output: collective.output.at(range.start),
                store: hop >= ranks - 1,
                send: hop < 2 * ranks - 2,
            }
        });
        self.add_ring_group(ring_usage(collective), chunks);
    }

    /// Each chunk is summed on its way up, and stored on its way down.
    pub fn add_tree_all_reduce(&mut self, collective: Collective, chunks: &[Range<usize>]) {
        let peer =
            |field: usize| usize::try_from(self.view.get::<i32>(self.layout.channel.tree + 4 * field)).ok();
        let (parent, children) = (peer(1), (2..2 + TREE_ARITY).map_while(peer).collect::<Vec<_>>());
        let protocol = collective.protocol;
        let usage = Usage { protocol, steps_per_slice: 1, slices_per_chunk: 1, index: 0, registered: false };
        let slices = |add_input: bool, store| {
            chunks.iter().map(move |range| Slice {
                len: range.len(),
                input: add_input.then_some(collective.input.at(range.start)),
                receive: true,
                output: collective.output.at(range.start),
                store,
                send: true,
            })
        };
        if let Some(parent) = parent {
            self.add_group(usage, &children, &[parent], slices(true, false));
            self.add_group(usage, &[parent], &children, slices(false, true));
        } else {
            self.add_group(usage, &children, &children, slices(true, true));
        }
        self.end_phase();
    }

    /// `stride` is the size of one rank's block of the output. `whole_chunks` sends each chunk as one message.
    pub fn add_all_gather(
        &mut self,
        collective: Collective,
        chunks: &[Range<usize>],
        stride: usize,
        whole_chunks: bool,
    ) {
        let (ranks, ring) = (self.ranks(), self.ring());
        let hops = chunks.iter().flat_map(|range| (0..ranks).map(move |hop| (range, hop)));
        let chunks = hops.map(|(range, hop)| Slice {
            len: range.len(),
            input: (hop == 0).then_some(collective.input.at(range.start)),
            receive: hop > 0,
            output: collective.output.at(ring[(ranks - hop) % ranks] * stride + range.start),
            store: true,
            send: hop < ranks - 1,
        });
        let usage = ring_usage(collective);
        self.add_ring_group(
            if whole_chunks { Usage { steps_per_slice: 1, slices_per_chunk: 1, ..usage } } else { usage },
            chunks,
        );
    }

    /// `stride` is the size of one rank's block of the input.
    pub fn add_reduce_scatter(&mut self, collective: Collective, chunks: &[Range<usize>], stride: usize) {
        let (ranks, ring) = (self.ranks(), self.ring());
        let hops = chunks.iter().flat_map(|range| (0..ranks).map(move |hop| (range, hop)));
        let chunks = hops.map(|(range, hop)| Slice {
            len: range.len(),
            input: Some(collective.input.at(ring[ranks - 1 - hop] * stride + range.start)),
            receive: hop > 0,
            output: collective.output.at(range.start),
            store: hop == ranks - 1,
            send: hop < ranks - 1,
        });
        self.add_ring_group(Usage { registered: false, ..ring_usage(collective) }, chunks);
    }

    /// The ranks in the order of the ring, from this one.
    fn ring(&self) -> Vec<usize> {
        let ranks = self.view.follow(RING_RANKS);
        (0..self.ranks()).map(|index| ranks.get::<u32>(4 * index) as usize).collect()
    }

    /// Cuts each chunk into its slices. Empty ones travel too.
    fn add_ring_group(&mut self, usage: Usage, chunks: impl Iterator<Item = Slice>) {
        let min_slice = self.step_size(usage.protocol) * usage.steps_per_slice / 32;
        let slices = chunks.flat_map(|chunk| {
            let size = chunk.len.div_ceil(usage.slices_per_chunk).next_multiple_of(64).max(min_slice);
            (0..usage.slices_per_chunk).map(move |index| {
                let start = (index * size).min(chunk.len);
                let (input, output) = (chunk.input.map(|input| input.at(start)), chunk.output.at(start));
                Slice { len: size.min(chunk.len - start), input, output, ..chunk }
            })
        });
        let [previous, next] = [RING_PREVIOUS, RING_NEXT].map(|field| self.view.get::<u32>(field) as usize);
        self.add_group(usage, &[previous], &[next], slices);
        self.end_phase();
    }

    fn add_group(&mut self, usage: Usage, from: &[usize], to: &[usize], slices: impl Iterator<Item = Slice>) {
        let (peers, step_size) = (self.view.follow(PEERS), self.step_size(usage.protocol));
        let connect = |ranks: &[usize], direction| {
            let connect =
                |&peer| Connection::new(self.layout.connection, peers, peer, direction, usage, step_size);
            ranks.iter().map(connect).collect()
        };
        let group =
            Group::new(connect(from, Direction::Receive), connect(to, Direction::Send), slices.collect());
        self.phases.back_mut().expect("there is always an open phase").push(group);
    }
}

/// On a ring, a chunk of Simple is two slices of two steps.
fn ring_usage(collective: Collective) -> Usage {
    let Collective { protocol, registered, .. } = collective;
    let count = if protocol == Protocol::Simple { 2 } else { 1 };
    Usage { protocol, steps_per_slice: count, slices_per_chunk: count, index: 0, registered }
}
