//! What tests tell LeakSanitizer. In an ordinary build this has no effect.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_EXCUSED: AtomicBool = AtomicBool::new(false);

/// This process loses memory by design, so its heap is not checked when it exits.
pub fn excuse_heap() {
    IS_EXCUSED.store(true, Relaxed);
}

#[cfg(sanitized)]
#[unsafe(no_mangle)]
extern "C" fn __lsan_is_turned_off() -> std::ffi::c_int {
    IS_EXCUSED.load(Relaxed).into()
}
