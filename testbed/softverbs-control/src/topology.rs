//! The description of a fabric, as it travels in an environment variable.

use std::net::{Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use crate::links::{MAX_BOND_MEMBERS, MAX_LEAVES, MAX_PCIE_LINKS, MAX_SPINES};

pub const MAX_PORTS: usize = 128;
pub const GID_TABLE_LEN: usize = 32;
/// Holds a [`Topology`] as JSON, or `machine:MACHINE[:NAME]`, or only a name for a fabric of the default devices.
pub const FABRIC_VARIABLE: &str = "SOFTVERBS_FABRIC";
const FORMAT_VERSION: u32 = 1;
/// The range of the GUIDs that [`Topology::card`] gives, apart from every node GUID.
const CARD_GUIDS: u64 = 0x0200_5eca_0000_0000;

/// Every device of a fabric. All processes on the fabric see all of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Topology {
    version: u32,
    /// Processes meet only if their whole topologies, names included, are equal.
    pub name: String,
    pub devices: Vec<Device>,
    pub peer_memory: PeerMemory,
    /// They show in sysfs. GPU memory can be allocated without any.
    #[serde(default)]
    pub gpus: Vec<Gpu>,
    /// As on AMD's GPUs, a read does not flush what was written with relaxed ordering, unless a strictly ordered write
    /// to GPU memory waits for the same read.
    #[serde(default)]
    pub reads_pass_relaxed_writes: bool,
    /// Traffic between ports of different leaves crosses one of these. With none, leaves play no part.
    #[serde(default)]
    pub spines: u8,
    /// Draws the switches' hash and the packets that are lost, and with spines the QP numbers.
    #[serde(default)]
    pub seed: u64,
}

/// A GPU's place in the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    /// The PCI chain below `devices/`, ending in the bus id.
    pub pci_path: String,
    pub numa_node: i32,
}

/// The driver that lets `ibv_reg_mr` pin GPU memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum PeerMemory {
    None,
    Nvidia,
    Amd,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    pub name: String,
    pub ports: Vec<Port>,
    /// The PCI chain below `devices/`, ending in the bus id. `None` makes a virtual device.
    pub pci_path: Option<String>,
    pub numa_node: i32,
    /// As with PCIe ACS or an IOMMU, it cannot reach a GPU beyond its switch, though it registers its memory.
    #[serde(default)]
    pub is_isolated: bool,
    /// The devices of one card have the same. By default it is the node GUID, which no other device has.
    #[serde(default)]
    pub sys_image_guid: Option<u64>,
    pub presence: Presence,
    /// The three object limits count per process.
    pub max_qp: u32,
    pub max_cq: u32,
    pub max_mr: u32,
    pub max_qp_wr: u32,
    pub max_cqe: u32,
    pub max_msg_sz: u32,
    pub max_inline: u32,
    pub ece: bool,
    pub dma_buf: bool,
    /// The PCI chain of its mlx5 data-direct function.
    #[serde(default)]
    pub data_direct: Option<String>,
    /// Its driver has no peer-memory interface, so `ibv_reg_mr` gives `EFAULT` for GPU memory.
    #[serde(default)]
    pub lacks_peer_memory: bool,
    /// Whether the context is a `verbs_context`, which alone reports XDR in `active_speed_ex`.
    pub extended_context: bool,
    /// Whether `ibv_query_port_speed` answers.
    pub port_speed_verb: bool,
    /// A QP that stops flushes only its first receive at once. The others complete as it is destroyed, and stay in
    /// the CQ. Its number is never used again.
    #[serde(default)]
    pub flushes_late: bool,
    /// A completion has nonsense in `byte_len`, and in each field that its status and opcode leave undefined.
    #[serde(default)]
    pub garbles_completions: bool,
    /// Its QPs behave as if they had no flow label.
    #[serde(default)]
    pub ignores_flow_label: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Presence {
    Usable,
    /// Listed, but opening it fails with `EACCES`.
    Forbidden,
    /// In sysfs only, as when its provider is not installed.
    Unlisted,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Port {
    pub link_layer: LinkLayer,
    pub speed: Speed,
    /// 1, 2, 4, 8 or 12.
    pub lanes: u8,
    /// 256, 512, 1024, 2048 or 4096.
    pub mtu: u32,
    pub active: bool,
    /// Ports reach each other only on the same switch.
    pub switch: u8,
    /// See [`Topology::spines`].
    #[serde(default)]
    pub leaf: u8,
    /// Ports with the same number share one limit: see [`crate::Fabric::set_pcie_rate`].
    #[serde(default)]
    pub pcie_link: u8,
    /// `None` entries are holes. An empty table stands for the usual one of the link layer.
    pub gids: Vec<Option<Gid>>,
    pub pkeys: Vec<u16>,
    /// The Ethernet interface; by default `DEVICEpPORT`.
    pub netdev: Option<String>,
    /// Makes the interface a bond of these, each of the port's speed.
    pub bond_members: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum LinkLayer {
    InfiniBand = 1,
    Ethernet = 2,
}

/// The speed of a lane, numbered as in `active_speed_ex`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Speed {
    Sdr = 1,
    Ddr = 2,
    Qdr = 4,
    Fdr = 16,
    Edr = 32,
    Hdr = 64,
    Ndr = 128,
    Xdr = 256,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gid {
    pub address: Ipv6Addr,
    pub kind: GidType,
}

/// Numbered as `enum ibv_gid_type`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum GidType {
    InfiniBand = 0,
    RoceV1 = 1,
    RoceV2 = 2,
}

impl Default for Topology {
    /// Eight InfiniBand devices, and a GPU beside each pair.
    fn default() -> Self {
        let gpus = (0..4).map(|pair| Gpu::below_switch(pair / 2, pair % 2)).collect();
        Self { gpus, ..Self::infiniband(8) }
    }
}

impl Topology {
    /// Devices `soft0`, `soft1`, ... on one switch, at 400 Gb/s, and no GPU.
    pub fn infiniband(devices: usize) -> Self {
        Self::of(devices, LinkLayer::InfiniBand)
    }

    /// As [`Self::infiniband`], with link-local GIDs at 0 (v1) and 1 (v2) and IPv4 ones at 2 and 3.
    pub fn roce(devices: usize) -> Self {
        Self::of(devices, LinkLayer::Ethernet)
    }

    fn of(devices: usize, link_layer: LinkLayer) -> Self {
        Self {
            version: FORMAT_VERSION,
            name: "default".into(),
            devices: (0..devices).map(|index| Device::new(index, link_layer)).collect(),
            peer_memory: PeerMemory::Nvidia,
            gpus: Vec::new(),
            reads_pass_relaxed_writes: false,
            spines: 0,
            seed: 0,
        }
    }

    pub fn device(mut self, index: usize, edit: impl FnOnce(&mut Device)) -> Self {
        edit(&mut self.devices[index]);
        self
    }

    pub fn each_device(mut self, mut edit: impl FnMut(usize, &mut Device)) -> Self {
        self.devices.iter_mut().enumerate().for_each(|(index, device)| edit(index, device));
        self
    }

    /// Edits the first port of a device.
    pub fn port(self, device: usize, edit: impl FnOnce(&mut Port)) -> Self {
        self.device(device, |device| edit(&mut device.ports[0]))
    }

    /// Puts device `i` on switch `i % rails`.
    pub fn rails(self, rails: usize) -> Self {
        self.each_device(|index, device| {
            device.ports.iter_mut().for_each(|port| port.switch = (index % rails) as u8)
        })
    }

    /// Puts device `i` under leaf `i % leaves`, and joins the leaves by spines.
    pub fn leaf_spine(self, leaves: usize, spines: u8, seed: u64) -> Self {
        Self { spines, seed, ..self }.each_device(|index, device| {
            device.ports.iter_mut().for_each(|port| port.leaf = (index % leaves) as u8)
        })
    }

    /// Makes these devices one card, by giving them one `sys_image_guid`. As functions of one PCI device they
    /// are the card's ports. At different PCI addresses they are one port behind several PCIe endpoints.
    pub fn card(mut self, devices: &[usize]) -> Self {
        for &index in devices {
            self.devices[index].sys_image_guid = Some(CARD_GUIDS | devices[0] as u64);
        }
        self
    }

    pub fn peer_memory(self, peer_memory: PeerMemory) -> Self {
        Self { peer_memory, ..self }
    }

    /// Puts a data-direct function in each device's place, and moves the devices to one PCIe switch of their own.
    pub fn with_data_direct(self) -> Self {
        self.each_device(|index, device| {
            let below_last_switch = path_below_switch(device.numa_node as usize, 11, index);
            device.data_direct = device.pci_path.replace(below_last_switch);
        })
    }

    /// With AMD's peer-memory module, and [`Self::reads_pass_relaxed_writes`].
    pub fn amd_gpus(self) -> Self {
        Self { peer_memory: PeerMemory::Amd, reads_pass_relaxed_writes: true, ..self }
    }

    /// The value for [`FABRIC_VARIABLE`].
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("a topology is plain data")
    }

    /// Reads a value of [`FABRIC_VARIABLE`].
    pub fn decode(text: &str) -> Result<Self, String> {
        if text.starts_with('{') {
            serde_json::from_str(text).map_err(|error| format!("{FABRIC_VARIABLE}: {error}"))
        } else if let Some(choice) = text.strip_prefix("machine:") {
            let machine = choice.split_once(':').map_or(choice, |(machine, _)| machine);
            let topology = Self::named(machine).ok_or_else(|| {
                let known = Self::MACHINES.join(", ");
                format!("{FABRIC_VARIABLE}: no machine is called {machine:?}; use {known}, or one with -roce")
            })?;
            Ok(Self { name: text.into(), ..topology })
        } else {
            Ok(Self { name: text.into(), ..Self::default() })
        }
    }

    pub fn from_environment() -> Result<Self, String> {
        std::env::var(FABRIC_VARIABLE).map_or_else(|_| Ok(Self::default()), |text| Self::decode(&text))
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let require = |holds: bool, rule: &str| holds.then_some(()).ok_or(format!("bad topology: {rule}"));
        require(self.version == FORMAT_VERSION, "unknown format version")?;
        require(self.ports().count() <= MAX_PORTS, "too many ports")?;
        require(usize::from(self.spines) <= MAX_SPINES, "too many spines")?;
        for device in &self.devices {
            let name = &device.name;
            require((1..64).contains(&name.len()) && !name.contains(['/', '.']), "unusable device name")?;
            require(!device.ports.is_empty(), "a device needs a port")?;
            require(device.max_qp_wr <= 1 << 16, "max_qp_wr is at most 65536")?;
        }
        self.ports().try_for_each(|(_, _, port)| {
            require(usize::from(port.leaf) < MAX_LEAVES, "too many leaves")?;
            require(usize::from(port.pcie_link) < MAX_PCIE_LINKS, "too many PCIe links")?;
            require(port.bond_members.len() <= MAX_BOND_MEMBERS, "too many members of a bond")?;
            require(port.gids.len() <= GID_TABLE_LEN, "too many GIDs")?;
            require([1, 2, 4, 8, 12].contains(&port.lanes), "lanes must be 1, 2, 4, 8 or 12")?;
            require(port.mtu.is_power_of_two() && (256..=4096).contains(&port.mtu), "not a verbs MTU")
        })
    }

    /// Every port with its device and number. The position in this sequence is the port's id.
    #[doc(hidden)]
    pub fn ports(&self) -> impl Iterator<Item = (&Device, u8, &Port)> {
        self.devices
            .iter()
            .flat_map(|device| (1..).zip(&device.ports).map(move |(n, port)| (device, n, port)))
    }
}

impl Device {
    /// Devices 0 and 1 share a PCIe switch, as do 2 and 3; each four share a root and a NUMA node.
    pub fn new(index: usize, link_layer: LinkLayer) -> Self {
        let (root, pair, side) = (index / 4, index / 2 % 2, index % 2);
        Self {
            name: format!("soft{index}"),
            ports: vec![Port::new(link_layer)],
            pci_path: Some(path_below_switch(root, pair, side)),
            numa_node: root as i32,
            is_isolated: false,
            sys_image_guid: None,
            presence: Presence::Usable,
            max_qp: 1 << 16,
            max_cq: 1 << 16,
            max_mr: 1 << 18,
            max_qp_wr: 1 << 15,
            max_cqe: (1 << 22) - 1,
            max_msg_sz: 1 << 30,
            max_inline: 828,
            ece: true,
            dma_buf: true,
            data_direct: None,
            lacks_peer_memory: false,
            extended_context: true,
            port_speed_verb: true,
            flushes_late: false,
            garbles_completions: false,
            ignores_flow_label: false,
        }
    }
}

impl Gpu {
    /// A GPU on the third downstream port of a PCIe switch, which leaves two for NICs.
    pub(crate) fn below_switch(root: usize, switch: usize) -> Self {
        Self { pci_path: path_below_switch(root, switch, 2), numa_node: root as i32 }
    }

    /// Whether it hangs below the same root port as the function with this PCI chain.
    pub fn shares_switch(&self, function: Option<&str>) -> bool {
        let root_port = |path: &str| path.split('/').take(2).collect::<String>();
        function.is_some_and(|path| root_port(path) == root_port(&self.pci_path))
    }

    /// Such as `0000:14:00.0`.
    pub fn bus_id(&self) -> &str {
        bus_id(&self.pci_path)
    }
}

impl Port {
    pub fn new(link_layer: LinkLayer) -> Self {
        Self {
            link_layer,
            speed: Speed::Ndr,
            lanes: 4,
            mtu: 4096,
            active: true,
            switch: 0,
            leaf: 0,
            pcie_link: 0,
            gids: Vec::new(),
            pkeys: vec![0xffff],
            netdev: None,
            bond_members: Vec::new(),
        }
    }

    /// The speed of one member, in Mb/s.
    pub fn megabits(&self) -> u64 {
        let lane = match self.speed {
            Speed::Sdr => 2_500,
            Speed::Ddr => 5_000,
            Speed::Qdr => 10_000,
            Speed::Fdr => 14_000,
            Speed::Edr => 25_000,
            Speed::Hdr => 50_000,
            Speed::Ndr => 100_000,
            Speed::Xdr => 200_000,
        };
        lane * u64::from(self.lanes)
    }

    pub(crate) fn initial_gids(&self, id: usize) -> Vec<Option<Gid>> {
        if !self.gids.is_empty() {
            return self.gids.clone();
        }
        let local = Ipv6Addr::new(0xfe80, 0, 0, 0, 0x0200, 0x5eff, 0xfe00, id as u16 + 1);
        let routed = Ipv4Addr::new(10, self.switch, 0, id as u8 + 1);
        let gids = match self.link_layer {
            LinkLayer::InfiniBand => vec![Gid { address: local, kind: GidType::InfiniBand }],
            LinkLayer::Ethernet => vec![
                Gid { address: local, kind: GidType::RoceV1 },
                Gid { address: local, kind: GidType::RoceV2 },
                Gid::ipv4(routed, GidType::RoceV1),
                Gid::ipv4(routed, GidType::RoceV2),
            ],
        };
        gids.into_iter().map(Some).collect()
    }
}

impl Gid {
    pub fn ipv4(address: impl Into<Ipv4Addr>, kind: GidType) -> Self {
        Self { address: address.into().to_ipv6_mapped(), kind }
    }
}

/// The chain from a root complex through one of its switches to the endpoint on a downstream port.
pub(crate) fn path_below_switch(root: usize, switch: usize, downstream_port: usize) -> String {
    let (slot, bus) = (switch + 1, 0x10 * (switch + 1));
    format!(
        "pci{root:04x}:00/{root:04x}:00:{slot:02x}.0/{root:04x}:{bus:02x}:00.0/\
         {root:04x}:{:02x}:{downstream_port:02x}.0/{root:04x}:{:02x}:00.0",
        bus + 1,
        bus + 2 + downstream_port,
    )
}

/// The last part of a chain.
pub(crate) fn bus_id(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, last)| last)
}
