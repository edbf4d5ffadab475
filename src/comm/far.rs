//! What a receiver adds while it runs on a NIC beyond its GPU's PCIe switch: its own flushes, and the copies of staging.

use std::time::Duration;

use super::faults::Faults;
use crate::error::error;
use crate::rdma::copier::Copier;
use crate::rdma::fault::{Fault, PathFault};
use crate::transfer::memory::Regions;
use crate::transfer::receiver::Receiver;
use crate::transfer::receiver::staging::{Need, StagingPolicy};

/// Where a receiver's next epoch runs, as its GPU sees it.
#[derive(Clone, Copy)]
pub enum Distance {
    Near,
    /// With no policy, LL128 is off or the user takes the risk, and nothing is staged.
    Far(Option<StagingPolicy>),
}

/// A comm's staging, as its session sees it.
pub struct StagingStatus {
    pub need: Option<Need>,
    /// No receive holds a slot.
    pub is_empty: bool,
    /// A slot waits for the sender.
    pub awaits_message: bool,
    /// Changes whenever a receive takes a slot.
    pub uses: u64,
}

/// It lasts into a near epoch until what was staged has been copied. The copier is never dropped here, since that can
/// block.
#[derive(Default)]
pub struct FarReceiver {
    pub is_near: bool,
    pub copier: Option<Copier>,
    /// Nothing more is copied in this epoch.
    pub is_stopped: bool,
    /// The session has been woken for the present need.
    pub has_asked: bool,
    /// The copier's count at the last tick, and for how long that has stood with a copy under way.
    watchdog: (u64, Duration),
}

impl FarReceiver {
    pub fn new(distance: Distance) -> Self {
        Self { is_near: matches!(distance, Distance::Near), ..Self::default() }
    }

    /// Moves the copies on.
    pub fn copy(&mut self, receiver: &mut Receiver, regions: &Regions, faults: &mut Faults) {
        let Some(copier) = self.copier.as_mut().filter(|_| !self.is_stopped) else { return };
        receiver.copy_staged(copier, regions);
        if let Some(fault) = copier.fault() {
            self.is_stopped = true;
            faults.note(fault.clone());
        }
    }

    pub fn need(&self, receiver: &Receiver) -> Option<Need> {
        receiver.staging()?.need().filter(|&need| need == Need::Release || !self.is_stopped)
    }

    /// Has the session woken, once, if staging waits for it.
    pub fn ask(&mut self, receiver: &Receiver, faults: &mut Faults) {
        if self.need(receiver).is_some() && !std::mem::replace(&mut self.has_asked, true) {
            faults.wake_session();
        }
    }

    /// A NIC whose port is down may never complete a copy.
    pub fn watch(&mut self, elapsed: Duration, stall: Duration, faults: &mut Faults) {
        let Some(copier) = self.copier.as_ref().filter(|_| !self.is_stopped) else { return };
        let (finished, stood) = &mut self.watchdog;
        let is_stuck = std::mem::replace(finished, copier.finished()) == *finished;
        *stood = if is_stuck && copier.busy_rail().is_some() { *stood + elapsed } else { Duration::ZERO };
        // One tick may have come just after the post.
        if *stood > stall.max(elapsed) {
            let error = error!(QpFailed, "a copy from staging memory to the GPU did not complete");
            (self.is_stopped, self.watchdog) = (true, Default::default());
            faults.note(Fault::Path(PathFault { rail: copier.busy_rail(), error }));
        }
    }
}
