//! How one pair of NICs fares under load with one peer, and so when it is due for a comparison with a standby.

use std::time::{Duration, Instant};

use super::comparison::{MIN_ADVANTAGE, Verdict};
use super::nic_health::MIN_COMPARISON_DELAY;
use super::penalty::{Penalty, PenaltyRecord};

/// The pause after a comparison that found the pair no worse, or could not tell. Each in a row makes it four times as long.
const PAUSE_IF_NO_WORSE: Duration = Duration::from_secs(60);
const PAUSE_IF_UNCLEAR: Duration = Duration::from_secs(2);
const SECOND_TRIES: u32 = 2;
const MAX_PAUSE: Duration = Duration::from_secs(600);
/// A pair keeps faulting once its QPs have lost packets this often, each time within this of the last.
const MIN_LOSSES: u32 = 3;
const LOSS_WINDOW: Duration = Duration::from_secs(60);
/// The load probes of a penalised pair are up to this many failback delays apart.
const MAX_RETEST_DELAYS: u32 = 16;

#[derive(Default)]
pub struct PairHealth {
    pub penalty: PenaltyRecord,
    /// Some session is comparing it. No other does, and none fails back to it meanwhile.
    pub is_compared: bool,
    /// Since when it is to be compared as soon as it passes a probe, whatever its rate.
    pub doubted_since: Option<Instant>,
    /// Smoothed since the last comparison.
    usual_rate: u64,
    /// The rate has fallen, so a standby that is no better may have met the same bad spine. It is tried this often more.
    second_tries: u32,
    not_before: Option<Instant>,
    comparisons: u32,
    /// How many there were in a row, and when the last was.
    losses: Option<(u32, Instant)>,
    retest: Option<Retest>,
}

/// The load probes for one penalty.
struct Retest {
    penalty: Penalty,
    due: Instant,
    failures: u32,
}

impl PairHealth {
    /// Takes the rate of bulk traffic. Returns whether that is a reason for a comparison now.
    pub fn note_rate(&mut self, rate: u64, link_rate: u64, now: Instant) -> bool {
        let has_fallen = rate.saturating_mul(MIN_ADVANTAGE) < self.usual_rate;
        self.usual_rate = if self.usual_rate == 0 { rate } else { self.usual_rate / 4 * 3 + rate / 4 };
        if has_fallen {
            (self.not_before, self.comparisons, self.second_tries) = (None, 0, SECOND_TRIES);
        }
        rate.saturating_mul(MIN_ADVANTAGE) < link_rate && Some(now) >= self.not_before
    }

    /// QPs that had trusted the pair since then have timed out, or stalled although its probes passed promptly.
    pub fn note_loss(&mut self, trusted_since: Instant, now: Instant) {
        if self.losses.is_some_and(|(_, last)| last >= trusted_since) {
            return;
        }
        let count = self.losses.filter(|_| self.has_lost_packets(now)).map_or(0, |(count, _)| count) + 1;
        self.losses = Some((count, now));
        if count >= MIN_LOSSES {
            self.doubted_since = Some(now);
        }
    }

    pub fn has_lost_packets(&self, now: Instant) -> bool {
        self.losses.is_some_and(|(_, last)| now < last + LOSS_WINDOW)
    }

    /// When the pair is next to be tested for this penalty, which is its own or that of one of its NICs.
    pub fn retest_at(&mut self, penalty: Penalty, failback: Duration, now: Instant) -> Instant {
        self.retest.take_if(|retest| retest.penalty != penalty);
        self.retest
            .get_or_insert(Retest { penalty, due: now + penalty.first_delay(failback), failures: 0 })
            .due
    }

    /// It has no penalty, or cannot be tested. The delay begins anew once it can.
    pub fn cancel_retest(&mut self) {
        self.retest = None;
    }

    /// `None` if the comparison could not be made.
    pub fn end_comparison(&mut self, verdict: Option<&Verdict>, failback: Duration, now: Instant) {
        self.is_compared = false;
        if let Some(retest) = &mut self.retest {
            retest.failures += u32::from(verdict.is_some());
            retest.due = now
                + failback.max(MIN_COMPARISON_DELAY) * MAX_RETEST_DELAYS.min(1 << retest.failures.min(16));
            return;
        }
        let is_settled = verdict == Some(&Verdict::NoWorse) && self.second_tries == 0;
        self.second_tries = self.second_tries.saturating_sub(verdict.is_some().into());
        let pause = if is_settled { PAUSE_IF_NO_WORSE } else { PAUSE_IF_UNCLEAR };
        self.not_before = Some(now + MAX_PAUSE.min(pause * (1 << (2 * self.comparisons.min(8)))));
        self.comparisons += u32::from(verdict.is_some());
        if verdict.is_some() {
            self.usual_rate = 0;
        }
        if matches!(verdict, Some(Verdict::Flawed { .. } | Verdict::BadRoute)) {
            (self.not_before, self.comparisons) = (Some(now + PAUSE_IF_UNCLEAR), 0);
        }
    }
}
