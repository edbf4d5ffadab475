//! A comm's counters. The data path only adds up bytes and times a few sends; the service's tick samples the waits.

use std::time::{Duration, Instant};

use crate::handle::Handle;
use crate::observe::counters::Counters;
use crate::transfer::Role;

/// Requests between two samples. One more is a prime, so that no pattern of NCCL's falls in step with it.
const MAX_SAMPLE_STRIDE: u32 = 250;
/// How fast a rail's rate and share forget.
const MEMORY: Duration = Duration::from_secs(1);
/// With less work than this, a rail's rate is mostly sampling error.
const MIN_BUSY: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

/// Gravest first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Wire,
    Credit,
    Data,
}

/// One look at what a comm waits for. Each wait comes with a number that changes when it moves.
pub type Waits = [(Wait, Option<u64>); 3];

pub struct CommStats {
    bytes_done: u64,
    /// Posts that may take the short way before the next sample.
    pub until_sample: u32,
    stride: u32,
    /// The send that is being timed.
    sampled: Handle,
    sampled_at: Instant,
    pub latest_latency: Duration,
    /// Of the epoch that runs, or ran last.
    pub rails: Vec<RailStats>,
    waiting: Option<((Wait, u64), Instant)>,
    /// What has not been drained, apart from traffic.
    fresh: Box<Counters>,
    drained: Traffic,
}

pub struct RailStats {
    pub nic: usize,
    /// Parts of messages. Kept only beside other rails: a lone one carries all.
    pub carried: Traffic,
    drained: Traffic,
    bytes_at_tick: Option<u64>,
    recent_bytes: f32,
    recent_busy: Duration,
    share: (f32, Instant),
}

/// What a comm has counted since it was last asked.
pub struct CounterDelta {
    pub all: Counters,
    /// With each NIC's index. They differ from `all` in their traffic.
    pub rails: Vec<(usize, Counters)>,
}

impl CommStats {
    pub fn new() -> Self {
        Self {
            bytes_done: 0,
            until_sample: 0,
            stride: 0,
            sampled: Handle::NULL,
            sampled_at: Instant::now(),
            latest_latency: Duration::ZERO,
            rails: Vec::new(),
            waiting: None,
            fresh: Box::default(),
            drained: Traffic::default(),
        }
    }

    /// Counts a post. True if it is a sample; those are dense at first, so that a quiet comm has some too.
    pub fn is_sample(&mut self) -> bool {
        let is_sample = self.until_sample == 0;
        if is_sample {
            self.stride = (2 * self.stride + 1).min(MAX_SAMPLE_STRIDE);
        }
        self.until_sample = if is_sample { self.stride } else { self.until_sample - 1 };
        is_sample
    }

    pub fn begin_timing(&mut self, send: Handle) {
        if self.sampled.is_null() {
            (self.sampled, self.sampled_at) = (send, Instant::now());
        }
    }

    #[inline(always)]
    pub fn count_done(&mut self, request: Handle, size: u32) {
        self.bytes_done += u64::from(size);
        if request == self.sampled {
            self.end_timing();
        }
    }

    #[cold]
    #[inline(never)]
    fn end_timing(&mut self) {
        (self.sampled, self.latest_latency) = (Handle::NULL, self.sampled_at.elapsed());
        self.fresh.latency.record(self.latest_latency);
    }

    /// Each wait that holds now is taken to have held for all of `elapsed`.
    pub fn tick(&mut self, waits: Waits, is_busy: impl Fn(usize) -> bool, now: Instant, elapsed: Duration) {
        let holding = waits.into_iter().filter_map(|(wait, mark)| Some((wait, mark?)));
        for (wait, _) in holding.clone() {
            *match wait {
                Wait::Wire => &mut self.fresh.wire_wait_ms,
                Wait::Credit => &mut self.fresh.credit_wait_ms,
                Wait::Data => &mut self.fresh.data_wait_ms,
            } += elapsed.as_millis() as u64;
        }
        let unchanged = |look| self.waiting.filter(|&(before, _)| before == look);
        self.waiting = holding.map(|look| unchanged(look).unwrap_or((look, now))).next();
        let alone = (self.rails.len() == 1).then_some(self.bytes_done);
        for (index, rail) in self.rails.iter_mut().enumerate() {
            rail.tick(alone.unwrap_or(rail.carried.bytes), is_busy(index), now, elapsed);
        }
    }

    /// The gravest of `waits`, and for how long nothing has moved.
    pub fn waiting(&self, waits: Waits, now: Instant) -> Option<(Wait, Duration)> {
        let look = waits.into_iter().find_map(|(wait, mark)| Some((wait, mark?)))?;
        let since = self.waiting.filter(|&(before, _)| before == look).map_or(now, |(_, since)| since);
        Some((look.0, now.saturating_duration_since(since)))
    }

    pub fn drain(&mut self, role: Role, messages_done: u64) -> CounterDelta {
        let fresh = std::mem::take(&mut *self.fresh);
        let with = |traffic: Traffic| {
            let sent = if role == Role::Sender { traffic } else { Traffic::default() };
            let Traffic { messages, bytes } = traffic;
            Counters {
                messages,
                bytes,
                messages_sent: sent.messages,
                bytes_sent: sent.bytes,
                ..fresh.clone()
            }
        };
        let all = self.drained.catch_up(Traffic { messages: messages_done, bytes: self.bytes_done });
        let is_alone = self.rails.len() == 1;
        let of_rail = |rail: &mut RailStats| {
            (rail.nic, with(if is_alone { all } else { rail.drained.catch_up(rail.carried) }))
        };
        CounterDelta { all: with(all), rails: self.rails.iter_mut().map(of_rail).collect() }
    }
}

impl Traffic {
    pub fn add(&mut self, more: Self) {
        *self = Self { messages: self.messages + more.messages, bytes: self.bytes + more.bytes };
    }

    /// Returns what was missing.
    fn catch_up(&mut self, total: Self) -> Self {
        let before = std::mem::replace(self, total);
        Self { messages: total.messages - before.messages, bytes: total.bytes - before.bytes }
    }
}

impl RailStats {
    pub fn new(nic: usize) -> Self {
        Self {
            nic,
            carried: Traffic::default(),
            drained: Traffic::default(),
            bytes_at_tick: None,
            recent_bytes: 0.0,
            recent_busy: Duration::ZERO,
            share: (0.0, Instant::now()),
        }
    }

    fn tick(&mut self, bytes: u64, is_busy: bool, now: Instant, elapsed: Duration) {
        let kept = remembered_after(elapsed);
        self.share = (self.busy_share(now) + if is_busy { 1.0 - kept } else { 0.0 }, now);
        let Some(before) = self.bytes_at_tick.replace(bytes) else { return };
        if is_busy {
            self.recent_bytes *= kept;
            self.recent_busy = self.recent_busy.mul_f32(kept) + elapsed;
        }
        self.recent_bytes += (bytes - before) as f32;
    }

    pub fn busy_share(&self, now: Instant) -> f32 {
        (self.share.0 * remembered_after(now.saturating_duration_since(self.share.1))).min(1.0)
    }

    pub fn busy_bytes_per_s(&self) -> Option<u64> {
        (self.recent_busy >= MIN_BUSY).then(|| (self.recent_bytes / self.recent_busy.as_secs_f32()) as u64)
    }
}

fn remembered_after(time: Duration) -> f32 {
    // Close to an exponential, without needing libm.
    (1.0 + time.div_duration_f32(MEMORY) / 16.0).powi(-16)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(100);

    fn waits(wire: Option<u64>, credit: Option<u64>) -> Waits {
        [(Wait::Wire, wire), (Wait::Credit, credit), (Wait::Data, None)]
    }

    #[test]
    fn waits_add_up_apart_and_the_gravest_is_timed_from_its_last_move() {
        let (mut stats, start) = (CommStats::new(), Instant::now());
        let looks = [waits(Some(1), None), waits(Some(2), Some(9)), waits(Some(2), Some(9))];
        for (tick, look) in (0..).zip(looks) {
            stats.tick(look, |_| false, start + TICK * tick, TICK);
        }
        assert!(stats.waiting(looks[2], start + TICK * 5) == Some((Wait::Wire, TICK * 4)));
        assert!(
            stats.waiting(waits(None, Some(9)), start + TICK * 5) == Some((Wait::Credit, Duration::ZERO))
        );
        let counted = stats.drain(Role::Sender, 0).all;
        assert_eq!((counted.wire_wait_ms, counted.credit_wait_ms, counted.data_wait_ms), (300, 200, 0));
        assert_eq!(stats.drain(Role::Sender, 0).all, Counters::default());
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
