//! The measures. Each states its figures' targets where it records them.

mod connections;
pub mod growth;
mod host;
mod instructions;
mod traffic;

use anyhow::Result;

use crate::bench::Bench;
use crate::results::Measurement;

type Take = fn(&Bench, &mut Measurement) -> Result<()>;

pub struct Measure {
    pub name: &'static str,
    pub place: Place,
    pub take: Take,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Softverbs,
    /// Two processes on RDMA devices: the guest's, or real ones.
    Rdma,
}

impl Place {
    pub fn name(self) -> &'static str {
        match self {
            Self::Softverbs => "softverbs",
            Self::Rdma => "rdma",
        }
    }

    const fn runs(self, name: &'static str, take: Take) -> Measure {
        Measure { name, place: self, take }
    }
}

pub const ALL: &[Measure] = &[
    Place::Softverbs.runs("instructions", instructions::take),
    Place::Softverbs.runs("own-time", host::own_time),
    Place::Softverbs.runs("registration", host::registration),
    Place::Softverbs.runs("idle", connections::idle),
    Place::Softverbs.runs(growth::NAME, growth::take),
    Place::Rdma.runs("packets", traffic::packets),
    Place::Rdma.runs("rate", traffic::rate),
    Place::Rdma.runs("latency", traffic::latency),
    Place::Rdma.runs("bandwidth-128k", traffic::bandwidth::<128>),
    Place::Rdma.runs("bandwidth-1m", traffic::bandwidth::<1024>),
    Place::Rdma.runs("bandwidth-16m", traffic::bandwidth::<16384>),
    Place::Rdma.runs("fused", traffic::fused),
    Place::Rdma.runs("setup", connections::setup),
    Place::Rdma.runs("memory", connections::memory),
    Place::Rdma.runs("objects", connections::objects),
];

pub fn find(name: &str) -> Option<&'static Measure> {
    ALL.iter().find(|measure| measure.name == name)
}
