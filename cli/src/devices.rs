//! `keel devices`

use std::sync::Arc;

use keel::device::{Device, Devices, Nic};
use serde::Serialize;
use serde_json::json;

use crate::drain::DrainedPorts;
use crate::nccl::NcclArgs;
use crate::output::{Report, pretty, table};

#[derive(Serialize)]
struct Row {
    name: String,
    link_layer: String,
    speed_mbps: u32,
    bond_members: usize,
    numa_node: Option<u32>,
    address: Option<String>,
    mtu: Option<u32>,
    /// Why there is no address.
    problem: Option<String>,
    /// `keel drain` keeps this user's jobs off it.
    is_drained: bool,
    /// What NCCL is told, or `None` for a port that is only a standby for failover.
    nccl: Option<Offer>,
    /// Where its connections go if it fails, best first.
    standbys: Vec<Standby>,
}

#[derive(Serialize)]
struct Standby {
    name: String,
    /// Connections are spread over those of one rank.
    rank: usize,
    speed_mbps: u32,
    is_slower: bool,
    shares_pcie_switch: bool,
}

/// The properties that NCCL is told.
#[derive(Serialize)]
struct Offer {
    device: usize,
    pci_path: String,
    guid: String,
    port: i32,
    rail_id: i16,
    plane_id: i16,
    peer_memory: bool,
    dma_buf: bool,
}

pub fn report(nccl: &NcclArgs, as_json: bool) -> anyhow::Result<Report> {
    let config = Arc::new(nccl.environment()?.config()?);
    let (devices, drained) = (Devices::discover(&config)?, DrainedPorts::of(&config));
    let rows: Vec<_> = (0..)
        .zip(devices.nics())
        .map(|(dev, nic)| Row::new(&devices, nic, devices.get(dev).ok(), &drained))
        .collect();
    let header = ["DEV", "NAME", "LINK", "GBIT/S", "MTU", "GPU MEMORY", "PCI", "ADDRESS"];
    let text = match as_json {
        true => pretty(json!({ "version": 1, "devices": rows })),
        false => {
            let offered = rows.iter().filter(|row| row.nccl.is_some());
            let standbys = table(["NAME", "STANDBYS, BEST FIRST"], offered.map(Row::standby_cells));
            format!("{}\n{standbys}", table(header, rows.iter().map(Row::cells)))
        }
    };
    let usable = rows.iter().any(|row| row.address.is_some());
    let failure = "no device has a usable address, so no connection would succeed";
    Ok(Report { text, failure: (!usable).then(|| failure.into()) })
}

impl Row {
    fn new(devices: &Devices, nic: &Nic, device: Option<Arc<Device>>, drained: &DrainedPorts) -> Self {
        let address = nic.address();
        let standby = |standby: keel::Standby| Standby {
            name: standby.nic.name.clone(),
            rank: standby.rank,
            speed_mbps: standby.nic.speed,
            is_slower: standby.is_slower,
            shares_pcie_switch: standby.nic.shares_pcie_switch(nic),
        };
        Self {
            name: nic.name.clone(),
            link_layer: nic.link_layer.to_string(),
            speed_mbps: nic.speed,
            bond_members: nic.bond_members,
            numa_node: nic.numa_node,
            address: address.as_ref().ok().map(ToString::to_string),
            mtu: address.as_ref().ok().map(|address| address.mtu),
            problem: address.err().map(|error| error.to_string()),
            is_drained: drained.contains(nic),
            nccl: device.map(|device| Offer {
                device: nic.index,
                pci_path: device.pci_path.to_string_lossy().into(),
                guid: format!("{:#018x}", u64::from_be(device.guid)),
                port: device.port,
                rail_id: device.rail_id,
                plane_id: device.plane_id,
                peer_memory: device.gpu_direct,
                dma_buf: device.dma_buf,
            }),
            standbys: drained.standbys(devices, nic).map(standby).collect(),
        }
    }

    fn standby_cells(&self) -> [String; 2] {
        let describe = |equals: &[Standby]| {
            let names: Vec<_> = equals.iter().map(|standby| &*standby.name).collect();
            let Standby { speed_mbps, is_slower, shares_pcie_switch, .. } = equals[0];
            let notes = [
                shares_pcie_switch.then(|| "same PCIe switch".to_owned()),
                is_slower.then(|| format!("{} Gbit/s", f64::from(speed_mbps) / 1000.0)),
            ];
            let notes: String = notes.into_iter().flatten().map(|note| format!(" ({note})")).collect();
            names.join(" ") + &notes
        };
        let ranks: Vec<_> =
            self.standbys.chunk_by(|one, other| one.rank == other.rank).map(describe).collect();
        [self.name.clone(), if ranks.is_empty() { "none".into() } else { ranks.join(", then ") }]
    }

    fn cells(&self) -> [String; 8] {
        let offer = self.nccl.as_ref();
        let gpu_memory = offer.map_or("-", |offer| match (offer.peer_memory, offer.dma_buf) {
            (true, true) => "peer, dma-buf",
            (true, false) => "peer",
            (false, true) => "dma-buf",
            (false, false) => "no",
        });
        let bus_id = offer.and_then(|offer| offer.pci_path.rsplit('/').next()).filter(|id| id.contains(':'));
        [
            offer.map_or("standby".into(), |offer| offer.device.to_string()),
            self.name.clone() + if self.is_drained { " (drained)" } else { "" },
            self.link_layer.clone(),
            (f64::from(self.speed_mbps) / 1000.0).to_string(),
            self.mtu.map_or("-".into(), |mtu| mtu.to_string()),
            gpu_memory.into(),
            bus_id.unwrap_or("-").into(),
            self.address.clone().or_else(|| self.problem.clone()).unwrap_or_default(),
        ]
    }
}
