//! The plugin as NCCL sees it: the copy built into the tool, or a file.

use std::ffi::c_char;
use std::path::Path;

use anyhow::{Context, Result};
use keel::observe::status::Process;
use keel_driver::abi::VERSIONS;
use keel_driver::{Library, Net, Raw, Table};

use crate::logger::Warnings;

unsafe extern "C" {
    static ncclNetPlugin_v12: u8;
    fn keel_snapshot(buffer: *mut c_char, size: usize) -> usize;
}

/// Initialises the plugin in `file`, or the built-in one. If that fails, the error has the plugin's own words.
pub fn open(file: Option<&Path>) -> Result<Net> {
    let table = file.map_or_else(|| Ok(built_in()), newest_table)?;
    let warnings = Warnings::collect();
    table.open().map_err(|error| warnings.explain(error))
}

fn built_in() -> Table {
    // SAFETY: the `keel` crate defines this symbol, as a static table of that version.
    unsafe { Table::at(Raw((&raw const ncclNetPlugin_v12).cast_mut().cast()), 12) }
}

/// What the built-in plugin says of itself.
pub fn status() -> Process {
    let mut json = vec![0u8; 64 << 10];
    loop {
        // SAFETY: the buffer has that size.
        let length = unsafe { keel_snapshot(json.as_mut_ptr().cast(), json.len()) };
        if length < json.len() {
            return serde_json::from_slice(&json[..length]).unwrap_or_default();
        }
        json.resize(2 * length, 0);
    }
}

fn newest_table(file: &Path) -> Result<Table> {
    let library = Library::open(file)?;
    let table = VERSIONS.rev().find_map(|version| library.table(version).ok());
    table.with_context(|| format!("{} is not an NCCL network plugin: it has no table", file.display()))
}
