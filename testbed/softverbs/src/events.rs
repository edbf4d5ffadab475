//! A context's queue of asynchronous events.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::{Condvar, Mutex};

use crate::{Result, errno_of, lock, require};

pub const CQ_ERR: u16 = 0;
pub const QP_REQ_ERR: u16 = 2;
pub const QP_ACCESS_ERR: u16 = 3;

/// `struct ibv_async_event`, with a type that may be any number.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AsyncEvent {
    /// A CQ, a QP or a port number.
    pub element: usize,
    pub kind: u32,
}

pub struct Events {
    /// An eventfd, readable exactly while an event is unread.
    signal: File,
    queues: Mutex<Queues>,
    acknowledged: Condvar,
}

#[derive(Default)]
struct Queues {
    unread: VecDeque<AsyncEvent>,
    unacknowledged: Vec<usize>,
}

impl AsyncEvent {
    /// Whether the element is a CQ or a QP.
    pub fn names_object(&self) -> bool {
        self.kind <= QP_ACCESS_ERR.into() && self.element > u8::MAX.into()
    }
}

impl Events {
    pub fn new() -> Result<Self> {
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_SEMAPHORE) };
        require(fd >= 0, errno_of(io::Error::last_os_error()))?;
        // SAFETY: the descriptor is new and has no other owner.
        let signal = unsafe { File::from_raw_fd(fd) };
        Ok(Self { signal, queues: Mutex::default(), acknowledged: Condvar::new() })
    }

    pub fn fd(&self) -> i32 {
        self.signal.as_raw_fd()
    }

    pub fn push(&self, event: AsyncEvent) {
        let mut queues = lock(&self.queues);
        if (&self.signal).write_all(&1u64.to_ne_bytes()).is_ok() {
            queues.unread.push_back(event);
        }
    }

    /// Waits for an event, unless the caller has made the descriptor non-blocking.
    pub fn pop(&self) -> Result<AsyncEvent> {
        loop {
            let mut queues = lock(&self.queues);
            if let Some(event) = queues.unread.pop_front() {
                self.lower_signal();
                queues.unacknowledged.extend(event.names_object().then_some(event.element));
                return Ok(event);
            }
            drop(queues);
            // SAFETY: the descriptor is open.
            require(unsafe { libc::fcntl(self.fd(), libc::F_GETFL) } & libc::O_NONBLOCK == 0, libc::EAGAIN)?;
            let mut watched = libc::pollfd { fd: self.fd(), events: libc::POLLIN, revents: 0 };
            // SAFETY: one valid entry is passed.
            unsafe { libc::poll(&mut watched, 1, -1) };
            require(watched.revents & libc::POLLNVAL == 0, libc::EBADF)?;
        }
    }

    pub fn acknowledge(&self, element: usize) {
        let mut queues = lock(&self.queues);
        if let Some(position) = queues.unacknowledged.iter().position(|&other| other == element) {
            queues.unacknowledged.swap_remove(position);
            self.acknowledged.notify_all();
        }
    }

    /// Drops a dying object's unread events and, as libibverbs does, waits until the read ones are acknowledged.
    pub fn retire(&self, element: usize) {
        let mut queues = lock(&self.queues);
        while let Some(position) = queues.unread.iter().position(|event| event.element == element) {
            queues.unread.remove(position);
            self.lower_signal();
        }
        drop(self.acknowledged.wait_while(queues, |queues| queues.unacknowledged.contains(&element)));
    }

    fn lower_signal(&self) {
        (&self.signal).read_exact(&mut [0; 8]).ok();
    }
}

pub fn describe(kind: u32) -> &'static CStr {
    match kind {
        0 => c"CQ overrun",
        2 => c"invalid request to a QP",
        3 => c"access violation on a QP",
        8 => c"device failed",
        9 => c"port active",
        10 => c"port down",
        18 => c"GID table changed",
        _ => c"unknown",
    }
}
