//! Many peers and connections, with verbs calls that take time.
//!
//! Each case runs large in the benchmark, and small as a test of its counts. A name ends in peers x connections.

use std::process::Command;
use std::time::{Duration, Instant};
use std::{iter, thread};

use clap::Args;
use keel_driver::build_dir;
use keel_rig::fabric::Fault::{Cable, Unreachable};
use keel_rig::fabric::LinkLayer::{Ethernet, InfiniBand};
use keel_rig::fabric::{A0, B0, Backend, FRONT_END, Hosts, Layout, LinkLayer, Nic, Side, Wiring};
use keel_rig::{Memory, Order, Traffic};
use softverbs_control::{Fabric, Verb};

use super::Case;
use crate::job::Job;
use crate::star::Load::{Busy, Idle};
use crate::star::{Group, Setup, Star};

const C0: Nic = Nic { side: Side::C, rail: 0 };
const SHORT_OUTAGE: Duration = Duration::from_millis(200);
/// Long enough for what a fault sets off in the background, such as a summary in the log.
const AFTERMATH: Duration = Duration::from_millis(1500);
const ARP_TIMEOUT: Duration = Duration::from_secs(1);
/// As long as sick firmware may take.
const SLOW_QUERY: Duration = Duration::from_secs(5);

type Body = fn(&mut Star, usize, usize);

/// Overrides the sizes of these cases.
#[derive(Args, Clone, Copy)]
pub struct Size {
    /// Run the `scale::` cases with this many peers.
    #[arg(long, global = true, value_parser = clap::value_parser!(u8).range(1..=250))]
    peers: Option<u8>,
    /// Run the `scale::` cases with this many connections.
    #[arg(long, global = true, value_parser = clap::value_parser!(u16).range(1..))]
    connections: Option<u16>,
}

pub fn cases(size: Size) -> Vec<Case> {
    let test = |name: &str, setup: Setup, body: Body, peers: usize, connections: usize| {
        let peers = size.peers.map_or(peers, usize::from);
        let connections = size.connections.map_or(connections, usize::from);
        let name = format!("{name}_{peers}x{connections}");
        Case::star(name, setup, move |job| body(job, peers, connections)).only_on(Backend::Softverbs)
    };
    let bench = |name, setup, body, peers, connections| {
        test(name, Setup { is_benchmark: true, ..setup }, body, peers, connections).only_timed()
    };
    let ib = |gap_ms| setup(InfiniBand, gap_ms);
    let roce = |gap_ms| setup(Ethernet, gap_ms);
    let on_gpu = |mut setup: Setup| {
        setup.traffic.memory = Memory::Gpu;
        setup
    };
    let short_hold = Setup { settings: vec![("NCCL_KEEL_HOLD_MSEC", "10000")], ..on_gpu(roce(300)) };
    let mut staging_receivers = Setup { hub_only_receives: true, ..on_gpu(ib(100)) };
    // What the connections on a standby share is left out of the count only if they are many.
    staging_receivers.layout.rails = 2;
    let gpu_receivers = Setup { settings: vec![("NCCL_PROTO", "^LL128")], ..staging_receivers.clone() };
    let in_guest = Setup { layout: Layout::two_rails(Wiring::Rails), ..roce(500) };
    let twins = |setup: Setup| Setup {
        layout: Layout { hosts: Hosts::Twins(InfiniBand), rails: 8, ..setup.layout },
        ..setup
    };
    let one_handshake = Setup { settings: vec![("NCCL_KEEL_MAX_HANDSHAKES", "1")], ..ib(200) };
    let mut cases = vec![
        test("cable", ib(100), cable, 50, 200).alone(),
        test("cable_beside_a_twin", twins(ib(100)), cable, 6, 40).alone(),
        test("busy_beside_idle", ib(100), busy_beside_idle, 3, 150),
        test("silent_nic", on_gpu(roce(200)), silent_nic, 10, 60),
        test("short_outage", ib(50), short_outage, 3, 100),
        test("connect_beside_silent_nic", roce(100), connect_beside_silent_nic, 6, 44),
        test("failover_beside_silent_host", roce(100), failover_beside_silent_host, 6, 19),
        test("connect_beside_stopped_peer", one_handshake, connect_beside_stopped_peer, 2, 92),
        test("connect_beside_slow_query", ib(100), connect_beside_slow_query, 3, 6),
        test("warnings", ib(100), warnings, 10, 70),
        test("history", ib(500), history, 3, 2100),
        test("gpu_receivers", gpu_receivers.clone(), calls_to_move, 2, 90),
        test("staging_receivers", staging_receivers.clone(), calls_to_move, 2, 90),
        bench("cable", ib(200), cable, 64, 256),
        bench("cable", ib(200), cable, 64, 2000),
        bench("busy_beside_idle", ib(50), busy_beside_idle, 4, 2016),
        bench("silent_nic", on_gpu(roce(300)), silent_nic, 16, 256),
        bench("silent_nic", on_gpu(roce(300)), silent_nic, 64, 256),
        bench("silent_nic", on_gpu(roce(300)), silent_nic, 128, 256),
        bench("short_hold", short_hold, silent_nic_short_hold, 64, 256),
        bench("failback", ib(100), failback, 4, 1000),
        bench("short_outage", ib(50), short_outage, 8, 1000),
        bench("connect_beside_silent_nic", roce(100), connect_beside_silent_nic, 9, 84),
        bench("failover_beside_silent_host", roce(100), failover_beside_silent_host, 9, 36),
        bench("connect_beside_stopped_peer", ib(500), connect_beside_stopped_peer, 2, 642),
        bench("connect_beside_slow_query", ib(100), connect_beside_slow_query, 2, 4),
        bench("status_beside_slow_query", ib(100), status_beside_slow_query, 1, 2),
        bench("warnings", ib(200), warnings, 32, 128),
        bench("history", ib(500), history, 2, 2200),
        bench("gpu_receivers", gpu_receivers, calls_to_move, 1, 128),
        bench("staging_receivers", staging_receivers, calls_to_move, 1, 128),
        bench("first_and_last", in_guest, first_and_last, 1, 256).only_on(Backend::SoftRoce),
    ];
    cases.dedup_by(|one, other| one.name == other.name && one.is_test == other.is_test);
    cases
}

/// `hgx` hosts on one switch, and small messages from a shared buffer, one in each `gap_ms`.
fn setup(link_layer: LinkLayer, gap_ms: u64) -> Setup {
    let gap = Duration::from_millis(gap_ms);
    Setup {
        layout: Layout { is_instant: true, ..Layout::hgx(link_layer, Wiring::Flat) },
        traffic: Traffic { depth: 4, max_size: 512, is_pooled: true, gap: Some(gap), ..Traffic::default() },
        hub_only_receives: false,
        poll_interval: gap / 10,
        settings: Vec::new(),
        is_benchmark: false,
    }
}

/// What is left of a case's size when `taken` have a part of their own.
fn rest(size: usize, taken: usize) -> usize {
    assert!(size > taken, "this case needs more than {taken}, and has {size}");
    size - taken
}

fn softverbs(job: &Star) -> &Fabric {
    job.cluster.softverbs().expect("the case runs only on softverbs")
}

/// Waits for the connections so far, which were made at no cost. From then on, verbs calls take time.
fn begin(job: &mut Star) {
    job.await_traffic();
    if let Some(fabric) = job.cluster.softverbs() {
        fabric.set_assumed_costs(1);
    }
    job.mark();
}

/// Begins with busy connections on the first rail, to peers on side b.
fn begin_busy(job: &mut Star, peers: usize, connections: usize) -> Group {
    let peers = job.add_peers(Side::B, peers);
    let group = job.connect(&peers, connections, 0, Busy);
    begin(job);
    group
}

/// Begins with a few busy connections among idle ones to the same peers. Gives the busy and the idle.
fn begin_mostly_idle(job: &mut Star, peers: usize, connections: usize) -> (Group, Group) {
    const BUSY: usize = 16;
    let peers = job.add_peers(Side::B, peers);
    let idle = job.connect(&peers, rest(connections, BUSY), 0, Idle);
    job.await_traffic();
    let busy = job.connect(&peers, BUSY, 0, Busy);
    begin(job);
    (busy, idle)
}

/// How long a slow call blocks. A test cannot assert a time, so there it blocks until [`heal`], and what waits for
/// it hangs.
fn blocking_time(job: &Star, in_benchmark: Duration) -> Duration {
    if job.setup.is_benchmark { in_benchmark } else { Duration::from_secs(3600) }
}

fn silence(job: &mut Star, nics: &[Nic]) {
    softverbs(job).set_resolve_timeout(blocking_time(job, ARP_TIMEOUT));
    job.inject(&nics.iter().map(|&nic| (nic, Unreachable)).collect::<Vec<_>>());
}

fn heal(job: &mut Star) {
    if !job.setup.is_benchmark {
        softverbs(job).set_cost(Verb::QueryPort, Duration::ZERO);
        // The front-end NICs never resolve the others.
        softverbs(job).set_resolve_timeout(Duration::ZERO);
        softverbs(job).heal();
        job.await_traffic();
    }
}

/// The hub's connections that are not on the best pairs that its first NIC leaves: its twin, or else any fast NIC, with
/// the peer's first.
fn count_off_best(job: &Star) -> usize {
    let last = if matches!(job.setup.layout.hosts, Hosts::Twins(_)) { 1 } else { FRONT_END - 1 };
    job.count_not_on(&Vec::from_iter((1..=last).map(|rail| Nic { rail, ..A0 })), B0)
}

fn cable(job: &mut Star, peers: usize, connections: usize) {
    let all = begin_busy(job, peers, connections);
    let qps_created = |job: &Star| job.hub().ask::<usize>(Order::QpsCreated);
    let before = qps_created(job);
    job.inject(&[(A0, Cable)]);
    job.await_traffic();
    job.record_time("Cable pulled", job.longest_pause(&all), 5.0);
    job.record_count("Cable pulled: connections not on the best pair", count_off_best(job), 0);
    job.sleep(AFTERMATH);
    // Each connection needs one QP. Any other is a probe's.
    job.record_count(
        "Cable pulled: probes",
        (qps_created(job) - before).saturating_sub(connections),
        2 * peers,
    );
}

fn warnings(job: &mut Star, peers: usize, connections: usize) {
    begin_busy(job, peers, connections);
    job.inject(&[(A0, Cable)]);
    job.await_traffic();
    job.sleep(AFTERMATH);
    let [at_hub, at_peer] = job.warnings();
    assert!(at_hub > 0, "the rank did not warn");
    job.record_count("Cable pulled: warnings at its rank", at_hub, 8);
    job.record_count("Cable pulled: most warnings at a peer", at_peer, 2);
}

fn busy_beside_idle(job: &mut Star, peers: usize, connections: usize) {
    let (busy, idle) = begin_mostly_idle(job, peers, connections);
    job.inject(&[(A0, Cable)]);
    job.await_traffic_of(&busy);
    job.record_time("Cable pulled: 16 busy connections, the rest idle", job.longest_pause(&busy), 0.5);
    job.wake(&idle);
    job.record_count("Cable pulled: idle ones not on the best pair once used", count_off_best(job), 0);
}

fn silent_nic(job: &mut Star, peers: usize, connections: usize) {
    let all = begin_busy(job, peers, connections);
    silence(job, &[A0]);
    job.await_traffic();
    job.record_time("A NIC falls silent, ARP too", job.longest_pause(&all), 3.0);
    job.record_count("A NIC falls silent: connections not on the best pair", count_off_best(job), 0);
    heal(job);
}

fn silent_nic_short_hold(job: &mut Star, peers: usize, connections: usize) {
    begin_busy(job, peers, connections);
    job.tolerates_errors = true;
    job.inject(&[(A0, Unreachable)]);
    job.await_traffic();
    job.record_count("A NIC falls silent, with a hold of 10 s: connections that fail", job.failed(), 0);
}

fn failback(job: &mut Star, peers: usize, connections: usize) {
    let all = begin_busy(job, peers, connections);
    job.inject(&[(A0, Cable)]);
    job.await_traffic();
    job.mark();
    job.repair(&[(A0, Cable)]);
    job.wait("failback", |job| job.count_not_on(&[A0], B0) == 0);
    job.await_traffic();
    job.record_time("Going back to a repaired port", job.longest_pause(&all), 0.1);
}

fn short_outage(job: &mut Star, peers: usize, connections: usize) {
    let (busy, idle) = begin_mostly_idle(job, peers, connections);
    job.inject(&[(A0, Cable)]);
    thread::sleep(SHORT_OUTAGE);
    job.repair(&[(A0, Cable)]);
    job.sleep(AFTERMATH);
    job.await_traffic_of(&busy);
    job.record_time(
        "A port is down for 0.2 s: 16 busy connections, the rest idle",
        job.longest_pause(&busy),
        0.5,
    );
    // By now a busy one has carried more than two messages.
    job.await_traffic_of(&busy);
    job.wake(&idle);
    let sessions = job.sessions();
    let of_idle: Vec<_> = sessions.iter().filter(|session| session["messages"] == 2).collect();
    assert_eq!(of_idle.len(), idle.len(), "the status should show which connections were idle");
    let rebuilt = of_idle.iter().filter(|session| session["recoveries"] != 0).count();
    job.record_count("A port is down for 0.2 s: idle connections rebuilt", rebuilt, 0);
}

/// The NIC of a host of known peers falls silent while more connections to them are made.
fn connect_beside_silent_nic(job: &mut Star, peers: usize, connections: usize) {
    let (sick, healthy) = (job.add_peers(Side::B, rest(peers, 1)), job.add_peers(Side::C, 1));
    job.connect(&sick, 2 * (peers - 1), 0, Busy);
    job.connect(&healthy, 2, 0, Busy);
    begin(job);
    silence(job, &[B0]);
    job.connect(&sick, rest(connections, 2 * peers + 2), 0, Busy);
    job.sleep(Duration::from_millis(300));
    let new = job.connect(&healthy, 2, 0, Busy);
    job.await_traffic_of(&new);
    job.record_time("A connect, beside others to a silent NIC", job.longest_setup(&new), 0.5);
    heal(job);
}

/// A host has lost RoCE but not TCP. Then a cable of another host is pulled.
fn failover_beside_silent_host(job: &mut Star, peers: usize, connections: usize) {
    let (sick, healthy) = (job.add_peers(Side::B, rest(peers, 1)), job.add_peers(Side::C, 1));
    job.connect(&sick, rest(connections, 4), 0, Busy);
    let others = job.connect(&healthy, 4, 0, Busy);
    begin(job);
    silence(job, &job.setup.layout.nics_of(Side::B));
    job.sleep(Duration::from_secs(4));
    job.mark();
    job.inject(&[(C0, Cable)]);
    job.await_traffic_of(&others);
    job.record_time("A peer's cable pulled, beside a silent host", job.longest_pause(&others), 0.5);
    heal(job);
}

fn connect_beside_stopped_peer(job: &mut Star, _: usize, connections: usize) {
    let (stopped, healthy) = (job.add_peers(Side::B, 1), job.add_peers(Side::C, 1));
    job.connect_to_stopped(&stopped, rest(connections, 2));
    softverbs(job).set_assumed_costs(1);
    job.sleep(Duration::from_millis(300));
    let new = job.connect(&healthy, 2, 0, Busy);
    job.await_traffic_of(&new);
    job.record_time("A connect, beside others to a stopped peer", job.longest_setup(&new), 0.5);
    job.set_stopped(&stopped, false);
    heal(job);
}

/// A NIC that no connection uses goes down, and is slow to answer the query of its port.
fn begin_slow_query(job: &mut Star) {
    let unused = Nic { rail: 7, ..A0 };
    softverbs(job).link(&job.cluster.name(unused)).set_cost(Verb::QueryPort, blocking_time(job, SLOW_QUERY));
    job.inject(&[(unused, Cable)]);
    job.sleep(Duration::from_millis(200));
}

fn connect_beside_slow_query(job: &mut Star, peers: usize, connections: usize) {
    begin_busy(job, rest(peers, 1), rest(connections, 2));
    let other = job.add_peers(Side::C, 1);
    begin_slow_query(job);
    let new = job.connect(&other, 2, 2, Busy);
    job.await_traffic_of(&new);
    job.record_time("A connect, beside a port query of 5 s", job.longest_setup(&new), 0.5);
    heal(job);
}

fn status_beside_slow_query(job: &mut Star, peers: usize, connections: usize) {
    begin_busy(job, peers, connections);
    begin_slow_query(job);
    let mut status = Command::new(build_dir().join("keel"));
    status.args(["status", "--dir"]).arg(job.cluster.path("sockets"));
    let start = Instant::now();
    // It gives up on a process after 3 s, and names that too.
    let text = String::from_utf8(status.output().expect("cannot run `keel`").stdout).unwrap();
    job.record_time("`keel status`, beside a port query of 5 s", start.elapsed(), 0.5);
    assert!(text.contains(&job.hub().pid.to_string()), "`keel status` did not find the rank: {text}");
}

/// The connections' own events must not push their cause out.
fn history(job: &mut Star, peers: usize, connections: usize) {
    let peers = job.add_peers(Side::B, peers);
    job.connect(&peers, connections, 0, Busy);
    job.await_traffic();
    job.inject(&[(A0, Cable)]);
    job.await_traffic();
    let drains = iter::repeat_with(|| job.hub().ask::<String>(Order::DrainEvents));
    let is_kept =
        drains.take_while(|text| !text.is_empty()).any(|text| text.contains(r#""type":"nic_down""#));
    job.record_count("Cable pulled: causes lost from the history", usize::from(!is_kept), 0);
}

fn calls_to_move(job: &mut Star, peers: usize, connections: usize) {
    begin_busy(job, peers, connections);
    let calls = |job: &Star| job.hub().ask::<usize>(Order::ControlCalls);
    let before = calls(job);
    job.inject(&[(A0, Cable)]);
    job.await_traffic();
    job.sleep(AFTERMATH);
    // Rounding down leaves out what all the connections share, such as probes.
    let (title, limit) = match job.setup.settings.is_empty() {
        // A region, a CQ, and a QP that takes four calls.
        true => ("Verbs calls to move a GPU receiver, and to begin staging", 8 + 6),
        false => ("Verbs calls to move a GPU receiver", 8),
    };
    job.record_count(title, (calls(job) - before) / connections, limit);
}

fn first_and_last(job: &mut Star, peers: usize, connections: usize) {
    let all = begin_busy(job, peers, connections);
    job.inject(&[(A0, Cable)]);
    job.await_traffic();
    let [first, last] = job.first_and_last_to_resume(&all);
    job.record_time("Cable pulled: the first connection to move", first, 0.5);
    job.record_time("Cable pulled: the last connection to move", last, 3.0);
}
