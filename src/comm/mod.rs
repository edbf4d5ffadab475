//! What lives under a comm's own lock: the transfer machines, joined to verbs.
//!
//! The data path here allocates nothing and formats nothing until something goes wrong. It never repairs
//! anything either: it notes the fault and raises [`Comm::fault_pending`], and the service does the rest.

mod data;
mod fast_path;
mod flush;
mod late_sends;
mod observers;
mod poison;
mod progress;
mod report;
pub mod stats;

use std::time::Duration;

pub use self::data::{BufferDesc, Posted, stale_request};
pub use self::fast_path::Tested;
use self::flush::Flusher;
pub use self::flush::{FlushBackoff, Loopback};
use self::late_sends::LateSends;
pub use self::observers::ProfilerEvents;
use self::observers::RequestObservers;
pub use self::poison::poison_on_panic;
pub use self::progress::{ProgressMark, Use};
use self::stats::CommStats;
pub use self::stats::{CounterDelta, Wait};
use crate::error::Error;
use crate::rdma::fault::LinkFault;
use crate::rdma::qp_set::QpSet;
use crate::transfer::Role;
use crate::transfer::memory::Regions;
use crate::transfer::receiver::Receiver;
use crate::transfer::sender::Sender;

/// With a tag of its own, which is quicker to test than a niche.
#[repr(u8)]
enum Endpoint {
    Sender(Sender),
    Receiver(Receiver),
}

pub struct Comm {
    machine: Endpoint,
    /// `None` between epochs. Sends are then declined, and receives wait in the journal.
    wire: Option<QpSet>,
    pub regions: Regions,
    flusher: Flusher,
    /// Sticky. Requests that were delivered before it are still reported done.
    failure: Option<Error>,
    /// A panic has passed through it. Only its fence and its reaping still touch it.
    is_poisoned: bool,
    /// For how long a failure of the peer or the network is kept from NCCL.
    error_delay: Duration,
    /// `Some` if the peer deregistered a buffer under an open receive.
    late_sends: Option<LateSends>,
    link_fault: Option<LinkFault>,
    stalled_rail: Option<u8>,
    /// There is a fault that the service has not been told of.
    pub fault_pending: bool,
    /// Declines sends, for a drill.
    paused: bool,
    /// NCCL would not ask for the flush that this epoch's NICs need.
    flushes_itself: bool,
    warned_of_truncation: bool,
    /// Both ends, for messages.
    label: String,
    pub observers: RequestObservers,
    pub stats: CommStats,
}

impl Comm {
    pub fn new(role: Role, slot: usize, label: String, keeps_step_log: bool, error_delay: Duration) -> Self {
        Self {
            machine: match role {
                Role::Sender => Endpoint::Sender(Sender::new(slot)),
                Role::Receiver => Endpoint::Receiver(Receiver::new(slot)),
            },
            wire: None,
            regions: Regions::new(slot),
            flusher: Flusher::new(slot),
            failure: None,
            is_poisoned: false,
            error_delay,
            late_sends: None,
            link_fault: None,
            stalled_rail: None,
            fault_pending: false,
            paused: false,
            flushes_itself: false,
            warned_of_truncation: false,
            label,
            observers: RequestObservers::new(keeps_step_log),
            stats: CommStats::new(),
        }
    }
}
