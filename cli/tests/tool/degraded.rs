//! What the tool says of a job that runs on a standby.

use keel_rig::fabric::{A0, A1, B0, B1, Fault};
use keel_rig::{Order, Rank, Settings, wait_until};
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
