//! Calls that take time or block, and their counts.
//!
//! A call is held by a cost far beyond the tests' timeout, and let go by taking the cost away.

use std::ffi::c_int;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use libc::ETIMEDOUT;
use rdma_sys::ibv_port_state::IBV_PORT_ACTIVE;
use rdma_sys::ibv_wc_status::IBV_WC_SUCCESS;
use softverbs_control::{LinkLayer, Port, SlowCalls, Topology, Verb};

use crate::rig::*;

const FOR_EVER: Duration = Duration::from_secs(3600);
const MILLISECOND: Duration = Duration::from_millis(1);

struct Shared(End);

// SAFETY: any thread may use a verbs object.
unsafe impl Send for Shared {}

/// Counts are kept for the life of the process, so each test names its threads differently.
fn spawn<T: Send + 'static>(
    name: &str,
    end: End,
    call: impl FnOnce(End) -> T + Send + 'static,
) -> JoinHandle<T> {
    let (shared, unwrap) = (Shared(end), |Shared(end)| end);
    thread::Builder::new().name(name.into()).spawn(move || call(unwrap(shared))).unwrap()
}

fn slow(rig: &Rig, thread: &str, verb: Verb) -> Option<SlowCalls> {
    rig.softverbs.slow_calls().into_iter().find(|slow| slow.thread == thread && slow.verb == verb)
}

fn finish<T>(call: JoinHandle<T>) -> T {
    eventually(|| call.is_finished().then_some(()));
    call.join().unwrap()
}

#[test]
fn a_cost_holds_one_verb_on_one_device_until_it_is_lifted() {
    let rig = Rig::new(
        Topology::infiniband(2).device(0, |device| device.ports.push(Port::new(LinkLayer::InfiniBand))),
    );
    let (sick, healthy) = (End::open(0, 8), End::open(1, 8));
    rig.fabric.port("soft0", 2).set_cost(Verb::QueryPort, FOR_EVER);
    let query = spawn("held-query", sick, |end| end.port().state);
    assert_eq!(eventually(|| slow(&rig, "held-query", Verb::QueryPort)).delayed, 1);
    finish(spawn("free-calls", healthy, |end| end.port().state));
    finish(spawn("free-calls", sick, |end| end.create_cq(1).is_null()));
    assert!(
        !query.is_finished() && rig.softverbs.slow_calls().iter().all(|slow| slow.thread != "free-calls")
    );
    rig.fabric.link("soft0").set_cost(Verb::QueryPort, Duration::ZERO);
    assert_eq!(finish(query), IBV_PORT_ACTIVE);
}

#[test]
fn costs_and_injected_delays_add_up_by_thread_name() {
    let rig = Rig::infiniband();
    let (ends, calls) = ([0, 1].map(|device| End::open(device, 8)), rig.softverbs.calls(Verb::CreateCq));
    rig.fabric.set_cost(Verb::CreateCq, MILLISECOND);
    rig.softverbs.delay_call(Verb::CreateCq, 1, 50 * MILLISECOND);
    for (name, end) in [("pool", ends[0]), ("pool", ends[1]), ("loner", ends[1])] {
        assert!(!finish(spawn(name, end, |end| end.create_cq(1).is_null())));
    }
    let [pool, loner] = ["pool", "loner"].map(|name| slow(&rig, name, Verb::CreateCq).unwrap());
    assert_eq!((pool.delayed, loner.delayed, pool.blocked), (2, 1, 0));
    assert!(pool.time >= 52 * MILLISECOND && loner.time >= MILLISECOND);
    assert_eq!(rig.softverbs.calls(Verb::CreateCq), calls + 3);
}

#[test]
fn a_registration_costs_by_its_size() {
    let rig = Rig::infiniband();
    let end = End::open(0, 8);
    // A millisecond for each byte.
    rig.fabric.set_registration_cost_per_gib(MILLISECOND * (1 << 30));
    let register =
        |len| move |end: End| end.register(vec![0; len].leak().as_mut_ptr(), len, ALL_ACCESS).is_null();
    let large = spawn("large-mr", end, register(1 << 22));
    assert!(!finish(spawn("small-mr", end, register(5))));
    assert!(slow(&rig, "small-mr", Verb::RegMr).unwrap().time >= 5 * MILLISECOND);
    eventually(|| slow(&rig, "large-mr", Verb::RegMr));
    assert!(!large.is_finished());
    rig.fabric.set_registration_cost_per_gib(Duration::ZERO);
    assert!(!finish(large));
}

#[test]
fn without_arp_a_move_to_rtr_times_out_although_the_port_is_up() {
    let rig = Rig::new(Topology::roce(3));
    let ((a, b), c) = (pair(LONG_RETRIES), End::open(2, 8));
    rig.fabric.set_resolve_timeout(2 * MILLISECOND);
    rig.fabric.link("soft1").set_arp(false);
    let connect = |from: End, to: End| -> c_int {
        let peer = to.endpoint();
        finish(spawn("no-arp", from.with_new_qp(), move |end| end.connect(peer, LONG_RETRIES)))
    };
    assert_eq!([connect(a, b), connect(b, a), connect(b, b), connect(a, c)], [ETIMEDOUT, ETIMEDOUT, 0, 0]);
    let waits = slow(&rig, "no-arp", Verb::ModifyQp).unwrap();
    assert!(waits.blocked == 2 && waits.time >= 4 * MILLISECOND, "{waits:?}");
    assert_eq!((b.port().state, a.run(a.write(b.endpoint(), 8))), (IBV_PORT_ACTIVE, IBV_WC_SUCCESS));
    rig.fabric.heal();
    assert_eq!(connect(a, b), 0);
}

#[test]
fn a_blocked_move_succeeds_once_its_address_resolves() {
    let rig = Rig::new(Topology::roce(2));
    let (a, peer) = (End::open(0, 8), End::open(1, 8).endpoint());
    rig.fabric.set_resolve_timeout(FOR_EVER);
    rig.fabric.link("soft1").down();
    let connect = spawn("blocked-rtr", a, move |end| end.connect(peer, LONG_RETRIES));
    assert_eq!(eventually(|| slow(&rig, "blocked-rtr", Verb::ModifyQp)).blocked, 1);
    assert!(rig.softverbs.qps().iter().any(|qp| qp.qp_num == peek(a.qp).qp_num) && !connect.is_finished());
    rig.fabric.link("soft1").up();
    assert_eq!(finish(connect), 0);
}

#[test]
fn infiniband_needs_no_arp() {
    let rig = Rig::infiniband();
    rig.fabric.link("soft1").set_arp(false);
    let (a, b) = pair(LONG_RETRIES);
    assert_eq!(a.run(a.write(b.endpoint(), 8)), IBV_WC_SUCCESS);
}
