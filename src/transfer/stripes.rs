//! Shares messages among rails so that they finish together, without reading a clock.
//!
//! Each rail's backlog is filled up in proportion to its weight. A rail that finishes a stripe visibly last
//! loses a little weight.

use super::{LINE, MAX_RAILS, QpLayout};

/// Below this, a second write and completion cost more than the second rail saves.
const MIN_PART: u32 = 8192;
const FULL_WEIGHT: u64 = 1 << 12;
const MIN_WEIGHT: u64 = FULL_WEIGHT / 64;

pub struct Stripes {
    layout: QpLayout,
    rails: [Rail; MAX_RAILS],
    turn: usize,
}

#[derive(Clone, Copy)]
struct Rail {
    weight: u64,
    backlog: u64,
    next_lane: usize,
}

impl Stripes {
    pub fn new(layout: QpLayout) -> Self {
        Self { layout, rails: [Rail { weight: FULL_WEIGHT, backlog: 0, next_lane: 0 }; MAX_RAILS], turn: 0 }
    }

    pub fn is_striped(&self, len: u32) -> bool {
        let parts = u32::from(self.layout.parts_per_stripe());
        parts > 1 && len >= parts * MIN_PART
    }

    /// Calls `part` with a lane and a length, in the order of the message's bytes.
    pub fn split(&mut self, len: u32, mut part: impl FnMut(usize, u32)) {
        let rails = usize::from(self.layout.rails);
        if !self.is_striped(len) {
            self.turn = (self.turn + 1) % rails;
            let finish = |rail: &Rail| (rail.backlog + u64::from(len)) * FULL_WEIGHT / rail.weight;
            let in_turn = (0..rails).map(|offset| (self.turn + offset) % rails);
            let rail = in_turn.min_by_key(|&rail| finish(&self.rails[rail])).unwrap_or(0);
            return part(self.assign(rail, len), len);
        }
        let parts_per_rail = u64::from(self.layout.parts_per_stripe()) / rails as u64;
        let shortfalls = self.shortfalls(len);
        let whole = shortfalls.iter().sum::<u64>() * parts_per_rail;
        let (mut reached, mut start) = (0, 0);
        for (rail, shortfall) in shortfalls.into_iter().enumerate().take(rails) {
            for _ in 0..parts_per_rail {
                reached += shortfall;
                let ideal = (u128::from(len) * u128::from(reached) / u128::from(whole)) as u32;
                let end = if reached == whole { len } else { ideal / LINE * LINE };
                part(self.assign(rail, end - start), end - start);
                start = end;
            }
        }
    }

    /// How far each rail is below its share of the backlog that there will be with `len` more bytes.
    fn shortfalls(&self, len: u32) -> [u64; MAX_RAILS] {
        let rails = &self.rails[..self.layout.rails.into()];
        let bytes = rails.iter().map(|rail| rail.backlog).sum::<u64>() + u64::from(len);
        let weight = rails.iter().map(|rail| rail.weight).sum::<u64>();
        std::array::from_fn(|index| {
            rails.get(index).map_or(0, |rail| (bytes * rail.weight / weight).saturating_sub(rail.backlog))
        })
    }

    fn assign(&mut self, index: usize, len: u32) -> usize {
        let rail = &mut self.rails[index];
        // A lone rail is never told of acknowledgements, so its backlog would grow until the shares overflow.
        rail.backlog += if self.layout.rails > 1 { u64::from(len) } else { 0 };
        rail.next_lane = (rail.next_lane + 1) % usize::from(self.layout.qps_per_rail);
        rail.next_lane * usize::from(self.layout.rails) + index
    }

    pub fn on_acknowledged(&mut self, rail: usize, bytes: u32) {
        self.rails[rail].backlog = self.rails[rail].backlog.saturating_sub(bytes.into());
    }

    pub fn on_finished_last(&mut self, laggard: usize) {
        let rails = &mut self.rails[..self.layout.rails.into()];
        rails[laggard].weight = (rails[laggard].weight * 31 / 32).max(MIN_WEIGHT);
        let heaviest = rails.iter().map(|rail| rail.weight).max().unwrap_or(FULL_WEIGHT);
        rails.iter_mut().for_each(|rail| rail.weight = rail.weight * FULL_WEIGHT / heaviest);
    }
}
