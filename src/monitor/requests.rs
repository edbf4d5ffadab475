//! Per-request records, which comms keep only while a trace is on.

use crate::comm::Comm;
use crate::observe::journal::{Records, StepLog};
use crate::observe::recorder;
use crate::plugin::service::Service;
use crate::session::Session;

/// What all comms together may keep between two ticks, and the bounds for one.
const ALL_RECORDS: usize = 1 << 20;
const FEWEST_RECORDS: usize = 32;
const MOST_RECORDS: usize = 1 << 14;

impl Service {
    /// Switches the comms. After `false`, the recorder has all that they had kept.
    pub(crate) fn trace_requests(&self, on: bool) {
        self.sessions.all().iter().for_each(|session| session.trace_requests(on));
    }
}

impl Session {
    pub(crate) fn trace_requests(&self, on: bool) {
        let room = (ALL_RECORDS / self.service.sessions.count().max(1)).clamp(FEWEST_RECORDS, MOST_RECORDS);
        let log = on.then(|| Box::new(StepLog::with_room(room)));
        if let Ok(Some(earlier)) = self.with_comm(|comm| comm.set_trace_log(log)) {
            self.record_requests(&earlier.records);
        }
    }

    /// Empties one of the comm's logs, unless it is empty. The copy is made outside the comm's lock.
    pub(crate) fn drain_log(&self, select: fn(&mut Comm) -> Option<&mut StepLog>) -> Option<Records> {
        let room = |log: &mut StepLog| (!log.records.kept.is_empty()).then(|| log.room());
        let room = self.with_comm(|comm| select(comm).and_then(room)).ok()??;
        let mut spare = std::mem::take(&mut *self.service.spare_records.lock());
        if spare.capacity() != room {
            spare = Vec::with_capacity(room);
        }
        let mut full = self.with_comm(|comm| select(comm).map(|log| log.exchange(spare))).ok()??;
        let records = Records { kept: full.kept.clone(), dropped: full.dropped };
        full.kept.clear();
        *self.service.spare_records.lock() = full.kept;
        Some(records)
    }

    pub(crate) fn record_requests(&self, records: &Records) {
        if !records.kept.is_empty() {
            recorder::get().record_requests(self.id, self.role.name(), &records.kept, records.dropped);
        }
    }
}
