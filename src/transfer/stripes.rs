//! Shares messages among rails so that they finish together, without reading a clock.
//!
//! Each rail's bytes in flight are topped up in proportion to its weight. A rail that finishes a stripe visibly last
//! loses a little weight.
//!
//! A rail's QPs take turns, or equal parts of a split message, until `balance.rs` gives them uneven weights. Then a message
//! goes to the QP with the least work for its weight, or is cut by the weights.

use super::{LINE, MAX_RAILS, QpLayout};

/// The shortest part of a stripe. Below it, a second write and completion cost more than the second rail saves.
const MIN_PART: u32 = 8192;
const MAX_WEIGHT: u32 = 1 << 12;
const MIN_WEIGHT: u32 = MAX_WEIGHT / 64;
/// The bits after the point in a rail's fraction.
const FRACTION_BITS: u32 = 20;
/// The same in a [`Cut`].
const CUT_BITS: u32 = 31;
/// QPs whose weights are all above this take turns, which is cheaper.
const MIN_EVEN_WEIGHT: f32 = 0.85;
/// One message in this many ignores the weights, so that a light QP can show that its route has cleared. It is prime.
const EXPLORE_PERIOD: u32 = 31;

#[repr(C)]
pub struct Stripes {
    rail_count: u8,
    qps_per_rail: u8,
    parts_per_stripe: u8,
    /// The rail that wins the next tie for an unstriped message.
    next_rail: u8,
    min_striped: u32,
    /// The sum over the rails.
    in_flight: u64,
    /// `None` while the QPs take turns.
    uneven: Option<Box<Uneven>>,
    /// By rail. Empty unless messages are split on every QP.
    cuts: Box<[Box<[Cut]>]>,
    rails: [Rail; MAX_RAILS],
}

struct Uneven {
    /// By rail and QP, the inverse of its weight.
    costs: Vec<Vec<f32>>,
    messages: u32,
}

/// One QP's part of what is left of a message.
#[derive(Clone, Copy)]
struct Cut {
    fraction: u32,
    /// Rounds down to whole lines, except in the last.
    mask: u32,
    qp: u8,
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
    /// The message has others.
    pub is_stripe: bool,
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
        let even = |rail| cuts(rail, layout.rails, &vec![1.0; layout.qps_per_rail.into()]);
        Self {
            rail_count: layout.rails,
            qps_per_rail: layout.qps_per_rail,
            parts_per_stripe: parts,
            next_rail: 0,
            min_striped: if parts > 1 { u32::from(parts) * MIN_PART } else { u32::MAX },
            in_flight: 0,
            uneven: None,
            cuts: (0..layout.rails).filter(|_| layout.split_on_every_qp).map(even).collect(),
            rails: [Rail { in_flight: 0, weight: MAX_WEIGHT, fraction, turn: 0 }; MAX_RAILS],
        }
    }

    /// Takes each rail's weights for its QPs, of which the greatest is 1.
    pub fn weigh_qps(&mut self, weights: impl Iterator<Item = impl Iterator<Item = f32> + Clone>) {
        let weights: Vec<Vec<_>> = weights.map(Iterator::collect).collect();
        for ((of_rail, weights), rail) in self.cuts.iter_mut().zip(&weights).zip(0..) {
            *of_rail = cuts(rail, self.rail_count, weights);
        }
        let is_uneven =
            self.cuts.is_empty() && weights.iter().flatten().any(|&weight| weight < MIN_EVEN_WEIGHT);
        let messages = self.uneven.as_ref().map_or(0, |uneven| uneven.messages);
        let costs = weights.iter().map(|rail| rail.iter().map(|weight| weight.recip()).collect());
        self.uneven = is_uneven.then(|| Box::new(Uneven { costs: costs.collect(), messages }));
    }

    /// Precedes each message. `outstanding` gives a QP's work requests that are not yet acknowledged.
    #[inline(always)]
    pub fn choose_qps(&mut self, outstanding: impl Fn(usize) -> usize) {
        if self.uneven.is_some() {
            self.choose_by_weight(outstanding);
        }
    }

    /// Gives each rail's turn to the QP that would finish the message first. Of equals, the next in turn keeps it.
    #[cold]
    #[inline(never)]
    fn choose_by_weight(&mut self, outstanding: impl Fn(usize) -> usize) {
        let Some(uneven) = &mut self.uneven else { return };
        uneven.messages = uneven.messages.wrapping_add(1);
        let (rails, messages) = (uneven.costs.len(), uneven.messages);
        for (index, (rail, costs)) in self.rails.iter_mut().zip(&uneven.costs).enumerate() {
            if messages.is_multiple_of(EXPLORE_PERIOD) {
                rail.turn = ((messages / EXPLORE_PERIOD) as usize % costs.len()) as u8;
                continue;
            }
            let (mut least, first) = (f32::MAX, usize::from(rail.turn));
            for place in (first..costs.len()).chain(0..first) {
                let time = (outstanding(place * rails + index) + 1) as f32 * costs[place];
                if time < least {
                    (least, rail.turn) = (time, place as u8);
                }
            }
        }
    }

    #[inline(always)]
    fn is_striped(&self, len: u32) -> bool {
        len >= self.min_striped
    }

    pub fn min_striped(&self) -> u32 {
        self.min_striped
    }

    /// The number of parts of a message.
    #[inline(always)]
    pub fn parts(&self, len: u32) -> u8 {
        if self.is_striped(len) { self.parts_per_stripe } else { 1 }
    }

    /// Calls `take` with each part of a message, in the order of its bytes. One that is not striped goes to the rail
    /// that would finish it first.
    #[inline(always)]
    pub fn share(&mut self, len: u32, turn: Turn, mut take: impl FnMut(Part)) {
        // A single rail is never told of acknowledgements, so it keeps no count of its bytes in flight.
        match (self.is_striped(len), self.rail_count) {
            (false, 1) => take(Part { qp: self.take_qp(0, turn), rail: 0, len, is_stripe: false }),
            (true, 1) => self.split_over_qps(0, len, &mut take),
            (false, _) => {
                let rail = self.take_quickest_rail(len.into());
                take(Part { qp: self.take_qp(rail, turn), rail, len, is_stripe: false });
            }
            (true, _) => self.split(len, turn, &mut take),
        }
    }

    #[inline(always)]
    fn take_quickest_rail(&mut self, bytes: u64) -> usize {
        let mut best = usize::from(self.next_rail) % MAX_RAILS;
        self.next_rail = after(self.next_rail, self.rail_count);
        for (index, rail) in self.rails().iter().enumerate() {
            // Cross-multiplied, to compare bytes over weight without dividing.
            let scaled = |of: &Rail, by: &Rail| (of.in_flight + bytes) * u64::from(by.weight);
            if scaled(rail, &self.rails[best]) < scaled(&self.rails[best], rail) {
                best = index;
            }
        }
        self.rails[best].in_flight += bytes;
        self.in_flight += bytes;
        best
    }

    /// Tops each rail up to its share of the bytes in flight. The last takes what is left.
    #[inline(always)]
    fn split(&mut self, mut len: u32, turn: Turn, take: &mut impl FnMut(Part)) {
        self.in_flight += u64::from(len);
        let first = self.share_of(0, len);
        self.fill_rail(0, first, turn, take);
        len -= first;
        for rail in 1..MAX_RAILS {
            let is_last = rail + 1 >= usize::from(self.rail_count);
            let share = if is_last { len } else { self.share_of(rail, len) };
            self.fill_rail(rail, share, turn, take);
            if is_last {
                break;
            }
            len -= share;
        }
    }

    /// How much of `len` bytes a rail needs, in whole lines.
    #[inline(always)]
    fn share_of(&self, rail: usize, len: u32) -> u32 {
        let wanted = self.rails[rail].shortfall(self.in_flight) + u64::from(LINE / 2);
        wanted.min(len.into()) as u32 / LINE * LINE
    }

    #[inline(always)]
    fn fill_rail(&mut self, rail: usize, len: u32, turn: Turn, take: &mut impl FnMut(Part)) {
        self.rails[rail % MAX_RAILS].in_flight += u64::from(len);
        if self.qps_per_rail == 1 {
            take(Part { qp: rail, rail, len, is_stripe: true });
        } else if self.parts_per_stripe == self.rail_count {
            take(Part { qp: self.take_qp(rail, turn), rail, len, is_stripe: true });
        } else {
            self.split_over_qps(rail, len, take);
        }
    }

    /// Gives each QP of a rail its part of `len` bytes.
    #[inline(always)]
    fn split_over_qps(&self, rail: usize, mut len: u32, take: &mut impl FnMut(Part)) {
        for &Cut { fraction, mask, qp } in &self.cuts[rail] {
            let part = ((u64::from(len) * u64::from(fraction)) >> CUT_BITS) as u32 & mask;
            take(Part { qp: qp.into(), rail, len: part, is_stripe: true });
            len -= part;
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
        usize::from(self.rails[rail % MAX_RAILS].turn) * usize::from(self.rail_count) + rail
    }

    #[inline(always)]
    pub fn pass_turn(&mut self, rail: usize) {
        self.rails[rail % MAX_RAILS].turn = after(self.rails[rail % MAX_RAILS].turn, self.qps_per_rail);
    }

    #[inline(always)]
    fn rails(&self) -> &[Rail] {
        &self.rails[..usize::from(self.rail_count).min(MAX_RAILS)]
    }

    #[inline(always)]
    pub fn on_acknowledged(&mut self, rail: usize, bytes: u32) {
        self.rails[rail % MAX_RAILS].in_flight -= u64::from(bytes);
        self.in_flight -= u64::from(bytes);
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

/// The cuts that give a rail's QPs parts in proportion to their weights.
fn cuts(rail: u8, rails: u8, weights: &[f32]) -> Box<[Cut]> {
    let cut = |place: usize| {
        let left: f64 = weights[place..].iter().copied().map(f64::from).sum();
        // Rounded up, so that a message that divides evenly does.
        let fraction = (f64::from(weights[place]) / left * f64::from(1u32 << CUT_BITS)) as u32 + 1;
        let mask = if place + 1 == weights.len() { u32::MAX } else { !(LINE - 1) };
        Cut { fraction: fraction.min(1 << CUT_BITS), mask, qp: place as u8 * rails + rail }
    };
    (0..weights.len()).map(cut).collect()
}

/// The next of `count` things that take turns.
#[inline(always)]
fn after(current: u8, count: u8) -> u8 {
    if current + 1 == count { 0 } else { current + 1 }
}
