//! `regMr` and `deregMr`.

use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use super::registrations::Entry;
use super::{Outcome, Session};
use crate::comm::{Comm, Use};
use crate::device::{MemoryKind, Request, Rights};
use crate::error::{Result, error};
use crate::handle::Handle;
use crate::path::planner::TOO_FAR_FOR_GPU;
use crate::transfer::Role;
use crate::transfer::memory::{Region, unknown_handle};

/// How long a send that was never tested may go without progress, and how long it may take in all.
const LINGER_IDLE: Duration = Duration::from_secs(1);
const LINGER_TOTAL: Duration = Duration::from_secs(5);
const LINGER_POLL: Duration = Duration::from_micros(100);

/// The peer knows this failure by these words, since a `Close` carries only text.
pub const DEREGISTERED_IN_USE: &str =
    "a buffer was deregistered with a request still open, as after an abort";

pub struct RegMrArgs {
    pub address: usize,
    pub len: usize,
    pub kind: MemoryKind,
    pub dma_buf: Option<(RawFd, u64)>,
}

impl Session {
    pub fn register(&self, RegMrArgs { address, len, kind, dma_buf }: RegMrArgs) -> Result<Handle> {
        // NCCL registers user buffers on a loopback comm first, counting on later hits from either kind of comm.
        let is_loopback = self.peer.key == self.service.peers.me.key;
        let rights = if self.role == Role::Receiver || is_loopback { Rights::Receive } else { Rights::Send };
        let on_gpu = kind == MemoryKind::Gpu;
        let attempt = |rights| {
            let registration =
                self.service.devices.register(Request { addr: address, len, kind, dma_buf, rights })?;
            let (bytes, region) = (registration.region_len() as u64, registration.region_id());
            let claim = self.service.limits.registered_bytes.take_shared(self.peer.key, bytes, region)?;

            let mut registry = self.registry.lock();
            if let Some(far) = registry.rails().iter().find(|nic| on_gpu && !self.may_hold_gpu_memory_on(nic))
            {
                return Err(error!(
                    InvalidUsage,
                    "it runs on {far}, as the NIC that NCCL chose has no path. {TOO_FAR_FOR_GPU}"
                ));
            }
            let handle = registry.add(Entry::new(registration, on_gpu, claim), |keys| {
                self.with_comm(|comm| {
                    if on_gpu && self.role == Role::Receiver {
                        comm.reserve_flushes();
                    }
                    comm.regions.insert(Region { address: address as u64, len: len as u64, on_gpu, keys })
                })?
            })?;
            self.note_gpu_memory(&registry);
            Ok(handle)
        };
        let attempt = |rights| self.charging(|| attempt(rights));
        let registered = attempt(rights);
        // Read-only memory can be sent from, but not registered for writing.
        let retried =
            |error| if self.role == Role::Sender && is_loopback { attempt(Rights::Send) } else { Err(error) };
        registered.or_else(retried).map_err(|error| error.context(self))
    }

    /// When this succeeds, neither the NIC nor a thread touches the memory for this session.
    pub fn deregister(&self, memory: Handle) -> Result<()> {
        let usage = self.with_comm(|comm| {
            if comm.regions.contains(memory) && comm.use_of(memory) != Use::None {
                comm.progress();
            }
            comm.regions.contains(memory).then(|| comm.use_of(memory))
        })?;
        let is_in_use = match usage.ok_or_else(|| unknown_handle(memory))? {
            Use::None => false,
            Use::Read => self.linger(|comm| comm.use_of(memory) != Use::None),
            Use::Written => true,
        };
        if is_in_use {
            let cause = error!(
                InvalidUsage,
                "{DEREGISTERED_IN_USE}. Look for an earlier error in that process's log"
            );
            self.abort(Outcome::Failed, cause.secondary());
            drop(self.with_comm(|comm| (comm.is_flushing()).then(|| comm.take_loopback()))?);
        }
        let mut registry = self.registry.lock();
        self.with_comm(|comm| comm.regions.remove(memory))?;
        let held = registry.remove(memory);
        self.note_gpu_memory(&registry);
        drop(registry);
        self.charging(|| held.map(drop)).ok_or_else(|| unknown_handle(memory))?;
        // Another holder may keep the MR alive. After an error, NCCL does not free the buffer.
        match self.status.lock().failed_fence.as_ref().filter(|_| is_in_use) {
            Some(cause) => Err(cause.context(format_args!("{self}: the NIC may still use the buffer"))),
            None => Ok(()),
        }
    }

    /// Gives work that needs no help from the peer a short time to finish. True if it `is_busy` even so.
    pub(crate) fn linger(&self, is_busy: impl Fn(&Comm) -> bool) -> bool {
        let mut waiting = None;
        loop {
            let look = self.with_comm(|comm| {
                if is_busy(comm) {
                    comm.progress();
                }
                is_busy(comm).then(|| {
                    (comm.progress_mark(), comm.failure().is_some() || comm.stalled_rail().is_some())
                })
            });
            let Ok(Some((progress_mark, is_hopeless))) = look else { return false };
            let now = Instant::now();
            let (began, last_pulse, moved) = waiting.get_or_insert((now, progress_mark, now));
            if std::mem::replace(last_pulse, progress_mark) != progress_mark {
                *moved = now;
            }
            // An abort closes thousands of comms, and must not wait on each for a network that is down.
            let quiet_since =
                self.status.lock().trouble.as_ref().map_or(*moved, |(_, since)| *since.min(moved));
            if is_hopeless || now >= quiet_since + LINGER_IDLE || now >= *began + LINGER_TOTAL {
                return true;
            }
            std::thread::sleep(LINGER_POLL);
        }
    }
}
