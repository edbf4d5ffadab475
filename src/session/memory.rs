//! `regMr` and `deregMr`, and the move of a session's memory to other NICs.

use std::os::fd::RawFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::limits::Limit;
use super::reach::Reach;
use super::registrations::{Entry, Moved, Registrations};
use super::{Session, flush, staging};
use crate::comm::{Comm, Use};
use crate::device::{Device, MemoryKind, Nic, Request, Rights};
use crate::error::{Result, error};
use crate::handle::Handle;
use crate::rdma::fault::PathFault;
use crate::rdma::loopback::Loopback;
use crate::recovery::Outcome;
use crate::transfer::Role;
use crate::transfer::memory::{Region, unknown_handle};
use crate::verbs::Mr;

/// How long a send that was never tested may go without progress, and how long it may take in all.
const LINGER_IDLE: Duration = Duration::from_secs(1);
const LINGER_TOTAL: Duration = Duration::from_secs(5);
const LINGER_POLL: Duration = Duration::from_micros(100);

pub struct RegMrArgs {
    pub address: usize,
    pub len: usize,
    pub kind: MemoryKind,
    pub dma_buf: Option<(RawFd, u64)>,
}

/// What a session has registered, and on what terms.
pub(super) struct Memory {
    pub registrations: Mutex<Registrations>,
    pub reach: Reach,
    /// The thread that first registered.
    pub first_thread: OnceLock<u32>,
    /// The peer is this process.
    is_loopback: bool,
    limit: Arc<Limit>,
}

impl Memory {
    pub fn new(role: Role, device: &Arc<Device>, limit: &Arc<Limit>, is_loopback: bool) -> Self {
        Self {
            registrations: Mutex::new(Registrations::new(
                if role == Role::Sender { Mr::lkey } else { Mr::rkey },
                device,
            )),
            reach: Reach::default(),
            first_thread: OnceLock::new(),
            is_loopback,
            limit: limit.clone(),
        }
    }
}

pub fn register(session: &Session, args: RegMrArgs) -> Result<Handle> {
    let attempt = |rights| session.count_incidents(|| register_with(session, &args, rights));
    let registered = match session.role {
        Role::Receiver => attempt(Rights::Receive),
        // NCCL registers user buffers on a loopback comm first, counting on later hits from either kind of comm.
        // Read-only memory can be sent from, but not registered for writing.
        Role::Sender if session.memory.is_loopback => {
            attempt(Rights::Receive).or_else(|_| attempt(Rights::Send))
        }
        Role::Sender => attempt(Rights::Send),
    };
    registered.map_err(|error| error.context(session))
}

fn register_with(session: &Session, args: &RegMrArgs, rights: Rights) -> Result<Handle> {
    let &RegMrArgs { address, len, kind, dma_buf } = args;
    let on_gpu = kind == MemoryKind::Gpu;
    let registration = session.devices.register(Request { addr: address, len, kind, dma_buf, rights })?;
    let (bytes, region) = (registration.region_len() as u64, registration.region_id());
    let reservation = session.memory.limit.take_shared(session.peer.key, bytes, region)?;

    session.memory.first_thread.get_or_init(|| nix::unistd::gettid().as_raw() as u32);
    let mut registrations = session.memory.registrations.lock();
    let handle = registrations.add(Entry::new(registration, on_gpu, reservation), |keys, refusal| {
        if let Some(fault) = refusal {
            session.memory.reach.leave(session, fault);
        }
        session.with_comm(|comm| {
            if on_gpu && session.role == Role::Receiver {
                comm.flusher.reserve();
            }
            comm.regions.insert(Region { address: address as u64, len: len as u64, on_gpu, keys })
        })?
    })?;
    if on_gpu {
        session.memory.reach.check_new(session, handle);
    }
    Ok(handle)
}

/// When this succeeds, neither the NIC nor a thread touches the memory for this session.
pub fn deregister(session: &Session, memory: Handle) -> Result<()> {
    let usage = session.with_comm(|comm| {
        if comm.regions.contains(memory) && comm.use_of(memory) != Use::None {
            comm.progress();
        }
        comm.regions.contains(memory).then(|| comm.use_of(memory))
    })?;
    let is_in_use = match usage.ok_or_else(|| unknown_handle(memory))? {
        Use::None => false,
        Use::Read => linger(session, |comm| comm.use_of(memory) != Use::None),
        Use::Written => true,
    };
    if is_in_use {
        let error = error!(
            BufferDeregistered,
            "a buffer was deregistered with a request still open, as after an abort. Look for an earlier error in \
             that process's log"
        );
        session.abort(Outcome::Failed, error.secondary());
        // A failure is in the status.
        drop(staging::stop(session));
        if session.with_comm(|comm| comm.flusher.is_busy())? {
            flush::stop(session);
        }
    }
    let mut registrations = session.memory.registrations.lock();
    session.with_comm(|comm| comm.regions.remove(memory))?;
    let entry = registrations.remove(memory);
    if !registrations.has_gpu_memory() {
        session.memory.reach.allow_all(session);
    }
    drop(registrations);
    session.count_incidents(|| entry.map(drop)).ok_or_else(|| unknown_handle(memory))?;
    // Another holder may keep the MR alive. After an error, NCCL does not free the buffer.
    match session.status.lock().failed_fence.as_ref().filter(|_| is_in_use) {
        Some(cause) => Err(cause.context(format_args!("{session}: the NIC may still use the buffer"))),
        None => Ok(()),
    }
}

/// Gives work that needs no help from the peer a short time to finish. True if it `is_busy` even so.
pub(super) fn linger(session: &Session, is_busy: impl Fn(&Comm) -> bool) -> bool {
    let mut waiting = None;
    loop {
        let busy = session.with_comm(|comm| {
            if is_busy(comm) {
                comm.progress();
            }
            let is_hopeless = comm.failure().or(comm.nak()).is_some()
                || comm.stall().is_some_and(|stall| !stall.is_straggler);
            is_busy(comm).then(|| (comm.progress_mark(), is_hopeless))
        });
        let Ok(Some((mark, is_hopeless))) = busy else { return false };
        let now = Instant::now();
        let (began, last_mark, moved) = waiting.get_or_insert((now, mark, now));
        if std::mem::replace(last_mark, mark) != mark {
            *moved = now;
        }
        // An abort closes thousands of comms, and must not wait on each for a network that is down.
        let quiet_since =
            session.status.lock().outage.as_ref().map_or(*moved, |(_, since)| *since.min(moved));
        if is_hopeless || now >= quiet_since + LINGER_IDLE || now >= *began + LINGER_TOTAL {
            return true;
        }
        std::thread::sleep(LINGER_POLL);
    }
}

/// Registers all of a running session's memory on the NICs of a move too. With none, it gives that move up.
pub(super) fn prepare_move(session: &Session, rails: Vec<Arc<Nic>>) -> Result<(), PathFault> {
    let mut registrations = session.memory.registrations.lock();
    let prepared = registrations.prepare(rails);
    trim_later(session, &registrations);
    prepared
}

/// Registers all of a fenced session's memory on the NICs of its next epoch, and gives the comm the new keys.
///
/// `far` is the loopback of those that are far from the GPU. It is left with the one that is no longer needed.
pub(super) fn move_to(
    session: &Session,
    rails: Vec<Arc<Nic>>,
    far: &mut Option<Loopback>,
) -> Result<(), PathFault> {
    let mut registrations = session.memory.registrations.lock();
    let keys = registrations.move_to(rails);
    trim_later(session, &registrations);
    let keys = keys?;
    let rekey = |comm: &mut Comm| keys.into_iter().for_each(|(handle, moved)| rekey(comm, handle, moved));
    session.with_comm(rekey).map_err(|error| PathFault { rail: None, error })?;
    session.memory.reach.check_all(session, far)
}

/// Gives the comm a registration's new keys. Without any it refuses that buffer, and fails if a request has it already.
fn rekey(comm: &mut Comm, memory: Handle, moved: Moved) {
    match moved {
        Moved::Keys(keys) => comm.regions.set_keys(memory, keys),
        Moved::Unmapped(cause) => {
            let error = cause.context(
                "the buffer was unmapped before deregMr, so it could not follow a move to another NIC",
            );
            if comm.use_of(memory) != Use::None {
                comm.fail(&error);
            }
            comm.regions.suspend(memory, error);
        }
    }
}

/// Deregistering can block, above all on a NIC that the session has left for a fault.
fn trim_later(session: &Session, registrations: &Registrations) {
    let (Some(nic), me) = (registrations.unused_nic(&session.device.members), session.me.clone()) else {
        return;
    };
    session.workers.clean_up(nic as u8, move || {
        if let Some(session) = me.upgrade() {
            session.count_incidents(|| session.memory.registrations.lock().trim(&session.device.members));
        }
    });
}
