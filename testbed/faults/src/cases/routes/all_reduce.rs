//! Checked all-reduces under real NCCL, on a ring of eight hosts whose every hop crosses a spine.
//!
//! Four hosts lie under each of two leaves, and a leaf's eight uplinks carry just what its cables do. With two channels,
//! that makes eight connections each way, of which each can fill a spine.

use keel_rig::Side;
use keel_rig::fabric::{Backend, Hosts, Layout, Nic};

use super::limited_to;
use crate::bulk::{Bulk, NCCL_RELEASE, Setup};
use crate::cases::Case;
use crate::collectives::keel_job;
use crate::figures::{Figure, Row, Unit};

const RANKS: usize = 8;
const SPINE_RATE: u64 = 2_500_000;
const CABLE_RATE: u64 = 2 * SPINE_RATE;
/// NCCL sends them in messages of 128 KiB, two at a time on a connection.
const WORDS: usize = 1 << 20;
const SETTINGS: [(&str, &str); 4] = [
    ("NCCL_ALGO", "Ring"),
    ("NCCL_PROTO", "Simple"),
    ("NCCL_MIN_NCHANNELS", "2"),
    ("NCCL_MAX_NCHANNELS", "2"),
];

pub fn cases(seed: u64) -> Vec<Case> {
    let base = Setup::leaf_spine(seed, 0);
    let layout = Layout { hosts: Hosts::OneNicEach, rails: RANKS / 2, ..base.layout };
    let setup = Setup { layout, cable_rate: Some(CABLE_RATE), spine: limited_to(SPINE_RATE), ..base };
    let one_switch = Setup { layout: Layout { spines: None, ..layout }, ..setup.clone() };
    let cases = [
        Case::bulk("all_reduce_on_spines", setup, |job| {
            // NVIDIA's transport learns nothing, so it needs no time for that.
            let (nvidia, keel) = (rate(job, "IB", 0, 2), rate(job, "keel", 6, 3));
            record(job, "All-reduce on eight spines, NVIDIA's transport: rate", Unit::Reference, nvidia, 0.0);
            record(job, "All-reduce on eight spines: rate", Unit::MeanFraction, keel, 0.85);
            record(
                job,
                "All-reduce on eight spines: rate beside NVIDIA's",
                Unit::MeanFraction,
                keel / nvidia,
                1.3,
            );
        }),
        // It shows how much of the limit this machine's cores let any transport reach.
        Case::bulk("all_reduce_on_one_switch", one_switch, |job| {
            let nvidia = rate(job, "IB", 0, 2);
            record(job, "All-reduce on one switch, NVIDIA's transport: rate", Unit::Reference, nvidia, 0.0);
        }),
    ];
    cases.map(|case| case.alone().only_on(Backend::Softverbs)).into()
}

fn record(job: &mut Bulk, title: &'static str, unit: Unit, value: f32, target: f32) {
    let row = Row { title, peers: RANKS, connections: 2 * RANKS, unit, target };
    job.figures.push(Figure::Sample(row, value));
}

/// Runs a job, and returns what a rank sends in its timed all-reduces, as a fraction of its cable's rate.
fn rate(job: &mut Bulk, transport: &str, untimed: usize, timed: usize) -> f32 {
    let nic = |rank: usize| vec![Nic { side: [Side::A, Side::B][rank % 2], rail: rank / 2 }];
    let nics = Vec::from_iter((0..RANKS).map(nic));
    let mut command = keel_job(&job.cluster, &SETTINGS, NCCL_RELEASE, transport, &nics);
    let [untimed_step, timed_step] = [untimed, timed].map(|times| format!("all-reduce={WORDS},{times}"));
    // The first makes the connections.
    command.args(["init", "all-reduce=1000", &untimed_step, "barrier", &timed_step, "destroy"]);
    let output = command.output().expect("cannot run `keel-job`; run `make test-programs`");
    let log = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    log.lines().filter(|line| !line.is_empty()).for_each(|line| job.transcript.note(line));
    assert!(output.status.success(), "the job has failed");

    let (_, rest) = log.rsplit_once(&format!("{timed_step}: done in ")).expect("the job gave no time");
    let seconds: f32 = rest.split(' ').next().unwrap().parse().unwrap();
    let bytes = timed * 4 * WORDS * 2 * (RANKS - 1) / RANKS;
    bytes as f32 / seconds / CABLE_RATE as f32
}
