//! Sends the `log` crate's records to NCCL's logger, or to standard error when there is none.

use std::ffi::{CString, c_int};
use std::sync::atomic::{AtomicPtr, Ordering};

use log::{Level, LevelFilter, Log, Metadata, Record};

use super::nccl::{self, ncclDebugLogger_t};
use crate::observe::log_marks::{CONTINUED, LineKind, PREFIX, REPEAT_TARGET};
use crate::plugin::{ERROR_TARGET, MAX_LINE, extras};

static NCCL_LOGGER: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());

struct Logger {
    fallback: env_logger::Logger,
}

pub fn install(logger: ncclDebugLogger_t) {
    NCCL_LOGGER.store(logger.map_or(std::ptr::null_mut(), |logger| logger as *mut ()), Ordering::Release);
    let level = match std::env::var("NCCL_DEBUG").unwrap_or_default().trim().to_uppercase().as_str() {
        "TRACE" => LevelFilter::Debug,
        "INFO" => LevelFilter::Info,
        _ => LevelFilter::Warn,
    };
    let fallback = env_logger::Builder::new().filter_level(level).parse_default_env().build();
    // NCCL filters for itself, but should not be made to format what it would surely drop.
    log::set_max_level(fallback.filter().max(LevelFilter::Info));
    // Only the first call installs it.
    let _ = log::set_boxed_logger(Box::new(Logger { fallback }));
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        // SAFETY: the pointer is null or came from a logger, and an optional function pointer is laid out so.
        let logger =
            unsafe { std::mem::transmute::<*mut (), ncclDebugLogger_t>(NCCL_LOGGER.load(Ordering::Acquire)) };
        let Some(logger) = logger else { return self.fallback.log(record) };
        let c_string = |text: &str| CString::new(text.replace('\0', "?")).unwrap_or_default();
        let (file, line) = (c_string(record.file().unwrap_or("keel")), record.line().unwrap_or(0) as c_int);
        for (index, piece) in pieces(&record.args().to_string()).enumerate() {
            let (kind, mark) = match index {
                0 if record.target() == REPEAT_TARGET => (LineKind::Repeat, ""),
                0 => (LineKind::First, ""),
                _ => (LineKind::Continuation, CONTINUED),
            };
            let (level, flags) = match record.level() {
                Level::Error | Level::Warn => (nccl::NCCL_LOG_WARN, kind.warning_flags()),
                Level::Info => (nccl::NCCL_LOG_INFO, (nccl::NCCL_INIT | nccl::NCCL_NET).into()),
                Level::Debug | Level::Trace => (nccl::NCCL_LOG_TRACE, nccl::NCCL_NET.into()),
            };
            let text = c_string(&format!("{PREFIX}{mark}{piece}"));
            // SAFETY: the format takes one string, and all three strings end in NUL.
            unsafe { logger(level, flags, file.as_ptr(), line, c"%s".as_ptr(), text.as_ptr()) };
        }
        if record.level() <= Level::Warn && ![ERROR_TARGET, REPEAT_TARGET].contains(&record.target()) {
            extras::repeat_last_error();
        }
    }

    fn flush(&self) {}
}

/// Cuts before a space where there is one.
fn pieces(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let limit = (0..=MAX_LINE.min(text.len())).rfind(|&at| text.is_char_boundary(at))?;
        let space = text[..limit].rfind(' ').filter(|&at| at > 0 && limit < text.len());
        let (piece, rest) = text.split_at(space.unwrap_or(limit));
        text = rest;
        (!piece.is_empty()).then_some(piece)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_message_is_cut_into_lines_that_lose_nothing() {
        for text in ["short".to_owned(), "a word ".repeat(400), "é".repeat(1001)] {
            assert!(pieces(&text).all(|piece| piece.len() <= MAX_LINE));
            assert_eq!(pieces(&text).collect::<String>(), text);
        }
    }
}
