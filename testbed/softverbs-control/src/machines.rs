//! Named machines: the hosts that jobs run on, as topologies.

use crate::topology::path_below_switch;
use crate::topology::{Device, Gpu, LinkLayer, Port, Speed, Topology};

const GPUS: usize = 8;
const GPUS_PER_NUMA_NODE: usize = 4;
/// Apart from every rail.
const FRONT_END_SWITCH: u8 = GPUS as u8;

impl Topology {
    /// The names that [`Self::named`] takes. Each is InfiniBand, and RoCE with `-roce` appended.
    pub const MACHINES: [&str; 5] = ["hgx", "rail-only", "dual-port", "socket-direct", "two-port"];

    /// One of [`Self::MACHINES`].
    pub fn named(name: &str) -> Option<Self> {
        let (machine, link_layer) = match name.strip_suffix("-roce") {
            Some(machine) => (machine, LinkLayer::Ethernet),
            None => (name, LinkLayer::InfiniBand),
        };
        match machine {
            "hgx" => Some(Self::hgx(link_layer)),
            "rail-only" => Some(Self::rail_only(link_layer)),
            "dual-port" => Some(Self::dual_port(link_layer)),
            "socket-direct" => Some(Self::socket_direct(link_layer)),
            "two-port" => Some(Self::two_port(link_layer)),
            _ => None,
        }
    }

    /// Eight GPUs on two NUMA nodes, each alone with a 400 Gb/s NIC under its PCIe switch: `soft0` to
    /// `soft7`. `soft8` is a 25 Gb/s RoCE front-end NIC on a network of its own.
    pub fn hgx(link_layer: LinkLayer) -> Self {
        Self::eight_gpus((0..GPUS).map(|gpu| nic_beside(gpu, gpu, link_layer)).collect())
    }

    /// As [`Self::hgx`], but a NIC reaches only its namesake on another host.
    pub fn rail_only(link_layer: LinkLayer) -> Self {
        Self::hgx(link_layer).rails(GPUS + 1)
    }

    /// As [`Self::hgx`], with dual-port cards as mlx5 shows them. A card is two PCI functions, each a device of
    /// 200 Gb/s: `soft0` and `soft1` are the first. The front-end NIC is `soft16`.
    pub fn dual_port(link_layer: LinkLayer) -> Self {
        let function = |index: usize| {
            let mut device = nic_beside(index / 2, index, link_layer);
            device.pci_path = device.pci_path.map(|path| format!("{}{}", &path[..path.len() - 1], index % 2));
            device.ports[0].lanes = 2;
            device
        };
        let host = Self::eight_gpus((0..2 * GPUS).map(function).collect());
        (0..GPUS).fold(host, |host, card| host.card(&[2 * card, 2 * card + 1]))
    }

    /// As [`Self::hgx`], but four cards each have one port behind two PCIe endpoints, one on each NUMA node:
    /// `soft0` and `soft4` are the first. Link faults still treat each endpoint as a port of its own.
    pub fn socket_direct(link_layer: LinkLayer) -> Self {
        let host = Self::hgx(link_layer);
        (0..GPUS_PER_NUMA_NODE).fold(host, |host, card| host.card(&[card, card + GPUS_PER_NUMA_NODE]))
    }

    /// As [`Self::hgx`], but `soft0` to `soft7` each have two ports of 200 Gb/s, as mlx4 shows a card.
    pub fn two_port(link_layer: LinkLayer) -> Self {
        let ports = vec![Port { lanes: 2, ..Port::new(link_layer) }; 2];
        let nic = |gpu| Device { ports: ports.clone(), ..nic_beside(gpu, gpu, link_layer) };
        Self::eight_gpus((0..GPUS).map(nic).collect())
    }

    fn eight_gpus(mut devices: Vec<Device>) -> Self {
        devices.push(front_end_nic(devices.len()));
        let gpu = |index| Gpu::below_switch(index / GPUS_PER_NUMA_NODE, index % GPUS_PER_NUMA_NODE);
        let mut host = Self::default();
        (host.devices, host.gpus) = (devices, (0..GPUS).map(gpu).collect());
        host
    }
}

fn nic_beside(gpu: usize, index: usize, link_layer: LinkLayer) -> Device {
    let (root, switch) = (gpu / GPUS_PER_NUMA_NODE, gpu % GPUS_PER_NUMA_NODE);
    Device {
        pci_path: Some(path_below_switch(root, switch, 0)),
        numa_node: root as i32,
        ..Device::new(index, link_layer)
    }
}

/// It hangs on a root port, and is last in PCI order.
fn front_end_nic(index: usize) -> Device {
    let ethernet = LinkLayer::Ethernet;
    Device {
        ports: vec![Port { speed: Speed::Edr, lanes: 1, switch: FRONT_END_SWITCH, ..Port::new(ethernet) }],
        pci_path: Some("pci0001:00/0001:00:0e.0/0001:e0:00.0".into()),
        numa_node: 1,
        ..Device::new(index, ethernet)
    }
}
