//! Faults and pauses, as records and as totals. A process counts them, and its host's history keeps them.

use std::collections::BTreeMap;
use std::ops::{AddAssign, Range};

use serde::{Deserialize, Serialize};

use super::name_of;
use crate::error::{Cause, End};

/// All that a NIC is blamed for.
pub const NIC_CAUSES: [Cause; 4] =
    [Cause::PortDown, Cause::AddressChanged, Cause::DeviceError, Cause::Penalised];
/// Of this host's own NICs, and as many again of peers and paths, of which a large job has far more.
pub const MAX_RECORDS: usize = 500;

/// The port behind a NIC's name. One with data-direct may be offered under two.
pub fn port_name(nic: &str) -> &str {
    nic.strip_suffix("_dma").unwrap_or(nic)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Fault,
    /// A time in which a connection that was in use had no working path.
    Pause,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub time_ns: u64,
    /// When a pause ended, or a port was seen to be back.
    pub until_ns: Option<u64>,
    pub kind: Kind,
    pub host: String,
    /// This host's. It is at fault only if `end` is local.
    pub nic: String,
    pub end: End,
    pub cause: Cause,
    /// The NIC at the other end, as `mlx5_0@host`, unless `end` is local.
    pub peer: Option<String>,
    /// Of the process that told of it first.
    pub job: Option<String>,
}

impl Record {
    pub fn span(&self) -> Range<u64> {
        self.time_ns..self.until_ns.unwrap_or(0).max(self.time_ns)
    }

    /// Joins a pause at the same NIC that touches this one. False if it is any other.
    pub fn absorb(&mut self, other: &Self) -> bool {
        let (ours, theirs) = (self.span(), other.span());
        let touches = [self.kind, other.kind] == [Kind::Pause; 2]
            && ours.start <= theirs.end
            && theirs.start <= ours.end
            && (self.end, &self.nic, &self.host) == (other.end, &other.nic, &other.host);
        if touches {
            (self.time_ns, self.until_ns) = (ours.start.min(theirs.start), Some(ours.end.max(theirs.end)));
        }
        touches
    }

    /// The nanoseconds of this pause that none of the `known` ones with the same counter covers.
    fn uncounted_ns<'a>(&self, known: impl Iterator<Item = &'a Self>) -> u64 {
        let shares_counter = |other: &&Self| {
            other.kind == Kind::Pause
                && other.end == self.end
                && (self.end != End::Local || other.nic == self.nic)
        };
        let mut covered: Vec<_> = known.filter(shares_counter).map(Self::span).collect();
        covered.sort_by_key(|span| span.start);
        let (Range { mut start, end }, mut uncounted) = (self.span(), 0);
        for span in covered {
            uncounted += span.start.min(end).saturating_sub(start);
            start = start.max(span.end);
        }
        uncounted + end.saturating_sub(start)
    }
}

/// Pauses that overlap count once, so these times are not summed over connections.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct FaultCounts {
    /// By [`port_name`].
    pub nics: BTreeMap<String, NicFaults>,
    /// Paused for a peer's NIC.
    pub peer_paused_ns: u64,
    /// Paused with no end that can be blamed.
    pub path_paused_ns: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NicFaults {
    /// Its own, by the name of their cause.
    pub faults: BTreeMap<String, u64>,
    /// Paused for those.
    pub paused_ns: u64,
    /// Faults between it and a peer's NIC, which may be either's or the fabric's.
    pub path_faults: u64,
}

impl FaultCounts {
    /// Joins each count with the same one of `other`.
    pub fn combine(&mut self, other: &Self, join: fn(u64, u64) -> u64) {
        let join = |ours: &mut u64, theirs: u64| *ours = join(*ours, theirs);
        join(&mut self.peer_paused_ns, other.peer_paused_ns);
        join(&mut self.path_paused_ns, other.path_paused_ns);
        for (name, theirs) in &other.nics {
            let ours = self.nics.entry(name.clone()).or_default();
            join(&mut ours.paused_ns, theirs.paused_ns);
            join(&mut ours.path_faults, theirs.path_faults);
            for (cause, &count) in &theirs.faults {
                join(ours.faults.entry(cause.clone()).or_default(), count);
            }
        }
    }

    /// Counts a fault as one, and a pause as `paused_ns`.
    pub fn count(&mut self, record: &Record, paused_ns: u64) {
        let nic = self.nics.entry(record.nic.clone()).or_default();
        let (total, more) = match (record.kind, record.end) {
            (Kind::Fault, End::Local) => (nic.faults.entry(name_of(record.cause)).or_default(), 1),
            (Kind::Fault, End::Path) => (&mut nic.path_faults, 1),
            (Kind::Fault, End::Peer) => return,
            (Kind::Pause, End::Local) => (&mut nic.paused_ns, paused_ns),
            (Kind::Pause, End::Peer) => (&mut self.peer_paused_ns, paused_ns),
            (Kind::Pause, End::Path) => (&mut self.path_paused_ns, paused_ns),
        };
        *total = total.saturating_add(more);
    }
}

impl AddAssign<&Self> for FaultCounts {
    fn add_assign(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }
}

impl NicFaults {
    pub fn total(&self) -> u64 {
        self.faults.values().fold(0, |sum, &count| sum.saturating_add(count))
    }
}

/// The newest records, and the totals of all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct FaultLog {
    pub totals: FaultCounts,
    /// The records that have made room for newer ones.
    pub dropped: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub records: Vec<Record>,
}

impl FaultLog {
    /// Of a pause, only what is neither here nor `elsewhere` is counted.
    pub fn add(&mut self, mut record: Record, elsewhere: &[Record]) {
        self.totals.count(&record, record.uncounted_ns(self.records.iter().chain(elsewhere)));
        self.records.retain(|earlier| !record.absorb(earlier));
        let is_alike = |other: &Record| (other.end == End::Local) == (record.end == End::Local);
        if self.records.iter().filter(|other| is_alike(other)).count() >= MAX_RECORDS
            && let Some(oldest) = self.records.iter().position(is_alike)
        {
            self.records.remove(oldest);
            self.dropped = self.dropped.saturating_add(1);
        }
        self.records.push(record);
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    pub fn fault(nic: &str, time_ns: u64) -> Record {
        let (kind, end, cause) = (Kind::Fault, End::Local, Cause::PortDown);
        Record {
            time_ns,
            until_ns: None,
            kind,
            host: "h".into(),
            nic: nic.into(),
            end,
            cause,
            peer: None,
            job: None,
        }
    }

    pub fn pause(nic: &str, end: End, span: Range<u64>) -> Record {
        Record { kind: Kind::Pause, end, until_ns: Some(span.end), ..fault(nic, span.start) }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(200) })]

        #[test]
        fn each_moment_of_pause_counts_once(spans in prop::collection::vec((0..2usize, 0..90u64, 0..20u64), 0..12)) {
            let (mut log, mut paused) = (FaultLog::default(), [0u128; 2]);
            for &(nic, start, len) in &spans {
                for end in [End::Local, End::Peer] {
                    log.add(pause(["a", "b"][nic], end, start..start + len), &[]);
                }
                paused[nic] |= ((1 << len) - 1) << start;
            }
            let of_nic = |nic: &str| log.totals.nics.get(nic).map_or(0, |nic| nic.paused_ns);
            prop_assert_eq!([of_nic("a"), of_nic("b")], paused.map(|moments| u64::from(moments.count_ones())));
            prop_assert_eq!(log.totals.peer_paused_ns, u64::from((paused[0] | paused[1]).count_ones()));
        }
    }

    #[test]
    fn the_totals_outlast_the_records_and_peers_do_not_crowd_out_own_faults() {
        let mut log = FaultLog::default();
        (0..600).for_each(|time| log.add(fault("a", time), &[]));
        (0..600).for_each(|time| log.add(pause("a", End::Peer, time * 10..time * 10 + 2), &[]));
        assert_eq!((log.totals.nics["a"].total(), log.totals.peer_paused_ns), (600, 1200));
        assert_eq!((log.records.len(), log.dropped, &log.records[0]), (1000, 200, &fault("a", 100)));
    }
}
