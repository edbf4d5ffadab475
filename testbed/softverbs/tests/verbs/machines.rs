//! The named machines, and the PCI tree as NCCL reads it.

use std::collections::HashSet;
use std::ffi::c_int;
use std::fs;
use std::path::{Path, PathBuf};

use rdma_sys::ibv_device_attr;
use rdma_sys::ibv_wc_status::{IBV_WC_RETRY_EXC_ERR, IBV_WC_SUCCESS};
use softverbs_control::{LinkLayer, Topology};

use crate::rig::*;

fn read(folder: &Path, file: &str) -> String {
    fs::read_to_string(folder.join(file)).unwrap_or_else(|error| panic!("{folder:?}/{file}: {error}"))
}

/// A function's folder, by the way that NCCL takes.
fn function(rig: &Rig, bus_id: &str) -> PathBuf {
    rig.fabric.sysfs().join(format!("class/pci_bus/{}/../../{bus_id}", &bus_id[..7])).canonicalize().unwrap()
}

fn nic_folder(rig: &Rig, index: usize) -> PathBuf {
    rig.fabric.sysfs().join(format!("class/infiniband/soft{index}/device")).canonicalize().unwrap()
}

/// For each GPU, the NICs under its PCIe switch.
fn nics_by_gpu(rig: &Rig) -> Vec<Vec<usize>> {
    let topology = rig.fabric.topology();
    let nics_beside = |gpu: PathBuf| {
        let switch = gpu.ancestors().nth(2).unwrap();
        (0..topology.devices.len()).filter(|&nic| nic_folder(rig, nic).starts_with(switch)).collect()
    };
    topology.gpus.iter().map(|gpu| nics_beside(function(rig, gpu.bus_id()))).collect()
}

fn attributes(device: usize) -> ibv_device_attr {
    let mut attributes = zeroed::<ibv_device_attr>();
    assert_eq!(verb!(ibv_query_device(End::open(device, 8).context, &raw mut attributes) -> c_int), 0);
    attributes
}

fn write_status(from: usize, to: usize) -> u32 {
    let (a, b) = (End::open(from, 8), End::open(to, 8));
    assert_eq!((a.connect(b.endpoint(), SHORT_RETRIES), b.connect(a.endpoint(), SHORT_RETRIES)), (0, 0));
    a.run(a.write(b.endpoint(), 8))
}

#[test]
fn every_function_of_every_machine_has_what_nccl_reads() {
    let machines = Topology::MACHINES.map(|name| Topology::named(name).unwrap());
    for topology in machines.into_iter().chain([Topology::default()]) {
        let rig = Rig::new(topology);
        let (sysfs, topology) = (rig.fabric.sysfs(), rig.fabric.topology());
        let gpus = topology.gpus.iter().map(|gpu| (function(&rig, gpu.bus_id()), "0x03", gpu.numa_node));
        let nics = topology.devices.iter().enumerate();
        let nics = nics.map(|(index, nic)| (nic_folder(&rig, index), "0x02", nic.numa_node));
        for (endpoint, class, numa_node) in gpus.chain(nics) {
            let chain =
                endpoint.ancestors().take_while(|folder| !folder.parent().unwrap().ends_with("devices"));
            for folder in chain {
                let bus_id = folder.file_name().unwrap().to_str().unwrap();
                assert_eq!(function(&rig, bus_id), folder);
                assert_eq!(sysfs.join("bus/pci/devices").join(bus_id).canonicalize().unwrap(), folder);
                assert!(folder.join("subsystem").canonicalize().unwrap().ends_with("bus/pci"));
                assert!(read(folder, "class").starts_with(if folder == endpoint { class } else { "0x0604" }));
                assert_eq!(read(folder, "numa_node"), format!("{numa_node}\n"));
                assert_eq!(
                    read(folder, "max_link_speed") + &read(folder, "max_link_width"),
                    "32.0 GT/s PCIe\n16\n"
                );
                for id in ["vendor", "device", "subsystem_vendor", "subsystem_device"] {
                    assert_eq!(read(folder, id).len(), "0x15b3\n".len());
                }
            }
            assert!(
                read(&sysfs, &format!("devices/system/node/node{numa_node}/cpumap")).starts_with("ffffffff")
            );
        }
        assert!(sysfs.join("kernel/mm/memory_peers/nv_mem/version").exists());
    }
}

#[test]
fn the_default_machine_has_a_gpu_beside_each_pair_of_nics() {
    let rig = Rig::new(Topology::default());
    let bus_ids: Vec<_> = rig.fabric.topology().gpus.iter().map(|gpu| gpu.bus_id()).collect();
    assert_eq!(bus_ids, ["0000:14:00.0", "0000:24:00.0", "0001:14:00.0", "0001:24:00.0"]);
    assert_eq!(nics_by_gpu(&rig), [[0, 1], [2, 3], [4, 5], [6, 7]]);
}

#[test]
fn hgx_has_one_nic_for_each_gpu_and_a_slow_one_for_none() {
    let rig = Rig::new(Topology::hgx(LinkLayer::InfiniBand));
    assert_eq!(nics_by_gpu(&rig), [[0], [1], [2], [3], [4], [5], [6], [7]]);
    assert_eq!((0..9).map(|nic| attributes(nic).sys_image_guid).collect::<HashSet<_>>().len(), 9);
    assert_eq!(read(&rig.fabric.sysfs(), "class/net/soft8p1/speed"), "25000\n");
    assert_eq!(write_status(0, 7), IBV_WC_SUCCESS);
}

#[test]
fn rails_do_not_meet() {
    let _rig = Rig::new(Topology::rail_only(LinkLayer::InfiniBand));
    assert_eq!([write_status(3, 3), write_status(3, 4)], [IBV_WC_SUCCESS, IBV_WC_RETRY_EXC_ERR]);
}

#[test]
fn the_devices_of_a_card_share_only_the_system_image_guid() {
    for (machine, twin, bus_id) in [("dual-port", 1, "0000:12:00.1"), ("socket-direct", 4, "0001:12:00.0")] {
        let rig = Rig::new(Topology::named(machine).unwrap());
        let [first, second, other] = [0, twin, 2].map(attributes);
        assert!(first.sys_image_guid == second.sys_image_guid && first.node_guid != second.node_guid);
        assert_ne!(first.sys_image_guid, other.sys_image_guid);
        assert!(nic_folder(&rig, 0).ends_with("0000:12:00.0") && nic_folder(&rig, twin).ends_with(bus_id));
    }
    let _rig = Rig::new(Topology::two_port(LinkLayer::Ethernet));
    assert_eq!([0, 8].map(|nic| attributes(nic).phys_port_cnt), [2, 1]);
}

#[test]
fn the_variable_names_a_machine_only_with_the_prefix() {
    let summary = |text| {
        let topology = Topology::decode(text)?;
        Ok::<_, String>((topology.name, topology.devices.len(), topology.devices[0].ports[0].link_layer))
    };
    assert_eq!(summary("hgx"), Ok(("hgx".into(), 8, LinkLayer::InfiniBand)));
    assert_eq!(summary("machine:hgx"), Ok(("machine:hgx".into(), 9, LinkLayer::InfiniBand)));
    let own = "machine:dual-port-roce:job7";
    assert_eq!(summary(own), Ok((own.into(), 17, LinkLayer::Ethernet)));
    assert!(summary("machine:dgx").unwrap_err().contains("rail-only"));
}

#[test]
fn json_without_gpus_and_guids_decodes() {
    let json = Topology::roce(2).encode();
    let old = json.replace(r#","gpus":[]"#, "").replace(r#""sys_image_guid":null,"#, "");
    assert!(!old.contains("gpus") && !old.contains("guid"));
    assert_eq!(Topology::decode(&old).unwrap().encode(), json);
}
