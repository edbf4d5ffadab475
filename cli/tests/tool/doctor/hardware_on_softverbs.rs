//! What Soft-RoCE cannot show: InfiniBand, bonds, limits of devices, GPUs and the PCI tree.

use softverbs_control::{Gid, GidType, LinkLayer, Loss, PeerMemory, Port, Presence, Speed, Topology};

use super::{Host, PLUGIN, stub};

const SWITCH: &str = "devices/pci0000:00/0000:00:01.0/0000:10:00.0";

#[test]
fn a_healthy_host_passes_with_a_transfer_on_each_port() {
    let topology =
        Topology::infiniband(9).device(0, |device| device.ports.push(Port::new(LinkLayer::InfiniBand)));
    let report = Host::on(topology).doctor(&[]);
    report.is_healthy().count(10, "ok", "loopback", &["verified, through the plugin's file"]);
    report.has("ok", "loopback", &["soft0_p2"]).has(
        "ok",
        "ports",
        &["soft8: InfiniBand, 400 Gbit/s, MTU 4096, LID"],
    );
    assert!(report.0["plugin"].as_str().unwrap().ends_with(PLUGIN) && report.0["version"] == 1);
}

#[test]
fn a_nic_that_moves_no_data_is_not_rescued_by_its_neighbour() {
    let host = Host::on(Topology::roce(2));
    host.fabric().link("soft1").lose_towards(host.fabric().link("soft1"), Loss::Data);
    let words = ["soft1 moves no data", "no acknowledgement", "-> UDP 4791"];
    host.doctor(&[]).fails("loopback", &words).has("ok", "loopback", &["soft0"]);
}

#[test]
fn a_crash_or_a_hang_becomes_a_finding() {
    let mut host = Host::simple();
    host.link(format!("lib/{PLUGIN}"), stub());
    host.set("STUB_NAME", "keel").set("STUB_ON_INIT", "crash");
    host.doctor(&[]).fails("loopback", &["soft0", "crashed with SIGABRT", "last words", "-> dmesg"]);
    host.set("STUB_ON_INIT", "hang").doctor(&["--timeout", "3"]).fails("loopback", &["soft0", "it hung"]);

    let mut host = Host::simple();
    host.set("NCCL_IBVERBS_LIB", stub()).set("STUB_ON_LOAD", "crash");
    host.doctor(&[]).fails("verbs", &["crashed", "-> ibv_devinfo"]).has("ok", "plugin", &["takes Keel"]);
}

#[test]
fn a_wrong_path_to_libibverbs_fails_only_if_the_systems_is_missing_too() {
    let words = ["cannot load libibverbs", "/nonexistent", "-> NCCL_IBVERBS_LIB"];
    let mut host = Host::simple();
    host.link("lib/libibverbs.so.1", &softverbs_control::library_path());
    let report = host.set("NCCL_IBVERBS_LIB", "/nonexistent/libibverbs.so").doctor(&[]);
    report.warns("verbs", &words).has("ok", "verbs", &["softverbs"]).has("ok", "loopback", &[]);
    host.write("lib/libibverbs.so.1", "");
    host.write("lib/libibverbs.so", "");
    host.doctor(&[])
        .fails("verbs", &["cannot load libibverbs", "-> install rdma-core"])
        .has("warning", "verbs", &words);
}

#[test]
fn each_port_is_judged_by_the_pinned_gid_and_the_partition_key() {
    let mut host = Host::on(Topology::roce(2).port(0, |port| port.pkeys.push(0x8005)));
    host.set("NCCL_IB_GID_INDEX", "0").doctor(&[]).count(2, "warning", "ports", &["no router forwards"]);
    let report = host.unset("NCCL_IB_GID_INDEX").set("NCCL_IB_PKEY_VALUE", "0x8005").doctor(&[]);
    report.has("warning", "ports", &["soft1", "partition table", "-> subnet manager"]).has(
        "ok",
        "loopback",
        &["soft0"],
    );
}

#[test]
fn too_many_planes_are_a_warning() {
    let list: Vec<_> = (0..13).map(|nic| format!("soft{nic}:1:0:{nic}")).collect();
    let mut host = Host::on(Topology::infiniband(13));
    host.set("NCCL_IB_HCA", format!("={}", list.join(",")))
        .doctor(&[])
        .warns("devices", &["too many planes"]);
}

#[test]
fn a_lost_device_is_a_warning_while_another_works() {
    let topology = Topology::infiniband(4)
        .device(0, |device| device.presence = Presence::Forbidden)
        .device(1, |device| device.presence = Presence::Unlisted)
        .port(2, |port| port.active = false);
    let mut host = Host::on(topology);
    let (forbidden, unlisted) =
        (["soft0: no permission", "-> read and write"], ["soft1", "-> modprobe ib_uverbs"]);
    let report = host.doctor(&[]);
    report
        .warns("devices", &forbidden)
        .warns("devices", &unlisted)
        .warns("ports", &["soft2", "-> subnet manager"]);
    let report = host.set("NCCL_IB_HCA", "^soft3").doctor(&[]);
    report
        .fails("devices", &forbidden)
        .fails("devices", &unlisted)
        .fails("devices", &["soft2:1", "-> subnet manager"]);
}

#[test]
fn nccl_ib_hca_that_matches_nothing_or_too_much() {
    let names = ["mlx5_0", "mlx5_1", "mlx5_10"];
    let mut host = Host::on(Topology::infiniband(3).each_device(|at, device| device.name = names[at].into()));
    let mut with = |list: &str| host.set("NCCL_IB_HCA", list).doctor(&[]);
    with("=mlx5_1").is_healthy().has("ok", "loopback", &[]).has(
        "note",
        "devices",
        &["mlx5_0:1, mlx5_10:1: excluded"],
    );
    with("mlx5_1").warns("devices", &["also matches mlx5_10", "-> start the list with ="]);
    with("^=mlx5_0,^=mlx5_1").warns("devices", &["\"^=mlx5_1\" matches nothing", "-> once"]);
    with("mlx5_0,mlx4_0").warns("devices", &["\"mlx4_0\" matches nothing", "-> remove that entry"]);
    with("mlx4").fails("devices", &["excluded by NCCL_IB_HCA", "-> unset it"]);
}

#[test]
fn low_limits_of_a_device() {
    let with =
        |edit: fn(&mut softverbs_control::Device)| Host::on(Topology::roce(1).device(0, edit)).doctor(&[]);
    with(|device| device.max_qp = 64)
        .warns("devices", &["64 QPs", "64 connections", "-> NCCL_MAX_NCHANNELS"]);
    with(|device| device.max_cq = 3).fails("devices", &["3 CQs", "-> firmware"]);
    with(|device| device.max_qp_wr = 6)
        .fails("loopback", &["hold only 6 requests", "-> NCCL_IB_QPS_PER_CONNECTION"]);
}

#[test]
fn ports_that_differ() {
    let with = |edit: fn(&mut Port)| Host::on(Topology::roce(2).port(1, edit)).doctor(&[]);
    with(|port| port.link_layer = LinkLayer::InfiniBand)
        .warns("ports", &["InfiniBand on soft1; RoCE on soft0", "-> NCCL_IB_HCA"])
        .count(2, "ok", "loopback", &[]);
    with(|port| port.speed = Speed::Edr)
        .warns("ports", &["100 Gbit/s on soft1; 400 Gbit/s on soft0", "-> cable"]);
}

#[test]
fn a_nic_with_no_standby_or_only_slower_ones() {
    let mut host = Host::on(Topology::hgx(LinkLayer::InfiniBand));
    let mut with = |list: &str| host.set("NCCL_IB_HCA", list).doctor(&[]);
    with("soft0").warns("standbys", &["soft0 has no standby", "-> NCCL_IB_HCA"]);
    with("soft0,soft7").has("ok", "standbys", &[]).count(0, "warning", "standbys", &[]);
    with("soft0,soft8").warns("standbys", &["soft0 has only slower standbys"]);
}

#[test]
fn a_topology_file_that_cannot_be_read() {
    let mut host = Host::simple();
    let file = host.write("topo.xml", "<system version=\"1\">");
    host.set("NCCL_TOPO_FILE", file).doctor(&[]).warns("devices", &["topo.xml", "ends inside", "-> correct"]);
}

#[test]
fn a_switch_that_drops_large_packets() {
    let host = Host::simple();
    host.fabric().link("soft0").set_switch_mtu(1024);
    host.doctor(&[]).warns("loopback", &["an MTU of 1024", "a switch", "-> the same MTU"]);
}

#[test]
fn a_bond_is_reported_with_its_sum() {
    let topology = Topology::roce(1).port(0, |port| port.bond_members = vec!["eth0".into(), "eth1".into()]);
    Host::on(topology).doctor(&[]).is_healthy().has("ok", "ports", &["800 Gbit/s over a bond of 2 links"]);
}

#[test]
fn a_port_with_no_ip_address_gets_a_warning() {
    let host = Host::simple();
    [2, 3].into_iter().for_each(|index| host.fabric().link("soft0").set_gid(index, None));
    host.doctor(&[]).warns("ports", &["only a link-local address", "-> an IP address"]);
}

#[test]
fn addresses_that_may_not_carry_roce_get_a_warning_until_a_setting_chooses() {
    let with = |addresses: &[[u8; 4]]| {
        let gids = addresses.iter().map(|&address| Some(Gid::ipv4(address, GidType::RoceV2)));
        Host::on(Topology::roce(1).port(0, |port| port.gids = gids.collect()))
    };
    with(&[[169, 254, 0, 1]]).doctor(&[]).warns("ports", &["only a link-local address"]);
    let mut host = with(&[[169, 254, 0, 1], [192, 168, 0, 1], [10, 0, 0, 1]]);
    let listed = "192.168.0.1 on soft0p1, 10.0.0.1 on soft0p1, 169.254.0.1 on soft0p1";
    host.doctor(&[]).warns("ports", &["several subnets", listed, "-> NCCL_IB_ADDR_RANGE"]);
    host.set("NCCL_IB_ADDR_RANGE", "10.0.0.0/8").doctor(&[]).is_healthy();
}

#[test]
fn an_interface_that_answers_arp_for_another_gets_a_warning() {
    let host = Host::on(Topology::roce(2));
    let answer = |answers| host.fabric().link("soft1").answer_arp_for(host.fabric().link("soft0"), answers);
    answer(true);
    host.doctor(&[]).warns("ports", &["soft0 may lose its RoCE", "soft1p1 shares", "ARP", "-> arp_ignore=1"]);
    answer(false);
    host.doctor(&[]).is_healthy();
}

#[test]
fn a_low_memlock_limit_that_the_driver_ignores_passes() {
    let report = Host::simple().doctor_after(&["env"], r#"ulimit -l 64; exec "$@""#, &[]);
    report.is_healthy().has("ok", "memlock", &["64.0 KiB"]);
}

#[test]
fn a_socket_interface_that_does_not_exist_fails_and_the_transfer_still_runs() {
    let report = Host::simple().set("NCCL_SOCKET_IFNAME", "=nonesuch0").doctor(&[]);
    report.fails("sockets", &["no running interface", "lo", "-> NCCL_SOCKET_IFNAME"]).has(
        "ok",
        "loopback",
        &[],
    );
}

/// One NIC, and a GPU under the same PCIe switch.
fn with_gpu(vendor: &str, peer_memory: PeerMemory, dma_buf: bool) -> Host {
    let host =
        Host::on(Topology::roce(1).peer_memory(peer_memory).device(0, |device| device.dma_buf = dma_buf));
    let gpu = host.fabric().sysfs().join(SWITCH).join("0000:11:05.0/0000:17:00.0");
    host.write(gpu.join("vendor"), vendor);
    host.write(gpu.join("class"), "0x030200\n");
    host.link(host.fabric().sysfs().join("bus/pci/devices/0000:17:00.0"), &gpu);
    host
}

#[test]
fn a_gpu_with_and_without_gpudirect() {
    Host::simple().doctor(&[]).has("note", "gpudirect", &["no GPU"]);
    with_gpu("0x10de", PeerMemory::Nvidia, false).doctor(&[]).is_healthy().has(
        "ok",
        "gpudirect",
        &["peer-memory"],
    );
    let words = ["soft0 cannot reach GPU memory", "-> modprobe nvidia-peermem"];
    with_gpu("0x10de", PeerMemory::None, false).doctor(&[]).warns("gpudirect", &words);

    let mut host = with_gpu("0x10de", PeerMemory::None, true);
    host.doctor(&[]).is_healthy().has("ok", "gpudirect", &["1 GPU", "dma-buf"]);
    host.write(host.fabric().sysfs().join("module/nvidia/taint"), "POE\n");
    host.doctor(&[]).warns("gpudirect", &["proprietary", "-> open kernel module"]);
    host.set("NCCL_DMABUF_ENABLE", "0").doctor(&[]).warns("gpudirect", &["-> NCCL_DMABUF_ENABLE=1"]);

    let mut host = with_gpu("0x1002", PeerMemory::None, true);
    host.doctor(&["--rccl"]).has("warning", "gpudirect", &["-> NCCL_DMABUF_ENABLE=1"]);
    host.set("NCCL_DMABUF_ENABLE", "1").doctor(&["--rccl"]).has("ok", "gpudirect", &["dma-buf"]);
}

#[test]
fn acs_and_the_iommu_are_read_where_they_can_be() {
    let host = with_gpu("0x10de", PeerMemory::Nvidia, true);
    let switch = host.fabric().sysfs().join(SWITCH);
    // Error reporting comes first and points to ACS, whose control register is its seventh byte.
    let space = |control: u8| {
        let mut space = vec![0; 4096];
        space[0x100..0x104].copy_from_slice(&0x1481_0001_u32.to_le_bytes());
        space[0x148..0x150].copy_from_slice(&[0x0d, 0, 1, 0, 0x5f, 0, control, 0]);
        space
    };
    host.write(switch.with_file_name("config"), space(0x1d));
    host.write(switch.join("config"), [0; 4096]);
    host.write(switch.join("0000:11:05.0/config"), space(0));
    host.write(switch.join("0000:11:00.0/0000:12:00.0/iommu_group/type"), "identity\n");
    host.doctor(&[]).is_healthy();
    host.write(switch.join("0000:11:05.0/config"), &space(0x1d)[..64]);
    host.doctor(&[]).is_healthy().has("note", "gpudirect", &["ACS", "-> as root"]);
    host.write(switch.join("0000:11:05.0/config"), space(0x1d));
    host.write(switch.join("0000:11:00.0/0000:12:00.0/iommu_group/type"), "DMA-FQ\n");
    let report = host.doctor(&[]);
    report.warns("gpudirect", &["ACS is on at 0000:11:05.0, so", "-> setpci"]);
    report.warns("gpudirect", &["IOMMU", "0000:12:00.0", "-> iommu=pt"]);
}
