//! Finds tables in libraries. A library, once opened, stays.

use std::ffi::{CStr, c_void};
use std::path::{Path, PathBuf};
use std::{env, mem};

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use crate::abi::Raw;
use crate::{Error, Result, Table};

/// The folder that `make build` fills: the one that holds this program, or its `deps/`.
pub fn build_dir() -> PathBuf {
    let mut folder = env::current_exe().expect("this program has no path");
    folder.pop();
    if folder.ends_with("deps") {
        folder.pop();
    }
    folder
}

/// What `dlopen` returned.
#[derive(Clone, Copy)]
pub struct Library(usize);

impl Library {
    /// Opens a library with NCCL's flags.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // SAFETY: running the initialisers of the library under test is the caller's purpose.
        let library = unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }
            .map_err(|cause| Error::setup(format_args!("cannot open {}", path.display()), cause))?;
        Ok(Self(library.into_raw() as usize))
    }

    /// Opens the plugin that `make build` left.
    pub fn keel() -> Result<Self> {
        Self::open(build_dir().join("libnccl-net-keel.so"))
    }

    /// The exported `ncclNetPlugin_vN`.
    pub fn table(&self, version: u32) -> Result<Table> {
        let address = self.address(&format!("ncclNetPlugin_v{version}"))?;
        // SAFETY: a symbol of this name is a table of this version.
        Ok(unsafe { Table::at(address, version) })
    }

    pub fn address(&self, symbol: &str) -> Result<Raw> {
        // SAFETY: any symbol can be taken as an address.
        unsafe { self.function::<*mut c_void>(symbol) }.map(Raw)
    }

    /// An exported function.
    ///
    /// # Safety
    /// `F` must be the function's pointer type.
    pub unsafe fn function<F: Copy>(&self, symbol: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type, and the library is never closed.
        let found = unsafe {
            std::mem::ManuallyDrop::new(unix::Library::from_raw(self.0 as *mut c_void))
                .get::<F>(symbol.as_bytes())
        };
        found.map(|function| *function).map_err(|cause| Error::setup(symbol, cause))
    }
}

impl Raw {
    /// The library that holds this address.
    pub fn file(self) -> Option<String> {
        let mut info = mem::MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `dladdr` fills `info` if it succeeds, with the name of a library that is never unloaded.
        unsafe {
            let is_found = libc::dladdr(self.0, info.as_mut_ptr()) != 0;
            is_found.then(|| CStr::from_ptr(info.assume_init().dli_fname).to_string_lossy().into_owned())
        }
    }
}
