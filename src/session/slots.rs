//! From a handle to its comm's lock, without a lock or a reference count that comms share.

use std::collections::VecDeque;
use std::sync::OnceLock;

use parking_lot::{Mutex, MutexGuard};

use super::handle::{Handle, SLOT_BITS};
use crate::error::{Result, error};

const CHUNK: usize = 256;
const CHUNKS: usize = (1 << SLOT_BITS) / CHUNK;

/// A cache line each, so that two progress threads never share one.
#[repr(align(64))]
pub struct Slot<T>(Mutex<Option<Box<T>>>);

impl<T> Slot<T> {
    #[inline(always)]
    pub fn lock(&self) -> MutexGuard<'_, Option<Box<T>>> {
        self.0.lock()
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, Option<Box<T>>>> {
        self.0.try_lock()
    }
}

/// Slots are never freed, so a thread with a stale handle finds an empty or reused slot, not freed memory.
pub struct Slots<T> {
    chunks: [OnceLock<Box<[Slot<T>; CHUNK]>>; CHUNKS],
    vacancies: Mutex<Vacancies>,
}

#[derive(Default)]
struct Vacancies {
    returned: VecDeque<usize>,
    first_unused: usize,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { chunks: [const { OnceLock::new() }; CHUNKS], vacancies: Mutex::default() }
    }
}

impl<T> Slots<T> {
    #[inline(always)]
    pub fn find(&self, handle: Handle) -> Option<&Slot<T>> {
        Some(&self.chunks[handle.slot() / CHUNK].get()?[handle.slot() % CHUNK])
    }

    pub fn lease(&'static self) -> Result<Lease<T>> {
        let mut vacancies = self.vacancies.lock();
        let number = match vacancies.returned.pop_front() {
            Some(number) => number,
            None if vacancies.first_unused < CHUNK * CHUNKS => {
                vacancies.first_unused += 1;
                vacancies.first_unused - 1
            }
            None => return Err(error!(System, "a process holds at most {} connections", CHUNK * CHUNKS)),
        };
        let empty = || Box::new([const { Slot(Mutex::new(None)) }; CHUNK]);
        let slot = &self.chunks[number / CHUNK].get_or_init(empty)[number % CHUNK];
        Ok(Lease { number, slot, slots: self })
    }
}

/// The sole right to fill a slot.
pub struct Lease<T: 'static> {
    pub number: usize,
    pub slot: &'static Slot<T>,
    slots: &'static Slots<T>,
}

impl<T> Drop for Lease<T> {
    fn drop(&mut self) {
        self.slots.vacancies.lock().returned.push_back(self.number);
    }
}
