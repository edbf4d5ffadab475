//! The plugin as NCCL sees it: the copy built into the tool, or a file. What either logs goes to the tool's logger.

use std::ffi::{c_char, c_int};
use std::io::Write;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::{Context, Result, anyhow};
use keel::observe::status::Process;
use keel_driver::abi::VERSIONS;
use keel_driver::{Library, Net, Raw, Table};
use log::{Level, Log, Metadata, Record};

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

/// While one lives, warnings wait for [`Warnings::take`] instead of being printed. Dropping it hands on what is
/// left: to an older collector, or to standard error.
pub struct Warnings(());

/// One list for each live collector, the newest last.
static COLLECTED: Mutex<Vec<Vec<String>>> = Mutex::new(Vec::new());

fn collected() -> MutexGuard<'static, Vec<Vec<String>>> {
    COLLECTED.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Warnings {
    pub fn collect() -> Self {
        collected().push(Vec::new());
        Self(())
    }

    /// For work that the plugin repeats, so that each warning shows once.
    pub fn ignore_in<T>(work: impl FnOnce() -> T) -> T {
        let warnings = Self::collect();
        let result = work();
        warnings.take();
        result
    }

    pub fn take(&self) -> Vec<String> {
        collected().last_mut().map(std::mem::take).unwrap_or_default()
    }

    /// A table's call returns only a code, and logs the cause. This gives the cause in place of the code.
    pub fn explain(&self, error: keel_driver::Error) -> anyhow::Error {
        let cause = error.code().and_then(|_| collected().last_mut()?.pop());
        cause.map_or_else(|| error.into(), |cause| anyhow!(cause))
    }
}

impl Drop for Warnings {
    fn drop(&mut self) {
        let left = collected().pop().unwrap_or_default();
        left.iter().for_each(|warning| log::warn!("{warning}"));
    }
}

static VERSION_OF_FILE: OnceLock<String> = OnceLock::new();

/// The version that a file of Keel's gave when it was initialised.
pub fn version_of_file() -> Option<String> {
    VERSION_OF_FILE.get().cloned()
}

struct Logger(env_logger::Logger);

/// Sends log lines to standard error: warnings, and more with `NCCL_DEBUG=INFO` or `RUST_LOG`.
pub fn install_logger() {
    let debug = std::env::var("NCCL_DEBUG").unwrap_or_default().trim().to_uppercase();
    let level = if matches!(&*debug, "INFO" | "TRACE") { "info" } else { "warn" };
    let printer = env_logger::Builder::from_env(env_logger::Env::default().default_filter_or(level))
        .format(|out, record| {
            let text = crate::output::printable(record.args().to_string());
            writeln!(out, "keel: {}: {text}", record.level().as_str().to_lowercase())
        })
        .build();
    log::set_max_level(printer.filter().max(log::LevelFilter::Warn));
    log::set_boxed_logger(Box::new(Logger(printer))).expect("no other logger is installed");
    keel_driver::log::forward_to(log_line_of_file);
}

/// A plugin in a file has its own copy of `log`, and speaks through NCCL's kind of logger, which cuts long lines.
fn log_line_of_file(level: c_int, text: &str) {
    let text = text.strip_prefix("NET/Keel: ").unwrap_or(text);
    if level != keel_driver::log::WARN {
        if let Some((version, _)) = text.strip_prefix("version ").and_then(|rest| rest.split_once(',')) {
            VERSION_OF_FILE.get_or_init(|| version.into());
        }
        return log::info!("{text}");
    }
    if let Some(rest) = text.strip_prefix("(continued)")
        && let Some(start) = collected().last_mut().and_then(|warnings| warnings.last_mut())
    {
        return start.push_str(rest);
    }
    log::warn!("{text}");
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        if record.level() <= Level::Warn
            && let Some(warnings) = collected().last_mut()
        {
            return warnings.push(record.args().to_string());
        }
        self.0.log(record);
    }

    fn flush(&self) {}
}
