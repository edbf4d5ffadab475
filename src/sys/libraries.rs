//! The shared libraries that this process has loaded.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Their file names, without folders.
pub fn loaded() -> Vec<String> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, names: *mut c_void) -> c_int {
        // SAFETY: the loader describes a library that stays loaded during the call, and passes on the pointer below.
        unsafe {
            let path = (*info).dlpi_name;
            let path = (!path.is_null()).then(|| CStr::from_ptr(path).to_bytes());
            let name = path.and_then(|path| Path::new(OsStr::from_bytes(path)).file_name());
            (*names.cast::<Vec<String>>()).extend(name.map(|name| name.to_string_lossy().into_owned()));
        }
        0
    }
    let mut names = Vec::<String>::new();
    // SAFETY: `add` is called only during this call, with a pointer of the type that it expects.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut names).cast()) };
    names
}
