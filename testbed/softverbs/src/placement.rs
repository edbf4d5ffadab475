//! The order in which the bytes of a write land.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use softverbs_control::Placement;
use softverbs_control::shared::SharedState;

use crate::random::{STEP, mix};

const LINE: u64 = 128;
/// RCCL's.
const SHORT_LINE: u64 = 64;
const FLAG: u64 = 8;
const MAX_EARLY_FLAGS: u64 = 16;
const MAX_TORN_WRITE: u64 = 1024;
const MAX_RUNS_OF_LINES: u64 = 256;
/// Long enough for a polling thread to run, even on the same core.
const PAUSE: Duration = Duration::from_micros(50);

/// Calls `place` with the offset and length of each piece of a write to `address`.
#[inline]
pub fn in_pieces<E>(
    shared: &SharedState,
    address: u64,
    len: u64,
    is_gpu: bool,
    mut place: impl FnMut(u64, u64) -> Result<(), E>,
) -> Result<(), E> {
    let placement = shared.placement.load(Relaxed);
    if placement == Placement::InOrder as u8 {
        return place(0, len);
    }
    if placement == Placement::FlagsLast as u8 {
        return flags_last(address, len, place);
    }
    let torn = placement == Placement::Torn as u8 && !is_gpu && len <= MAX_TORN_WRITE;
    let unit = if torn { 1 } else { len.div_ceil(MAX_RUNS_OF_LINES).next_multiple_of(LINE) };
    let mut units: Vec<u64> = (address / unit..(address + len).div_ceil(unit)).collect();
    for last in (1..units.len()).rev() {
        units.swap(last, random_below(shared, last + 1));
    }
    let pause_before = 1 + random_below(shared, units.len().max(2) - 1);
    for (position, index) in units.into_iter().enumerate() {
        if position == pause_before {
            std::thread::sleep(PAUSE);
        }
        let (start, end) = ((index * unit).max(address), ((index + 1) * unit).min(address + len));
        place(start - address, end - start)?;
    }
    Ok(())
}

/// A GPU may read the two halves of a line at different times, so the pause must outlast one of its reads.
#[inline(never)]
fn flags_last<E>(address: u64, len: u64, mut place: impl FnMut(u64, u64) -> Result<(), E>) -> Result<(), E> {
    let mut pass = |from: u64, to: u64| {
        (address / LINE..(address + len).div_ceil(LINE)).try_for_each(|line| {
            let (start, end) = ((line * LINE + from).max(address), (line * LINE + to).min(address + len));
            if start < end { place(start - address, end - start) } else { Ok(()) }
        })
    };
    pass(0, LINE - FLAG)?;
    std::thread::sleep(PAUSE);
    pass(LINE - FLAG, LINE)
}

/// The pieces of a write that overtake the rest on the way through a root complex: the last 8 bytes of random lines.
pub fn flags_early<E>(
    shared: &SharedState,
    address: u64,
    len: u64,
    mut place: impl FnMut(u64, u64) -> Result<(), E>,
) -> Result<(), E> {
    let (first, end) = (address.div_ceil(SHORT_LINE), (address + len) / SHORT_LINE);
    let lines = end.saturating_sub(first);
    for _ in 0..lines.min(MAX_EARLY_FLAGS) {
        let line = first + random_below(shared, lines as usize) as u64;
        place((line + 1) * SHORT_LINE - FLAG - address, FLAG)?;
    }
    if lines > 0 {
        std::thread::sleep(PAUSE);
    }
    Ok(())
}

fn random_below(shared: &SharedState, bound: usize) -> usize {
    mix(shared.placement_seed.fetch_add(STEP, Relaxed)) as usize % bound
}
