//! Measures a sender's bulk traffic while it waits for the network. Time in which the job computes, or the receiver is
//! late, does not count.

use std::time::{Duration, Instant};

/// The least mean size of the open sends. NCCL's steps have 128 KiB or more once a collective is large.
const MIN_BULK_SIZE: u64 = 32 << 10;
/// The busy time that one measurement covers.
const PERIOD: Duration = Duration::from_millis(800);
/// Traffic is sustained if it is busy for one part in this many.
const MAX_SUSTAINED_SPAN: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Throughput {
    pub bytes_per_s: u64,
    pub is_sustained: bool,
}

/// The sends that are not yet delivered.
#[derive(Clone, Copy, Default)]
pub struct InFlight {
    pub sends: u64,
    pub bytes: u64,
}

impl InFlight {
    pub fn is_bulk(self) -> bool {
        self.bytes >= MIN_BULK_SIZE * self.sends.max(1)
    }
}

#[derive(Default)]
pub struct ThroughputMeter {
    /// When the period began, and what had been delivered by then.
    began: Option<(Instant, u64)>,
    busy: Duration,
}

impl ThroughputMeter {
    /// What holds now is taken to have held for all of `elapsed`. `delivered` is the connection's total.
    pub fn tick(
        &mut self,
        in_flight: InFlight,
        delivered: u64,
        now: Instant,
        elapsed: Duration,
    ) -> Option<Throughput> {
        if !in_flight.is_bulk() {
            return None;
        }
        let Some((began, before)) = self.began else {
            self.began = Some((now, delivered));
            return None;
        };
        self.busy += elapsed;
        if self.busy < PERIOD {
            return None;
        }
        let Self { busy, .. } =
            std::mem::replace(self, Self { began: Some((now, delivered)), busy: Duration::ZERO });
        Some(Throughput {
            bytes_per_s: ((delivered - before) as f64 / busy.as_secs_f64()) as u64,
            is_sustained: now <= began + MAX_SUSTAINED_SPAN * busy,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(100);

    /// Of a connection that delivers 1 MB in one tick of each `every`.
    fn measure(size: u64, every: u32) -> Vec<Throughput> {
        let (mut meter, start, mut delivered) = (ThroughputMeter::default(), Instant::now(), 0);
        let tick = |tick: u32| {
            let sends = if tick.is_multiple_of(every) { 8 } else { 0 };
            delivered += sends * 125_000;
            meter.tick(InFlight { sends, bytes: sends * size }, delivered, start + TICK * tick, TICK)
        };
        (0..=16 * every).filter_map(tick).collect()
    }

    #[test]
    fn only_time_with_bulk_sends_in_flight_counts() {
        let measured = |is_sustained| [Throughput { bytes_per_s: 10_000_000, is_sustained }; 2];
        assert_eq!(measure(128 << 10, 1), measured(true));
        assert_eq!(measure(128 << 10, 2), measured(true));
        assert_eq!(measure(128 << 10, 10), measured(false));
        assert_eq!(measure(4 << 10, 1), []);
    }
}
