//! Slowness that no path can cure, which must cause no move and no churn. And what balancing costs where all is well.

use std::thread;
use std::time::Duration;

use keel_rig::fabric::Fault::{Paused, SlowPcie};
use keel_rig::fabric::LinkLayer::{Ethernet, InfiniBand};
use keel_rig::fabric::{A0, B0, Backend, Nic, Shape};
use keel_rig::{Order, Side};
use nix::sys::signal::Signal;

use super::{GRACE, WARM_UP, cable_rate, limited_to};
use crate::bulk::{Bulk, Session, Setup};
use crate::cases::Case;
use crate::figures::Unit;
use crate::job::Job;

const LOAD_TIME: Duration = Duration::from_secs(16);

pub fn cases(seed: u64) -> Vec<Case> {
    let of = |connections| Setup::leaf_spine(seed, connections);
    let on_softverbs = |case: Case| case.only_on(Backend::Softverbs);
    let long_link = |round_trip_ms: u64| {
        let setup = of(1);
        Setup { spine: Shape { delay: Duration::from_millis(round_trip_ms / 2), ..setup.spine }, ..setup }
    };
    let mut four_to_one = of(4);
    four_to_one.connections.iter_mut().for_each(|connection| connection.nics[1] = B0);
    let full_pcie = move |job: &mut Bulk| {
        let nic = [A0, B0][seed as usize % 2];
        warm_up(job).inject(&[(nic, SlowPcie { bytes_per_second: cable_rate() / 8 })]);
        job.sleep(LOAD_TIME)
    };
    let mut cases = vec![
        harmless("healthy", "A healthy fabric", of(1), |job| warm_up(job).sleep(LOAD_TIME)),
        on_softverbs(harmless("incast", "Incast", four_to_one, incast)),
        harmless("slow_receiver", "A slow receiver", of(1), slow_receiver),
        on_softverbs(harmless("full_pcie", "A full PCIe link", of(2), full_pcie)),
        harmless(
            "congestion",
            "Congestion everywhere",
            of(4).with_spines(|spines| spines.count = 2),
            congestion,
        ),
        on_softverbs(harmless("paused_port", "Pause frames at one port", of(1), |job| {
            pauses(job, &[B0], &[200; 16])
        })),
        on_softverbs(harmless("paused_fabric", "Pause frames everywhere", of(2), |job| {
            pauses(job, &job.all_nics(), &[300, 300, 600, 2500, 300, 600, 300, 1500, 300, 300])
        })),
        harmless("long_link_200_ms", "A round trip of 0.2 s", long_link(200), |job| {
            warm_up(job).sleep(LOAD_TIME)
        }),
        harmless("long_link_1500_ms", "A round trip of 1.5 s", long_link(1500), |job| {
            warm_up(job).sleep(LOAD_TIME)
        }),
        harmless("stopped_process", "A stopped process", of(1), stopped_process),
    ];
    for (name, title, link_layer) in [("roce", "One RoCE switch", Ethernet), ("ib", "InfiniBand", InfiniBand)]
    {
        let mut setup = of(2).on_one_switch(link_layer);
        setup.connections[1].settings.push(("NCCL_KEEL_BALANCE", "0"));
        let unlimited = Setup { cable_rate: None, ..setup.clone() };
        let run = |limit| move |job: &mut Bulk| cost(job, &format!("{title}, limited by {limit}"));
        cases.push(on_softverbs(Case::bulk(format!("cost_{name}_cable_bound"), setup, run("the cable"))));
        cases.push(on_softverbs(
            Case::bulk(format!("cost_{name}_cpu_bound"), unlimited, run("the CPU")).alone(),
        ));
    }
    cases
}

/// One rebuild is the growth to more QPs.
fn harmless(
    name: &str,
    title: &'static str,
    setup: Setup,
    load: impl Fn(&mut Bulk) + Sync + 'static,
) -> Case {
    Case::bulk(format!("no_harm_{name}"), setup, move |job| {
        load(job);
        job.await_traffic();
        let most = |count: fn(&Session) -> u64| job.sessions().map(count).max().unwrap() as f32;
        let (rebuilds, moves) = (most(|session| session.rebuilds), most(|session| session.moves));
        job.record(&format!("{title}: a connection's rebuilds"), Unit::Count, rebuilds, 1.0);
        job.record(&format!("{title}: its moves"), Unit::Count, moves, 0.0);
    })
}

fn warm_up(job: &mut Bulk) -> &mut Bulk {
    job.start();
    job.sleep(WARM_UP);
    job
}

/// The receiver's GPU takes little more than one NIC brings, so its other NICs are no cure.
fn incast(job: &mut Bulk) {
    job.inject(&[(B0, SlowPcie { bytes_per_second: cable_rate() * 11 / 10 })]);
    job.connect();
    job.run(0);
    job.sleep(WARM_UP);
    (1..job.setup.connections.len()).for_each(|index| job.run(index));
    job.sleep(LOAD_TIME);
}

fn slow_receiver(job: &mut Bulk) {
    warm_up(job).stream(0).recv.rank.order(Order::SetPollInterval(Duration::from_millis(1200)));
    job.sleep(LOAD_TIME);
}

/// Both spines are full, however the QPs lie.
fn congestion(job: &mut Bulk) {
    let spines = warm_up(job).all_spines();
    job.shape_spines(&spines, Shape { delay: Duration::from_millis(10), ..limited_to(cable_rate() / 4) });
    job.sleep(LOAD_TIME);
}

fn pauses(job: &mut Bulk, nics: &[Nic], milliseconds: &[u64]) {
    let faults = Vec::from_iter(nics.iter().map(|&nic| (nic, Paused)));
    warm_up(job);
    for &pause in milliseconds {
        job.inject(&faults);
        job.sleep(Duration::from_millis(pause));
        job.repair(&faults);
        job.sleep(Duration::from_millis(800));
    }
}

fn stopped_process(job: &mut Bulk) {
    warm_up(job);
    for side in [Side::B, Side::A] {
        let rank = job.stream(0).ends()[side as usize].rank;
        rank.signal(Signal::SIGSTOP);
        thread::sleep(LOAD_TIME / 4);
        rank.signal(Signal::SIGCONT);
        job.sleep(LOAD_TIME / 4);
    }
}

/// Two connections run side by side, and the second has balancing off.
fn cost(job: &mut Bulk, title: &str) {
    let rates = warm_up(job).rates(GRACE);
    job.record(
        &format!("{title}: rate beside NCCL_KEEL_BALANCE=0"),
        Unit::MeanFraction,
        rates[0] / rates[1],
        0.98,
    );
}
