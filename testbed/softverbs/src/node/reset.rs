//! What a device's reset does to a context that was open.

use std::any::Any;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use libc::EIO;
use softverbs_control::ResetState;

use crate::{Result, lock, require};

/// An object, and what destroys it unless that has been done.
type Refused = (Arc<dyn Any + Send + Sync>, Option<Box<dyn FnOnce() + Send>>);

/// A context's tie to its device.
pub struct Association {
    device: &'static ResetState,
    resets_before_open: u32,
    is_torn_down: AtomicBool,
    /// The objects whose destruction was refused. They last until the context is closed, and work until the teardown.
    refused: Mutex<Vec<Refused>>,
}

impl Association {
    pub fn new(device: &'static ResetState) -> Result<Self> {
        let resets_before_open = device.count.load(SeqCst);
        require(!device.is_absent.load(SeqCst), EIO)?;
        Ok(Self { device, resets_before_open, is_torn_down: false.into(), refused: Mutex::default() })
    }

    pub fn is_lost(&self) -> bool {
        self.device.count.load(SeqCst) != self.resets_before_open
    }

    pub fn require(&self) -> Result<()> {
        require(!self.is_lost(), EIO)
    }

    pub fn is_torn_down(&self) -> bool {
        self.is_torn_down.load(SeqCst)
    }

    pub fn refuses_destroys(&self) -> bool {
        self.is_lost() && self.device.refuses_destroys.load(SeqCst)
    }

    /// Takes over the caller's reference to an object, unless an earlier refusal has.
    ///
    /// # Safety
    /// The pointer came from `Arc::into_raw`, and the context is not closed.
    pub unsafe fn refuse<T: Send + Sync + 'static>(&self, object: *const T, release: fn(&T) -> Result<()>) {
        let mut refused = lock(&self.refused);
        if refused.iter().all(|(known, _)| !std::ptr::addr_eq(Arc::as_ptr(known), object)) {
            // SAFETY: by the caller's promise.
            let object = unsafe { Arc::from_raw(object) };
            refused.push((object.clone(), Some(Box::new(move || _ = release(&object)))));
        }
        drop(refused);
        if self.is_torn_down() {
            self.tear_down();
        }
    }

    /// From now on no completion comes, and what the caller has tried to destroy is gone.
    pub fn tear_down(&self) {
        self.is_torn_down.store(true, SeqCst);
        let mut refused = lock(&self.refused);
        refused.iter_mut().filter_map(|(_, release)| release.take()).for_each(|release| release());
    }

    pub fn close(&self) {
        self.tear_down();
        lock(&self.refused).clear();
    }
}
