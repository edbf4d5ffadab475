//! loom fails a model if two accesses to a `Cell` are not ordered. It tries stale loads too.

use std::sync::Arc;

use keel_loom::fork::PerProcess;
use keel_loom::lock::{self, SpinLock};
use loom::cell::Cell;
use loom::thread;

/// Explores every execution in which threads are interrupted at most that often.
fn model(preemptions: usize, body: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.check(body);
}

/// Runs `part` for 0 to `threads - 1` at once.
fn together<T: 'static>(shared: &Arc<T>, threads: u32, part: fn(&T, u32)) {
    let spawn = |(number, shared): (u32, Arc<T>)| thread::spawn(move || part(&shared, number));
    let others: Vec<_> = (1..threads).map(|number| (number, shared.clone())).map(spawn).collect();
    part(shared, 0);
    others.into_iter().for_each(|other| other.join().unwrap());
}

fn add_one(count: &Cell<u32>) {
    count.set(count.get() + 1);
}

fn unused_lock() -> Arc<SpinLock<Cell<u32>>> {
    let lock = SpinLock::new(Cell::new(0));
    lock::release_as_unused(lock.lock());
    Arc::new(lock)
}

#[test]
fn a_comms_lock_orders_its_owner_and_a_worker() {
    model(4, || {
        let lock = unused_lock();
        together(&lock, 2, |lock, number| match number {
            0 => (0..2).for_each(|_| add_one(&lock.try_lock().unwrap_or_else(|| lock.lock()))),
            _ => add_one(&lock.lock()),
        });
        assert_eq!(lock.lock().get(), 3);
    });
}

/// As in `CommTable::visit_active`.
#[test]
fn no_tick_forgets_a_use_that_it_has_not_seen() {
    fn tick(lock: &SpinLock<Cell<u32>>) {
        if lock::was_used(lock) {
            let unseen = lock.lock();
            unseen.set(0);
            lock::release_as_unused(unseen);
        }
    }
    model(4, || {
        let lock = unused_lock();
        together(&lock, 2, |lock, number| match number {
            0 => tick(lock),
            _ => (0..2).for_each(|_| add_one(&lock.lock())),
        });
        tick(&lock);
        assert_eq!(lock.lock().get(), 0);
    });
}

/// The recorder's clock has its origin in one, and every comm is reached through another.
#[test]
fn threads_agree_on_a_per_process_value_and_see_all_of_it() {
    struct Value(Cell<u32>);
    // SAFETY: that is what loom checks.
    unsafe impl Sync for Value {}

    model(4, || {
        let shared = Arc::new((PerProcess::<Value>::empty(), [Cell::new(0), Cell::new(0), Cell::new(0)]));
        shared.0.forget();
        together(&shared, 3, |(value, seen), number| {
            seen[number as usize].set(value.get_or_init(|| Value(Cell::new(number + 1))).0.get());
        });
        assert!(shared.1.iter().all(|seen| seen.get() == shared.1[0].get()));
    });
}
