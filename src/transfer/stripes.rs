//! Shares messages among rails so that they finish together, without reading a clock.
//!
//! Each rail's bytes in flight are topped up in proportion to its weight. A rail that finishes a stripe visibly last
//! loses a little weight.

use super::{LINE, MAX_RAILS, QpLayout};

/// The shortest part of a stripe. Below it, a second write and completion cost more than the second rail saves.
const MIN_PART: u32 = 8192;
const MAX_WEIGHT: u32 = 1 << 12;
const MIN_WEIGHT: u32 = MAX_WEIGHT / 64;
/// The bits after the point in a rail's fraction.
const FRACTION_BITS: u32 = 20;

pub struct Stripes {
    rail_count: u8,
    qps_per_rail: u8,
    /// The parts of a striped message on each rail.
    parts_per_rail: u8,
    /// The rail that wins the next tie for an unstriped message.
    next_rail: u8,
    min_striped: u32,
    rails: [Rail; MAX_RAILS],
}

#[derive(Clone, Copy)]
struct Rail {
    in_flight: u64,
    weight: u32,
    /// Its weight over the sum of all.
    fraction: u32,
    /// Which of its QPs has the turn.
    turn: u8,
}

/// The bytes of a message that one QP carries.
#[derive(Clone, Copy)]
pub struct Part {
    pub qp: usize,
    pub rail: usize,
    pub len: u32,
}

/// What becomes of a QP's turn after a message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Pass,
    /// More of the group follows, and can share a doorbell.
    Keep,
}

impl Stripes {
    pub fn new(layout: QpLayout) -> Self {
        let parts = layout.parts_per_stripe();
        let fraction = (1 << FRACTION_BITS) / u32::from(layout.rails);
        Self {
            rail_count: layout.rails,
            qps_per_rail: layout.qps_per_rail,
            parts_per_rail: parts / layout.rails,
            next_rail: 0,
            min_striped: if parts > 1 { u32::from(parts) * MIN_PART } else { u32::MAX },
            rails: [Rail { in_flight: 0, weight: MAX_WEIGHT, fraction, turn: 0 }; MAX_RAILS],
        }
    }

    #[inline(always)]
    pub fn is_striped(&self, len: u32) -> bool {
        len >= self.min_striped
    }

    pub fn min_striped(&self) -> u32 {
        self.min_striped
    }

    /// The number of parts of a striped message.
    #[inline(always)]
    pub fn parts(&self) -> u8 {
        self.rail_count * self.parts_per_rail
    }

    /// The one part of a message that is not striped, on the rail that would finish it first.
    #[inline(always)]
    pub fn assign(&mut self, len: u32, turn: Turn) -> Part {
        let rail = if self.rail_count == 1 { 0 } else { self.take_quickest_rail(len) };
        Part { qp: self.take_qp(rail, turn), rail, len }
    }

    #[inline(always)]
    fn take_quickest_rail(&mut self, len: u32) -> usize {
        let mut best = usize::from(self.next_rail) % MAX_RAILS;
        self.next_rail = after(self.next_rail, self.rail_count);
        for (index, rail) in self.rails().iter().enumerate() {
            // Cross-multiplied, to compare bytes over weight without dividing.
            let scaled = |of: &Rail, by: &Rail| (of.in_flight + u64::from(len)) * u64::from(by.weight);
            if scaled(rail, &self.rails[best]) < scaled(&self.rails[best], rail) {
                best = index;
            }
        }
        self.rails[best].in_flight += u64::from(len);
        best
    }

    /// Calls `take` with each part of a striped message, in the order of its bytes.
    #[inline(always)]
    pub fn split(&mut self, len: u32, turn: Turn, mut take: impl FnMut(Part)) {
        let (rails, parts_per_rail) = (self.rails().len(), usize::from(self.parts_per_rail));
        let total = self.rails().iter().fold(u64::from(len), |total, rail| total + rail.in_flight);
        let sum: u64 = self.rails().iter().map(|rail| rail.shortfall(total)).sum();
        // Places in the message have 32 bits after the point, so that one division serves every part.
        let scale = (u64::from(len) << 32) / (sum * parts_per_rail as u64).max(1);
        let (mut place, mut offset, mut parts_left) = (u64::from(LINE / 2) << 32, 0, rails * parts_per_rail);
        for rail in 0..rails {
            let (step, rail_start) = (self.rails[rail].shortfall(total) * scale, offset);
            let mut qp = if parts_per_rail == 1 { self.take_qp(rail, turn) } else { rail };
            for _ in 0..parts_per_rail {
                (place, parts_left) = (place + step, parts_left - 1);
                let end = if parts_left == 0 { len } else { len.min((place >> 32) as u32) / LINE * LINE };
                take(Part { qp, rail, len: end - offset });
                (qp, offset) = (qp + rails, end);
            }
            // A single rail is never told of acknowledgements, so its count would grow until the shares overflow.
            self.rails[rail].in_flight += if rails > 1 { u64::from(offset - rail_start) } else { 0 };
        }
    }

    #[inline(always)]
    fn take_qp(&mut self, rail: usize, turn: Turn) -> usize {
        let qp = self.next_qp(rail);
        if turn == Turn::Pass {
            self.pass_turn(rail);
        }
        qp
    }

    /// The QP of this rail that has the turn.
    #[inline(always)]
    pub fn next_qp(&self, rail: usize) -> usize {
        usize::from(self.rails[rail].turn) * usize::from(self.rail_count) + rail
    }

    #[inline(always)]
    pub fn pass_turn(&mut self, rail: usize) {
        self.rails[rail].turn = after(self.rails[rail].turn, self.qps_per_rail);
    }

    #[inline(always)]
    fn rails(&self) -> &[Rail] {
        &self.rails[..usize::from(self.rail_count).min(MAX_RAILS)]
    }

    #[inline(always)]
    pub fn on_acknowledged(&mut self, rail: usize, bytes: u32) {
        let rail = &mut self.rails[rail % MAX_RAILS];
        rail.in_flight = rail.in_flight.saturating_sub(bytes.into());
    }

    #[inline(never)]
    pub fn on_finished_last(&mut self, laggard: usize) {
        let rails = &mut self.rails[..self.rail_count.into()];
        rails[laggard].weight = (rails[laggard].weight * 31 / 32).max(MIN_WEIGHT);
        let heaviest = rails.iter().map(|rail| rail.weight).max().unwrap_or(MAX_WEIGHT);
        let sum = rails.iter().map(|rail| u64::from(rail.weight)).sum::<u64>();
        for rail in rails {
            rail.fraction = ((u64::from(rail.weight) << FRACTION_BITS) / sum) as u32;
            rail.weight = rail.weight * MAX_WEIGHT / heaviest;
        }
    }
}

impl Rail {
    /// How far it is below its share of `total` bytes in flight.
    #[inline(always)]
    fn shortfall(&self, total: u64) -> u64 {
        ((total * u64::from(self.fraction)) >> FRACTION_BITS).saturating_sub(self.in_flight)
    }
}

/// The next of `count` things that take turns.
#[inline(always)]
fn after(current: u8, count: u8) -> u8 {
    if current + 1 == count { 0 } else { current + 1 }
}
