//! One `ibv_context`, from its opening to the loss of its device.
//!
//! When a driver resets or removes a device, the kernel first answers every command with `EIO`. It then destroys the
//! context's objects, and sends `IBV_EVENT_DEVICE_FATAL` last. Until that event the QPs may still run.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rdma_sys::{ibv_context, ibv_device_attr};

use super::event::{Event, RawEvent};
use super::{Handle, Library, check, destroyed};
use crate::error::{Error, Result, error};
use crate::observe::leaks::Kind;
use crate::observe::origin::at_this_host;
use crate::sys::fork::ParentOnlyDevice;

/// How long the kernel may take from the first `EIO` to the fatal event. One firmware command can take this long.
const TEARDOWN_TIMEOUT: Duration = Duration::from_secs(60);
const TEARDOWN_POLL: Duration = Duration::from_millis(2);

/// This process's association with a device. Once lost it stays so, and the device must be opened anew.
pub(crate) struct Association {
    pub(super) library: Arc<Library>,
    raw: Handle<ibv_context>,
    /// The device's name as it was opened.
    pub name: String,
    /// `ROOT/class/infiniband/NAME`.
    pub sysfs: PathBuf,
    lost_at: OnceLock<Instant>,
    events: Mutex<Events>,
    /// Keeps the device from forked children. `None` if the library has no device file, like softverbs.
    parent_only: Option<ParentOnlyDevice>,
}

#[derive(Default)]
struct Events {
    /// Read from the descriptor, and not yet given out.
    queued: VecDeque<Event>,
    had_fatal: bool,
}

impl Association {
    /// Takes over an open context.
    pub(super) fn new(
        library: Arc<Library>,
        raw: Handle<ibv_context>,
        name: String,
        sysfs: PathBuf,
    ) -> io::Result<Self> {
        // SAFETY: the context is open.
        let (file, async_fd) = unsafe { ((*raw.as_ptr()).cmd_fd, (*raw.as_ptr()).async_fd) };
        let parent_only = (file >= 0).then(|| ParentOnlyDevice::new(file, async_fd));
        let (lost_at, events) = Default::default();
        let association = Self { library, raw, name, sysfs, lost_at, events, parent_only };
        // SAFETY: the context owns the descriptor.
        unsafe {
            check(libc::fcntl(async_fd, libc::F_SETFL, libc::O_NONBLOCK))?;
            check(libc::fcntl(async_fd, libc::F_SETFD, libc::FD_CLOEXEC))?;
        }
        Ok(association)
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_context {
        self.raw.as_ptr()
    }

    pub(super) fn query_device(&self) -> io::Result<ibv_device_attr> {
        // SAFETY: the attributes are plain integers, and the context is open.
        unsafe {
            let mut device = std::mem::zeroed();
            check((self.library.ibv_query_device)(self.as_ptr(), &mut device)).map(|()| device)
        }
    }

    pub fn async_fd(&self) -> RawFd {
        // SAFETY: the context is open.
        unsafe { (*self.as_ptr()).async_fd }
    }

    pub fn next_event(&self) -> Option<Event> {
        self.read_events().queued.pop_front()
    }

    /// Whether [`Self::next_event`] has something that the descriptor no longer shows.
    pub fn has_queued_events(&self) -> bool {
        !self.events.lock().queued.is_empty()
    }

    /// Each event is acknowledged at once, so that it cannot hold up a destroy.
    fn read_events(&self) -> MutexGuard<'_, Events> {
        let (mut events, mut raw) = (self.events.lock(), RawEvent::empty());
        // SAFETY: the context is open, and each event is decoded before it is acknowledged.
        unsafe {
            while (self.library.ibv_get_async_event)(self.as_ptr(), &mut raw) == 0 {
                let event = raw.decode();
                (self.library.ibv_ack_async_event)(&mut raw);
                events.had_fatal |= event == Event::DeviceFatal;
                events.queued.push_back(event);
            }
        }
        events
    }

    #[inline]
    pub fn is_lost(&self) -> bool {
        self.lost_at.get().is_some()
    }

    pub fn mark_lost(&self) {
        self.lost_at.get_or_init(Instant::now);
    }

    /// Follows a failed call, and finds out whether the device is gone. One `EIO` alone may be a failed command.
    pub(super) fn check_for_loss(&self) {
        let refuses_all = || self.query_device().is_err_and(|cause| cause.raw_os_error() == Some(libc::EIO));
        let had_fatal = self.read_events().had_fatal;
        if !self.is_lost() && (had_fatal || refuses_all()) {
            self.mark_lost();
        }
    }

    /// Follows a failed call. If the device is gone, waits until its objects are. True if they touch no memory any more.
    pub(super) fn await_teardown(&self) -> bool {
        self.check_for_loss();
        let Some(lost_at) = self.lost_at.get() else { return false };
        while !self.read_events().had_fatal {
            if lost_at.elapsed() > TEARDOWN_TIMEOUT {
                return false;
            }
            std::thread::sleep(TEARDOWN_POLL);
        }
        true
    }

    /// The error of a failed call: [`Self::loss`] if the device is gone, and otherwise `error`. It can block.
    #[cold]
    pub(super) fn explain(&self, error: Error) -> Error {
        if self.await_teardown() { self.loss() } else { error }
    }

    /// What a lost device means to its users: a fault like a dead port, which another NIC or some time may cure.
    pub fn loss(&self) -> Error {
        error!(PortDown, "{} had a fatal error or was reset; look in dmesg", at_this_host(&self.name))
    }

    /// Converts the return code of a destroy call. What a lost device refuses to destroy, the kernel has destroyed.
    pub(super) fn destroyed(&self, code: c_int, kind: Kind, parents: impl Sized) -> Result<()> {
        destroyed(
            check(code).or_else(|cause| self.await_teardown().then_some(()).ok_or(cause)),
            kind,
            &self.name,
            parents,
        )
    }
}

impl Drop for Association {
    fn drop(&mut self) {
        drop(self.parent_only.take());
        // SAFETY: every child holds the association, so none is left.
        let code = unsafe { (self.library.ibv_close_device)(self.as_ptr()) };
        let _ = destroyed(check(code), Kind::Context, &self.name, ());
    }
}
