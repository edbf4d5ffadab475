//! Which of the NIC pairs that NCCL chose a session is not on, and which end is to blame.
//!
//! Only the sender knows those pairs, so it tells the receiver after each move that changes the answer.

use std::sync::Arc;
use std::time::Instant;

use super::Session;
use crate::config::Config;
use crate::control::message::{Displacement, SessionMsg};
use crate::device::MAX_MEMBERS;
use crate::error::{Cause, End, Error};
use crate::observe::status::{Degradation, Degraded};
use crate::path::inventory::{Inventory, Mark};
use crate::path::planner::{Planner, Side};
use crate::path::{NicSet, Pair, Rail};
use crate::recovery::ConnectParams;
use crate::transfer::Role;

/// Why an inventory's NIC is not to be used now.
pub fn condition_of(inventory: &Inventory, nic: u8) -> Option<Degradation> {
    match (inventory.mark(nic), inventory.is_down(nic)) {
        // Its cable may well be out for the repair.
        (Some(Mark::Drained), _) => Some(Degradation::Drained),
        (_, true) => Some(Degradation::PortDown),
        (Some(Mark::Drill), _) => Some(Degradation::Drill),
        (Some(Mark::Penalised(penalty)), _) => Some(penalty.flaw.reason),
        (None, false) => None,
    }
}

/// The end that the reason for a move blames, and for what.
fn blame_for(reason: &Error) -> Option<(End, Degradation)> {
    match reason.cause() {
        Cause::PortDown | Cause::AddressChanged => Some((reason.end(), Degradation::PortDown)),
        _ => None,
    }
}

/// The end of a pair whose NIC is not to be used now, the first before the second.
fn blame_now([own, peer]: [(&Inventory, u8); 2]) -> Option<(End, Degradation)> {
    let at = |end, (inventory, nic)| Some((end, condition_of(inventory, nic)?));
    at(End::Local, own).or_else(|| at(End::Peer, peer))
}

/// What NCCL chose for a sender.
pub struct Primary {
    sender: Vec<u8>,
    receiver: Vec<u8>,
    subnet_prefix: Option<u8>,
    /// As they were at the first epoch. Subnet-aware routing makes them depend on the ports.
    pairs: Vec<Pair>,
}

impl Primary {
    pub fn new(config: &Config, params: &ConnectParams) -> Self {
        Self {
            sender: params.local_nics.clone(),
            receiver: params.remote_nics.clone(),
            subnet_prefix: config.subnet_aware_routing.then_some(config.subnet_prefix_len),
            pairs: Vec::new(),
        }
    }

    /// The session has begun an epoch on `rails`, for this reason.
    pub fn on_resumed(
        &mut self,
        session: &Session,
        rails: &[Rail],
        reason: Option<&Error>,
        local: &Arc<Inventory>,
    ) {
        let remote = session.peer.inventory.lock().clone().unwrap_or_default();
        if self.pairs.is_empty() {
            let side = |inventory: &Arc<Inventory>, primary: &mut Vec<u8>| Side {
                inventory: inventory.clone(),
                primary: std::mem::take(primary),
                allowed: NicSet::ALL,
            };
            let planner = Planner::new(side(local, &mut self.sender), side(&remote, &mut self.receiver));
            self.pairs = Planner { subnet_prefix: self.subnet_prefix, ..planner }.primary_pairs();
        }
        let before = session.status.lock().displaced.clone();
        let earlier = |pair| before.iter().copied().find(|earlier| earlier.pair == pair);
        let left = self.pairs.iter().copied().filter(|&pair| rails.iter().all(|rail| rail.pair != pair));
        // A reason does not say which of several rails it is about.
        let reason = reason.filter(|_| left.clone().filter(|&pair| earlier(pair).is_none()).count() == 1);
        let explain = |pair: Pair| {
            let (end, reason) = blame_now([(local, pair.sender), (&remote, pair.receiver)])
                .or_else(|| {
                    Some((End::Path, session.peer.paths.lock().penalty(pair, Instant::now())?.flaw.reason))
                })
                .or(earlier(pair).map(|earlier| (earlier.end, earlier.reason)))
                .or(reason.and_then(blame_for))
                .unwrap_or((End::Path, Degradation::PathFailed));
            Displacement { pair, end, reason }
        };
        let displaced: Vec<_> = left.clone().map(explain).collect();
        if displaced != before {
            session.status.lock().displaced = displaced.clone();
            session.send(SessionMsg::Displaced(displaced));
        }
    }
}

/// A receiver hears from its sender.
pub(super) fn adopt(session: &Session, displaced: &[Displacement]) {
    let turn = |&theirs: &Displacement| Displacement { end: theirs.end.opposite(), ..theirs };
    session.status.lock().displaced = displaced.iter().take(MAX_MEMBERS).map(turn).collect();
}

/// A session's displacements, brought up to what the inventories say now.
pub fn describe(session: &Session, displaced: &[Displacement], local: &Inventory) -> Vec<Degraded> {
    let describe = |&Displacement { pair, end, reason }: &Displacement| {
        let remote = session.peer.inventory.lock().clone().unwrap_or_default();
        let (own, peer) = match session.role {
            Role::Sender => (pair.sender, pair.receiver),
            Role::Receiver => (pair.receiver, pair.sender),
        };
        let (end, reason) = blame_now([(local, own), (&remote, peer)]).unwrap_or(match reason {
            Degradation::PortDown | Degradation::Drained | Degradation::Drill => {
                (end, Degradation::AwaitingFailback)
            }
            _ => (end, reason),
        });
        let (nic, peer_nic) = (local.name(own).into(), remote.name(peer).into());
        Degraded { reason, end, nic, peer_nic, peer_host: remote.host.clone() }
    };
    displaced.iter().map(describe).collect()
}
