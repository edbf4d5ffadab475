//! A logger of NCCL's kind that keeps the process's latest lines.
//!
//! With `NCCL_DEBUG=WARN` it also prints warnings to stderr, and with any other value, everything.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

use crate::abi::Logger;

pub const WARN: c_int = 2;
/// To pass to `init`.
pub const LOGGER: Logger = keel_driver_log;

/// A soak must not grow for ever.
const KEPT_LINES: usize = 10_000;

static LINES: Mutex<VecDeque<Line>> = Mutex::new(VecDeque::new());
static FORWARD: OnceLock<fn(Line)> = OnceLock::new();
static ECHO_LEVEL: LazyLock<c_int> = LazyLock::new(|| match std::env::var("NCCL_DEBUG") {
    Ok(level) if level.eq_ignore_ascii_case("warn") => WARN,
    Ok(level) if !level.is_empty() => c_int::MAX,
    _ => 0,
});

#[derive(Clone, Debug)]
pub struct Line {
    pub level: c_int,
    pub flags: c_ulong,
    pub text: String,
}

/// From now on each line goes to `receiver`, and is neither kept nor printed. The first call wins.
pub fn forward_to(receiver: fn(Line)) {
    FORWARD.get_or_init(|| receiver);
}

/// The lines since the last [`take`].
pub fn lines() -> Vec<Line> {
    kept().iter().cloned().collect()
}

/// Gives the lines and forgets them.
pub fn take() -> Vec<Line> {
    kept().drain(..).collect()
}

/// The text of the warnings since the last [`take`].
pub fn warnings() -> Vec<String> {
    kept().iter().filter(|line| line.level == WARN).map(|line| line.text.clone()).collect()
}

fn kept() -> MutexGuard<'static, VecDeque<Line>> {
    LINES.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" {
    fn keel_driver_log(
        level: c_int,
        flags: c_ulong,
        file: *const c_char,
        line: c_int,
        format: *const c_char,
        ...
    );
}

#[unsafe(no_mangle)]
unsafe extern "C" fn keel_driver_record(level: c_int, flags: c_ulong, text: *const c_char) {
    // SAFETY: logger.c passes the string that it has just formatted.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned();
    if let Some(receiver) = FORWARD.get() {
        return receiver(Line { level, flags, text });
    }
    if level <= *ECHO_LEVEL {
        eprintln!("[{}] {} {text}", std::process::id(), if level == WARN { "WARN" } else { "INFO" });
    }
    let mut lines = kept();
    if lines.len() == KEPT_LINES {
        lines.pop_front();
    }
    lines.push_back(Line { level, flags, text });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formats_as_printf_does() {
        let (format, name) = (c"%s: %d, %.1f".as_ptr(), c"100%s".as_ptr());
        // SAFETY: the arguments match the format.
        unsafe { LOGGER(WARN, 0x10, c"file".as_ptr(), 1, format, name, -7 as c_int, 2.5f64) };
        assert_eq!(warnings(), ["100%s: -7, 2.5"]);
        assert_eq!(take()[0].flags, 0x10);
        assert!(lines().is_empty());
    }
}
