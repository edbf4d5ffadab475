//! Counts refusals and leaks for each thread. They happen far below the session that they belong to, but on its thread.

use std::cell::Cell;

use super::counters::Counters;

thread_local! {
    static REFUSALS: Cell<u64> = const { Cell::new(0) };
    static LEAKS: Cell<u64> = const { Cell::new(0) };
}

pub fn note_refusal() {
    REFUSALS.set(REFUSALS.get() + 1);
}

pub fn note_leak() {
    LEAKS.set(LEAKS.get() + 1);
}

/// Hands `charge` what happened during `work`, if anything did and no inner call has taken it.
pub fn during<T>(work: impl FnOnce() -> T, charge: impl FnOnce(&Counters)) -> T {
    let outer = (REFUSALS.take(), LEAKS.take());
    let outcome = work();
    let (refusals, leaked_objects) = (REFUSALS.replace(outer.0), LEAKS.replace(outer.1));
    if refusals + leaked_objects > 0 {
        charge(&Counters { refusals, leaked_objects, ..Counters::default() });
    }
    outcome
}
