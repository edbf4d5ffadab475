//! Seeded random faults, often overlapping, under the traffic of three kinds of job.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use keel_driver::pattern::scramble;
use keel_rig::fabric::{A0, A1, B0, B1, Backend, Fault, Hosts, LinkLayer, Nic, Side, Wiring};
use keel_rig::{Cluster, Memory, Rank, Traffic};

use crate::cases::Case;
use crate::figures::{Figure, Totals};
use crate::job::Job;
use crate::runner::Runner;
use crate::star::Load;
use crate::{collectives, scenario, star};

const FAULTS: [Fault; 14] = [
    Fault::Cable,
    Fault::Cable,
    Fault::InterfaceDown,
    Fault::NoAddress,
    Fault::GidMoved,
    Fault::DataLost,
    Fault::AcksLost,
    Fault::AcksLost,
    Fault::RoceDropped,
    Fault::BlackHole,
    Fault::Unreachable,
    Fault::SwitchMtu,
    Fault::Congested(Duration::from_millis(150)),
    Fault::Reset,
];
/// The first rail carries most of the traffic, so it gets most of the faults.
const TARGETS: [Nic; 6] = [A0, B0, A0, B0, A1, B1];

#[derive(Args)]
pub struct Options {
    #[arg(long)]
    faults: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The kinds of job, which take turns.
    #[arg(long, value_enum, value_delimiter = ',', default_value = "pair")]
    kinds: Vec<Kind>,
    /// Make softverbs' calls take time in half of the jobs.
    #[arg(long)]
    slow_verbs: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    /// Two ranks, with a connection each way.
    Pair,
    /// One rank with many peers, and busy and idle connections.
    Star,
    /// Checked collectives under real NCCL. Not in the guest.
    Nccl,
}

/// What is drawn for every kind of job.
struct Draw {
    /// Its layout serves every kind.
    pair: scenario::Setup,
    settings: Vec<(&'static str, &'static str)>,
    /// The multiple of their assumed costs that softverbs' calls take.
    cost_scale: u32,
    is_on_softverbs: bool,
    faults: u64,
    seed: u64,
}

/// Seeded choices.
struct Rng(u64);

impl Rng {
    fn new(seed: u64) -> Self {
        Self(scramble(seed))
    }

    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(1);
        (scramble(self.0) % limit as u64) as usize
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// Job `n` takes its kind, set-up and faults from `seed + n`, so `--jobs 1` with that seed repeats it alone.
pub fn run(runner: &Runner, options: &Options) -> Result<()> {
    let Options { faults, seed, ref kinds, slow_verbs } = *options;
    let jobs = u64::from(runner.jobs);
    let case = |job| {
        let (seed, faults) = (seed + job, faults / jobs + u64::from(job < faults % jobs));
        let mut rng = Rng::new(seed);
        let draw = Draw::new(&mut rng, runner.backend, faults, seed, slow_verbs);
        match kinds[seed as usize % kinds.len()] {
            Kind::Pair => pair(draw, rng),
            Kind::Star => star(draw, rng),
            Kind::Nccl => nccl(draw, rng),
        }
    };
    let mut all = Totals::default();
    for figure in runner.run(&Vec::from_iter((0..jobs).map(case)))? {
        if let Figure::Soaked(job) = figure {
            all.faults += job.faults;
            all.recoveries += job.recoveries;
            all.bytes += job.bytes;
            all.collectives += job.collectives;
        }
    }
    println!("{}, no leak", Figure::Soaked(all));
    ensure!(all.recoveries > 0, "no fault met a stream");
    Ok(())
}

impl Draw {
    fn new(rng: &mut Rng, backend: Backend, faults: u64, seed: u64, slow_verbs: bool) -> Self {
        // Some of the faults are of addresses, which only RoCE has.
        let (hgx, twins) = (Hosts::Hgx(LinkLayer::Ethernet), Hosts::Twins(LinkLayer::Ethernet));
        let wiring = rng.pick(&[Wiring::Flat, Wiring::Rails, Wiring::HiddenRails]);
        Self {
            pair: scenario::Setup::on_hosts(rng.pick(&[hgx, hgx, hgx, twins]), wiring),
            settings: vec![
                ("NCCL_KEEL_STALL_MSEC", "200"),
                ("NCCL_KEEL_FAILBACK_MSEC", "2"),
                ("NCCL_KEEL_MAX_STAGING_BYTES", rng.pick(&["1G", "1G", "1M"])),
                ("NCCL_NET_OPTIONAL_RECV_COMPLETION", rng.pick(&["0", "1"])),
                ("NCCL_IB_QPS_PER_CONNECTION", rng.pick(&["1", "1", "2"])),
                ("NCCL_IB_SPLIT_DATA_ON_QPS", rng.pick(&["0", "1"])),
            ],
            cost_scale: rng.pick(&[0, 0, 1, 10]) * u32::from(slow_verbs),
            is_on_softverbs: backend == Backend::Softverbs,
            faults,
            seed,
        }
    }

    fn name(&self, kind: &str) -> String {
        format!("soak::{}_faults_from_seed_{}_{kind}", self.faults, self.seed)
    }

    fn memory(&self, rng: &mut Rng) -> Memory {
        let memory = rng.pick(&[Memory::Host, Memory::Gpu, Memory::DmaBuf]);
        if self.is_on_softverbs { memory } else { Memory::Host }
    }

    fn set_costs(&self, cluster: &Cluster) {
        if let Some(fabric) = cluster.softverbs() {
            fabric.set_assumed_costs(self.cost_scale);
        }
    }

    /// Injects and repairs the job's faults. `use_paths` is called whenever traffic must flow.
    fn soak<J: Job>(&self, job: &mut J, use_paths: impl Fn(&mut J, &mut Rng)) {
        let (mut rng, mut injected) = (Rng::new(!self.seed), 0);
        while injected < self.faults {
            injected += round(job, &mut rng, self.faults - injected, &use_paths);
        }
    }

    fn totals(&self, rank: &Rank, bytes: u64) -> Figure {
        let recoveries = rank.snapshot()["counters"]["recoveries"].as_u64().unwrap();
        Figure::Soaked(Totals { faults: self.faults, recoveries, bytes, collectives: 0 })
    }
}

fn pair(draw: Draw, mut rng: Rng) -> Case {
    let mut setup = scenario::Setup {
        settings: draw.settings.clone(),
        memory: [(); 2].map(|()| draw.memory(&mut rng)),
        ..draw.pair.clone()
    };
    if rng.pick(&[false, true]) {
        setup = setup.fused();
    }
    Case::new(draw.name("pair"), setup, move |job| {
        draw.set_costs(&job.cluster);
        job.start();
        job.connect(Side::B);
        draw.soak(job, |job, _| job.await_traffic());
        // Both ends count each byte.
        let bytes = job.flows().map(|stream| stream.bytes).sum::<u64>() / 2;
        job.figures.push(draw.totals(&job.ends[0].rank, bytes));
    })
}

fn star(draw: Draw, mut rng: Rng) -> Case {
    let traffic = Traffic {
        depth: 3,
        max_size: 3000,
        is_grouped: rng.pick(&[false, true]),
        memory: draw.memory(&mut rng),
        is_pooled: rng.pick(&[false, true]),
        ..Traffic::default()
    };
    let setup = star::Setup {
        layout: draw.pair.layout,
        traffic,
        hub_only_receives: false,
        poll_interval: Duration::from_millis(30),
        settings: draw.settings.clone(),
        is_benchmark: false,
    };
    // The guest is slow, and has two hosts.
    let (count, last_side) =
        if draw.is_on_softverbs { (rng.pick(&[3, 8, 20]), Side::C) } else { (3, Side::B) };
    let idle_per_peer = rng.pick(&[1, 3]);
    Case::star(draw.name("star"), setup, move |job| {
        let (peers, last) = (job.add_peers(Side::B, count), job.add_peers(last_side, 1));
        job.connect(&peers, 2 * count, 0, Load::Busy);
        job.connect(&last, 2, 0, Load::Busy);
        let idle = [0, 0, 1].map(|rail| job.connect(&peers, idle_per_peer * count, rail, Load::Idle));
        job.await_traffic();
        draw.set_costs(&job.cluster);
        draw.soak(job, |job, rng| {
            match rng.below(8) {
                group if group < idle.len() => job.wake(&idle[group]),
                7 => drop(job.connect(&peers, 2, 0, Load::Idle)),
                _ => {}
            }
            job.await_traffic();
        });
        idle.iter().for_each(|group| job.wake(group));
        job.figures.push(draw.totals(job.hub(), job.bytes_received()));
    })
}

fn nccl(draw: Draw, mut rng: Rng) -> Case {
    let mut settings = draw.settings.clone();
    settings.push(("NCCL_PROTO", rng.pick(&["LL,LL128,Simple", "LL128,Simple", "Simple"])));
    // The second fuses twins.
    settings.push(("NCCL_NET_MERGE_LEVEL", rng.pick(&["LOC", "PXB"])));
    let sides = &[Side::A, Side::B, Side::C][..rng.pick(&[2, 3])];
    let setup = collectives::Setup { layout: draw.pair.layout, sides, release: (12, "2.32.3"), settings };
    Case::collectives(draw.name("nccl"), setup, move |job| {
        job.await_traffic();
        draw.set_costs(&job.cluster);
        draw.soak(job, |job, _| job.await_traffic());
        job.totals.faults = draw.faults;
    })
}

/// A few faults in quick succession. Traffic must flow whenever a rail is whole. Returns how many there were.
fn round<J: Job>(job: &mut J, rng: &mut Rng, max_faults: u64, use_paths: impl Fn(&mut J, &mut Rng)) -> u64 {
    let mut present: Vec<(Nic, Fault)> = Vec::new();
    for _ in 0..rng.pick(&[1, 1, 2, 3]).min(max_faults) {
        let fault = match (rng.pick(&TARGETS), rng.pick(&FAULTS)) {
            (nic, Fault::Reset) if Backend::at_hand() == Backend::SoftRoce => (nic, Fault::Cable),
            fault => fault,
        };
        if present.iter().all(|&(nic, _)| nic != fault.0) {
            job.inject(&[fault]);
            present.push(fault);
            job.sleep(Duration::from_millis(rng.pick(&[0, 1, 3, 10, 50, 300])));
        }
    }
    let count = present.len() as u64;
    while !present.is_empty() {
        let has_whole_rail = present.iter().all(|(nic, _)| nic.rail == present[0].0.rail);
        // A repair that does not wait meets a recovery half done.
        if has_whole_rail && rng.below(4) > 0 {
            use_paths(job, rng);
        } else {
            job.sleep(Duration::from_millis(rng.pick(&[0, 5, 100, 600])));
        }
        job.repair(&[present.swap_remove(rng.below(present.len()))]);
    }
    use_paths(job, rng);
    count
}
