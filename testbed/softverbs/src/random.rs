//! Seeded numbers, by SplitMix64.

/// What a generator adds to its state for each number.
pub const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

pub fn mix(mut value: u64) -> u64 {
    value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

pub fn hash(words: &[u64]) -> u64 {
    words.iter().fold(0, |hash, word| mix(hash.wrapping_add(STEP) ^ word))
}

#[derive(Default)]
pub struct Random(pub u64);

impl Random {
    /// True with this probability.
    pub fn chance(&mut self, probability: f64) -> bool {
        self.0 = self.0.wrapping_add(STEP);
        probability > 0.0 && mix(self.0) as f64 <= probability * u64::MAX as f64
    }
}
