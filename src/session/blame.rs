//! Decides which end a session's outage is at, and has it counted. A planned move is none.

use std::sync::Arc;
use std::time::Instant;

use super::Session;
use super::faults::Blame;
use super::nics::Ports;
use crate::error::{Cause, End, Error};
use crate::path::inventory::Inventory;
use crate::recovery::{OutageKind, Report};
use crate::transfer::Role;

/// This end's NIC and the peer's.
type Ends = (u8, u8);

#[derive(Default)]
pub struct OutageTracker {
    /// Of the epoch that runs, or ran last.
    rails: Vec<Ends>,
    /// When that began, or its last stall cleared.
    trusted_since: Option<Instant>,
    /// Requests wait for the outage, which the state machine may know before it reports that.
    is_urgent: bool,
    outage: Option<Box<Outage>>,
}

struct Outage {
    began: Instant,
    blame: Blame,
    /// It is more than a stall, which may be congestion.
    is_fault: bool,
}

impl OutageTracker {
    pub fn observe(&mut self, session: &Session, report: &Report, local: &Inventory) {
        match report {
            Report::Outage { reason, since } if self.outage.is_none() && is_fault(reason.cause()) => {
                self.begin(session, reason, *since, local)
            }
            Report::Fault(_) => self.outage.iter_mut().for_each(|outage| outage.is_fault = true),
            Report::StallCleared { .. } => self.close(session, &[]),
            Report::Resumed { rails, kind, .. } => {
                let ends = rails.iter().map(|rail| match session.role {
                    Role::Sender => (rail.pair.sender, rail.pair.receiver),
                    Role::Receiver => (rail.pair.receiver, rail.pair.sender),
                });
                let rails: Vec<_> = ends.collect();
                self.outage.iter_mut().for_each(|outage| outage.is_fault |= *kind == OutageKind::Fault);
                self.close(session, &rails);
                self.rails = rails;
            }
            _ => {}
        }
    }

    /// Requests wait at one end or the other. Only from then on is an outage a pause.
    pub fn note_urgent(&mut self, session: &Session) {
        if let (false, Some(outage)) = (std::mem::replace(&mut self.is_urgent, true), &self.outage) {
            session.totals.faults.pause(session.id, &outage.blame, Instant::now());
        }
    }

    pub fn on_end(&mut self, session: &Session, error: &Error) {
        let Some(outage) = &mut self.outage else { return };
        // A peer that has gone acknowledges nothing, through no fault of the network.
        if outage.blame.end == End::Path && error.end() == End::Peer {
            self.outage = None;
            return session.totals.faults.resume(session.id, false);
        }
        outage.is_fault |= matches!(error.cause(), Cause::RecoveryDisabled | Cause::HoldExpired);
        self.close(session, &[]);
    }

    /// Work may fail before the peer's word of its port arrives, so an outage that blames no end is looked at again.
    pub fn review(&mut self, session: &Session, ports: &dyn Ports) {
        let Some(outage) = self.outage.as_mut().filter(|outage| outage.blame.end == End::Path) else {
            return;
        };
        if let Some(blame) = at_down_port(&self.rails, &ports.inventory(), &remote(session)) {
            if self.is_urgent {
                session.totals.faults.pause(session.id, &blame, outage.began);
            }
            outage.blame = blame;
        }
    }

    /// Only the first reason counts, since a later one may be about a standby.
    fn begin(&mut self, session: &Session, reason: &Error, began: Instant, local: &Inventory) {
        let (remote, faults) = (remote(session), &session.totals.faults);
        // A reason does not say which rail it is about. A port that is back already has had the latest fault.
        let rail = self.rails.iter().rev().max_by_key(|rail| faults.last_fault_ns(local.name(rail.0)));
        let Some(&rail) = rail else { return };
        let is_at_port = matches!(reason.cause(), Cause::PortDown | Cause::AddressChanged);
        let end = if is_at_port { reason.end() } else { End::Path };
        let blame = at_down_port(&self.rails, local, &remote)
            .unwrap_or_else(|| blame(end, reason.cause(), rail, local, &remote));
        if self.is_urgent {
            faults.pause(session.id, &blame, began);
        }
        self.outage = Some(Box::new(Outage { began, blame, is_fault: false }));
    }

    /// Ends the outage. The session goes on with the `next` rails, or with none that are new.
    fn close(&mut self, session: &Session, next: &[Ends]) {
        let trusted_since = self.trusted_since.replace(Instant::now());
        self.is_urgent = false;
        let (Some(outage), Some(trusted_since)) = (self.outage.take(), trusted_since) else { return };
        let faults = &session.totals.faults;
        faults.resume(session.id, true);
        if !outage.is_fault || outage.blame.end != End::Path {
            return;
        }
        // The rails that it has left, or all if that tells nothing.
        let keeps_all = self.rails.iter().all(|rail| next.contains(rail));
        let remote = remote(session);
        for &(own, peer) in self.rails.iter().filter(|rail| keeps_all || !next.contains(rail)) {
            let (nic, peer) =
                (session.devices.nics()[usize::from(own)].name.clone(), remote.name_at_host(peer));
            faults.path_fault(&Blame { nic, peer, ..outage.blame }, outage.began, trusted_since);
        }
    }
}

fn remote(session: &Session) -> Arc<Inventory> {
    session.peer.inventory.lock().clone().unwrap_or_default()
}

fn blame(end: End, cause: Cause, (own, peer): Ends, local: &Inventory, remote: &Inventory) -> Blame {
    Blame { end, cause, nic: local.name(own).into(), peer: remote.name_at_host(peer) }
}

/// A port of these rails that is down, this end's before the peer's.
fn at_down_port(rails: &[Ends], local: &Inventory, remote: &Inventory) -> Option<Blame> {
    let own = rails.iter().find(|rail| local.is_down(rail.0)).map(|rail| (End::Local, rail));
    let (end, &rail) =
        own.or_else(|| Some((End::Peer, rails.iter().find(|rail| remote.is_down(rail.1))?)))?;
    Some(blame(end, Cause::PortDown, rail, local, remote))
}

fn is_fault(cause: Cause) -> bool {
    use Cause::*;
    matches!(
        cause,
        PortDown
            | AddressChanged
            | AddressUnresolved
            | RetryExceeded
            | RnrRetryExceeded
            | QpFailed
            | Stall
            | DeadRoute
            | LossyRoute
            | ProbeFailed
    )
}
