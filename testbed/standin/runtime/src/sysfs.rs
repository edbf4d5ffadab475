//! Shows NCCL, and only NCCL, the imitation of `/sys`. `attach` puts these functions in its table of imports.

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::ptr;

use crate::settings::SETTINGS;

/// Where NCCL looks for PCI devices and CPUs. The rest of what it reads describes NICs.
const PCI_FOLDERS: [&str; 3] = ["class/pci_bus", "bus/pci", "devices/system/node"];

/// The replacement for a function of libc, if it takes a path that may be in `/sys`.
pub fn replacement(function: &str) -> Option<usize> {
    let address = match function {
        "access" => access as *const (),
        "fopen" => fopen as *const (),
        "open" | "__open_2" => open as *const (),
        "opendir" => opendir as *const (),
        "readlink" => readlink as *const (),
        "realpath" => realpath as *const (),
        _ => return None,
    };
    Some(address as usize)
}

fn imitation_of(path: &CStr) -> Option<CString> {
    let inside = Path::new(OsStr::from_bytes(path.to_bytes())).strip_prefix("/sys").ok()?;
    let is_imitated = SETTINGS.softverbs || PCI_FOLDERS.iter().any(|folder| inside.starts_with(folder));
    is_imitated.then(|| CString::new(SETTINGS.sysfs.join(inside).into_os_string().into_vec()).ok())?
}

macro_rules! redirect {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {$(
        unsafe extern "C" fn $name(path: *const c_char, $($argument: $type),*) -> $result {
            // SAFETY: the caller keeps the contract of libc's function. The Socket transport passes NULL too.
            unsafe {
                let imitation = ptr::NonNull::new(path.cast_mut()).and_then(|_| imitation_of(CStr::from_ptr(path)));
                libc::$name(imitation.as_ref().map_or(path, |path| path.as_ptr()), $($argument),*)
            }
        }
    )+};
}

redirect! {
    access(mode: c_int) -> c_int;
    fopen(mode: *const c_char) -> *mut libc::FILE;
    open(flags: c_int, mode: libc::mode_t) -> c_int;
    opendir() -> *mut libc::DIR;
    readlink(target: *mut c_char, room: usize) -> isize;
    realpath(resolved: *mut c_char) -> *mut c_char;
}
