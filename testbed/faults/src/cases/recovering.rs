//! Faults that strike a running stream, with default settings.

use std::time::Duration;

use keel_rig::fabric::Fault::{self, *};
use keel_rig::fabric::LinkLayer::InfiniBand;
use keel_rig::fabric::Wiring::{Flat, HiddenRails, Rails};
use keel_rig::fabric::{A0, A1, B0, B1, Backend, FRONT_END, Hosts, Nic, Side};
use keel_rig::{Memory, Order};

use super::Case;
use crate::figures::{self, Row};
use crate::job::Job;
use crate::scenario::{STATUS_INTERVAL, Scenario, Setup};

pub const FAULT: &str = ": fault: ";
pub const RECOVERED: &str = ": recovered after";
pub const MOVED: &str = ": moved to";
/// Every fault's line says what to look at.
pub const REMEDY: &str = "check";
/// Retries of 67 ms run out in half a second. With the defaults they take 34 s, and on Soft-RoCE for ever.
const SHORT_RETRIES: [(&str, &str); 2] = [("NCCL_IB_TIMEOUT", "14"), ("NCCL_IB_RETRY_CNT", "6")];
const OUTAGE: Duration = Duration::from_millis(1500);

pub fn cases() -> Vec<Case> {
    let on = Setup::on;
    let short_retries = || Setup { settings: SHORT_RETRIES.to_vec(), ..Setup::one_nic() };
    let (twins, infiniband) = (Setup::twins, |wiring| Setup::on_hosts(Hosts::Hgx(InfiniBand), wiring));
    let on_softverbs = |case: Case| case.only_on(Backend::Softverbs);
    let host_memory = Setup { memory: [Memory::Host; 2], ..on(Flat) };
    vec![
        cable("cable_at_the_sender_flat", on(Flat), A0),
        cable("cable_at_the_receiver_flat", on(Flat), B0),
        cable("cable_at_the_sender_on_rails", on(Rails), A0),
        cable("cable_at_the_receiver_on_rails", on(Rails), B0),
        cable("cable_on_rails_of_one_subnet", on(HiddenRails), B0),
        cable("cable_at_the_sender_fused_on_rails", twins(Rails).fused(), A0),
        cable("cable_at_the_receiver_fused_flat", twins(Flat).fused(), B1),
        on_softverbs(cable("cable_at_the_sender_on_infiniband", infiniband(Flat), A0)),
        on_softverbs(cable("cable_at_the_receiver_on_infiniband_rails", infiniband(Rails), B0)),
        on_softverbs(cable("cable_beside_a_twin", twins(Flat), B0)),
        on_softverbs(cable("cable_under_host_memory", host_memory, B0)),
        silent("silent_loss_of_data", on(Rails), (A0, DataLost)),
        silent("silent_loss_of_credits", on(Rails), (B0, DataLost)),
        silent("silent_loss_of_acks_of_data", twins(Rails).fused(), (A0, AcksLost)),
        silent("silent_loss_of_acks_of_credits", infiniband(Rails), (B0, AcksLost)),
        silent("silent_loss_of_everything", on(HiddenRails), (B0, BlackHole)),
        outage("outage_of_the_senders_only_nic", short_retries(), (A0, Cable), figures::ONLY_NIC),
        outage("outage_of_the_receivers_only_nic", Setup::one_nic(), (B0, Cable), figures::ONLY_NIC),
        outage("outage_without_an_event", short_retries(), (B0, RoceDropped), figures::ONLY_NIC),
        outage("address_re_added", Setup::one_nic(), (A0, NoAddress), figures::ADDRESS),
        outage("address_lost_with_its_interface", Setup::one_nic(), (B0, InterfaceDown), figures::ADDRESS),
        Case::new("address_at_another_gid_index", Setup::one_nic(), gid_moves).only_timed(),
        Case::new(
            "pinned_address_at_another_gid_index",
            Setup::one_nic().with("NCCL_IB_GID_INDEX", "1"),
            gid_moves,
        ),
        on_softverbs(Case::new("gpu_memory_outlives_its_gid", Setup::one_nic(), gpu_without_gid)),
        Case::new("cable_beside_an_unmapped_buffer", on(Rails), unmapped_buffer),
        Case::new("two_cables_at_once", on(Flat), both_ends_at_once).timed(),
        Case::new("two_faults_in_a_row", Setup::one_standby(Rails), second_fault).timed(),
        Case::new("flapping_is_damped", on(Rails).with("NCCL_KEEL_FAILBACK_MSEC", "100"), flapping),
        Case::new("many_connections_share_a_line", on(Rails), many_connections),
        Case::new("switch_mtu_shrinks", Setup::one_nic(), switch_mtu_shrinks),
    ]
}

/// Traffic must resume through these NICs, with one line for the fault and one for the recovery at each end.
pub fn expect_recovery(job: &mut Scenario, through: &[Nic]) {
    job.await_warning(RECOVERED);
    job.await_traffic();
    let place = |&nic: &Nic| match nic.side {
        Side::A => format!("now on {} -> ", job.name_at_host(nic)),
        _ => format!(" -> {} (MTU", job.name_at_host(nic)),
    };
    let places: Vec<_> = through.iter().map(place).collect();
    let recovered: Vec<_> = places.iter().map(String::as_str).chain([RECOVERED]).collect();
    job.expect_warnings(&[&[FAULT, REMEDY], &recovered])
}

/// The same through any NICs but these, and but the front-end NICs.
fn expect_failover(job: &mut Scenario, from: &[Nic]) {
    job.await_warning(RECOVERED);
    job.await_traffic();
    assert!(has_left(job, from), "it has not moved to a fast standby");
    job.expect_warnings(&[&[FAULT, REMEDY], &[RECOVERED]])
}

fn has_left(job: &Scenario, nics: &[Nic]) -> bool {
    let front_ends = job.standbys().into_iter().filter(|nic| nic.rail == FRONT_END);
    let names: Vec<_> = front_ends.chain(nics.iter().copied()).map(|nic| job.name_at_host(nic)).collect();
    let is_elsewhere =
        |line: &String| line.contains(RECOVERED) && names.iter().all(|name| !line.contains(name));
    job.ends.iter().all(|end| end.warnings.last().is_some_and(is_elsewhere))
}

fn expect_failback(job: &mut Scenario, rail: usize) {
    job.await_warning(MOVED);
    job.await_traffic();
    let primary = job.path(Nic { rail, ..A0 }, Nic { rail, ..B0 });
    job.expect_warnings(&[&[MOVED, &format!("{primary} works again")]])
}

fn cable(name: &str, setup: Setup, nic: Nic) -> Case {
    let run = move |job: &mut Scenario| {
        job.start();
        job.inject(&[(nic, Cable)]);
        expect_failover(job, &[nic]);
        job.record(figures::CABLE);
        job.repair(&[(nic, Cable)]);
        expect_failback(job, nic.rail);
        job.record(figures::FAILBACK);
        // The stream has really left the standby NICs if it does not miss them.
        job.inject(&Vec::from_iter(job.standbys().into_iter().map(|nic| (nic, Cable))));
        job.await_traffic();
        job.expect_warnings(&[])
    };
    Case::new(name, setup, run).timed()
}

fn silent(name: &str, setup: Setup, fault: (Nic, Fault)) -> Case {
    let run = move |job: &mut Scenario| {
        job.start();
        job.inject(&[fault]);
        expect_failover(job, &[A0, B0]);
        job.record(figures::SILENT_LOSS);
        job.repair(&[fault]);
        expect_failback(job, 0);
        job.record(figures::FAILBACK)
    };
    Case::new(name, setup, run).timed()
}

fn outage(name: &str, setup: Setup, fault: (Nic, Fault), row: Row) -> Case {
    let run = move |job: &mut Scenario| {
        job.start();
        job.inject(&[fault]);
        job.await_warning(FAULT);
        job.sleep(OUTAGE);
        job.repair(&[fault]);
        expect_recovery(job, &[A0, B0]);
        job.record(row)
    };
    Case::new(name, setup, run).timed()
}

/// The table passes through several states, and a quick recovery may meet the next. Lines then come in pairs.
fn expect_paired_lines(job: &mut Scenario, max_pairs: usize, is_settled: impl Fn(&Scenario) -> bool) {
    job.await_warning(RECOVERED);
    job.await_traffic();
    job.wait("recovery", is_settled);
    job.ends.iter_mut().for_each(|end| {
        let pair: [&[&str]; 2] = [&[FAULT, REMEDY], &[RECOVERED]];
        end.expect_warnings(&pair.repeat(end.count_warnings(FAULT).min(max_pairs)))
    })
}

fn gid_moves(job: &mut Scenario) {
    job.start();
    for nic in [A0, B0] {
        job.inject(&[(nic, GidMoved)]);
        expect_paired_lines(job, 2, |job| has_left(job, &[]));
        job.record(figures::ADDRESS);
    }
}

/// What arrived just before the fault must still be flushed, although the address that it came to is gone.
fn gpu_without_gid(job: &mut Scenario) {
    job.start();
    for fault in [NoAddress, InterfaceDown, GidMoved].repeat(4) {
        job.inject(&[(B0, fault)]);
        job.sleep(STATUS_INTERVAL);
        job.repair(&[(B0, fault)]);
        job.await_traffic();
    }
}

fn both_ends_at_once(job: &mut Scenario) {
    job.start();
    job.inject(&[(A0, Cable), (B0, Cable)]);
    expect_paired_lines(job, 2, |job| has_left(job, &[A0, B0]));
    job.record(figures::TWO_FAULTS)
}

fn unmapped_buffer(job: &mut Scenario) {
    job.start();
    job.ends.iter().for_each(|end| end.rank.order(Order::RegisterAndUnmap(0, 1 << 16)));
    job.inject(&[(A0, Cable)]);
    expect_failover(job, &[A0, B0])
}

/// The search meets a silent standby rail, which then loses its cable as well. It returns before the first does.
fn second_fault(job: &mut Scenario) {
    job.start();
    job.inject(&[(B1, BlackHole), (A0, Cable)]);
    job.await_warning(FAULT);
    job.inject(&[(A1, Cable)]);
    job.sleep(OUTAGE / 3);
    job.repair(&[(A1, Cable)]);
    job.sleep(OUTAGE / 3);
    job.repair(&[(B1, BlackHole)]);
    expect_recovery(job, &[A1, B1]);
    job.record(figures::TWO_FAULTS)
}

/// The port stays up for five times the first delay, so an undamped stream would follow every flap.
fn flapping(job: &mut Scenario) {
    const FLAPS: usize = 8;
    const PENALISED: &str = "is penalised: its port keeps going down";
    job.start();
    for _ in 0..FLAPS {
        job.inject(&[(A0, Cable)]);
        job.await_traffic();
        job.repair(&[(A0, Cable)]);
        job.sleep(Duration::from_millis(500));
    }
    let is_on_primary = |job: &Scenario| {
        job.ends.iter().all(|end| end.warnings.last().is_some_and(|line| line.contains(MOVED)))
    };
    job.wait("failback", is_on_primary);
    job.await_traffic();
    let trips = job.ends[0].count_warnings(FAULT);
    assert!(trips <= FLAPS - 2, "the stream followed {trips} of {FLAPS} flaps");
    assert_eq!(job.ends.each_ref().map(|end| end.count_warnings(PENALISED)), [1, 0], "warnings of a penalty");
    for end in &job.ends {
        // A flap in the middle of a failback leaves no line for the move.
        let moves = end.count_warnings(MOVED).min(trips);
        let lines = 2 * trips + moves + end.count_warnings(PENALISED);
        let is_in_order = end.count_warnings(RECOVERED) == trips && end.warnings.len() == lines;
        assert!(is_in_order, "not a line for each fault, recovery and move: {:#?}", end.warnings);
    }
}

fn many_connections(job: &mut Scenario) {
    job.start();
    (0..5).for_each(|_| job.connect(Side::A));
    job.await_traffic();
    job.inject(&[(B0, Cable)]);
    expect_failover(job, &[A0, B0])
}

fn switch_mtu_shrinks(job: &mut Scenario) {
    job.start();
    job.inject(&[(B0, SwitchMtu)]);
    job.await_warning(RECOVERED);
    job.await_traffic();
    let lines: [&[&str]; 3] =
        [&[FAULT, REMEDY], &[RECOVERED, "(MTU 1024)"], &["a switch between them drops"]];
    job.end(Side::A).expect_warnings(&lines);
    job.end(Side::B).expect_warnings(&lines[..2])
}
