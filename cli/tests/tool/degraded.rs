//! What the tool says of a job that runs on a standby.

use keel_rig::fabric::{A0, A1, B0, B1, Fault, Layout, Shape, Side, Spines, Wiring};
use keel_rig::{Cluster, Order, Rank, Settings, Traffic, wait_until};
use serde_json::{Value, json};

use crate::harness::Job;
use crate::status::has_line;

/// A rank on each side, with a standby.
pub fn pair(job: &Job, settings: Settings) -> [Rank; 2] {
    [(0, [A0, A1]), (1, [B0, B1])].map(|(number, nics)| {
        let rank = job.rank(number, &nics, &[&[("NCCL_KEEL_FAILBACK_MSEC", "200")], settings].concat());
        rank.order(Order::UseDevices(job.names(&nics[..1])));
        rank
    })
}

/// The reason and the end of a rank's only connection, and its NICs' reasons and displaced connections.
fn degradation(rank: &Rank) -> Value {
    let first = &rank.each("sessions", "degraded")[0][0];
    json!([first["reason"], first["end"], rank.each("nics", "degraded"), rank.each("nics", "displaced")])
}

#[test]
fn a_job_on_a_standby_is_degraded_and_only_the_end_at_fault_is_blamed_on_softverbs() {
    let job = Job::new();
    let ranks = pair(&job, &[]);
    let stream = ranks[0].stream_to(&ranks[1]);
    let is_healthy = || ranks.iter().all(|it| degradation(it) == json!([null, null, [null, null], [0, 0]]));
    assert!(is_healthy() && !job.keel(&["status"]).out.contains("degraded"));
    for (nic, at_fault, other) in [(A0, &ranks[0], &ranks[1]), (B0, &ranks[1], &ranks[0])] {
        job.inject(nic, Fault::Cable);
        wait_until("the move", || {
            degradation(at_fault) == json!(["port_down", "local", ["port_down", null], [1, 0]])
                && degradation(other) == json!(["port_down", "peer", [null, null], [0, 0]])
        });
        let (text, name) = (job.keel(&["status"]).out, job.name(nic));
        assert!(text.contains(&format!("degraded: {name} (port down, 1 connection displaced)")), "{text}");
        assert!(text.contains(&format!("degraded: peer {name}@")), "{text}");
        assert!(
            has_line(&text, &["sender", "degraded"]) && has_line(&text, &["receiver", "degraded"]),
            "{text}"
        );
        job.repair(nic, Fault::Cable);
        wait_until("the failback", is_healthy);
    }

    job.inject(A0, Fault::BlackHole);
    wait_until("the move", || {
        ranks.iter().all(|it| degradation(it) == json!(["path_failed", "path", [null, null], [0, 0]]))
    });
    stream.finish();
}

#[test]
fn a_dead_spine_is_a_routes_trouble_and_no_nics_on_softverbs() {
    let spines = Some(Spines { count: 8, seed: 1, follow_labels: true });
    let job = Job::on(Cluster::with_layout(Layout { spines, ..Layout::two_rails(Wiring::Flat) }, 0));
    // Only a spine with a rate counts its bytes.
    let healthy = Shape { bytes_per_second: Some(16_000_000), ..Shape::default() };
    job.shape_spines(&Vec::from_iter(0..8), healthy);
    let ranks = pair(&job, &[("NCCL_IB_QPS_PER_CONNECTION", "1")]);
    let stream = ranks[0].stream_to(&ranks[1]);
    stream.await_messages(500);
    let (_, spine) = job.spine_bytes(Side::A).into_iter().zip(0..).max().unwrap();
    job.shape_spines(&[spine], Shape { loss: 1.0, ..healthy });
    let left = "dead route through the fabric, with no NIC at fault";
    wait_until("the new label", || job.keel(&["status"]).out.contains(&format!("left 1 {left}")));
    job.shape_spines(&[spine], healthy);
    stream.await_progress();
    let (why, name) = (job.keel(&["why", "--json"]).json(), job.name(A0));
    let note = why["notes"][0].as_str().unwrap();
    assert!(note.contains(left) && note.contains(&name) && why["roots"] == json!([]), "{why}");
    stream.finish();
}

#[test]
fn a_slow_cable_is_its_nics_trouble_on_softverbs() {
    let job = Job::new();
    let ranks = pair(&job, &[]);
    let traffic = Traffic { min_size: 64 << 10, max_size: 64 << 10, ..Traffic::default() };
    ranks.iter().for_each(|rank| rank.order(Order::SetTraffic(traffic)));
    job.inject(B0, Fault::Slow { bytes_per_second: 500_000 });
    let (stream, name) = (ranks[0].stream_to(&ranks[1]), job.name(B0));
    wait_until("the penalty", || job.keel(&["status"]).out.contains(&format!("degraded: {name} (slow")));
    ranks[1].warning(&[&name, "is penalised", "not one route's"]);
    let why = job.keel(&["why"]).out;
    assert!(has_line(&why, &[&name, "slow"]), "{why}");
    stream.finish();
}
