//! The work of NCCL 2.22 and later: batches that follow `ncclDevKernelArgs`, and point to the work structs.

use super::{Functions, NO_REGISTRATION, Part, clip, copy};
use crate::kernel::channel::{Channel, Collective, Transfer};
use crate::kernel::connection::Direction;
use crate::kernel::layout::Batches;
use crate::kernel::protocol::Protocol;
use crate::kernel::view::{View, bits};

const ARGUMENTS_SIZE: usize = 32;
const BATCH_SIZE: usize = 16;
const P2P_SIZE: usize = 48;
const TYPE_P2P: usize = 0;
const TYPE_COLLECTIVE: usize = 1;
const NO_IPC_REGISTRATION: &str =
    "the stand-in does not implement registered buffers between the GPUs of a host";

pub(super) fn decode(
    layout: Batches,
    functions: Functions,
    arguments: View,
    block: usize,
    channel: &mut Channel,
) {
    // The structs are among the arguments, or else in a ring.
    let (storage, mask) = match arguments.get::<u8>(16) {
        0 => (arguments, u32::MAX),
        _ => (arguments.follow(24), arguments.get(20)),
    };
    let mut batch = arguments.at(ARGUMENTS_SIZE + block * BATCH_SIZE);
    loop {
        let (flags, base, members) = (batch.get::<u32>(0), batch.get::<u32>(4), batch.get::<u64>(8));
        let (jump, next_extends, kind) = (bits(flags, 0, 14), bits(flags, 14, 1) == 1, bits(flags, 15, 2));
        let size = if kind == TYPE_P2P { P2P_SIZE } else { layout.collective_size };
        for member in (0..u64::BITS as usize).filter(|member| members >> member & 1 == 1) {
            let offsets =
                (member * size..(member + 1) * size).map(|offset| (base as usize + offset) & mask as usize);
            let bytes: Vec<u8> = offsets.map(|offset| storage.get(offset)).collect();
            let work = arguments.resolve(bytes.as_ptr() as usize);
            match kind {
                TYPE_P2P => decode_p2p(layout, work, channel),
                TYPE_COLLECTIVE => decode_collective(
                    layout,
                    functions,
                    bits(flags, 17, layout.function_id_bits),
                    work,
                    channel,
                ),
                _ => panic!("the stand-in does not implement work of type {kind}"),
            }
        }
        if !next_extends {
            channel.end_phase();
        }
        if jump == 0 {
            return;
        }
        batch = batch.at(jump * BATCH_SIZE);
    }
}

/// `ncclDevWorkP2p` has each field twice: for the send, and then for the receive.
fn decode_p2p(layout: Batches, work: View, channel: &mut Channel) {
    let (channels, first_channel, flags) = (work.get::<u8>(40), work.get::<u8>(41), work.get::<u8>(46));
    let mut part = (channel.id as u8).wrapping_sub(first_channel) & (channels - 1);
    if layout.reversed_parts {
        part = part.reverse_bits().unbounded_shr(u8::BITS - channels.ilog2());
    }
    for (half, direction) in [Direction::Send, Direction::Receive].into_iter().enumerate() {
        let (parts, len) = (work.get::<u8>(42 + half), work.get::<usize>(16 + 8 * half));
        if part >= parts {
            continue;
        }
        let part_size = len.div_ceil(parts.into()).next_multiple_of(4096);
        let range = clip(usize::from(part) * part_size, part_size, len);
        let buffer = work.follow(8 * half).at(range.start);
        let peer = work.get::<u32>(32 + 4 * half) as usize;
        let [is_ll, registered, ipc_registered] = [0, 2, 4].map(|bit| bits(flags, bit + half as u32, 1) == 1);
        assert!(!ipc_registered, "{NO_IPC_REGISTRATION}");
        assert!(!registered || layout.registered_buffers, "{NO_REGISTRATION}");
        if peer != channel.rank() {
            channel.add_transfer(Transfer {
                direction,
                peer,
                connection_index: 1,
                protocol: if is_ll { Protocol::Ll } else { Protocol::Simple },
                registered,
                buffer,
                len: range.len(),
                chunk: from_fp8(work.get(44 + half)),
            });
        } else if direction == Direction::Send {
            copy(work.follow(8).at(range.start), buffer, range.len());
        }
    }
}

/// A number with 5 bits of exponent and 3 of mantissa.
fn from_fp8(code: u8) -> usize {
    let (exponent, mantissa) = (bits(code, 3, 5), bits(code, 0, 3));
    if exponent == 0 { mantissa } else { (8 + mantissa) << (exponent - 1) }
}

/// `ncclDevWorkColl` has a count and a chunk size for the first channel, for those in the middle and for the last.
fn decode_collective(layout: Batches, functions: Functions, id: usize, work: View, channel: &mut Channel) {
    let (algorithm, protocol) = functions.find(id);
    let (first, last) = (usize::from(work.get::<u8>(0)), usize::from(work.get::<u8>(1)));
    let [ipc_registered, registered, one_rank_per_host] =
        [1, 2, 6].map(|bit| bits(work.get::<u8>(3), bit, 1) == 1);
    assert!(!ipc_registered, "{NO_IPC_REGISTRATION}");
    let position = |id: usize| usize::from(id > first) + usize::from(id > first && id == last);
    let size = |id| work.get::<usize>(layout.counts + 8 * position(id)) * algorithm.element_size();
    let start = (first..channel.id).map(size).sum();
    let grains = bits(work.get::<u64>(layout.counts + 24), 21 * position(channel.id) as u32, 21);
    let grain = match protocol {
        Protocol::Ll => 16,
        Protocol::Ll128 => 1920,
        Protocol::Simple => 512,
    };
    let part = Part {
        range: start..start + size(channel.id),
        chunk: grains * grain,
        last_chunk: None,
        stride: (first..=last).map(size).sum(),
        one_rank_per_host,
    };
    let (output, input) = (work.follow(layout.buffers), work.follow(layout.buffers + 8));
    part.add_to(channel, algorithm, Collective { protocol, input, output, registered });
}
