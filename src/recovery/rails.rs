//! The rails of an epoch, with their NICs as they were when its QPs were made.

use super::interface::Health;
use crate::error::{End, Error, error};
use crate::path::Rail;
use crate::path::inventory::Inventory;
use crate::rdma::fault::PathFault;
use crate::transfer::Role;
use crate::transfer::watchdog::Stall;
use crate::verbs::Address;

#[derive(Default)]
pub struct Rails(Vec<(Rail, Nics)>);

struct Nics {
    own: u8,
    own_revision: u32,
    own_address: Result<Address, Error>,
    peer: u8,
    peer_address: Option<Address>,
}

impl Rails {
    pub fn new(rails: &[Rail], role: Role, local: &Inventory, remote: Option<&Inventory>) -> Self {
        let with_nics = |&rail: &Rail| {
            let (sender, receiver) =
                ((rail.pair.sender, rail.gids.sender), (rail.pair.receiver, rail.gids.receiver));
            let ((own, own_gid), (peer, peer_gid)) =
                if role == Role::Sender { (sender, receiver) } else { (receiver, sender) };
            let peer_address = remote.and_then(|remote| remote.address_at(peer, peer_gid).ok());
            let own_address = local.address_at(own, own_gid);
            (rail, Nics { own, own_revision: local.port_revision(own), own_address, peer, peer_address })
        };
        Self(rails.iter().map(with_nics).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = Rail> {
        self.0.iter().map(|&(rail, _)| rail)
    }

    /// This end's NIC on each rail.
    pub fn own_nics(&self) -> impl Iterator<Item = u8> {
        self.0.iter().map(|(_, nics)| nics.own)
    }

    /// An error means that one of this end's NICs is down.
    pub fn own_addresses(&self) -> Result<Vec<(u8, Address)>, PathFault> {
        let address = |(rail, (_, nics)): (usize, &(Rail, Nics))| {
            Ok((nics.own, nics.own_address.clone().map_err(|error| on_rail(rail, error))?))
        };
        self.0.iter().enumerate().map(address).collect()
    }

    /// A change of a port since the QPs were made: this end's first, and then the peer's.
    pub fn port_fault(&self, role: Role, health: &Health) -> Option<PathFault> {
        let own = |nics: &Nics| {
            let lost_address = || health.local.change_from(nics.own, nics.own_address.as_ref().ok()?);
            health.local.change_since(nics.own, nics.own_revision).or_else(lost_address)
        };
        let peer = |nics: &Nics| {
            let change = health.remote.as_ref()?.change_from(nics.peer, nics.peer_address.as_ref()?)?;
            let end = if role == Role::Sender { "at the receiver, " } else { "" };
            Some(Error::caused_by(change.cause(), format!("{end}{change}")).at(End::Peer))
        };
        let first = |change: &dyn Fn(&Nics) -> Option<Error>| {
            self.0.iter().enumerate().find_map(|(rail, (_, nics))| Some(on_rail(rail, change(nics)?)))
        };
        first(&own).or_else(|| first(&peer))
    }

    /// Passes over each port that has come back as it was. QPs that had nothing under way outlive that.
    pub fn ignore_flaps(&mut self, local: &Inventory) {
        for (_, nics) in &mut self.0 {
            let revision = local.port_revision(nics.own);
            if revision != nics.own_revision
                && nics
                    .own_address
                    .as_ref()
                    .is_ok_and(|address| local.change_from(nics.own, address).is_none())
            {
                nics.own_revision = revision;
            }
        }
    }

    /// Missing acknowledgements on a rail, which may be congestion.
    pub fn stall(
        &self,
        Stall { rail, is_straggler }: Stall,
        local: &Inventory,
        milliseconds: u128,
    ) -> Option<PathFault> {
        let nic = local.name_at_host(self.own_nics().nth(rail.into())?);
        let error = match is_straggler {
            true => error!(Stall, "a QP on {nic} gets no acknowledgement while others do"),
            false => error!(Stall, "nothing sent on {nic} was acknowledged for {milliseconds} ms"),
        };
        Some(on_rail(rail.into(), error))
    }
}

fn on_rail(rail: usize, error: Error) -> PathFault {
    PathFault { rail: Some(rail as u8), error }
}
