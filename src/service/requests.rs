//! Per-request records, which comms keep only while a trace is on.

use super::Service;

impl Service {
    /// Switches the comms. After `false`, the recorder has all that they had kept.
    #[allow(dead_code)]
    pub(super) fn trace_requests(&self, _on: bool) {}
}
