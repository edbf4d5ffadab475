//! When not to recover, and when to give up.

use std::thread;
use std::time::Duration;

use keel_rig::fabric::Fault::{self, *};
use keel_rig::fabric::Wiring::Rails;
use keel_rig::fabric::{A0, B0, B1, Backend, Nic, Side};
use nix::sys::signal::Signal;

use super::Case;
use super::recovering::{FAULT, MOVED, RECOVERED, expect_recovery};
use crate::job::Job;
use crate::scenario::{Scenario, Setup};

/// Several times as long as a stall, so that one would be acted on.
const LOAD_TIME: Duration = Duration::from_secs(4);
/// Soft-RoCE's window then queues for less than a probe waits. Behind a longer queue the path counts as jammed.
const SLOW: Fault = Slow { bytes_per_second: 600_000 };
/// Longer than a stall, and than all the retries of a probe.
const JAM: Fault = Congested(Duration::from_millis(1400));

pub fn cases() -> Vec<Case> {
    let on = Setup::on;
    let short_hold = || Setup::one_nic().with("NCCL_KEEL_HOLD_MSEC", "2500");
    let no_recovery = || on(Rails).with("NCCL_KEEL_RECOVERY", "0");
    vec![
        Case::new("jam_on_one_rail", on(Rails), |job| jam(job, &[(B0, JAM)])),
        Case::new("jam_on_every_rail", Setup::one_standby(Rails), |job| jam(job, &[(B0, JAM), (B1, JAM)])),
        Case::new("hold_waits_for_a_stopped_peer", short_hold(), stopped_peer).only_on(Backend::Softverbs),
        load("congestion", on(Rails), (B0, Congested(Duration::from_millis(200)))),
        load("slow_rail", on(Rails), (B0, SLOW)),
        load("slow_member_of_a_fused_device", Setup::twins(Rails).fused(), (B1, SLOW)),
        hold("hold_ends_after_a_pulled_cable", short_hold(), (B0, Cable), "is not usable"),
        hold("hold_ends_after_silent_loss", short_hold(), (A0, DataLost), "was acknowledged"),
        refusal("no_recovery_from_a_pulled_cable", no_recovery(), (B0, Cable)),
        refusal("no_recovery_from_silent_loss", no_recovery(), (A0, DataLost)),
    ]
}

/// The kernel drops packets while it attaches a queue, so that is done before the stream starts, and only its
/// parameters change afterwards.
fn start_and_slow_down(job: &mut Scenario, faults: &[(Nic, Fault)]) {
    for &(nic, fault) in faults {
        let harmless = if let Slow { .. } = fault {
            Slow { bytes_per_second: 1 << 30 }
        } else {
            Congested(Duration::ZERO)
        };
        job.inject(&[(nic, harmless)]);
    }
    job.start();
    job.inject(faults)
}

/// A path that is merely slow is left alone, without a word.
fn load(name: &str, setup: Setup, fault: (Nic, Fault)) -> Case {
    Case::new(name, setup, move |job| {
        start_and_slow_down(job, &[fault]);
        job.sleep(LOAD_TIME);
        job.await_groups(1);
        job.expect_warnings(&[])
    })
}

/// Acknowledgements come later than a stall allows, again and again. That is worth one move at most.
fn jam(job: &mut Scenario, faults: &[(Nic, Fault)]) {
    start_and_slow_down(job, faults);
    job.sleep(2 * LOAD_TIME);
    job.await_groups(1);
    for end in &job.ends {
        let counts = [FAULT, RECOVERED, MOVED].map(|words| end.count_warnings(words));
        assert!(counts[0] <= 1 && counts[1] + counts[2] <= 1, "a storm: {:#?}", end.warnings);
    }
    job.repair(faults);
    job.await_traffic()
}

fn hold(name: &str, setup: Setup, fault: (Nic, Fault), cause: &'static str) -> Case {
    Case::new(name, setup, move |job| {
        job.start();
        job.inject(&[fault]);
        let words =
            ["no path came back within 2.5 s", "NCCL_KEEL_HOLD_MSEC", "History: at 0.0 s", "Tried:", cause];
        job.expect_failure(&words);
        job.end(Side::A).expect_warnings(&[&[FAULT]])
    })
}

/// The port is back at once. Only the peer, which is stopped for well over the hold, delays the recovery.
fn stopped_peer(job: &mut Scenario) {
    job.start();
    job.end(Side::B).rank.signal(Signal::SIGSTOP);
    job.inject(&[(A0, Cable)]);
    thread::sleep(Duration::from_millis(500));
    job.repair(&[(A0, Cable)]);
    thread::sleep(2 * LOAD_TIME);
    job.end(Side::B).rank.signal(Signal::SIGCONT);
    expect_recovery(job, &[A0, B0])
}

fn refusal(name: &str, setup: Setup, fault: (Nic, Fault)) -> Case {
    Case::new(name, setup, move |job| {
        job.start();
        job.inject(&[fault]);
        job.expect_failure(&["NCCL_KEEL_RECOVERY=0", &job.name(fault.0)]);
        job.expect_warnings(&[])
    })
}
