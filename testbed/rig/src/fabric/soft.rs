//! The fabric on softverbs.

use std::time::Duration;

use anyhow::Result;
use softverbs_control::{Device, Gid, GidFault, GidType, LinkLayer, Loss, Placement, ResetStyle, Topology};

use super::{FRONT_END, Fabric, Fault, Hosts, Layout, Nic, Shape, Side, Wiring};

/// Without a delay no work would ever be in flight when a fault strikes.
const CABLE_DELAY: Duration = Duration::from_micros(300);
const USUAL_INDEX: usize = 1;
const VLAN_INDEX: usize = 2;
const LATER_INDEX: usize = 3;
/// The largest RoCE payload in a frame of 1500 bytes.
const SMALL_MTU: u32 = 1024;

pub struct Soft {
    fabric: softverbs_control::Fabric,
    wiring: Wiring,
    delay: Duration,
}

impl Soft {
    pub fn new(layout: Layout) -> Self {
        let mut topology = Topology::default();
        topology.devices = layout.nics().map(|nic| device(nic, layout)).collect();
        match layout.hosts {
            Hosts::Plain => topology.gpus.clear(),
            Hosts::Hgx(link_layer) => topology.gpus = Topology::hgx(link_layer).gpus,
            Hosts::OneNicEach => topology.gpus = Topology::hgx(LinkLayer::Ethernet).gpus,
            Hosts::Twins(_) => {}
        }
        if let Some(spines) = layout.spines {
            (topology.spines, topology.seed) = (spines.count, spines.seed);
        }
        let fabric = topology.start();
        let (placement, delay) = if layout.is_instant {
            (Placement::InOrder, Duration::ZERO)
        } else {
            (Placement::Torn, CABLE_DELAY)
        };
        fabric.set_placement(placement, 1);
        fabric.links().for_each(|link| link.set_delay(delay));
        Self { fabric, wiring: layout.wiring, delay }
    }

    fn set_one(&self, nic: Nic, fault: Fault, present: bool) {
        let (link, gid) = (self.fabric.link(&name(nic)), gid(nic, self.wiring));
        let loss = |loss| if present { loss } else { Loss::None };
        match fault {
            Fault::Reset => {
                let reset = link.reset(ResetStyle { refuses_destroys: true, ..ResetStyle::default() });
                if present { reset.run() } else { reset.finish() }
            }
            Fault::Cable if present => link.down(),
            Fault::Cable => link.up(),
            Fault::InterfaceDown => {
                self.set_one(nic, Fault::Cable, present);
                self.set_one(nic, Fault::NoAddress, present);
            }
            Fault::NoAddress => link.set_gid(USUAL_INDEX, (!present).then_some(gid)),
            Fault::GidMoved => {
                let (from, to) =
                    if present { (USUAL_INDEX, LATER_INDEX) } else { (LATER_INDEX, USUAL_INDEX) };
                link.set_gid(from, None);
                link.set_gid(to, Some(gid));
            }
            Fault::VlanOnly => {
                let tagged = Gid::ipv4([10, 79, nic.rail as u8, nic.side as u8 + 1], GidType::RoceV2);
                link.set_gid(VLAN_INDEX, present.then_some(tagged));
                link.set_gid_fault(USUAL_INDEX, if present { GidFault::Dropped } else { GidFault::None });
            }
            Fault::ArpFlux => {
                self.fabric.link(&name(Nic { rail: nic.rail ^ 1, ..nic })).answer_arp_for(link, present)
            }
            Fault::DataLost => link.lose_sent(loss(Loss::Data)),
            Fault::AcksLost => link.lose_sent(loss(Loss::Acks)),
            Fault::RoceDropped | Fault::BlackHole => {
                link.lose_sent(loss(Loss::Data));
                link.lose_received(loss(Loss::Data));
            }
            Fault::Unreachable => {
                link.set_arp(!present);
                self.set_one(nic, Fault::BlackHole, present);
            }
            Fault::SwitchMtu => link.set_switch_mtu(if present { SMALL_MTU } else { u32::MAX }),
            Fault::Slow { bytes_per_second } => link.set_rate(present.then_some(bytes_per_second)),
            Fault::Lossy { percent } => link.set_loss(if present { f64::from(percent) / 100.0 } else { 0.0 }),
            Fault::Paused => link.set_paused(present),
            Fault::SlowPcie { bytes_per_second } => {
                self.fabric.set_pcie_rate(nic.side as u8, present.then_some(bytes_per_second))
            }
            Fault::Congested(delay) => link.set_delay(if present { delay } else { self.delay }),
        }
    }
}

impl Fabric for Soft {
    fn name(&self, nic: Nic) -> String {
        name(nic)
    }

    fn softverbs(&self) -> Option<&softverbs_control::Fabric> {
        Some(&self.fabric)
    }

    fn set(&self, faults: &[(Nic, Fault)], present: bool) -> Result<()> {
        faults.iter().for_each(|&(nic, fault)| self.set_one(nic, fault, present));
        Ok(())
    }

    fn shape_spines(&self, spines: &[usize], shape: Shape) -> Result<()> {
        for spine in spines.iter().map(|&spine| self.fabric.spine(spine)) {
            let is_dead = shape.loss == 1.0;
            spine.set_dead(is_dead);
            spine.set_loss(if is_dead { 0.0 } else { shape.loss });
            spine.set_rate(shape.bytes_per_second);
            spine.set_delay(shape.delay);
        }
        Ok(())
    }

    fn spine_bytes(&self, from: Side) -> Result<Vec<u64>> {
        Ok(self.fabric.spines().map(|spine| spine.bytes_from(from as u8)).collect())
    }
}

fn device(nic: Nic, layout: Layout) -> Device {
    let mut device = match layout.hosts {
        Hosts::Plain => Device::new([[0, 1], [4, 6]][nic.side as usize][nic.rail], LinkLayer::Ethernet),
        Hosts::Hgx(link_layer) => Topology::hgx(link_layer).devices.swap_remove(nic.rail),
        Hosts::Twins(link_layer) => Device::new(nic.rail, link_layer),
        Hosts::OneNicEach => Topology::hgx(LinkLayer::Ethernet).devices.swap_remove(0),
    };
    device.name = name(nic);
    device.ignores_flow_label = layout.spines.is_some_and(|spines| !spines.follow_labels);
    let port = &mut device.ports[0];
    // The front-end network has no spines.
    port.leaf = if nic.rail == FRONT_END { 0 } else { nic.side as u8 };
    port.pcie_link = nic.side as u8;
    if layout.bond == Some(nic) {
        port.bond_members = vec!["eth0".into(), "eth1".into()];
    }
    if port.link_layer == LinkLayer::Ethernet {
        let link_local = [0xfe80, 0, 0, 0, 0, 0, nic.rail as u16, nic.side as u16 + 1].into();
        port.gids =
            vec![Some(Gid { address: link_local, kind: GidType::RoceV2 }), Some(gid(nic, layout.wiring))];
    }
    port.switch = if layout.wiring == Wiring::Flat && nic.rail != FRONT_END { 0 } else { nic.rail as u8 };
    if layout.small_mtu == Some(nic) {
        port.mtu = SMALL_MTU;
    }
    device
}

fn name(nic: Nic) -> String {
    format!("soft_{}{}", nic.side.letter(), nic.rail)
}

fn gid(nic: Nic, wiring: Wiring) -> Gid {
    let subnet = if wiring == Wiring::Rails || nic.rail == FRONT_END { nic.rail as u8 } else { 0 };
    Gid::ipv4([10, 77, subnet, 10 * nic.rail as u8 + nic.side as u8 + 1], GidType::RoceV2)
}
