//! Per-request records, which comms keep only while a trace is on.

use super::{Service, Session};
use crate::observe::journal::{Records, StepLog};
use crate::observe::recorder;

/// What all comms together may keep between two ticks, and the bounds for one.
const ALL_RECORDS: usize = 1 << 20;
const FEWEST_RECORDS: usize = 32;
const MOST_RECORDS: usize = 1 << 14;

impl Service {
    /// Switches the comms. After `false`, the recorder has all that they had kept.
    pub(super) fn trace_requests(&self, on: bool) {
        self.sessions.all().iter().for_each(|session| session.trace_requests(on));
    }
}

impl Session {
    pub(super) fn trace_requests(&self, on: bool) {
        let room = (ALL_RECORDS / self.service.sessions.count().max(1)).clamp(FEWEST_RECORDS, MOST_RECORDS);
        let log = on.then(|| Box::new(StepLog::with_room(room)));
        if let Ok(Some(earlier)) = self.with_comm(|comm| comm.set_trace_log(log)) {
            self.record_requests(&earlier.records);
        }
    }

    pub(super) fn record_requests(&self, records: &Records) {
        if !records.kept.is_empty() {
            recorder::get().record_requests(self.id, self.role.name(), &records.kept, records.dropped);
        }
    }
}
