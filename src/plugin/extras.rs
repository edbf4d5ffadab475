//! What `keel.h` offers the application, beside NCCL's tables.

use super::{lifecycle, process};
use crate::monitor::{SessionEndCallback, drill, snapshot};
use crate::observe::event::Event;

pub fn snapshot() -> String {
    let running = lifecycle::running_instance().map(|instance| instance.monitor.status());
    snapshot::to_json(&running.unwrap_or_else(|| process().globals.monitor.status()))
}

pub fn on_session_end(callback: Option<SessionEndCallback>) {
    *process().globals.monitor.on_session_end.lock() = callback;
}

pub fn cancel_all() -> usize {
    lifecycle::running_instance().map_or(0, |instance| instance.cancel_all())
}

pub fn begin_step() {
    let instance = lifecycle::running_instance();
    if let Some(instance) = &instance {
        instance.monitor.journal_step();
    }
    let step = process().globals.monitor.steps.advance();
    match &instance {
        Some(instance) => instance.monitor.tracer.mark_step(step),
        None => Event::step(step).record(),
    }
    match (lifecycle::config().filter(|config| config.drill && config.drill_step == step), instance) {
        (None, _) => {}
        (Some(config), Some(instance)) => drill::run(&config, &instance.sessions, step),
        (Some(_), None) => log::warn!("no drill at step {step}: no connection goes through Keel"),
    }
}

/// Says the last error again, after a warning has taken its place in NCCL.
pub fn repeat_last_error() {
    process().globals.last_error.repeat();
}
