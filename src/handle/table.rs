//! From a handle to its comm's lock, without a lock or a reference count that comms share.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::{Handle, SLOT_BITS};
use crate::error::{Result, error};
use crate::sys::fork::InChild;
use crate::sys::lock::{self, SpinLock};
use crate::sys::thread::contain;

const SLOTS: usize = 1 << SLOT_BITS;

pub type Slot<T> = SpinLock<Option<Box<T>>>;

/// A cache line for each slot, so that two progress threads never share one.
#[repr(align(64))]
struct CacheLine<T>(T);

/// The process's comms, by slot. A thread with a stale handle finds an empty or reused slot, never freed memory.
///
/// It is meant for a static. All its bytes are zero, so only the pages in use take memory.
pub struct CommTable<T> {
    slots: [CacheLine<Slot<T>>; SLOTS],
    ever_used: AtomicUsize,
}

/// The numbers of the slots that have been given back. A forked child has a list of its own.
#[derive(Default)]
pub struct FreeSlots(Mutex<VecDeque<usize>>);

impl<T> CommTable<T> {
    pub const fn empty() -> Self {
        Self { slots: [const { CacheLine(SpinLock::new(None)) }; SLOTS], ever_used: AtomicUsize::new(0) }
    }

    #[inline(always)]
    pub fn of(&self, handle: Handle) -> &Slot<T> {
        &self.slots[handle.slot()].0
    }

    pub fn lease(&'static self, free_slots: &'static FreeSlots) -> Result<Lease<T>> {
        let unused =
            || self.ever_used.fetch_update(Relaxed, Relaxed, |used| (used < SLOTS).then_some(used + 1)).ok();
        let number = free_slots.0.lock().pop_front().or_else(unused);
        let number =
            number.ok_or_else(|| error!(LimitReached, "a process holds at most {SLOTS} connections"))?;
        Ok(Lease { number, slot: &self.slots[number].0, free_slots })
    }

    /// Visits what has been used since it was last at rest. `visit` returns whether it is at rest now. A panic
    /// in one visit is logged, and the others still happen.
    pub fn visit_active(&self, mut visit: impl FnMut(&mut T) -> bool) {
        let slots = self.slots[..self.ever_used.load(Relaxed)].iter().map(|CacheLine(slot)| slot);
        for mut guard in slots.filter(|slot| lock::was_used(slot)).map(Slot::lock) {
            match contain(|| Ok(guard.as_deref_mut().is_none_or(&mut visit))) {
                Ok(true) => lock::release_as_unused(guard),
                Ok(false) => {}
                Err(panic) => {
                    drop(guard);
                    panic.log_once();
                }
            }
        }
    }

    /// Makes the parent's handles stale, and tears nothing down.
    pub fn forget_all(&self, child: &InChild) {
        for CacheLine(slot) in &self.slots[..self.ever_used.swap(0, Relaxed)] {
            std::mem::forget(lock::seize(slot, child).take());
        }
    }
}

/// The sole right to fill a slot.
pub struct Lease<T: 'static> {
    pub number: usize,
    pub slot: &'static Slot<T>,
    free_slots: &'static FreeSlots,
}

impl<T> Drop for Lease<T> {
    fn drop(&mut self) {
        self.free_slots.0.lock().push_back(self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_one_visit_spares_the_others_and_leaves_its_slot_active() {
        static TABLE: CommTable<usize> = CommTable::empty();
        let free_slots = Box::leak(Box::default());
        let leases: Vec<_> = (0..3).map(|_| TABLE.lease(free_slots).unwrap()).collect();
        for lease in &leases {
            *lease.slot.lock() = Some(Box::new(lease.number));
        }
        let mut visited = Vec::new();
        for _ in 0..2 {
            TABLE.visit_active(|number| {
                visited.push(*number);
                assert_ne!(*number, 1, "on purpose");
                true
            });
        }
        assert_eq!(visited, [0, 1, 2, 1]);
    }
}
