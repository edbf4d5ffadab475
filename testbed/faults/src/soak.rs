//! Seeded random faults, often overlapping, under traffic in both directions.

use std::time::Duration;

use anyhow::{Result, ensure};
use keel_driver::pattern::scramble;
use keel_rig::Memory;
use keel_rig::fabric::{A0, A1, B0, B1, Backend, Fault, Nic, Side, Wiring};

use crate::cases::Case;
use crate::cases::recovering::{MOVED, RECOVERED};
use crate::figures::Figure;
use crate::job::Job;
use crate::runner::Runner;
use crate::scenario::{Scenario, Setup};

const FAULTS: [Fault; 12] = [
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
    Fault::SwitchMtu,
    Fault::Congested(Duration::from_millis(150)),
];
/// The first rail carries most of the traffic, so it gets most of the faults.
const TARGETS: [Nic; 6] = [A0, B0, A0, B0, A1, B1];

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

/// Job `n` draws its set-up and faults from `seed + n`, so `--jobs 1` with that seed repeats it alone.
pub fn run(runner: &Runner, faults: u64, seed: u64) -> Result<()> {
    let jobs = u64::from(runner.jobs);
    let share = |job| faults / jobs + u64::from(job < faults % jobs);
    let cases: Vec<_> = (0..jobs).map(|job| case(runner.backend, seed + job, share(job))).collect();
    let mut total = (0, 0, 0);
    for figure in runner.run(&cases)? {
        if let Figure::Soaked { faults, recoveries, bytes } = figure {
            total = (total.0 + faults, total.1 + recoveries, total.2 + bytes);
        }
    }
    let (faults, recoveries, bytes) = total;
    println!("{faults} faults, {recoveries} recoveries and moves, {} MiB verified, no leak", bytes >> 20);
    ensure!(recoveries > 0, "no fault met a stream");
    Ok(())
}

fn case(backend: Backend, seed: u64, faults: u64) -> Case {
    let mut rng = Rng::new(seed);
    let mut setup = Setup::on(rng.pick(&[Wiring::Flat, Wiring::Rails, Wiring::HiddenRails]))
        .with("NCCL_KEEL_STALL_MSEC", "200")
        .with("NCCL_KEEL_FAILBACK_MSEC", "2")
        .with("NCCL_KEEL_FAR_GPU_MOVES", "1")
        .with("NCCL_IB_QPS_PER_CONNECTION", rng.pick(&["1", "1", "2"]))
        .with("NCCL_IB_SPLIT_DATA_ON_QPS", rng.pick(&["0", "1"]));
    if rng.pick(&[false, true]) {
        setup = setup.fused();
    }
    if backend == Backend::Softverbs {
        setup.memory = [(); 2].map(|()| rng.pick(&[Memory::Host, Memory::Host, Memory::Gpu, Memory::DmaBuf]));
    }
    Case::new(format!("soak::{faults}_faults_from_seed_{seed}"), setup, move |job| {
        soak(job, Rng::new(!seed), faults)
    })
}

fn soak(job: &mut Scenario, mut rng: Rng, faults: u64) {
    job.start();
    job.connect(Side::B);
    let mut injected = 0;
    while injected < faults {
        injected += round(job, &mut rng, faults - injected);
    }
    let is_recovery = |line: &str| line.contains(RECOVERED) || line.contains(MOVED);
    let recoveries = job.ends[0].rank.log().iter().filter(|line| is_recovery(line)).count() as u64;
    // Both ends count each byte.
    let bytes = job.flows().map(|stream| stream.bytes).sum::<u64>() / 2;
    job.figures.push(Figure::Soaked { faults: injected, recoveries, bytes });
}

/// A few faults in quick succession. Traffic must flow whenever a rail is whole. Returns how many there were.
fn round(job: &mut Scenario, rng: &mut Rng, max_faults: u64) -> u64 {
    let mut present: Vec<(Nic, Fault)> = Vec::new();
    for _ in 0..rng.pick(&[1, 1, 2, 3]).min(max_faults) {
        let fault = (rng.pick(&TARGETS), rng.pick(&FAULTS));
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
            job.await_traffic();
        } else {
            job.sleep(Duration::from_millis(rng.pick(&[0, 5, 100, 600])));
        }
        job.repair(&[present.swap_remove(rng.below(present.len()))]);
    }
    job.await_traffic();
    count
}
