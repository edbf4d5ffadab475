//! The tool's logger, which also takes what the plugin logs, and can hold warnings back for a report.

use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::anyhow;
use keel::observe::log_marks::{CONTINUED, LineKind, PREFIX, REPEAT_TARGET};
use keel_driver::log::{Line, WARN};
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
}

/// Takes a line from a plugin file, which has its own copy of `log` and so writes to NCCL's kind of logger.
pub fn log_line(Line { level, flags, text }: Line) {
    let text = text.strip_prefix(PREFIX).unwrap_or(&text);
    if level != WARN {
        return log::info!("{text}");
    }
    let kind = LineKind::of_warning(flags);
    if kind == LineKind::Continuation
        && let Some(start) = collected().last_mut().and_then(|warnings| warnings.last_mut())
    {
        start.push_str(text.strip_prefix(CONTINUED).unwrap_or(text));
    } else if kind != LineKind::Repeat {
        log::warn!("{text}");
    }
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        if record.target() == REPEAT_TARGET {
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
