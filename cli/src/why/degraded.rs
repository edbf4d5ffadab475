//! Finds the NICs and routes that a running job has had to leave, or could not use.

use std::collections::{BTreeMap, BTreeSet};

use keel::error::End;
use keel::observe::status::Degradation;

use super::ports::{FaultSite, Link};
use super::process_index::{ProcessIndex, State};

#[derive(Default)]
pub struct Trouble<'a> {
    /// What a NIC's own host says comes first.
    pub reasons: BTreeSet<(Witness, Degradation)>,
    /// The pairs of NICs that NCCL chose, as each process that has left one sees it.
    pub left: Vec<Link<'a>>,
    /// The NIC alone, for each process of its host that reports it.
    pub reported: Vec<Link<'a>>,
    /// The connections that are away, by their sender and its number for them.
    pub connections: BTreeSet<(usize, u64)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Witness {
    Host,
    Peer,
}

pub fn find<'a>(index: &ProcessIndex<'a>) -> BTreeMap<FaultSite<'a>, Trouble<'a>> {
    let mut sites = BTreeMap::<_, Trouble>::new();
    for (own, entry) in index.entries.iter().enumerate().filter(|(_, entry)| entry.state == State::Responding)
    {
        let Some(process) = entry.status else { continue };
        for (nic, reason) in process.nics.iter().filter_map(|nic| Some((&nic.name, nic.degraded?))) {
            let link = Link::new(index, [own; 2], [nic; 2]);
            let trouble = sites.entry(FaultSite::Common(link.ports[0])).or_default();
            trouble.reasons.insert((Witness::Host, reason));
            trouble.reported.push(link);
        }
        for session in &process.sessions {
            let Some(peer) = index.peer_of(session) else { continue };
            for degraded in &session.degraded {
                let link = Link::new(index, [own, peer], [&degraded.nic, &degraded.peer_nic]);
                let [near, far] = link.ports;
                let (site, witness) = match degraded.end {
                    End::Local => (FaultSite::Common(near), Witness::Host),
                    End::Peer => (FaultSite::Common(far), Witness::Peer),
                    End::Path => (FaultSite::Between(near.min(far), near.max(far)), Witness::Host),
                };
                let trouble = sites.entry(site).or_default();
                trouble.reasons.insert((witness, degraded.reason));
                trouble.left.push(link);
                trouble
                    .connections
                    .insert((if crate::describe::is_sender(session) { own } else { peer }, session.number));
            }
        }
    }
    sites
}
