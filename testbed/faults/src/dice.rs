//! Seeded choices, which two processes can make alike.

use keel_driver::pattern::scramble;

pub struct Dice(u64);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(scramble(seed))
    }

    pub fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(1);
        scramble(self.0)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.roll() % limit as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
