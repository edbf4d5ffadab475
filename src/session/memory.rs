//! `regMr` and `deregMr`, and the NICs that a session's memory lets it use.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::limits::Limit;
use super::registrations::{Entry, Registrations};
use super::{Session, flush};
use crate::comm::{Comm, Use};
use crate::config::Config;
use crate::control::message::SessionMsg;
use crate::device::{MemoryKind, Nic, Request, Rights};
use crate::error::{Kind, Result, error};
use crate::handle::Handle;
use crate::observe::origin::at_this_host;
use crate::path::NicSet;
use crate::path::planner::TOO_FAR_FOR_GPU;
use crate::rdma::fault::PathFault;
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
    /// A copy of what `registrations` says, for those who must not wait for a slow `regMr`.
    has_gpu_memory: AtomicBool,
    /// GPU memory may go beyond the PCIe switch of the NIC for which NCCL chose LL128, and whether to flush.
    allows_far_nics: bool,
    /// The peer is this process.
    is_loopback: bool,
    limit: Arc<Limit>,
}

impl Memory {
    pub fn new(config: &Config, role: Role, limit: &Arc<Limit>, is_loopback: bool) -> Self {
        Self {
            registrations: Mutex::new(Registrations::new(if role == Role::Sender {
                Mr::lkey
            } else {
                Mr::rkey
            })),
            has_gpu_memory: AtomicBool::new(false),
            allows_far_nics: config.far_gpu_moves || config.proto_excludes_ll128,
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

    let mut registrations = session.memory.registrations.lock();
    if let Some(far) = registrations.rails().iter().find(|nic| on_gpu && !may_hold_gpu_memory(session, nic)) {
        let far = at_this_host(&far.name);
        let error =
            error!(GpuTooFar, "it runs on {far}, as the NIC that NCCL chose has no path. {TOO_FAR_FOR_GPU}");
        return Err(error.with_kind(Kind::InvalidUsage));
    }
    let handle = registrations.add(Entry::new(registration, on_gpu, reservation), |keys| {
        session.with_comm(|comm| {
            if on_gpu && session.role == Role::Receiver {
                comm.flusher.reserve();
            }
            comm.regions.insert(Region { address: address as u64, len: len as u64, on_gpu, keys })
        })?
    })?;
    update_allowed_nics(session, &registrations);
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
        if session.with_comm(|comm| comm.flusher.is_busy())? {
            flush::stop(session);
        }
    }
    let mut registrations = session.memory.registrations.lock();
    session.with_comm(|comm| comm.regions.remove(memory))?;
    let entry = registrations.remove(memory);
    update_allowed_nics(session, &registrations);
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
            is_busy(comm)
                .then(|| (comm.progress_mark(), comm.failure().is_some() || comm.stalled_rail().is_some()))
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
    check_distance(session, &registrations, &rails)?;
    let prepared = registrations.prepare(rails);
    trim_later(session, &registrations);
    prepared
}

/// Registers all of a fenced session's memory on the NICs of its next epoch, and gives the comm the new keys.
pub(super) fn move_to(session: &Session, rails: Vec<Arc<Nic>>) -> Result<(), PathFault> {
    let mut registrations = session.memory.registrations.lock();
    check_distance(session, &registrations, &rails)?;
    let keys = registrations.move_to(rails);
    trim_later(session, &registrations);
    let keys = keys?;
    let rekey =
        |comm: &mut Comm| keys.into_iter().for_each(|(handle, keys)| comm.regions.set_keys(handle, keys));
    session.with_comm(rekey).map_err(|error| PathFault { rail: None, error })
}

fn check_distance(
    session: &Session,
    registrations: &Registrations,
    rails: &[Arc<Nic>],
) -> Result<(), PathFault> {
    match rails.iter().position(|nic| !may_hold_gpu_memory(session, nic)) {
        Some(rail) if registrations.has_gpu_memory() => {
            Err(PathFault { rail: Some(rail as u8), error: error!(GpuTooFar, "{TOO_FAR_FOR_GPU}") })
        }
        _ => Ok(()),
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

/// Whether a GPU reaches `nic` as it reaches the NICs that NCCL chose.
pub(super) fn is_near(session: &Session, nic: &Nic) -> bool {
    session.device.members.iter().any(|member| member.index == nic.index || member.shares_pcie_switch(nic))
}

fn may_hold_gpu_memory(session: &Session, nic: &Nic) -> bool {
    session.memory.allows_far_nics || is_near(session, nic)
}

pub(super) fn allowed_nics(session: &Session) -> NicSet {
    if !session.memory.has_gpu_memory.load(Ordering::Acquire) {
        return NicSet::ALL;
    }
    session
        .devices
        .nics()
        .iter()
        .filter(|nic| may_hold_gpu_memory(session, nic))
        .map(|nic| nic.index)
        .collect()
}

/// The sender chooses the path, so a receiver tells it.
fn update_allowed_nics(session: &Session, registrations: &Registrations) {
    let has_some = registrations.has_gpu_memory();
    if session.memory.has_gpu_memory.swap(has_some, Ordering::AcqRel) != has_some
        && session.role == Role::Receiver
    {
        session.send(SessionMsg::AllowedNics(allowed_nics(session)));
    }
}
