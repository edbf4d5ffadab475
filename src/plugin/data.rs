//! The data path: from a handle to its comm, under that comm's own lock.
//!
//! Each call locks once, and its steps hand the lock on. A step inlines its usual case, and leaves any other to
//! [`out_of_line`]. Results go to closures, so that the usual case has none to build or take apart.

use super::report::unless_delayed;
use super::{BufferDesc, Hint, Lookup, Open, ProfiledQp, Route};
use crate::comm::{Comm, Posted, Tested, poison_on_panic, stale_request};
use crate::error::{Error, Result, error};
use crate::handle::{Handle, Kind};
use crate::session::{COMMS, CommSlot};
use crate::sys::hint::unlikely;
use crate::sys::lock::FilledGuard;
use crate::transfer::{MAX_GROUP, Role};

/// NCCL's profiler, as one call of `isend` or `irecv` offers its buffers to it. No lock is held while it runs.
pub trait Profiler {
    /// Returns the event that it has started for the buffer at this position, or 0. `None` follows the last buffer.
    fn start(&self, request: Handle, qp: ProfiledQp, position: usize) -> Option<usize>;
}

/// Where `irecv` stores its request.
pub trait RecvRequest {
    /// What NCCL has left there. It leaves a null request.
    fn take_hint(&self) -> Hint;
    fn set(self, request: Handle);
}

/// A locked slot that has a comm.
#[repr(transparent)]
pub struct Locked(FilledGuard<'static, CommSlot>);

/// These cannot panic or wait, so an entry point may call them with no guard.
impl Locked {
    /// Locks the handle's slot, which may hold another comm than the handle was made for.
    #[inline(always)]
    pub fn try_slot_of(handle: Handle) -> Option<Self> {
        FilledGuard::new(COMMS.of(handle).try_lock()?).map(Self)
    }

    #[inline(always)]
    pub fn try_comm(comm: Handle) -> Option<Self> {
        Self::try_slot_of(comm)?.if_holds(comm)
    }

    /// How a send is to be made. `None` declines it, as for most on which the caller spins.
    #[inline(always)]
    pub fn route(&mut self, desc: BufferDesc) -> Option<Route> {
        self.slot().comm.route(desc)
    }

    /// The first step of `test`.
    #[inline(always)]
    pub fn look_up(&mut self, request: Handle, answer: &impl Answer) -> Lookup {
        let found = self.slot().comm.look_up(
            request,
            #[inline(always)]
            |position, size| answer.set_size(position, size),
        );
        if let Lookup::Done = found {
            answer.set_done();
        }
        found
    }

    #[inline(always)]
    fn if_holds(mut self, comm: Handle) -> Option<Self> {
        (self.slot().handle == comm).then_some(self)
    }

    #[inline(always)]
    fn slot(&mut self) -> &mut CommSlot {
        self.0.get()
    }
}

impl Locked {
    /// Waits for a comm's lock.
    pub fn comm(comm: Handle) -> Result<Self> {
        Self::slot_of(comm).and_then(|locked| locked.if_holds(comm)).ok_or_else(|| stale_comm(comm))
    }

    fn slot_of(handle: Handle) -> Option<Self> {
        FilledGuard::new(COMMS.of(handle).lock()).map(Self)
    }

    #[inline(always)]
    fn run<T>(&mut self, action: impl FnOnce(&mut Comm) -> T) -> T {
        poison_on_panic(&mut self.slot().comm, action)
    }
}

/// Calls `accept` with the request unless the send is declined. `route` is what [`Locked::route`] has just given.
#[inline(always)]
pub fn isend(
    mut locked: Locked,
    route: Route,
    desc: BufferDesc,
    accept: impl FnOnce(Handle),
    profiler: impl Profiler,
) -> Result<()> {
    match locked.run(
        #[inline(always)]
        |comm| comm.try_isend(route, desc),
    ) {
        Some(posted) => finish_post(locked, posted, accept, profiler),
        None => out_of_line(move || isend_any(locked, desc, accept, profiler)),
    }
}

/// [`isend`] with no route.
#[inline(always)]
pub fn isend_any(
    mut locked: Locked,
    desc: BufferDesc,
    accept: impl FnOnce(Handle),
    profiler: impl Profiler,
) -> Result<()> {
    match locked.run(|comm| comm.isend(desc)) {
        Ok(posted) => finish_post(locked, posted, accept, profiler),
        Err(error) => {
            drop(locked);
            unless_delayed(Err(error), ())
        }
    }
}

/// Like [`isend`]. `desc` is asked for each position below `count`, if that is valid.
#[inline(always)]
pub fn irecv(
    comm: Handle,
    count: usize,
    desc: impl Fn(usize) -> BufferDesc + Copy,
    out: impl RecvRequest,
    profiler: impl Profiler,
) -> Result<()> {
    let Some(mut locked) = Locked::try_comm(comm) else {
        return out_of_line(move || irecv_any(Locked::comm(comm), count, &desc, out, profiler));
    };
    match locked.run(
        #[inline(always)]
        |comm| comm.try_irecv(count, desc),
    ) {
        Some(posted) => finish_post(locked, posted, move |request| out.set(request), profiler),
        None => out_of_line(move || irecv_any(Ok(locked), count, &desc, out, profiler)),
    }
}

#[inline(always)]
fn irecv_any(
    locked: Result<Locked>,
    count: usize,
    desc: &dyn Fn(usize) -> BufferDesc,
    out: impl RecvRequest,
    profiler: impl Profiler,
) -> Result<()> {
    let (hint, mut locked) = (out.take_hint(), locked?);
    let posted = locked.run(|comm| comm.irecv(count, hint, desc))?;
    finish_post(locked, posted, move |request| out.set(request), profiler)
}

#[inline(always)]
fn finish_post(
    locked: Locked,
    posted: Posted,
    accept: impl FnOnce(Handle),
    profiler: impl Profiler,
) -> Result<()> {
    match posted {
        Posted::Declined => {}
        Posted::Accepted(request) => accept(request),
        Posted::Observed(request) => {
            unlikely();
            accept(request);
            observe_post(locked, request, profiler);
        }
    }
    Ok(())
}

#[inline(always)]
fn observe_post(mut locked: Locked, request: Handle, profiler: impl Profiler) {
    let Some(qp) = locked.run(
        #[inline(always)]
        |comm| comm.observe_post(request),
    ) else {
        return;
    };
    let slot = locked.0.unlock();
    for position in 0..MAX_GROUP {
        let Some(event) = profiler.start(request, qp, position) else { break };
        if event != 0
            && let Some(slot) = slot.lock().as_deref_mut()
        {
            slot.comm.observers.keep_event(request, position, event);
        }
    }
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

/// Where `test` answers.
pub trait Answer {
    fn set_size(&self, position: usize, size: u32);
    fn set_done(&self);
    /// Stops an event of NCCL's profiler. No lock is held.
    fn stop(event: usize);
}

/// All steps of `test`, for a caller that may have to wait for the lock.
pub fn test(request: Handle, answer: impl Answer) -> Result<()> {
    let mut locked = Locked::slot_of(request).ok_or_else(|| stale_request(request))?;
    match locked.look_up(request, &answer) {
        Lookup::Done => Ok(()),
        Lookup::Open(open) => poll_and_test(locked, open, request, answer),
        Lookup::Other => finish_test(locked, request, answer),
    }
}

/// The second step of `test`, for a request that the first found open.
#[inline(always)]
pub fn poll_and_test<A: Answer>(mut locked: Locked, open: Open, request: Handle, answer: A) -> Result<()> {
    match locked.run(
        #[inline(always)]
        |comm| {
            comm.poll_and_test(
                open,
                request,
                #[inline(always)]
                |position, size| answer.set_size(position, size),
            )
        },
    ) {
        Some(Tested::Pending) => {}
        Some(Tested::Done) => answer.set_done(),
        Some(Tested::Observed) => {
            unlikely();
            answer.set_done();
            let role = if open == Open::UndeliveredSend { Role::Sender } else { Role::Receiver };
            observe_done::<A>(locked, role, request);
        }
        None => return out_of_line(move || finish_test(locked, request, answer)),
    }
    Ok(())
}

/// The last step of `test`. Once the request is done, it releases it and answers.
#[inline(always)]
pub fn finish_test<A: Answer>(mut locked: Locked, request: Handle, answer: A) -> Result<()> {
    let is_done = locked.run(
        #[inline(always)]
        |comm| {
            comm.finish_test(
                request,
                #[inline(always)]
                |position, size| answer.set_size(position, size),
            )
        },
    );
    wake_if_asked(locked.slot());
    if !matches!(is_done, Ok(true)) {
        drop(locked);
        return unless_delayed(is_done.map(drop), ());
    }
    answer.set_done();
    if locked.slot().comm.observers.watch_completions() && !request.is(Kind::Flush) {
        observe_done::<A>(
            locked,
            if request.is(Kind::Send) { Role::Sender } else { Role::Receiver },
            request,
        );
    }
    Ok(())
}

/// Follows the release of a send or a receive.
#[inline(always)]
fn observe_done<A: Answer>(mut locked: Locked, role: Role, request: Handle) {
    let event = locked.run(
        #[inline(always)]
        |comm| {
            (comm.messages_of(role, request) == 1).then(
                #[inline(always)]
                || comm.observe_done(role, request, 0),
            )
        },
    );
    let Some(event) = event else { return observe_group_done::<A>(locked, request) };
    drop(locked);
    if event != 0 {
        A::stop(event);
    }
}

#[cold]
#[inline(never)]
fn observe_group_done<A: Answer>(mut locked: Locked, request: Handle) {
    let mut events = [0; MAX_GROUP];
    locked.run(|comm| {
        for (position, event) in events.iter_mut().enumerate().take(comm.messages_of(Role::Receiver, request))
        {
            *event = comm.observe_done(Role::Receiver, request, position);
        }
    });
    drop(locked);
    events.into_iter().filter(|&event| event != 0).for_each(A::stop);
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
