//! What a job gives up with Keel, and the releases that drop errors: told where it applies, and only there.

use softverbs_control::Topology;

use super::Host;

/// Whether exactly one warning has the words. Nothing here may fail a host.
#[track_caller]
fn is_warned(host: &Host, options: [&str; 2], check: &str, words: &[&str]) -> bool {
    let report = host.doctor(&options);
    let count = report.count(0, "failure", "", &[]).matching("warning", check, words);
    report.count(count.min(1), "warning", check, &[]);
    count == 1
}

/// A NIC of each PCI vendor, and Keel under both its names.
fn with_nics(vendors: &[&str]) -> Host {
    let host = Host::on(Topology::roce(vendors.len()));
    for (index, vendor) in vendors.iter().enumerate() {
        host.write(host.fabric().sysfs().join(format!("class/infiniband/soft{index}/device/vendor")), vendor);
    }
    host.link("lib/librccl-net-keel.so", &super::built_plugin());
    host
}

#[test]
fn the_releases_that_drop_errors_are_told_to_exit_on_one() {
    let mut host = Host::simple();
    let is_told = |host: &Host, release| {
        is_warned(host, ["--nccl", release], "nccl", &["hangs", "-> NCCL_KEEL_EXIT_ON_ERROR=1"])
    };
    assert_eq!(
        ["2.25.1", "2.26.2", "2.27", "2.28.3"].map(|release| is_told(&host, release)),
        [false, true, true, false]
    );
    assert!(is_told(host.set("NCCL_KEEL_EXIT_ON_ERROR", "0"), "2.27.7"));
    assert!(!is_told(host.set("NCCL_KEEL_EXIT_ON_ERROR", "1"), "2.27.7"));
}

#[test]
fn gin_and_rma_are_lost_or_bypass_keel_by_release() {
    let mut host = Host::simple();
    let is_lost =
        |host: &Host, release, what| is_warned(host, ["--nccl", release], "features", &[what, "-> 2.29.7"]);
    assert!(!is_lost(&host, "2.28.3", "GIN"));
    assert!(is_lost(&host, "2.28.7", "GIN only") && is_lost(&host, "2.29.3", "GIN and RMA only"));
    let bypass = ["GIN and RMA traffic bypasses Keel"];
    host.doctor(&["--nccl", "2.29.7"]).has("note", "features", &bypass).count(0, "warning", "features", &[]);
    host.set("NCCL_GIN_TYPE", "3").doctor(&["--nccl", "2.32.3"]).warns("features", &bypass);
    for (variable, value) in [("NCCL_GIN_ENABLE", "0"), ("NCCL_IB_DISABLE", "1")] {
        assert!(!is_lost(host.set(variable, value), "2.29.3", "GIN"));
        host.doctor(&["--nccl", "2.32.3"]).is_healthy().count(0, "note", "features", &[]);
        host.unset(variable);
    }
}

#[test]
fn sharp_is_lost_if_it_is_asked_for() {
    let mut host = Host::on(Topology::infiniband(1));
    for (value, is_lost) in [("", false), ("0", false), ("1", true)] {
        host.set("NCCL_COLLNET_ENABLE", value);
        assert_eq!(is_warned(&host, ["--nccl", "2.30.7"], "features", &["SHARP"]), is_lost, "{value}");
    }
}

#[test]
fn data_direct_is_lost_where_libmlx5_does_not_offer_it() {
    let mut host = with_nics(&["0x15b3", "0x14e4"]);
    let is_lost = |host: &Host, options| is_warned(host, options, "features", &["data-direct"]);
    let newest = ["--nccl", "2.32.3"];
    assert!(!is_lost(&host, newest));
    let function = host.fabric().sysfs().join("bus/pci/devices/0008:03:00.0");
    host.write(function.join("vendor"), "0x15b3\n");
    host.write(function.join("device"), "0x2100\n");
    assert!(is_lost(&host, newest) && is_lost(&host, ["--nccl", "2.27.3"]));
    assert!(!is_lost(&host, ["--nccl", "2.26.6"]) && !is_lost(&host, ["--rccl", "2.30"]));
    assert!(!is_lost(host.set("NCCL_IB_HCA", "soft1"), newest));
    assert!(!is_lost(host.unset("NCCL_IB_HCA").set("NCCL_IB_DATA_DIRECT", "0"), newest));
}

#[test]
fn data_direct_memory_that_no_standby_can_register_is_warned_of() {
    for standby_has_dma_buf in [true, false] {
        let topology = Topology::infiniband(2).with_data_direct();
        let host = Host::on(topology.device(1, |standby| standby.dma_buf = standby_has_dma_buf));
        host.link("lib/libmlx5.so.1", &softverbs_control::library_path());
        let is_stuck = is_warned(&host, ["--nccl", "2.32.3"], "features", &["cannot move from soft0_dma"]);
        assert_eq!(is_stuck, !standby_has_dma_buf);
    }
}

#[test]
fn the_ainic_transport_is_lost_where_rccl_would_take_it() {
    let mut host = with_nics(&["0x1dd8", "0x1dd8", "0x15b3"]);
    let is_lost = |host: &Host, options| is_warned(host, options, "features", &["AINIC"]);
    let rccl = ["--rccl", "2.27.7"];
    assert!(is_lost(&host, rccl));
    assert!(!is_lost(&host, ["--rccl", "2.22.3"]) && !is_lost(&host, ["--nccl", "2.27.7"]));
    assert!(!is_lost(host.set("NCCL_IB_HCA", "^soft0"), rccl));
    assert!(is_lost(host.set("RCCL_AINIC_ROCE", "1"), rccl));
    assert!(!is_lost(host.set("NCCL_IB_HCA", "soft2"), rccl));
    assert!(!is_lost(host.unset("NCCL_IB_HCA").set("RCCL_AINIC_ROCE", "0"), rccl));
}
