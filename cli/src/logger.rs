//! The tool's logger, which also takes what the plugin logs, and can hold warnings back for a report.

use std::ffi::c_int;
use std::io::Write;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::anyhow;
use log::{Level, Log, Metadata, Record};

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
pub fn install() {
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

/// The plugin shortens and repeats an error for `ncclGetLastError`. The tool has had all of it.
fn is_said_again(text: &str) -> bool {
    text.ends_with(" (in full above)") || text.ends_with(" (repeated)")
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        if is_said_again(&record.args().to_string()) {
            return;
        }
        if record.level() <= Level::Warn
            && let Some(warnings) = collected().last_mut()
        {
            return warnings.push(record.args().to_string());
        }
        self.0.log(record);
    }

    fn flush(&self) {}
}
