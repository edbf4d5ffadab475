//! The commands that need no running job, on softverbs.

use serde_json::json;
use softverbs_control::{Presence, Topology};

use crate::harness::{self, Run};

fn keel(topology: Topology, settings: &[(&str, &str)], arguments: &[&str]) -> Run {
    let fabric = topology.start();
    Run::of(harness::keel(arguments).envs(fabric.environment()).envs(settings.iter().copied()))
}

fn one_port_down() -> Topology {
    Topology::roce(3).port(0, |port| port.active = false)
}

#[test]
fn devices_lists_what_nccl_is_offered_and_then_the_standbys() {
    let run = keel(one_port_down(), &[], &["devices"]);
    let rows: Vec<Vec<_>> = run
        .out
        .lines()
        .take_while(|line| !line.is_empty())
        .map(|line| line.split_whitespace().take(2).collect())
        .collect();
    assert_eq!(rows, [["DEV", "NAME"], ["0", "soft1"], ["1", "soft2"], ["standby", "soft0"]]);
    assert!(run.out.contains("10.0.0.2") && run.out.contains("check the cable"), "{}", run.out);
    assert_eq!((run.status, &*run.err), (Some(0), ""));
}

#[test]
fn devices_shows_each_nics_standbys_by_speed_and_then_distance() {
    let standbys_of = |topology, settings: &[_], nic: &str| {
        let out = keel(topology, settings, &["devices"]).out;
        out.lines().find_map(|line| Some(line.strip_prefix(nic)?.trim().to_owned())).expect(&out)
    };
    let hgx = || Topology::named("hgx-roce").unwrap();
    let far = "soft0 soft1 soft3 soft4 soft5 soft6 soft7";
    assert_eq!(standbys_of(hgx(), &[], "soft2"), format!("{far}, then soft8 (25 Gbit/s)"));
    assert_eq!(standbys_of(hgx(), &[("NCCL_IB_HCA", "soft2")], "soft2"), "none");
    assert_eq!(standbys_of(Topology::roce(4), &[], "soft2"), "soft3 (same PCIe switch), then soft0 soft1");

    let standbys = keel(hgx(), &[], &["devices", "--json"]).json()["devices"][2]["standbys"].take();
    let standby = |name, rank, speed: u32| json!({ "name": name, "rank": rank, "speed_mbps": speed, "is_slower": rank > 1, "shares_pcie_switch": false });
    assert_eq!([&standbys[6], &standbys[7]], [&standby("soft7", 1, 400_000), &standby("soft8", 2, 25_000)]);
}

#[test]
fn devices_as_json_follows_nccl_ib_hca_and_keeps_warnings_apart() {
    let run = keel(one_port_down(), &[("NCCL_IB_HCA", "soft2:1:7,soft9")], &["devices", "--json"]);
    let devices = &run.json()["devices"];
    let [device] = &devices.as_array().unwrap()[..] else { panic!("{devices}") };
    let found = json!([device["name"], device["speed_mbps"], device["mtu"], device["nccl"]["rail_id"]]);
    assert_eq!(found, json!(["soft2", 400_000, 4096, 7]));
    assert!(run.status == Some(0) && run.err.contains("\"soft9\" matches nothing"), "{}", run.err);
}

#[test]
fn devices_fails_with_the_reason_when_there_is_none() {
    let forbidden = || Topology::roce(1).device(0, |device| device.presence = Presence::Forbidden);
    let run = keel(forbidden(), &[], &["devices"]);
    assert!(
        run.status == Some(1) && run.out.is_empty() && run.err.contains("soft0: no permission"),
        "{}",
        run.err
    );
    let run = keel(forbidden(), &[], &["devices", "--json"]);
    assert!(run.status == Some(1) && run.json()["error"].as_str().unwrap().contains("no permission"));
}

#[test]
fn settings_shows_each_value_with_its_source() {
    let settings = [("NCCL_IB_TIMEOUT", " 22\r"), ("NCCL_KEEL_RECOVER", "0")];
    let run = keel(Topology::roce(1), &settings, &["settings"]);
    let has_row = |row: [&str; 3]| run.out.lines().any(|line| line.split_whitespace().eq(row));
    assert!(
        has_row(["NCCL_IB_TIMEOUT", "environment", "22"]) && has_row(["NCCL_IB_RETRY_CNT", "default", "7"])
    );
    let report = keel(Topology::roce(1), &settings, &["settings", "--json"]).json();
    assert!(report["warnings"][0].as_str().unwrap().contains("the nearest is NCCL_KEEL_RECOVERY"));
}

#[test]
fn a_bad_setting_gives_status_1_and_bad_usage_2() {
    for command in ["settings", "devices"] {
        let run = keel(Topology::roce(1), &[("NCCL_KEEL_MAX_SESSIONS", "0")], &[command]);
        assert!(
            run.status == Some(1)
                && run.err.contains("NCCL_KEEL_MAX_SESSIONS")
                && run.err.contains("1 to 262144"),
            "{}",
            run.err
        );
    }
    assert_eq!(keel(Topology::roce(1), &[], &["settings", "--json", "--markdown"]).status, Some(2));
}
