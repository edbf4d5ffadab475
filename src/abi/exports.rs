//! The functions of `keel.h` for connections and training steps. Those for events are in `events`.

use std::ffi::{CString, c_char, c_void};
use std::sync::Arc;

use super::guard::guard;
use crate::plugin::extras;

fn guarded<T: Default>(body: impl FnOnce() -> T) -> T {
    let mut result = T::default();
    guard(|| {
        result = body();
        Ok(())
    });
    result
}

/// # Safety
/// `buffer` is null, or has room for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn keel_snapshot(buffer: *mut c_char, size: usize) -> usize {
    let json = guarded(extras::snapshot);
    // SAFETY: the function's contract.
    unsafe { copy_out(json.as_bytes(), buffer, size) };
    json.len()
}

#[unsafe(no_mangle)]
pub extern "C" fn keel_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Writes as much of `text` as fits, and a NUL.
///
/// # Safety
/// `buffer` is null, or has room for `size` bytes.
pub(super) unsafe fn copy_out(text: &[u8], buffer: *mut c_char, size: usize) {
    if let Some(room) = size.checked_sub(1).filter(|_| !buffer.is_null()) {
        let len = text.len().min(room);
        // SAFETY: the function's contract.
        unsafe {
            buffer.copy_from_nonoverlapping(text.as_ptr().cast(), len);
            buffer.add(len).write(0);
        }
    }
}

/// # Safety
/// `callback` may be called with `user` from any thread, until it is replaced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn keel_on_session_end(
    callback: Option<unsafe extern "C" fn(*const c_char, *mut c_void)>,
    user: *mut c_void,
) {
    let user = user.expose_provenance();
    let callback = callback.map(|callback| {
        Arc::new(move |json: &str| {
            let json = CString::new(json).unwrap_or_default();
            // SAFETY: the function's contract.
            unsafe { callback(json.as_ptr(), std::ptr::with_exposed_provenance_mut(user)) };
        }) as _
    });
    guarded(|| extras::on_session_end(callback));
}

#[unsafe(no_mangle)]
pub extern "C" fn keel_cancel_all() -> usize {
    guarded(extras::cancel_all)
}

#[unsafe(no_mangle)]
pub extern "C" fn minibatch_begin_hook() {
    guarded(extras::begin_step);
}
