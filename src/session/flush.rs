//! A session's part in its comm's flushes: all that can block.
//!
//! Dropping a comm's readers waits for their reads. That happens under the lock of the registrations, so that no
//! `deregMr` returns meanwhile.

use std::sync::Arc;

use super::Session;
use super::nics::Nics;
use crate::device::Nic;
use crate::error::Result;
use crate::rdma::factory::QpFactory;
use crate::rdma::loopback::Loopback;
use crate::verbs::Address;

/// The loopback QPs of an epoch on `rails`. It makes no verbs call.
pub(super) fn loopback(
    session: &Session,
    nics: &Nics,
    factory: &QpFactory,
    rails: &[(Arc<Nic>, Address)],
) -> Loopback {
    // A QP that all peers share counts against none of them.
    let factory = QpFactory { owner: session.peers.me.key, ..factory.clone() };
    let inventory = nics.ports.inventory();
    nics.loopbacks.loopback(&factory, rails, |nic| inventory.nics[nic.index].revision)
}

/// Gives a receiver the loopback of an epoch that is about to run, unless it is not to flush. Returns any loopback QPs
/// that it was the last to use.
pub(super) fn resume(session: &Session, loopback: Option<Loopback>) -> Option<Box<dyn Send>> {
    // Its next flush would otherwise queue for a worker, behind the other moves. That flush reports any failure.
    let has_flushed = session.with_comm(|comm| comm.flusher.has_flushed()).unwrap_or(false);
    let readers = loopback.as_ref().filter(|_| has_flushed).and_then(|loopback| loopback.open(0).ok());
    let last = session.with_comm(|comm| comm.flusher.resume(loopback, readers)).ok().flatten();
    last.and_then(Loopback::release)
}

pub(super) fn awaits_readers(session: &Session) -> bool {
    session.with_comm(|comm| comm.flusher.unopened()).is_ok_and(|unopened| unopened.is_some())
}

/// Opens readers, if a flush waits for them.
pub(super) fn open_readers(session: &Session) {
    if let Ok(Some((loopback, losses))) = session.with_comm(|comm| comm.flusher.unopened()) {
        let opened = loopback.open(losses);
        let _registrations = session.memory.registrations.lock();
        drop(session.with_comm(|comm| comm.install_readers(opened)));
    }
}

/// Flushes what the NICs of a fenced epoch wrote to the GPU, and so finishes every open flush.
pub(super) fn final_flush(session: &Session) -> Result<()> {
    let _registrations = session.memory.registrations.lock();
    let (loopback, readers, samples) = session.with_comm(|comm| {
        let samples: Vec<_> = comm.regions.on_gpu().map(|region| (region.address, region.keys)).collect();
        (comm.flusher.unsettled(), comm.flusher.take_readers(), samples)
    })?;
    drop(readers);
    if let Some(loopback) = loopback {
        loopback.final_flush(&samples);
    }
    session.with_comm(|comm| comm.flusher.settle())
}

/// When this returns, no flush of the ended session reads memory.
pub(super) fn stop(session: &Session) {
    let _registrations = session.memory.registrations.lock();
    drop(session.with_comm(|comm| comm.flusher.take_readers()));
}
