//! Staging: a receive that may be LL128 lands in host memory, and the NIC copies it to the GPU in passes.
//!
//! A NIC beyond the GPU's PCIe switch may tear a line, and the GPU takes a line as soon as its flag is good. So the first
//! pass writes the lines with their flags inverted, and is flushed. A later one changes only flags.

use std::ops::Range;

use super::window::Window;
use super::{Receive, Target};
use crate::device::LineSize;
use crate::handle::slab::Slab;
use crate::transfer::memory::{Keys, Regions};
use crate::transfer::{LINE, MAX_GROUP, MAX_REQUESTS};

/// The receives that one connection stages at once. NCCL keeps 8 steps open.
pub const MAX_SLOTS: usize = 8;

/// The 8-byte words at the end of lines: the first one's offset, and the distance to the next.
#[derive(Clone, Copy)]
pub struct Flags {
    pub first: usize,
    pub stride: usize,
}

/// The words that are inverted before each pass. After the last, each is as it came.
fn passes(lines: LineSize) -> &'static [Flags] {
    const EVERY_128: Flags = Flags { first: 120, stride: 128 };
    const EVERY_64: Flags = Flags { first: 56, stride: 64 };
    match lines {
        LineSize::Of128 => &[EVERY_128, EVERY_128],
        LineSize::Of64 => &[EVERY_64, EVERY_64],
        // What is a flag of a short line is data of a long one, and so must be there before that one's flag.
        LineSize::Either => &[EVERY_64, Flags { first: 56, stride: 128 }, EVERY_128],
    }
}

/// What `irecv` finds in `*request`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Hint {
    /// The table has no hint, or the receive was posted before anybody looked.
    #[default]
    Unknown,
    Absent,
    /// The receive is LL or LL128.
    NeedsNoCompletion,
}

/// Which receives into GPU memory may be LL128.
#[derive(Clone, Copy)]
pub struct StagingPolicy {
    pub lines: LineSize,
    /// The size of LL128's whole buffer.
    pub max_len: u64,
    /// NCCL gives every single LL128 receive its hint.
    pub trusts_absent_hint: bool,
}

impl StagingPolicy {
    fn may_be_ll128(&self, hint: Hint, count: usize, len: u32) -> bool {
        let fits = u64::from(len) <= self.max_len;
        match hint {
            // Groups are of sends and receives between two ranks, for which only recent RCCL has LL128.
            _ if count > 1 => fits && self.lines == LineSize::Either,
            Hint::NeedsNoCompletion => true,
            Hint::Absent if self.trusts_absent_hint => false,
            Hint::Absent | Hint::Unknown => fits,
        }
    }
}

/// The staging memory and the loopback QPs, as [`Staging`] uses them. Offsets count from the memory's start.
pub trait CopyQueues {
    fn invert(&mut self, bytes: Range<usize>, flags: Flags);
    /// Posts a write of the first of these bytes to the GPU, and a flush. Returns how many, or `None` if there is no room.
    fn try_copy(&mut self, slot: u8, bytes: Range<usize>, target: u64, keys: &Keys) -> Option<usize>;
    /// The slot of a copy whose flush has completed.
    fn poll(&mut self) -> Option<u8>;
}

/// A connection's staging memory.
#[derive(Clone, Copy)]
pub struct Layout {
    pub address: u64,
    pub slot_len: usize,
    pub slots: usize,
}

/// What staging waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// With slots of this length.
    Memory(usize),
    /// The memory is to be registered on this epoch's NICs.
    Keys,
    /// The memory is of no more use.
    Release,
}

/// Where the messages of a receive are to land. Those without an address land in their own buffers.
#[derive(Clone, Copy, Default)]
pub struct Landing {
    pub addresses: [Option<u64>; MAX_GROUP],
    pub keys: Keys,
}

type Offsets = [Option<usize>; MAX_GROUP];

/// A receive in staging memory.
#[derive(Clone, Copy)]
struct Slot {
    receive: u8,
    /// Of each message that is staged, until it has been copied.
    offsets: Offsets,
    /// It is of an earlier epoch, and keeps only what had arrived.
    is_fenced: bool,
    /// Of the first of those: the passes that have begun, and the bytes that the last has flushed.
    passes: usize,
    copied: usize,
    /// The bytes of the copy that is under way.
    posted: Option<usize>,
}

#[derive(Clone, Copy, Default)]
struct Note {
    hint: Hint,
    /// All that the GPU gets of it has been copied and flushed.
    is_flushed: bool,
}

pub struct Staging {
    /// `None` if nothing more is to be staged.
    policy: Option<StagingPolicy>,
    /// Kept for the slots that outlast the policy.
    lines: LineSize,
    layout: Option<Layout>,
    /// The memory's remote keys, while it is registered on the epoch's NICs.
    keys: Option<Keys>,
    slots: [Option<Slot>; MAX_SLOTS],
    /// By the receive's index.
    notes: [Note; MAX_REQUESTS],
    /// The length of the receive that has found no memory.
    wanted: Option<usize>,
    /// The memory takes no more receives.
    is_retiring: bool,
    /// No more credits go out in this epoch.
    is_halted: bool,
    /// How many receives have been given a slot.
    uses: u64,
}

impl Staging {
    pub fn new() -> Self {
        Self {
            policy: None,
            lines: LineSize::Either,
            layout: None,
            keys: None,
            slots: [None; MAX_SLOTS],
            notes: [Note::default(); MAX_REQUESTS],
            wanted: None,
            is_retiring: false,
            is_halted: false,
            uses: 0,
        }
    }

    /// Begins an epoch.
    pub fn resume(&mut self, policy: Option<StagingPolicy>) {
        self.lines = policy.map_or(self.lines, |policy| policy.lines);
        (self.policy, self.wanted, self.is_halted) = (policy, None, false);
        self.is_retiring |= self.layout.is_some() && policy.is_none();
    }

    pub(super) fn note_post(&mut self, receive: usize, hint: Hint) {
        self.notes[receive] = Note { hint, is_flushed: false };
    }

    /// Gives the receive a slot if it needs one and has none. `None` if its credits must wait.
    pub(super) fn landing(
        &mut self,
        index: u8,
        receive: &Receive,
        window: &Window,
        regions: &Regions,
    ) -> Option<Landing> {
        let offsets = match self.slots.iter().flatten().find(|slot| slot.receive == index) {
            _ if self.is_halted => return None,
            Some(slot) if slot.is_fenced => return None,
            Some(slot) => slot.offsets,
            None => self.take_slot(index, receive, window, regions)?,
        };
        let Some(layout) = self.layout.filter(|_| offsets.iter().any(Option::is_some)) else {
            return Some(Landing::default());
        };
        let addresses = offsets.map(|offset| offset.map(|offset| layout.address + offset as u64));
        Some(Landing { addresses, keys: self.keys? })
    }

    fn take_slot(
        &mut self,
        index: u8,
        receive: &Receive,
        window: &Window,
        regions: &Regions,
    ) -> Option<Offsets> {
        let (mut offsets, mut len, hint) = (Offsets::default(), 0, self.notes[usize::from(index)].hint);
        for (position, Target { buffer, .. }) in receive.targets().iter().enumerate() {
            let may_be_ll128 =
                self.policy.is_some_and(|policy| policy.may_be_ll128(hint, receive.count(), buffer.len));
            if may_be_ll128
                && buffer.len > 0
                && regions.is_on_gpu(buffer)
                && !receive.has_arrived(position, window)
            {
                offsets[position] = Some(len);
                len += (buffer.len as usize).next_multiple_of(LINE as usize);
            }
        }
        if len == 0 {
            return Some(offsets);
        }
        self.is_retiring |= self.layout.is_some_and(|layout| len > layout.slot_len);
        let Some(layout) = self.layout.filter(|_| !self.is_retiring) else {
            self.wanted = Some(len);
            return None;
        };
        let free = self.slots[..layout.slots].iter().position(Option::is_none)?;
        let offsets = offsets.map(|offset| offset.map(|offset| free * layout.slot_len + offset));
        self.slots[free] =
            Some(Slot { receive: index, offsets, is_fenced: false, passes: 0, copied: 0, posted: None });
        self.uses += 1;
        Some(offsets)
    }

    /// Takes in the finished copies, and posts the next for each message that has arrived, oldest first.
    pub(super) fn advance(
        &mut self,
        receives: &Slab<Receive, MAX_REQUESTS>,
        window: &Window,
        qps: &mut impl CopyQueues,
        regions: &Regions,
    ) {
        while let Some(finished) = qps.poll() {
            if let Some(slot) = &mut self.slots[usize::from(finished)] {
                slot.copied += slot.posted.take().unwrap_or(0);
            }
        }
        let mut order: [usize; MAX_SLOTS] = std::array::from_fn(|index| index);
        order.sort_unstable_by_key(|&index| {
            self.slots[index].map(|slot| receives[slot.receive.into()].first_sequence)
        });
        for index in order {
            let Some(slot) = self.slots[index].as_mut().filter(|slot| slot.posted.is_none()) else {
                continue;
            };
            let (number, receive) = (usize::from(slot.receive), &receives[slot.receive.into()]);
            if slot.copy(index as u8, (receive, window), passes(self.lines), qps, regions) {
                // The other messages of a group may have landed in the GPU.
                self.notes[number].is_flushed = receive.count() == 1;
                self.slots[index] = None;
            }
        }
    }

    /// Keeps only the messages that have arrived. The QPs must be fenced, and the sender's report taken in.
    pub(super) fn forget_awaited(&mut self, receives: &Slab<Receive, MAX_REQUESTS>, window: &Window) {
        for entry in &mut self.slots {
            let Some(slot) = entry else { continue };
            slot.is_fenced = true;
            for (position, offset) in slot.offsets.iter_mut().enumerate() {
                offset.take_if(|_| !receives[slot.receive.into()].has_arrived(position, window));
            }
            entry.take_if(|slot| slot.offsets == Offsets::default());
        }
    }

    /// The receives that hold a slot, by index.
    pub(super) fn held(&self) -> impl Iterator<Item = usize> {
        self.slots.iter().flatten().map(|slot| slot.receive.into())
    }

    pub fn holds(&self, receive: usize) -> bool {
        self.held().any(|held| held == receive)
    }

    pub fn is_flushed(&self, receive: usize) -> bool {
        self.notes[receive].is_flushed
    }

    pub fn is_empty(&self) -> bool {
        self.held().next().is_none()
    }

    pub fn has_memory(&self) -> bool {
        self.layout.is_some()
    }

    pub fn uses(&self) -> u64 {
        self.uses
    }

    pub fn need(&self) -> Option<Need> {
        match self.layout {
            None => self.wanted.map(Need::Memory),
            Some(_) if self.is_retiring && self.is_empty() => Some(Need::Release),
            Some(_) => self.keys.is_none().then_some(Need::Keys),
        }
    }

    /// Answers [`Need::Memory`] or [`Need::Keys`].
    pub fn attach(&mut self, layout: Layout, keys: Keys) {
        (self.layout, self.keys, self.wanted) = (Some(layout), Some(keys), None);
    }

    /// The copies have been stopped. Each begins again at the pass that it was in, so no good flag is taken back.
    pub fn detach(&mut self) {
        self.keys = None;
        self.slots.iter_mut().flatten().for_each(|slot| slot.posted = None);
    }

    pub fn retire(&mut self) {
        self.is_retiring = self.layout.is_some();
    }

    /// Answers [`Need::Release`].
    pub fn release(&mut self) {
        (self.layout, self.keys, self.is_retiring) = (None, None, false);
    }

    pub fn halt(&mut self) {
        self.is_halted = true;
    }
}

impl Slot {
    /// Posts its next copy. True if none is left.
    fn copy(
        &mut self,
        index: u8,
        (receive, window): (&Receive, &Window),
        passes: &[Flags],
        qps: &mut impl CopyQueues,
        regions: &Regions,
    ) -> bool {
        for (position, (offset, target)) in self.offsets.iter_mut().zip(receive.targets()).enumerate() {
            let Some(start) = *offset else { continue };
            if !receive.has_arrived(position, window) {
                return false;
            }
            let end = start + target.size as usize;
            if self.passes == 0 || start + self.copied == end {
                let Some(&flags) = passes.get(self.passes).filter(|_| start < end) else {
                    (*offset, self.passes, self.copied) = (None, 0, 0);
                    continue;
                };
                qps.invert(start..end, flags);
                (self.passes, self.copied) = (self.passes + 1, 0);
            }
            let (address, keys) =
                (target.buffer.address + self.copied as u64, &regions.of(&target.buffer).keys);
            self.posted = qps.try_copy(index, start + self.copied..end, address, keys);
            return false;
        }
        true
    }
}
