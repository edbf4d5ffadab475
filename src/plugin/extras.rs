//! What `keel.h` offers the application, beside NCCL's tables.

use super::service::Sink;
use super::{lifecycle, process};
use crate::monitor::snapshot;
use crate::observe::event::Event;

pub fn snapshot() -> String {
    let service = lifecycle::running_service();
    snapshot::to_json(&snapshot::of_process(&process().shared, service.as_deref()))
}

pub fn on_session_end(sink: Option<Sink>) {
    *process().shared.on_session_end.lock() = sink;
}

pub fn cancel_all() -> usize {
    lifecycle::running_service().map_or(0, |service| service.cancel_all())
}

pub fn begin_step() {
    let service = lifecycle::running_service();
    service.iter().for_each(|service| service.journal_step());
    let step = process().shared.steps.advance();
    service.as_ref().map_or_else(|| Event::step(step).record(), |service| service.mark_step(step));
    if lifecycle::config().is_some_and(|config| config.drill && config.drill_step == step) {
        match service {
            Some(service) => service.drill(step),
            None => log::warn!("no drill at step {step}: no connection goes through Keel"),
        }
    }
}

/// Says the last error again, after a warning has taken its place in NCCL.
pub fn repeat_last_error() {
    process().shared.last_error.repeat();
}
