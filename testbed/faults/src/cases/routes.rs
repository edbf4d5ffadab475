//! Bad spines, lossy and slow cables, and collisions, on a leaf-spine fabric.

mod all_reduce;
mod no_harm;
mod states;
mod targets;

use std::time::Duration;

use keel_rig::fabric::{Backend, Layout, LinkLayer, Nic, Shape, Side, Spines, Wiring};
use keel_rig::{Memory, Traffic};

use super::Case;
use crate::bulk::{Bulk, Connection, Setup};
use crate::job::Job;

const QPS: &str = "NCCL_IB_QPS_PER_CONNECTION";
const SPINES: u8 = 8;
/// Of healthy traffic before a fault, in which a connection may grow.
const WARM_UP: Duration = Duration::from_secs(5);
/// What Keel is given to get round a fault.
const GRACE: Duration = Duration::from_secs(10);

/// The seeds with which `bench` runs each `routes::` case.
#[derive(clap::Args, Clone, Copy)]
pub struct Draws {
    /// Run each `routes::` benchmark with this many seeds.
    #[arg(long, global = true, default_value_t = 8)]
    draws: u64,
    /// The first of those seeds, and that of the `routes::` tests.
    #[arg(long, global = true, default_value_t = 0, value_name = "SEED")]
    first_draw: u64,
}

pub fn cases(Draws { draws, first_draw }: Draws) -> Vec<Case> {
    let drawn = |seed| {
        let cases =
            [targets::cases(seed), no_harm::cases(seed), all_reduce::cases(seed)].into_iter().flatten();
        cases.map(move |case| Case { name: format!("{}::draw_{seed}", case.name), ..case.only_timed() })
    };
    let tests = states::cases(first_draw).into_iter();
    let tests = tests.map(|case| case.only_on(Backend::Softverbs));
    tests.chain((first_draw..first_draw + draws).flat_map(drawn)).collect()
}

/// Of a healthy cable. The guest's emulated cores carry little more.
fn cable_rate() -> u64 {
    if Backend::at_hand() == Backend::SoftRoce { 4_000_000 } else { 16_000_000 }
}

fn limited_to(bytes_per_second: u64) -> Shape {
    Shape { bytes_per_second: Some(bytes_per_second), ..Shape::default() }
}

impl Setup {
    /// Two RoCE hosts under two leaves, with a connection from each of side a's first NICs to its namesake.
    ///
    /// They are `hgx` hosts with GPU memory. The guest has two NICs and host memory.
    fn leaf_spine(seed: u64, connections: usize) -> Self {
        let (layout, memory) = match Backend::at_hand() {
            Backend::SoftRoce => (Layout::two_rails(Wiring::Flat), Memory::Host),
            Backend::Softverbs => (Layout::hgx(LinkLayer::Ethernet, Wiring::Flat), Memory::Gpu),
        };
        let spines = Some(Spines { count: SPINES, seed, follow_labels: true });
        let connection = |index| Connection {
            nics: [Side::A, Side::B].map(|side| Nic { side, rail: index % layout.rails }),
            traffic: Traffic { min_size: 128 << 10, max_size: 512 << 10, memory, ..Traffic::default() },
            settings: Vec::new(),
        };
        Self {
            layout: Layout { is_instant: true, spines, ..layout },
            cable_rate: Some(cable_rate()),
            spine: limited_to(cable_rate()),
            connections: (0..connections).map(connection).collect(),
            is_nvidia: false,
        }
    }

    fn with_spines(mut self, edit: impl FnOnce(&mut Spines)) -> Self {
        edit(self.layout.spines.as_mut().expect("a leaf-spine layout"));
        self
    }

    /// Only on softverbs.
    fn on_one_switch(self, link_layer: LinkLayer) -> Self {
        Self { layout: Layout { is_instant: true, ..Layout::hgx(link_layer, Wiring::Flat) }, ..self }
    }

    fn with(mut self, variable: &'static str, value: &'static str) -> Self {
        self.connections.iter_mut().for_each(|connection| connection.settings.push((variable, value)));
        self
    }

    /// NVIDIA's transport finds no GPU outside the CUDA stand-in.
    fn on_nvidia(mut self) -> Self {
        self.connections.iter_mut().for_each(|connection| connection.traffic.memory = Memory::Host);
        Self { is_nvidia: true, ..self }
    }
}

/// The spine to which a side sends most in the next second.
fn busiest_spine(job: &mut Bulk, from: Side) -> usize {
    let before = job.cluster.spine_bytes(from);
    job.sleep(Duration::from_secs(1));
    let sent = job.cluster.spine_bytes(from).into_iter().zip(before).map(|(after, before)| after - before);
    let (bytes, spine) = sent.zip(0..).max().expect("there are spines");
    assert!(bytes > 0, "side {from:?} sends nothing");
    spine
}
