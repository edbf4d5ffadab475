//! The records of one comm's requests, for a training step or a trace. They never hold payload.

use serde::{Deserialize, Serialize};

use super::clock::{now_ns, quick_now_ns};

/// The most records for one comm and training step. Further messages are only counted.
const MAX_RECORDS: usize = 4096;
pub const MAX_OPEN_REQUESTS: usize = 256;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Record {
    pub sequence: u64,
    pub size: u32,
    pub tag: i32,
    /// Nanoseconds since 1970.
    pub posted_ns: u64,
    pub done_ns: u64,
}

pub struct Records {
    pub kept: Vec<Record>,
    pub dropped: u64,
}

pub struct RequestLog {
    /// When each open request was posted, by its index.
    posted_ns: [u64; MAX_OPEN_REQUESTS],
    pub records: Records,
}

impl Default for RequestLog {
    fn default() -> Self {
        Self::with_room(MAX_RECORDS)
    }
}

impl RequestLog {
    /// A log for this many records. Requests that are open now count as posted now.
    pub fn with_room(records: usize) -> Self {
        let records = Records { kept: Vec::with_capacity(records), dropped: 0 };
        Self { posted_ns: [now_ns(); MAX_OPEN_REQUESTS], records }
    }

    /// Empties the log, which keeps its room.
    pub fn drain(&mut self) -> Records {
        let Records { kept, dropped } = &mut self.records;
        let drained = Records { kept: kept.clone(), dropped: std::mem::take(dropped) };
        kept.clear();
        drained
    }

    pub(crate) fn room(&self) -> usize {
        self.records.kept.capacity()
    }

    /// Empties the log without copying. It goes on in `empty`, whose capacity becomes its room.
    pub(crate) fn exchange(&mut self, empty: Vec<Record>) -> Records {
        // The records' own clock follows a jump of the wall clock from here on.
        now_ns();
        std::mem::replace(&mut self.records, Records { kept: empty, dropped: 0 })
    }

    #[inline(always)]
    pub fn posted(&mut self, request: usize) {
        self.posted_ns[request % MAX_OPEN_REQUESTS] = quick_now_ns();
    }

    #[inline(always)]
    pub fn done(&mut self, request: usize, sequence: u64, size: u32, tag: i32) {
        let done_ns = quick_now_ns();
        let Records { kept, dropped } = &mut self.records;
        if kept.len() == kept.capacity() {
            *dropped += 1;
        } else {
            let posted_ns = self.posted_ns[request % MAX_OPEN_REQUESTS];
            kept.push(Record { sequence, size, tag, posted_ns, done_ns });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exchange_hands_over_the_records_where_they_lie() {
        let mut log = RequestLog::with_room(2);
        let address = log.records.kept.as_ptr();
        (0..3).for_each(|sequence| log.done(0, sequence, 8, 0));
        let Records { kept, dropped } = log.exchange(Vec::with_capacity(2));
        assert_eq!((kept.as_ptr(), kept.len(), dropped), (address, 2, 1));
        assert_eq!((log.records.kept.len(), log.records.dropped, log.room()), (0, 0, 2));
    }
}
