//! The measures. Each states its figures' targets where it records them.

mod instructions;

use anyhow::Result;

use crate::bench::Bench;
use crate::results::Measurement;

pub struct Measure {
    pub name: &'static str,
    pub place: Place,
    pub take: fn(&Bench, &mut Measurement) -> Result<()>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Softverbs,
}

impl Place {
    pub fn name(self) -> &'static str {
        match self {
            Self::Softverbs => "softverbs",
        }
    }
}

pub const ALL: &[Measure] =
    &[Measure { name: "instructions", place: Place::Softverbs, take: instructions::take }];
