//! Writes a timeline in the JSON of Chrome's tracer, which Perfetto imports.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::io::{self, Write};

use keel::observe::event::{Class, DURATION_FIELD, Event, Value};
use keel::observe::request_log::Record;
use serde_json::json;

use super::timeline::{Process, Session, Timeline};

const FORMAT_VERSION: u32 = 1;

/// A process's tracks, in the order in which they are shown.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Track<'a> {
    Process,
    Steps,
    Application(Option<&'a Value>),
    Session { id: u64, has_requests: bool },
}

struct Item<'a> {
    start_ns: u64,
    /// `None` for an instant.
    end_ns: Option<u64>,
    subject: Subject<'a>,
}

enum Subject<'a> {
    Event(&'a Event),
    Step(u64),
    Request { session: &'a Session, record: &'a Record, step: Option<u64> },
}

pub fn write(timeline: &Timeline, out: &mut impl Write) -> io::Result<()> {
    let processes: Vec<_> = timeline.processes.iter().map(|process| (process, tracks_of(process))).collect();
    let items = processes.iter().flat_map(|(_, tracks)| tracks.values().flatten());
    // Times are microseconds in a double, which would round those since 1970 to a quarter of one.
    let base_ns = items.map(|item| item.start_ns).min().unwrap_or(0);
    let about = json!({ "format": "keel-trace", "version": FORMAT_VERSION, "base_ns": base_ns.to_string() });
    write!(out, r#"{{"displayTimeUnit":"ns","otherData":{about},"traceEvents":["#)?;
    let mut separator = "";
    let mut put = |entry: serde_json::Value| {
        writeln!(out, "{}", std::mem::replace(&mut separator, ","))?;
        serde_json::to_writer(&mut *out, &entry).map_err(io::Error::from)
    };

    // Perfetto takes a thread's number to be unique among all processes, and one equal to a pid for a main thread.
    let (ranks, mut last_tid) = (timeline.ranks(), processes.len());
    for (pid, (process, tracks)) in (1usize..).zip(processes) {
        put(json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": process.title() } }))?;
        put(json!({ "ph": "M", "name": "process_sort_index", "pid": pid, "args": { "sort_index": pid } }))?;
        for (track, mut items) in tracks {
            items.sort_by_key(|item| item.start_ns);
            let (first_tid, mut rows) = (last_tid + 1, Rows::default());
            for item in items {
                let tid = first_tid + item.end_ns.map_or(0, |end_ns| rows.place(item.start_ns, end_ns));
                if tid > last_tid {
                    last_tid = tid;
                    let name = track.name(process, &ranks, tid - first_tid);
                    put(
                        json!({ "ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": { "name": name } }),
                    )?;
                }
                put(item.entry(pid, tid, base_ns))?;
            }
        }
    }
    writeln!(out, "\n]}}")
}

fn tracks_of(process: &Process) -> BTreeMap<Track<'_>, Vec<Item<'_>>> {
    let mut tracks: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let mut step_marks = Vec::new();
    for event in &process.events {
        let count = |field: &str| match event.fields.get(field) {
            Some(&Value::Integer(count)) => u64::try_from(count).ok(),
            _ => None,
        };
        let track = match (event.class, event.session_id()) {
            (Class::Step, _) => {
                step_marks.extend(count("step").map(|step| (step, event.time_ns)));
                continue;
            }
            (Class::Application, _) => Track::Application(event.session.as_ref()),
            (_, Some(id)) => Track::Session { id, has_requests: false },
            (_, None) => Track::Process,
        };
        let start_ns = count(DURATION_FIELD).and_then(|duration| event.time_ns.checked_sub(duration));
        let (start_ns, end_ns) = (start_ns.unwrap_or(event.time_ns), start_ns.map(|_| event.time_ns));
        tracks.entry(track).or_default().push(Item { start_ns, end_ns, subject: Subject::Event(event) });
    }

    // A journal shows of a step only when its first and last messages were done.
    let mut steps: BTreeMap<u64, (u64, Option<u64>)> = BTreeMap::new();
    for (&id, session) in &process.sessions {
        for (record, step) in &session.requests {
            let (start_ns, end_ns) = (record.posted_ns, Some(record.done_ns.max(record.posted_ns)));
            let item = Item { start_ns, end_ns, subject: Subject::Request { session, record, step: *step } };
            tracks.entry(Track::Session { id, has_requests: true }).or_default().push(item);
            if let Some(step) = *step {
                let (start, end) = steps.entry(step).or_insert((record.done_ns, None));
                (*start, *end) = (record.done_ns.min(*start), Some(record.done_ns).max(*end));
            }
        }
    }
    let marks: HashMap<_, _> = step_marks.into_iter().collect();
    for (&step, &start) in &marks {
        let next = marks.get(&(step + 1)).copied().or(steps.get(&step).and_then(|&(_, end)| end));
        steps.insert(step, (start, next.filter(|&end| end >= start)));
    }
    for (step, (start_ns, end_ns)) in steps {
        tracks.entry(Track::Steps).or_default().push(Item { start_ns, end_ns, subject: Subject::Step(step) });
    }
    tracks
}

impl Track<'_> {
    fn name(&self, process: &Process, ranks: &HashMap<String, Option<u32>>, row: usize) -> String {
        let name = match *self {
            Self::Process => "NICs, peers and errors".to_owned(),
            Self::Steps => "steps".to_owned(),
            Self::Application(None) => "application".to_owned(),
            Self::Application(Some(session)) => format!("application: {session}"),
            Self::Session { id, has_requests } => {
                let Session { role, peer, device, .. } = &process.sessions[&id];
                let direction = if role.as_deref() == Some("sender") { "to" } else { "from" };
                let peer = peer.as_ref().map(|peer| match ranks.get(peer) {
                    Some(Some(rank)) => format!(" {direction} rank {rank}"),
                    _ => format!(" {direction} {peer}"),
                });
                let device = device.as_ref().map(|device| format!(" on {device}"));
                let name =
                    format!("connection {id}{}{}", peer.unwrap_or_default(), device.unwrap_or_default());
                if has_requests {
                    return format!("{name}: requests ({})", row + 1);
                }
                name
            }
        };
        if row == 0 { name } else { format!("{name} ({})", row + 1) }
    }
}

impl Item<'_> {
    fn entry(&self, pid: usize, tid: usize, base_ns: u64) -> serde_json::Value {
        let (name, category, args): (Cow<str>, _, _) = match self.subject {
            Subject::Event(event) => (Cow::from(&event.kind), json!(event.class), json!(event.fields)),
            Subject::Step(step) => (format!("step {step}").into(), json!("step"), json!({ "step": step })),
            Subject::Request { session, record, step } => {
                let mut args = json!({ "sequence": record.sequence, "size": record.size, "tag": record.tag });
                if let Some(step) = step {
                    args["step"] = step.into();
                }
                let name = if session.role.as_deref() == Some("sender") { "send" } else { "receive" };
                (name.into(), json!("request"), args)
            }
        };
        let micros = |nanos: u64| nanos as f64 / 1000.0;
        let mut entry = json!({ "name": name, "cat": category, "pid": pid, "tid": tid, "args": args });
        entry["ts"] = micros(self.start_ns - base_ns).into();
        match self.end_ns {
            Some(end_ns) => (entry["ph"], entry["dur"]) = ("X".into(), micros(end_ns - self.start_ns).into()),
            None => (entry["ph"], entry["s"]) = ("i".into(), "t".into()),
        }
        entry
    }
}

/// Gives each slice the first free row: slices on one row must nest, and requests overlap freely.
#[derive(Default)]
struct Rows {
    /// The rows in use, each with the time at which it is free again.
    busy: BinaryHeap<Reverse<(u64, usize)>>,
    free: BinaryHeap<Reverse<usize>>,
}

impl Rows {
    /// Returns a slice's row. Slices must come in the order of their starts.
    fn place(&mut self, start_ns: u64, end_ns: u64) -> usize {
        while let Some(&Reverse((_, row))) = self.busy.peek().filter(|Reverse((end, _))| *end <= start_ns) {
            self.busy.pop();
            self.free.push(Reverse(row));
        }
        let row = self.free.pop().map_or(self.busy.len(), |Reverse(row)| row);
        self.busy.push(Reverse((end_ns, row)));
        row
    }
}
