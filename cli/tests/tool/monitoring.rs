//! The alert rules and the dashboard in `packaging/monitoring`.

use std::collections::BTreeSet;
use std::fs;
use std::net::TcpListener;
use std::process::Stdio;
use std::time::SystemTime;

use keel_rig::fabric::{A0, A1, B0, Fault};
use keel_rig::wait_until;
use serde_json::Value;

use crate::degraded::pair;
use crate::harness::{Job, Run};
use crate::history::flap;
use crate::metrics::{Server, fetched};

const ALERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging/monitoring/alerts.yml");
const DASHBOARD: &str = include_str!("../../../packaging/monitoring/dashboard.json");

/// Each panel's title and query, with Grafana's variables filled in.
fn queries() -> Vec<(String, String)> {
    let (dashboard, mut queries) = (serde_json::from_str::<Value>(DASHBOARD).unwrap(), Vec::new());
    for panel in dashboard["panels"].as_array().unwrap() {
        for target in panel["targets"].as_array().unwrap() {
            let query = target["expr"].as_str().unwrap().replace("$host", ".*");
            let query = query.replace("$__range", "5m").replace("$__rate_interval", "1m");
            queries.push((panel["title"].as_str().unwrap().into(), query));
        }
    }
    queries
}

#[test]
fn the_alert_rules_pass_their_tests_offline() {
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/tool/monitoring/alerts.yml");
    let run = Run::of(fetched("promtool").args(["test", "rules", tests]));
    assert!(run.status == Some(0) && run.out.contains("SUCCESS"), "{}{}", run.out, run.err);
}

#[test]
fn the_host_mode_has_every_metric_that_they_use_on_softverbs() {
    let job = Job::new();
    let ranks = pair(&job, &[]);
    ranks[0].stream_to(&ranks[1]);
    job.inject(A0, Fault::Cable);
    let text = fs::read_to_string(ALERTS).unwrap() + DASHBOARD;
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let mut missing: BTreeSet<_> = words.filter(|word| word.starts_with("keel_")).collect();
    assert!(!missing.is_empty());
    wait_until("every metric", || {
        let metrics = job.keel(&["metrics", "--host", "--json"]).json();
        missing.retain(|&name| metrics["metrics"][name].is_null());
        println!("missing: {missing:?}");
        missing.is_empty()
    });
}

#[test]
#[ignore = "it waits for a real Prometheus; `make test-dashboard` runs it"]
fn a_real_prometheus_answers_every_query_about_a_faulted_job_on_softverbs() {
    let job = Job::new();
    let (_exporter, target) = Server::of_metrics(&job, &["--host"]);
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let config = format!(
        "global: {{scrape_interval: 1s, evaluation_interval: 1s}}\nrule_files: [{ALERTS:?}]\n\
         scrape_configs: [{{job_name: keel, static_configs: [{{targets: [{target:?}]}}]}}]\n"
    );
    fs::write(job.path("prometheus.yml"), config).unwrap();
    let mut prometheus = fetched("prometheus");
    prometheus.current_dir(job.path("")).arg(format!("--web.listen-address={address}"));
    prometheus.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
    let _prometheus = Server(prometheus.stderr(Stdio::null()).spawn().unwrap());
    // The series of the last minute, and none while the server starts.
    let ask = |query: &str| {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let times = [format!("--start={}", now - 60), format!("--end={now}"), "--step=1s".into()];
        let mut promtool = fetched("promtool");
        let run = Run::of(
            promtool.args(["query", "range"]).args(times).args([&format!("http://{address}"), query]),
        );
        assert!(run.status == Some(0) || !run.err.contains("bad_data"), "{query}: {run:?}");
        run.out.lines().filter(|line| line.ends_with("=>")).map(String::from).collect::<Vec<_>>()
    };
    let await_series = |query: &str| wait_until(query, || !ask(query).is_empty());
    await_series("keel_nic_faults_total == 0");

    // One job meets silent loss. In the next an idle NIC flaps, and then the cable in use is pulled.
    let ranks = pair(&job, &[("SLURM_JOB_ID", "7")]);
    ranks[0].stream_to(&ranks[1]);
    job.inject(B0, Fault::BlackHole);
    await_series("ALERTS{alertname='KeelOnStandbyAfterSilentLoss'}");
    await_series("keel_nic_path_faults_total > 0");
    drop(ranks);
    job.repair(B0, Fault::BlackHole);
    let ranks = pair(&job, &[("SLURM_JOB_ID", "8")]);
    let stream = ranks[0].stream_to(&ranks[1]);
    (0..5).for_each(|_| flap(&job, &ranks[0], A1));
    job.inject(A0, Fault::Cable);
    for (alert, nic) in [("KeelNicFlapping", A1), ("KeelOnStandby", A0), ("KeelDrainNode", A0)] {
        await_series(&format!("ALERTS{{alertname='{alert}', nic='{}'}}", job.name(nic)));
    }
    for (title, query) in queries() {
        await_series(&query);
        println!("{title}: {:?}", ask(&query));
    }
    assert_eq!(ask(&format!("keel_nic_faults_total{{nic='{}'}} > 0", job.name(B0))), [""; 0]);
    assert_eq!(ask("resets({__name__='keel_nic_faults_total'}[5m]) > 0"), [""; 0]);
    stream.finish();
}
