//! The rates, delays and losses on one QP's way.

use std::sync::atomic::Ordering::Relaxed;

use softverbs_control::links::{Hop, SpineState, Way};

use crate::node::Node;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Shaping {
    /// The limited ones of the PCIe link, the cable and the spine's link, at each end.
    hops: [[Option<Hop<'static>>; 3]; 2],
    /// It holds requests, and no retry timer counts it.
    pub cable_delay_ns: u64,
    pub data: Impairment,
    pub acks: Impairment,
}

/// What befalls the packets of one direction.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Impairment {
    pub loss: f64,
    pub spine_delay_ns: u64,
}

/// A port, and the member of its bond that carries the requests.
#[derive(Clone, Copy)]
pub struct Cable {
    pub port: usize,
    pub member: usize,
}

impl Shaping {
    /// `None` if nothing hinders the traffic. The spines are those of the requests and of their acknowledgements.
    pub fn between(
        node: &Node,
        from: Cable,
        to: Cable,
        spines: [Option<&'static SpineState>; 2],
    ) -> Option<Self> {
        let shared = node.shared();
        let hops = [(from, Way::Out), (to, Way::In)].map(|(Cable { port, member }, way)| {
            [
                shared.pcie[usize::from(node.ports[port].pcie_link)].hop(0, way),
                shared.ports[port].cables.hop(member, way),
                spines[0].and_then(|spine| spine.links.hop(node.ports[port].leaf.into(), way)),
            ]
        });
        let ports = [from, to].map(|cable| &shared.ports[cable.port]);
        let ports = if from.port == to.port { &ports[..1] } else { &ports };
        let passing: f64 = ports.iter().map(|port| 1.0 - port.loss.load()).product();
        let [data, acks] = spines.map(|spine| Impairment {
            loss: 1.0 - passing * spine.map_or(1.0, |spine| 1.0 - spine.loss.load()),
            spine_delay_ns: spine.map_or(0, |spine| spine.delay.load().as_nanos() as u64),
        });
        let cable_delay_ns =
            ports.iter().map(|port| port.delay_ns.load(Relaxed)).fold(0, u64::saturating_add);
        Some(Self { hops, cable_delay_ns, data, acks }).filter(|shaping| *shaping != Self::default())
    }

    /// Queues a burst at every limited link, and returns when it has passed them all.
    ///
    /// It joins all the queues at once. A place booked for later would keep a link idle until then.
    pub fn book(&self, ready_ns: u64, len: u64) -> u64 {
        self.hops.iter().flatten().flatten().map(|hop| hop.book(ready_ns, len)).fold(ready_ns, u64::max)
    }
}
