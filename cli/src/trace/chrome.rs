//! Writes a timeline in the JSON of Chrome's tracer, which Perfetto imports.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::io::{self, Write};

use keel::observe::event::{Class, Event, Value};
use keel::observe::request_log::Record;
use serde::Serialize;
use serde_json::json;

use super::catalogue::Catalogue;
use super::timeline::{Process, Session, count_in, start_of, title_of};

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

/// An instant or a slice, as the file has it.
#[derive(Serialize)]
struct Entry<'a> {
    name: Cow<'a, str>,
    cat: Category,
    ph: &'static str,
    pid: usize,
    tid: usize,
    ts: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    dur: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    s: Option<&'static str>,
    args: Arguments<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Category {
    Request,
    #[serde(untagged)]
    Event(Class),
}

#[derive(Serialize)]
#[serde(untagged)]
enum Arguments<'a> {
    Event(&'a BTreeMap<String, Value>),
    Step {
        step: u64,
    },
    Request {
        sequence: u64,
        size: u32,
        tag: i32,
        #[serde(skip_serializing_if = "Option::is_none")]
        step: Option<u64>,
    },
}

/// Takes a catalogue's processes one at a time.
pub struct Writer<W> {
    out: W,
    separator: &'static str,
    /// Times are microseconds in a double, which would round those since 1970 to a quarter of one.
    base_ns: u64,
    ranks: HashMap<String, Option<u32>>,
    last_pid: usize,
    last_tid: usize,
}

impl<W: Write> Writer<W> {
    pub fn begin(catalogue: &Catalogue, mut out: W) -> io::Result<Self> {
        let base_ns = catalogue.base_ns.unwrap_or(0);
        let about =
            json!({ "format": "keel-trace", "version": FORMAT_VERSION, "base_ns": base_ns.to_string() });
        write!(out, r#"{{"displayTimeUnit":"ns","otherData":{about},"traceEvents":["#)?;
        // Perfetto takes a thread's number to be unique among all processes, and one equal to a pid for a main thread.
        let last_tid = catalogue.processes.len();
        Ok(Self { out, separator: "\n", base_ns, ranks: catalogue.ranks(), last_pid: 0, last_tid })
    }

    pub fn add(&mut self, process: &Process) -> io::Result<()> {
        self.last_pid += 1;
        let (pid, title) = (self.last_pid, title_of(&process.origin));
        self.put(json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": title } }))?;
        self.put(
            json!({ "ph": "M", "name": "process_sort_index", "pid": pid, "args": { "sort_index": pid } }),
        )?;
        for (track, mut items) in tracks_of(process) {
            items.sort_by_key(|item| item.start_ns);
            let (first_tid, mut rows) = (self.last_tid + 1, Rows::default());
            for item in items {
                let tid = first_tid + item.end_ns.map_or(0, |end_ns| rows.place(item.start_ns, end_ns));
                if tid > self.last_tid {
                    self.last_tid = tid;
                    let args = json!({ "name": track.name(process, &self.ranks, tid - first_tid) });
                    self.put(
                        json!({ "ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args }),
                    )?;
                }
                self.put(item.entry(pid, tid, self.base_ns))?;
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        writeln!(self.out, "\n]}}")?;
        self.out.flush()
    }

    fn put(&mut self, entry: impl Serialize) -> io::Result<()> {
        self.out.write_all(std::mem::replace(&mut self.separator, ",\n").as_bytes())?;
        Ok(serde_json::to_writer(&mut self.out, &entry)?)
    }
}

fn tracks_of(process: &Process) -> BTreeMap<Track<'_>, Vec<Item<'_>>> {
    let mut tracks: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let mut step_marks = Vec::new();
    for event in &process.events {
        let track = match (event.class, event.session_id()) {
            (Class::Step, _) => {
                step_marks.extend(count_in(event, "step").map(|step| (step, event.time_ns)));
                continue;
            }
            (Class::Application, _) => Track::Application(event.session.as_ref()),
            (_, Some(id)) => Track::Session { id, has_requests: false },
            (_, None) => Track::Process,
        };
        let start_ns = start_of(event);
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
    fn entry(&self, pid: usize, tid: usize, base_ns: u64) -> Entry<'_> {
        let (name, cat, args) = match self.subject {
            Subject::Event(event) => {
                (Cow::from(&event.kind), Category::Event(event.class), Arguments::Event(&event.fields))
            }
            Subject::Step(step) => {
                (format!("step {step}").into(), Category::Event(Class::Step), Arguments::Step { step })
            }
            Subject::Request { session, record: &Record { sequence, size, tag, .. }, step } => {
                let name = if session.role.as_deref() == Some("sender") { "send" } else { "receive" };
                (name.into(), Category::Request, Arguments::Request { sequence, size, tag, step })
            }
        };
        let micros = |nanos: u64| nanos as f64 / 1000.0;
        let ts = micros(self.start_ns.saturating_sub(base_ns));
        let dur = self.end_ns.map(|end_ns| micros(end_ns - self.start_ns));
        let (ph, s) = if dur.is_some() { ("X", None) } else { ("i", Some("t")) };
        Entry { name, cat, ph, pid, tid, ts, dur, s, args }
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
