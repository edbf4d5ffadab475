//! The JSON of the commands that need no running job.

use std::fs;
use std::process::Stdio;

use keel_rig::fabric::{A0, A1, B0, B1, Fault};
use serde_json::Value;

use super::list;
use crate::harness::{Job, Run, keel};

/// On a host with a port that is down, a misspelt setting, and one that `nccl.conf` gives in vain.
fn assert_fields(command: &str) {
    let job = Job::new();
    job.inject(B1, Fault::Cable);
    let conf = job.cluster.path("nccl.conf");
    fs::write(&conf, "NCCL_IB_TIMEOUT=18\nNCCL_KEEL_RECOVER=0\n").unwrap();
    let mut tool = job.command(&[command, "--json", "--nccl", "2.27.5"]);
    tool.env("NCCL_CONF_FILE", conf).env("LD_LIBRARY_PATH", keel_driver::build_dir());
    tool.envs([("NCCL_IB_TIMEOUT", "22"), ("NCCL_NET_PLUGIN", "keel"), ("NCCL_NET", "keel")]);
    list::assert_superset(&format!("json/{command}"), &list::fields([&Run::of(&mut tool).json()]));
}

#[test]
fn devices_keeps_its_fields() {
    assert_fields("devices");
}

#[test]
fn settings_keeps_its_fields() {
    assert_fields("settings");
}

#[test]
fn doctor_keeps_its_fields() {
    assert_fields("doctor");
}

#[test]
fn a_failure_keeps_its_fields() {
    for command in ["status", "why", "trace"] {
        let dir = tempfile::tempdir().unwrap();
        let run = Run::of(keel(&[command, "--json", "missing"]).current_dir(&dir));
        assert_eq!(run.status, Some(1), "{run:?}");
        list::assert_superset("json/failure", &list::fields([&run.json()]));
    }
}

/// No command reads these results, so the stored ones serve as the list of their fields.
#[test]
fn bench_writes_each_field_of_its_stored_results() {
    let job = Job::new();
    job.inject(B1, Fault::Cable);
    let filter = |nics: [_; 2]| format!("={}", nics.map(|nic| job.name(nic)).join(","));
    let filters = [filter([A0, A1]), filter([B0, B1]), "=absent".into()];
    let start = |(rank, filter): (usize, &String)| {
        let mut bench = job.command(&["bench", "--json", "--all-rails", "--size", "16", "--time", "20"]);
        bench.args(["--tolerance", "100"]).env("NCCL_IB_HCA", filter).env("RANK", rank.to_string());
        bench
            .envs([("WORLD_SIZE", "3"), ("LOCAL_WORLD_SIZE", "3")])
            .env("TORCHELASTIC_RUN_ID", job.sockets());
        bench.stdout(Stdio::piped()).spawn().unwrap()
    };
    let ranks: Vec<_> = filters.iter().enumerate().map(start).collect();
    let outputs: Vec<_> = ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()).collect();
    let today: Value = serde_json::from_slice(&outputs[0].stdout).unwrap();
    let stored: Value = serde_json::from_str(&list::read("files/bench.json")).unwrap();
    let (today, stored) = (list::fields([&today]), list::fields([&stored]));
    assert_eq!(stored.difference(&today).collect::<Vec<_>>(), [""; 0], "released, and now gone or changed");
}
