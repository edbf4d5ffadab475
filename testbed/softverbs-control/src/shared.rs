//! The memory that all processes of a fabric share: ports, faults, events and members.
//!
//! Nothing here is ever waited for, since any process may be stopped or killed at any instruction.

use std::cell::UnsafeCell;
use std::fs::File;
use std::net::Ipv6Addr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;
use std::{io, ptr};

use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::fabric::GidFault;
use crate::links::{
    AtomicFraction, BondOrder, Links, MAX_BOND_MEMBERS, MAX_PCIE_LINKS, MAX_SPINES, SpineState,
};
use crate::protocol::Verb;
use crate::reset::ResetState;
pub use crate::topology::GID_TABLE_LEN;
use crate::topology::{Gid, GidType, MAX_PORTS, Topology};

/// Raised with any change to this file's layout or to the library's arena.
pub const LAYOUT_VERSION: u32 = 9;
/// A member's number is the top byte of its QP numbers; 0 is not used.
pub const MAX_MEMBERS: usize = 256;
const EVENT_RING_LEN: usize = 4096;

/// A shared, writable mapping of the start of a file.
pub fn map_file(file: &File, len: usize) -> io::Result<MmapRaw> {
    let mapping = MmapOptions::new().len(len).map_raw(file)?;
    // A core dump would allocate every page of these sparse files.
    mapping.advise(Advice::DontDump).ok();
    Ok(mapping)
}

#[repr(C)]
pub struct SharedState {
    pub ready: AtomicBool,
    /// Raised after every change, so that routes can be cached.
    pub revision: AtomicU32,
    pub placement: AtomicU8,
    pub placement_seed: AtomicU64,
    pub next_member: AtomicU32,
    /// How long a move to RTR waits for a RoCE address to resolve.
    pub resolve_timeout: AtomicDuration,
    /// What becomes of requests, by requesting port and then responding port.
    pub loss: [[AtomicU8; MAX_PORTS]; MAX_PORTS],
    pub ports: [PortState; MAX_PORTS],
    pub spines: [SpineState; MAX_SPINES],
    pub pcie: [Links<1>; MAX_PCIE_LINKS],
    pub members: [Member; MAX_MEMBERS],
    event_count: AtomicU32,
    events: [AtomicU64; EVENT_RING_LEN],
}

#[repr(C, align(64))]
pub struct PortState {
    pub up: AtomicBool,
    pub fatal: AtomicBool,
    pub switch_mtu: AtomicU32,
    pub delay_ns: AtomicU64,
    /// One, unless the port is a bond.
    pub cables: Links<MAX_BOND_MEMBERS>,
    pub bond_order: BondOrder,
    pub loss: AtomicFraction,
    pub is_paused: AtomicBool,
    pub ignores_arp: AtomicBool,
    /// Its addresses resolve to another port's MAC address.
    pub is_misresolved: AtomicBool,
    /// Those of a device's first port count for the device.
    pub costs: Costs,
    /// So does this.
    pub reset: ResetState,
    gids: [GidEntry; GID_TABLE_LEN],
}

/// How long calls on a device take.
#[repr(C)]
pub struct Costs {
    pub by_verb: [AtomicDuration; Verb::COUNT],
    /// What a registration takes on top of its verb's cost.
    pub per_gib: AtomicDuration,
}

#[repr(transparent)]
pub struct AtomicDuration {
    nanoseconds: AtomicU64,
}

#[repr(C)]
struct GidEntry {
    /// 0 for a hole, else the type plus 1.
    kind: AtomicU8,
    fault: AtomicU8,
    /// The QPs that were connected from this index.
    users: AtomicU32,
    halves: [AtomicU64; 2],
}

/// A process that has opened a device.
#[repr(C, align(64))]
pub struct Member {
    /// A robust mutex that the member's engine thread holds for life. The kernel clears the owner
    /// on death, which makes liveness one load and immune to reuse of the pid.
    life: UnsafeCell<libc::pthread_mutex_t>,
    published_owner: AtomicU32,
    pid: AtomicU32,
    arena_fd: AtomicU32,
    wakeups: AtomicU32,
}

// SAFETY: the mutex is touched only by pthread calls and atomic loads; the rest is atomic.
unsafe impl Sync for Member {}

#[derive(Clone, Copy, PartialEq)]
pub struct Identity {
    pub owner: u32,
    pub pid: u32,
    pub arena_fd: u32,
}

#[derive(Clone, Copy)]
pub struct Event {
    pub port: usize,
    pub kind: u16,
}

impl SharedState {
    /// Fills in a zeroed shared state that nobody else uses yet.
    pub(crate) fn initialise(&self, topology: &Topology) {
        for (id, (_, _, port)) in topology.ports().enumerate() {
            let state = &self.ports[id];
            state.up.store(port.active, Relaxed);
            state.switch_mtu.store(u32::MAX, Relaxed);
            port.initial_gids(id).into_iter().enumerate().for_each(|(index, gid)| state.set_gid(index, gid));
        }
        self.members.iter().for_each(Member::initialise);
    }

    pub(crate) fn changed(&self) {
        self.revision.fetch_add(1, SeqCst);
        self.members.iter().filter(|member| member.owner() != 0).for_each(Member::wake);
    }

    pub(crate) fn announce(&self, event: Event) {
        let number = self.event_count.fetch_add(1, SeqCst);
        let word = u64::from(number + 1) << 32 | (event.port as u64) << 16 | u64::from(event.kind);
        self.events[number as usize % EVENT_RING_LEN].store(word, Release);
        self.changed();
    }

    pub fn event_count(&self) -> u32 {
        self.event_count.load(Acquire)
    }

    /// The next event at or after `cursor`, which is moved past it. Overwritten events are skipped.
    pub fn next_event(&self, cursor: &mut u32) -> Option<Event> {
        loop {
            let word = self.events[*cursor as usize % EVENT_RING_LEN].load(Acquire);
            let stamp = (word >> 32) as u32;
            if stamp <= *cursor {
                return None;
            }
            *cursor += 1;
            if stamp == *cursor {
                return Some(Event { port: usize::from((word >> 16) as u16), kind: word as u16 });
            }
        }
    }
}

impl Costs {
    /// The cost of a call that registers `len` bytes, or none.
    #[inline]
    pub fn of(&self, verb: Verb, len: u64) -> Duration {
        let fixed = self.by_verb[verb as usize].load();
        if len == 0 {
            return fixed;
        }
        let pinning = (self.per_gib.load().as_nanos() * u128::from(len)) >> 30;
        fixed + Duration::from_nanos(pinning.try_into().unwrap_or(u64::MAX))
    }
}

impl AtomicDuration {
    #[inline]
    pub fn load(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.load(Relaxed))
    }

    pub(crate) fn store(&self, duration: Duration) {
        self.nanoseconds.store(duration.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
    }
}

impl PortState {
    pub fn is_active(&self) -> bool {
        self.up.load(Relaxed) && !self.fatal.load(Relaxed)
    }

    pub fn gid(&self, index: usize) -> Option<Gid> {
        let entry = self.gids.get(index)?;
        let kinds = [GidType::InfiniBand, GidType::RoceV1, GidType::RoceV2];
        let kind = kinds[usize::from(entry.kind.load(Acquire).checked_sub(1)?)];
        let [high, low] = [0, 1].map(|half| u128::from(entry.halves[half].load(Relaxed)));
        Some(Gid { address: Ipv6Addr::from_bits(high << 64 | low), kind })
    }

    pub fn gid_users(&self, index: usize) -> &AtomicU32 {
        &self.gids[index].users
    }

    pub fn gid_fault(&self, index: usize) -> GidFault {
        use GidFault::*;
        [None, Unresolved, Dropped, Foreign, ForeignAndRefused]
            [usize::from(self.gids[index].fault.load(Relaxed))]
    }

    pub(crate) fn set_gid_fault(&self, index: usize, fault: GidFault) {
        self.gids[index].fault.store(fault as u8, Relaxed);
    }

    pub(crate) fn set_gid(&self, index: usize, gid: Option<Gid>) {
        let entry = &self.gids[index];
        entry.kind.store(0, SeqCst);
        self.set_gid_fault(index, GidFault::None);
        if let Some(Gid { address, kind }) = gid {
            entry.halves[0].store((address.to_bits() >> 64) as u64, Relaxed);
            entry.halves[1].store(address.to_bits() as u64, Relaxed);
            entry.kind.store(kind as u8 + 1, Release);
        }
    }
}

impl Member {
    fn initialise(&self) {
        // SAFETY: the attributes are initialised before use, and nobody uses the mutex yet.
        unsafe {
            let mut attributes = std::mem::zeroed();
            libc::pthread_mutexattr_init(&mut attributes);
            libc::pthread_mutexattr_setpshared(&mut attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(&mut attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(self.life.get(), &attributes);
        }
    }

    /// Takes a free place for as long as the calling thread lives.
    pub fn claim(&'static self, arena_fd: u32) -> Option<Identity> {
        // SAFETY: the mutex was initialised with the shared state, and stays mapped for good.
        if ![0, libc::EOWNERDEAD].contains(&unsafe { libc::pthread_mutex_trylock(self.life.get()) }) {
            return None;
        }
        self.pid.store(std::process::id(), Relaxed);
        self.arena_fd.store(arena_fd, Relaxed);
        self.published_owner.store(self.owner(), Release);
        self.identity()
    }

    /// The id of the thread that holds this place, or 0 once its process has died.
    #[inline]
    pub fn owner(&self) -> u32 {
        const THREAD_ID_MASK: u32 = 0x3fff_ffff;
        // SAFETY: glibc's mutex begins with its futex word, which is only ever accessed atomically.
        unsafe { AtomicU32::from_ptr(self.life.get().cast()) }.load(Acquire) & THREAD_ID_MASK
    }

    pub fn identity(&self) -> Option<Identity> {
        let owner = self.published_owner.load(Acquire);
        let identity = Identity { owner, pid: self.pid.load(Relaxed), arena_fd: self.arena_fd.load(Relaxed) };
        (owner != 0 && owner == self.owner()).then_some(identity)
    }

    /// Wakes the member's engine.
    pub fn wake(&self) {
        self.wakeups.fetch_add(1, SeqCst);
        // SAFETY: the futex word is valid for the call.
        unsafe { libc::syscall(libc::SYS_futex, self.wakeups.as_ptr(), libc::FUTEX_WAKE, 1) };
    }

    pub fn wakeups(&self) -> u32 {
        self.wakeups.load(SeqCst)
    }

    /// Sleeps unless it was woken since [`Self::wakeups`] returned `seen`.
    pub fn sleep(&self, seen: u32, limit: Option<Duration>) {
        let limit = limit.map(|limit| libc::timespec {
            tv_sec: limit.as_secs() as _,
            tv_nsec: limit.subsec_nanos().into(),
        });
        let limit = limit.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: the futex word and the time limit are valid for the call.
        unsafe { libc::syscall(libc::SYS_futex, self.wakeups.as_ptr(), libc::FUTEX_WAIT, seen, limit) };
    }
}
