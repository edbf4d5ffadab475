//! The data path: from a handle to its comm, under that comm's own lock.

use super::report::unless_delayed;
use super::{BufferDesc, Posted, ProfilerEvents, Tested};
use crate::comm::{poison_on_panic, stale_request};
use crate::error::{Error, Result, error};
use crate::handle::Handle;
use crate::session::{COMMS, CommSlot};

#[inline(always)]
pub fn isend(comm: Handle, desc: BufferDesc) -> Result<Posted> {
    let posted = with_slot(
        comm,
        stale_comm,
        #[inline(always)]
        |slot| slot.comm_of(comm).ok_or_else(|| stale_comm(comm))?.isend(desc),
    );
    unless_delayed(posted, Posted::DECLINED)
}

#[inline(always)]
pub fn irecv(comm: Handle, count: usize, desc: impl Fn(usize) -> BufferDesc) -> Result<Posted> {
    with_slot(
        comm,
        stale_comm,
        #[inline(always)]
        |slot| slot.comm_of(comm).ok_or_else(|| stale_comm(comm))?.irecv(count, desc),
    )
}

/// A null handle means that there is nothing to wait for.
#[inline(always)]
pub fn iflush(comm: Handle, count: usize, desc: impl Fn(usize) -> BufferDesc) -> Result<Handle> {
    with_slot(
        comm,
        stale_comm,
        #[inline(always)]
        |slot| {
            let request = slot.comm_of(comm).ok_or_else(|| stale_comm(comm))?.iflush(count, desc);
            wake_if_asked(slot);
            request
        },
    )
}

/// Once the request is done, calls `set_size` with each buffer's position and size, and releases it.
#[inline(always)]
pub fn test(request: Handle, set_size: impl FnMut(usize, u32)) -> Result<Tested> {
    let tested = with_slot(
        request,
        stale_request,
        #[inline(always)]
        |slot| {
            let tested = slot.comm.test(request, set_size);
            if matches!(tested, Ok(Tested::Blocked) | Err(_)) {
                wake_if_asked(slot);
            }
            tested
        },
    );
    unless_delayed(tested, Tested::Pending)
}

#[inline(always)]
pub fn keep_profiler_events(request: Handle, events: &ProfilerEvents) {
    if let Some(slot) = COMMS.of(request).lock().as_deref_mut() {
        slot.comm.observers.keep_events(request, events);
    }
}

#[inline(always)]
pub fn take_profiler_events(request: Handle) -> Option<ProfilerEvents> {
    COMMS.of(request).lock().as_deref_mut()?.comm.observers.take_events(request)
}

/// Runs `action` on whatever is in the handle's slot now, which may not be what the handle was made for.
#[inline(always)]
pub(super) fn with_slot<T>(
    handle: Handle,
    stale: fn(Handle) -> Error,
    action: impl FnOnce(&mut CommSlot) -> Result<T>,
) -> Result<T> {
    let mut slot = COMMS.of(handle).lock();
    let Some(slot) = slot.as_deref_mut() else { return Err(stale(handle)) };
    poison_on_panic(slot, action)
}

/// A fault that another call meets is left to the next `test` that has to wait, or to the tick.
#[inline(always)]
fn wake_if_asked(slot: &mut CommSlot) {
    if slot.comm.take_wake() {
        wake(slot);
    }
}

#[cold]
#[inline(never)]
fn wake(slot: &CommSlot) {
    slot.session.wake();
}

#[cold]
pub(super) fn stale_comm(comm: Handle) -> Error {
    error!(InvalidArgument, "comm {comm} is NULL or stale: it was already closed, or never made")
}
