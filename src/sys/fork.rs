//! A forked child neither keeps our sockets and NICs nor sees our state.
//!
//! A data-loader worker that held a copy of a socket would hide its parent's death from every peer. So would one that
//! held a NIC's device file: the kernel destroys the queue pairs only with the last descriptor or mapping of it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::ptr::{fn_addr_eq, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use super::mappings;

/// What a forked child closes.
#[derive(Default)]
struct ParentOnlyFiles {
    descriptors: BTreeSet<RawFd>,
    /// The path of each of those descriptors that may be mapped.
    device_files: BTreeMap<RawFd, Vec<u8>>,
}

// The standard mutex is a bare futex, which a child may unlock. parking_lot's shares a table with other threads.
static PARENT_ONLY: Mutex<ParentOnlyFiles> =
    Mutex::new(ParentOnlyFiles { descriptors: BTreeSet::new(), device_files: BTreeMap::new() });
/// A handler for each part that keeps state. They are called in the child, so they are not behind a lock.
static CHILD_HANDLERS: [PerProcess<fn(&InChild)>; 4] = [const { PerProcess::empty() }; 4];

thread_local! {
    static HELD_ACROSS_FORK: RefCell<Option<MutexGuard<'static, ParentOnlyFiles>>> = const { RefCell::new(None) };
}

fn parent_only() -> MutexGuard<'static, ParentOnlyFiles> {
    PARENT_ONLY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Proof that this is a child that has just been forked, and so has one thread.
pub struct InChild(());

/// From now on every forked child gives up each [`ParentOnly`] and [`ParentOnlyDevice`], and runs `in_child`.
pub fn watch(in_child: fn(&InChild)) {
    static INSTALL: Once = Once::new();
    let is_watching = |slot: &PerProcess<fn(&InChild)>| fn_addr_eq(*slot.get_or_init(|| in_child), in_child);
    assert!(CHILD_HANDLERS.iter().any(is_watching), "too many parts watch for forks");
    INSTALL.call_once(|| {
        // SAFETY: the handlers stay mapped, as the library is linked with nodelete.
        unsafe {
            libc::pthread_atfork(Some(before_fork), Some(after_fork_in_parent), Some(after_fork_in_child))
        };
    });
}

extern "C" fn before_fork() {
    let _ = HELD_ACROSS_FORK.try_with(|held| held.replace(Some(parent_only())));
}

extern "C" fn after_fork_in_parent() {
    let _ = HELD_ACROSS_FORK.try_with(RefCell::take);
}

extern "C" fn after_fork_in_child() {
    if let Ok(Some(mut files)) = HELD_ACROSS_FORK.try_with(RefCell::take) {
        for &descriptor in &files.descriptors {
            // SAFETY: its owner is never dropped or used in the child, which has none of our threads or state.
            unsafe { libc::close(descriptor) };
        }
        if !files.device_files.is_empty() {
            let is_device = |path: &[u8]| files.device_files.values().any(|device| device == path);
            // SAFETY: a new child has one thread, and verbs objects are of no use outside the process that made them.
            unsafe { mappings::replace_with_zeros(is_device) };
        }
        std::mem::forget(std::mem::take(&mut *files));
    }
    for in_child in CHILD_HANDLERS.iter().filter_map(PerProcess::get) {
        in_child(&InChild(()));
    }
}

/// Owns a descriptor that forked children close.
pub struct ParentOnly<T: AsRawFd>(Option<T>);

impl<T: AsRawFd> ParentOnly<T> {
    /// Opens the descriptor while no fork can happen, so `open` must not block.
    pub fn open(open: impl FnOnce() -> io::Result<T>) -> io::Result<Self> {
        let mut files = parent_only();
        let owner = open()?;
        files.descriptors.insert(owner.as_raw_fd());
        Ok(Self(Some(owner)))
    }
}

impl<T: AsRawFd> Deref for ParentOnly<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("present until dropped")
    }
}

impl<T: AsRawFd> DerefMut for ParentOnly<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().expect("present until dropped")
    }
}

impl<T: AsRawFd> Drop for ParentOnly<T> {
    fn drop(&mut self) {
        let mut files = parent_only();
        if let Some(owner) = self.0.take() {
            files.descriptors.remove(&owner.as_raw_fd());
        }
    }
}

/// While it lives, forked children close a device's two descriptors and lose their mappings of its file. The kernel
/// does not say which descriptor a mapping came from, so those of other libraries go too.
///
/// It must be dropped before the descriptors are closed.
pub struct ParentOnlyDevice {
    file: RawFd,
    events: RawFd,
}

impl ParentOnlyDevice {
    pub fn new(file: RawFd, events: RawFd) -> Self {
        let path = std::fs::read_link(format!("/proc/self/fd/{file}"));
        let mut files = parent_only();
        files.descriptors.extend([file, events]);
        if let Ok(path) = path {
            files.device_files.insert(file, path.into_os_string().into_vec());
        }
        Self { file, events }
    }
}

impl Drop for ParentOnlyDevice {
    fn drop(&mut self) {
        let mut files = parent_only();
        files.descriptors.remove(&self.file);
        files.descriptors.remove(&self.events);
        files.device_files.remove(&self.file);
    }
}

/// A value that is made once, never freed, and can be forgotten by a forked child.
pub struct PerProcess<T: Sync + 'static>(AtomicPtr<T>);

impl<T: Sync> PerProcess<T> {
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer is null or a leaked box, published with release ordering.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }
    }

    pub fn get_or_init(&self, make: impl Fn() -> T) -> &'static T {
        loop {
            if let Some(value) = self.get() {
                return value;
            }
            let fresh = Box::into_raw(Box::new(make()));
            if self.0.compare_exchange(null_mut(), fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: another thread won, so this box was never shared.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    pub fn forget(&self) {
        self.0.store(null_mut(), Ordering::Release);
    }
}
