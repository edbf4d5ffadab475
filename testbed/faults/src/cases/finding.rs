//! Fabrics that are already wrong when NCCL connects.

use std::time::{Duration, Instant};

use keel_rig::fabric::Fault::{self, *};
use keel_rig::fabric::Wiring::{Flat, HiddenRails, Rails};
use keel_rig::fabric::{A0, A1, B0, B1, Backend, Nic, Side};
use keel_rig::{Memory, Order};

use super::Case;
use crate::figures::{self, Figure};
use crate::job::Job;
use crate::scenario::{Scenario, Setup};

const USING: &str = "Using ";
/// A failure counts for 3 s, but a standby's may be half as old when the first connection is made.
const FAILURE_LIFETIME: Duration = Duration::from_millis(1500);

pub fn cases() -> Vec<Case> {
    let across = |wiring| Setup { chosen: vec![A1, B0], ..Setup::on(wiring) };
    let mut small_mtu = Setup::on(Rails);
    small_mtu.layout.small_mtu = Some(B0);
    let pinned = |index| Setup::one_nic().with("NCCL_IB_GID_INDEX", index);
    vec![
        Case::new("no_path_at_all", Setup::one_standby(Rails), no_path).timed(),
        detour("separate_switches", across(Rails), &[], (A1, B0)),
        detour("separate_switches_of_one_subnet", across(HiddenRails), &[], (A1, B0)),
        detour("roce_dropped_on_one_rail", Setup::on(Rails), &[(B0, RoceDropped)], (A0, B0)),
        detour("roce_dropped_one_way", Setup::on(Rails), &[(B0, DataLost)], (A0, B0)),
        mtu("mtus_differ", small_mtu, &[], "they differ"),
        mtu("mtu_of_a_switch_port", Setup::on(Rails), &[(B0, SwitchMtu)], "a switch between them drops"),
        Case::new("untagged_address_ahead_of_its_vlan", Setup::one_nic(), |job| {
            let words = ["10.77.", "does not carry RoCE, so it uses 10.79.", "NCCL_IB_ADDR_RANGE"];
            expect_one_warning(job, &[(A0, VlanOnly), (B0, VlanOnly)], &words)
        }),
        Case::new("one_nic_answers_arp_for_another", Setup::one_standby(Flat), |job| {
            let words =
                ["which NCCL chose, does not work (ARP", "lets it answer ARP for 10.77.", "all.arp_ignore=1"];
            expect_one_warning(job, &[(A0, ArpFlux)], &words)
        }),
        Case::new("near_pair_for_gpu_memory", Setup::twins(Flat), near_pair).only_on(Backend::Softverbs),
        Case::new("gid_behind_a_hole", Setup::one_nic(), gid_behind_a_hole),
        Case::new("gid_index_pinned_to_a_hole", pinned("1"), pinned_to_a_hole),
    ]
}

/// The sender says it once. Later connections say nothing, and make no queue pair but their own until
/// the failed probes have expired.
fn expect_one_warning(job: &mut Scenario, faults: &[(Nic, Fault)], words: &[&str]) {
    const LATER: u64 = 3;
    job.inject(faults);
    job.open();
    job.connect(Side::A);
    let began = Instant::now();
    job.await_traffic();
    let made = |job: &Scenario| job.ends.each_ref().map(|end| end.rank.ask::<Option<u64>>(Order::QpsCreated));
    let rails = job.ends[0].rank.each("sessions", "rails")[0].as_array().unwrap().len() as u64;
    let expected = made(job).map(|count| count.map(|count| count + LATER * rails));
    (0..LATER).for_each(|_| job.connect(Side::A));
    job.await_traffic();
    let has_expired = words.contains(&USING) && began.elapsed() > FAILURE_LIFETIME;
    assert!(
        made(job) == expected || has_expired,
        "later connections probed: {:?} queue pairs, not {expected:?}",
        made(job)
    );
    job.end(Side::A).expect_warnings(&[words]);
    job.end(Side::B).expect_warnings(&[])
}

fn detour(name: &str, setup: Setup, faults: &'static [(Nic, Fault)], chosen: (Nic, Nic)) -> Case {
    // Staging would make QPs too.
    Case::new(name, Setup { memory: [Memory::Host; 2], ..setup }, move |job| {
        let chosen = format!("{}, which NCCL chose, does not work", job.path(chosen.0, chosen.1));
        expect_one_warning(job, faults, &[&chosen, USING])
    })
}

fn mtu(name: &str, setup: Setup, faults: &'static [(Nic, Fault)], culprit: &'static str) -> Case {
    Case::new(name, setup, move |job| {
        expect_one_warning(job, faults, &[&format!("{} runs with an MTU of 1024", job.path(A0, B0)), culprit])
    })
}

fn no_path(job: &mut Scenario) {
    job.inject(&[(B0, RoceDropped), (A1, Cable)]);
    job.open();
    let start = Instant::now();
    job.begin_connect(Side::A);
    let unplugged = format!("{} is not usable", job.name_at_host(A1));
    let tried =
        [(A0, B0), (A0, B1), (A1, B1)].map(|(from, to)| format!("{} -> {}", job.name(from), job.name(to)));
    job.expect_failure(&["no pair of NICs", "UDP 4791", &unplugged, &tried[0], &tried[1], &tried[2]]);
    job.figures.push(Figure::time(figures::NO_PATH, start.elapsed()));
    job.expect_warnings(&[])
}

/// A far pair passes its probe first, but there the receiver would have to stage its GPU memory.
fn near_pair(job: &mut Scenario) {
    job.open();
    job.inject(&[(A0, Cable), (B0, Congested(Duration::from_millis(150)))]);
    job.connect(Side::A);
    job.await_groups(1);
    let detour = format!("Using {}", job.path(A1, B0));
    job.end(Side::A).expect_warnings(&[&[&detour]])
}

/// The two NICs have their addresses at different indices.
fn gid_behind_a_hole(job: &mut Scenario) {
    job.inject(&[(B0, GidMoved)]);
    job.start();
    job.expect_warnings(&[])
}

fn pinned_to_a_hole(job: &mut Scenario) {
    job.inject(&[(A0, GidMoved)]);
    job.open();
    let words = ["NCCL_IB_GID_INDEX=1 is an empty entry", "or use index", "(10.77."];
    job.end(Side::A).expect_warnings(&[&words]);
    job.begin_connect(Side::A);
    job.expect_failure(&words);
    job.expect_warnings(&[])
}
