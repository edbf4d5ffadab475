//! The health of the paths to one peer. All sessions with it share this, and it holds no verbs object.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::gids::GidPair;
use super::pair_health::PairHealth;
use super::penalty::Penalty;
use super::{Pair, Priority, Rail, Timing};

/// Of the failback delay, for a pair that flaps.
const MAX_DOUBLINGS: u32 = 6;
/// A failback waits for a comparison to begin for this many of its delays.
const MAX_DOUBT_DELAYS: u32 = 2;
/// A round trip tells of a pair's queues for this long.
const ROUND_TRIP_LIFETIME: Duration = Duration::from_secs(10);

/// The revisions of a pair's two NICs.
pub type Revisions = (u32, u32);

#[derive(Clone, Debug)]
pub struct ProbeResult {
    /// The largest MTU that passed, or why none did.
    pub outcome: Result<u32, String>,
    pub at: Instant,
    /// Its writes had to queue, or were retransmitted.
    pub was_slow: bool,
    /// The addresses that passed.
    pub gids: GidPair,
    /// The one that passed, or 0.
    pub flow_label: u16,
    is_label_claimed: bool,
    revisions: Revisions,
}

impl ProbeResult {
    /// `None` unless it passed.
    pub fn rail(&self, pair: Pair) -> Option<Rail> {
        Some(Rail { pair, gids: self.gids, mtu: *self.outcome.as_ref().ok()? })
    }
}

#[derive(Default)]
pub struct PathTable {
    records: HashMap<Pair, Record>,
    has_news: bool,
    /// How long the last probe that passed took, queueing included. It shows how loaded the two hosts are.
    pub pass_time: Duration,
    /// Of any probe's writes. It shows how far away the peer is.
    least_round_trip: Option<Duration>,
}

/// A probe that some session is making.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeState {
    /// It may only be waiting for a thread, for however long.
    Running,
    Late(Instant, Lateness),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lateness {
    /// As when an address does not resolve. Congestion does not cause this.
    BlockedCall,
    UnacknowledgedWrites,
}

#[derive(Default)]
struct Record {
    result: Option<ProbeResult>,
    probe: Option<ProbeState>,
    /// Apart from the other, since no urgent session may wait for it.
    background_probe: Option<ProbeState>,
    /// When the first session met the pair's latest trouble.
    suspected_at: Option<Instant>,
    good_since: Option<Instant>,
    ever_good: bool,
    failures: Option<Failures>,
    /// Since when one of its ports has been down, at these revisions.
    down: Option<(Revisions, Instant)>,
    faults: u32,
    last_fault: Option<Instant>,
    /// Of its last probe's writes, and when they ended.
    round_trip: Option<(Duration, Instant)>,
    /// Most pairs never need one.
    health: Option<Box<PairHealth>>,
}

/// A pair's failed probes since its last pass.
#[derive(Clone, Copy)]
pub struct Failures {
    pub count: u32,
    pub first: Instant,
    pub last: Instant,
}

/// What to do about a better pair that a session is not using.
#[derive(Debug, PartialEq, Eq)]
pub enum Failback {
    Probe,
    WaitUntil(Instant),
    Ready,
}

impl PathTable {
    pub fn result(&self, pair: Pair, revisions: Revisions) -> Option<&ProbeResult> {
        self.records.get(&pair)?.result.as_ref().filter(|result| result.revisions == revisions)
    }

    pub fn failures(&self, pair: Pair, revisions: Revisions) -> Option<Failures> {
        self.result(pair, revisions).and(self.records.get(&pair)?.failures)
    }

    pub fn health(&mut self, pair: Pair) -> &mut PairHealth {
        self.records.entry(pair).or_default().health.get_or_insert_default()
    }

    /// `None` until [`Self::health`] has been called for the pair.
    pub fn known_health(&mut self, pair: Pair) -> Option<&mut PairHealth> {
        self.records.get_mut(&pair)?.health.as_deref_mut()
    }

    pub fn penalty(&self, pair: Pair, now: Instant) -> Option<Penalty> {
        self.records.get(&pair)?.health.as_ref()?.penalty.get(now)
    }

    pub fn penalties(&self, now: Instant) -> Vec<(Pair, Penalty)> {
        self.records
            .iter()
            .filter_map(|(&pair, record)| Some((pair, record.health.as_ref()?.penalty.get(now)?)))
            .collect()
    }

    /// The flow label with which the pair last passed, for the first caller only.
    pub fn claim_flow_label(&mut self, pair: Pair) -> Option<u16> {
        let result = self.records.get_mut(&pair)?.result.as_mut().filter(|result| result.flow_label != 0)?;
        (!std::mem::replace(&mut result.is_label_claimed, true)).then_some(result.flow_label)
    }

    pub fn note_round_trip(&mut self, pair: Pair, time: Duration, now: Instant) {
        self.least_round_trip = Some(self.least_round_trip.map_or(time, |least| least.min(time)));
        self.records.entry(pair).or_default().round_trip = Some((time, now));
    }

    /// `None` until some probe's writes have been acknowledged.
    pub fn least_round_trip(&self) -> Option<Duration> {
        self.least_round_trip
    }

    /// What a write on the pair takes now, with its queues.
    pub fn round_trip(&self, pair: Pair, now: Instant) -> Duration {
        let latest = self.records.get(&pair).and_then(|record| record.round_trip);
        let latest = latest.filter(|&(_, at)| now < at + ROUND_TRIP_LIFETIME).map(|(time, _)| time);
        latest.or(self.least_round_trip).unwrap_or_default()
    }

    /// Whatever the NICs' revisions were then.
    pub fn failure_count(&self, pair: Pair) -> u32 {
        self.records.get(&pair).and_then(|record| record.failures).map_or(0, |failures| failures.count)
    }

    pub fn has_ever_passed(&self, pair: Pair) -> bool {
        self.records.get(&pair).is_some_and(|record| record.ever_good)
    }

    pub fn down_since(&self, pair: Pair, revisions: Revisions) -> Option<Instant> {
        self.records.get(&pair)?.down.filter(|&(then, _)| then == revisions).map(|(_, since)| since)
    }

    /// One of the pair's ports is down. The first time that is given for these revisions stands.
    pub fn note_port_down(&mut self, pair: Pair, revisions: Revisions, since: Instant) {
        let since = self.down_since(pair, revisions).unwrap_or(since);
        self.records.entry(pair).or_default().down = Some((revisions, since));
    }

    /// Whatever the NICs' revisions were then.
    pub fn last_probed_at(&self, pair: Pair) -> Option<Instant> {
        Some(self.records.get(&pair)?.result.as_ref()?.at)
    }

    /// The probe of the pair whose result a session of this priority waits for.
    pub fn probe(&self, pair: Pair, priority: Priority) -> Option<ProbeState> {
        let record = self.records.get(&pair)?;
        record.probe.or(record.background_probe.filter(|_| priority == Priority::Background))
    }

    pub fn set_probe(&mut self, pair: Pair, priority: Priority, state: Option<ProbeState>) {
        let record = self.records.entry(pair).or_default();
        *if priority == Priority::Background { &mut record.background_probe } else { &mut record.probe } =
            state;
    }

    /// Sessions that wait for a path are to look again.
    pub fn announce(&mut self) {
        self.has_news = true;
    }

    /// Whether [`Self::announce`] has been called since this was.
    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
    }

    /// A session doubts a pair that it has trusted since `trusted_since`. Returns when the first session met that fault.
    pub fn suspect(&mut self, pair: Pair, trusted_since: Instant, timing: &Timing, now: Instant) -> Instant {
        let suspected_at = &mut self.records.entry(pair).or_default().suspected_at;
        suspected_at.take_if(|at| *at <= trusted_since || now >= *at + timing.same_fault_within);
        *suspected_at.get_or_insert(now)
    }

    pub fn record(
        &mut self,
        pair: Pair,
        revisions: Revisions,
        outcome: Result<u32, String>,
        now: Instant,
    ) -> &mut ProbeResult {
        let record = self.records.entry(pair).or_default();
        if record.result.as_ref().is_some_and(|result| result.revisions != revisions) {
            (record.good_since, record.failures) = (None, None);
        }
        if outcome.is_ok() {
            record.good_since.get_or_insert(now);
            (record.ever_good, record.failures) = (true, None);
        } else {
            record.good_since = None;
            let failures = record.failures.get_or_insert(Failures { count: 0, first: now, last: now });
            (failures.count, failures.last) = (failures.count.saturating_add(1), now);
        }
        record.result.insert(ProbeResult {
            outcome,
            at: now,
            was_slow: false,
            gids: GidPair::default(),
            flow_label: 0,
            is_label_claimed: false,
            revisions,
        })
    }

    /// A session left this pair because it failed. It counts once for all that had trusted the pair from before.
    pub fn note_fault(&mut self, pair: Pair, trusted_since: Instant, timing: &Timing, now: Instant) {
        let record = self.records.entry(pair).or_default();
        match record.last_fault {
            Some(last) if last >= trusted_since => return,
            Some(last) if now.saturating_duration_since(last) < timing.flap_window => record.faults += 1,
            _ => record.faults = 0,
        }
        (record.good_since, record.last_fault) = (None, Some(now));
    }

    /// A pair must pass probes for `delay`, doubled for each recent fault, before sessions go back to it.
    pub fn failback(
        &self,
        pair: Pair,
        revisions: Revisions,
        delay: Duration,
        timing: &Timing,
        now: Instant,
    ) -> Failback {
        let (Some(record), Some(result)) = (self.records.get(&pair), self.result(pair, revisions)) else {
            return Failback::Probe;
        };
        let backoff = |max: Duration| {
            let Some(Failures { count, first, last }) = record.failures else { return Duration::ZERO };
            // A search's quick retries do not lengthen it.
            let by_time = last.saturating_duration_since(first) + 2 * timing.first_recheck;
            max.min(timing.first_recheck * (1 << count.min(16))).min(by_time)
        };
        let next_probe = match (&result.outcome, record.good_since) {
            (Ok(_), Some(since)) => {
                let proven_at = since + delay * (1 << record.faults.min(MAX_DOUBLINGS));
                if result.at >= proven_at && now.saturating_duration_since(result.at) < timing.max_recheck {
                    // A NIC admits only so many comparisons, so one that is due may never come.
                    let may_wait = now < proven_at + MAX_DOUBT_DELAYS * delay;
                    let awaits_comparison = |health: &PairHealth| {
                        health.is_compared || may_wait && health.doubted_since.is_some()
                    };
                    return if record.health.as_deref().is_some_and(awaits_comparison) {
                        Failback::WaitUntil(now + timing.first_recheck)
                    } else {
                        Failback::Ready
                    };
                }
                proven_at.min(result.at + timing.max_recheck)
            }
            (Ok(_), None) => now,
            (Err(_), _) if record.ever_good => result.at + backoff(timing.max_recheck),
            (Err(_), _) => result.at + timing.max_recheck + backoff(timing.max_recheck_never_worked),
        };
        if next_probe <= now { Failback::Probe } else { Failback::WaitUntil(next_probe) }
    }
}
