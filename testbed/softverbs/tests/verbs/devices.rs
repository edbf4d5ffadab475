//! What devices report, through verbs and through sysfs.

use std::ffi::{CString, c_int};
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use libc::{EACCES, EINVAL, ENODATA, ENOMEM, EOPNOTSUPP};
use rdma_sys::{ibv_context, ibv_ece, ibv_gid_entry, verbs_context};
use softverbs_control::{Gid, GidType, LinkLayer, PeerMemory, Port, Presence, Speed, Topology, library_path};

use crate::rig::*;

#[test]
fn symbols_have_the_versions_that_nccl_asks_for() {
    let _rig = Rig::infiniband();
    let path = CString::new(library_path().into_os_string().into_vec()).unwrap();
    for (name, version) in [
        (c"ibv_reg_mr", c"IBVERBS_1.1"),
        (c"ibv_reg_mr_iova2", c"IBVERBS_1.8"),
        (c"ibv_set_ece", c"IBVERBS_1.10"),
        (c"_ibv_query_gid_table", c"IBVERBS_1.11"),
        (c"ibv_reg_dmabuf_mr", c"IBVERBS_1.12"),
        (c"ibv_query_port_speed", c"IBVERBS_1.16"),
    ] {
        // SAFETY: all three are C strings.
        let symbol = unsafe {
            libc::dlvsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW), name.as_ptr(), version.as_ptr())
        };
        assert!(!symbol.is_null(), "{name:?}");
    }
}

#[test]
fn the_default_devices_share_pcie_switches_in_pairs() {
    let rig = Rig::new(Topology::default());
    let pci = |(_, device): &(_, *mut rdma_sys::ibv_device)| {
        PathBuf::from(text(peek(*device).ibdev_path.as_ptr())).join("device").canonicalize().unwrap()
    };
    let paths: Vec<_> = devices().iter().map(pci).collect();
    let switch = |index: usize| paths[index].ancestors().nth(2).unwrap();
    assert!(paths.len() == 8 && paths[0] != paths[1] && switch(0) == switch(1) && switch(1) != switch(2));
    assert_eq!(fs::read_to_string(paths[7].join("numa_node")).unwrap(), "1\n");
    assert!(rig.fabric.sysfs().join("module/nvidia_peermem/version").exists());
}

#[test]
fn a_bond_with_holes_in_its_gid_table() {
    let rig = Rig::new(Topology::roce(1).peer_memory(PeerMemory::Amd).port(0, |port| {
        port.gids = vec![None, Some(Gid::ipv4([10, 1, 1, 1], GidType::RoceV2))];
        port.netdev = Some("bond0".into());
        port.bond_members = vec!["eth0".into(), "eth1".into()];
    }));
    let read = |path| fs::read_to_string(rig.fabric.sysfs().join(path)).unwrap();
    assert_eq!(read("class/infiniband/soft0/ports/1/gid_attrs/types/1"), "RoCE v2\n");
    assert_eq!(read("class/infiniband/soft0/ports/1/gid_attrs/ndevs/1"), "bond0\n");
    assert_eq!(read("class/net/bond0/bonding/slaves"), "eth0 eth1\n");
    assert_eq!(read("kernel/mm/memory_peers/amdkfd/version"), "1.0\n");
    let (end, mut entry, len) = (End::open(0, 8), zeroed::<ibv_gid_entry>(), size_of::<ibv_gid_entry>());
    let results =
        [0, 1].map(|index| verb!(_ibv_query_gid_ex(end.context, 1, index, &raw mut entry, 0, len) -> c_int));
    assert_eq!((results, entry.gid_type), ([ENODATA, 0], 2));
}

#[test]
fn the_gid_table_lists_all_ports_without_their_holes() {
    let rig =
        Rig::new(Topology::roce(1).device(0, |device| device.ports.push(Port::new(LinkLayer::InfiniBand))));
    rig.fabric.link("soft0").set_gid(1, None);
    // A later libibverbs may have longer entries.
    let (end, mut table) = (End::open(0, 8), zeroed::<[[ibv_gid_entry; 2]; 5]>());
    let size = size_of_val(&table[0]);
    let mut query = |room: usize, flags: u32, size: usize| verb!(_ibv_query_gid_table(end.context, table.as_mut_ptr(), room, flags, size) -> isize);
    assert_eq!([query(3, 0, size), query(5, 1, size), query(5, 0, 16)], [-EINVAL as isize; 3]);
    assert_eq!(query(5, 0, size), 4);
    let found = table.map(|[entry, _]| (entry.port_num, entry.gid_index, entry.gid_type));
    assert_eq!(found, [(1, 0, 1), (1, 2, 1), (1, 3, 2), (2, 0, 0), (0, 0, 0)]);
}

#[test]
fn xdr_shows_in_the_extended_queries() {
    let _rig = Rig::new(Topology::infiniband(1).port(0, |port| port.speed = Speed::Xdr));
    let (end, mut words, mut speed) = (End::open(0, 8), [0u32; 14], 0u64);
    assert_eq!(peek(end.context).abi_compat as usize, usize::MAX);
    let extended = end.context.wrapping_byte_sub(std::mem::offset_of!(verbs_context, context));
    // SAFETY: the buffer has the 56 bytes that are asked for.
    unsafe {
        peek(extended.cast::<verbs_context>()).query_port.unwrap()(
            end.context,
            1,
            words.as_mut_ptr().cast(),
            56,
        )
    };
    verb!(ibv_query_port_speed(end.context, 1, &raw mut speed) -> c_int);
    assert_eq!((words[13], end.port().active_speed, speed), (256, 128, 8000));
}

#[test]
fn devices_can_be_unlisted_or_forbidden() {
    let presence = [Presence::Unlisted, Presence::Forbidden];
    let rig =
        Rig::new(Topology::infiniband(2).each_device(|index, device| device.presence = presence[index]));
    let [(name, device)] = &devices()[..] else { panic!("one device is listed") };
    assert!(name == "soft1" && rig.fabric.sysfs().join("class/infiniband/soft0").exists());
    assert_eq!((verb!(ibv_open_device(*device) -> *mut ibv_context).is_null(), errno()), (true, EACCES));
}

#[test]
fn caps_are_enforced() {
    let _rig = Rig::new(Topology::infiniband(1).device(0, |device| {
        (device.max_qp, device.max_qp_wr, device.max_cqe, device.max_inline) = (1, DEPTH, 2 * DEPTH, 64);
    }));
    let end = End::open(0, 8);
    assert_eq!((end.create_cq(2 * DEPTH + 1).is_null(), errno()), (true, EINVAL));
    for (depth, inline, expected) in [(DEPTH + 1, 0, EINVAL), (1, 65, EINVAL), (1, 0, ENOMEM)] {
        assert_eq!((end.create_qp(depth, inline).is_null(), errno()), (true, expected));
    }
}

#[test]
fn attributes_and_ece_can_be_inspected() {
    let rig = Rig::new(Topology::roce(2).device(0, |device| device.ece = false));
    let ((a, b), mut ece) = (pair(SHORT_RETRIES), zeroed::<ibv_ece>());
    assert_eq!([a, b].map(|end| verb!(ibv_query_ece(end.qp, &raw mut ece) -> c_int)), [EOPNOTSUPP, 0]);
    assert_eq!(verb!(ibv_set_ece(b.qp, &raw mut ece) -> c_int), 0);
    let qps = rig.softverbs.qps();
    let [.., first, second] = &qps[..] else { panic!("two QPs are live") };
    assert_eq!((first.timeout, first.service_level, first.gid_index, first.mtu), (8, 5, 3, 4096));
    assert_eq!((first.dest_qp_num, first.ece, second.ece), (second.qp_num, None, Some(ece.options)));
}
