//! The faults of a spine switch.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::links::{SpineState, Way};
use crate::shared::SharedState;

/// A spine, with its link to each leaf. No port gets an event for what happens to it.
#[derive(Clone, Copy)]
pub struct Spine<'a> {
    pub(crate) shared: &'a SharedState,
    pub(crate) state: &'a SpineState,
}

impl Spine<'_> {
    /// Limits each direction of each of its links.
    pub fn set_rate(self, bytes_per_second: Option<u64>) {
        self.state.links.set_rate(bytes_per_second);
        self.shared.changed();
    }

    /// Makes it drop this fraction of the packets.
    pub fn set_loss(self, fraction: f64) {
        self.state.loss.store(fraction);
        self.shared.changed();
    }

    /// Delays requests and acknowledgements alike, so a round trip takes twice this.
    pub fn set_delay(self, delay: Duration) {
        self.state.delay.store(delay);
        self.shared.changed();
    }

    /// A dead spine passes nothing, and the leaves go on sending to it.
    pub fn set_dead(self, is_dead: bool) {
        self.state.is_dead.store(is_dead, Relaxed);
        self.shared.changed();
    }

    /// The bytes of requests that a leaf has sent to it while it had a rate.
    pub fn bytes_from(self, leaf: u8) -> u64 {
        self.state.links.bytes(leaf.into(), Way::Out)
    }
}
