//! Makes the loaded library answer to NCCL's default plugin name, in this process only.
//!
//! NCCL 2.28.3 to 2.29.7 forget their plugin's name when they unload it, and open `libnccl-net.so` for the next
//! communicator.
//!
//! The library's run path is `keel-aliases/` beside it, which holds symbolic links with the default names. Once a search has
//! led from a name to a loaded file, the dynamic linker remembers it, and this library is never unloaded. A SONAME
//! would do the same, but `ldconfig` would then make Keel the default plugin of every job on the host.

use std::env;
use std::ffi::{CStr, OsStr, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use libloading::os::unix::{Library, RTLD_NOW};

pub fn answer_to_default_name() {
    static TRIED: AtomicBool = AtomicBool::new(false);
    if TRIED.swap(true, Ordering::Relaxed) {
        return;
    }
    let Some(file) = own_file() else { return };
    let is_rccl = file.file_name().is_some_and(|name| name.as_bytes().starts_with(b"librccl"));
    let alias = if is_rccl { "librccl-net.so" } else { "libnccl-net.so" };
    let is_ours = loaded(alias.as_ref()).is_some_and(|found| Some(found) == loaded(file));
    if !is_ours && nccl_will_forget() {
        log::warn!(
            "this NCCL release loses its plugin once all communicators are destroyed, and Keel cannot prevent it \
             here: set NCCL_NET_PLUGIN_REF_COUNT=1, or make {} a link to {}",
            file.with_file_name("keel-aliases").join(alias).display(),
            file.display()
        );
    }
}

fn nccl_will_forget() -> bool {
    let extra_users =
        env::var("NCCL_NET_PLUGIN_REF_COUNT").ok().and_then(|count| crate::config::nccl_integer(&count));
    env::var_os("NCCL_NET_PLUGIN").is_some() && extra_users.unwrap_or(0) == 0
}

fn own_file() -> Option<&'static Path> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `info` if it succeeds, with a name that lasts as long as the library is loaded.
    unsafe {
        let found = libc::dladdr(own_file as *const c_void, info.as_mut_ptr()) != 0;
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.assume_init().dli_fname).to_bytes()).as_ref())
    }
}

/// The handle of the library that `name` leads to, if that one is loaded already.
fn loaded(name: &Path) -> Option<*mut c_void> {
    // SAFETY: nothing new is loaded, so no initialiser runs.
    unsafe { Library::open(Some(name), RTLD_NOW | libc::RTLD_NOLOAD) }.ok().map(Library::into_raw)
}
