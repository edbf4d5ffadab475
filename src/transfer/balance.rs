//! Weighs the QPs of each rail so that messages finish in their order, as NCCL waits for them.
//!
//! A QP on a crowded route is *overtaken*: later messages finish before its own. It loses weight until that happens to
//! it no more than to its siblings. One that stays far lighter *lags*, and only another route can help it. Where all
//! share one bottleneck, none is overtaken more than the others, however slow that is.
//!
//! It looks at a few completions after each tick, and reads no clock.

use std::time::Duration;

use super::{QpLayout, QpMask};

const SAMPLES_PER_QP: usize = 8;
/// In messages. NCCL has no more in flight.
const MAX_LATENESS: u64 = 8;
/// Differences of lateness well below this are noise.
const LATENESS_SCALE: f32 = 0.75;
/// A tick changes a weight by at most about twice this. With more, weights swing where a message takes several ticks.
const GAIN: f32 = 0.12;
/// Each change also draws a weight towards its siblings', so that noise cannot add up.
const PULL: f32 = 0.04;
/// Of the heaviest's weight.
const MIN_WEIGHT: f32 = 1.0 / 32.0;
const MAX_LAGGING_WEIGHT: f32 = 0.25;
const MIN_LAG_TIME: Duration = Duration::from_secs(1);
/// Of its rail, seen meanwhile. Over fewer, a weight may be low by chance, and a rebuild costs more than it gains.
const MIN_LAG_SAMPLES: u32 = 128;

#[derive(Default)]
pub struct Balancer {
    rails: Vec<Rail>,
    /// The parts that a message has on each rail, if it is large.
    parts: u64,
    /// The completions that it still wants to see in this tick.
    wanted: usize,
}

struct Rail {
    qps: Vec<Qp>,
    /// The latest part that has finished, counted over all messages.
    newest: u64,
    /// Smoothed over its QPs' recent completions.
    usual_lateness: f32,
}

#[derive(Clone, Copy, Default)]
struct Qp {
    flow_label: u16,
    /// The heaviest of a rail has 1.
    weight: f32,
    /// Since the last tick: its completions, and the sum of how many parts had overtaken each.
    samples: u32,
    lateness: u64,
    /// For how long under load, and for how many of the rail's samples, its weight has been low.
    light_for: (Duration, u32),
}

impl Balancer {
    /// Begins an epoch. A QP that keeps its flow label, and so its route, keeps its weight. Any other gets the mean.
    pub fn resume(&mut self, layout: QpLayout, flow_labels: &[u16]) {
        let (rails, qps_per_rail) = (usize::from(layout.rails), usize::from(layout.qps_per_rail));
        let rail = |rail: usize| {
            let before = self.rails.get(rail).map_or(&[][..], |rail| &rail.qps);
            let label = |place: usize| flow_labels.get(place * rails + rail).copied().unwrap_or(0);
            let kept = |place| {
                before.get(place).filter(|qp: &&Qp| qp.flow_label == label(place) && qp.flow_label != 0)
            };
            let weights: Vec<_> = (0..qps_per_rail).filter_map(kept).map(|qp| qp.weight).collect();
            let mean =
                if weights.is_empty() { 1.0 } else { weights.iter().sum::<f32>() / weights.len() as f32 };
            let qp = |place| Qp {
                flow_label: label(place),
                weight: kept(place).map_or(mean, |qp| qp.weight),
                ..Qp::default()
            };
            let mut rail = Rail { qps: (0..qps_per_rail).map(qp).collect(), newest: 0, usual_lateness: 0.0 };
            rail.normalise();
            rail
        };
        let parts = if layout.split_on_every_qp { qps_per_rail as u64 } else { 1 };
        *self = Self { rails: (0..rails).filter(|_| qps_per_rail > 1).map(rail).collect(), parts, wanted: 0 };
    }

    pub fn wants_completions(&self) -> bool {
        self.wanted > 0
    }

    /// A QP has finished its part of the message with this number. A rail's completions must come in their true order.
    pub fn note_completion(&mut self, qp: usize, sequence: u64) {
        let Some(place) = qp.checked_div(self.rails.len()) else { return };
        let index = qp % self.rails.len();
        let (rail, part) = (&mut self.rails[index], sequence * self.parts + place as u64 % self.parts);
        rail.newest = rail.newest.max(part);
        rail.qps[place].lateness += (rail.newest - part).min(MAX_LATENESS * self.parts);
        rail.qps[place].samples += 1;
        self.wanted = self.wanted.saturating_sub(1);
    }

    /// Takes in the completions since the last call, and asks for more. Work has been in flight for `elapsed`.
    pub fn tick(&mut self, elapsed: Duration) {
        self.rails.iter_mut().for_each(|rail| rail.tick(self.parts as f32, elapsed));
        self.wanted = SAMPLES_PER_QP * self.rails.iter().map(|rail| rail.qps.len()).sum::<usize>();
    }

    /// For each rail, those of its QPs in their order. There are none if a rail has one QP.
    pub fn weights(&self) -> impl Iterator<Item = impl Iterator<Item = f32> + Clone> {
        self.rails.iter().map(|rail| rail.qps.iter().map(|qp| qp.weight))
    }

    pub fn lagging(&self) -> QpMask {
        let places = 0..self.rails.first().map_or(0, |rail| rail.qps.len());
        QpMask::of(places.flat_map(|place| self.rails.iter().map(move |rail| rail.qps[place].lags())))
    }
}

impl Qp {
    fn lags(&self) -> bool {
        self.light_for.0 >= MIN_LAG_TIME && self.light_for.1 >= MIN_LAG_SAMPLES
    }
}

impl Rail {
    fn tick(&mut self, parts: f32, elapsed: Duration) {
        let (samples, lateness) =
            self.qps.iter().fold((0, 0), |sum, qp| (sum.0 + qp.samples, sum.1 + qp.lateness));
        // It remembers about ten completions.
        let (samples, memory) = (samples as f32, 10.0);
        self.usual_lateness = (self.usual_lateness * memory + lateness as f32 / parts) / (memory + samples);
        let (count, total) = (self.qps.len() as f32, self.qps.iter().map(|qp| qp.weight).sum::<f32>());
        for qp in self.qps.iter_mut().filter(|qp| qp.samples > 0) {
            let own =
                std::mem::take(&mut qp.lateness) as f32 / parts / std::mem::take(&mut qp.samples) as f32;
            let step = GAIN * (self.usual_lateness - own) / (self.usual_lateness + own + LATENESS_SCALE);
            let others = (total - qp.weight) / (count - 1.0);
            qp.weight *=
                (1.0 + step) / (1.0 - step) * (1.0 + PULL * (others - qp.weight) / (others + qp.weight));
        }
        self.normalise();
        for qp in &mut self.qps {
            qp.light_for = match qp.light_for {
                _ if qp.weight > MAX_LAGGING_WEIGHT => Default::default(),
                (time, count) => (time + elapsed, count.saturating_add(samples as u32)),
            };
        }
    }

    fn normalise(&mut self) {
        let heaviest = self.qps.iter().map(|qp| qp.weight).fold(0.0, f32::max);
        self.qps.iter_mut().for_each(|qp| qp.weight = (qp.weight / heaviest).max(MIN_WEIGHT));
    }
}
