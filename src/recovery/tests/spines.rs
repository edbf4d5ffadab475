//! The simulated fabric's routes and rates.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::fabric::Port;

/// 400 Gb/s, in bytes a second.
pub const LINE_RATE: u64 = 50_000_000_000;
const SPINES: u64 = 8;
/// What go-back-N leaves of a rate.
const LOSS_DIVISOR: u64 = 50;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SpineFault {
    Dead,
    Lossy,
}

#[derive(Default)]
pub struct Spines {
    pub seed: u64,
    /// Of the first.
    pub fault: Option<SpineFault>,
    /// Of the cables that run below [`LINE_RATE`].
    pub cable_rates: HashMap<Port, u64>,
    /// What any QP gets through the fabric.
    pub fabric_rate: Option<u64>,
    /// What a connection gets from its GPU. A probe uses host memory.
    pub gpu_rate: Option<u64>,
    /// The connections with bulk traffic on each port, which share it equally, and what they carry.
    pub users: HashMap<Port, u64>,
    pub carried: HashMap<Port, u64>,
}

impl Spines {
    /// That which a QP with this flow label meets in either direction.
    pub fn fault_on(&self, [one, other]: [Port; 2], label: u16) -> Option<SpineFault> {
        let spine = |from, to| {
            BuildHasherDefault::<DefaultHasher>::new().hash_one((self.seed, from, to, label)) % SPINES
        };
        self.fault.filter(|_| spine(one, other) == 0 || spine(other, one) == 0)
    }

    /// Of a connection, which its slowest QP holds up.
    pub fn data_rate(&self, ports: [Port; 2], labels: &[u16]) -> u64 {
        let rates = labels.iter().map(|&label| self.rate(ports, label, 0));
        rates.chain(self.gpu_rate).min().unwrap_or(0)
    }

    pub fn probe_rate(&self, ports: [Port; 2], label: u16) -> u64 {
        self.rate(ports, label, 1)
    }

    fn rate(&self, ports: [Port; 2], label: u16, more_users: u64) -> u64 {
        let share = |port| {
            let users = self.users.get(port).unwrap_or(&0) + more_users;
            let rate = *self.cable_rates.get(port).unwrap_or(&LINE_RATE);
            (rate / users.max(1)).max(more_users * rate.saturating_sub(*self.carried.get(port).unwrap_or(&0)))
        };
        let rate = ports.iter().map(share).chain(self.fabric_rate).min().unwrap_or(0);
        match self.fault_on(ports, label) {
            None => rate,
            Some(SpineFault::Lossy) => rate / LOSS_DIVISOR,
            Some(SpineFault::Dead) => 0,
        }
    }
}
