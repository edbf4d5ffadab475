//! What a run says of a fabric with a injected fault.

use std::fs;

use keel_rig::fabric::{A0, A1, B0, B1, Fault};
use serde_json::{Value, json};
use softverbs_control::Topology;

use super::{QUICK, Running, assert_healthy, each, finish, run_id, start, torchrun};
use crate::harness::{Job, Run, keel};

/// Far below what an emulated NIC carries on the busiest machine.
const SLOW_LINK: Fault = Fault::Slow { bytes_per_second: 100_000 };
const STRICT: [&str; 7] = ["--size", "4", "--time", "50", "--tolerance", "75", "--json"];

fn unhealthy(run: &Run) -> Value {
    assert!(run.status == Some(3) && run.json()["healthy"] == false, "{run:?}");
    run.json()
}

#[test]
fn a_shaped_rail_is_measured_three_times_and_named() {
    let job = Job::new();
    job.inject(B1, SLOW_LINK);
    let results =
        unhealthy(&finish(start(&job, &[&[A0, A1], &[B0, B1]], &[&STRICT[..], &["--all-rails"]].concat())));
    assert_eq!(each(&results, "links", "state"), ["ok", "slow"], "{results}");
    assert_eq!(
        (&results["links"][1]["attempts"], each(&results, "outliers", "links")),
        (&json!(3), vec![&json!([1])])
    );
    assert!(results["outliers"][0]["name"].as_str().unwrap().contains(&job.name(B1)), "{results}");
}

#[test]
fn the_nic_that_the_slow_links_share_is_named_on_softverbs() {
    let job = Job::new();
    job.inject(A1, SLOW_LINK);
    let results = unhealthy(&finish(start(&job, &[&[A0], &[B0], &[A1], &[B1]], &STRICT)));
    assert_eq!(each(&results, "outliers", "kind"), ["nic"], "{results}");
    assert!(results["outliers"][0]["name"].as_str().unwrap().ends_with(&job.name(A1)), "{results}");
}

#[test]
fn a_link_that_is_slow_only_once_is_not_named_on_softverbs() {
    let job = Job::new();
    job.inject(B1, SLOW_LINK);
    let flags = ["--size", "4", "--time", "300", "--all-rails", "--progress", "--json"];
    let mut ranks = start(&job, &[&[A0, A1], &[B0, B1]], &flags);
    ranks[0].read_until("the slow ones again");
    job.repair(B1, SLOW_LINK);
    let run = finish(ranks);
    assert_healthy(&run, 2);
    assert!(run.json()["links"][1]["attempts"].as_u64().unwrap() > 1);
}

#[test]
fn a_floor_fails_a_fabric_that_is_evenly_slow_on_softverbs() {
    let job = Job::new();
    let run = finish(start(&job, &[&[A0], &[B0]], &[&QUICK[..], &["--min-gbps", "100000"]].concat()));
    assert!(run.status == Some(3) && run.out.contains("NOT HEALTHY: 1 of 1 link"), "{run:?}");
}

#[test]
fn a_rail_that_keel_goes_around_gets_no_figure() {
    let job = Job::new();
    job.inject(A0, Fault::RoceDropped);
    let flags = [&QUICK[..], &["--all-rails", "--json"]].concat();
    let results = unhealthy(&finish(start(&job, &[&[A0, A1], &[B0, B1]], &flags)));
    assert_eq!(each(&results, "links", "state"), ["rerouted", "ok"], "{results}");
    assert!(results["links"][0]["gbps"].is_null() && results["links"][1]["gbps"].is_array(), "{results}");
}

#[test]
fn a_rail_whose_cable_is_pulled_under_traffic_is_rerouted_on_softverbs() {
    let job = Job::new();
    let mut ranks =
        start(&job, &[&[A0, A1], &[B0, B1]], &["--size", "16", "--time", "700", "--progress", "--json"]);
    ranks[0].read_until("0/1 links");
    // The next tick of the bar comes half a second into the traffic.
    ranks[0].read_until("measuring");
    ranks[0].read_until("0/1 links");
    job.inject(A0, Fault::Cable);
    assert_eq!(each(&unhealthy(&finish(ranks)), "links", "state"), ["rerouted"]);
}

#[test]
fn an_unreachable_rank_is_named_and_the_others_are_measured() {
    let job = Job::new();
    job.inject(A1, Fault::RoceDropped);
    let results =
        unhealthy(&finish(start(&job, &[&[A0], &[B0], &[A1]], &[&QUICK[..], &["--json"]].concat())));
    assert_eq!(each(&results, "links", "state"), ["ok", "unreachable", "unreachable"], "{results}");
    assert_eq!(each(&results, "outliers", "kind"), ["nic"], "{results}");
    assert!(results["links"][1]["detail"].as_str().unwrap().contains("no pair of NICs"), "{results}");
}

#[test]
fn a_port_that_is_down_and_a_rank_with_no_port_are_named_on_softverbs() {
    let job = Job::new();
    job.inject(B0, Fault::Cable);
    let flags = [&QUICK[..], &["--all-rails", "--json"]].concat();
    let results = unhealthy(&finish(start(&job, &[&[A0, A1], &[B0, B1]], &flags)));
    assert_eq!(each(&results, "links", "state"), ["down", "ok"], "{results}");
    assert!(results["outliers"][0]["detail"].as_str().unwrap().contains("its port is down"), "{results}");

    let results = unhealthy(&finish(start(&job, &[&[A0], &[A1], &[B0]], &flags)));
    assert_eq!(each(&results, "links", "state"), ["ok", "down", "down"], "{results}");
    assert_eq!(each(&results, "outliers", "links"), [&json!([1, 2])], "{results}");
}

#[test]
fn names_stay_text_in_the_table_and_the_heat_map_on_softverbs() {
    const HOSTILE: &str = "<!--<script><img src=x onerror=alert(1)>\"&\x1b[2J";
    let job = Job::new();
    let fabric = Topology::roce(1).device(0, |device| device.name = HOSTILE.into()).start();
    let page = job.cluster.path("map.html");
    let ranks = [0, 1].map(|rank| {
        let mut command = keel(&["bench", "--min-gbps", "100000", "--html", page.to_str().unwrap()]);
        command.args(QUICK).envs(job.environment()).envs(fabric.environment());
        Running::start(command.envs(torchrun(&run_id(&job), rank, 2)))
    });
    let (run, page) = (finish(ranks.into()), fs::read_to_string(&page).unwrap());
    assert!(run.status == Some(3) && run.out.contains("alert(1)") && !run.out.contains('\x1b'), "{run:?}");
    assert!(page.contains("&lt;img src=x onerror=alert(1)&gt;") && page.contains("EMULATED"), "{page}");
    for markup in ["<img", "<!--", "\x1b", "://"] {
        assert!(!page.contains(markup), "{markup:?} in {page}");
    }
    let data = page.split_once("id=\"data\">").unwrap().1.split_once("</script>").unwrap().0;
    let data: Value = serde_json::from_str(data).unwrap();
    assert_eq!(data["ranks"][1]["nics"][0], HOSTILE.replace('\x1b', "\\u{1b}"));
}
