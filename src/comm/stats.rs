//! A comm's counters. The data path only adds up bytes; the tick samples the waits.

use std::time::{Duration, Instant};

use crate::observe::counters::Counters;
use crate::rdma::completion::Traffic;
use crate::rdma::qp_set::QpSet;
use crate::transfer::Role;

/// The time constant with which a rail's rate and share forget.
const DECAY_TIME: Duration = Duration::from_secs(1);
/// With less work than this, a rail's rate is mostly sampling error.
const MIN_BUSY: Duration = Duration::from_millis(400);

/// What a comm can wait for, gravest first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Acknowledgement,
    Credit,
    Data,
}

/// What a comm waits for at one moment. Each wait that holds has a number that changes when it moves.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Waits {
    pub acknowledgement: Option<u64>,
    pub credit: Option<u64>,
    pub data: Option<u64>,
}

/// A wait, and how far it has moved.
#[derive(Clone, Copy, PartialEq, Eq)]
struct WaitMark(Wait, u64);

impl Waits {
    fn gravest(self) -> Option<WaitMark> {
        let mark = |wait, mark: Option<u64>| Some(WaitMark(wait, mark?));
        mark(Wait::Acknowledgement, self.acknowledgement)
            .or(mark(Wait::Credit, self.credit))
            .or(mark(Wait::Data, self.data))
    }
}

/// What every message touches comes last, next to the comm's endpoint.
#[repr(C)]
pub struct CommStats {
    role: Role,
    latest_latency: Duration,
    /// Of the epoch that runs, or ran last.
    pub rails: Vec<RailStats>,
    /// The gravest wait, and since when it has not moved.
    waiting: Option<(WaitMark, Instant)>,
    /// What has not been drained, apart from traffic.
    undrained: Box<Counters>,
    drained: Traffic,
    bytes_done: u64,
}

pub struct RailStats {
    /// The index of this end's NIC.
    pub nic: usize,
    /// Counted only beside other rails: a single one carries all.
    carried: Traffic,
    drained: Traffic,
    bytes_at_tick: Option<u64>,
    /// Between the last two ticks.
    pub new_bytes: u64,
    recent_bytes: f32,
    recent_busy: Duration,
    /// The share of recent time in which it was busy, as of `share_at`.
    share: f32,
    share_at: Instant,
}

/// What a comm has counted since it was last asked.
pub struct CounterDelta {
    pub all: Counters,
    /// With each NIC's index. They differ from `all` in their traffic.
    pub rails: Vec<(usize, Counters)>,
}

impl CommStats {
    pub fn new(role: Role) -> Self {
        Self {
            role,
            bytes_done: 0,
            latest_latency: Duration::ZERO,
            rails: Vec::new(),
            waiting: None,
            undrained: Box::default(),
            drained: Traffic::default(),
        }
    }

    pub fn begin_epoch(&mut self, qps: &QpSet) {
        self.rails = qps.nics().map(|nic| RailStats::new(nic.index)).collect();
    }

    #[inline(always)]
    pub fn count_done(&mut self, size: u32) {
        self.bytes_done += u64::from(size);
    }

    pub fn bytes_done(&self) -> u64 {
        self.bytes_done
    }

    pub fn record_latency(&mut self, latency: Duration) {
        self.latest_latency = latency;
        self.undrained.latency.record(latency);
    }

    pub fn latest_latency(&self) -> Duration {
        self.latest_latency
    }

    /// Copies what each rail has carried.
    pub fn read_rails(&mut self, qps: Option<&QpSet>) {
        for (rail, carried) in self.rails.iter_mut().zip(qps.into_iter().flat_map(QpSet::traffic)) {
            rail.carried = carried;
        }
    }

    /// Takes a sample. What holds now is taken to have held for all of `elapsed`.
    pub fn tick(
        &mut self,
        waits: Waits,
        qps: Option<&QpSet>,
        is_sending: bool,
        now: Instant,
        elapsed: Duration,
    ) {
        let waited_ms = |wait: Option<u64>| wait.map_or(0, |_| elapsed.as_millis() as u64);
        self.undrained.wire_wait_ms += waited_ms(waits.acknowledgement);
        self.undrained.credit_wait_ms += waited_ms(waits.credit);
        self.undrained.data_wait_ms += waited_ms(waits.data);
        self.waiting = waits.gravest().map(|mark| (mark, self.unmoved_since(mark).unwrap_or(now)));
        self.read_rails(qps);
        let of_only_rail = (self.rails.len() == 1).then_some(self.bytes_done);
        for (index, rail) in self.rails.iter_mut().enumerate() {
            let is_busy = is_sending && qps.is_some_and(|qps| qps.is_busy(index));
            rail.tick(of_only_rail.unwrap_or(rail.carried.bytes), is_busy, now, elapsed);
        }
    }

    fn unmoved_since(&self, mark: WaitMark) -> Option<Instant> {
        self.waiting.filter(|&(before, _)| before == mark).map(|(_, since)| since)
    }

    /// The gravest of `waits`, and for how long it has not moved.
    pub fn waiting(&self, waits: Waits, now: Instant) -> Option<(Wait, Duration)> {
        let mark = waits.gravest()?;
        Some((mark.0, now.saturating_duration_since(self.unmoved_since(mark).unwrap_or(now))))
    }

    /// What was counted since the last call. `messages_done` is the comm's total, if it is known.
    pub fn drain(&mut self, messages_done: Option<u64>) -> CounterDelta {
        let (undrained, role) = (std::mem::take(&mut *self.undrained), self.role);
        let with = |traffic: Traffic| {
            let sent = if role == Role::Sender { traffic } else { Traffic::default() };
            let Traffic { messages, bytes } = traffic;
            Counters {
                messages,
                bytes,
                messages_sent: sent.messages,
                bytes_sent: sent.bytes,
                ..undrained.clone()
            }
        };
        let total =
            Traffic { messages: messages_done.unwrap_or(self.drained.messages), bytes: self.bytes_done };
        let (all, has_one_rail) = (catch_up(&mut self.drained, total), self.rails.len() == 1);
        let of_rail = |rail: &mut RailStats| {
            (rail.nic, with(if has_one_rail { all } else { catch_up(&mut rail.drained, rail.carried) }))
        };
        CounterDelta { all: with(all), rails: self.rails.iter_mut().map(of_rail).collect() }
    }
}

/// Raises `drained` to `total`, and returns the difference.
fn catch_up(drained: &mut Traffic, total: Traffic) -> Traffic {
    let before = std::mem::replace(drained, total);
    Traffic { messages: total.messages - before.messages, bytes: total.bytes - before.bytes }
}

impl RailStats {
    fn new(nic: usize) -> Self {
        Self {
            nic,
            carried: Traffic::default(),
            drained: Traffic::default(),
            bytes_at_tick: None,
            new_bytes: 0,
            recent_bytes: 0.0,
            recent_busy: Duration::ZERO,
            share: 0.0,
            share_at: Instant::now(),
        }
    }

    fn tick(&mut self, bytes: u64, is_busy: bool, now: Instant, elapsed: Duration) {
        let kept = remembered_after(elapsed);
        (self.share, self.share_at) = (self.busy_share(now) + if is_busy { 1.0 - kept } else { 0.0 }, now);
        let Some(before) = self.bytes_at_tick.replace(bytes) else { return };
        self.new_bytes = bytes - before;
        if is_busy {
            self.recent_bytes *= kept;
            self.recent_busy = self.recent_busy.mul_f32(kept) + elapsed;
        }
        self.recent_bytes += self.new_bytes as f32;
    }

    pub fn busy_share(&self, now: Instant) -> f32 {
        (self.share * remembered_after(now.saturating_duration_since(self.share_at))).min(1.0)
    }

    pub fn busy_bytes_per_s(&self) -> Option<u64> {
        (self.recent_busy >= MIN_BUSY).then(|| (self.recent_bytes / self.recent_busy.as_secs_f32()) as u64)
    }
}

fn remembered_after(time: Duration) -> f32 {
    // Close to an exponential, without needing libm.
    (1.0 + time.div_duration_f32(DECAY_TIME) / 16.0).powi(-16)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(100);

    fn waits(acknowledgement: Option<u64>, credit: Option<u64>) -> Waits {
        Waits { acknowledgement, credit, data: None }
    }

    #[test]
    fn waits_add_up_apart_and_the_gravest_is_timed_from_its_last_move() {
        let (mut stats, start) = (CommStats::new(Role::Sender), Instant::now());
        let looks = [waits(Some(1), None), waits(Some(2), Some(9)), waits(Some(2), Some(9))];
        for (tick, look) in (0..).zip(looks) {
            stats.tick(look, None, false, start + TICK * tick, TICK);
        }
        assert!(stats.waiting(looks[2], start + TICK * 5) == Some((Wait::Acknowledgement, TICK * 4)));
        assert!(
            stats.waiting(waits(None, Some(9)), start + TICK * 5) == Some((Wait::Credit, Duration::ZERO))
        );
        let counted = stats.drain(None).all;
        assert_eq!((counted.wire_wait_ms, counted.credit_wait_ms, counted.data_wait_ms), (300, 200, 0));
        assert_eq!(stats.drain(None).all, Counters::default());
    }

    #[test]
    fn a_rails_rate_follows_a_slowdown_and_ignores_idle_time() {
        let (mut rail, mut now, mut bytes) = (RailStats::new(0), Instant::now(), 0);
        let mut run = |rail: &mut RailStats, each_tick: u64| {
            for _ in 0..80 {
                (now, bytes) = (now + TICK, bytes + each_tick);
                rail.tick(bytes, each_tick > 0, now, TICK);
            }
            (rail.busy_bytes_per_s().unwrap(), rail.busy_share(now))
        };
        assert!(matches!(run(&mut rail, 100_000), (990_000..=1_010_000, 0.99..)));
        assert!(matches!(run(&mut rail, 10_000), (99_000..=101_000, 0.99..)));
        assert!(matches!(run(&mut rail, 0), (99_000..=101_000, ..0.01)));
    }
}
