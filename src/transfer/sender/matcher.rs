//! Finds the credit that a send may use, and keeps track of a sender that has none.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::SendQueues;
use crate::transfer::credit::{Credit, Format, Ring, Unverified};
use crate::transfer::credit_fetch::{Advice, CreditFetchTimer};
use crate::transfer::{QpLayout, WINDOW, slot_of};

/// The credits that one fetch reads: as many as NCCL has steps in flight.
const MAX_FETCHED: usize = 8;

#[repr(C)]
pub struct Matcher {
    pub format: Format,
    /// The first sequence number of the current group: the oldest receive that has a buffer to fill.
    first: u64,
    /// The group's buffers; 0 until one is matched.
    group_len: u8,
    /// A bit for each of them that is.
    matched: u8,
    /// Sends that may still be declined on a glance at the ring.
    skips: u8,
    /// A send was declined for want of a credit since the last tick.
    was_starved: bool,
    /// [`Self::accepted`] as of the last such send.
    starved_at: Option<u64>,
    /// The sequence number whose credit the timer waits for.
    timed: Option<u64>,
    fetch_timer: CreditFetchTimer,
}

pub struct Match {
    pub sequence: u64,
    pub credit: Credit,
}

impl Matcher {
    pub fn new(layout: &QpLayout) -> Self {
        Self {
            format: Format::of(layout),
            first: 0,
            group_len: 0,
            matched: 0,
            skips: 0,
            was_starved: false,
            starved_at: None,
            timed: None,
            fetch_timer: CreditFetchTimer::default(),
        }
    }

    /// Starts an epoch. It may have several QPs, and then nothing may be fetched.
    pub fn resume(&mut self, layout: &QpLayout) {
        (self.format, self.skips, self.timed) = (Format::of(layout), 0, None);
    }

    /// On one rail and outside a group, what seems to be the next credit, if its receive has one buffer.
    #[inline(always)]
    pub fn peek_ungrouped(&self, ring: &Ring) -> Option<Unverified> {
        self.format.peek_ungrouped(ring, self.first)
    }

    /// Uses up that credit.
    #[inline(always)]
    pub fn take_ungrouped(&mut self) {
        self.first += 1;
    }

    /// The first unfilled buffer with this tag in the current group.
    #[inline(always)]
    pub fn find(&self, ring: &Ring, tag: i32) -> Option<Match> {
        let (mut unmatched, mut len) = (!u32::from(self.matched), self.group_len);
        loop {
            let sequence = self.first + u64::from(unmatched.trailing_zeros());
            let credit = self.credit(ring, sequence)?;
            len = if len == 0 { credit.group_len } else { len };
            // Or a send could take a number of the next group, which a later send would take again.
            if credit.group_len != len {
                return None;
            }
            if credit.tag == tag {
                return Some(Match { sequence, credit });
            }
            unmatched &= unmatched - 1;
            if unmatched.trailing_zeros() >= len.into() {
                return None;
            }
        }
    }

    /// Uses up what [`Self::find`] returned.
    #[inline(always)]
    pub fn take(&mut self, found: &Match) {
        let len = found.credit.group_len;
        let matched = u32::from(self.matched) | 1 << (found.sequence - self.first);
        if matched + 1 == 1 << len {
            (self.first, self.group_len, self.matched) = (self.first + u64::from(len), 0, 0);
        } else {
            (self.group_len, self.matched) = (len, matched as u8);
        }
    }

    #[inline(always)]
    fn credit(&self, ring: &Ring, sequence: u64) -> Option<Credit> {
        self.format.read(ring, sequence).or_else(|| self.format.read_fetched(ring, sequence))
    }

    /// Whether some of a group's buffers are matched, and some are not.
    #[inline(always)]
    pub fn is_in_group(&self) -> bool {
        self.group_len != 0
    }

    /// How many messages have been matched.
    pub fn accepted(&self) -> u64 {
        self.first + u64::from(self.matched.count_ones())
    }

    /// The matched messages among the last [`WINDOW`]. All older ones have arrived, or this group had no credits.
    pub fn recently_accepted(&self) -> impl Iterator<Item = u64> {
        let end = self.first + u64::from(self.group_len);
        (end.saturating_sub(WINDOW as u64)..end)
            .filter(|&sequence| sequence < self.first || self.matched & 1 << (sequence - self.first) != 0)
    }

    /// Whether the last send found no credit, and a glance shows none now. It says no every so often in any case.
    #[inline(always)]
    pub fn skips_search(&mut self, qps: &impl SendQueues) -> bool {
        if self.skips == 0 {
            return false;
        }
        if !self.format.may_have_come(qps.ring(), self.first) {
            self.skips -= 1;
            return true;
        }
        self.skips = 0;
        false
    }

    pub fn note_no_credit(&mut self) {
        (self.was_starved, self.starved_at) = (true, Some(self.accepted()));
    }

    /// Follows a declined send. Returns the bytes of the receiver's ring to fetch, if that is due.
    ///
    /// `may_be_coalesced` says whether the receiver could be keeping credits back at all.
    pub fn due_fetch(
        &mut self,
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
        self.skips = skips;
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
