//! Fabrics that are already wrong when NCCL connects.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Case;
use crate::bench;
use crate::end::protocol::Memory;
use crate::fabric::Fault::{self, *};
use crate::fabric::Wiring::{Flat, HiddenRails, Rails};
use crate::fabric::{A0, A1, B0, B1, Backend, Layout, Nic, Side};
use crate::rig::{Figure, Rig, Setup};

pub fn cases() -> Vec<Case> {
    let across = |wiring| Setup { chosen: vec![A1, B0], ..Setup::on(wiring) };
    let small_mtu = Setup { layout: Layout { wiring: Rails, small_mtu: Some(B0) }, ..Setup::on(Rails) };
    let pinned = |index| Setup::one_nic().with("NCCL_IB_GID_INDEX", index);
    vec![
        Case::new("no_path_at_all", Setup::on(Rails), no_path).timed(),
        detour("separate_switches", across(Rails), &[], (A1, B0)),
        detour("separate_switches_of_one_subnet", across(HiddenRails), &[], (A1, B0)),
        detour("roce_dropped_on_one_rail", Setup::on(Rails), &[(B0, RoceDropped)], (A0, B0)),
        detour("roce_dropped_one_way", Setup::on(Rails), &[(B0, DataLost)], (A0, B0)),
        mtu("mtus_differ", small_mtu, &[], "they differ"),
        mtu("mtu_of_a_switch_port", Setup::on(Rails), &[(B0, SwitchMtu)], "a switch between them drops"),
        Case::new(
            "near_pair_for_gpu_memory",
            Setup { memory: [Memory::Gpu; 2], ..Setup::on(Flat) },
            near_pair,
        )
        .only_on(Backend::Softverbs),
        Case::new("gid_behind_a_hole", Setup::one_nic(), gid_behind_a_hole),
        Case::new("gid_index_pinned_to_a_hole", pinned("1"), pinned_to_a_hole),
    ]
}

/// The sender says it once. Later connections say nothing, and make no queue pair but their own.
fn expect_one_remark(rig: &mut Rig, faults: &[(Nic, Fault)], words: &[&str]) -> Result<()> {
    const LATER: u64 = 3;
    rig.inject(faults)?;
    rig.start()?;
    let made = |rig: &Rig| rig.ends.each_ref().map(|end| end.status.queue_pairs_made);
    let expected = made(rig).map(|count| count.map(|count| count + LATER));
    (0..LATER).try_for_each(|_| rig.connect(Side::A))?;
    rig.flow()?;
    ensure!(made(rig) == expected, "later connections probed: {:?} queue pairs, not {expected:?}", made(rig));
    rig.end(Side::A).expect_warnings(&[words])?;
    rig.end(Side::B).expect_warnings(&[])
}

fn detour(name: &str, setup: Setup, faults: &'static [(Nic, Fault)], chosen: (Nic, Nic)) -> Case {
    Case::new(name, setup, move |rig| {
        let chosen = format!("{}, which NCCL chose, does not work", rig.path(chosen.0, chosen.1));
        expect_one_remark(rig, faults, &[&chosen, "Using "])
    })
}

fn mtu(name: &str, setup: Setup, faults: &'static [(Nic, Fault)], culprit: &'static str) -> Case {
    Case::new(name, setup, move |rig| {
        expect_one_remark(rig, faults, &[&format!("{} runs with an MTU of 1024", rig.path(A0, B0)), culprit])
    })
}

fn no_path(rig: &mut Rig) -> Result<()> {
    rig.inject(&[(B0, RoceDropped), (A1, Cable)])?;
    rig.open()?;
    let start = Instant::now();
    rig.dial(Side::A)?;
    let unplugged = format!("{} is not usable", rig.name(A1));
    let tried = [rig.path(A0, B0), rig.path(A0, B1), rig.path(A1, B1)];
    rig.expect_failure(&["no pair of NICs", "UDP 4791", &unplugged, &tried[0], &tried[1], &tried[2]])?;
    rig.figures.push(Figure::Pause(bench::NO_PATH, start.elapsed()));
    rig.expect_warnings(&[])
}

/// A far pair passes its probe first, but the GPU memory that is registered next could not go there.
fn near_pair(rig: &mut Rig) -> Result<()> {
    rig.open()?;
    rig.inject(&[(A0, Cable), (B0, Congested(Duration::from_millis(150)))])?;
    rig.connect(Side::A)?;
    rig.flow_by(1)?;
    let detour = format!("Using {}", rig.path(A1, B0));
    rig.end(Side::A).expect_warnings(&[&[&detour]])
}

/// The two NICs have their addresses at different indices.
fn gid_behind_a_hole(rig: &mut Rig) -> Result<()> {
    rig.inject(&[(B0, GidMoved)])?;
    rig.start()?;
    rig.expect_warnings(&[])
}

fn pinned_to_a_hole(rig: &mut Rig) -> Result<()> {
    rig.inject(&[(A0, GidMoved)])?;
    rig.open()?;
    let words = ["NCCL_IB_GID_INDEX=1 is an empty entry", "or use index", "(10.77."];
    rig.end(Side::A).expect_warnings(&[&words])?;
    rig.dial(Side::A)?;
    rig.expect_failure(&words)?;
    rig.expect_warnings(&[])
}
