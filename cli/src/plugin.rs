//! The plugin as NCCL sees it: the copy built into the tool, or a file.

use std::ffi::{CStr, c_char};
use std::path::Path;

use anyhow::{Context, Result};
use keel::observe::status::Status;
use keel_driver::abi::VERSIONS;
use keel_driver::{Library, Net, Raw, Table};

use crate::legacy;
use crate::logger::{self, Warnings};

type Snapshot = unsafe extern "C" fn(*mut c_char, usize) -> usize;

unsafe extern "C" {
    static ncclNetPlugin_v12: u8;
    fn keel_snapshot(buffer: *mut c_char, size: usize) -> usize;
}

/// Initialises the plugin in `file`, or the built-in one. If that fails, the error has the plugin's own words.
pub fn open(file: Option<&Path>) -> Result<Net> {
    let table = file.map_or_else(|| Ok(built_in()), load)?;
    let warnings = Warnings::collect();
    table.open().map_err(|error| warnings.explain(error))
}

fn built_in() -> Table {
    // SAFETY: the `keel` crate defines this symbol, as a static table of that version.
    unsafe { Table::at(Raw((&raw const ncclNetPlugin_v12).cast_mut().cast()), 12) }
}

/// The status of the plugin in `file`, or of the built-in one.
pub fn status(file: Option<&Path>) -> Status {
    // SAFETY: the signature is that of the built-in function.
    let exported = |file| unsafe { Library::open(file)?.function("keel_snapshot") };
    let Ok(snapshot) = file.map_or(Ok(keel_snapshot as Snapshot), exported) else { return Status::default() };
    let mut json = vec![0u8; 64 << 10];
    loop {
        // SAFETY: the buffer has that size.
        let length = unsafe { snapshot(json.as_mut_ptr().cast(), json.len()) };
        if length < json.len() {
            return serde_json::from_slice(&json[..length]).unwrap_or_default();
        }
        json.resize(2 * length, 0);
    }
}

/// The release of a file that [`open`] was given, if it is Keel.
pub fn version(file: &Path) -> Option<String> {
    exported_version(Library::open(file).ok()?).or_else(|| legacy::LOGGED_VERSION.get().cloned())
}

fn exported_version(library: Library) -> Option<String> {
    // SAFETY: this is the signature in keel.h.
    let text = unsafe { library.function::<extern "C" fn() -> *const c_char>("keel_version") }.ok()?();
    // SAFETY: it is a static string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into())
}

/// Loads a file, has its log come to the tool's, and returns its newest table.
fn load(file: &Path) -> Result<Table> {
    let library = Library::open(file)?;
    keel_driver::log::forward_to(exported_version(library).map_or(legacy::log_line, |_| logger::log_line));
    let table = VERSIONS.rev().find_map(|version| library.table(version).ok());
    table.with_context(|| format!("{} is not an NCCL network plugin: it has no table", file.display()))
}
