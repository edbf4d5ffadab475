//! The measures. Each states its figures' targets where it records them.

mod cache_lines;
mod connections;
pub mod growth;
mod host;
mod instructions;
mod observers;
mod proxy;
mod shapes;
mod traffic;

use anyhow::Result;

use crate::bench::Bench;
use crate::machine::Place;
use crate::results::Measurement;

type Take = fn(&Bench, &mut Measurement) -> Result<()>;

pub struct Measure {
    pub name: &'static str,
    pub place: Place,
    pub take: Take,
}

const fn measure(place: Place, name: &'static str, take: Take) -> Measure {
    Measure { name, place, take }
}

pub const ALL: &[Measure] = &[
    measure(Place::Softverbs, "instructions", instructions::take),
    measure(Place::Softverbs, "own-time", host::own_time),
    measure(Place::Softverbs, "shapes-instructions", shapes::instructions),
    measure(Place::Softverbs, "shapes-time", shapes::own_time),
    measure(Place::Softverbs, "observers", observers::take),
    measure(Place::Softverbs, "cache-lines", cache_lines::take),
    measure(Place::Softverbs, "proxy", proxy::take),
    measure(Place::Softverbs, "registration", host::registration),
    measure(Place::Softverbs, "idle", connections::idle),
    measure(Place::Softverbs, growth::NAME, growth::take),
    measure(Place::Rdma, "packets", traffic::packets),
    measure(Place::Rdma, "rate", traffic::rate),
    measure(Place::Rdma, "latency", traffic::latency),
    measure(Place::Rdma, "bandwidth-128k", traffic::bandwidth::<128>),
    measure(Place::Rdma, "bandwidth-1m", traffic::bandwidth::<1024>),
    measure(Place::Rdma, "bandwidth-16m", traffic::bandwidth::<16384>),
    measure(Place::Rdma, "fused", traffic::fused),
    measure(Place::Rdma, "setup", connections::setup),
    measure(Place::Rdma, "memory", connections::memory),
    measure(Place::Rdma, "objects", connections::objects),
];

pub fn find(name: &str) -> Option<&'static Measure> {
    ALL.iter().find(|measure| measure.name == name)
}

/// A measure's place in the order of the tables.
pub fn position(name: &str) -> Option<usize> {
    ALL.iter().position(|measure| measure.name == name)
}
