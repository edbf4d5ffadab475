//! A process on the fabric, this one included, and copies to and from its memory.

use std::fs::File;
use std::io;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapRaw;
use softverbs_control::shared::{Identity, Member, map_file};

use crate::arena::Arena;

pub struct Peer {
    pub member: &'static Member,
    pub is_local: bool,
    identity: Identity,
    arena: MmapRaw,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    ToPeer,
    FromPeer,
}

impl Peer {
    pub fn local(member: &'static Member, identity: Identity, arena: MmapRaw) -> Self {
        Self { member, is_local: true, identity, arena }
    }

    pub fn remote(member: &'static Member) -> Option<Self> {
        let identity = member.identity()?;
        let path = format!("/proc/{}/fd/{}", identity.pid, identity.arena_fd);
        let file = File::options().read(true).write(true).open(path);
        let arena = file.and_then(|file| map_file(&file, size_of::<Arena>()));
        // Only a process that still lives is sure to have owned that pid throughout.
        if member.identity() != Some(identity) {
            return None;
        }
        Some(Self { member, is_local: false, identity, arena: arena.inspect_err(explain_refusal).ok()? })
    }

    pub fn is_alive(&self) -> bool {
        self.member.owner() == self.identity.owner
    }

    pub fn arena(&self) -> &Arena {
        // SAFETY: the mapping has an arena's size and page alignment, and all zeros is a valid arena.
        unsafe { &*self.arena.as_ptr().cast() }
    }

    /// The source port of one of its QPs, or 0 if that is not connected.
    pub fn udp_port(&self, qpn: u32) -> u16 {
        self.arena().qp(qpn).udp_port.load(Relaxed)
    }

    /// Copies between `local` and the `announced` range. Returns the bytes copied: 0 if a fence came first.
    ///
    /// # Safety
    /// Both ranges must be of length `len` and registered, and `announced` must lie in a held copy slot.
    pub unsafe fn copy(
        &self,
        direction: Direction,
        local: u64,
        announced: *const libc::iovec,
        len: u64,
    ) -> io::Result<u64> {
        if self.is_local {
            // SAFETY: by the caller's promise; only the holder of a copy slot writes its base.
            unsafe {
                let remote = (*announced).iov_base as u64;
                let (from, to) =
                    if direction == Direction::ToPeer { (local, remote) } else { (remote, local) };
                copy_within_process(from as *const u8, to as *mut u8, len as usize);
            }
            return Ok(len);
        }
        let call =
            if direction == Direction::ToPeer { libc::process_vm_writev } else { libc::process_vm_readv };
        let local = libc::iovec { iov_base: local as *mut _, iov_len: len as usize };
        // SAFETY: by the caller's promise.
        let copied = unsafe { call(self.identity.pid as i32, &local, 1, announced, 1, 0) };
        u64::try_from(copied).map_err(|_| io::Error::last_os_error()).inspect_err(explain_refusal)
    }
}

/// Small writes go in ascending order, which `memcpy` does not promise and NCCL's credits rely on.
unsafe fn copy_within_process(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller gives two valid ranges of this length; words are written only where aligned.
    unsafe {
        if len > 512 || !(to as usize | len).is_multiple_of(8) {
            return std::ptr::copy(from, to, len);
        }
        for offset in (0..len).step_by(8) {
            to.add(offset).cast::<u64>().write_volatile(from.add(offset).cast::<u64>().read_unaligned());
        }
    }
}

fn explain_refusal(error: &io::Error) {
    static EXPLAINED: Once = Once::new();
    if matches!(error.raw_os_error(), Some(libc::EPERM | libc::EACCES | libc::ENOSYS)) {
        EXPLAINED.call_once(|| {
            eprintln!(
                "softverbs: cannot reach another process's memory: {error}. Both must belong to one user, \
                 kernel.yama.ptrace_scope must be 0 or 1, and seccomp must allow process_vm_writev"
            )
        });
    }
}
