//! Flow labels. On RoCE v2 a QP's label sets its UDP source port, which switches hash to pick its route.
//!
//! Both ends of a QP use one label, so it decides the routes of data, acknowledgements and credits. 0 leaves the port
//! to the driver, which derives it from the QP numbers.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// Linux folds a label into the low 14 bits of the port, so no two below this share one.
const END: u16 = 1 << 14;
/// With a bit above the low byte set, [`sibling`] cannot give 0.
const FIRST: u16 = 1 << 8;

/// A sequence of random numbers.
pub struct Draws {
    seed: u64,
    count: u64,
}

impl Draws {
    pub fn new(seed: u64) -> Self {
        Self { seed, count: 0 }
    }

    pub fn number(&mut self) -> u64 {
        self.count += 1;
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self.seed, self.count))
    }

    pub fn label(&mut self) -> u16 {
        FIRST + (self.number() % u64::from(END - FIRST)) as u16
    }

    /// Another label that a bond gives the same member as `label`: its two bytes have the same XOR.
    pub fn label_on_member_of(&mut self, label: u16) -> u16 {
        let high = self.label() >> 8;
        high << 8 | (label ^ label >> 8 ^ high) & 0xff
    }
}

/// Whether every bond gives both labels the same member.
pub fn share_a_member(one: u16, other: u16) -> bool {
    let [high, low] = (one ^ other).to_be_bytes();
    high == low
}

/// What a switch sees of a label.
pub fn udp_port(label: u16) -> u16 {
    0xc000 | label
}

/// The label of the QP at this place on a rail whose first has `first`.
///
/// A bond's layer3+4 hash takes the low bits of the XOR of the port's bytes, in newer kernels without the lowest. Either
/// way, 2, 4 or 8 siblings differ there, and so take a member each.
pub fn sibling(first: u16, place: usize) -> u16 {
    first ^ (place ^ place << 1) as u8 as u16
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::transfer::MAX_QPS;

    fn member(label: u16, members: usize, shift: u32) -> usize {
        usize::from((label ^ label >> 8) >> shift) % members
    }

    #[test]
    fn siblings_take_every_member_of_a_bond_and_keep_it_when_drawn_again() {
        let mut draws = Draws::new(7);
        for _ in 0..200 {
            let first = draws.label();
            let all: HashSet<_> = (0..MAX_QPS).map(|place| sibling(first, place)).collect();
            assert!(all.len() == MAX_QPS && all.iter().all(|label| (1..END).contains(label)));
            let again = draws.label_on_member_of(first);
            assert!((FIRST..END).contains(&again));
            assert!(share_a_member(first, again) && !share_a_member(first, sibling(first, 1)));
            for (members, shift) in [(2, 0), (2, 1), (4, 0), (4, 1), (8, 0), (8, 1)] {
                let used: HashSet<_> =
                    (0..members).map(|place| member(sibling(first, place), members, shift)).collect();
                assert_eq!(used.len(), members);
                assert_eq!(member(again, members, shift), member(first, members, shift));
            }
        }
    }
}
