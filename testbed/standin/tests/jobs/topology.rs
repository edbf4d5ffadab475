//! NCCL sees the same machine, and makes the same plan, with Keel as with its own transport.
//!
//! In 2.29.7 and 2.30, NCCL's own transport describes the NICs first and hides what a plugin says of them, so a test of
//! those needs `NCCL_IB_DISABLE=1`. The newest release keeps each description apart.

use std::fs;

use softverbs_control::{FABRIC_VARIABLE, LinkLayer, Topology};

use crate::job::Job;

const NEWEST: &str = "2.32.3";
const V8: &str = "2.21.5";
/// The two sizes get different algorithms and protocols.
const STEPS: &str = "init all-reduce=1 all-reduce=100000 destroy";
/// Parts of the lines that tell of the graph with its fused devices, the channels and their NICs, the model of each
/// algorithm and protocol, and the choice for each operation. Every job has each of them.
const PLAN_LINES: [&str; 8] = [
    "+ NET[",
    "Pattern ",
    "Trees ",
    "Channel ",
    " via NET/",
    " coll channels",
    "AllReduce |",
    " Bytes -> Algo ",
];

/// What NCCL made of a machine.
struct Plan {
    /// `NCCL_TOPO_DUMP_FILE`, which has the devices before fusion.
    topology: Vec<String>,
    /// Of all ranks, sorted.
    lines: Vec<String>,
}

impl Plan {
    fn of(job: &Job, net: &str) -> Self {
        let dump = tempfile::NamedTempFile::new().unwrap();
        let job = job
            .clone()
            .env("NCCL_DEBUG", "INFO")
            .env("NCCL_DEBUG_SUBSYS", "INIT,GRAPH,TUNING,NET")
            .env("NCCL_TOPO_DUMP_FILE", dump.path().to_str().unwrap());
        let outcome = job.run(net, STEPS);
        outcome.assert_passed().assert_says(&format!("Using network {net}"));
        for part in PLAN_LINES {
            outcome.assert_says(part);
        }
        let mut lines: Vec<_> = outcome
            .lines()
            .filter(|line| PLAN_LINES.iter().any(|part| line.contains(part)))
            .map(|line| line.split_once("NCCL INFO ").map_or(line, |(_, text)| text))
            .map(|line| line.replace(&format!("via NET/{net}/"), "via NET/"))
            .collect();
        lines.sort();
        let topology: Vec<_> = fs::read_to_string(dump.path()).unwrap().lines().map(String::from).collect();
        assert!(topology.iter().any(|line| line.contains("<net name=\"soft0")), "{topology:#?}");
        Self { topology, lines }
    }

    fn says(&self, text: &str) -> bool {
        self.topology.iter().chain(&self.lines).any(|line| line.contains(text))
    }
}

#[track_caller]
fn assert_same(what: &str, own: &[String], keel: &[String]) {
    let only_in = |these: &[String], others: &[String]| {
        these.iter().filter(|line| !others.contains(line)).cloned().collect::<Vec<_>>().join("\n")
    };
    assert!(
        own == keel,
        "{what} differ.\nOnly on IB:\n{}\nOnly on Keel:\n{}",
        only_in(own, keel),
        only_in(keel, own)
    );
}

#[track_caller]
fn same_plan_on_both(job: &Job) -> Plan {
    let [own, keel] = ["IB", "keel"].map(|net| Plan::of(job, net));
    assert_same("the topologies", &own.topology, &keel.topology);
    assert_same("the plans", &own.lines, &keel.lines);
    keel
}

fn job(release: &str, machine: &str) -> Job {
    Job::new(&format!("--nccl {release} --machine {machine} --gpus 2"))
}

#[test]
fn hgx() {
    for release in [NEWEST, V8] {
        same_plan_on_both(&job(release, "hgx"));
    }
}

#[test]
fn rails_that_do_not_meet() {
    for release in [NEWEST, V8] {
        same_plan_on_both(&job(release, "rail-only-roce").env("NCCL_CROSS_NIC", "0"));
    }
}

#[test]
fn one_port_behind_two_pcie_endpoints() {
    for release in [NEWEST, V8] {
        same_plan_on_both(&job(release, "socket-direct"));
    }
}

/// The data is right only if the transport registers for data-direct, as no other way leads to a GPU. Under
/// the older release it must also force a flush.
#[test]
fn data_direct() {
    let mut host = Topology::hgx(LinkLayer::InfiniBand);
    host.devices.truncate(2);
    let fabric = host.with_data_direct().each_device(|_, device| device.is_isolated = true).start();
    for (release, value, has_ordinary) in [(NEWEST, "1", false), (NEWEST, "2", true), ("2.27.3", "1", true)] {
        let options = format!("--nccl {release} --sm 90 --dma-buf");
        let job = if release == NEWEST { Job::new(&options) } else { Job::needing_flush(&options) };
        let job = job.env("NCCL_PROTO", "Simple").env("NCCL_MAX_NCHANNELS", "2");
        let job = job.env(FABRIC_VARIABLE, &fabric.topology().encode()).env("NCCL_IB_DATA_DIRECT", value);
        let plan = same_plan_on_both(&job);
        assert!(plan.says("<net name=\"soft0_dma\"") && plan.says("/GDRDMA"));
        assert_eq!(plan.says("<net name=\"soft0\""), has_ordinary);
    }
}

#[test]
fn dual_port_cards() {
    assert!(same_plan_on_both(&job(NEWEST, "dual-port")).says("via NET/17/"));
}

#[test]
fn dual_port_cards_on_v8() {
    assert!(same_plan_on_both(&job(V8, "dual-port")).says("soft0+soft1"));
}

#[test]
fn from_2_22_v8_merges_no_card_beside_a_nic_with_one_port() {
    assert!(!same_plan_on_both(&job("2.23.4", "dual-port")).says("soft0+soft1"));
    assert!(same_plan_on_both(&job("2.23.4", "dual-port").env("NCCL_IB_HCA", "^soft16")).says("soft0+soft1"));
}

/// Both take v10.
#[test]
fn the_second_pci_function_shows_up_to_2_26() {
    assert!(same_plan_on_both(&job("2.26.2", "dual-port")).says("0000:12:00.1"));
    assert!(!same_plan_on_both(&job("2.27.3", "dual-port")).says("0000:12:00.1"));
}

/// NCCL's own transport gives both ports one name, which the newest release cannot start with.
#[test]
fn two_ports_of_one_device_are_planned_alike_but_named_apart() {
    let [own, keel] = ["IB", "keel"].map(|net| Plan::of(&job(V8, "two-port"), net));
    assert!(own.says("\"soft0+soft0\"") && keel.says("\"soft0+soft0_p2\""));
    assert_same("the plans", &own.lines, &keel.lines);
    assert!(Plan::of(&job(NEWEST, "two-port").env("NCCL_IB_DISABLE", "1"), "keel").says("via NET/17/"));
}

#[test]
fn a_forced_merge_finds_nics_by_name_and_port() {
    let job = job(NEWEST, "default").env("NCCL_NET_FORCE_MERGE", "soft0:1,soft1:1");
    assert!(same_plan_on_both(&job).says("via NET/8/"));
}

#[test]
fn nics_of_two_numa_nodes_are_fused() {
    let steps = "init all-reduce=1000 destroy";
    let job = |release| Job::new(&format!("--nccl {release} --machine default"));
    job("2.28.3").env("NCCL_NET_FORCE_MERGE", "soft0,soft4").passes_on_both(steps);
    job("2.25.1").env("NCCL_NET_MERGE_LEVEL", "SYS").env("NCCL_IB_HCA", "^soft3").passes_on_both(steps);
}

#[test]
fn before_2_29_7_devices_are_in_the_order_of_libibverbs() {
    let mut topology = Topology::default();
    topology.devices.reverse();
    let fabric = topology.start();
    same_plan_on_both(&Job::new("--nccl 2.27.3").env("SOFTVERBS_FABRIC", &fabric.topology().encode()));
}

/// As Soft-RoCE's are.
#[test]
fn nics_that_are_not_on_pci_are_fused_only_where_nccl_then_finds_a_path() {
    for (release, fuses) in [("2.25.1", true), ("2.27.3", false), (NEWEST, false)] {
        let mut topology = Topology::default().each_device(|_, device| device.pci_path = None);
        topology.devices.truncate(2);
        let fabric = topology.start();
        let job = Job::new(&format!("--nccl {release}"))
            .env("SOFTVERBS_FABRIC", &fabric.topology().encode())
            .env("NCCL_DEBUG", "INFO")
            .env("NCCL_DEBUG_SUBSYS", "ALL");
        let outcome = job.run("keel", "init all-reduce=1000 destroy");
        outcome.assert_passed().assert_says(if fuses {
            "Made vNic"
        } else {
            "soft0 is not a PCI device, so"
        });
    }
}
