//! From the links that have a fault, to the port that they have in common.

use std::collections::{HashMap, HashSet};

use keel::error::{Cause, End};
use keel::observe::status::Rail;

use super::process_index::ProcessIndex;
use super::wait_edges::WaitEdge;
use crate::legacy;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Port<'a> {
    pub host_id: usize,
    pub nic: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum FaultSite<'a> {
    /// A port that is known to be down.
    Down(Port<'a>),
    /// A port that is on more bad links than the ports at their other ends.
    Common(Port<'a>),
    Between(Port<'a>, Port<'a>),
}

impl<'a> FaultSite<'a> {
    pub fn ports(self) -> Vec<Port<'a>> {
        match self {
            Self::Down(port) | Self::Common(port) => vec![port],
            Self::Between(one, other) => vec![one, other],
        }
    }
}

/// A rail as one of its ends sees it: that end first.
#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub processes: [usize; 2],
    pub ports: [Port<'a>; 2],
    down: Option<Port<'a>>,
}

impl<'a> Link<'a> {
    pub fn of_rail(index: &ProcessIndex, processes: [usize; 2], rail: &'a Rail) -> Self {
        Self::new(index, processes, [&rail.nic, &rail.peer_nic])
    }

    /// The rail that best explains why a connection has no path.
    pub fn of_edge(index: &ProcessIndex, edge: &WaitEdge<'a>) -> Self {
        let &WaitEdge { waiter, peer, session, other_end, .. } = edge;
        // The error that ends a hold has a cause of its own, so the fault that began it is looked up.
        let mut faults = index[waiter].status.iter().flat_map(|it| &it.recent_faults);
        let fault = faults
            .rfind(|it| session.error.is_some() && it.session == Some(session.id) && it.kind == "trouble");
        let (cause, at) = fault.map_or((session.cause, session.end), |fault| (fault.cause, fault.end));
        // A cause does not say which of several rails it is on.
        let down_at = at.filter(|_| cause == Some(Cause::PortDown) && session.rails.len() <= 1);
        let examine = |link: Self| {
            let is_down = |end: usize| match index[link.processes[end]].nic(link.ports[end].nic) {
                Some(nic) => !nic.is_up,
                None if session.cause.is_none() => legacy::says_down(session, link.ports[end].nic),
                None => down_at == Some([End::Local, End::Peer][end]),
            };
            Self { down: (0..2).find(|&end| is_down(end)).map(|end| link.ports[end]), ..link }
        };
        let rails = session.rails.iter().map(|rail| examine(Self::of_rail(index, [waiter, peer], rail)));
        rails.min_by_key(|link| link.down.is_none()).unwrap_or_else(|| {
            let devices = [session.device.as_str(), other_end.map_or("a NIC", |end| &end.device)];
            examine(Self::new(index, [waiter, peer], devices))
        })
    }

    pub fn new(index: &ProcessIndex, processes: [usize; 2], nics: [&'a str; 2]) -> Self {
        let ports = [0, 1].map(|end| Port { host_id: index[processes[end]].host_id, nic: nics[end] });
        Self { processes, ports, down: None }
    }

    pub fn is_down(&self) -> bool {
        self.down.is_some()
    }
}

pub struct BadLinks<'a> {
    partners: HashMap<Port<'a>, HashSet<Port<'a>>>,
}

impl<'a> BadLinks<'a> {
    pub fn new(bad: impl Iterator<Item = Link<'a>>) -> Self {
        let mut partners = HashMap::<_, HashSet<_>>::new();
        for Link { ports: [one, other], .. } in bad.filter(|link| !link.is_down()) {
            partners.entry(one).or_default().insert(other);
            partners.entry(other).or_default().insert(one);
        }
        Self { partners }
    }

    pub fn site(&self, link: Link<'a>) -> FaultSite<'a> {
        let [one, other] = link.ports;
        let count = |port| self.partners.get(port).map_or(0, HashSet::len);
        link.down.map(FaultSite::Down).unwrap_or_else(|| match count(&one).cmp(&count(&other)) {
            std::cmp::Ordering::Greater => FaultSite::Common(one),
            std::cmp::Ordering::Less => FaultSite::Common(other),
            std::cmp::Ordering::Equal => FaultSite::Between(one.min(other), one.max(other)),
        })
    }
}
