//! Where a dead NIC's traffic goes on `hgx` hosts, and what that costs the job.

use keel_rig::fabric::Fault::{Cable, Slow};
use keel_rig::fabric::LinkLayer::{Ethernet, InfiniBand};
use keel_rig::fabric::{A0, B0, Backend, FRONT_END, Layout, Nic, Side, Wiring};
use keel_rig::{Memory, Traffic};
use softverbs_control::{Gid, GidType};

use super::Case;
use super::recovering::{FAULT, RECOVERED};
use crate::figures::Unit;
use crate::full_hosts::{self, FullHosts, GPUS};
use crate::job::Job;
use crate::scenario::{Scenario, Setup};

const MAX_SHARE: f32 = 1.3;
const MIN_BANDWIDTH: f32 = 0.75;
/// Of each link in the benchmark. Two cores can check eight times this.
const BYTES_PER_SECOND: u64 = 8 << 20;
/// Connections of each rank: more than are striped.
const MANY: usize = 96;

pub fn cases() -> Vec<Case> {
    let layout = |link_layer, wiring| Layout { is_instant: true, ..Layout::hgx(link_layer, wiring) };
    let setup = |wiring, connections, memory| {
        let (depth, max_size) = if connections == MANY { (1, 32 << 10) } else { (8, 256 << 10) };
        let traffic = Traffic { depth, max_size, memory, ..Traffic::default() };
        full_hosts::Setup { layout: layout(InfiniBand, wiring), traffic, connections }
    };
    let mut cases = Vec::new();
    for (name, wiring, dead) in [
        ("sender", Wiring::Flat, &[A0][..]),
        ("receiver", Wiring::Flat, &[B0]),
        ("both_ends", Wiring::Flat, &[A0, B0]),
        ("rails", Wiring::Rails, &[A0]),
    ] {
        for (connections, memory) in [(1, Memory::Host), (MANY, Memory::Host), (1, Memory::Gpu)] {
            let (setup, size) = (setup(wiring, connections, memory), format!("{connections}_{memory:?}"));
            if memory == Memory::Host && (connections == 1 || name == "both_ends") {
                let run = move |job: &mut FullHosts| shares(job, dead);
                cases.push(Case::full_hosts(format!("shares_{name}_{connections}"), setup.clone(), run));
            }
            let titles = ["share of the busiest survivor", "bandwidth kept"]
                .map(|what| &*format!("Dead NIC, {name}, {memory:?} memory: {what}").leak());
            let run = move |job: &mut FullHosts| bandwidth(job, dead, titles);
            cases.push(
                Case::full_hosts(format!("bandwidth_{name}_{size}").to_lowercase(), setup, run).only_timed(),
            );
        }
    }
    let layout = layout(Ethernet, Wiring::Flat);
    let routed = Setup {
        layout,
        allowed: [Side::A, Side::B].map(|side| layout.nics_of(side)).concat(),
        ..Setup::on(Wiring::Flat)
    };
    cases.push(Case::new("slow_front_end", routed, slow_front_end).only_on(Backend::Softverbs));
    cases
}

/// Runs a step of about this many bytes for each rank. Returns a rank's rate, and each host's bytes by NIC in ranks' worth.
fn measure(job: &mut FullHosts, bytes: u64) -> (f32, [Vec<f32>; 2]) {
    let per_message = job.setup.connections * job.setup.traffic.max_size / 2;
    let count = |job: &FullHosts| [Side::A, Side::B].map(|side| job.bytes_by_nic(side));
    let before = count(job);
    let rate = job.step(bytes / per_message as u64);
    let after = count(job);
    let shares = [0, 1].map(|side| {
        let carried: Vec<_> =
            after[side].iter().zip(&before[side]).map(|(after, before)| after - before).collect();
        let share = carried.iter().sum::<u64>() as f32 / GPUS as f32;
        carried.iter().map(|&bytes| bytes as f32 / share).collect()
    });
    (rate, shares)
}

fn pull_cables(job: &mut FullHosts, dead: &[Nic]) {
    job.inject(&dead.iter().map(|&nic| (nic, Cable)).collect::<Vec<_>>());
    job.await_traffic();
}

fn shares(job: &mut FullHosts, dead: &[Nic]) {
    job.await_traffic();
    pull_cables(job, dead);
    let (_, shares) = measure(job, 4 << 20);
    for (side, shares) in [Side::A, Side::B].into_iter().zip(shares) {
        let has_moved = job.setup.layout.wiring == Wiring::Rails || dead.iter().any(|nic| nic.side == side);
        let (first, limit) = if has_moved { (0.0, MAX_SHARE) } else { (1.0, 1.0) };
        let is_even =
            shares[0] == first && shares[FRONT_END] == 0.0 && shares.iter().all(|&share| share <= limit);
        assert!(is_even, "the NICs of side {side:?} carried {shares:?}");
    }
}

fn bandwidth(job: &mut FullHosts, dead: &[Nic], [share_title, bandwidth_title]: [&'static str; 2]) {
    let nics = [Side::A, Side::B].map(|side| job.setup.layout.nics_of(side)).concat();
    job.inject(
        &nics.into_iter().map(|nic| (nic, Slow { bytes_per_second: BYTES_PER_SECOND })).collect::<Vec<_>>(),
    );
    job.await_traffic();
    let (healthy, _) = measure(job, 2 * BYTES_PER_SECOND);
    pull_cables(job, dead);
    let (rate, shares) = measure(job, 2 * BYTES_PER_SECOND);
    job.record(
        "Healthy: a rank's part of its link's rate",
        Unit::Fraction,
        healthy / BYTES_PER_SECOND as f32,
        0.9,
    );
    job.record(share_title, Unit::Count, shares.concat().into_iter().fold(0.0, f32::max), MAX_SHARE);
    job.record(bandwidth_title, Unit::Fraction, rate / healthy, MIN_BANDWIDTH);
}

/// Each fast NIC has a subnet of its own, and only the slow front-end NICs share one.
fn slow_front_end(job: &mut Scenario) {
    let fast = |side| (0..GPUS).map(move |rail| Nic { side, rail });
    for nic in fast(Side::A).chain(fast(Side::B)) {
        let gid = Gid::ipv4([10, nic.side as u8, nic.rail as u8, 1], GidType::RoceV2);
        job.cluster.softverbs().unwrap().link(&job.name(nic)).set_gid(1, Some(gid));
    }
    let is_on = |job: &Scenario, rails: &[usize]| {
        let expected = Vec::from_iter(rails.iter().map(|&rail| job.name(Nic { rail, ..A0 })));
        job.ends[0].rank.each("sessions", "rails").iter().all(|rails| {
            let mut nics: Vec<_> =
                rails.as_array().unwrap().iter().filter_map(|rail| rail["nic"].as_str()).collect();
            nics.sort();
            nics == expected
        })
    };
    job.start();
    job.inject(&[(A0, Cable)]);
    job.connect(Side::A);
    job.wait("a failover and a detour to the fast NICs", |job| is_on(job, &[1, 2, 3, 4, 5, 6, 7]));
    job.await_traffic();
    assert_eq!([FAULT, RECOVERED, "slower than"].map(|words| job.ends[0].count_warnings(words)), [1, 1, 0]);

    job.inject(&fast(Side::A).map(|nic| (nic, Cable)).collect::<Vec<_>>());
    job.wait("the last resort", |job| {
        is_on(job, &[FRONT_END]) && job.ends[0].count_warnings("16 times slower") == 1
    });
    job.repair(&[(Nic { rail: 5, ..A0 }, Cable)]);
    job.wait("a move to the fast NIC", |job| is_on(job, &[5]));
    job.await_traffic();
}
