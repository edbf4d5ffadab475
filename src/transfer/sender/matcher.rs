//! Finds the credit that a send may use, and keeps track of a sender that has none.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::transfer::credit::{Credit, Format, Ring, Watch};
use crate::transfer::credit_fetch::{Advice, CreditFetchTimer};
use crate::transfer::{MAX_GROUP, QpLayout, WINDOW, slot_of};

/// The credits that one fetch reads: as many as NCCL has steps in flight.
const MAX_FETCHED: usize = 8;

#[repr(C)]
pub struct Matcher {
    pub format: Format,
    /// The first sequence number of the current group: the oldest receive that has a buffer to fill.
    first: u64,
    /// Its buffers, from when its credits have come; 0 before that, and for a receive of one buffer.
    group_len: u8,
    /// A bit for each of them that has no send.
    unmatched: u8,
    /// Those of them whose credits have come in this epoch: all, or none.
    credited: u8,
    /// Sends that may still be declined on a glance at the ring.
    skips: u8,
    /// A send was declined for want of a credit since the last tick.
    was_starved: bool,
    watch: Watch,
    /// [`Self::accepted`] as of the last such send.
    starved_at: Option<u64>,
    /// The sequence number whose credit the timer waits for.
    timed: Option<u64>,
    fetch_timer: CreditFetchTimer,
    /// The current group's, by position.
    credits: [Credit; MAX_GROUP],
}

/// The buffer that a send goes to.
pub enum Match {
    Ungrouped(Credit),
    /// At this position of the current group.
    Grouped(usize),
}

impl Matcher {
    pub fn new(layout: &QpLayout) -> Self {
        Self {
            format: Format::of(layout),
            first: 0,
            group_len: 0,
            unmatched: 0,
            credited: 0,
            skips: 0,
            watch: Watch::default(),
            was_starved: false,
            starved_at: None,
            timed: None,
            fetch_timer: CreditFetchTimer::default(),
            credits: Default::default(),
        }
    }

    /// Starts an epoch. It may have several QPs, and then nothing may be fetched.
    pub fn resume(&mut self, layout: &QpLayout) {
        (self.format, self.credited, self.skips, self.timed) = (Format::of(layout), 0, 0, None);
    }

    /// The first unfilled buffer with this tag in the current group.
    pub fn find(&mut self, ring: &Ring, tag: i32) -> Option<Match> {
        self.skips = 0;
        if !self.is_in_group() {
            let credit = self.credit(ring, self.first)?;
            if credit.group_len == 1 {
                return (credit.tag == tag).then_some(Match::Ungrouped(credit));
            }
            self.open_group(ring);
        } else if !self.has_group_credits() {
            self.reread_group(ring);
        }
        self.find_in_group(tag).map(Match::Grouped)
    }

    /// Outside a group, the next credit, if it has this tag and its receive has one buffer.
    #[inline(always)]
    pub fn find_ungrouped<const ONE_RAIL: bool>(&self, ring: &Ring, tag: i32) -> Option<Credit> {
        if ONE_RAIL || self.format.is_narrow() {
            self.format.narrow().read_if(ring, self.first, |len| len == 1, |found| found == tag)
        } else {
            self.format.read_if(ring, self.first, |len| len == 1, |found| found == tag)
        }
    }

    /// In a group, the position of the first unfilled buffer with this tag.
    #[inline(always)]
    pub fn find_in_group(&self, tag: i32) -> Option<usize> {
        let mut rest = u32::from(self.credited);
        while rest != 0 {
            let position = rest.trailing_zeros() as usize % MAX_GROUP;
            if self.credits[position].tag == tag {
                return Some(position);
            }
            rest &= rest - 1;
        }
        None
    }

    #[inline(always)]
    pub fn credit_at(&self, position: usize) -> &Credit {
        &self.credits[position]
    }

    /// Outside a group, enters the next if it has several buffers and all their credits have come.
    #[inline(never)]
    pub fn open_group(&mut self, ring: &Ring) {
        if self.format.is_narrow() {
            self.open_group_in(self.format.narrow(), ring);
        } else {
            self.open_group_in(self.format, ring);
        }
    }

    #[inline(always)]
    fn open_group_in(&mut self, format: Format, ring: &Ring) {
        let is_group = |len| (2..=MAX_GROUP as u32).contains(&len);
        let Some(first) = format.read_if(ring, self.first, is_group, |_| true) else { return };
        self.credits[0] = first;
        for position in 1..MAX_GROUP {
            if position as u32 == first.group_len {
                break;
            }
            if !self.read_credit(format, ring, position, first.group_len) {
                return;
            }
        }
        let all = ((1u32 << first.group_len) - 1) as u8;
        (self.group_len, self.unmatched, self.credited) = (first.group_len as u8, all, all);
    }

    /// In a new epoch, the rest of the group has its credits sent again.
    fn reread_group(&mut self, ring: &Ring) {
        let (unmatched, len) = (self.unmatched, self.group_len.into());
        if (0..MAX_GROUP).all(|position| {
            unmatched & 1 << position == 0 || self.read_credit(self.format, ring, position, len)
        }) {
            self.credited = unmatched;
        }
    }

    /// Returns whether it has come. One of another length has not, or a send could take a number of the next group.
    #[inline(always)]
    fn read_credit(&mut self, format: Format, ring: &Ring, position: usize, group_len: u32) -> bool {
        let sequence = self.first + position as u64;
        let Some(credit) = format.read_if(ring, sequence, |len| len == group_len, |_| true) else {
            return false;
        };
        self.credits[position] = credit;
        true
    }

    /// Uses up the credit of a receive of one buffer, and returns its number.
    #[inline(always)]
    pub fn take_ungrouped(&mut self) -> u64 {
        self.first += 1;
        self.first - 1
    }

    /// Uses up a credit of the current group. If it was the last, [`Self::close_group`] must follow.
    #[inline(always)]
    pub fn take_grouped(&mut self, position: usize) -> bool {
        self.credited ^= 1 << position;
        self.unmatched = self.credited;
        self.unmatched == 0
    }

    #[inline(always)]
    pub fn close_group(&mut self) {
        self.first += u64::from(std::mem::take(&mut self.group_len));
    }

    #[inline(always)]
    fn credit(&self, ring: &Ring, sequence: u64) -> Option<Credit> {
        self.format.read(ring, sequence).or_else(|| self.format.read_fetched(ring, sequence))
    }

    #[inline(always)]
    pub fn is_in_group(&self) -> bool {
        self.group_len != 0
    }

    #[inline(always)]
    pub fn group_len(&self) -> u8 {
        self.group_len
    }

    #[inline(always)]
    pub fn has_group_credits(&self) -> bool {
        self.credited != 0
    }

    /// The first sequence number of the current group.
    #[inline(always)]
    pub fn first(&self) -> u64 {
        self.first
    }

    /// How many messages have been matched.
    pub fn accepted(&self) -> u64 {
        self.first + u64::from(self.group_len) - u64::from(self.unmatched.count_ones())
    }

    /// The matched messages among the last [`WINDOW`]. All older ones have arrived, or this group had no credits.
    pub fn recently_accepted(&self) -> impl Iterator<Item = u64> {
        let end = self.first + u64::from(self.group_len);
        (end.saturating_sub(WINDOW as u64)..end)
            .filter(|&sequence| sequence < self.first || self.unmatched & 1 << (sequence - self.first) == 0)
    }

    /// Whether the last send found no credit. It says no every so often in any case.
    #[inline(always)]
    pub fn may_skip_search(&self) -> bool {
        self.skips != 0
    }

    /// Follows [`Self::may_skip_search`]. Returns whether a glance still shows no credit.
    #[inline(always)]
    pub fn skip_search(&mut self, ring: &Ring) -> bool {
        self.skips -= 1;
        let is_unchanged = self.watch.is_unchanged(ring);
        if !is_unchanged {
            self.skips = 0;
        }
        is_unchanged
    }

    #[inline(never)]
    pub fn note_no_credit(&mut self) {
        (self.was_starved, self.starved_at) = (true, Some(self.accepted()));
    }

    /// Follows a declined send. Returns the bytes of the receiver's ring to fetch, if that is due.
    ///
    /// `may_be_coalesced` says whether the receiver could be keeping credits back at all.
    pub fn due_fetch(
        &mut self,
        ring: &Ring,
        latency: Duration,
        may_be_coalesced: impl FnOnce() -> bool,
        clock: impl FnOnce() -> Instant,
    ) -> Option<Range<usize>> {
        if self.is_in_group() || self.starved_at != Some(self.first) {
            return None;
        }
        if self.timed.replace(self.first) != Some(self.first) {
            let timer = may_be_coalesced().then(|| CreditFetchTimer::started(clock(), latency));
            self.fetch_timer = timer.unwrap_or_default();
            return None;
        }
        let Advice::Skip(skips) = self.fetch_timer.check(clock) else {
            return Some(self.format.bytes(self.first, MAX_FETCHED.min(WINDOW - slot_of(self.first))));
        };
        (self.watch, self.skips) = (self.format.watch(ring, self.first)?, skips);
        None
    }

    /// Whether a send has been declined for want of a credit since this was last asked.
    pub fn take_starved(&mut self) -> bool {
        self.skips = 0;
        std::mem::take(&mut self.was_starved)
    }

    /// Whether the last send was declined for want of a credit, and that still holds.
    pub fn is_starved(&self, ring: &Ring) -> bool {
        self.starved_at == Some(self.accepted())
            && (self.was_starved || self.credit(ring, self.first).is_none())
    }
}
