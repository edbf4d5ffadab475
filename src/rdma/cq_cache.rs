//! A connection's CQs on its primary NICs, which outlive their epoch for a later one to use.

use std::mem::MaybeUninit;
use std::sync::Arc;

use crate::device::Nic;
use crate::error::Result;
use crate::verbs::Cq;

/// It holds the newest CQ of each primary NIC, so it costs memory only while the connection is on other NICs.
#[derive(Default)]
pub struct CqCache(Vec<Entry>);

struct Entry {
    nic: Arc<Nic>,
    entries: u32,
    cq: Arc<Cq>,
}

impl CqCache {
    /// An empty CQ that nothing else uses.
    pub(super) fn get(&mut self, nic: &Arc<Nic>, entries: u32) -> Result<Arc<Cq>> {
        let kept = self.0.extract_if(.., |entry| Arc::ptr_eq(&entry.nic, nic)).next();
        let reused = kept
            .filter(|kept| kept.entries == entries && !kept.cq.is_lost())
            .and_then(|kept| emptied(kept.cq));
        let cq = reused.map_or_else(|| Cq::new(&nic.context, entries), Ok)?;
        self.0.reserve_exact(1);
        self.0.push(Entry { nic: nic.clone(), entries, cq: cq.clone() });
        Ok(cq)
    }

    /// Releases the CQs of all other NICs.
    pub fn keep_only(&mut self, nics: &[Arc<Nic>]) {
        self.0.retain(|entry| nics.iter().any(|nic| Arc::ptr_eq(nic, &entry.nic)));
    }

    /// Releases all, as when one of them may be broken.
    pub fn clear(&mut self) {
        self.0.clear();
    }
}

/// `None` if it is broken, or a QP that could complete into it still exists.
fn emptied(mut cq: Arc<Cq>) -> Option<Arc<Cq>> {
    Arc::get_mut(&mut cq)?;
    // Not every provider removes the completions of a QP that it destroys.
    while !cq.poll(&mut [MaybeUninit::uninit(); 16]).ok()?.is_empty() {}
    Some(cq)
}
