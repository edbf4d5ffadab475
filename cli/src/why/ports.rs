//! From the links that have a fault, to the port that they have in common.

use std::collections::{HashMap, HashSet};

use keel::observe::status::Rail;

use super::complaints::Complaint;
use super::roster::Roster;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Port<'a> {
    pub place: usize,
    pub nic: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Spot<'a> {
    /// Its host says so.
    Down(Port<'a>),
    /// It is on several bad links, and more than the other ends are.
    Common(Port<'a>),
    Between(Port<'a>, Port<'a>),
}

impl<'a> Spot<'a> {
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
    pub members: [usize; 2],
    pub ports: [Port<'a>; 2],
    down: Option<Port<'a>>,
}

impl<'a> Link<'a> {
    pub fn of_rail(roster: &Roster, members: [usize; 2], rail: &'a Rail) -> Self {
        Self::new(roster, members, [&rail.nic, &rail.peer_nic])
    }

    /// The rail that best explains why a connection has no path.
    pub fn of_complaint(roster: &Roster, complaint: &Complaint<'a>) -> Self {
        let &Complaint { by, peer, session, other_end, .. } = complaint;
        let said = session.trouble.as_deref().or(session.error.as_deref()).unwrap_or_default();
        let examine = |link: Self| {
            let is_down = |end: usize| match roster[link.members[end]].nic(link.ports[end].nic) {
                Some(nic) => !nic.is_up,
                None => said.contains(&format!("{} is not usable", link.ports[end].nic)),
            };
            Self { down: (0..2).find(|&end| is_down(end)).map(|end| link.ports[end]), ..link }
        };
        let rails = session.rails.iter().map(|rail| examine(Self::of_rail(roster, [by, peer], rail)));
        rails.min_by_key(|link| link.down.is_none()).unwrap_or_else(|| {
            let devices = [session.device.as_str(), other_end.map_or("a NIC", |end| &end.device)];
            examine(Self::new(roster, [by, peer], devices))
        })
    }

    fn new(roster: &Roster, members: [usize; 2], nics: [&'a str; 2]) -> Self {
        let ports = [0, 1].map(|end| Port { place: roster[members[end]].place, nic: nics[end] });
        Self { members, ports, down: None }
    }

    pub fn is_down(&self) -> bool {
        self.down.is_some()
    }
}

pub struct Blame<'a> {
    partners: HashMap<Port<'a>, HashSet<Port<'a>>>,
}

impl<'a> Blame<'a> {
    pub fn among(bad: impl Iterator<Item = Link<'a>>) -> Self {
        let mut partners = HashMap::<_, HashSet<_>>::new();
        for Link { ports: [one, other], .. } in bad.filter(|link| !link.is_down()) {
            partners.entry(one).or_default().insert(other);
            partners.entry(other).or_default().insert(one);
        }
        Self { partners }
    }

    pub fn spot(&self, link: Link<'a>) -> Spot<'a> {
        let [one, other] = link.ports;
        let count = |port| self.partners.get(port).map_or(0, HashSet::len);
        link.down.map(Spot::Down).unwrap_or_else(|| match count(&one).cmp(&count(&other)) {
            std::cmp::Ordering::Greater => Spot::Common(one),
            std::cmp::Ordering::Less => Spot::Common(other),
            std::cmp::Ordering::Equal => Spot::Between(one.min(other), one.max(other)),
        })
    }
}
