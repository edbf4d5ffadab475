//! The fence: once a QP is closed or an MR withdrawn, no further byte goes through it.
//!
//! A requester announces each copy in a lane of the responder's arena, checks again that it is
//! allowed, and then copies. The responder withdraws permission and then waits for the lanes.
//!
//! A stopped requester cannot be waited for. So the `iovec` that it gives the kernel lies in the lane,
//! where the responder empties it: on waking, the requester has either copied already or copies nothing.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};

const LANES: usize = 64;

#[repr(C)]
pub struct Lanes([Lane; LANES]);

#[repr(C, align(64))]
pub struct Lane {
    /// An `iovec`: base and length.
    range: [AtomicU64; 2],
    thread: AtomicU32,
    qpn: AtomicU32,
    lkey: AtomicU32,
}

pub struct HeldLane<'a>(&'a Lane);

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

impl Lanes {
    pub fn enter(&self, qpn: u32, lkey: u32) -> HeldLane<'_> {
        let thread = thread_id();
        loop {
            for step in 0..LANES {
                let lane = &self.0[(thread as usize + step) % LANES];
                if lane.thread.compare_exchange(0, thread, SeqCst, Relaxed).is_ok() {
                    lane.qpn.store(qpn, Relaxed);
                    lane.lkey.store(lkey, Relaxed);
                    return HeldLane(lane);
                }
            }
            for lane in &self.0 {
                lane.inspect_holder();
            }
            std::thread::yield_now();
        }
    }

    /// Waits out requests to a closed QP. False if a stopped requester may still touch its ring.
    pub fn fence_qp(&self, qpn: u32) -> bool {
        self.fence(|lane| lane.qpn.load(SeqCst) == qpn)
    }

    /// Waits out requests to a withdrawn MR.
    pub fn fence_mr(&self, lkey: u32) {
        self.fence(|lane| lane.lkey.load(SeqCst) == lkey);
    }

    fn fence(&self, concerns: impl Fn(&Lane) -> bool) -> bool {
        std::sync::atomic::fence(SeqCst);
        let mut all_left = true;
        for lane in &self.0 {
            while lane.thread.load(SeqCst) != 0 && concerns(lane) {
                // This may hit the lane's next user, who then only repeats its copy.
                lane.range[1].store(0, SeqCst);
                if let ThreadState::Stopped = lane.inspect_holder() {
                    all_left = false;
                    break;
                }
                std::thread::yield_now();
            }
        }
        all_left
    }
}

impl Lane {
    /// Also frees the lane if its holder was killed.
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

impl HeldLane<'_> {
    /// Announces a range of the responder's memory. Permission must be checked after this.
    pub fn announce(&self, address: u64, len: u64) -> *const libc::iovec {
        self.0.range[0].store(address, Relaxed);
        self.0.range[1].store(len, Relaxed);
        std::sync::atomic::fence(SeqCst);
        self.0.range.as_ptr().cast()
    }
}

impl Drop for HeldLane<'_> {
    fn drop(&mut self) {
        self.0.thread.store(0, Release);
    }
}
