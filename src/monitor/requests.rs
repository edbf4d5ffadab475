//! The records that comms keep of their requests, for the step journal and while a trace is on.

use parking_lot::Mutex;

use crate::comm::Comm;
use crate::observe::recorder;
use crate::observe::request_log::{Record, Records, RequestLog};
use crate::session::Session;

/// What all comms together may keep for a trace between two ticks, and the bounds for one.
const ALL_RECORDS: usize = 1 << 20;
const MIN_RECORDS: usize = 32;
const MAX_RECORDS: usize = 1 << 14;

/// An empty buffer that goes from one comm's log to the next, so that `test` writes to pages that are mapped.
#[derive(Default)]
pub struct SpareRecords(Mutex<Vec<Record>>);

/// Turns a comm's trace log on or off. `sessions` comms share the room. After off, the recorder has all that it had
/// kept.
pub(super) fn set_tracing(session: &Session, on: bool, sessions: usize) {
    let room = (ALL_RECORDS / sessions.max(1)).clamp(MIN_RECORDS, MAX_RECORDS);
    let log = on.then(|| Box::new(RequestLog::with_room(room)));
    if let Ok(Some(earlier)) = session.with_comm(|comm| comm.set_trace_log(log)) {
        record(session, &earlier.records);
    }
}

/// Moves what a comm has kept for the trace to the recorder.
pub fn trace_records(session: &Session, spare: &SpareRecords) {
    if let Some(records) = drain(session, spare, |comm| comm.observers.trace_log.as_deref_mut()) {
        record(session, &records);
    }
}

pub(super) fn take_step_records(session: &Session, spare: &SpareRecords) -> Option<Records> {
    drain(session, spare, |comm| comm.observers.step_log.as_deref_mut())
}

/// Empties one of the comm's logs, unless it is empty. The copy is made outside the comm's lock.
fn drain(
    session: &Session,
    spare: &SpareRecords,
    select: fn(&mut Comm) -> Option<&mut RequestLog>,
) -> Option<Records> {
    let room = |log: &mut RequestLog| (!log.records.kept.is_empty()).then(|| log.room());
    let room = session.with_comm(|comm| select(comm).and_then(room)).ok()??;
    let mut empty = std::mem::take(&mut *spare.0.lock());
    if empty.capacity() != room {
        empty = Vec::with_capacity(room);
    }
    let mut full = session.with_comm(|comm| select(comm).map(|log| log.exchange(empty))).ok()??;
    let records = Records { kept: full.kept.clone(), dropped: full.dropped };
    full.kept.clear();
    *spare.0.lock() = full.kept;
    Some(records)
}

fn record(session: &Session, records: &Records) {
    if !records.kept.is_empty() {
        recorder::get().record_requests(session.id, session.role.name(), &records.kept, records.dropped);
    }
}
