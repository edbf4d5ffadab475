//! The data path: from a handle to its comm, under that comm's own lock.
//!
//! Each call locks once. It inlines the case of one buffer on one QP, and hands the lock on for any other. Results go
//! to closures, so that the inlined case has none to build or take apart.

use super::report::unless_delayed;
use super::{BufferDesc, ProfiledQp, ProfilerEvents};
use crate::comm::{Comm, Posted, Tested, poison_on_panic, stale_request};
use crate::error::{Error, Result, error};
use crate::handle::Handle;
use crate::session::{COMMS, CommSlot};
use crate::sys::lock::SpinGuard;

/// A locked slot that has a comm.
struct Locked(SpinGuard<'static, Option<Box<CommSlot>>>);

impl Locked {
    #[inline(always)]
    fn new(guard: SpinGuard<'static, Option<Box<CommSlot>>>) -> Option<Self> {
        guard.is_some().then(|| Self(guard))
    }

    #[inline(always)]
    fn slot(&mut self) -> &mut CommSlot {
        self.0.as_deref_mut().expect("a slot is not emptied while it is locked")
    }

    #[inline(always)]
    fn run<T>(&mut self, action: impl FnOnce(&mut Comm) -> T) -> T {
        poison_on_panic(&mut self.slot().comm, action)
    }
}

/// Calls `accept` with the request unless the send is declined. `profile` may follow, with no lock held.
#[inline(always)]
pub fn isend(
    comm: Handle,
    desc: BufferDesc,
    accept: impl FnOnce(Handle),
    profile: impl FnOnce(Handle, ProfiledQp),
) -> Result<()> {
    with_comm(
        comm,
        #[inline(always)]
        move |mut locked| match locked.run(
            #[inline(always)]
            |comm| comm.try_isend(desc),
        ) {
            Some(posted) => finish_post(locked, posted, accept, profile),
            None => out_of_line(move || {
                match locked.run(
                    #[inline(always)]
                    |comm| comm.isend(desc),
                ) {
                    Ok(posted) => finish_post(locked, posted, accept, profile),
                    Err(error) => {
                        drop(locked);
                        unless_delayed(Err(error), ())
                    }
                }
            }),
        },
    )
}

/// Like [`isend`]. `desc` is asked for each position below `count`, if that is valid.
#[inline(always)]
pub fn irecv(
    comm: Handle,
    count: usize,
    desc: impl Fn(usize) -> BufferDesc,
    accept: impl FnOnce(Handle),
    profile: impl FnOnce(Handle, ProfiledQp),
) -> Result<()> {
    with_comm(
        comm,
        #[inline(always)]
        move |mut locked| {
            if count == 1
                && let Some(posted) = locked.run(
                    #[inline(always)]
                    |comm| comm.try_irecv(|| desc(0)),
                )
            {
                return finish_post(locked, posted, accept, profile);
            }
            out_of_line(move || {
                let posted = locked.run(
                    #[inline(always)]
                    |comm| comm.irecv(count, desc),
                )?;
                finish_post(locked, posted, accept, profile)
            })
        },
    )
}

#[inline(always)]
fn finish_post(
    mut locked: Locked,
    posted: Posted,
    accept: impl FnOnce(Handle),
    profile: impl FnOnce(Handle, ProfiledQp),
) -> Result<()> {
    match posted {
        Posted::Declined => {}
        Posted::Accepted(request) => accept(request),
        Posted::Observed(request) => {
            accept(request);
            return out_of_line(move || {
                let qp = locked.run(|comm| comm.observe_post(request));
                drop(locked);
                if let Some(qp) = qp {
                    profile(request, qp);
                }
                Ok(())
            });
        }
    }
    Ok(())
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

/// Once the request is done, releases it, and calls `set_size` with each buffer's position and size, and `set_done`.
/// Then, with no lock held, `stop` gets any events that the profiler has open for it.
#[inline(always)]
pub fn test(
    request: Handle,
    set_size: impl Fn(usize, u32),
    set_done: impl FnOnce(),
    stop: impl FnOnce(&ProfilerEvents),
) -> Result<()> {
    with_lock(
        request,
        stale_request,
        #[inline(always)]
        move |mut locked| match locked.run(
            #[inline(always)]
            |comm| comm.poll_and_test(request),
        ) {
            Some(Tested::Pending) => Ok(()),
            Some(Tested::Done { size }) => {
                set_size(0, size);
                set_done();
                Ok(())
            }
            None => out_of_line(move || {
                let is_done = locked.run(
                    #[inline(always)]
                    |comm| comm.finish_test(request, set_size),
                );
                wake_if_asked(locked.slot());
                if !matches!(is_done, Ok(true)) {
                    drop(locked);
                    return unless_delayed(is_done.map(drop), ());
                }
                set_done();
                if let Some(events) = locked.slot().comm.observers.take_events(request) {
                    drop(locked);
                    stop(&events);
                }
                Ok(())
            }),
        },
    )
}

#[inline(always)]
pub fn keep_profiler_events(request: Handle, events: &ProfilerEvents) {
    if let Some(slot) = COMMS.of(request).lock().as_deref_mut() {
        slot.comm.observers.keep_events(request, events);
    }
}

/// Locks the handle's slot, which may hold another comm than the handle was made for.
#[inline(always)]
fn with_lock(
    handle: Handle,
    stale: fn(Handle) -> Error,
    body: impl FnOnce(Locked) -> Result<()>,
) -> Result<()> {
    match COMMS.of(handle).try_lock() {
        Some(guard) => body(Locked::new(guard).ok_or_else(|| stale(handle))?),
        None => out_of_line(move || body(Locked::new(COMMS.of(handle).lock()).ok_or_else(|| stale(handle))?)),
    }
}

#[inline(always)]
fn with_comm(comm: Handle, body: impl FnOnce(Locked) -> Result<()>) -> Result<()> {
    with_lock(
        comm,
        stale_comm,
        #[inline(always)]
        move |mut locked| {
            if locked.slot().handle == comm { body(locked) } else { Err(stale_comm(comm)) }
        },
    )
}

/// Keeps `body`, and the registers that it needs, out of its caller. `cold` only has the caller favour its own code.
#[cold]
#[inline(never)]
fn out_of_line(body: impl FnOnce() -> Result<()>) -> Result<()> {
    body()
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
