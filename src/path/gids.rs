//! The pairs of addresses over which two NICs may talk, and the order in which they are probed.

use std::collections::HashMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Pair;
use super::inventory::{Inventory, NicState};
use crate::verbs::Address;

/// For one pair of NICs.
const MAX_CANDIDATES: usize = 24;

/// An entry of the GID table at each end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GidPair {
    pub sender: u8,
    pub receiver: u8,
}

/// An address at each end, as the sender sees them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub ours: Address,
    pub theirs: Address,
}

impl Candidate {
    pub fn gids(&self) -> GidPair {
        GidPair { sender: self.ours.gid_index, receiver: self.theirs.gid_index }
    }

    /// RoCE v1 has no UDP port, and InfiniBand routes by LID.
    pub fn takes_flow_labels(&self) -> bool {
        self.ours.roce_v2 && self.theirs.roce_v2
    }

    /// The smaller of the two ports'.
    pub fn mtu(&self) -> u32 {
        self.ours.mtu.min(self.theirs.mtu)
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} to {}", self.ours, self.theirs)
    }
}

/// The sender's and the receiver's addresses that could meet. The first are the *default*: each end's best.
pub fn of_one_family<'a>(
    sender: &'a Inventory,
    receiver: &'a Inventory,
    pair: Pair,
) -> impl Iterator<Item = (&'a Address, &'a Address)> {
    let is_ipv4 = |address: &Address| address.ip().map(|ip| ip.is_ipv4());
    addresses(sender, pair.sender).flat_map(move |ours| {
        let alike = addresses(receiver, pair.receiver).filter(move |theirs| is_ipv4(theirs) == is_ipv4(ours));
        alike.map(move |theirs| (ours, theirs))
    })
}

fn addresses(inventory: &Inventory, nic: u8) -> impl Iterator<Item = &Address> {
    inventory.get(nic).into_iter().flat_map(NicState::addresses)
}

fn rank(inventory: &Inventory, nic: u8, address: &Address) -> Option<usize> {
    addresses(inventory, nic).position(|other| other == address)
}

/// For each local NIC whose default addresses did not work, what did. It only changes the order of later probes.
#[derive(Default)]
pub struct WorkingGids(HashMap<u8, Working>);

struct Working {
    gid: [u8; 16],
    /// Of the remote address, among its NIC's. Hosts are usually alike.
    remote_rank: usize,
    is_on_subnet: bool,
}

/// An inventory, one of its NICs, and an index of that NIC's GID table.
pub type Entry<'a> = (&'a Inventory, u8, u8);

impl WorkingGids {
    /// In the order of probing: those that are `known` to have worked, those like what has worked with other peers,
    /// the default, those on one subnet, and the rest.
    pub fn candidates(
        &self,
        sender: &Inventory,
        receiver: &Inventory,
        pair: Pair,
        known: Option<GidPair>,
    ) -> Vec<Candidate> {
        let owned =
            |(ours, theirs): (&Address, &Address)| Candidate { ours: ours.clone(), theirs: theirs.clone() };
        let mut all: Vec<_> = of_one_family(sender, receiver, pair).map(owned).collect();
        if all.len() < 2 {
            return all;
        }
        let alike = self.0.get(&pair.sender).and_then(|working| {
            let is_alike = |Candidate { ours, theirs }: &&Candidate| {
                ours.gid == working.gid && ours.same_subnet(theirs) == working.is_on_subnet
            };
            let is_elsewhere =
                |it: &&Candidate| rank(receiver, pair.receiver, &it.theirs) != Some(working.remote_rank);
            all.iter().filter(is_alike).min_by_key(is_elsewhere).map(Candidate::gids)
        });
        let first = [known, alike, Some(all[0].gids())];
        all.sort_by_cached_key(|it| {
            let (ours, theirs) =
                (rank(sender, pair.sender, &it.ours), rank(receiver, pair.receiver, &it.theirs));
            let skew = ours.zip(theirs).map(|(ours, theirs)| ours.abs_diff(theirs));
            (first.map(|gids| gids != Some(it.gids())), !it.ours.same_subnet(&it.theirs), skew)
        });
        all.truncate(MAX_CANDIDATES);
        all
    }

    /// These addresses have worked, where those that this process tried first did not.
    pub fn note(&mut self, own: Entry, remote: Entry) {
        match Working::of(own, remote) {
            Some(working) => self.0.insert(own.1, working),
            None => self.0.remove(&own.1),
        };
    }

    /// A peer has connected over these. The default ones show only that it had no need of others.
    pub fn note_peers_choice(&mut self, own: Entry, remote: Entry) {
        self.0.extend(Working::of(own, remote).map(|working| (own.1, working)));
    }
}

impl Working {
    /// `None` for each end's best address.
    fn of<'a>(own: Entry<'a>, remote: Entry<'a>) -> Option<Self> {
        let find = |(inventory, nic, gid_index): Entry<'a>| {
            addresses(inventory, nic).enumerate().find(|(_, address)| address.gid_index == gid_index)
        };
        let ((own_rank, ours), (remote_rank, theirs)) = (find(own)?, find(remote)?);
        (own_rank + remote_rank > 0).then(|| Self {
            gid: ours.gid,
            remote_rank,
            is_on_subnet: ours.same_subnet(theirs),
        })
    }
}
