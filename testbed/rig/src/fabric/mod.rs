//! Hosts with a NIC on each rail, and what can go wrong between them.

mod rxe;
mod rxe_spines;
mod soft;

use std::time::Duration;

use anyhow::{Result, bail};
pub use softverbs_control::LinkLayer;

use crate::in_guest;

/// One of the hosts that a fabric stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    A,
    B,
    /// Not among [`Hosts::Plain`].
    C,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nic {
    pub side: Side,
    pub rail: usize,
}

pub const A0: Nic = Nic { side: Side::A, rail: 0 };
pub const A1: Nic = Nic { side: Side::A, rail: 1 };
pub const B0: Nic = Nic { side: Side::B, rail: 0 };
pub const B1: Nic = Nic { side: Side::B, rail: 1 };
/// The rail of an `hgx` host's front-end NIC, which has a switch and a subnet of its own.
pub const FRONT_END: usize = 8;
pub const NICS: [Nic; 4] = [A0, A1, B0, B1];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wiring {
    /// One switch and one subnet.
    Flat,
    /// A switch and a subnet for each rail.
    Rails,
    /// A switch for each rail, which the addresses do not give away.
    HiddenRails,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hosts {
    /// Two, with one or two RoCE NICs. On softverbs, side a's share a PCIe switch and side b's do not.
    Plain,
    /// On softverbs: three of its `hgx` machine. Each of eight NICs is alone with a GPU, and [`FRONT_END`] is slow.
    Hgx(LinkLayer),
    /// On softverbs: three with up to eight NICs, of which each two share a PCIe switch with a GPU.
    Twins(LinkLayer),
    /// On softverbs: each RoCE NIC of sides a and b is a host of its own, and lies beside its first GPU.
    OneNicEach,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub hosts: Hosts,
    pub wiring: Wiring,
    /// The NIC whose interface has an MTU of 1500. The others have 4200.
    pub small_mtu: Option<Nic>,
    pub rails: usize,
    /// On softverbs: writes land at once and in order. Otherwise they take a while, and their bytes are shuffled.
    pub is_instant: bool,
    /// Each side is then under a leaf of its own. In the guest it needs [`Wiring::Flat`].
    pub spines: Option<Spines>,
    /// On softverbs: the NIC that is a bond of two.
    pub bond: Option<Nic>,
}

#[derive(Clone, Copy)]
pub struct Spines {
    pub count: u8,
    /// Draws the hash that chooses among them.
    pub seed: u64,
    /// If not, which only softverbs can show, a QP's route follows the QP numbers alone.
    pub follow_labels: bool,
}

/// What a spine or a cable does to each direction. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shape {
    pub bytes_per_second: Option<u64>,
    /// The fraction of packets that it drops. At 1 it is dead.
    pub loss: f64,
    pub delay: Duration,
}

impl Layout {
    pub const ONE_RAIL: Self = Self { rails: 1, is_instant: true, ..Self::two_rails(Wiring::Rails) };

    pub const fn two_rails(wiring: Wiring) -> Self {
        Self {
            hosts: Hosts::Plain,
            wiring,
            small_mtu: None,
            rails: 2,
            is_instant: false,
            spines: None,
            bond: None,
        }
    }

    pub const fn hgx(link_layer: LinkLayer, wiring: Wiring) -> Self {
        Self { hosts: Hosts::Hgx(link_layer), rails: FRONT_END + 1, ..Self::two_rails(wiring) }
    }

    pub fn nics_of(self, side: Side) -> Vec<Nic> {
        (0..self.rails).map(|rail| Nic { side, rail }).collect()
    }

    fn nics(self) -> impl Iterator<Item = Nic> {
        let hosts = if matches!(self.hosts, Hosts::Plain | Hosts::OneNicEach) { 2 } else { 3 };
        [Side::A, Side::B, Side::C].into_iter().take(hosts).flat_map(move |side| self.nics_of(side))
    }
}

/// Something wrong with a NIC or its switch port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Cable,
    /// As a pulled cable, and the GIDs go too.
    InterfaceDown,
    NoAddress,
    /// The address is at a later index of the GID table, behind a hole.
    GidMoved,
    /// It has a second address, on a VLAN, and its first carries no RoCE.
    VlanOnly,
    /// The other NIC of its side has answered ARP for it. Only with [`Wiring::Flat`].
    ArpFlux,
    /// The requests that it sends vanish. Its acknowledgements pass.
    DataLost,
    /// The requests that it sends land, but it never hears so.
    AcksLost,
    /// ARP passes, and UDP 4791 does not.
    RoceDropped,
    /// The link stays up, and nothing passes.
    BlackHole,
    /// The same, and its ARP entries have expired, so no QP can be connected through it.
    Unreachable,
    /// The switch port has an MTU of 1500.
    SwitchMtu,
    Slow {
        bytes_per_second: u64,
    },
    /// Its cable drops packets in both directions. In the guest it needs spines.
    Lossy {
        percent: u8,
    },
    /// Pause frames stop its cable. Only on softverbs.
    Paused,
    /// All the NICs of its side share this rate. Only on softverbs.
    SlowPcie {
        bytes_per_second: u64,
    },
    /// What is sent to it waits this long in the switch.
    Congested(Duration),
    /// Its driver resets it, and it returns with the repair. Only on softverbs.
    Reset,
}

pub trait Fabric {
    /// The verbs device's name.
    fn name(&self, nic: Nic) -> String;
    /// `None` on the kernel's devices.
    fn softverbs(&self) -> Option<&softverbs_control::Fabric>;
    /// Makes the faults present or absent, as nearly at once as it can.
    fn set(&self, faults: &[(Nic, Fault)], present: bool) -> Result<()>;

    fn shape_spines(&self, _spines: &[usize], _shape: Shape) -> Result<()> {
        bail!("this fabric has no spines")
    }

    /// What a side has sent to each spine so far. softverbs counts only while a spine has a rate.
    fn spine_bytes(&self, _from: Side) -> Result<Vec<u64>> {
        bail!("this fabric has no spines")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    SoftRoce,
    Softverbs,
}

impl Backend {
    /// Only the guest's network is ours to rewire.
    pub fn at_hand() -> Self {
        if in_guest() { Self::SoftRoce } else { Self::Softverbs }
    }

    /// Fabrics of different slots do not touch each other.
    pub(crate) fn fabric(self, slot: usize, layout: Layout) -> Result<Box<dyn Fabric>> {
        Ok(match self {
            Self::SoftRoce => Box::new(rxe::Rxe::new(slot, layout)?),
            Self::Softverbs => Box::new(soft::Soft::new(layout)),
        })
    }
}

impl Side {
    pub fn letter(self) -> char {
        ['a', 'b', 'c'][self as usize]
    }

    /// Side a is every other side's peer.
    pub fn other(self) -> Self {
        if self == Self::A { Self::B } else { Self::A }
    }
}
