//! Odd values of NCCL's variables, each given to NVIDIA's own verbs transport and then to Keel.

use std::env;
use std::process::Command;
use std::sync::LazyLock;

use keel_driver::Nccl;
use serde::{Deserialize, Serialize};
use softverbs_control::{Gid, GidType};

use self::Nvidia::{Agrees, Differs, Fails};
use crate::rig::*;

const RELEASE: &str = "2.32.3";
const RELEASE_AS_CALLER: Caller = Caller::Nccl(23203);
const LIBRARY_VARIABLE: &str = "KEEL_TEST_NCCL";
const REPORT: &str = "NVIDIA's transport gave ";

/// What NVIDIA's transport makes of a row. Keel runs on all of them.
#[derive(Clone, Copy)]
enum Nvidia {
    /// It runs, and gives verbs what Keel does.
    Agrees,
    /// It runs. This turns its attributes into Keel's, for the reason given beside the row.
    Differs(fn(&mut Qp)),
    /// It fails or crashes, so Keel's reading is the evident one.
    Fails,
}

/// The variable, its value, how Keel's one warning reads it (`None`: there is no warning), and NVIDIA's outcome.
type Row<'a> = (&'static str, &'a str, Option<&'a str>, Nvidia);

/// What a transport gave to verbs.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Outcome {
    devices: Vec<String>,
    /// Those that lead to the other end, by device.
    qps: Vec<Qp>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Qp {
    device: String,
    timeout: u8,
    retry_count: u8,
    pkey_index: u16,
    service_level: u8,
    /// These two are 0 without a GRH.
    traffic_class: u8,
    gid_index: u8,
}

/// Moves checked data from the first device to the last.
fn transfer(net: &Net, verbs: Softverbs) -> Result<Outcome> {
    let names = (0..net.devices()?).map(|device| Ok(net.properties(device)?.name));
    let devices = names.collect::<Result<Vec<_>>>()?;
    let pair = net.pair(0, net.devices()? - 1)?;
    pair.transfer(100_000, 1)?;
    let connected = verbs.qps().into_iter().filter(|qp| qp.dest_qp_num != qp.qp_num);
    let qps = connected.map(|qp| Qp {
        device: qp.device,
        timeout: qp.timeout,
        retry_count: qp.retry_count,
        pkey_index: qp.pkey_index,
        service_level: qp.service_level,
        traffic_class: if qp.is_global { qp.traffic_class } else { 0 },
        gid_index: if qp.is_global { qp.gid_index } else { 0 },
    });
    let mut qps: Vec<_> = qps.collect();
    qps.sort();
    assert!(qps.len() >= 2);
    Ok(Outcome { devices, qps })
}

/// NVIDIA's transport keeps its settings and threads for good, and some values crash it, so it gets a process.
#[test]
#[ignore = "the other cases run it"]
fn nvidias_side() {
    let library = env::var_os(LIBRARY_VARIABLE).expect("only the other cases can run this");
    let verbs = Softverbs::load();
    let net = Nccl::open(library).and_then(|nccl| nccl.verbs_table()?.open()).unwrap();
    println!("\n{REPORT}{}", serde_json::to_string(&transfer(&net, verbs).unwrap()).unwrap());
}

/// Gives what it printed if it did not run.
fn run_nvidia(fabric: &Fabric) -> std::result::Result<Outcome, String> {
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", "nccl_values::nvidias_side", "--ignored", "--nocapture"]);
    child.envs(fabric.environment().into_iter().filter(|(name, _)| *name != "NCCL_IBVERBS_LIB"));
    let output = child.output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    let report = printed.lines().find_map(|line| line.strip_prefix(REPORT));
    report
        .map(|json| serde_json::from_str(json).unwrap())
        .ok_or(String::from_utf8_lossy(&output.stderr).into())
}

/// The path of NVIDIA's library.
static LIBRARY: LazyLock<String> = LazyLock::new(|| {
    env::var(LIBRARY_VARIABLE).unwrap_or_else(|_| {
        let fetch = concat!(env!("CARGO_MANIFEST_DIR"), "/testbed/fetch-nccl");
        let output = Command::new(fetch).arg(RELEASE).output().unwrap();
        assert!(
            output.status.success(),
            "cannot fetch NCCL {RELEASE}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).trim().into()
    })
});

fn compare(topology: &Topology, settings: &[(&'static str, &str)], rows: &[Row]) {
    for &(variable, text, reading, expected) in rows {
        let case = case_on(topology.clone()).set(LIBRARY_VARIABLE, &*LIBRARY).set_all(settings);
        case.called_by(RELEASE_AS_CALLER).set(variable, text).run(|rig, net| {
            let keels = transfer(net, rig.verbs)?;
            assert_eq!(count_warnings(&[]), reading.iter().count(), "warnings");
            if let Some(reading) = reading {
                warned(&[variable, reading]);
            }
            match (run_nvidia(&rig.fabric), expected) {
                (Ok(theirs), Agrees) => assert_eq!(keels, theirs),
                (Ok(mut theirs), Differs(adjust)) => {
                    assert_ne!(keels, theirs);
                    theirs.qps.iter_mut().for_each(adjust);
                    assert_eq!(keels, theirs);
                }
                (Ok(theirs), Fails) => panic!("NVIDIA's transport runs: {theirs:?}"),
                (Err(_), Fails) => {}
                (Err(log), _) => panic!("NVIDIA's transport fails:\n{log}"),
            }
            Ok(())
        });
    }
}

/// Each port has a link-local GID and then one for each subnet. With no two to choose between, NVIDIA's transport
/// does not look for their RoCE versions in the host's own sysfs.
fn roce(subnets: &[u8]) -> Topology {
    Topology::roce(2).each_device(|index, device| {
        let host = index as u8 + 1;
        let link_local =
            Gid { address: [0xfe80, 0, 0, 0, 0, 0, 0, host.into()].into(), kind: GidType::RoceV2 };
        let routed = subnets.iter().map(|&subnet| Gid::ipv4([10, subnet, 0, host], GidType::RoceV2));
        device.ports[0].gids = [link_local].into_iter().chain(routed).map(Some).collect();
    })
}

#[test]
fn numbers_that_reach_a_queue_pair() {
    let rows: &[Row] = &[
        ("NCCL_IB_TIMEOUT", "0x16", None, Agrees),
        ("NCCL_IB_TIMEOUT", "22 # note", Some("read as 22;"), Agrees),
        ("NCCL_IB_TIMEOUT", "18.5", Some("read as 18;"), Agrees),
        ("NCCL_IB_TIMEOUT", "019", Some("read as 1;"), Agrees),
        ("NCCL_IB_TIMEOUT", "soon", Some("read as 20;"), Agrees),
        ("NCCL_IB_TIMEOUT", "278", Some("read as 22;"), Agrees),
        ("NCCL_IB_TIMEOUT", "99999999999999999999", Some("read as 20;"), Agrees),
        // NCCL passes these on, and softverbs refuses them, as Soft-RoCE does.
        ("NCCL_IB_TIMEOUT", "50", Some("read as 0;"), Fails),
        ("NCCL_IB_TIMEOUT", "-1", Some("read as 0;"), Fails),
        ("NCCL_IB_RETRY_CNT", "10000", Some("read as 7;"), Fails),
        ("NCCL_IB_RETRY_CNT", "5 times", Some("read as 5;"), Agrees),
        // A high count asks for many retries, not for those of its low byte.
        ("NCCL_IB_RETRY_CNT", "1024", Some("read as 7;"), Differs(|qp| qp.retry_count = 7)),
        ("NCCL_IB_TC", "106;", Some("read as 106;"), Agrees),
        ("NCCL_IB_TC", "362", Some("read as 106;"), Agrees),
        ("NCCL_IB_TC", "-3", Some("read as 253;"), Agrees),
        // Keel takes quotes for a launcher's, and -2 for automatic, as NCCL does elsewhere.
        ("NCCL_IB_TC", "'106'", None, Differs(|qp| qp.traffic_class = 106)),
        ("NCCL_IB_TC", "-2", None, Differs(|qp| qp.traffic_class = 0)),
        ("NCCL_IB_FIFO_TC", "448,", Some("read as 192;"), Agrees),
        ("NCCL_IB_SL", "259", Some("read as 3;"), Agrees),
        ("NCCL_IB_SL", "19", Some("read as 3;"), Fails),
        ("NCCL_IB_SL", "high", Some("read as -1;"), Agrees),
        ("NCCL_IB_PKEY", "65536", Some("read as 0;"), Agrees),
        ("NCCL_IB_QPS_PER_CONNECTION", "4qps", Some("read as 4;"), Agrees),
        ("NCCL_IB_QPS_PER_CONNECTION", "0", Some("read as 1;"), Fails),
        ("NCCL_IB_QPS_PER_CONNECTION", "1000", Some("read as 128;"), Fails),
    ];
    compare(&roce(&[0]), &[], rows);
}

#[test]
fn the_choice_of_a_gid() {
    let rows: &[Row] = &[
        ("NCCL_IB_GID_INDEX", "1 # v2", Some("read as 1;"), Agrees),
        ("NCCL_IB_GID_INDEX", "0;", Some("read as 0;"), Agrees),
        ("NCCL_IB_GID_INDEX", "-5", Some("read as -1;"), Agrees),
        ("NCCL_IB_GID_INDEX", "auto", Some("read as -1;"), Agrees),
        ("NCCL_IB_GID_INDEX", "300", Some("read as -1;"), Fails),
        ("NCCL_IB_ROCE_VERSION_NUM", "v2", Some("read as 2;"), Agrees),
        ("NCCL_IB_ADDR_FAMILY", "IPv6", Some("read as AF_INET;"), Agrees),
        ("NCCL_IB_ADDR_RANGE", "10.0.0.1", Some("read as unset;"), Agrees),
        ("NCCL_IB_ADDR_RANGE", "10.0.0.0/40", Some("read as unset;"), Agrees),
        // With no address in the range, NCCL stays on index 0.
        (
            "NCCL_IB_ADDR_RANGE",
            "10.7.0.0/16,10.0.0.0/16",
            Some("read as 10.7.0.0/16;"),
            Differs(|qp| qp.gid_index = 1),
        ),
    ];
    compare(&roce(&[0]), &[], rows);
    let ranges = ("NCCL_IB_ADDR_RANGE", "10.9.0.0/16,10.0.0.0/16", Some("read as 10.9.0.0/16;"), Agrees);
    compare(&roce(&[0, 9]), &[], &[ranges]);
}

#[test]
fn numbers_and_switches_that_do_not() {
    let rows: &[Row] = &[
        ("NCCL_IB_AR_THRESHOLD", "-2", Some("read as 8192;"), Agrees),
        ("NCCL_IB_AR_THRESHOLD", "-1", Some("read as 0;"), Agrees),
        ("NCCL_IB_AR_THRESHOLD", "9223372036854775807", None, Agrees),
        ("NCCL_IB_ADAPTIVE_ROUTING", "-3", Some("read as 1;"), Agrees),
        ("NCCL_IB_ROUTABLE_FLID_GID_INDEX", "999", Some("read as 0;"), Agrees),
        ("NCCL_IB_GID_INDEX", "200", None, Agrees),
        ("NCCL_IB_SPLIT_DATA_ON_QPS", "-1", Some("read as 1;"), Agrees),
        ("NCCL_IB_PCI_RELAXED_ORDERING", "auto", Some("read as 2;"), Agrees),
        ("NCCL_IB_USE_INLINE", "1;", Some("read as 1;"), Agrees),
        ("NCCL_IB_ECE_ENABLE", "disabled", Some("read as 1;"), Agrees),
        ("NCCL_IB_SUBNET_PREFIX_LEN", "64", Some("read as 24;"), Agrees),
        ("NCCL_IB_MQP_RETRY_CNT", "-1", Some("read as 0;"), Agrees),
        ("NCCL_IB_MQP_RETRY_SLEEP_MSEC", "100ms", Some("read as 100;"), Agrees),
        ("NCCL_GDR_FLUSH_DISABLE", "y", Some("read as 0;"), Agrees),
        ("NCCL_SOCKET_RETRY_CNT", "-1", Some("read as 2147483647;"), Agrees),
        ("NCCL_SOCKET_RETRY_CNT", "0", None, Agrees),
        ("NCCL_SOCKET_RETRY_SLEEP_MSEC", "-5", Some("read as 100;"), Agrees),
        ("NCCL_SOCKET_RCVBUF", "-9", Some("read as -1;"), Agrees),
        ("NCCL_SOCKET_RCVBUF", "0", None, Agrees),
        ("NCCL_SOCKET_SNDBUF", "0x10000000000", None, Agrees),
        ("NCCL_COMM_ID", "nowhere", None, Agrees),
        ("NCCL_PROTO", "fast", None, Agrees),
        ("NCCL_IB_SORT_MERGE_NICS", "1", Some("no effect"), Agrees),
    ];
    compare(&Topology::infiniband(2), &[], rows);
}

#[test]
fn lists_words_and_paths() {
    let long = format!("{}soft2", "soft0,soft1,".repeat(16));
    let rows: &[Row] = &[
        ("NCCL_IB_HCA", "soft0:1x,soft1:1:0:0:9", Some("read as soft0:1,soft1:1:0:0;"), Agrees),
        ("NCCL_IB_HCA", "soft0,soft1,soft2 # spare", Some("read as soft0,soft1;"), Agrees),
        ("NCCL_IB_HCA", "soft0:300,soft1,:1,soft2", Some("read as soft1,soft2;"), Agrees),
        ("NCCL_IB_HCA", "^soft0,soft1;", Some("read as ^soft0;"), Agrees),
        ("NCCL_IB_HCA", "^soft0 soft1", Some("read as unset;"), Agrees),
        ("NCCL_IB_HCA", ",", Some("read as unset;"), Agrees),
        ("NCCL_IB_HCA", &long, Some("soft0,soft1;"), Agrees),
        ("NCCL_IB_HCA", "soft0 soft1", Some("read as soft0,soft1;"), Fails),
        ("NCCL_IB_HCA", "soft:1:0:16384", Some("read as soft:1:0;"), Fails),
        ("NCCL_SOCKET_IFNAME", "lo:mgmt", Some("read as lo;"), Agrees),
        ("NCCL_SOCKET_IFNAME", "=lo,eth 0", Some("read as =lo;"), Agrees),
        ("NCCL_SOCKET_IFNAME", "lo # local", Some("read as lo;"), Fails),
        ("NCCL_SOCKET_FAMILY", "IPv4", Some("read as unset;"), Agrees),
        ("NCCL_IBVERBS_LIB", "/nonexistent/libibverbs.so", Some("the system's is taken"), Agrees),
    ];
    compare(&Topology::infiniband(3), &[], rows);
}

#[test]
fn a_partition_key_is_looked_up_in_each_ports_own_table() {
    let tables = [vec![0xffff, 0x8002, 0x8005, 0x0007, 0x8007], vec![0xffff, 0x8002, 0x8007, 0x8009, 0x0005]];
    let topology =
        Topology::infiniband(2).each_device(|index, device| device.ports[0].pkeys = tables[index].clone());
    let rows: &[Row] = &[
        ("NCCL_IB_PKEY_VALUE", "0x8005", None, Agrees),
        ("NCCL_IB_PKEY_VALUE", "5", None, Agrees),
        ("NCCL_IB_PKEY_VALUE", "0x8007", None, Agrees),
        ("NCCL_IB_PKEY_VALUE", "0x7fff", None, Agrees),
        ("NCCL_IB_PKEY_VALUE", "-1", None, Agrees),
        ("NCCL_IB_PKEY_VALUE", "-9", Some("read as -1;"), Agrees),
        ("NCCL_IB_PKEY_VALUE", "0x18005", Some("read as 32773;"), Agrees),
    ];
    compare(&topology, &[("NCCL_IB_PKEY", "1")], rows);
}

#[test]
fn a_spare_port_outside_the_partition_stops_nothing() {
    let topology = Topology::infiniband(3).each_device(|index, device| {
        device.ports[0].pkeys.extend((index != 1).then_some(0x8005));
    });
    let rows: &[Row] = &[
        ("NCCL_IB_PKEY", "1", None, Agrees),
        ("NCCL_IB_PKEY_VALUE", "0x8005", Some("soft1 is not usable"), Agrees),
    ];
    compare(&topology, &[], rows);
}

#[test]
fn nccls_reading_is_taken_where_keels_leaves_nothing() {
    let quoted_gids: &[Row] = &[
        ("NCCL_IB_GID_INDEX", "\"7\"", Some("is ignored"), Agrees),
        ("NCCL_IB_GID_INDEX", "\"1\"", None, Agrees),
    ];
    compare(&roce(&[0]), &[], quoted_gids);
    let rows: &[Row] = &[
        ("NCCL_IB_PKEY", "\"5\"", Some("is ignored"), Agrees),
        ("NCCL_IB_PKEY", "\"2\"", Some("is ignored"), Agrees),
        ("NCCL_IB_PKEY_VALUE", "\"9\"", Some("NCCL_IB_PKEY applies"), Agrees),
        ("NCCL_IB_HCA", "^soft2, soft", Some("read as NCCL reads it"), Agrees),
        ("NCCL_IB_HCA", "^\"soft\"", Some("read as NCCL reads it"), Agrees),
        // These name an entry, so Keel's reading holds.
        ("NCCL_IB_PKEY", "\"1\"", None, Differs(|qp| qp.pkey_index = 1)),
        ("NCCL_IB_PKEY_VALUE", "\"5\"", None, Differs(|qp| qp.pkey_index = 1)),
    ];
    let topology = Topology::infiniband(3).each_device(|_, device| device.ports[0].pkeys.extend([0x8005, 0]));
    compare(&topology, &[], rows);
}
