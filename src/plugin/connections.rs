//! Making and closing comms, and registering memory on them.

use std::sync::Arc;

use super::connects::ConnectArgs;
use super::data::{stale_comm, with_slot};
use super::instance::Instance;
use super::lifecycle::{self, Resolved};
use super::report::{report_tolerable, unless_delayed};
use super::{HANDLE_LEN, RegMrArgs};
use crate::control::connect_handle::ConnectHandle;
use crate::error::{Error, Result, error};
use crate::handle::Handle;
use crate::observe::origin::Origin;
use crate::recovery::Outcome;
use crate::session::{Session, memory};
use crate::transfer::Role;

pub fn listen(context: Handle, dev: i32) -> Result<(Handle, [u8; HANDLE_LEN])> {
    let Resolved { instance, device, .. } =
        lifecycle::resolve(context, dev).map_err(in_this_process("listen"))?;
    instance.listeners.listen(context, device).map(|(listener, handle)| (listener, handle.encode()))
}

/// Begins or polls a connect, and returns a null handle until it is done. `traffic_class` overrides the context's.
pub fn connect(
    context: Handle,
    dev: i32,
    traffic_class: Option<u8>,
    handle: &[u8; HANDLE_LEN],
) -> Result<Handle> {
    let Resolved { instance, device, traffic_class: inherited } =
        lifecycle::resolve(context, dev).map_err(in_this_process("connect"))?;
    let handle = ConnectHandle::decode(handle).map_err(in_this_process("connect"))?;
    let args = ConnectArgs { context, dev, device, traffic_class: traffic_class.or(inherited), handle };
    unless_delayed(instance.connects.connect(&args), Handle::NULL).inspect(yield_if_pending)
}

/// Names this end, in an error that comes before there is a session to name both.
fn in_this_process(call: &str) -> impl FnOnce(Error) -> Error {
    move |error| {
        let Origin { host, pid, .. } = Origin::here();
        error.context(format_args!("{call} failed in {host} pid {pid}"))
    }
}

/// Returns the next connection, or a null handle if none is ready.
pub fn accept(listener: Handle) -> Result<Handle> {
    unless_delayed(instance_of(listener)?.listeners.accept(listener), Handle::NULL).inspect(yield_if_pending)
}

/// Yields the CPU: NCCL retries in a busy loop, perhaps on the core that the workers need.
fn yield_if_pending(comm: &Handle) {
    if comm.is_null() {
        std::thread::yield_now();
    }
}

pub fn close_listener(listener: Handle) -> Result<()> {
    if listener.is_null() { Ok(()) } else { instance_of(listener)?.listeners.close(listener) }
}

fn instance_of(listener: Handle) -> Result<Arc<Instance>> {
    lifecycle::running_instance()
        .ok_or_else(|| error!(InvalidArgument, "listen comm {listener} is stale: nothing listens"))
}

pub fn close(comm: Handle, role: Role) -> Result<()> {
    if comm.is_null() {
        return Ok(());
    }
    let session = with_slot(comm, stale_comm, |slot| {
        if slot.handle != comm {
            return Err(stale_comm(comm));
        }
        if slot.session.role != role {
            return Err(error!(
                InvalidArgument,
                "closeSend and closeRecv were mixed up for {}", slot.session
            ));
        }
        slot.handle = comm.next_generation();
        Ok(slot.session.clone())
    })?;
    session.close(Outcome::Closed);
    Ok(())
}

pub fn register(comm: Handle, request: RegMrArgs) -> Result<Handle> {
    let session = session_of(comm)?;
    if request.address == 0 {
        return Err(error!(InvalidArgument, "{session}: cannot register a NULL buffer"));
    }
    // NCCL tries a user's buffer in several ways, and then does without.
    memory::register(&session, request).inspect_err(report_tolerable)
}

/// Drops a registration. After a failed set-up NCCL passes a null handle, perhaps with a null comm.
pub fn deregister(comm: Handle, memory: Handle) -> Result<()> {
    if memory.is_null() { Ok(()) } else { memory::deregister(&*session_of(comm)?, memory) }
}

fn session_of(comm: Handle) -> Result<Arc<Session>> {
    with_slot(comm, stale_comm, |slot| {
        if slot.handle == comm { Ok(slot.session.clone()) } else { Err(stale_comm(comm)) }
    })
}
