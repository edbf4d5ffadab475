//! The data path: from a handle to its comm, under that comm's own lock.

use super::report::unless_delayed;
use super::{BufferDesc, Posted, ProfilerEvents};
use crate::comm::{Comm, Tested, poison_on_panic, stale_request};
use crate::error::{Error, Result, error};
use crate::handle::{Handle, Kind};
use crate::session::{COMMS, CommSlot};

/// The short way. `None` has no effect, and leaves the call to [`send`].
#[inline(always)]
pub fn send_plain(comm: Handle, posting: BufferDesc) -> Option<Handle> {
    poison_on_panic(
        COMMS.of(comm).try_lock()?.as_deref_mut()?.comm_of(comm)?,
        #[inline(always)]
        |comm| comm.send_plain(posting),
    )
}

#[inline(always)]
pub fn receive_plain(comm: Handle, posting: BufferDesc) -> Option<Handle> {
    poison_on_panic(
        COMMS.of(comm).try_lock()?.as_deref_mut()?.comm_of(comm)?,
        #[inline(always)]
        |comm| comm.receive_plain(posting),
    )
}

#[inline(always)]
pub fn test_plain(request: Handle) -> Option<Tested> {
    poison_on_panic(
        &mut COMMS.of(request).try_lock()?.as_deref_mut()?.comm,
        #[inline(always)]
        |comm| comm.test_plain(request),
    )
}

pub fn send(comm: Handle, posting: BufferDesc) -> Result<Posted> {
    unless_delayed(with_comm(comm, |comm| comm.send(posting)), Posted::DECLINED)
}

pub fn receive(comm: Handle, count: usize, posting: impl Fn(usize) -> BufferDesc) -> Result<Posted> {
    with_comm(comm, |comm| comm.receive(count, posting))
}

/// A null handle means that there is nothing to wait for.
pub fn flush(comm: Handle, count: usize, posting: impl Fn(usize) -> BufferDesc) -> Result<Handle> {
    with_comm(comm, |comm| comm.flush(count, posting))
}

/// Once the request is done, calls `report` with each position and size, and releases it. Then, with no lock held,
/// `stop` gets any events that the profiler keeps for it.
pub fn test(request: Handle, mut report: impl FnMut(usize, u32), stop: fn(ProfilerEvents)) -> Result<bool> {
    let tested = with_slot(request, stale_request, |CommSlot { comm, .. }| {
        comm.unless_poisoned()?;
        let is_done = if request.is(Kind::Receive) {
            comm.test_receive(request, report)?
        } else if request.is(Kind::Send) {
            comm.test_send(request)?.map(|size| report(0, size)).is_some()
        } else {
            comm.test_flush(request)?
        };
        Ok((is_done, is_done.then(|| comm.take_profiler_events(request)).flatten()))
    });
    let (is_done, events) = unless_delayed(tested, (false, None))?;
    events.into_iter().for_each(stop);
    Ok(is_done)
}

pub fn keep_profiler_events(request: Handle, events: ProfilerEvents) {
    COMMS.of(request).lock().iter_mut().for_each(|seat| seat.comm.keep_profiler_events(request, events));
}

#[inline(always)]
fn with_comm<T>(comm: Handle, action: impl FnOnce(&mut Comm) -> Result<T>) -> Result<T> {
    with_slot(comm, stale_comm, |seat| {
        let comm = seat.comm_of(comm).ok_or_else(|| stale_comm(comm))?;
        comm.unless_poisoned()?;
        action(comm).map_err(|error| comm.label_error(error))
    })
}

/// Runs `action` on whatever sits in the handle's slot now, which may not be what the handle was made for.
#[inline(always)]
pub(super) fn with_slot<T>(
    handle: Handle,
    stale: fn(Handle) -> Error,
    action: impl FnOnce(&mut CommSlot) -> Result<T>,
) -> Result<T> {
    let mut seat = COMMS.of(handle).lock();
    let Some(seat) = seat.as_deref_mut() else { return Err(stale(handle)) };
    let outcome = poison_on_panic(seat, action);
    if seat.comm.fault_pending {
        wake_for_fault(seat);
    }
    outcome
}

#[cold]
fn wake_for_fault(seat: &mut CommSlot) {
    seat.comm.fault_pending = false;
    seat.session.wake();
}

#[cold]
pub(super) fn stale_comm(comm: Handle) -> Error {
    error!(InvalidArgument, "comm {comm} is NULL or stale: it was already closed, or never made")
}
