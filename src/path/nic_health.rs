//! How each of this process's NICs fares under load, whichever peers it serves: its traffic, errors, flaps and penalty.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::inventory::Inventory;
use super::penalty::{self, Flaw, Penalty, PenaltyChange, PenaltyRecord};
use crate::transfer::Role;

/// A port that has gone down this often within a penalty's lifetime is flapping.
const MIN_FLAPS: usize = 3;
/// Errors between readings that are further apart may be old.
const ERROR_WINDOW: Duration = Duration::from_secs(60);
/// For each NIC and direction: this many comparisons in a row, and then one in this many failback delays.
const COMPARISONS: (u32, u32) = (6, 10);
/// The least that those delays count for.
pub const MIN_COMPARISON_DELAY: Duration = Duration::from_millis(500);
/// The ticks whose counts of bytes are kept. On a fast link a whole comparison fits between two.
const KEPT_COUNTS: usize = 4;
/// For the process: this many connections may draw a lagging QP again at once, and then one in this time.
const REDRAWS: (u32, Duration) = (32, Duration::from_secs(2));

#[derive(Default)]
pub struct NicHealth {
    nics: HashMap<u8, Record>,
    redraws: RateLimit,
}

/// Arrays are by role.
#[derive(Default)]
struct Record {
    /// The totals at the latest ticks, oldest first.
    bytes: VecDeque<(Instant, [u64; 2])>,
    comparisons: [RateLimit; 2],
    compared_at: [Option<Instant>; 2],
    errors: Option<(u64, Instant)>,
    errors_rose_at: Option<Instant>,
    /// `None` before the first tick.
    was_down: Option<bool>,
    went_down_at: Vec<Instant>,
    penalty: PenaltyRecord,
    published: Option<Penalty>,
}

/// One direction of a NIC at one moment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct NicReading {
    /// All that this process's connections have carried on it.
    pub bytes: u64,
    /// How long before the reading that was counted.
    pub age_ms: u16,
    pub has_link_errors: bool,
}

pub struct PenaltyUpdate {
    pub nic: u8,
    pub before: Option<Penalty>,
    pub after: Option<Penalty>,
}

/// A token bucket, kept as the time at which it will be full.
#[derive(Default)]
pub struct RateLimit(Option<Instant>);

impl RateLimit {
    pub fn take(&mut self, burst: u32, interval: Duration, now: Instant) -> bool {
        let full_at = self.0.map_or(now, |time| time.max(now)) + interval;
        let has_token = full_at <= now + interval * burst;
        self.0 = if has_token { Some(full_at) } else { self.0 };
        has_token
    }
}

impl NicHealth {
    fn record(&mut self, nic: u8) -> &mut Record {
        self.nics.entry(nic).or_default()
    }

    /// Takes what each NIC has carried since the last call, by role.
    pub fn add_bytes(&mut self, carried: &[[u64; 2]], now: Instant) {
        for (new, nic) in carried.iter().zip(0..) {
            let counts = &mut self.record(nic).bytes;
            let before = counts.back().map_or([0; 2], |&(_, totals)| totals);
            counts.retain(|&(at, _)| at < now);
            counts.push_back((now, [0, 1].map(|role| before[role] + new[role])));
            counts.drain(..counts.len().saturating_sub(KEPT_COUNTS));
        }
    }

    /// `total` is the sum of the port's error counters.
    pub fn note_link_errors(&mut self, nic: u8, total: u64, now: Instant) {
        let record = self.record(nic);
        if record
            .errors
            .replace((total, now))
            .is_some_and(|(before, at)| total > before && now < at + ERROR_WINDOW)
        {
            record.errors_rose_at = Some(now);
        }
    }

    /// A comparison's first reading has the oldest count, and the others have the latest.
    pub fn read(&mut self, nic: u8, role: Role, is_first: bool, now: Instant) -> NicReading {
        let record = self.record(nic);
        let has_link_errors = record.errors_rose_at.is_some_and(|at| now < at + ERROR_WINDOW);
        let count = if is_first { record.bytes.front() } else { record.bytes.back() };
        let (at, totals) = count.copied().unwrap_or((now, [0; 2]));
        let age_ms = now.saturating_duration_since(at).as_millis().try_into().unwrap_or(u16::MAX);
        NicReading { bytes: totals[role as usize], age_ms, has_link_errors }
    }

    /// Whether a comparison may begin on the NIC. Their probes add to its load, and two at once would disturb each other.
    pub fn admit_comparison(&mut self, nic: u8, role: Role, failback: Duration, now: Instant) -> bool {
        let (record, (burst, delays)) = (self.record(nic), COMPARISONS);
        let failback = failback.max(MIN_COMPARISON_DELAY);
        let last = &mut record.compared_at[role as usize];
        let is_admitted = last.is_none_or(|last| now >= last + failback)
            && record.comparisons[role as usize].take(burst, failback * delays, now);
        *last = if is_admitted { Some(now) } else { *last };
        is_admitted
    }

    pub fn admit_redraw(&mut self, now: Instant) -> bool {
        self.redraws.take(REDRAWS.0, REDRAWS.1, now)
    }

    pub fn change_penalty(&mut self, nic: u8, change: PenaltyChange, now: Instant) {
        self.record(nic).penalty.change(change, now);
    }

    /// Counts flaps. Gives the penalties that have changed since the last call, which the inventory is to follow.
    pub fn tick(&mut self, inventory: &Inventory, now: Instant) -> Vec<PenaltyUpdate> {
        let update = |nic| {
            let (record, is_down) = (self.record(nic), inventory.is_down(nic));
            if record.was_down.replace(is_down) == Some(false) && is_down {
                record.went_down_at.retain(|&at| now < at + penalty::LIFETIME);
                record.went_down_at.insert(0, now);
                record.went_down_at.truncate(MIN_FLAPS);
                if record.went_down_at.len() == MIN_FLAPS {
                    record.penalty.change(PenaltyChange::Impose(Flaw::FLAPPING), now);
                }
            }
            let after = record.penalty.get(now);
            let before = std::mem::replace(&mut record.published, after);
            (before != after).then_some(PenaltyUpdate { nic, before, after })
        };
        inventory.indices().filter_map(update).collect()
    }
}
