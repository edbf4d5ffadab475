//! An error on its way to NCCL: its delay, its dump, its line in the log, and the exit that may follow.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::instance::Instance;
use super::{lifecycle, process};
use crate::error::{Error, Kind, Result};
use crate::observe::event::Event;
use crate::observe::last_error::Precedence;
use crate::sys::exit;

/// The time for NCCL to close a comm whose peer has closed. Ranks that abort together see each other's closes a moment
/// before they make their own.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const EXIT_ADVICE: &str =
    ". NCCL 2.26 and 2.27 drop a transport's errors, and then hang: set NCCL_KEEL_EXIT_ON_ERROR=1";

/// Notes that the caller uses table v10, whose releases are exactly those that drop a transport's errors.
pub fn note_errors_are_dropped() {
    process().drops_errors.store(true, Relaxed);
}

/// Gives `not_yet` in place of an error that `NCCL_KEEL_ERROR_DELAY_MSEC` still holds back. No lock may be held.
#[inline(always)]
pub fn unless_delayed<T>(outcome: Result<T>, not_yet: T) -> Result<T> {
    outcome.or_else(|error| if is_held_back(&error) { Ok(not_yet) } else { Err(error) })
}

#[cold]
fn is_held_back(error: &Error) -> bool {
    let is_delayed = error.remaining_delay().is_some();
    if is_delayed {
        process().globals.last_error.announce_delayed(error);
    }
    is_delayed
}

/// Logs and dumps an error that NCCL is about to get. A session that fails unnoticed never comes here: at the end of
/// many a job, ranks exit without closing anything.
pub fn report(error: &Error) {
    if !error.mark_logged() {
        return;
    }
    Event::error("error", error).record();
    let is_fatal = matches!(error.kind(), Kind::System | Kind::Remote | Kind::Internal);
    let instance = lifecycle::running_instance().filter(|_| is_fatal);
    let dump = instance.as_ref().and_then(|instance| instance.monitor.tracer.dump_events());
    // A failed `init` leaves no settings, and NCCL may go on with another transport.
    let exits = is_fatal && lifecycle::config().is_some_and(|config| config.exit_on_error);
    let may_hang = error.kind() == Kind::Remote && !exits && process().drops_errors.load(Relaxed);
    let precedence = match (error.is_secondary(), is_fatal) {
        (true, _) => Precedence::Effect,
        (false, true) => Precedence::Cause,
        (false, false) => Precedence::Usage,
    };
    process().globals.last_error.log(&error.to_string(), if may_hang { EXIT_ADVICE } else { "" }, precedence);
    match instance {
        _ if !exits => {}
        Some(instance) if error.is_secondary() => exit_unless_closed(&instance, error.clone(), dump),
        _ => exit_with(error, dump),
    }
}

/// Logs an error that NCCL may well survive, with no dump and no exit.
pub fn report_tolerable(error: &Error) {
    if error.mark_logged() {
        Event::error("error", error).record();
        process().globals.last_error.log(&error.to_string(), "", Precedence::Effect);
    }
}

/// Exits later, if NCCL still holds the failed comm then. A failed `connect` or `accept` leaves none, and every release
/// of NCCL passes that error on.
fn exit_unless_closed(instance: &Arc<Instance>, error: Error, dump: Option<PathBuf>) {
    let weak = Arc::downgrade(instance);
    instance.workers.at(Instant::now() + CLOSE_TIMEOUT, move || {
        if weak.upgrade().is_some_and(|instance| instance.has_comm_that_failed_with(&error)) {
            exit_with(&error, dump);
        }
    });
}

fn exit_with(error: &Error, dump: Option<PathBuf>) {
    let dump = dump.map(|path| format!(" The events that led to it are in {}.", path.display()));
    exit::terminate(&format!(
        "NET/Keel: NCCL_KEEL_EXIT_ON_ERROR=1 ends this process after the next error.{}\nNET/Keel: {error}\n",
        dump.unwrap_or_default()
    ));
}
