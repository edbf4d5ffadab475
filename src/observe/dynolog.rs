//! The datagrams of dynolog's IPC fabric, and the trace configurations in them. No I/O.
//!
//! A datagram is the payload's size, its type in 32 bytes, and the payload, all in native byte order.

use std::collections::HashMap;
use std::path::PathBuf;

use super::trace::Span;

const TYPE_LEN: usize = 32;
const HEADER_LEN: usize = size_of::<u64>() + TYPE_LEN;
const ACTIVITIES: i32 = 2;
/// The GPU that Keel registers for. The daemon counts processes by GPU, and Keel stands for none.
const NO_GPU: i32 = -1;
/// A pid that no process can have. The daemon hands a configuration out once for each job and set of pids, and with
/// this one the set is never PyTorch's.
const MARKER_PID: i32 = i32::from_be_bytes(*b"KEEL");
const DEFAULT_LENGTH_MS: u64 = 500;

pub fn registration(job: i64, pid: i32) -> Vec<u8> {
    datagram("ctxt", &[NO_GPU, pid], job, &[])
}

/// Asks whether a trace is wanted. `ancestry` is this process, and then its ancestors.
pub fn request(job: i64, ancestry: &[i32]) -> Vec<u8> {
    let pids = [ancestry, &[MARKER_PID]].concat();
    datagram("req", &[ACTIVITIES, pids.len() as i32], job, &pids)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activity {
    #[default]
    Idle = 0,
    Running = 1,
    Waiting = 2,
}

/// The state of Keel's trace, which only msmonitor's daemon takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub activity: Activity,
    pub step: Option<u64>,
    /// The trace's first training step, and the one at whose beginning it ends.
    pub steps: Option<(u64, u64)>,
}

impl Status {
    /// This status, and an idle one for the monitor that Keel lacks: the daemon passes no request on until it has both.
    pub fn datagrams(self, job: i64, pid: i32) -> [Vec<u8>; 2] {
        [("npuTraceStatus", self), ("npuMonitorStatus", Self::default())].map(|(kind, status)| {
            let (first, end) = status.steps.unzip();
            let [step, first, end] = [status.step, first, end]
                .map(|step| step.map_or(-1, |step| step.try_into().unwrap_or(i32::MAX)));
            let padding = 0;
            datagram(kind, &[status.activity as i32, step, first, end, pid, padding], job, &[])
        })
    }
}

fn datagram(kind: &str, before: &[i32], job: i64, after: &[i32]) -> Vec<u8> {
    let size = size_of_val(before) + size_of_val(&job) + size_of_val(after);
    let mut bytes = [&(size as u64).to_ne_bytes()[..], kind.as_bytes()].concat();
    bytes.resize(HEADER_LEN, 0);
    bytes.extend(before.iter().flat_map(|number| number.to_ne_bytes()));
    bytes.extend(job.to_ne_bytes());
    bytes.extend(after.iter().flat_map(|number| number.to_ne_bytes()));
    bytes
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    Registered,
    NothingAsked,
    Trace(Configuration),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Configuration {
    pub span: Span,
    log_file: String,
}

/// Parses a datagram from the daemon. The error completes "the daemon's reply ...".
pub fn parse_reply(datagram: &[u8]) -> Result<Reply, String> {
    let parts =
        datagram.split_first_chunk().and_then(|(size, rest)| Some((size, rest.split_at_checked(TYPE_LEN)?)));
    let (size, (kind, payload)) = parts.ok_or("is shorter than a header")?;
    if u64::from_ne_bytes(*size) != payload.len() as u64 {
        return Err("does not have the size that it states".into());
    }
    match kind.split(|&byte| byte == 0).next().unwrap_or_default() {
        b"ctxt" => match payload.try_into().map(i32::from_ne_bytes) {
            Ok(0..) => Ok(Reply::Registered),
            _ => Err("refuses the registration".into()),
        },
        b"req" => match str::from_utf8(payload).map_err(|_| "is not text")?.trim() {
            "" => Ok(Reply::NothingAsked),
            text => Configuration::parse(text).map(Reply::Trace),
        },
        _ => Err("is of an unknown type".into()),
    }
}

impl Configuration {
    fn parse(text: &str) -> Result<Self, String> {
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        let values: HashMap<_, _> = pairs.map(|(key, value)| (key.trim(), value.trim())).collect();
        // A negative number stands for none.
        let number = |key: &str| match values.get(key).map(|value| value.parse::<i64>()) {
            Some(Err(_)) => Err(format!("has a {key} that is no integer")),
            parsed => Ok(parsed.and_then(|number| u64::try_from(number.ok()?).ok())),
        };
        let span = match number("ACTIVITIES_ITERATIONS")? {
            Some(count @ 1..) => Span::Steps {
                from: number("PROFILE_START_ITERATION")?.unwrap_or(0),
                multiple_of: number("PROFILE_START_ITERATION_ROUNDUP")?.unwrap_or(1),
                count,
            },
            _ => Span::Time {
                from: number("PROFILE_START_TIME")?.unwrap_or(0),
                length: number("ACTIVITIES_DURATION_MSECS")?.unwrap_or(DEFAULT_LENGTH_MS),
            },
        };
        let log_file = values.get("ACTIVITIES_LOG_FILE").map(|file| file.trim_start_matches("file://"));
        match log_file.filter(|file| file.starts_with('/') && !file.contains(char::is_control)) {
            Some(file) => Ok(Self { span, log_file: file.to_owned() }),
            None => Err("has no absolute path in ACTIVITIES_LOG_FILE".into()),
        }
    }

    /// The name that `dyno` announces. The pid keeps ranks apart, and keeps the daemon from naming any other file.
    pub fn path(&self, pid: i32) -> PathBuf {
        match self.log_file.strip_suffix(".json") {
            Some(stem) => format!("{stem}_{pid}.json").into(),
            None => format!("{}_{pid}", self.log_file).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn configuration(text: &str) -> Result<Configuration, String> {
        Configuration::parse(&format!(
            "\n    ACTIVITIES_LOG_FILE=/t/a.json\n{text}\n    REQUEST_TRACE_ID=9\n"
        ))
    }

    #[test]
    fn a_configuration_asks_for_a_time_or_for_steps() {
        let by_steps =
            "PROFILE_START_ITERATION=0\nPROFILE_START_ITERATION_ROUNDUP=10\nACTIVITIES_ITERATIONS=3";
        for (text, span) in [
            ("", Span::Time { from: 0, length: 500 }),
            ("PROFILE_START_TIME=7\n ACTIVITIES_DURATION_MSECS = 42\r", Span::Time { from: 7, length: 42 }),
            ("ACTIVITIES_ITERATIONS=-1\nPROFILE_WITH_STACK=false", Span::Time { from: 0, length: 500 }),
            (by_steps, Span::Steps { from: 0, multiple_of: 10, count: 3 }),
        ] {
            assert_eq!(configuration(text).unwrap().span, span, "{text}");
        }
        let settled = configuration(by_steps).unwrap().span.settle(11);
        assert_eq!(settled, Span::Steps { from: 20, multiple_of: 10, count: 3 });
        assert!(configuration("ACTIVITIES_ITERATIONS=many").unwrap_err().contains("ACTIVITIES_ITERATIONS"));
    }

    #[test]
    fn the_file_always_has_the_pid_in_its_name() {
        let path =
            |file: &str| configuration(&format!("ACTIVITIES_LOG_FILE={file}")).map(|asked| asked.path(5));
        assert_eq!(path("file:///t/b.json"), Ok("/t/b_5.json".into()));
        assert_eq!(path("/t/b"), Ok("/t/b_5".into()));
        assert!(["", "b.json", "/t/\x1b"].iter().all(|file| path(file).is_err()));
    }
}
