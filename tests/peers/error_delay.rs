//! `NCCL_KEEL_ERROR_DELAY_MSEC`: a failure is logged at once, and reaches NCCL later.

use std::time::{Duration, Instant};

use keel_driver::Code;
use keel_rig::{Cluster, ENDLESS, Flow, Order, Rank, Settings, Side, wait_until};
use nix::sys::signal::Signal;

const DELAY: &str = "NCCL_KEEL_ERROR_DELAY_MSEC";
/// Longer than any case may take.
const LONG_DELAY: Settings = &[(DELAY, "3600000")];

fn wait_for_notice(rank: &Rank, cause: &str) {
    wait_until(cause, || rank.warnings().iter().any(|text| text.contains(cause) && text.contains(DELAY)));
}

/// Each flow is called some more, and must not have failed.
fn assert_pending(flows: &[Flow]) {
    std::thread::sleep(Duration::from_millis(200));
    flows.iter().for_each(|flow| _ = flow.progress());
}

#[test]
fn a_death_is_logged_at_once_and_fails_calls_after_the_delay() {
    let delay = Duration::from_secs(2);
    let cluster = Cluster::new();
    let [survivor, victim] = &cluster.pair(&[(DELAY, &delay.as_millis().to_string())]);
    let flows = [survivor.stream_to(victim).send, victim.stream_to(survivor).recv];
    let killed = Instant::now();
    victim.signal(Signal::SIGKILL);
    for flow in flows {
        assert_eq!(flow.await_error(), Code::REMOTE_ERROR);
        assert!(killed.elapsed() >= delay, "the error came before the delay was over");
    }
    let notices: Vec<_> = survivor.warnings().iter().map(|text| text.contains(DELAY)).collect();
    assert!(notices[0] && !notices[1..].contains(&true), "one notice comes first: {notices:?}");
    assert!(!survivor.last_warning(&[&victim.name(), "has exited or was killed"]).contains(DELAY));
    survivor.shut_down();
}

#[test]
fn no_call_shows_a_death_or_a_survivors_abort_and_none_waits_for_the_delay() {
    let cluster = Cluster::new();
    let [survivor, victim] = &cluster.pair(LONG_DELAY);
    let (aborts, closes) = (cluster.rank(Side::B, LONG_DELAY), cluster.rank(Side::B, LONG_DELAY));
    let idle = [survivor.deliver(victim, 1).send, victim.deliver(survivor, 1).recv];
    let (_, handle) = victim.listen(0);
    let busy = [survivor.stream_to(&aborts).send, aborts.stream_to(survivor).recv];
    let closed = survivor.deliver(&closes, 1).send;

    // Nothing waits for the victim.
    victim.signal(Signal::SIGKILL);
    wait_for_notice(survivor, "has exited or was killed");
    [&aborts, &closes].into_iter().for_each(|rank| rank.order(Order::CloseAll));
    idle.into_iter().chain([closed]).for_each(|flow| flow.set_limit(ENDLESS));
    let connect = survivor.connect(handle, 0);
    wait_for_notice(survivor, "cannot connect");
    wait_for_notice(survivor, "the peer has closed its end");
    assert_pending(&[&idle[..], &busy, &[closed, connect]].concat());
    survivor.last_warning(&[&victim.name(), "has exited or was killed"]);

    survivor.deliver(&aborts, 20);
    survivor.shut_down();
}

#[test]
fn an_accept_is_held_back_too_and_a_cancel_ends_the_delay() {
    let cluster = Cluster::new();
    let survivor = cluster.rank(Side::A, LONG_DELAY);
    let (victim, limited) =
        (cluster.rank(Side::B, &[]), cluster.rank(Side::B, &[("NCCL_KEEL_MAX_QPS", "1")]));
    // Its one queue pair is taken, so its next handshake fails at both ends.
    limited.deliver(&survivor, 1);
    let refused = limited.connect_to(&survivor, 1);
    assert_eq!(refused.send.await_error(), Code::SYSTEM_ERROR);
    wait_for_notice(&survivor, "NCCL_KEEL_MAX_QPS");
    assert_pending(&[refused.recv]);

    let flow = victim.stream_to(&survivor).recv;
    let (_, handle) = victim.listen(0);
    victim.signal(Signal::SIGKILL);
    wait_for_notice(&survivor, "has exited or was killed");
    let connect = survivor.connect(handle, 0);
    wait_for_notice(&survivor, "cannot connect");
    survivor.ask::<usize>(Order::CancelAll);
    assert_eq!([flow, connect, refused.recv].map(Flow::await_error), [Code::REMOTE_ERROR; 3]);
    survivor.shut_down();
}

#[test]
fn a_job_that_ends_in_order_logs_nothing() {
    let cluster = Cluster::new();
    let [early, late] = &cluster.pair(LONG_DELAY);
    early.deliver(late, 20);
    late.deliver(early, 20);
    early.shut_down();
    wait_until("the peer to be missed", || late.each("peers", "name").is_empty());
    assert_eq!(late.warnings(), [""; 0]);
    late.shut_down();
}
