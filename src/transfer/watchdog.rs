//! Notices a QP whose work is not acknowledged. Waiting for the peer to post is never suspect.
//!
//! A *straggler* is a QP that stays silent while its rail's other QPs are idle and answer at once. Neither the NICs nor
//! the peer can be the cause of that, so it stalls sooner.

use std::time::{Duration, Instant};

use super::QpMask;

/// A stall is this many usual waits, if that is longer than the setting.
const WAITS_PER_STALL: u32 = 3;
/// Times the setting.
const MAX_STALL_STRETCH: u32 = 8;
/// With more in flight, a QP that congestion control has slowed may still be sending. NCCL's steps add up to half this.
const MAX_STRAGGLER_BYTES: u64 = 8 << 20;

/// How long a connection's work may stay unacknowledged. It follows the waits on a long or crowded path.
#[derive(Default)]
pub struct StallTimer {
    pub usual_wait: Duration,
    /// When a QP last answered late. Pause frames may have held up all, and the last to go on is no straggler.
    resumed_at: Option<Instant>,
}

impl StallTimer {
    pub fn limit(&self, setting: Duration) -> Duration {
        (WAITS_PER_STALL * self.usual_wait).clamp(setting, setting.saturating_mul(MAX_STALL_STRETCH))
    }

    /// After this much of a QP's silence, its idle siblings get keepalives.
    pub fn sibling_limit(&self, setting: Duration) -> Duration {
        let limit = self.limit(setting);
        (2 * self.usual_wait).clamp(limit / 4, limit / 2)
    }

    /// A wait has ended in an acknowledgement. One outage that heals by itself changes little.
    pub fn note(&mut self, wait: Duration, setting: Duration) {
        self.usual_wait = (3 * self.usual_wait + wait.min(self.limit(setting).saturating_mul(2))) / 4;
    }
}

/// One look at a QP's send queue.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    /// Changes whenever work is acknowledged.
    pub acknowledged: u16,
    pub awaits_completion: bool,
    /// Credits were posted that will bring no completion.
    pub has_unsignalled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stall {
    pub rail: u8,
    pub is_straggler: bool,
}

/// What the watchdogs need of a connection's QPs. QP `n` is on rail `n % rails`.
pub trait WatchedQps {
    fn qp_count(&self) -> usize;
    fn rail_count(&self) -> usize;
    fn reading(&self, qp: usize) -> Reading;
    fn watchdog(&self, qp: usize) -> &Watchdog;
    fn watchdog_mut(&mut self, qp: usize) -> &mut Watchdog;
    /// Posts a signalled empty write, if there is room. The NIC of a slow or stopped peer still acknowledges it.
    fn try_post_keepalive(&mut self, qp: usize) -> bool;
}

/// What holds for one tick.
#[derive(Clone, Copy)]
pub struct Tick {
    pub now: Instant,
    /// `NCCL_KEEL_STALL_MSEC`.
    pub setting: Duration,
    /// The comm waits for something from the peer.
    pub waits_for_peer: bool,
    pub finds_stragglers: bool,
    /// Of the sends that are not yet delivered.
    pub bytes_in_flight: u64,
}

/// Looks at every QP, and posts the keepalives that are due.
pub fn check(qps: &mut impl WatchedQps, timer: &mut StallTimer, tick: Tick) {
    let (Tick { now, setting, .. }, all) = (tick, 0..qps.qp_count());
    let limit = timer.sibling_limit(setting);
    if all.clone().any(|qp| qps.watchdog(qp).ends_long_silence(qps.reading(qp), now, limit)) {
        timer.resumed_at = Some(now);
    }
    if let Some(wait) = all.clone().filter_map(|qp| qps.watchdog(qp).ended_wait(qps.reading(qp), now)).max() {
        timer.note(wait, setting);
    }
    let asked = QpMask::of(all.clone().map(|qp| qps.watchdog(qp).asked == Asked::AtLastCheck));
    for qp in all.clone() {
        let reading = qps.reading(qp);
        if qps.watchdog_mut(qp).check(reading, tick, timer.limit(setting)) {
            send_keepalive(qps, qp, now);
        }
    }
    let limit = timer.sibling_limit(setting);
    let overdue = QpMask::of(all.clone().map(|qp| qps.watchdog(qp).silence(now) >= limit));
    if overdue == QpMask::NONE || stall(qps).is_some() {
        return;
    }
    let rails = qps.rail_count();
    let may_straggle = tick.finds_stragglers
        && tick.bytes_in_flight <= MAX_STRAGGLER_BYTES
        && timer.resumed_at.is_none_or(|time| now >= time + setting / 2);
    for rail in (0..rails).filter(|_| may_straggle) {
        let members = (rail..all.end).step_by(rails);
        let (silent, others): (Vec<_>, Vec<_>) =
            members.clone().partition(|&qp| !qps.watchdog(qp).silence(now).is_zero());
        let answers = others.into_iter().filter(|&qp| asked.contains(qp)).count();
        if 2 * answers >= members.len() && silent.iter().any(|&qp| overdue.contains(qp)) {
            return silent.into_iter().for_each(|qp| qps.watchdog_mut(qp).state = State::Straggling);
        }
    }
    // This also shows every dead route in one stall, even that of a QP with no work.
    for qp in all {
        if !qps.reading(qp).awaits_completion && send_keepalive(qps, qp, now) {
            qps.watchdog_mut(qp).asked = Asked::AtLastCheck;
        }
    }
}

fn send_keepalive(qps: &mut impl WatchedQps, qp: usize, now: Instant) -> bool {
    let is_posted = qps.try_post_keepalive(qp);
    let look = Look::of(qps.reading(qp));
    qps.watchdog_mut(qp).unchanged = Some((look, now));
    is_posted
}

/// What the last [`check`] found, unless an acknowledgement has ended it since.
pub fn stall(qps: &impl WatchedQps) -> Option<Stall> {
    (0..qps.qp_count()).find_map(|qp| {
        let state = qps.watchdog(qp).state_at(qps.reading(qp));
        let rail = (qp % qps.rail_count()) as u8;
        (state != State::Fine).then_some(Stall { rail, is_straggler: state == State::Straggling })
    })
}

#[derive(Clone, Copy, Default)]
pub struct Watchdog {
    /// How the QP looked, and since when.
    unchanged: Option<(Look, Instant)>,
    state: State,
    asked: Asked,
}

/// When it got a keepalive for a silent sibling's sake, if that is still unanswered.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Asked {
    #[default]
    No,
    AtLastCheck,
    Earlier,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Fine,
    Straggling,
    Stalled,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Look {
    acknowledged: u16,
    awaits_completion: bool,
}

impl Look {
    fn of(Reading { acknowledged, awaits_completion, .. }: Reading) -> Self {
        Self { acknowledged, awaits_completion }
    }
}

impl Watchdog {
    /// Whether it has stalled, or has had no acknowledgement for this long.
    pub fn is_silent(&self, qp: Reading, now: Instant, time: Duration) -> bool {
        !self.is_acknowledged(qp) && (self.state != State::Fine || self.silence(now) >= time)
    }

    /// For how long work has waited with no acknowledgement, as of the last check.
    fn silence(&self, now: Instant) -> Duration {
        let waiting = self.unchanged.filter(|(look, _)| look.awaits_completion);
        waiting.map_or(Duration::ZERO, |(_, since)| now.saturating_duration_since(since))
    }

    /// Since the last check.
    fn is_acknowledged(&self, qp: Reading) -> bool {
        self.unchanged.is_some_and(|(look, _)| look.acknowledged != qp.acknowledged)
    }

    fn state_at(&self, qp: Reading) -> State {
        if self.is_acknowledged(qp) { State::Fine } else { self.state }
    }

    /// A sibling's prompt answer says nothing of how long messages take.
    fn ended_wait(&self, qp: Reading, now: Instant) -> Option<Duration> {
        (self.is_acknowledged(qp) && self.asked != Asked::AtLastCheck).then(|| self.silence(now))
    }

    fn ends_long_silence(&self, qp: Reading, now: Instant, limit: Duration) -> bool {
        self.is_acknowledged(qp) && (self.asked == Asked::Earlier || self.silence(now) >= limit)
    }

    /// Returns whether a keepalive is due.
    fn check(&mut self, qp: Reading, Tick { now, waits_for_peer, .. }: Tick, stall: Duration) -> bool {
        let look = Look::of(qp);
        if self.unchanged.is_none_or(|(before, _)| before != look) {
            *self = Self { unchanged: Some((look, now)), ..Self::default() };
        }
        if self.asked == Asked::AtLastCheck {
            self.asked = Asked::Earlier;
        }
        self.unchanged.take_if(|_| !qp.awaits_completion && !waits_for_peer);
        let Some((_, since)) = self.unchanged else { return false };
        let quiet = now.saturating_duration_since(since);
        if qp.awaits_completion && quiet >= stall {
            self.state = State::Stalled;
        }
        !qp.awaits_completion && quiet >= if qp.has_unsignalled { stall / 8 } else { stall }
    }
}

#[cfg(test)]
mod tests;
