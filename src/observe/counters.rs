//! What is counted for each session, peer and NIC.

use std::ops::AddAssign;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    /// The messages reported done, in both directions.
    pub messages: u64,
    pub bytes: u64,
    /// The senders' share of those.
    pub messages_sent: u64,
    pub bytes_sent: u64,
    /// Time for which a send was declined for want of a credit, a send was not yet acknowledged, and a receive was
    /// not yet filled. Each is sampled ten times a second.
    pub credit_wait_ms: u64,
    pub wire_wait_ms: u64,
    pub data_wait_ms: u64,
    /// The time from `isend` to the `test` that reports it done, for a sample of the sends.
    pub latency: Histogram,
    pub recoveries: u64,
    /// The times that an `NCCL_KEEL_MAX_*` limit refused something.
    pub refusals: u64,
    /// Objects leaked on purpose.
    pub leaked_objects: u64,
}

impl AddAssign<&Self> for Counters {
    fn add_assign(&mut self, other: &Self) {
        for (total, more) in [
            (&mut self.messages, other.messages),
            (&mut self.bytes, other.bytes),
            (&mut self.messages_sent, other.messages_sent),
            (&mut self.bytes_sent, other.bytes_sent),
            (&mut self.credit_wait_ms, other.credit_wait_ms),
            (&mut self.wire_wait_ms, other.wire_wait_ms),
            (&mut self.data_wait_ms, other.data_wait_ms),
            (&mut self.latency.sum_ns, other.latency.sum_ns),
            (&mut self.recoveries, other.recoveries),
            (&mut self.refusals, other.refusals),
            (&mut self.leaked_objects, other.leaked_objects),
        ]
        .into_iter()
        .chain(self.latency.buckets.iter_mut().zip(other.latency.buckets))
        {
            *total = total.saturating_add(more);
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Histogram {
    /// Bucket `n` counts what took at most 2^n µs and did not fit the one before. The last has no bound.
    pub buckets: [u64; Self::BUCKETS],
    pub sum_ns: u64,
}

impl Histogram {
    pub const BUCKETS: usize = 24;

    pub fn bound_of(bucket: usize) -> Option<Duration> {
        (bucket < Self::BUCKETS - 1).then(|| Duration::from_micros(1 << bucket))
    }

    pub fn record(&mut self, took: Duration) {
        let nanos = took.as_nanos() as u64;
        let bucket = nanos.div_ceil(1000).next_power_of_two().ilog2() as usize;
        self.buckets[bucket.min(Self::BUCKETS - 1)] += 1;
        self.sum_ns = self.sum_ns.saturating_add(nanos);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_goes_to_the_first_bucket_whose_bound_holds_it() {
        for (nanos, bucket) in [(0, 0), (1000, 0), (1001, 1), (2000, 1), (2001, 2), (60_000_000_000, 23)] {
            let (mut histogram, took) = (Histogram::default(), Duration::from_nanos(nanos));
            histogram.record(took);
            assert_eq!((histogram.buckets[bucket], histogram.sum_ns), (1, nanos));
            assert!(Histogram::bound_of(bucket).is_none_or(|bound| took <= bound));
        }
    }
}
