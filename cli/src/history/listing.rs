//! Records grouped by the NIC that they point to, the worst first.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use keel::error::End;
use keel::observe::faults::{Kind, Record, port_name};
use keel::observe::history::{FORMAT, FORMAT_VERSION};
use keel::observe::name_of;
use serde::Serialize;

use crate::output::{Tone, paint, table};
use crate::units;

/// Without `--all`: the NICs, and of each the newest faults and the newest pauses.
const MAX_NICS: usize = 12;
const MAX_RECORDS: usize = 8;

pub struct Listing {
    nics: Vec<Nic>,
    has_dropped: bool,
}

#[derive(Serialize)]
struct Nic {
    host: String,
    nic: String,
    faults: usize,
    path_faults: usize,
    /// The time for which any of its pauses lasted.
    paused_ns: u64,
    /// The oldest first.
    #[serde(skip)]
    records: Vec<Record>,
}

/// The NIC and the host that a record points to. What a peer's NIC has caused belongs to that NIC.
pub fn subject(record: &Record) -> (&str, &str) {
    let peer =
        record.peer.as_deref().filter(|_| record.end == End::Peer).and_then(|peer| peer.split_once('@'));
    peer.map_or((&record.nic, &record.host), |(nic, host)| (port_name(nic), host))
}

impl Listing {
    /// Records may come twice, from copies of a file, and a later copy may know when one ended.
    pub fn of(mut records: Vec<Record>, has_dropped: bool) -> Self {
        fn key(it: &Record) -> impl Ord {
            (&it.host, &it.nic, it.kind, it.end as u8, it.time_ns, &it.peer)
        }
        records.sort_by(|one, other| key(one).cmp(&key(other)).then(other.until_ns.cmp(&one.until_ns)));
        records.dedup_by(|later, earlier| key(later).cmp(&key(earlier)).is_eq() || earlier.absorb(later));
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for record in records {
            let (nic, host) = subject(&record);
            groups.entry((host.to_owned(), nic.to_owned())).or_default().push(record);
        }
        let mut nics: Vec<_> =
            groups.into_iter().map(|((host, nic), records)| Nic::of(host, nic, records)).collect();
        nics.sort_by_key(|nic| Reverse((nic.faults, nic.path_faults, nic.paused_ns)));
        Self { nics, has_dropped }
    }

    pub fn is_empty(&self) -> bool {
        self.nics.is_empty()
    }

    /// It is a history too, so that it can be merged again.
    pub fn to_json(&self) -> impl Serialize {
        #[derive(Serialize)]
        struct Document<'a> {
            format: &'static str,
            version: u32,
            dropped: u8,
            nics: &'a [Nic],
            records: Vec<&'a Record>,
        }
        let records = self.nics.iter().flat_map(|nic| &nic.records).collect();
        Document {
            format: FORMAT,
            version: FORMAT_VERSION,
            dropped: self.has_dropped.into(),
            nics: &self.nics,
            records,
        }
    }

    pub fn to_text(&self, all: bool) -> String {
        let (max_nics, max_records) = if all { (usize::MAX, usize::MAX) } else { (MAX_NICS, MAX_RECORDS) };
        let shown = &self.nics[..self.nics.len().min(max_nics)];
        let row = |nic: &Nic| {
            let last = nic.records.last().map(|record| time(record.time_ns)).unwrap_or_default();
            let (faults, path_faults) = (nic.faults.to_string(), nic.path_faults.to_string());
            [nic.host.clone(), nic.nic.clone(), faults, path_faults, duration(nic.paused_ns), last]
        };
        let mut text =
            table(["HOST", "NIC", "FAULTS", "PATH FAULTS", "PAUSED", "LAST"], shown.iter().map(row));
        let mut lines = Vec::from_iter(more(self.nics.len() - shown.len(), ""));
        for nic in shown {
            lines.extend([(String::new(), Tone::Plain), (format!("{}@{}", nic.nic, nic.host), Tone::Strong)]);
            let mut room = [max_records; 2];
            let has_room = |record: &&Record| {
                let room = &mut room[record.kind as usize];
                std::mem::replace(room, room.saturating_sub(1)) > 0
            };
            let newest: Vec<_> = nic.records.iter().rev().filter(has_room).collect();
            lines.extend(newest.iter().rev().map(|record| (line(record), Tone::Plain)));
            lines.extend(more(nic.records.len() - newest.len(), "  "));
        }
        if self.has_dropped {
            lines.push(("older records have made room for these, and are not counted".into(), Tone::Faint));
        }
        text.extend(lines.into_iter().map(|(line, tone)| paint(line, tone) + "\n"));
        text
    }
}

impl Nic {
    fn of(host: String, nic: String, mut records: Vec<Record>) -> Self {
        records.sort_by_key(|record| record.time_ns);
        let faults_at = |end| records.iter().filter(|it| (it.kind, it.end) == (Kind::Fault, end)).count();
        let (mut paused_ns, mut counted_ns) = (0, 0);
        for span in records.iter().filter(|record| record.kind == Kind::Pause).map(Record::span) {
            paused_ns += span.end.saturating_sub(span.start.max(counted_ns));
            counted_ns = counted_ns.max(span.end);
        }
        Self {
            host,
            nic,
            faults: faults_at(End::Local),
            path_faults: faults_at(End::Path),
            paused_ns,
            records,
        }
    }
}

fn more(count: usize, indent: &str) -> Option<(String, Tone)> {
    (count > 0).then(|| (format!("{indent}and {count} more; --all lists them"), Tone::Faint))
}

fn line(record: &Record) -> String {
    let (span, cause) = (record.span(), name_of(record.cause).replace('_', " "));
    let (lasted, peer) = (duration(span.end - span.start), record.peer.as_deref().unwrap_or("a peer"));
    let what = match (record.kind, record.end) {
        (Kind::Fault, End::Path) => {
            format!("{cause} on the path to {peer}; either end or the fabric is at fault")
        }
        (Kind::Fault, _) if record.until_ns.is_some() => format!("{cause}, and back after {lasted}"),
        (Kind::Fault, _) => cause,
        (Kind::Pause, End::Local) => format!("connections paused for {lasted}"),
        (Kind::Pause, End::Peer) => {
            format!("connections from {} paused for {lasted} by a fault here", record.host)
        }
        (Kind::Pause, End::Path) => format!("connections paused for {lasted} on the path to {peer}"),
    };
    let job = record.job.as_ref().map(|job| format!(" (job {job})")).unwrap_or_default();
    format!("  {}  {what}{job}", time(record.time_ns))
}

fn time(time_ns: u64) -> String {
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_nanos(time_ns)).to_string()
}

fn duration(nanos: u64) -> String {
    units::duration(Duration::from_nanos(nanos))
}
