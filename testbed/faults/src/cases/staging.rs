//! What staging costs on a link that is the limit.

use std::time::{Duration, Instant};

use keel_rig::fabric::Fault::{Cable, Slow};
use keel_rig::fabric::LinkLayer::InfiniBand;
use keel_rig::fabric::{A0, Backend, Layout, Side, Wiring};
use keel_rig::{Memory, Traffic};

use super::Case;
use crate::figures::{Figure, Row, Unit};
use crate::job::Job;
use crate::star::{Load, Setup, Star};

const MEASURED_FOR: Duration = Duration::from_secs(2);

pub fn cases() -> Vec<Case> {
    let setup = Setup {
        // With one standby, so that no stripe hides the cost.
        layout: Layout { rails: 2, is_instant: true, ..Layout::hgx(InfiniBand, Wiring::Flat) },
        traffic: Traffic {
            depth: 8,
            max_size: 600 << 10,
            memory: Memory::Gpu,
            is_pooled: true,
            ..Traffic::default()
        },
        hub_only_receives: true,
        poll_interval: Duration::from_micros(50),
        settings: vec![("NCCL_NET_OPTIONAL_RECV_COMPLETION", "0")],
        is_benchmark: true,
    };
    let rates = [
        ("Staged beside direct, at 100 MB/s", 100_000_000),
        ("Staged beside direct, at 1 GB/s", 1_000_000_000),
    ];
    let case = |(title, rate): (&'static str, u64)| {
        let run = move |job: &mut Star| throughput(job, title, rate);
        Case::star(format!("throughput_{rate}"), setup.clone(), run).only_on(Backend::Softverbs).only_timed()
    };
    rates.map(case).into()
}

fn throughput(job: &mut Star, title: &'static str, bytes_per_second: u64) {
    let nics = [Side::A, Side::B].map(|side| job.setup.layout.nics_of(side)).concat();
    job.inject(&Vec::from_iter(nics.into_iter().map(|nic| (nic, Slow { bytes_per_second }))));
    let peer = job.add_peers(Side::B, 1);
    job.connect(&peer, 1, 0, Load::Busy);
    let direct = rate(job);
    job.inject(&[(A0, Cable)]);
    let staged = rate(job);
    assert!(job.sessions()[0]["objects"]["mrs"] == 2, "nothing was staged");
    let row = |title, target| Row { title, peers: 1, connections: 1, unit: Unit::Fraction, target };
    job.figures.push(Figure::Sample(row(title, 0.5), staged / direct));
    job.figures.push(Figure::Sample(
        row(&*format!("{title}: the direct path's part of the link's rate").leak(), 0.9),
        direct / bytes_per_second as f32,
    ));
}

fn rate(job: &mut Star) -> f32 {
    job.await_traffic();
    let (before, began) = (job.bytes_received(), Instant::now());
    job.sleep(MEASURED_FOR);
    (job.bytes_received() - before) as f32 / began.elapsed().as_secs_f32()
}
