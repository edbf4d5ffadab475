//! The pauses and rates after faults of one route or one cable.

use std::time::{Duration, Instant};

use keel_rig::Side;
use keel_rig::fabric::Fault::{self, Lossy, Slow};
use keel_rig::fabric::{A0, B0, Backend, Nic, Shape};
use softverbs_control::ErrorCounter;

use super::{GRACE, QPS, WARM_UP, busiest_spine, cable_rate, limited_to};
use crate::bulk::{Bulk, Setup};
use crate::cases::Case;
use crate::figures::Unit;
use crate::job::Job;

const WINDOW: Duration = Duration::from_secs(6);
/// If the rate is not back by then, the pause is recorded as it stands.
const MAX_OUTAGE: Duration = Duration::from_secs(25);
const SHARED_SPINE_RATE: u64 = 2_000_000;
/// Of a job that computes between its steps.
const MESSAGES_PER_STEP: u64 = 12;

pub fn cases(seed: u64) -> Vec<Case> {
    let one = || Setup::leaf_spine(seed, 1);
    let mut cases = Vec::new();
    // Data go one way, and credits and acknowledgements the other.
    let from = [Side::A, Side::B][seed as usize % 2];
    for (name, title, setup) in [
        ("default", "default settings", one()),
        ("1_qp", "1 QP", one().with(QPS, "1")),
        ("4_qps", "4 QPs", one().with(QPS, "4")),
        ("16_qps", "16 QPs", one().with(QPS, "16")),
    ] {
        cases.push(Case::bulk(format!("dead_spine_{name}"), setup, move |job| dead_spine(job, from, title)));
    }
    let unsteered = one().with_spines(|spines| spines.follow_labels = false);
    let run = move |job: &mut Bulk| dead_spine(job, from, "labels do not steer");
    cases.push(Case::bulk("dead_spine_unsteered", unsteered, run).only_on(Backend::Softverbs));
    cases.push(Case::bulk("lossy_spine", one(), lossy_spine));

    for (end, nic) in [("sender", A0), ("receiver", B0)] {
        let slow = Slow { bytes_per_second: cable_rate() / 16 };
        let mut add = |name: &str, what: &str, fault, is_from_start, measure: Measure| {
            let title = format!("The {end}'s cable {what}: rate after 10 s");
            let run = move |job: &mut Bulk| bad_cable(job, &title, (nic, fault), is_from_start, measure);
            cases.push(Case::bulk(format!("{name}_{end}"), one(), run));
        };
        add("lossy_cable", "loses 5%", Lossy { percent: 5 }, false, streaming);
        add("slow_cable_mid_run", "falls to a sixteenth", slow, false, streaming);
        add("slow_cable_from_start", "starts at a sixteenth", slow, true, streaming);
        add(
            "slow_cable_computing_mid_run",
            "falls to a sixteenth, computing half the time",
            slow,
            false,
            computing,
        );
        add(
            "slow_cable_computing_from_start",
            "starts at a sixteenth, computing half the time",
            slow,
            true,
            computing,
        );
    }
    let counted = |job: &mut Bulk| {
        let title = "The sender's cable loses 5%, and its port counts errors: rate after 10 s";
        bad_cable(job, title, (A0, Lossy { percent: 5 }), false, |job, time, has_fault| {
            let tick = |_| {
                let link = job.cluster.softverbs().unwrap().link(&job.cluster.name(A0));
                link.raise_counter(ErrorCounter::PortRcvErrors, 50 * u64::from(has_fault));
                streaming(job, Duration::from_secs(1), has_fault)
            };
            (0..time.as_secs()).map(tick).sum::<f32>() / time.as_secs() as f32
        })
    };
    cases.push(Case::bulk("lossy_cable_counted", one(), counted).only_on(Backend::Softverbs));

    let four = Setup { cable_rate: None, spine: limited_to(SHARED_SPINE_RATE), ..Setup::leaf_spine(seed, 4) };
    let four = four.with_spines(|spines| spines.count = 4);
    for (name, title, setup) in [
        ("keel", "Keel", four.clone()),
        ("nvidia_1_qp", "NVIDIA's transport, 1 QP", four.clone().on_nvidia()),
        ("nvidia_4_qps", "NVIDIA's transport, 4 QPs", four.on_nvidia().with(QPS, "4")),
    ] {
        cases.push(Case::bulk(format!("collisions_{name}"), setup, move |job| collisions(job, title)));
    }
    cases
}

fn dead_spine(job: &mut Bulk, from: Side, title: &str) {
    job.start();
    job.sleep(WARM_UP);
    let spine = busiest_spine(job, from);
    job.reset_pauses();
    job.shape_spines(&[spine], Shape { loss: 1.0, ..job.setup.spine });
    let began = Instant::now();
    job.sleep(GRACE);
    let next_rate = |job: &mut Bulk| job.rates(WINDOW / 2)[0] / cable_rate() as f32;
    let rate = next_rate(job);
    // A few messages may pass after each rebuild, between pauses that grow.
    let mut latest = rate;
    while latest < 0.5 && began.elapsed() < MAX_OUTAGE {
        latest = next_rate(job);
    }
    let title = format!("One spine of eight dies, {title}");
    job.record(&format!("{title}: pause"), Unit::Seconds, job.longest_pause(0).as_secs_f32(), 5.0);
    job.record(&format!("{title}: rate after 10 s"), Unit::Reference, rate, 0.0);
}

fn lossy_spine(job: &mut Bulk) {
    job.start();
    job.sleep(WARM_UP);
    let spine = busiest_spine(job, Side::A);
    job.shape_spines(&[spine], Shape { loss: 0.01, ..job.setup.spine });
    job.sleep(GRACE);
    let rate = job.rates(WINDOW)[0] / cable_rate() as f32;
    job.record("One spine loses 1%: rate after 10 s", Unit::Fraction, rate, 0.9);
}

/// Keeps the connection at work for about this long, and returns its bytes per second of that. It is told whether
/// the fault is there yet.
type Measure = fn(&mut Bulk, Duration, bool) -> f32;

fn streaming(job: &mut Bulk, time: Duration, _has_fault: bool) -> f32 {
    job.run(0);
    job.rates(time)[0]
}

/// After each step the job computes for as long as the step took.
fn computing(job: &mut Bulk, time: Duration, _has_fault: bool) -> f32 {
    let (deadline, mut bytes, mut busy) = (Instant::now() + time, 0, Duration::ZERO);
    while Instant::now() < deadline {
        let (more, took) = job.step(0, MESSAGES_PER_STEP);
        (bytes, busy) = (bytes + more, busy + took);
        job.sleep(took.min(deadline.saturating_duration_since(Instant::now())));
    }
    bytes as f32 / busy.as_secs_f32()
}

fn bad_cable(job: &mut Bulk, title: &str, fault: (Nic, Fault), is_from_start: bool, measure: Measure) {
    if is_from_start {
        job.inject(&[fault]);
        job.connect();
    } else {
        job.connect();
        measure(job, WARM_UP, false);
        job.inject(&[fault]);
    }
    measure(job, GRACE, true);
    let rate = measure(job, WINDOW, true) / cable_rate() as f32;
    job.record(title, Unit::Fraction, rate, 0.8);
}

fn collisions(job: &mut Bulk, transport: &str) {
    job.start();
    job.sleep(GRACE);
    // Messages end in order, so up to eight are counted at once. That takes a long window.
    let slowest = job.rates(2 * WINDOW).into_iter().fold(f32::MAX, f32::min) / SHARED_SPINE_RATE as f32;
    let title = format!("Four connections on four spines, {transport}: the slowest");
    if job.setup.is_nvidia {
        job.record(&title, Unit::Reference, slowest, 0.0);
    } else {
        job.record(&title, Unit::MeanFraction, slowest, 0.85);
        job.record(&title, Unit::Fraction, slowest, 0.7);
    }
}
