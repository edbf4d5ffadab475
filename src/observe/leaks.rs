//! Counts of what was leaked on purpose, because verbs refused to release it or the NIC may still touch it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::event::Event;
pub use super::status::LeakCounts as Counts;
use crate::error::error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Qp,
    Cq,
    Mr,
    Pd,
    Context,
    Memory,
}

const KINDS: usize = Kind::Memory as usize + 1;
static LEAKED: [AtomicU64; KINDS] = [const { AtomicU64::new(0) }; KINDS];

pub fn record(kind: Kind) {
    LEAKED[kind as usize].fetch_add(1, Relaxed);
    super::thread_counters::note_leak();
    Event::error("leak", &error!(System, "an object ({kind:?}) is leaked on purpose; look in dmesg"))
        .record();
}

pub fn counts() -> Counts {
    let count = |kind: Kind| LEAKED[kind as usize].load(Relaxed);
    Counts {
        qps: count(Kind::Qp),
        cqs: count(Kind::Cq),
        mrs: count(Kind::Mr),
        pds: count(Kind::Pd),
        contexts: count(Kind::Context),
        memory_blocks: count(Kind::Memory),
    }
}
