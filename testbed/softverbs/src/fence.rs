//! The fence: once a QP is closed or an MR withdrawn, no further byte goes through it.
//!
//! A requester announces each copy in a copy slot of the responder's arena, checks again that it is
//! allowed, and then copies. The responder withdraws permission and then waits for the copy slots.
//!
//! A stopped requester cannot be waited for. So the `iovec` that it gives the kernel lies in the copy slot,
//! where the responder empties it: on waking, the requester has either copied already or copies nothing.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

const COPY_SLOTS: usize = 64;

#[repr(C)]
pub struct CopySlots([CopySlot; COPY_SLOTS]);

#[repr(C, align(64))]
pub struct CopySlot {
    /// An `iovec`: base and length.
    range: [AtomicU64; 2],
    thread: AtomicU32,
    qpn: AtomicU32,
    lkey: AtomicU32,
}

pub struct HeldCopySlot<'a>(&'a CopySlot);

enum ThreadState {
    Running,
    Stopped,
    Gone,
}

thread_local! {
    static THREAD_ID: Cell<u32> = const { Cell::new(0) };
}

pub fn forget_thread_id() {
    THREAD_ID.set(0);
}

fn thread_id() -> u32 {
    if THREAD_ID.get() == 0 {
        // SAFETY: gettid has no preconditions. glibc 2.28 has no wrapper for it.
        THREAD_ID.set(unsafe { libc::syscall(libc::SYS_gettid) } as u32);
    }
    THREAD_ID.get()
}

impl CopySlots {
    pub fn enter(&self, qpn: u32, lkey: u32) -> HeldCopySlot<'_> {
        let thread = thread_id();
        loop {
            for step in 0..COPY_SLOTS {
                let copy_slot = &self.0[(thread as usize + step) % COPY_SLOTS];
                if copy_slot.thread.compare_exchange(0, thread, SeqCst, Relaxed).is_ok() {
                    copy_slot.qpn.store(qpn, Relaxed);
                    copy_slot.lkey.store(lkey, Relaxed);
                    return HeldCopySlot(copy_slot);
                }
            }
            for copy_slot in &self.0 {
                copy_slot.inspect_holder();
            }
            std::thread::yield_now();
        }
    }

    /// Waits out requests to a closed QP. False if a stopped requester may still touch its ring.
    pub fn fence_qp(&self, qpn: u32) -> bool {
        self.fence(|copy_slot| copy_slot.qpn.load(SeqCst) == qpn)
    }

    /// Waits out requests to a withdrawn MR.
    pub fn fence_mr(&self, lkey: u32) {
        self.fence(|copy_slot| copy_slot.lkey.load(SeqCst) == lkey);
    }

    fn fence(&self, concerns: impl Fn(&CopySlot) -> bool) -> bool {
        std::sync::atomic::fence(SeqCst);
        let mut all_left = true;
        for copy_slot in &self.0 {
            while copy_slot.thread.load(SeqCst) != 0 && concerns(copy_slot) {
                // This may hit the copy slot's next user, who then only repeats its copy.
                copy_slot.range[1].store(0, SeqCst);
                if let ThreadState::Stopped = copy_slot.inspect_holder() {
                    all_left = false;
                    break;
                }
                std::thread::yield_now();
            }
        }
        all_left
    }
}

impl CopySlot {
    /// Also frees the copy slot if its holder was killed.
    fn inspect_holder(&self) -> ThreadState {
        let thread = self.thread.load(SeqCst);
        let state = match std::fs::read(format!("/proc/{thread}/stat")) {
            // The state follows the thread's name, which is in brackets.
            Ok(stat) => match stat.rsplit(|&byte| byte == b')').next().and_then(|rest| rest.get(1)) {
                Some(b'T' | b't') => ThreadState::Stopped,
                Some(b'Z' | b'X') => ThreadState::Gone,
                _ => ThreadState::Running,
            },
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => ThreadState::Gone,
            Err(_) => ThreadState::Running,
        };
        if let ThreadState::Gone = state {
            self.thread.compare_exchange(thread, 0, SeqCst, SeqCst).ok();
        }
        state
    }
}

impl HeldCopySlot<'_> {
    /// Announces a range of the responder's memory. Permission must be checked after this.
    pub fn announce(&self, address: u64, len: u64) -> *const libc::iovec {
        self.0.range[0].store(address, Relaxed);
        self.0.range[1].store(len, Relaxed);
        std::sync::atomic::fence(SeqCst);
        self.0.range.as_ptr().cast()
    }
}

impl Drop for HeldCopySlot<'_> {
    fn drop(&mut self) {
        self.0.thread.store(0, Release);
    }
}
