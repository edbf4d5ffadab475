//! One warning for each variable, or other topic, in a process, although NCCL may initialise the plugin for every communicator.

use std::collections::BTreeSet;
use std::fmt::Display;

use parking_lot::Mutex;

static WARNED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Logs a warning about a variable's value. Any later one about that variable is logged as information.
pub(crate) fn warn_once(variable: &str, warning: impl Display) {
    // It must not wait: after a fork, the holder may be a thread that this process does not have.
    let is_first = WARNED.try_lock().is_none_or(|mut warned| warned.insert(variable.to_owned()));
    log::log!(if is_first { log::Level::Warn } else { log::Level::Info }, "{warning}");
}
