//! The choices of one run.

pub struct Rng(pub u64);

impl Rng {
    pub fn next_u64(&mut self) -> u64 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        self.0 ^ self.0 >> 32
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (((self.next_u64() >> 32) * bound as u64) >> 32) as usize
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    /// How many of `count` things happen now: all of them half of the time, and at least one if there are any.
    pub fn some_of(&mut self, count: usize) -> usize {
        if count == 0 || self.one_in(2) { count } else { 1 + self.below(count) }
    }

    pub fn take<T>(&mut self, items: &mut Vec<T>) -> T {
        items.swap_remove(self.below(items.len()))
    }
}
